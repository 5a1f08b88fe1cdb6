"""Warn of an edit to the five root files that the folders' faster code will not run.

Most of model.py and tokenizer.py is shared, so an edit there takes effect everywhere. The parts listed here have a
second implementation in the folders. (So have the network's forwards, which engine/compiled.py watches.)
"""

import inspect
import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from nanobatch.model import attend_causal, from_pretrained
from nanobatch.tokenizer import Tokenizer
from nanobatch.warn import warn

ROOT = Path(inspect.getfile(Tokenizer)).parent
# Checksums of the code that the folders were written from. If you edit both sides alike, put the new numbers here.
UNEDITED = {
    "generate.py": 3971639738,
    "kvcache.py": 1392219866,
    "constrain.py": 1136847400,
    "model.py's attend_causal": 2880717715,
    "model.py's from_pretrained": 2164292531,
    "tokenizer.py's decode": 317440800,
}
FUNCTIONS: dict[str, Callable[..., object]] = {
    "model.py's attend_causal": attend_causal,
    "model.py's from_pretrained": from_pretrained,
    "tokenizer.py's decode": Tokenizer.decode,
}
STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""


def code_only(source: str) -> str:
    """Without comments, docstrings and empty lines, which a reader may write freely."""
    source = re.sub(rf'(?s:""".*?""")|#.*|({STRING})', r"\1", source)  # a # inside a string is no comment
    return re.sub(r"\s*\n", "\n", source).strip()


@cache
def checksum(part: str) -> int:
    source = inspect.getsource(FUNCTIONS[part]) if part in FUNCTIONS else (ROOT / part).read_text(encoding="utf-8")
    return zlib.crc32(code_only(source).encode())


@cache  # once in a process
def warn_of_edits(*shared: str) -> None:
    """`shared` names the parts that the calling loop does run."""
    for part, expected in UNEDITED.items():
        if part not in shared and (ROOT / "generate.py").exists() and checksum(part) != expected:
            warn(
                f"{part} has been edited, but the folders run their own version of it: --reference runs yours. "
                f"Once they have the same edit, set its number to {checksum(part)} in report/edits.py"
            )


def script_defines(flag: str) -> bool:
    """Whether a checkout's generate.py has this flag, as it does once a reader has added one."""
    script = ROOT / "generate.py"
    return script.is_file() and bool(re.search(rf"""["']{re.escape(flag)}["']""", script.read_text(encoding="utf-8")))
