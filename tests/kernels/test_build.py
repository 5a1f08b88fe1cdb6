"""Compiling and keeping the kernels on unlike systems. One line of C stands in for them."""

import platform
import shutil

import pytest
from builds import environment

from nanobatch.kernels import build

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.skipif(not shutil.which("cc"), reason="no compiler")]


@pytest.fixture(autouse=True)
def one_line_of_c(tmp_path, monkeypatch):
    (tmp_path / "answer.c").write_text("void *pytorch[4]; int answer(void) { return 42; }")
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    with environment(NANOBATCH_CACHE=str(tmp_path / "cache"), CC="", NANOBATCH_CFLAGS=""):
        yield


def test_they_outlive_their_compiler(monkeypatch):
    build.build("")
    monkeypatch.setenv("PATH", "")
    assert build.build("").answer() == 42


@pytest.mark.skipif("native" not in build.cpu_flag(""), reason="one build serves every such CPU")
def test_another_cpu_gets_a_build_of_its_own(tmp_path, monkeypatch):
    build.build("")
    monkeypatch.setattr(build, "cpu_features", lambda: ["flags : fpu"])
    build.build("")
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_they_run_where_they_cannot_be_kept(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(match="compiled at every start.*NANOBATCH_CACHE"):
        assert build.library().answer() == 42


def test_amx_is_left_out_if_it_does_not_build(tmp_path):
    (tmp_path / "amx.c").write_text('#ifndef NO_AMX\n__asm__("tdpnewop");\n#endif\n')
    assert build.library().answer() == 42


def test_an_assemblers_error_is_quoted(tmp_path):
    (tmp_path / "answer.c").write_text('__asm__("vpnewop");')
    with pytest.warns(match="vpnewop|invalid instruction|unrecognized instruction"):
        assert build.library() is None


def test_nothing_is_built_on_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.warns(match="use WSL"):
        assert build.library() is None
    assert not (tmp_path / "cache").exists()
