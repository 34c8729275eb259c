"""Less work for a trainer that samples a group of answers to each prompt, where that changes no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from trainers.runtime.processes import on_any_process
from trainers.runtime.wrapping import Batch, wrap_method


def keep_groups_together(trainer: Trainer) -> None:
    if not hasattr(trainer, "num_generations") or not _adds_up_by_answer(trainer):
        return
    fewer, more = sorted((trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps))
    if fewer > 1 and more % fewer == 0:
        _regroup(trainer, fewer)
    # RLOO has no `loss_type`. Its loss is of whole answers, and can't take one without tokens.
    if hasattr(trainer, "loss_type") and trainer.beta == 0:
        _skip_answers_without_advantage(trainer)


def _adds_up_by_answer(trainer: Trainer) -> bool:
    """Whether an answer's part of the loss is the same whichever others share its micro-batch."""
    args = trainer.args
    if not all(loss.__module__.startswith("trl.") for loss in (trainer.compute_loss, trainer._compute_loss)):
        return False  # of a subclass's own loss we know nothing
    has_entropy_term = getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False)
    is_by_batch = getattr(args, "top_entropy_quantile", 1) < 1 or getattr(args, "loss_type", None) == "bnpo"
    return not (has_entropy_term or is_by_batch)


def _regroup(trainer: Trainer, micro_batches: int) -> None:
    """TRL shuffles the answers. Within that many micro-batches, which share a step, put each prompt's side by side."""
    generated: Batch = {}

    @wrap_method(trainer)
    def _generate_and_score_completions(original: Callable, inputs: list[dict[str, Any]]) -> Batch:
        batch = original(inputs)
        if not trainer.model.training or "images" in batch:
            return batch
        generated.update(batch, row=torch.arange(len(inputs)))
        return dict(generated)

    @wrap_method(trainer)
    def _prepare_inputs(original: Callable, generation_batch: list[dict[str, Any]]) -> Batch:
        inputs = original(generation_batch)
        if not generated:
            return inputs
        rows = torch.cat([batch["row"] for batch in trainer._buffered_inputs])
        size = trainer.args.per_device_train_batch_size
        trainer._buffered_inputs = [
            {name: value[part] if value.dim() else value for name, value in generated.items()}
            for part in rows.view(-1, micro_batches * size).sort().values.view(-1, size)
        ]
        generated.clear()
        return trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation]


def _skip_answers_without_advantage(trainer: Trainer) -> None:
    """They have no gradient, and the losses' denominators were counted before."""

    @wrap_method(trainer)
    def compute_loss(original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if not trainer.model.training or "images" in inputs:
            return original(model, inputs, *args, **kwargs)
        mask = inputs["completion_mask"].masked_fill(inputs["advantages"][:, None] == 0, 0)
        inputs = inputs | {"completion_mask": mask}
        is_idle = not mask.any()
        if is_idle:  # the optimizer and the other processes still need a gradient, of zeros, which two tokens give
            inputs |= {name: torch.zeros_like(inputs[name]) for name in ("prompt_mask", "completion_mask")}
            inputs["prompt_mask"][0, -1] = inputs["completion_mask"][0, 0] = 1
            inputs["advantages"] = torch.zeros_like(inputs["advantages"])
        loss = original(model, inputs, *args, **kwargs)
        if not on_any_process(not is_idle):
            # No answer was run, so its entropy isn't known. For an empty list TRL would log None.
            metrics = trainer._metrics["train"]
            metrics["entropy"].pop()
            if not metrics["entropy"]:
                del metrics["entropy"]
        return loss
