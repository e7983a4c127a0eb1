"""YAML as people mean it: `1e-3` is a number, `no` and `01` are strings, and a repeated key is an error."""

import functools
import re
from typing import Any

import yaml

from raytrain.errors import InputError, redact
from raytrain.recipe.fields import FileText, WrittenFloat, WrittenInt, WrittenNumber, plain_numbers

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # after aliases are expanded

_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{form})$")) for tag, form in _PLAIN_SCALARS.items()]
    }


class _SpellingLoader(_Loader):
    """Its numbers remember how they were written."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) in (int, float):
            value = WrittenInt(value) if isinstance(value, int) else WrittenFloat(value)
            value.text = node.value
        return value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len({key.value for key, _ in node.value}):  # 1.1 and 1.10 are one number, but two names
            return {key.value: self.construct_object(value, deep) for key, value in node.value}
        return mapping


class _Dumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # Text is quoted if either this reader or a standard one would take it for something else.
        standard = super().resolve(kind, value, implicit)
        return _Loader("").resolve(kind, value, implicit) if standard == self.DEFAULT_SCALAR_TAG else standard

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(redact(str(text))))
_Dumper.add_representer(str, _Dumper.yaml_multi_representers[str])


def parse(text: str, origin: str, folder: str = "", as_text: bool = False) -> Any:
    """Errors name `origin`, and paths are relative to `folder`. With `as_text`, `1.10` and `true` are names too."""
    return _anchored(_parsed_once(text, origin, yaml.BaseLoader if as_text else _Loader), folder)


def parse_keys(text: str, origin: str, folder: str = "") -> Any:
    """As `parse`, for a user's recipe keys: only the key says whether `1.10` is a number or a name."""
    return _anchored(_parsed(text, origin, _SpellingLoader), folder)


def refuse_longer(characters: float, origin: object) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{origin} is longer than {MAX_CHARACTERS:,} characters")


def _parsed(text: str, origin: str, loader_class: type[yaml.BaseLoader | _Loader]) -> Any:
    refuse_longer(len(text), origin)
    try:
        _check_events(text, origin)
        loader = loader_class(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_nodes(node, origin)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise InputError(f"{origin}, line {line}: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: {error}") from None


# One command reads a stored recipe several times. `_anchored` gives each reader a copy.
_parsed_once = functools.lru_cache(maxsize=8)(_parsed)


def dump(value: Any, on_one_line: bool = False) -> str:
    """YAML text, with credentials removed."""
    layout: Any = {"default_flow_style": on_one_line or None, "width": MAX_CHARACTERS if on_one_line else 120}
    return str(yaml.dump(plain_numbers(value), Dumper=_Dumper, sort_keys=False, allow_unicode=True, **layout))


def _check_events(text: str, origin: str) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if (tag := getattr(event, "tag", None)) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(problem=f"the tag {tag} is not read", problem_mark=event.start_mark)  # type: ignore[arg-type]
        if depth > MAX_DEPTH:
            raise InputError(f"{origin} is nested more than {MAX_DEPTH} deep")


def _check_nodes(root: yaml.Node, origin: str) -> None:
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{origin}: its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"{origin}, line {line}: a key must be a name or a number")
                if key.value in seen:
                    raise InputError(f"{origin}, line {line}: the key '{key.value}' is repeated")
                seen.add(key.value)
                pending.append((value, depth + 1))


def _anchored(value: Any, folder: str) -> Any:
    """A copy whose strings and numbers know `folder`, in case they are paths."""
    if isinstance(value, dict):
        return {key: _anchored(inner, folder) for key, inner in value.items()}
    if isinstance(value, list):
        return [_anchored(inner, folder) for inner in value]
    if isinstance(value, str) and folder:
        value = FileText(value)
    if isinstance(value, FileText | WrittenNumber):
        value.folder = folder
    return value
