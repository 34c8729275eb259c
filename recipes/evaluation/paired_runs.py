"""Compare two runs on the same eval prompts, from the files that `--dump_evaluations` writes."""

from pathlib import Path

from recipes.compat.prompts import align_evaluations
from recipes.evaluation import intervals
from trainers.runtime.files import read_versioned


def paired_interval(first: Path, second: Path, metric: str) -> tuple[float, float] | None:
    """The 95% interval of the metric in one such file less that in another. None where they can't give one."""
    if not (first.is_file() and second.is_file()):
        return None
    dumps = [read_versioned(first), read_versioned(second)]
    align_evaluations(*dumps)
    sides = [dump["metrics"].get(metric) for dump in dumps]
    if not (sides[0] and sides[1] and sides[0]["prompts"]) or set(sides[0]["prompts"]) != set(sides[1]["prompts"]):
        return None
    estimates = []
    for side in filter(None, sides):
        if metric == "perplexity":
            estimates.append(intervals.perplexity(side["sums"], side["counts"], side["prompts"], 0))
        elif set(side["counts"]) == {1}:
            estimates.append(intervals.mean(side["sums"], side["prompts"], 0))
        else:
            estimates.append(intervals.ratio(side["sums"], side["counts"], side["prompts"], 0))
    _, low, high, pulls, _ = estimates[0].minus(estimates[1], 0)
    if low is None or high is None:
        return (0.0, 0.0) if len(pulls) >= intervals.LEAST_PROMPTS and sides[0] == sides[1] else None
    return low, high
