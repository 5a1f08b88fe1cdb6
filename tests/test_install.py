"""Install the project in each way, without a network, and use it among someone else's files."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import nanobatch
from nanobatch import generate

ROOT = Path(__file__).resolve().parents[1]
FILES = ["generate", "model", "kvcache", "tokenizer", "constrain"]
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


@pytest.fixture(scope="module")
def from_git(wheel):
    """Like `site`, for pip install git+URL."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    clone = shutil.copytree(wheel.parent / TREE, wheel.parent / "clone")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run([*git, *command], clone, GIT_CONFIG_GLOBAL=os.devnull)
    flags = ["--no-build-isolation", "--no-compile", "--target", "from_git"]
    run([*PIP, "install", *OFFLINE, *flags, f"git+{clone.as_uri()}"], wheel.parent)
    return wheel.parent / "from_git"


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which every one of our module names is taken."""
    for name in [*FILES, "engine", "schema", "request"]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'imported the user\\'s own {__name__}')")
    (tmp_path / "file.txt").write_text("Hello\nthere is a\n")
    return tmp_path


@pytest.fixture(scope="module")
def expected(tiny):
    return [result.text for result in generate(*tiny, ["Hello", "there is a"], max_new_tokens=8, quiet=True)]


def test_wheel_holds_only_the_product(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        for name in FILES[1:]:
            assert archive.read(f"nanobatch/{name}.py") == (ROOT / f"{name}.py").read_bytes()
    sources = {
        path.relative_to(ROOT).as_posix()
        for kind in ("py", "c", "h", "json")
        for path in ROOT.glob(f"nanobatch/**/*.{kind}")
    }
    assert names == sources | {"nanobatch/py.typed", *(f"nanobatch/{name}.py" for name in FILES[1:])}


def test_the_tests_run_whatever_the_folder_is_called(wheel):
    tests = ["tests/root/test_fsm.py", "tests/test_install.py", "-k", "as_long_as_the_logits or both_spellings"]
    assert "2 passed" in run([sys.executable, "-m", "pytest", "-q", *tests], wheel.parent / TREE)


def test_the_roots_tests_need_no_package(tmp_path):
    for name in FILES:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    program = "import pytest, sys; sys.modules['nanobatch'] = None; sys.exit(pytest.main())"
    assert " passed" in run([sys.executable, "-c", program, "-q", "tests/root", "-k", "windows"], tmp_path)


@pytest.mark.parametrize("kind", ["site", "from_git"])
def test_installed_command(kind, request, project, tiny_folder, expected):
    site = request.getfixturevalue(kind)
    command = [sys.executable, "-m", "nanobatch"] if kind == "site" else [site / "bin/nanobatch"]
    flags = ["--prompts", "file.txt", "--model", tiny_folder, "--max-new-tokens", "8", "--device", "cpu"]
    output = run([*command, *flags], project, PYTHONPATH=os.pathsep.join([str(project), str(site)]))
    assert [json.loads(line)["text"] for line in output.splitlines()] == expected


def test_a_git_url_installs_what_the_wheel_does(site, from_git):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert files(from_git / "nanobatch") == files(site / "nanobatch")


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_names_a_python_that_is_too_old_and_makes_no_venv(tmp_path):
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version, sys.version_info = '3.9.6 (x)', (3, 9, 6)")
    command, variables = ["make", "run", f"PYTHON={shlex.quote(sys.executable)}"], {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11 or later, and this is 3.9.6" in done.stderr
    assert not (tmp_path / ".venv").exists()


SCRIPT = """
import json, pickle, site, sys
sys.path.insert(1, sys.argv[2])
site.addsitedir(sys.argv[2])
sys.path[:] = [path for path in sys.path if path != sys.argv[3]]  # the tests' own install

from nanobatch import Engine, Result, Row, __version__, generate, generate_batch, load, save, score
from nanobatch.constrain import FSM
assert pickle.loads(pickle.dumps(generate)) is generate
results = generate(*load(sys.argv[1], "cpu"), ["Hello", "there is a"], max_new_tokens=8)
print(json.dumps([load.__code__.co_filename, [result.text for result in results]]))
"""


@pytest.mark.parametrize("kind", ["site", "editable"])
def test_installed_import(kind, request, wheel, project, tiny_folder, expected):
    (project / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", tiny_folder, request.getfixturevalue(kind), ROOT]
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
    venv.create(project / "bare")  # where torch is not to be found, which mypy would take a minute to read
    flags = ["--strict", "--python-executable", project / "bare/bin/python"]
    assert "Success" in run([sys.executable, "-m", "mypy", *flags, "script.py"], project, PYTHONPATH=str(site))


def test_in_a_checkout_both_spellings_are_one_module():
    for name in FILES[1:]:
        assert import_module(f"nanobatch.{name}") is import_module(name)
    for name in "load", "generate", "score", "save", "generate_batch":
        assert getattr(import_module("generate"), name) is getattr(nanobatch, name)


def test_imports_point_down_and_make_no_cycle():
    layers = [
        "__main__",
        "cli",
        "serve",
        "jobs",
        "__init__",
        "api",
        "engine",
        "decode",
        "checkpoint",
        "models",
        "request",
        "kernels",
        "schema",
        "warn",
    ]
    graph = {}
    for path in (ROOT / "nanobatch").rglob("*.py"):
        parts = path.relative_to(ROOT / "nanobatch").with_suffix("").parts
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module + ".").startswith("nanobatch."):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    is_script = name.removeprefix("nanobatch.") in FILES
                    is_module = is_script or (ROOT / f"{name.replace('.', '/')}.py").exists()
                    imported.add((name if is_module else node.module).partition(".")[2] or "__init__")
        graph[".".join(parts).removesuffix(".__init__")] = imported
        above = layers[: layers.index(parts[0])] if parts[0] in layers else []
        assert not {name.partition(".")[0] for name in imported}.intersection(above), path
    TopologicalSorter(graph).prepare()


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
