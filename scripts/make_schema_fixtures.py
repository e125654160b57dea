"""Writes tests/fixtures/text/schemas.json: JSON schemas, and instances that the jsonschema package has classified.

The instances are a few examples of each schema, and every variant of them with one member reordered, removed or changed.
"""

import datetime
import decimal
import enum
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic

OUTPUT_PATH = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "text" / "schemas.json"
REPLACEMENTS: list[Any] = [None, True, -3, 2.5, "", "x y", [], {}]
FORMAT_CHECKER = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])


@dataclass
class Case:
    name: str
    schema: dict[str, Any]
    examples: list[Any]
    # The keywords that lowbit cannot enforce. The oracle does not see them.
    skipped_keywords: list[str] = field(default_factory=list)


class Unit(enum.Enum):
    CELSIUS = "°C"
    KELVIN = 'K"'


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)] = 9


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: Annotated[str, pydantic.Field(min_length=1, max_length=3)] | None = None


class Household(pydantic.BaseModel):
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
    unit: Unit = Unit.CELSIUS
    position: tuple[float, str]
    rate: Annotated[float, pydantic.Field(gt=0, lt=0.25)] = 0.1
    counts: dict[str, int] = {}


class Tree(pydantic.BaseModel, extra="forbid"):
    value: int
    children: list["Tree"] = []


class Invoice(pydantic.BaseModel):
    count: int
    day: datetime.date
    key: uuid.UUID
    price: decimal.Decimal
    tags: set[str]


def describe_object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def list_cases() -> list[Case]:
    string, integer = {"type": "string"}, {"type": "integer"}
    safe_integer = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
    pets = [{"kind": "cat", "lives": 9}, {"kind": "dog", "name": "Ré🙂"}]
    household = {"pets": pets, "unit": 'K"', "position": [-1.5, "a"], "rate": 1e-05, "counts": {"é": 1}}
    invoice = {"count": 1, "day": "2024-02-29", "key": str(uuid.UUID(int=7)), "price": "1.50", "tags": ["a", "a"]}
    edits = {"type": "array", "minItems": 1, "maxItems": 2, "items": describe_object(["old"], old=string, new=string)}
    return [
        Case("pydantic", Household.model_json_schema(), [household]),
        Case(
            "pydantic recursion", Tree.model_json_schema(), [{"value": 1, "children": [{"value": 2, "children": []}]}]
        ),
        Case("pydantic Decimal and set", Invoice.model_json_schema(), [invoice], ["uniqueItems"]),
        Case(
            "zod",
            {"$schema": "http://json-schema.org/draft-07/schema#"}
            | describe_object(
                ["limit"],
                limit=safe_integer,
                note={"anyOf": [{"not": {}}, string]},
                copy={"$ref": "#/properties/limit"},
                pair={"type": "array", "items": [string, integer], "additionalItems": False},
                env={"type": "object", "propertyNames": string, "additionalProperties": {"type": ["string", "null"]}},
            ),
            [{"limit": 5, "note": "a\nb", "copy": 0, "pair": ["a", 1], "env": {"HOME": "/", "x y": None}}],
        ),
        Case(
            "coding agent",
            describe_object(
                ["path", "edits"],
                path={"type": "string", "pattern": r'^(?:[a-z]|\\|")+\.rs$|^\d\n'},
                edits=edits,
                timeout={"type": "number", "exclusiveMinimum": 0, "maximum": 600000},
                **{"-i": {"type": "boolean"}},
            ),
            [{"path": 'a\\".rs', "edits": [{"old": "<a>", "new": "'\t"}], "timeout": 1.5, "-i": True}]
            + [{"path": path, "edits": [{"old": ""}] * 3} for path in ["1\nx", "a.rs!"]]
            + [{"path": "1\nx", "edits": [{"old": ""}]}],
        ),
        Case(
            "constants",
            describe_object(
                [],
                mode={"enum": [1, "one", None, [1, {"a": 2, "b": 3}]]},
                size={"type": "integer", "enum": [1, 2.5, 30], "maximum": 10},
                step={"type": "integer", "multipleOf": 5, "minimum": -10},
                never=False,
            ),
            [{"mode": [1, {"a": 2, "b": 3}], "size": 1, "step": -10}, {"mode": "one"}, {"size": 30}, {"never": 1}],
        ),
        Case(
            "intersection",
            {
                "type": "object",
                "allOf": [{"properties": {"a": {"minimum": 0}}}, {"properties": {"a": integer, "b": string}}],
                "anyOf": [{"required": ["a"]}, {"required": ["b", "c"]}],
            },
            [{"a": 1, "b": "x", "c": [None]}, {"b": "x", "c": 1}],
        ),
        Case(
            "member counts",
            describe_object(["a"], a=integer, b=integer, c=integer, d=integer)
            | {"minProperties": 2, "maxProperties": 3},
            [{"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3, "d": 4}],
        ),
        Case(
            "overlapping patterns",
            describe_object([], xy={"minimum": 1}) | {"patternProperties": {"^x": integer, "y$": {"maximum": 2}}},
            [{"xy": 2, "xay": 1, "x": 7, "y": "a"}, {"xy": 3}, {"xay": 3}, {"z": 1}],
        ),
        Case(
            "conditions",
            describe_object(["a"], a=integer, b=string)
            | {"if": {"required": ["b"]}, "then": False, "not": {"required": ["a"]}, "dependentRequired": {"a": ["b"]}},
            [{"a": 1, "b": "x"}],
            ["if", "not", "dependentRequired"],
        ),
        Case(
            "addresses",
            {"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}, {"format": "date"}]},
            [
                "10.0.0.255",
                "10.0.0.256",
                "::",
                "1::2:3.4.5.6",
                "1:2:3:4:5:6:7::",
                "1::2::3",
                "1900-02-29",
                "2000-02-29",
            ],
        ),
    ]


def remove_keywords(schema: Any, keywords: list[str]) -> Any:
    if isinstance(schema, list):
        return [remove_keywords(item, keywords) for item in schema]
    if isinstance(schema, dict):
        return {key: remove_keywords(value, keywords) for key, value in schema.items() if key not in keywords}
    return schema


def list_variants(value: Any) -> Iterator[Any]:
    """Yields each value that differs from `value` by one change at any depth."""
    yield from REPLACEMENTS
    if isinstance(value, dict):
        yield dict(reversed(value.items()))
        yield value | {"other": 1}
        for key in value:
            yield {other_key: item for other_key, item in value.items() if other_key != key}
            yield from (value | {key: variant} for variant in list_variants(value[key]))
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], variant, *value[index + 1 :]] for variant in list_variants(item))


def classify_instances(case: Case) -> dict[str, Any]:
    schema = remove_keywords(case.schema, case.skipped_keywords)
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=FORMAT_CHECKER)
    instances = {json.dumps(instance): instance for instance in [*case.examples, *list_variants(case.examples[0])]}
    return {
        "name": case.name,
        "schema": case.schema,
        "skipped_keywords": case.skipped_keywords,
        "valid": [instance for instance in instances.values() if validator.is_valid(instance)],
        "invalid": [instance for instance in instances.values() if not validator.is_valid(instance)],
    }


def main() -> None:
    lines = [json.dumps(classify_instances(case), ensure_ascii=False, separators=(",", ":")) for case in list_cases()]
    OUTPUT_PATH.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
