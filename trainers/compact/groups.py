"""Save work in a trainer that samples a group of answers to each prompt, as GRPO and RLOO do.

The answers to one prompt are put in the same micro-batch, where the fast path runs their prompt once. Answers whose
advantage is zero aren't run at all. Each change is made only where it leaves the optimizer step's gradient the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from trainers.runtime.processes import on_any_process
from trainers.runtime.wrapping import Batch, wrap_method


def speed_up_answer_groups(trainer: Trainer) -> None:
    """Patch a GRPO or RLOO trainer to keep a prompt's answers together, and to skip answers that give no gradient."""
    if not hasattr(trainer, "num_generations") or not _is_loss_a_sum_over_answers(trainer):
        return

    # If one of these divides the other, each run of `smaller` micro-batches has one generation and one optimizer step.
    smaller, larger = sorted((trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps))
    if smaller > 1 and larger % smaller == 0:
        _group_answers_by_prompt(trainer, micro_batches_per_step=smaller)

    # RLOO has no `loss_type`. Its loss is over whole answers, and can't take an answer without tokens.
    is_grpo = hasattr(trainer, "loss_type")
    if is_grpo and trainer.beta == 0:  # With a KL penalty, an answer has a gradient even without an advantage.
        _skip_answers_without_advantage(trainer)


def _is_loss_a_sum_over_answers(trainer: Trainer) -> bool:
    """Return whether each answer's part of the loss is the same, whichever other answers share its micro-batch."""
    loss_methods = (trainer.compute_loss, trainer._compute_loss)
    if not all(method.__module__.startswith("trl.") for method in loss_methods):
        return False  # Nothing is known about a subclass's own loss.

    args = trainer.args
    has_entropy_bonus = getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False)
    selects_tokens_by_micro_batch = getattr(args, "top_entropy_quantile", 1) < 1
    normalizes_by_micro_batch = getattr(args, "loss_type", None) == "bnpo"
    return not (has_entropy_bonus or selects_tokens_by_micro_batch or normalizes_by_micro_batch)


def _group_answers_by_prompt(trainer: Trainer, micro_batches_per_step: int) -> None:
    """Patch a trainer to put each prompt's answers side by side again, after TRL has shuffled them into micro-batches.

    Answers move only within a run of `micro_batches_per_step` micro-batches, which all belong to one optimizer step. So
    each step trains on the same answers as in unmodified TRL.
    """
    # The batch that was just generated, in the order of its prompts. It is empty except within `_prepare_inputs`.
    unshuffled: Batch = {}

    @wrap_method(trainer)
    def _generate_and_score_completions(original: Callable, inputs: list[dict[str, Any]]) -> Batch:
        """Number the generated rows and keep the batch, so that their order is still known after TRL shuffles them."""
        batch = original(inputs)
        if not trainer.model.training or "images" in batch:
            return batch
        unshuffled.update(batch, row=torch.arange(len(inputs)))
        return dict(unshuffled)

    @wrap_method(trainer)
    def _prepare_inputs(original: Callable, generation_batch: list[dict[str, Any]]) -> Batch:
        """Return the next micro-batch. If TRL has just generated, first sort each step's answers by their prompt."""
        inputs = original(generation_batch)
        if not unshuffled:
            return inputs

        batch_size = trainer.args.per_device_train_batch_size
        shuffled_rows = torch.cat([micro_batch["row"] for micro_batch in trainer._buffered_inputs])
        sorted_rows_by_step = shuffled_rows.view(-1, micro_batches_per_step * batch_size).sort().values
        trainer._buffered_inputs = [_select_rows(unshuffled, rows) for rows in sorted_rows_by_step.view(-1, batch_size)]
        unshuffled.clear()
        return trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation]


def _select_rows(batch: Batch, rows: torch.Tensor) -> Batch:
    """Return these rows of each tensor in the batch. Scalars, such as `num_items_in_batch`, stay as they are."""
    return {name: value[rows] if value.dim() else value for name, value in batch.items()}


def _skip_answers_without_advantage(trainer: Trainer) -> None:
    """Patch a GRPO trainer to mask the answers whose advantage is zero, so that the fast path doesn't run them.

    The gradient stays the same, as those answers add nothing to it, and the loss's denominator was counted beforehand.
    """

    @wrap_method(trainer)
    def compute_loss(
        original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Return GRPO's loss for a micro-batch, without running the answers whose advantage is zero."""
        if not trainer.model.training or "images" in inputs:
            return original(model, inputs, *args, **kwargs)

        completion_mask = inputs["completion_mask"].masked_fill(inputs["advantages"][:, None] == 0, 0)
        inputs = inputs | {"completion_mask": completion_mask}
        has_answers = bool(completion_mask.any())
        if not has_answers:  # The optimizer and the other processes still need a gradient, even if it is all zeros.
            inputs = _two_tokens_without_advantage(inputs)
        loss = original(model, inputs, *args, **kwargs)

        if not on_any_process(has_answers):  # No answer was run, so the entropy that TRL recorded means nothing.
            _forget_last_entropy(trainer)
        return loss


def _two_tokens_without_advantage(inputs: Batch) -> Batch:
    """Return the cheapest micro-batch with a gradient of zeros: one prompt token, one answer token and no advantage."""
    prompt_mask = torch.zeros_like(inputs["prompt_mask"])
    completion_mask = torch.zeros_like(inputs["completion_mask"])
    prompt_mask[0, -1] = 1
    completion_mask[0, 0] = 1
    advantages = torch.zeros_like(inputs["advantages"])
    return inputs | {"prompt_mask": prompt_mask, "completion_mask": completion_mask, "advantages": advantages}


def _forget_last_entropy(trainer: Trainer) -> None:
    """Remove the latest micro-batch's entropy from the metrics that TRL will average and log."""
    metrics = trainer._metrics["train"]
    metrics["entropy"].pop()
    if not metrics["entropy"]:  # For an empty list, TRL would log None.
        del metrics["entropy"]
