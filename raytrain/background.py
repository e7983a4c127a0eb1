"""Background threads, and checks that are repeated."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from raytrain.object_store import best_effort


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` now and then every `seconds`, while inside. Storage that fails once is tried again."""
    done = threading.Event()

    def repeat() -> None:
        while True:
            with best_effort():
                action()
            if done.wait(seconds):
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def throttled(check: Callable[[], bool], seconds: float) -> Callable[[], bool]:
    """A check that is made at most once in `seconds`, and is false in between."""
    due = 0.0

    def limited() -> bool:
        nonlocal due
        if time.monotonic() < due:
            return False
        due = time.monotonic() + seconds
        return check()

    return limited


def in_background(action: Callable[[], object]) -> Future[object]:
    """Unlike an executor's, this thread does not keep the process from ending."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
