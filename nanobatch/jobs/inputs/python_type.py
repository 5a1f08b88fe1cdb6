"""--json-schema module:Class, or file.py:Class. The user's code runs, as it would in an import."""

import importlib.util
import re
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from nanobatch.schema.python_types import is_python_type


def names_a_type(text: str) -> bool:
    return re.fullmatch(r'([\w.]+|[^{"]+\.py):[\w.]+', text) is not None


def import_type(text: str) -> Any:
    module, _, name = text.rpartition(":")
    try:
        kind = attrgetter(name)(import_module(module))
    except Exception as error:  # the module may raise anything
        raise ValueError(f"--json-schema {text} cannot be imported: {type(error).__name__}: {error}") from None
    if not is_python_type(kind) and not isinstance(kind, dict):
        raise ValueError(f"--json-schema {text} must be a Pydantic class, a dataclass or a TypedDict, not {kind!r:.60}")
    return kind


def import_module(name: str) -> ModuleType:
    """A file in the working folder comes first, even if it is called schema.py or model.py like one of ours."""
    path = Path(name if name.endswith(".py") else f"{name}.py").expanduser().absolute()
    sys.path.append(str(path.parent))
    if not name.endswith(".py") and not path.is_file():
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Pydantic looks up annotations there
    spec.loader.exec_module(module)
    return module
