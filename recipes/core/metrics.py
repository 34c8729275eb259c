"""`Metric`, by which a recipe says what its trainer logs, and the metrics that several recipes share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from trainers import metric_names


class Metric(NamedTuple):
    """A value that the trainer logs. In an evaluation, its name has the prefix `eval_`."""

    name: str
    # "log" prints it in the console. "table" also lists it in the results and the model card. "curve" also plots it.
    shown: Literal["never", "log", "table", "curve"] = "table"
    higher_is_better: bool = True
    alias: str | None = None  # a second name for it in the result files
    is_scorer: bool = False  # The user asked for it with --metrics.
    replaces_loss: bool = False  # This metric, and not the loss, shows progress and selects the best checkpoint.
    is_evaluated: bool = True  # False for a metric that is logged only during training.
    later_wins_ties: bool = False  # Of two evaluations with the same value, the later one's model is kept.


LOSS = Metric("loss", higher_is_better=False)
PERPLEXITY = Metric("perplexity", "curve", higher_is_better=False)
TOKEN_ACCURACY = Metric("token_accuracy")
ENTROPY = Metric("entropy", "log", higher_is_better=False)
PREFERENCE_LOSS = Metric(metric_names.PREFERENCE_LOSS, "never", higher_is_better=False)


def objective_of(metrics: Sequence[Metric]) -> Metric:
    """Return the metric that shows how training goes. That is the loss, unless another metric replaces it."""
    for metric in metrics:
        if metric.replaces_loss:
            return metric
    return LOSS
