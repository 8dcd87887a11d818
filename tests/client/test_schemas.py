"""The schemas that the client makes of Python types, held to the router and to the jsonschema package."""

import enum
import json
from dataclasses import dataclass, make_dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from ropeway.client import InvalidAnswer
from ropeway.client._schemas import parse, schema_text
from ropeway.protos import inference_pb2 as api
from ropeway.router.grammars.answer_grammar import Form, answer_grammar


class Season(enum.Enum):
    SUMMER = "summer"


class Lift(BaseModel):
    kind: Literal["lift"]
    seats: int = Field(ge=1, alias="Seats")


class Trail(BaseModel):
    kind: Literal["trail"]


class Hut(TypedDict):
    beds: int


@dataclass
class Ridge:
    spurs: list["Ridge"]


@pytest.mark.parametrize(
    ("kind", "written", "read", "forbidden"),
    [
        (Season, "summer", Season.SUMMER, "winter"),
        (date, "2024-02-29", date(2024, 2, 29), 1),
        (Annotated[Decimal, Field(ge=0)], 19.99, Decimal("19.99"), "cheap"),
        (Path, "a/b", Path("a/b"), 1),
        (bytes, "ab", b"ab", 1),
        (set[int], [1, 1], {1}, ["a"]),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (dict[int, str], {"-7": "a"}, {-7: "a"}, {"seven": "a"}),
        (int | None, None, None, "a"),
        (Hut, {"beds": 2}, {"beds": 2}, {"beds": 2, "more": 1}),
        (Ridge, {"spurs": [{"spurs": []}]}, Ridge([Ridge([])]), {"spurs": [], "more": 1}),
        (Lift, {"kind": "lift", "Seats": 2}, Lift(kind="lift", Seats=2), {"kind": "lift", "Seats": 2, "more": 1}),
        (Annotated[Lift | Trail, Field(discriminator="kind")], {"kind": "trail"}, Trail(kind="trail"), {"kind": "x"}),
    ],
)
def test_a_types_schema_can_be_enforced_and_allows_what_the_type_reads(kind, written, read, forbidden):
    holder = make_dataclass("Holder", [("value", kind)])

    schema = schema_text(holder)

    assert answer_grammar(Form(structured=api.StructuredOutput(json_schema=schema))).source
    validator = Draft202012Validator(json.loads(schema))
    assert validator.is_valid({"value": written})
    assert not validator.is_valid({"value": forbidden})
    assert parse(json.dumps({"value": written}), holder, "it") == holder(read)


def test_properties_keep_the_order_in_which_the_model_is_to_see_them():
    holder = make_dataclass("Holder", [("why", str), ("answer", int)])

    for schema in holder, {"properties": {"why": {}, "answer": {}}}:
        assert list(json.loads(schema_text(schema))["properties"]) == ["why", "answer"]


def test_a_schema_is_taken_out_of_openais_wrappers():
    schema = {"type": "object", "properties": {"schema": {"type": "string"}}}
    named = {"name": "n", "strict": True, "schema": schema}
    response_format = {"type": "json_schema", "json_schema": named}

    for given in schema, named, response_format, {"response_format": response_format}:
        assert json.loads(schema_text(given)) == schema
        assert json.loads(schema_text(json.dumps(given))) == schema


def test_an_answer_that_does_not_fit_is_named_but_not_quoted():
    with pytest.raises(InvalidAnswer, match="the answer as Lift: Seats: Input should be a valid integer") as caught:
        parse('{"kind": "lift", "Seats": "secret"}', Lift, "the answer")

    assert "secret" not in str(caught.value)
