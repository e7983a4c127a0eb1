"""File names that are not UTF-8, which sample tables and pyarrow cannot hold."""

import contextlib
import os
from collections.abc import Iterator

from raytrain.errors import InputError


@contextlib.contextmanager
def refusing_undecodable_names() -> Iterator[None]:
    """Only a name that is used is refused, wherever a format meets it: the error carries the path."""
    try:
        yield
    except UnicodeEncodeError as error:
        if not "\udc80" <= error.object[error.start] <= "\udcff":  # how Python holds such a name's bytes
            raise
        raise _refusal(error.object.encode(errors="surrogateescape")) from None
    except UnicodeDecodeError as error:
        if not os.path.lexists(error.object):  # a file's content, and not its name
            raise
        raise _refusal(error.object) from None


def _refusal(path: bytes) -> InputError:
    return InputError(
        f"the name {path.decode(errors='backslashreplace')} is not UTF-8. Rename it, here and in any list; "
        "`convmv -r -f latin1 -t utf8 --notest FOLDER` renames all in a folder"
    )
