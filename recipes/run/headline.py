"""Choose the metrics that sum up a run, and record them, so that `recipes runs` can show any run without its recipe."""

from typing import Any

from recipes.core.job import Job
from recipes.core.metrics import PERPLEXITY, Metric, objective_of
from recipes.data.encode import json_digest

_DEFINING_A_SCORER = ("metrics", "judge_model", "judge_rubric", "judge_rubric_file")


def headline_metrics(job: Job) -> list[Metric]:
    """Return the eval metrics that could be the run's main score. The first that was measured is that score."""
    scorers = [metric for metric in job.metrics if metric.is_scorer]
    with_curves = [metric for metric in job.metrics if metric.shown == "curve"]
    # A recipe such as DPO plots perplexity to show what its training costs. Its other metrics show what it achieves.
    with_curves.sort(key=lambda metric: metric == PERPLEXITY)
    return list(dict.fromkeys([*scorers, *with_curves, objective_of(job.metrics)]))


def headline_record(job: Job) -> dict[str, Any]:
    """Return the `headline` of run_state.json. Two runs' main scores can be compared if their `score_key` is equal."""
    main_metric = headline_metrics(job)[0]
    return {
        "metric": main_metric.name,
        "higher_is_better": main_metric.higher_is_better,
        "score_key": _score_key(job, main_metric),
        "curves": curve_names(job),
    }


def curve_names(job: Job) -> list[str]:
    """Return the logged values that are worth plotting: the training objective, and then the main eval metrics."""
    eval_metrics = [f"eval_{metric.name}" for metric in job.metrics if metric.shown == "curve"]
    return [job.objective.name, *eval_metrics]


def digest_of_scored_rows(job: Job) -> str | None:
    """Return a digest of the eval rows and their right answers, whatever the tokenizer. None if there is no scorer."""
    if not (job.data.eval and any(metric.is_scorer for metric in job.metrics)):
        return None
    questions = job.data.eval.questions
    return json_digest([[question.columns, question.right_answer] for question in questions])


def _score_key(job: Job, metric: Metric) -> str | None:
    """Return a digest of all that the metric's value depends on besides the model, or None without eval data."""
    if not job.data.eval:
        return None
    values = job.settings.all_values()
    if metric.is_scorer:
        return json_digest([metric.name, digest_of_scored_rows(job), [values.get(name) for name in _DEFINING_A_SCORER]])
    return json_digest([metric.name, job.data.eval.digest, [values.get(name) for name in job.defining]])
