"""One hypes file, which records the keys that were read, so that none is dropped silently."""

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from raytrain.errors import InputError, some
from raytrain.recipe.fields import flatten
from raytrain.recipe.yaml_text import refuse_longer
from raytrain.storage import StoragePath

T = TypeVar("T")
_REQUIRED: Any = object()
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|(?://|#).*')


class Hypes:
    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self._read = set[str]()
        text = path.read_text()
        refuse_longer(len(text), path)
        try:
            tree = json.loads(_STRING_OR_COMMENT.sub(r"\1", text))
            self.keys = flatten(tree)
        except (ValueError, RecursionError, AttributeError) as error:
            raise InputError(f"{path} is not a JSON object: {error}") from None

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        value = self.keys.get(key)
        if value is None and default is _REQUIRED:
            raise self.refusal(key, "this key is required")
        return default if value is None else value

    def choice(self, key: str, meanings: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """What the key's value maps to. A Python file is matched by its base name."""
        value = self(key, default)
        name = posixpath.basename(str(value).replace("\\", "/")) if key.endswith("_file") else value
        if name not in list(meanings):
            raise self.refusal(key, f"{value!r} has no counterpart; known are {some(list(meanings), 9)}")
        return meanings[name]

    def expect(self, key: str, value: Any, why: str) -> None:
        if self(key, value) != value:
            raise self.refusal(key, f"only {json.dumps(value)} can be mapped, since {why}")

    def refusal(self, key: str, why: str) -> InputError:
        return InputError(f"{self.path}: {key}: {why}")

    def unread(self, known: Collection[str]) -> list[str]:
        """The keys that were never read. Each must be `known` to have no effect."""
        unread = [key for key in self.keys if key not in self._read]
        if unknown := [key for key in unread if key not in known and not key.endswith("_url")]:
            raise self.refusal(some(unknown), "unknown, so what it does cannot be mapped")
        return unread
