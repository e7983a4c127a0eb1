"""The driver's requests to the workers, as two small files in the run folder."""

import json
import threading
import uuid

from raytrain.folders.run import RunFolder, write_json


class Control:
    def __init__(self, run: RunFolder) -> None:
        self.attempt_file, self.stop_file = run.root / ".turn", run.root / ".stop"
        self.stopping = threading.Event()
        """Tells this process of its own `stop` at once. In object storage the files are polled only now and then."""

    def new_attempt(self) -> str:
        """Name the one worker group that may write from now on. An earlier one can outlive its driver or node."""
        attempt_id = uuid.uuid4().hex
        write_json(self.attempt_file, {"turn": attempt_id, "pause": False})
        return attempt_id

    def pause(self, attempt_id: str) -> None:
        """Ask a worker group to save and return, so that another can take over."""
        write_json(self.attempt_file, {"turn": attempt_id, "pause": True})

    def stop(self) -> None:
        self.stopping.set()
        self.stop_file.write(b"")

    def is_stopped(self) -> bool:
        return self.stopping.is_set() or self.stop_file.is_file()

    def is_current(self, attempt_id: str) -> bool:
        return self._read_attempt().get("turn") == attempt_id

    def should_return(self, attempt_id: str) -> bool:
        return self.is_stopped() or self._read_attempt() != {"turn": attempt_id, "pause": False}

    def clear(self) -> None:
        self.attempt_file.remove()
        self.stop_file.remove()

    def _read_attempt(self) -> dict[str, object]:
        try:
            return dict(json.loads(self.attempt_file.read()))
        except FileNotFoundError:
            return {}
