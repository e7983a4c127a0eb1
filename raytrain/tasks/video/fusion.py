"""From clips' logits to their video's. It needs no torch."""

import numpy as np


def fused_clips(logits: np.ndarray, how: str) -> np.ndarray:
    if how == "probabilities":
        return np.asarray(np.log(softmax(logits).mean(0).clip(min=1e-30)))
    return np.asarray(logits.mean(0) if how == "avg" else logits[-1])


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def top_accuracy(logits: np.ndarray, labels: np.ndarray, among: int = 1) -> float:
    """A tie counts against the true class."""
    return float(((~(logits < logits[np.arange(len(labels)), labels, None])).sum(1) <= among).mean())
