"""The driver's word to the workers, as two small files in the run folder."""

import json
import threading
import uuid

from raytrain.tracking.run_folder import RunFolder, write_json


class Control:
    def __init__(self, run: RunFolder) -> None:
        self.turn_file, self.stop_file = run.place / ".turn", run.place / ".stop"
        self.stopping = threading.Event()
        """Tells this process of its own `stop` at once. In object storage the files are looked at only now and then."""

    def new_turn(self) -> str:
        """Name the one team that may write from now on. Workers of an earlier one can outlive their driver or node."""
        turn = uuid.uuid4().hex
        write_json(self.turn_file, {"turn": turn, "pause": False})
        return turn

    def pause(self, turn: str) -> None:
        """Ask a team to save and return, so that another can take over."""
        write_json(self.turn_file, {"turn": turn, "pause": True})

    def stop(self) -> None:
        self.stopping.set()
        self.stop_file.write(b"")

    def is_stopped(self) -> bool:
        return self.stopping.is_set() or self.stop_file.is_file()

    def is_turn_of(self, turn: str) -> bool:
        return self._turn().get("turn") == turn

    def should_return(self, turn: str) -> bool:
        return self.is_stopped() or self._turn() != {"turn": turn, "pause": False}

    def clear(self) -> None:
        self.turn_file.remove()
        self.stop_file.remove()

    def _turn(self) -> dict[str, object]:
        try:
            return dict(json.loads(self.turn_file.read()))
        except FileNotFoundError:
            return {}
