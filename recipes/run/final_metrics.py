"""The eval metrics that a run reports for the model before training, and for the model that it saves."""

from typing import Any

from transformers import Trainer, TrainerState

from recipes.core.job import Job
from recipes.run.best import step_of_kept_model


def logged_evaluation(state: TrainerState, step: int) -> dict[str, Any]:
    """Return the eval metrics that were logged at this step, or {} if there was no evaluation."""
    for entry in reversed(state.log_history):
        if entry["step"] == step and "eval_runtime" in entry:
            return {name: value for name, value in entry.items() if name != "step"}
    return {}


def final_evaluation(trainer: Trainer, job: Job, last_evaluated_step: int | None) -> dict[str, Any]:
    """Return the eval metrics of the weights that the trainer holds. They are evaluated only if they weren't yet."""
    if not job.data.eval:
        return {}
    args = trainer.args
    state = trainer.state

    # Evaluating the best checkpoint again would log its values at the last step, where they don't belong.
    holds_best_checkpoint = args.do_train and args.load_best_model_at_end and state.best_model_checkpoint
    metrics = {}
    if holds_best_checkpoint or last_evaluated_step == state.global_step:
        metrics = logged_evaluation(state, step_of_kept_model(args, state))
    if not metrics:
        metrics = trainer.evaluate()

    for metric in job.metrics:
        if metric.alias:
            metrics[f"eval_{metric.alias}"] = metrics[f"eval_{metric.name}"]
    return metrics | {"eval_samples": job.data.eval.counts.examples}
