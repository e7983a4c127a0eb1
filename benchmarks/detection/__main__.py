"""Detection against Ultralytics, with the same encoder and the same time: python -m benchmarks.detection DATA

Each side's pace is measured first, and it then trains for as many epochs or steps as fit into its time. So its
learning rate decays to the end. Start-up and validation are charged to neither.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

from benchmarks.detection import datasets, ours, yolo
from benchmarks.harness import isolated

MINUTES, TARGET_LEAD = 9, 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--choosing", action="store_true", help="score the images on which defaults are chosen")
    arguments, leads = parser.parse_args(), []
    for name, read in datasets.DATASETS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            datasets.write(read(arguments.data / name, arguments.choosing), folder)
            runs = {
                "Ultralytics": (functools.partial(yolo.train, name, folder), 3, MINUTES),
                "raytrain, a third of the time": (functools.partial(ours.train, folder), 60, MINUTES / 3),
                "raytrain": (functools.partial(ours.train, folder), 60, MINUTES),
            }
            scores = []
            for side, (train, trial_length, minutes) in runs.items():
                _, pace = isolated(functools.partial(train, trial_length))
                length = round(60 * minutes / pace)
                ap, ap50 = datasets.score(folder, isolated(functools.partial(train, length))[0])
                print(f"{name}, {side}: {length} x {pace:.3f} s, AP {ap:.3f}, AP50 {ap50:.3f}", flush=True)
                scores.append(ap)
        print(f"{name}: its AP in a third of the time: {'met' if scores[1] >= scores[0] else 'MISSED'}")
        leads.append(scores[2] - scores[0])
    outcome = "met" if min(leads) > 0 and statistics.fmean(leads) >= TARGET_LEAD else "MISSED"
    print(f"Mean lead at equal time: {statistics.fmean(leads):.3f} (target {TARGET_LEAD}: {outcome})")


if __name__ == "__main__":
    main()
