"""A JSON Schema of recipes as they are written, short forms included, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from raytrain import registry
from raytrain.recipe.loading import SHORT_FORMS
from raytrain.recipe.schema import Recipe

Schema = dict[str, Any]
_TEXT = {"type": "string"}
_USERS_OWN = _TEXT | {"pattern": ":"}
# By the function that reads them: what a key takes beside its own type.
_ALSO: dict[str, list[Schema]] = {
    "_twice": [{"type": "number"}],
    "_listed": [_TEXT],
    "_worker_range": [_TEXT],
    "_over_the_default": [{"enum": [False, "none", "off", "no"]}],
    "_join_nested_names": [{"type": "object"}],
    "_short_forms": [_TEXT],
}
_INSTEAD: dict[str, Schema] = {
    "_as_its_type": {"anyOf": [{"$ref": "#/$defs/AnyTask"}, {"type": "null"}]},
    "_as_its_format": {"anyOf": [{"$ref": "#/$defs/AnyData"}, _TEXT]},
}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        name, own = schema["function"]["function"].__name__, super().function_before_schema(schema)
        return dict(_INSTEAD.get(name) or ({"anyOf": [own, *_ALSO[name]]} if name in _ALSO else own))

    def model_schema(self, schema: Any) -> Schema:
        own = super().model_schema(schema)
        own.pop("required", None)  # a recipe that extends another may leave anything out
        return own | {"additionalProperties": False}

    def get_json_ref_counts(self, json_schema: Any) -> Any:
        return super().get_json_ref_counts(_without_own_references(json_schema))


def _without_own_references(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _without_own_references(each) for key, each in schema.items() if "/Any" not in str(each)[:12]}
    return [_without_own_references(each) for each in schema] if isinstance(schema, list) else schema


def recipe_schema() -> Schema:
    types = {name: registry.task_spec_class(name) for name in registry.TASK_TYPES}
    formats = {name: registry.format_class(name) for name in registry.FORMATS}
    models = [Recipe, *types.values(), *formats.values()]
    references, whole = models_json_schema([(each, "validation") for each in models], schema_generator=_AsWritten)

    def one_of(key: str, kinds: dict[str, Any]) -> Schema:
        cases = [
            {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": references[kind, "validation"]}
            for name, kind in kinds.items()
        ]
        return {"type": "object", "properties": {key: {"anyOf": [{"enum": list(kinds)}, _USERS_OWN]}}, "allOf": cases}

    definitions = whole["$defs"] | {"AnyTask": one_of("type", types), "AnyData": one_of("format", formats)}
    recipe = definitions.pop("Recipe")
    for key, other in {**dict.fromkeys(SHORT_FORMS, _TEXT), "stages": {"type": "array"}}.items():
        recipe["properties"][key] = {"anyOf": [recipe["properties"][key], other]}
    return {"$schema": _AsWritten.schema_dialect, **recipe, "$defs": definitions}
