"""Put a 95% interval around a metric: the range in which its value on unlimited data of the same kind probably lies.

    mean([1] * 30 + [0] * 70, prompts=range(100), seed=0)      0.30, from 0.22 to 0.40

Rows that share a prompt tend to be right or wrong together, so each prompt counts as one observation. Every function
takes `prompts`, which has a key for each row's prompt.

The first step is always to see how far the metric moves when one prompt is left out (the "jackknife"). That gives each
prompt a *pull*. For a plain mean, it is the prompt's score minus the mean. With pulls, a ratio or an F1 score can be
treated as if it were a mean: the more they vary, the wider the interval. The second step depends on the metric:

scores from 0 to 1              Wilson's interval, which stays accurate near 0 and 1
differences of right or wrong   Tango's interval (Statistics in Medicine 17, 1998), its counterpart for two models
all else                        a symmetric bootstrap-t, which draws from the pulls to see how far their mean strays
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Computes a metric from the sums of some columns, as `np.divide` does. It gets arrays, and works element by element.
Statistic = Callable[..., np.ndarray]

LEAST_PROMPTS = 20  # With fewer, an interval misses the truth too often, so none is given.
_DRAWS = 2000  # how many samples the bootstrap draws
_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations of its mean.
_FEW_DIFFERENCES = 6  # If two models differ on fewer prompts, a bootstrap's sample often has none of them.


class Estimate(NamedTuple):
    """A metric's value and its 95% interval. `low` and `high` are None if the data can't give an interval."""

    value: float
    low: float | None
    high: float | None
    pulls: np.ndarray  # one for each prompt, in the order of the prompts' keys
    is_share: bool = False  # whether the metric always lies between 0 and 1

    def to_json(self) -> dict[str, float | None]:
        return {"value": self.value, "low": self.low, "high": self.high}

    def minus(self, other: "Estimate", seed: int) -> "Estimate":
        """Return the difference from an estimate on the same prompts.

        The pulls are subtracted prompt by prompt, so a prompt that is hard for both models adds no uncertainty.
        """
        value = self.value - other.value
        pulls = self.pulls - other.pulls
        if not (self.is_share and other.is_share):
            return _bootstrap(value, pulls, seed)

        if len(pulls) >= LEAST_PROMPTS:
            differences = (value + pulls).round(9)  # This is each prompt's own difference, without rounding noise.
            are_right_or_wrong = set(np.abs(differences)) <= {0, 1}
            if are_right_or_wrong or np.count_nonzero(differences) < _FEW_DIFFERENCES:
                low, high = _tango_interval(differences)
                return Estimate(value, low, high, pulls)
        return _bootstrap(value, pulls, seed).within(-1.0, 1.0)

    def within(self, least: float, most: float = math.inf) -> "Estimate":
        """Return the estimate with its interval limited to the metric's range, in which the true value must lie."""
        if self.low is None or self.high is None:
            return self
        return self._replace(low=max(self.low, least), high=min(self.high, most))


# The kinds of metric.


def estimate(statistic: Statistic, columns: Sequence[Sequence[float]], prompts: Sequence[int], seed: int) -> Estimate:
    """Estimate `statistic(sum(columns[0]), sum(columns[1]), ...)`. Each column has a number for each row."""
    value, without_each = _leave_each_prompt_out(statistic, columns, prompts)
    return _bootstrap(value, _pulls(without_each), seed)


