"""Turns SIGINT, SIGTERM and SIGHUP into a request to stop at a checkpoint. A second signal ends the run at once."""

import contextlib
import os
import signal
import stat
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
            if number == signal.SIGHUP:  # the terminal and then the shell each send one
                signal.signal(number, signal.SIG_IGN)
                _detach_from_terminal()
            repeated = self.received is not None
            self.received = number
            if (repeated and number != signal.SIGHUP) or request_stop is None:
                raise Stopped(number)
            threading.Thread(target=request_stop).start()  # the interrupted code may hold a lock that this needs

        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]
        numbers = numbers if threading.current_thread() is threading.main_thread() else []
        previous_handlers = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                if (number, self.received) != (signal.SIGHUP, signal.SIGHUP):
                    signal.signal(number, handler)


def _detach_from_terminal() -> None:
    """Writing to a closed terminal fails, and so does writing to a pipe whose reader ended with it."""
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)
