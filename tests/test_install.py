"""Build the wheel without a network, install it, and use it among someone else's files."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest

from generate import generate
from install.spelling import FILES, FOLDERS

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
TREE = "nano batch-0.1"  # a download has no .git, and a name that Python cannot import
OFFLINE = ["--no-index", "--no-deps", "--no-cache-dir"]


def run(command, folder, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "shared", "venv")
    shutil.copytree(ROOT, folder / TREE, ignore=leftovers)
    run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", f"./{TREE}"], folder)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def site(wheel):
    """Where the wheel is installed. Its dependencies are those of the Python that runs the tests."""
    run([*PIP, "install", *OFFLINE, "--no-compile", "--target", "site", wheel], wheel.parent)
    return wheel.parent / "site"


@pytest.fixture(scope="module")
def editable(wheel):
    """Like `site`, for pip install -e. Python reads its .pth file only after site.addsitedir."""
    run([*PIP, "install", *OFFLINE, "--no-build-isolation", "--target", "editable", "-e", f"./{TREE}"], wheel.parent)
    return wheel.parent / "editable"


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which every one of our module names is taken."""
    for name in [*FILES, *FOLDERS, "install"]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'imported the user\\'s own {__name__}')")
    (tmp_path / "file.txt").write_text("Hello\nthere is a\n")
    return tmp_path


@pytest.fixture(scope="module")
def expected(tiny):
    return [result.text for result in generate(*tiny, ["Hello", "there is a"], max_new_tokens=8, quiet=True)]


def test_wheel_holds_only_the_product(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    patterns = ["*.py", *(f"{folder}/**/*.{kind}" for folder in [*FOLDERS, "install"] for kind in ("py", "c", "h"))]
    sources = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert names == {"nanobatch/py.typed"} | {f"nanobatch/{path.relative_to(ROOT).as_posix()}" for path in sources}


def test_the_tests_run_whatever_the_folder_is_called(wheel):
    tests = ["tests/root/test_loop.py", "tests/test_install.py", "-k", "five_short_scripts or both_spellings"]
    assert "2 passed" in run([sys.executable, "-m", "pytest", "-q", *tests], wheel.parent / TREE)


def test_the_roots_tests_need_no_folder(tmp_path):
    for name in FILES:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    assert " passed" in run([sys.executable, "-m", "pytest", "-q", "tests/root", "-k", "windows"], tmp_path)


def test_installed_command(site, project, tiny_folder, expected):
    flags = ["--prompts", "file.txt", "--model", tiny_folder, "--max-new-tokens", "8", "--device", "cpu"]
    output = run([site / "bin/nanobatch", *flags], project, PYTHONPATH=os.pathsep.join([str(project), str(site)]))
    assert [json.loads(line)["text"] for line in output.splitlines()] == expected


SCRIPT = """
import inspect, json, pickle, site, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "nanobatch" not in repr(finder)]  # the tests' own install
sys.modules.pop(next((name for name in sys.modules if "editable___nanobatch" in name), None), None)
sys.path.insert(1, sys.argv[2])
site.addsitedir(sys.argv[2])

import nanobatch.constrain
assert "torch" not in sys.modules
from nanobatch import Engine, generate, load, score
import nanobatch.generate, nanobatch.engine, nanobatch.jobs.backend
assert nanobatch.generate.load is load and nanobatch.engine.Engine is Engine and nanobatch.generate.score is score
assert "prompts" in inspect.signature(generate).parameters and pickle.loads(pickle.dumps(generate)) is generate
results = generate(*load(sys.argv[1], "cpu"), ["Hello", "there is a"], max_new_tokens=8)
print(json.dumps([load.__code__.co_filename, [result.text for result in results]]))
"""


@pytest.mark.parametrize("kind", ["site", "editable"])
def test_installed_import(kind, request, wheel, project, tiny_folder, expected):
    (project / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", tiny_folder, request.getfixturevalue(kind)]
    source, texts = json.loads(run(command, project, PYTHONPATH=""))
    assert Path(source).is_relative_to(wheel.parent / {"site": "site", "editable": TREE}[kind])
    assert texts == expected


def test_a_users_mypy_sees_our_types(site, project):
    (project / "script.py").write_text("""
from typing import assert_type
from nanobatch import generate, load
from nanobatch.model import Transformer
model, tokenizer = load("gpt2")
assert_type(model, Transformer)
assert_type(generate(model, tokenizer, "Hi", top_k=3)[0].text, str | None)
generate(model, tokenizer, "Hi", top_k="three")  # type: ignore[arg-type]
""")
    assert "Success" in run([sys.executable, "-m", "mypy", "--strict", "script.py"], project, PYTHONPATH=str(site))


def test_in_a_checkout_both_spellings_are_one_module():
    import stand_ins  # noqa: F401  (it makes this checkout the package)

    for name in ("constrain", "engine", "engine.callers", "generate", "request"):
        assert import_module(f"nanobatch.{name}") is import_module(name)


def test_the_plain_loop_needs_no_engine(tiny_folder):
    script = """
import sys
sys.modules["engine"] = sys.modules["jobs"] = sys.modules["transformers"] = None
from generate import generate_batch, load
print(generate_batch(*load(sys.argv[1], "cpu"), "Hi", regex="yes", temperature=1.0, logprobs=1)[0].text)
"""
    assert run([sys.executable, "-c", script, tiny_folder], ROOT) == "yes\n"


def test_imports_point_down():
    """At the top of a file, a folder imports only from those that are further down this list."""
    layers = [
        {"serve"},
        {"jobs"},
        {"library"},
        {"engine"},
        {"task"},
        set(FOLDERS) - {"serve", "jobs", "library", "engine", "task"},
    ]
    assert {path.stem for path in ROOT.glob("*.py")} == {"__init__", *FILES}
    for name in FILES + FOLDERS:
        above = set().union(*takewhile(lambda layer, name=name: name not in layer, layers))
        for path in [ROOT / f"{name}.py"] if name in FILES else (ROOT / name).rglob("*.py"):
            imported = re.findall(r"^(?:from|import) (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert not above.intersection(imported), path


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
