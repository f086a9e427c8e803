"""The recipe as a JSON Schema, with which editors complete and check keys."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source

EXPONENT = r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"  # YAML 1.1 reads 1e-4 as text
OWN_TASK = r"^[\w.]+:\w+$"


class _AsWritten(GenerateJsonSchema):
    """Also allows the short forms that recipes may use."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": EXPONENT}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().function_before_schema(schema)
        return {"anyOf": [found, found["items"]]} if "items" in found else found  # a lone item needs no list


def json_schema(recipe: type[Recipe], tasks: list[str]) -> dict[str, Any]:
    schema = recipe.model_json_schema(schema_generator=_AsWritten)
    keys, sections = schema["properties"], schema["$defs"]
    sections[Source.__name__]["type"] = ["object", "string"]  # a source may be its path alone
    sections["Model"]["properties"]["lora"]["anyOf"].append({"type": "boolean"})
    sections["Source"]["properties"]["header"]["anyOf"].append({"type": "boolean"})
    for name, key in keys.items():
        if "$ref" in key:  # a section whose keys are all commented out
            keys[name] = {"anyOf": [{"$ref": key["$ref"]}, {"type": "null"}]}
    own_task = {"type": "string", "pattern": OWN_TASK}
    keys["task"] = {"description": keys["task"]["description"], "anyOf": [{"enum": tasks}, own_task]}
    # A task of the user's own may add keys.
    del schema["additionalProperties"]
    closed = {"if": {"properties": {"task": {"enum": tasks}}}, "then": {"propertyNames": {"enum": list(keys)}}}
    return {"$schema": _AsWritten.schema_dialect} | schema | closed | {"title": "Stillhouse recipe"}
