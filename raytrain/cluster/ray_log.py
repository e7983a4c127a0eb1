"""Sends what Ray prints to a log file."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def diverted(log: TextIO) -> Iterator[None]:
    """Ray prints through Python's standard streams, and so do the handlers of its loggers."""
    original = sys.stderr
    _move_handlers(original, log)
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield
    finally:
        _move_handlers(log, original)


@contextlib.contextmanager
def descriptors_diverted(log: TextIO) -> Iterator[None]:
    """For compiled code, and for the processes that are started meanwhile."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(log.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _move_handlers(old: TextIO, new: TextIO) -> None:
    for name in list(logging.root.manager.loggerDict):
        for handler in logging.getLogger(name).handlers:
            if type(handler) is logging.StreamHandler and handler.stream is old:
                handler.setStream(new)
