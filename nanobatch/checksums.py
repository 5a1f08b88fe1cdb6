"""Which definitions of the scripts have been edited since the package's own versions of them were written.

Once both sides have an edit, accept it: python -c "import nanobatch; nanobatch.checksums.accept()"
"""

import ast
import json
import re
import zlib
from functools import cache
from pathlib import Path

from nanobatch import model

ROOT, PACKAGE = Path(model.__file__).parent, Path(__file__).parent
SAVED = PACKAGE / "checksums.json"
SCRIPTS = {name: ROOT / name for name in ("generate.py", "kvcache.py", "model.py", "tokenizer.py", "constrain.py")}
SCRIPTS |= {f"models/{name}": PACKAGE / "models" / name for name in ("experts.py", "variants.py", "qwen3_5.py")}
STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""


def code_only(source: str) -> str:
    """Without comments, docstrings and empty lines, which a reader may write freely."""
    source = re.sub(rf'(?s:""".*?""")|#.*|({STRING})', r"\1", source)  # a # inside a string is no comment
    return re.sub(r"\s*\n", "\n", source).strip()


@cache
def checksums(script: str) -> dict[str, int]:
    """Of each function and class, in order. All else, which is imports and tables, is under the name ""."""
    if not SCRIPTS[script].is_file():  # a wheel has no generate.py
        return {}
    source = SCRIPTS[script].read_text(encoding="utf-8")
    lines, parts, start = source.split("\n"), {"": ""}, 0
    for node in ast.parse(source).body:
        name, end = getattr(node, "name", ""), node.end_lineno or start
        parts[name] = parts.get(name, "") + code_only("\n".join(lines[start:end]))
        start = end
    return {name: zlib.crc32(code.encode()) for name, code in parts.items()}


@cache
def edited(script: str) -> list[str]:
    saved = json.loads(SAVED.read_bytes())[script]
    return [name for name, checksum in checksums(script).items() if saved.get(name) != checksum]


def accept() -> None:
    SAVED.write_text(json.dumps({script: checksums(script) for script in SCRIPTS}, indent=1) + "\n", encoding="utf-8")
