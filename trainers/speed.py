"""The compact path for a trainer that is already built.

trainer = DPOTrainer(model, train_dataset=pairs)
speed_up(trainer).train()
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from transformers import PreTrainedModel, Trainer
from trl.trainer.utils import add_fused_lm_head

from trainers.compact.decoding import can_share_keys, shared_prompts
from trainers.compact.groups import keep_groups_together
from trainers.compact.path import CompactPath, is_text_alone, language_model
from trainers.compact.support import (
    mismatch_reason,
    report_unsupported,
    slower_reason,
    unsupported_in_training,
    unsupported_reason,
)
from trainers.compact.unmodified import has_plain_head, has_transformers_forward, has_transformers_loss
from trainers.models.loading import expose_head_bias
from trainers.runtime.console import notice
from trainers.runtime.memory import keep_freed_memory
from trainers.runtime.sharding import is_sharded
from trainers.runtime.wrapping import Batch, wrap_method

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def speed_up(trainer: AnyTrainer) -> AnyTrainer:
    """Have a TRL or transformers trainer take the same steps from fewer tokens, and return it.

    Where that can't be exact, or would be slower, a notice says why and the trainer stays as it is.
    """
    model, args = language_model(trainer.model), trainer.args
    if not isinstance(model, PreTrainedModel) or trainer.model_init:
        reason: str | None = "it needs one transformers model, given as `model`"
    elif args.n_gpu > 1 or trainer.is_model_parallel:
        reason = "one process uses several GPUs; `accelerate launch` starts one for each"
    else:
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else model.dtype
        reason = slower_reason(model, args.device, dtype)
    if reason:
        report_unsupported(reason, is_required=False)
    elif not getattr(trainer, "compact", None):
        Compaction(trainer).start()
    return trainer


class Compaction:
    """The compact paths of a trainer's models. Once they have proved exact, this is the trainer's `compact`."""

    def __init__(self, trainer: Trainer, is_required: bool = False, corrects_positions: bool = False) -> None:
        """TRL counts the positions of a left-padded row from its padding, and we count from its first token.

        That matters only to a model with absolute positions, which gets the path only with `corrects_positions`.
        """
        self.trainer, self.is_required = trainer, is_required
        self._samples = hasattr(trainer, "_generate_single_turn")
        self._tries_left_padding = self._samples and not corrects_positions
        self._paths: WeakSet[CompactPath] = WeakSet()  # each is held by its model, so a reference can be freed

    def start(self) -> None:
        trainer = self.trainer
        reason = unsupported_in_training(trainer.model, trainer.args, trainer.accelerator.parallelism_config)
        if reason:
            return report_unsupported(reason, self.is_required)
        model = language_model(trainer.model)
        uses_models_loss = _uses_models_loss(trainer)
        if uses_models_loss and not has_transformers_loss(model):
            return report_unsupported("the model has a loss_function of its own", self.is_required)
        # The fused head gives the model's loss without the logits of all positions, and calls neither the model's
        # forward nor its head. This is decided here, before FSDP or DeepSpeed adds hooks of its own.
        is_unmodified = has_transformers_forward(model) and has_plain_head(model)
        self._adds_fused_head = uses_models_loss and is_unmodified and model.can_generate()
        if trainer.args.use_liger_kernel:  # as in TRL's trainers: its layers are welcome, and the head is fused anyway
            own = trainer.args.liger_kernel_config or {}
            trainer.args.liger_kernel_config = own | {"fused_linear_cross_entropy": False}
        if is_sharded(trainer.args):
            self._wrap_steps(is_decided=False)  # a sharded model can't run before its first step
        elif self._try_on(trainer.model):
            self._wrap_steps(is_decided=True)

    @contextmanager
    def active(self, is_active: bool = True, log_probs_only: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for path in self._paths:
                stack.enter_context(path.active(is_active, log_probs_only))
            yield

    def _try_on(self, wrapped: torch.nn.Module) -> bool:
        trainer = self.trainer
        reason = self._add_path(trainer.model, wrapped, self._adds_fused_head)
        if reason:
            report_unsupported(reason, self.is_required)
            return False
        references = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
        for reference in (one for one in references if one is not None):  # a compiled one has no truth value
            frozen = trainer.accelerator.unwrap_model(reference, keep_torch_compile=False)
            checked = frozen if trainer.args.torch_compile else reference  # or the check itself would be compiled
            reason = unsupported_reason(frozen) or self._add_path(frozen, checked)
            if reason:
                notice(f"using the stock forward for {frozen.name_or_path}, because {reason}")
        if self._samples:
            self._share_prompts()
        if trainer.args.device.type == "cpu":
            keep_freed_memory()
        trainer.compact = self
        return True

    def _add_path(self, model: PreTrainedModel, wrapped: torch.nn.Module, adds_fused_head: bool = False) -> str | None:
        """Returns why the path isn't exact for that model, which is then left as it was."""
        model = language_model(model)
        forwards = {module: vars(module).get("forward") for module in (model, model.base_model)}
        if adds_fused_head:
            add_fused_lm_head(model, outputs=("log_probs", "is_top1"))
            expose_head_bias(model)
        path = CompactPath(model, self.trainer.accelerator)
        path.left_padded, path.temperature = self._samples, getattr(self.trainer, "temperature", 1.0)
        reason = mismatch_reason(path, wrapped, self._tries_left_padding, checks_loss=adds_fused_head)
        if getattr(self.trainer.args, "cast_lm_head_to_fp32", False):
            path.statistics = None
        if reason is None:
            self._lighten_layers(path)
            self._paths.add(path)
            return None
        for module, forward in forwards.items():
            del module.forward
            if forward:
                module.forward = forward
        return reason

    def _lighten_layers(self, path: CompactPath) -> None:
        args = self.trainer.args
        if args.torch_compile:
            path.compile_layers(**self.trainer.accelerator.state.dynamo_plugin.to_kwargs())
        elif not is_sharded(args):
            path.shorten_lora()

    def _may_fuse_head(self) -> bool:
        """Return whether this step may use the fused head. A callback may have added a hook or a loss meanwhile."""
        if not self._adds_fused_head or is_sharded(self.trainer.args):
            return self._adds_fused_head
        model = language_model(self.trainer.model)
        return has_plain_head(model) and has_transformers_loss(model) and _uses_models_loss(self.trainer)

    def _wrap_steps(self, is_decided: bool) -> None:
        def step(original: Callable, model: torch.nn.Module, inputs: Batch, wants_logits: bool) -> Any:
            nonlocal is_decided
            if not is_decided:
                is_decided = True
                self._try_on(model)
            if not self._paths or wants_logits or _has_labels_on_padding(inputs):
                return original(inputs)
            if self._may_fuse_head() and "labels" in inputs and is_text_alone(inputs):
                inputs = {**inputs, "fused_lm_head": True}
            with self.active():
                return original(inputs)

        @wrap_method(self.trainer)
        def training_step(
            original: Callable, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None
        ) -> Any:
            return step(lambda batch: original(model, batch, num_items_in_batch), model, inputs, wants_logits=False)

        @wrap_method(self.trainer)
        def prediction_step(
            original: Callable,
            model: torch.nn.Module,
            inputs: Batch,
            prediction_loss_only: bool,
            ignore_keys: Any = None,
        ) -> Any:
            wants_logits = not prediction_loss_only
            return step(
                lambda batch: original(model, batch, prediction_loss_only, ignore_keys), model, inputs, wants_logits
            )

    def _share_prompts(self) -> None:
        trainer, model = self.trainer, language_model(self.trainer.model)
        with trainer.accelerator.autocast():
            self.shares_keys = not is_sharded(trainer.args) and can_share_keys(model)

        @wrap_method(trainer)
        def _generate_single_turn(original: Callable, *args: Any, **kwargs: Any) -> Any:
            with self.active(False), ExitStack() as stack:
                # Continuous batching has a cache and an attention of its own.
                if not getattr(trainer, "use_transformers_continuous_batching", False):
                    stack.enter_context(shared_prompts(model, self.shares_keys))
                return original(*args, **kwargs)

        keep_groups_together(trainer)


def _uses_models_loss(trainer: Trainer) -> bool:
    """Return whether the trainer takes the loss that the model returns, and reads no logits."""
    has_own_loss = "compute_loss" in vars(trainer) or type(trainer).compute_loss is not Trainer.compute_loss
    return not (has_own_loss or trainer.compute_loss_func or trainer.label_smoother)


def _has_labels_on_padding(inputs: Batch | list) -> bool:
    """Some collators leave them there, and the compact path computes nothing for padding."""
    if not isinstance(inputs, Mapping):
        return False
    labels, mask = inputs.get("labels"), inputs.get("attention_mask")
    if labels is None or mask is None or labels.shape != mask.shape:
        return False
    return bool((labels[mask == 0] != -100).any())
