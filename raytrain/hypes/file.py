"""One hypes file, which remembers what was read of it, so that no key is dropped in silence."""

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from raytrain.errors import InputError, some
from raytrain.recipe.fields import flatten
from raytrain.recipe.yaml_text import MAX_CHARACTERS
from raytrain.storage import StoragePath

T = TypeVar("T")
_REQUIRED: Any = object()
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|(?://|#).*')


class Hypes:
    def __init__(self, place: StoragePath) -> None:
        self.place, self._read = place, set[str]()
        text = place.read_text()
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{place} is longer than {MAX_CHARACTERS:,} characters")
        try:
            tree = json.loads(_STRING_OR_COMMENT.sub(r"\1", text))
            self.keys = flatten(tree)
        except (ValueError, RecursionError, AttributeError) as error:
            raise InputError(f"{place} is not a JSON object: {error}") from None

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        value = self.keys.get(key)
        if value is None and default is _REQUIRED:
            raise self.refusal(key, "this key is required")
        return default if value is None else value

    def choice(self, key: str, meanings: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """A Python file is known by its name alone."""
        value = self(key, default)
        name = posixpath.basename(str(value).replace("\\", "/")) if key.endswith("_file") else value
        if name not in list(meanings):
            raise self.refusal(key, f"{value!r} has no counterpart; known are {some(list(meanings), 9)}")
        return meanings[name]

    def expect(self, key: str, value: Any, why: str) -> None:
        if self(key, value) != value:
            raise self.refusal(key, f"only {json.dumps(value)} can be mapped, since {why}")

    def refusal(self, key: str, why: str) -> InputError:
        return InputError(f"{self.place}: {key}: {why}")

    def unread(self, known: Collection[str]) -> list[str]:
        """The keys without effect. One that is not `known` to be such is refused."""
        left = [key for key in self.keys if key not in self._read]
        if unknown := [key for key in left if key not in known and not key.endswith("_url")]:
            raise self.refusal(some(unknown), "unknown, so what it does cannot be mapped")
        return left
