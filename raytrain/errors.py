"""The ways in which a command ends early, and help with their wording."""

import difflib
import importlib.util
import re
from collections.abc import Iterable, Sequence

_AZURE_URI = re.compile(r"(abfss?://[^/\s:@]*)(?::[^\s@]*(?=@))?([^\s?]*)(?:\?([^\s'\"]*))?")
_AZURE_OPTIONS = re.compile(
    r"(?:\w+_storage_authority|credential_kind|client_id|tenant_id|enable_tls|background_writes)="
)


def redact(text: str) -> str:
    """Remove the user, password and signature from every URI in `text`."""
    text = re.sub(r"(?<=[?&]sig=)[^&\s]+", "", _AZURE_URI.sub(_without_azure_secrets, text))
    return re.sub(r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/\s:@]*:[^\s@]*|[^/\s@]*)@", "", text)


def _without_azure_secrets(uri: re.Match[str]) -> str:
    """What stands before its @ is a container or an account, and any option but these few is part of a secret."""
    options = "&".join(filter(_AZURE_OPTIONS.match, (uri[3] or "").split("&")))
    return f"{uri[1]}{uri[2]}{'?' * bool(options)}{options}"


class InputError(Exception):
    """A mistake in what the user gave. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class TrainingError(Exception):
    """Training could not go on."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class StorageError(TrainingError):
    """Object storage kept failing. It is no `OSError`, which would count against the file that was being read."""


class Stopped(KeyboardInterrupt):
    """SIGINT, SIGTERM or SIGHUP ended the run. It can be resumed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that offers the nearest known word, or else lists them."""
    words = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), words, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {some(words, 30)}"


def some(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    shown = [str(item) for item in items[:most]]
    return separator.join([*shown, f"and {len(items) - most} more"] if len(items) > most else shown)


def refuse_newer(version: int, supported: int, path: object) -> None:
    if version > supported:
        raise InputError(f"{path} has format {version}, and this raytrain reads up to {supported}; upgrade raytrain")


def refuse_without_onnx(*modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise InputError(f"ONNX needs {some(missing)}, of the extra `onnx`: pip install onnx onnxruntime onnxscript")
