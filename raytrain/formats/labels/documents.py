"""Reads users' JSON and XML files."""

import codecs
import json
import math
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from raytrain.errors import InputError
from raytrain.storage import MAX_TEXT_BYTES, StoragePath

T = TypeVar("T")


def read_json(file: StoragePath, shape: Any = Any, expected: str = "") -> Any:
    """`shape` is a type that msgspec decodes, which builds nothing that it does not name. `expected` describes it."""
    decoder = msgspec.json.Decoder(shape, strict=False)
    content = _content(file)
    try:
        try:
            return decoder.decode(memoryview(content)[len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8) :])
        except msgspec.ValidationError:
            raise
        except ValueError:  # Python's own parser takes the NaN that it writes, and names the line of a mistake
            return decoder.decode(msgspec.json.encode(json.loads(file.read_text())))
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is not {expected or 'usable JSON'}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from None


def converted(value: Any, shape: type[T], where: str) -> T:
    """A part of what `read_json` gave."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None


def read_xml(file: StoragePath) -> Element:
    try:
        return ElementTree.fromstring(_content(file).removeprefix(codecs.BOM_UTF8).lstrip())
    except DefusedXmlException:
        raise InputError(f"{file} declares XML entities, which are not expanded. Remove its DOCTYPE") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{file} is not XML: {error}") from None


def number_in(text: str | None, name: str, where: str) -> float:
    """Of an XML element or attribute."""
    try:
        number = float(text or "")
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{where}: {name} should be a number, such as 10.5, not '{(text or '').strip()[:40]}'")
    return number


def _content(file: StoragePath) -> bytes:
    try:
        return file.read_within(MAX_TEXT_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None
