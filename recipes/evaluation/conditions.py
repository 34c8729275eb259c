"""Record what a model's scores depend on besides the model, so that later commands know which scores they may compare.

These entries go into each model's entry in evaluation.json.
"""

from typing import Any

from recipes.data.encode import json_digest
from recipes.data.selection import PromptSplit
from recipes.evaluation.measure import Measurement
from recipes.inference.model import Model
from recipes.scoring.functions import Function


def conditions_of(measurement: Measurement) -> dict[str, Any]:
    """Return which rows were scored, by which scorers and against which reference, and how the model was prompted."""
    limit = measurement.selection.limit
    reference = measurement.reference
    return {
        "rows_digest": _digest_of_rows(measurement),
        "is_sample": limit is not None and measurement.summary["rows_read"] >= limit,
        # Another rule than the usual one is set when a model is given the rows that a run was evaluated on.
        "is_eval_rows_of_run": measurement.model.split_rule is not PromptSplit,
        "scorers": _digests_of_scorers(measurement),
        "reference_digest": json_digest(reference.identity()) if reference else None,
        "has_other_prompt": _has_other_prompt(measurement.model),
    }


def _digest_of_rows(measurement: Measurement) -> str:
    """Return a hash of the rows and their right answers. It depends neither on the model nor on the file's name."""
    examples = {example.location: example for example, _ in measurement.rows}
    rows = []
    for example in examples.values():
        right_answers = example.replies() if example.answers else [example.reference]
        rows.append([example.columns, right_answers])
    return json_digest(rows)


def _digests_of_scorers(measurement: Measurement) -> dict[str, str]:
    """Return a hash of each scorer's code, rubric or weights by its metric's name, in the order of --metrics."""
    if measurement.scoring is None:
        return {}
    digests = {}
    for scorer in measurement.scoring.scorers:
        # A function's own `identity` also hashes all objects that it refers to, which may include a whole model.
        identity = scorer.source_hashes() if isinstance(scorer, Function) else scorer.identity()
        digests[scorer.name] = json_digest(identity)
    return digests


def _has_other_prompt(model: Model) -> bool:
    """Return whether the user's flags have a fine-tuned model prompted in another way than its task says."""
    task = model.task
    template_kwargs = task.chat_template_kwargs | (model.data.chat_template_kwargs or {})
    return bool(task.recipe) and (
        model.system_prompt != (task.system_prompt or "")
        or (model.prompt_template or None) != (task.prompt_template or None)
        or model.data.chat_template != "auto"
        or template_kwargs != task.chat_template_kwargs
    )
