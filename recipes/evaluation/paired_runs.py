"""Compare two runs on the same eval prompts, from the files that `--dump_evaluations` writes.

The runs are compared prompt by prompt. That shows smaller differences than their separate intervals could, because a
prompt that is hard for both cancels out.
"""

from pathlib import Path

from recipes.compat.prompts import align_evaluations
from recipes.evaluation import intervals
from trainers.runtime.files import read_versioned

_SEED = 0  # The same files always give the same interval.


def paired_interval(first: Path, second: Path, metric: str) -> tuple[float, float] | None:
    """Return the 95% interval of the metric in the first file minus that in the second.

    Return None if a file or the metric is missing, if the runs had different prompts, or if those give no interval.
    """
    if not (first.is_file() and second.is_file()):
        return None
    first_dump = read_versioned(first)
    second_dump = read_versioned(second)
    align_evaluations(first_dump, second_dump)

    first_rows = first_dump["metrics"].get(metric)
    second_rows = second_dump["metrics"].get(metric)
    if not first_rows or not second_rows:
        return None
    prompts = set(first_rows["prompts"])
    if not prompts or prompts != set(second_rows["prompts"]):
        return None

    difference = _estimate(metric, first_rows).minus(_estimate(metric, second_rows), _SEED)
    if difference.low is not None and difference.high is not None:
        return difference.low, difference.high
    # Identical runs have no spread to make an interval from, but their difference is known to be 0.
    if len(prompts) >= intervals.LEAST_PROMPTS and first_rows == second_rows:
        return 0.0, 0.0
    return None


def _estimate(metric: str, rows: dict[str, list]) -> intervals.Estimate:
    """Estimate a metric from each row's sum, its count (as of tokens) and its prompt's key."""
    if metric == "perplexity":
        return intervals.perplexity(rows["sums"], rows["counts"], rows["prompts"], _SEED)
    if set(rows["counts"]) == {1}:
        return intervals.mean(rows["sums"], rows["prompts"], _SEED)
    return intervals.ratio(rows["sums"], rows["counts"], rows["prompts"], _SEED)
