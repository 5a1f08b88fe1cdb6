"""Our own imports, spelled with the package's name in front."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FILES = ["generate", "model", "kvcache", "tokenizer", "constrain"]
FOLDERS = ["library", "request", "row", "sample", "task", "schema", "checkpoint", "report", "engine", "jobs", "serve"]
OWN_IMPORT = re.compile(rf"^( *(?:from|import) )(?=(?:{'|'.join(FILES + FOLDERS)})(?:\.\w+)* (?:import|as) )", re.M)


def qualified(source: str, package: str) -> str:
    """`from model import x` -> `from nanobatch.model import x`. Every line keeps its number."""
    return OWN_IMPORT.sub(rf"\1{package}.", source)
