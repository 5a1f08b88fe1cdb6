"""The package is built on four of the root's scripts. A wheel has them in this folder; a checkout, in the one above."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).resolve().parent

if not (HERE / "model.py").exists():
    package = sys.modules["nanobatch"]
    package.__path__.append(str(HERE.parent))
    for name in ("model", "kvcache", "tokenizer", "constrain"):
        # Where `import model` means our file too, both names must give one module, or there are two Transformers.
        spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent == HERE.parent:
            vars(package)[name] = sys.modules[f"nanobatch.{name}"] = import_module(name)
