"""95% intervals over prompts. Rows that share a prompt are not independent, so they are drawn together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DRAWS = 2000
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def ratio(tops: Sequence[float], bottoms: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """sum(tops) / sum(bottoms), with a percentile bootstrap over the distinct prompts."""
    _, group = np.unique(np.array(prompts, dtype=np.uint64), return_inverse=True)
    top, bottom = np.bincount(group, tops), np.bincount(group, bottoms)
    draw = np.random.default_rng(seed)
    samples = (draw.integers(len(top), size=len(top)) for _ in range(_DRAWS))
    low, high = np.percentile([top[sample].sum() / bottom[sample].sum() for sample in samples], [2.5, 97.5])
    return Estimate(float(top.sum() / bottom.sum()), float(low), float(high))


def share(hits: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """Wilson's interval where each prompt has one row, or where all rows agree and a bootstrap would have no width."""
    count, value = len(set(prompts)), sum(hits) / len(hits)
    if count < len(hits) and 0 < value < 1:
        return ratio(hits, [1] * len(hits), prompts, seed)
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(value, max(0.0, min(value, centre - half)), min(1.0, max(value, centre + half)))
