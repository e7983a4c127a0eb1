"""The KITTI road benchmark's metrics. It needs no torch, so that scoring a folder starts at once."""

import numpy as np

LEVELS = 256


def kitti_scores(histogram: np.ndarray) -> dict[str, float]:
    """From background (row 0) and foreground (row 1) pixels, counted by the highest threshold k/255 that they reach."""
    false, true = histogram[:, ::-1].cumsum(1)[:, ::-1]
    precision, recall = true / np.maximum(true + false, 1), true / max(true[0], 1)
    f_measure = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = int(f_measure.argmax())
    return {
        "max_f": float(f_measure[best]),
        "max_f_threshold": best / (LEVELS - 1),
        "average_precision": float(np.mean([(precision * (recall >= tenths / 10)).max() for tenths in range(11)])),
        "precision": float(precision[best]),
        "recall": float(recall[best]),
        "false_positive_rate": float(false[best] / max(false[0], 1)),
        "false_negative_rate": float(1 - recall[best]),
    }
