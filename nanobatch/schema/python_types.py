"""Python types as schemas, by way of Pydantic: its own classes, dataclasses, TypedDicts, `list[int]`, a TypeAdapter.

A type may ask for more than its JSON Schema says, as a validator does. So a text is also read back through the type.
"""

import importlib
import json
import sys
import threading
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

PATCHING = threading.Lock()


def is_python_type(thing: object) -> bool:
    return isinstance(thing, type) or typing.get_origin(thing) is not None or is_adapter(thing)


def is_adapter(thing: object) -> bool:
    pydantic = sys.modules.get("pydantic")  # whoever has an adapter has imported it
    return pydantic is not None and isinstance(thing, pydantic.TypeAdapter)


def json_schema_of(kind: Any) -> Any:
    try:
        return kind.model_json_schema() if hasattr(kind, "model_json_schema") else adapter_of(kind).json_schema()
    except Exception as error:  # Pydantic has error classes of its own, and runs the user's hooks
        cause = str(error).partition("\n")[0]
        raise ValueError(f"json_schema: {name_of(kind)} has no JSON Schema: {cause}") from error


def validated(kind: Any, text: str) -> Any:
    """The instance that the JSON text describes. A ValueError says why the type does not take it."""
    try:
        if hasattr(kind, "model_json_schema"):
            return getattr(kind, "model_validate_json", json.loads)(text)
        return adapter_of(kind).validate_json(text)
    except Exception as error:  # a validator may raise anything
        raise ValueError(f"{name_of(kind)} does not accept {text!r:.200}: {causes(error)}") from error


def causes(error: Exception) -> str:
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not isinstance(error, pydantic.ValidationError):
        return f"{type(error).__name__}: {error}"
    faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
    return "; ".join(f"{field}: {message}" if field else message for field, message in faults[:5])


def name_of(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else f"{kind!r:.80}"


@lru_cache(maxsize=64)
def adapter_of(kind: Any) -> Any:
    if is_adapter(kind):
        return kind
    try:
        import pydantic
    except ImportError:
        raise ValueError("a Python type needs Pydantic: pip install pydantic") from None
    with any_typed_dict():
        return pydantic.TypeAdapter(kind)


@contextmanager
def any_typed_dict() -> Iterator[None]:
    """Before Python 3.12, Pydantic turns down `typing.TypedDict`, wherever in a type it stands.

    Its reason is that such a class forgets its bases, and with them an inherited Pydantic config. The fields are all
    there, so we lift the ban while we build an adapter.
    """
    builder = vars(importlib.import_module("pydantic._internal._generate_schema"))
    with PATCHING:
        before, builder["_SUPPORTS_TYPEDDICT"] = builder.get("_SUPPORTS_TYPEDDICT"), True
        try:
            yield
        finally:
            builder["_SUPPORTS_TYPEDDICT"] = before
