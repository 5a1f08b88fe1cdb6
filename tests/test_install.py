"""Build the wheel without a network, install it, and use it among someone else's files."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from generate import generate

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-cache-dir"]


def run(command, folder, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "shared", "venv")
    shutil.copytree(ROOT, folder / "tree", ignore=leftovers)
    run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", "./tree"], folder)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def site(wheel):
    """Where the wheel is installed. Its dependencies are those of the Python that runs the tests."""
    run([*PIP, "install", *OFFLINE, "--no-compile", "--target", "site", wheel], wheel.parent)
    return wheel.parent / "site"


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which every one of our module names is taken."""
    for name in [*(path.name for path in ROOT.glob("*.py")), "engine.py", "jobs.py"]:
        (tmp_path / name).write_text("raise SystemExit(f'imported the user\\'s own {__name__}')")
    (tmp_path / "file.txt").write_text("Hello\nthere is a\n")
    return tmp_path


@pytest.fixture(scope="module")
def expected(tiny):
    return [result.text for result in generate(*tiny, ["Hello", "there is a"], max_new_tokens=8, quiet=True)]


def test_wheel_holds_only_the_product(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = [path for pattern in ("*.py", "engine/*.py", "jobs/*.py") for path in ROOT.glob(pattern)]
    assert names == {f"nanobatch/{path.relative_to(ROOT).as_posix()}" for path in sources}


def test_installed_command(site, project, tiny_folder, expected):
    flags = ["--prompts", "file.txt", "--model", tiny_folder, "--max-new-tokens", "8", "--device", "cpu"]
    output = run([site / "bin/nanobatch", *flags], project, PYTHONPATH=os.pathsep.join([str(project), str(site)]))
    assert [json.loads(line)["text"] for line in output.splitlines()] == expected


def test_installed_import(site, project, tiny_folder, expected):
    (project / "script.py").write_text("""
import json, sys
from nanobatch.generate import load, generate
results = generate(*load(sys.argv[1], "cpu"), ["Hello", "there is a"], max_new_tokens=8)
print(json.dumps([generate.__code__.co_filename, [result.text for result in results]]))
""")
    source, texts = json.loads(run([sys.executable, "script.py", tiny_folder], project, PYTHONPATH=str(site)))
    assert Path(source).is_relative_to(site)
    assert texts == expected


def test_four_files_import_alone(tmp_path):
    names = ["model", "kvcache", "tokenizer", "constrain"]
    for name in names:
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / f"{name}.py", tmp_path / name)
    # One process, to import torch once. Each file leaves the path and sys.modules before the next comes.
    script = """
import sys
sys.modules["nanobatch"] = None  # an installed copy must not help out
for name in sys.argv[1:]:
    sys.path.insert(0, name)
    print(__import__(name).__file__)
    del sys.path[0], sys.modules[name]
"""
    output = run([sys.executable, "-I", "-c", script, *names], tmp_path)
    assert [(tmp_path / line).resolve() for line in output.splitlines()] == [
        (tmp_path / name / f"{name}.py").resolve() for name in names
    ]
