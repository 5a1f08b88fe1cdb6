"""Python types as schemas: what the masks allow is an instance of the type, or the type's own refusal is passed on."""

import dataclasses
import enum
import sys
import typing
from typing import Literal, NotRequired

import pydantic
import pytest
from test_schema import random_texts

from nanobatch.schema import from_schema
from nanobatch.schema.python_types import is_python_type, json_schema_of, validated


class Pond(typing.TypedDict):
    depth: int
    name: NotRequired[str]
    feeds: "list[Pond]"


class Mood(enum.Enum):
    CALM = "calm"
    CROSS = "cross"


@dataclasses.dataclass
class Duck:
    mood: Mood
    homes: list[Pond]


class Pair(pydantic.BaseModel):
    socks: int

    @pydantic.field_validator("socks")
    @classmethod
    def even(cls, socks):
        if socks % 2:
            raise ValueError("they come in pairs")
        return {0: 0, 2: 2}[socks]


@pytest.mark.parametrize(
    ("kind", "instance_of"),
    [(Duck, Duck), (Pond, dict), (list[Pond], list), (Literal["a", "b"], str), (pydantic.TypeAdapter(Mood), Mood)],
)
def test_every_text_is_an_instance(kind, instance_of):
    assert is_python_type(kind)
    assert all(isinstance(validated(kind, text), instance_of) for text in random_texts(kind, 8))


def test_the_instance_holds_python_values():
    text = '{"mood": "calm", "homes": [{"depth": 2, "feeds": []}]}'
    assert from_schema(Duck).matches(text)
    assert validated(Duck, text) == Duck(Mood.CALM, [{"depth": 2, "feeds": []}])
    assert json_schema_of(Pond)["$defs"]["Pond"]["required"] == ["depth", "feeds"]


def test_data_is_no_type():
    assert not any(map(is_python_type, [{}, True, "int", None, Pair(socks=2), Duck(Mood.CALM, [])]))


@pytest.mark.parametrize(("socks", "cause"), [(7, "socks: .*they come in pairs"), (4, "KeyError")])
def test_a_validator_that_objects_gives_its_cause(socks, cause):
    with pytest.raises(ValueError, match=f"Pair does not accept .*{cause}"):
        validated(Pair, f'{{"socks": {socks}}}')


def test_a_class_without_a_schema_is_refused_by_name():
    with pytest.raises(ValueError, match="Plain has no JSON Schema"):
        from_schema(type("Plain", (), {}))


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Pydantic takes typing's TypedDict by itself")
def test_pydantic_is_left_as_it_was():
    json_schema_of(dict[str, Pond])
    with pytest.raises(pydantic.PydanticUserError):
        pydantic.TypeAdapter(Pond)


def test_without_pydantic_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(ValueError, match="pip install pydantic"):
        from_schema(dataclasses.make_dataclass("Fresh", [("a", int)]))
