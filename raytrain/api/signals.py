"""Turns SIGINT and SIGTERM into a request to stop at a checkpoint. A second signal ends the run at once."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from raytrain.errors import Stopped


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None

    @contextlib.contextmanager
    def caught(self, request_stop: Callable[[], None] | None = None) -> Iterator[None]:
        """Without `request_stop` there is nothing to save yet, and the first signal raises `Stopped`."""

        def handle(number: int, _frame: object) -> None:
            repeated, self.received = self.received is not None, number
            if repeated or request_stop is None:
                raise Stopped(number)
            threading.Thread(target=request_stop).start()  # the interrupted code may hold a lock that this needs

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
