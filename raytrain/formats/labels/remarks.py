"""What a format settles by itself while it reads, for the user to hear."""

import threading
from typing import Any

AS_BACKGROUND = "Images without a label file, trained as background"
KEYPOINT_LINES = "Lines with keypoints, of which the box is read"
TURNED_BOXES = "Turned boxes, read as the upright box around each"
SOFT_MASKS = "Masks with soft edges, read as two classes"


class Remarks:
    def __init__(self) -> None:
        self.unlabelled: list[str] = []
        """Images that are left out, because they have no label."""
        self._counts: dict[str, tuple[int, object]] = {}
        self._lock = threading.Lock()

    def add(self, what: str, example: object, count: int = 1) -> None:
        """`what` names the things and what became of them: `Boxes cut at their image's edge`."""
        with self._lock:
            before, first_example = self._counts.get(what, (0, example))
            self._counts[what] = before + count, first_example

    def fields(self) -> dict[str, Any]:
        """Of a `Dataset`."""
        notes = [f"{what}: {count:,} ({example})" for what, (count, example) in self._counts.items() if count]
        return {"unlabelled": self.unlabelled, "notes": notes}
