"""Adjusts the schemas that pydantic writes for Python types, so that a model can be held to them."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue


class ForGeneration(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        written = super().generate_inner(schema)
        if schema["type"] in ("set", "frozenset"):
            written.pop("uniqueItems", None)  # No grammar can enforce it, and a set drops repeats as it is read.
        return written

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Allow only a number. pydantic also allows a string, which a model could fill with anything."""
        number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        return number

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            written["patternProperties"] = {"^-?(0|[1-9][0-9]*)$": written.get("additionalProperties", True)}
            written["additionalProperties"] = False
        return written

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))


def _closed(written: JsonSchemaValue) -> JsonSchemaValue:
    """Forbid keys that the type would ignore, on which a model could spend its whole budget."""
    if "properties" in written:
        written.setdefault("additionalProperties", False)
    return written
