import re
from collections.abc import Collection

import numpy as np

from raytrain.storage import StoragePath
from raytrain.tasks.reporting import Collected, Reporter


class FeatureReporter(Reporter):
    extras = {"mat": "feat_<folder>.mat for each folder of inputs, as the official MATLAB scorers read them"}  # noqa: RUF012

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """`features.npy` has the table's rows, in its order."""
        by_folder: dict[str, list[np.ndarray]] = {}
        with (folder / "features.npy").writing() as file:
            for batch in predictions.batches:
                features = batch["features"].flatten().to_numpy().reshape(len(batch), -1)
                if not file.tell():
                    header = {"descr": "<f4", "fortran_order": False, "shape": (predictions.count, features.shape[1])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(features.tobytes())
                for name, row in zip(batch["name"].to_pylist() if "mat" in extras else (), features, strict=False):
                    by_folder.setdefault(name.partition("/")[0] if "/" in name else "all", []).append(row)
            if not file.tell():
                np.save(file, np.zeros((0, 0), np.float32))
        for name, rows in by_folder.items():
            from scipy.io import savemat

            with (folder / f"feat_{re.sub('^(bounding_box|bbox)_', '', name)}.mat").writing() as file:
                savemat(file, {"features": np.stack(rows)})
