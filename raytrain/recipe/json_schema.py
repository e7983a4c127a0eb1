"""A JSON Schema of recipes as they are written, short forms included, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from raytrain import registry
from raytrain.recipe.loading import SHORT_FORMS
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import PartKeys

Schema = dict[str, Any]
_TEXT = {"type": "string"}
_CLASS_NAME = _TEXT | {"pattern": ":"}
_PARTS = {"type": "array", "minItems": 1, "items": {"anyOf": [{"$ref": "#/$defs/AnyPart"}, _TEXT]}}
# By validator name: the other forms that a key accepts, beside its declared type or instead of it.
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
    "as_its_format": {"anyOf": [{"$ref": "#/$defs/AnyData"}, _TEXT]},
    "_as_one_format": {"anyOf": [{"$ref": "#/$defs/AnyData"}, _TEXT, _PARTS]},
}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        validator = schema["function"]["function"].__name__
        declared = super().function_before_schema(schema)
        if validator in _ALSO:
            return {"anyOf": [declared, *_ALSO[validator]]}
        return dict(_INSTEAD.get(validator, declared))

    def model_schema(self, schema: Any) -> Schema:
        generated = super().model_schema(schema)
        generated.pop("required", None)  # a recipe that extends another may leave anything out
        return generated | {"additionalProperties": False}

    def get_json_ref_counts(self, json_schema: Any) -> Any:
        return super().get_json_ref_counts(_without_any_refs(json_schema))


def _without_any_refs(schema: Any) -> Any:
    """pydantic cannot resolve `AnyTask`, `AnyData` and `AnyPart`, which are defined only after it has run."""
    if isinstance(schema, dict):
        return {key: _without_any_refs(value) for key, value in schema.items() if "/Any" not in str(value)[:12]}
    return [_without_any_refs(item) for item in schema] if isinstance(schema, list) else schema


def recipe_schema() -> Schema:
    types = {name: registry.task_spec_class(name) for name in registry.TASK_TYPES}
    formats = {name: registry.format_class(name) for name in registry.FORMATS}
    models: Any = [(model, "validation") for model in (Recipe, *types.values(), *formats.values())]
    references, whole = models_json_schema(models, schema_generator=_AsWritten)

    def one_of(key: str, kinds: dict[str, Any]) -> Schema:
        cases = [
            {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": references[kind, "validation"]}
            for name, kind in kinds.items()
        ]
        return {"type": "object", "properties": {key: {"anyOf": [{"enum": list(kinds)}, _CLASS_NAME]}}, "allOf": cases}

    definitions = whole["$defs"] | {"AnyTask": one_of("type", types), "AnyData": one_of("format", formats)}
    # A format's definition allows no further keys, so in a list it has a copy that takes those of a part too.
    part_keys, definitions["AnyPart"] = PartKeys.model_json_schema()["properties"], one_of("format", formats)
    for case in definitions["AnyPart"]["allOf"]:
        alone = definitions[case["then"]["$ref"].rpartition("/")[2]]
        case["then"] = {"properties": alone["properties"] | part_keys, "additionalProperties": False}
    recipe = definitions.pop("Recipe")
    for key, short_form in {**dict.fromkeys(SHORT_FORMS, _TEXT), "stages": {"type": "array"}}.items():
        recipe["properties"][key] = {"anyOf": [recipe["properties"][key], short_form]}
    return {"$schema": _AsWritten.schema_dialect, **recipe, "$defs": definitions}
