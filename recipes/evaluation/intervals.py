"""95% intervals over prompts. Rows that share a prompt are not independent, so each prompt is one observation.

scores from 0 to 1              Wilson's interval, for as many prompts as their spread is worth
differences of right or wrong   Tango's (Statistics in Medicine 17, 1998)
all else                        a symmetric bootstrap-t, cut off where the metric's range ends
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LEAST_PROMPTS = 20
_DRAWS = 2000
_Z = 1.959964
_FEW_DIFFERENCES = 6  # a bootstrap often draws none of fewer


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    # How far each prompt pulls the value, in the order of their keys. Two estimates on the same prompts are paired.
    pulls: np.ndarray
    is_share: bool = False

    def to_json(self) -> dict[str, float | None]:
        return {"value": self.value, "low": self.low, "high": self.high}

    def minus(self, other: "Estimate", seed: int) -> "Estimate":
        value, pulls = self.value - other.value, self.pulls - other.pulls
        if not (self.is_share and other.is_share):
            return _bootstrapped(value, pulls, seed)
        if len(pulls) >= LEAST_PROMPTS:
            differences = (value + pulls).round(9)
            if set(np.abs(differences)) <= {0, 1} or np.count_nonzero(differences) < _FEW_DIFFERENCES:
                return Estimate(value, *_tango(differences), pulls)
        return _bootstrapped(value, pulls, seed).within(-1.0, 1.0)

    def within(self, least: float, most: float = math.inf) -> "Estimate":
        """Cut the interval to the metric's range. The true value lies in that range, so no coverage is lost."""
        if self.low is None or self.high is None:
            return self
        return self._replace(low=max(self.low, least), high=min(self.high, most))


def estimate(
    statistic: Callable[..., np.ndarray], columns: Sequence[Sequence[float]], prompts: Sequence[int], seed: int
) -> Estimate:
    """`statistic` of the columns' sums."""
    return _bootstrapped(*_jackknife(statistic, columns, prompts), seed)


def ratio(tops: Sequence[float], bottoms: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    return estimate(np.divide, [tops, bottoms], prompts, seed)


def perplexity(losses: Sequence[float], tokens: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """Return the exponential of the loss per token. Each row has its summed loss, and its number of tokens."""
    loss = ratio(losses, tokens, prompts, seed).within(0.0)
    value = float(np.exp(loss.value))
    pulls = value * loss.pulls
    if loss.low is None or loss.high is None:
        return Estimate(value, None, None, pulls)
    return Estimate(value, float(np.exp(loss.low)), float(np.exp(loss.high)), pulls)


def mean(scores: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    if not 0 <= min(scores) <= max(scores) <= 1:
        return ratio(scores, [1] * len(scores), prompts, seed)
    is_binary = set(scores) <= {0, 1} and len(set(prompts)) == len(scores)
    return share(np.divide, [scores, [1] * len(scores)], prompts, is_binary)


def share(
    statistic: Callable[..., np.ndarray],
    columns: Sequence[Sequence[float]],
    prompts: Sequence[int],
    is_binary: bool = False,
) -> Estimate:
    """For a statistic that lies between 0 and 1."""
    value, pulls = _jackknife(statistic, columns, prompts)
    if len(pulls) < LEAST_PROMPTS or not np.isfinite(pulls).all():
        return Estimate(value, None, None, pulls, True)
    count, z = float(len(pulls)), _Z
    if not is_binary and pulls.var() > 1e-15 and 0 < value < 1:  # the spread is then estimated too
        count, z = value * (1 - value) / pulls.var(ddof=1) * count, _student(len(pulls))
    centre = (value + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * math.sqrt(value * (1 - value) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Estimate(value, max(0.0, min(value, centre - half)), min(1.0, max(value, centre + half)), pulls, True)


def _jackknife(
    statistic: Callable[..., np.ndarray], columns: Sequence[Sequence[float]], prompts: Sequence[int]
) -> tuple[float, np.ndarray]:
    _, group = np.unique(np.array(prompts, dtype=np.uint64), return_inverse=True)
    sums = np.array([np.bincount(group, column) for column in columns])
    total = sums.sum(1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        without_each = statistic(*(total - sums))
        return float(statistic(*total)[0]), (len(without_each) - 1) * (without_each.mean() - without_each)


def _bootstrapped(value: float, pulls: np.ndarray, seed: int) -> Estimate:
    count = len(pulls)
    if count < LEAST_PROMPTS or not np.isfinite(pulls).all() or pulls.std() <= 1e-12 * abs(value):
        return Estimate(value, None, None, pulls)
    draw = np.random.default_rng(seed)
    sizes = []
    for part in np.array_split(np.arange(_DRAWS), count // 1000 + 1):  # to bound the memory
        drawn = pulls[draw.integers(count, size=(len(part), count))]
        sizes.append(np.abs(drawn.mean(1)) / np.maximum(drawn.std(1, ddof=1), 1e-9 * pulls.std()) * math.sqrt(count))
    factor = float(np.percentile(np.concatenate(sizes), 95))
    if factor > 1e6:  # nearly all prompts score the same, so many draws have no spread
        factor = _student(count)
    half = factor * float(pulls.std(ddof=1)) / math.sqrt(count)
    return Estimate(value, value - half, value + half, pulls)


def _tango(differences: np.ndarray) -> tuple[float, float]:
    count, gains, losses = len(differences), differences.clip(0).sum(), -differences.clip(None, 0).sum()
    observed = (gains - losses) / count
    truths = np.linspace(-1, 1, 20_001)
    slope = (2 * count - gains + losses) * truths - gains - losses
    loss_rate = (np.sqrt((slope**2 + 8 * count * losses * truths * (1 - truths)).clip(0)) - slope) / (4 * count)
    variance = (2 * loss_rate + truths * (1 - truths)) / count
    plausible = [observed, *truths[(observed - truths) ** 2 <= _Z**2 * variance]]
    return float(min(plausible)), float(max(plausible))


def _student(count: int) -> float:
    """The t distribution's 97.5th percentile, by its series."""
    return _Z + (_Z**3 + _Z) / (4 * (count - 1)) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * (count - 1) ** 2)
