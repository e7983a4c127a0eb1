"""Work that repeats on a thread of its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator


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
