"""Work on a thread of its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` now and then every `seconds`, while inside. Storage that fails once is tried again."""
    done = threading.Event()

    def repeat() -> None:
        while True:
            with contextlib.suppress(OSError):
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


def in_background(action: Callable[[], object]) -> Future[object]:
    """Unlike an executor's, this thread does not keep the process from ending."""
    outcome: Future[object] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    return outcome