def ratio(tops: Sequence[float], bottoms: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """Estimate `sum(tops) / sum(bottoms)`."""
    return estimate(np.divide, [tops, bottoms], prompts, seed)


def perplexity(losses: Sequence[float], tokens: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """Estimate the exponential of the loss per token. Each row has its summed loss, and its number of tokens."""
    loss = ratio(losses, tokens, prompts, seed).within(0.0)
    value = float(np.exp(loss.value))
    pulls = value * loss.pulls  # A small change in the loss changes its exponential by `value` times as much.
    if loss.low is None or loss.high is None:
        return Estimate(value, None, None, pulls)
    return Estimate(value, float(np.exp(loss.low)), float(np.exp(loss.high)), pulls)


def mean(scores: Sequence[float], prompts: Sequence[int], seed: int) -> Estimate:
    """Estimate the rows' mean score. If all scores lie between 0 and 1, the metric is taken to be a share."""
    ones = [1] * len(scores)
    if not 0 <= min(scores) <= max(scores) <= 1:
        return ratio(scores, ones, prompts, seed)
    has_one_row_per_prompt = len(set(prompts)) == len(scores)
    is_binary = set(scores) <= {0, 1} and has_one_row_per_prompt
    return share(np.divide, [scores, ones], prompts, is_binary)


def share(
    statistic: Statistic, columns: Sequence[Sequence[float]], prompts: Sequence[int], is_binary: bool = False
) -> Estimate:
    """Like `estimate`, for a statistic between 0 and 1. `is_binary` says that each prompt is simply right or wrong."""
    value, without_each = _leave_each_prompt_out(statistic, columns, prompts)
    return share_from_jackknife(value, without_each, is_binary)


def share_from_jackknife(value: float, without_each: np.ndarray, is_binary: bool = False) -> Estimate:
    """Estimate a share from its value, and its value without each prompt, in the order of the prompts' keys."""
    pulls = _pulls(without_each)
    if not _can_give_interval(pulls):
        return Estimate(value, None, None, pulls, is_share=True)

    trials = float(len(pulls))
    z = _Z
    has_spread = pulls.var() > 1e-15 and 0 < value < 1
    if has_spread and not is_binary:
        # Wilson's interval is for coin flips, whose variance is value * (1 - value). Other scores vary more or less
        # than that, so they count as the number of flips that would be equally precise.
        trials *= value * (1 - value) / pulls.var(ddof=1)
        z = _student_t(len(pulls))
    low, high = _wilson_interval(value, trials, z)
    return Estimate(value, low, high, pulls, is_share=True)


# The first step: each prompt's pull.


def _leave_each_prompt_out(
    statistic: Statistic, columns: Sequence[Sequence[float]], prompts: Sequence[int]
) -> tuple[float, np.ndarray]:
    """Return the statistic of all rows, and its value without each prompt's rows, in the order of the prompts' keys."""
    _, prompt_of_row = np.unique(np.array(prompts, dtype=np.uint64), return_inverse=True)
    sums = np.array([np.bincount(prompt_of_row, weights=column) for column in columns])  # [column, prompt]
    totals = sums.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):  # Without its only prompt, a ratio is 0 / 0.
        value = float(statistic(*totals)[0])
        without_each = statistic(*(totals - sums))
    return value, without_each


def _pulls(without_each: np.ndarray) -> np.ndarray:
    """Return how far each prompt raises the metric, scaled to the size of one prompt's score."""
    other_prompts = len(without_each) - 1
    with np.errstate(invalid="ignore"):
        return other_prompts * (without_each.mean() - without_each)


def _can_give_interval(pulls: np.ndarray) -> bool:
    return len(pulls) >= LEAST_PROMPTS and bool(np.isfinite(pulls).all())


# The second step: the interval.


def _wilson_interval(value: float, trials: float, z: float) -> tuple[float, float]:
    """Return the range of true success rates from which the observed one is at most `z` standard errors away."""
    shrinkage = 1 + z**2 / trials
    centre = (value + z**2 / (2 * trials)) / shrinkage
    half_width = z * math.sqrt(value * (1 - value) / trials + z**2 / (4 * trials**2)) / shrinkage
    # Rounding must push the ends neither past the value nor out of range.
    low = max(0.0, min(value, centre - half_width))
    high = min(1.0, max(value, centre + half_width))
    return low, high


def _tango_interval(differences: np.ndarray) -> tuple[float, float]:
    """Return the interval of the mean of the prompts' differences: 1 for a gain, -1 for a loss and 0 for a tie.

    Every true difference on a fine grid is tried. It is plausible if the observed one is within `_Z` standard errors.
    """
    count = len(differences)
    gains = differences.clip(min=0).sum()
    losses = -differences.clip(max=0).sum()
    observed = (gains - losses) / count

    candidates = np.linspace(-1, 1, 20_001)
    # The standard error depends on how often a prompt is a loss. For each candidate, the rate that best explains the
    # data is the root of a quadratic equation.
    linear_term = (2 * count - gains + losses) * candidates - gains - losses
    discriminant = linear_term**2 + 8 * count * losses * candidates * (1 - candidates)
    loss_rate = (np.sqrt(discriminant.clip(min=0)) - linear_term) / (4 * count)
    variance = (2 * loss_rate + candidates * (1 - candidates)) / count

    is_plausible = (observed - candidates) ** 2 <= _Z**2 * variance
    plausible = [observed, *candidates[is_plausible]]
    return float(min(plausible)), float(max(plausible))


def _bootstrap(value: float, pulls: np.ndarray, seed: int) -> Estimate:
    """Return the value plus or minus some standard errors, with no interval if every prompt has the same pull.

    The textbook's 1.96 standard errors are too few when some prompts are outliers. So samples are drawn from the pulls,
    whose true mean is 0, to see within how many standard errors of it 95% of the samples' means stay.
    """
    if not _can_give_interval(pulls) or pulls.std() <= 1e-12 * abs(value):
        return Estimate(value, None, None, pulls)

    count = len(pulls)
    random = np.random.default_rng(seed)
    distances = []
    for draws in np.array_split(np.arange(_DRAWS), count // 1000 + 1):  # All draws at once would take too much memory.
        samples = pulls[random.integers(count, size=(len(draws), count))]
        spreads = np.maximum(samples.std(axis=1, ddof=1), 1e-9 * pulls.std())
        distances.append(np.abs(samples.mean(axis=1)) / spreads * math.sqrt(count))

    standard_errors = float(np.percentile(np.concatenate(distances), 95))
    if standard_errors > 1e6:  # Nearly all prompts score the same, so many samples have no spread to divide by.
        standard_errors = _student_t(count)
    half_width = standard_errors * float(pulls.std(ddof=1)) / math.sqrt(count)
    return Estimate(value, value - half_width, value + half_width, pulls)


def _student_t(count: int) -> float:
    """Return what replaces `_Z` when the spread is itself estimated from `count` prompts: 2.09 for 20, 1.98 for 100.

    This is the 97.5th percentile of Student's t distribution, by the first terms of its series.
    """
    degrees_of_freedom = count - 1
    first_term = (_Z**3 + _Z) / (4 * degrees_of_freedom)
    second_term = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees_of_freedom**2)
    return _Z + first_term + second_term
