"""An edit to the scripts is run, or else named: the package has versions of its own of much that they do."""

import re
from functools import cache

from nanobatch import model
from nanobatch.checksums import SCRIPTS, checksums, edited
from nanobatch.warn import warn


@cache
def network() -> list[str]:
    """The definitions of model.py that kernels.c may have a copy of: all from Config to Transformer."""
    names = [name for name in checksums("model.py") if name]
    return names[: names.index("Transformer") + 1]


def network_edits() -> list[str]:
    """What has been edited of those and of models/, in the files or by patching a running program."""
    edits = [name for name in edited("model.py") if name in network()]
    edits += [name for script in SCRIPTS if script.startswith("models/") for name in edited(script) if name]
    for name in network():
        parts = vars(thing).values() if isinstance(thing := getattr(model, name, None), type) else [thing]
        files = {code.co_filename for part in parts if (code := getattr(part, "__code__", None))}
        if name != "Config" and files - {model.__file__}:  # a dataclass has methods from no file
            edits.append(name)
    return edits


@cache  # once in a process
def warn_of_edits(*shared: str) -> None:
    """`shared` names the scripts that the calling loop does run. model.py's tables and network are always run."""
    for script in SCRIPTS:
        names = [name or "its constants" for name in edited(script)]
        if script == "model.py":
            always_run = {"its constants", "arrange", *network()} - {"attend_causal"}
            names = [name for name in names if name not in always_run]
        if names and script not in shared and not script.startswith("models/"):
            warn(
                f"{script} has been edited ({', '.join(names):.200}), but nanobatch/ may run its own version of that; "
                "`python generate.py --reference` runs yours"
            )


def script_defines(flag: str) -> bool:
    """Whether a checkout's generate.py has this flag, as it does once a reader has added one."""
    script = SCRIPTS["generate.py"]
    return script.is_file() and bool(re.search(rf"""["']{re.escape(flag)}["']""", script.read_text(encoding="utf-8")))
