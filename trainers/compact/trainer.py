"""Add the fast path to a trainer's models, and switch it on for each of the trainer's steps.

`trainers/speed.py` lists the patches that this takes, in order, each with its reason.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from transformers import PreTrainedModel, Trainer
from transformers.integrations.liger import apply_liger_kernel
from trl.trainer.utils import add_fused_lm_head

from trainers.compact.compiling import decoder_layers
from trainers.compact.decoding import can_share_keys, shared_prompts
from trainers.compact.groups import speed_up_answer_groups
from trainers.compact.inputs import IGNORED_LABEL, is_plain_text_batch
from trainers.compact.path import ModelFastPath, unwrap_peft_model
from trainers.compact.positions import Positions
from trainers.compact.support import report_unsupported, unsupported_reason, unsupported_training_reason
from trainers.compact.trial import mismatch_reason
from trainers.compact.unmodified import has_plain_head, has_transformers_forward, has_transformers_loss
from trainers.models.loading import disable_4bit_repacking, expose_head_bias
from trainers.runtime.console import notice
from trainers.runtime.memory import keep_freed_memory
from trainers.runtime.sharding import is_sharded
from trainers.runtime.spinning import stop_spinning_when_busy
from trainers.runtime.wrapping import Batch, wrap_method

T = TypeVar("T")


class TrainerFastPath:
    """The fast path of a trainer: of its trained model, and of any reference and teacher models.

    Call `start`. Once the trained model has passed its trial, this object is stored as `trainer.compact`.
    """

    def __init__(
        self,
        trainer: Trainer,
        is_required: bool = False,
        corrects_positions: bool = False,
        on_fallback: Callable[[], None] | None = None,
        trains: bool = True,
    ) -> None:
        """Store the options. Nothing is patched until `start` is called.

        If the model can't use the fast path, `is_required` makes that a `Refusal`. Otherwise a notice is printed, and
        `on_fallback` is called. A sharded model gets that far only in its first step. A trainer that only evaluates
        passes `trains=False`, which spares it the memory for checking gradients.

        TRL counts the positions of a left-padded row from its padding, and the fast path from its first real token.
        That changes the results only of a model with absolute positions, such as GPT-2. In a trainer that samples, such
        a model gets the fast path only with `corrects_positions`.
        """
        self.trainer = trainer
        self.is_required = is_required
        self.shares_keys = False  # Whether a prompt's sampled answers share one copy of its keys and values.

        self._on_fallback = on_fallback
        self._trains = trains
        self._samples_answers = hasattr(trainer, "_generate_single_turn")
        self._trial_pads_left = self._samples_answers and not corrects_positions
        self._adds_fused_head = False
        self._starts_at_first_step = False
        # Each model holds its own path. This set is weak, so that a reference model can be freed.
        self._paths: WeakSet[ModelFastPath] = WeakSet()

    def start(self) -> bool:
        """Patch the trainer to use the fast path, or report why it can't. Return whether the trainer was patched."""
        trainer = self.trainer
        model = unwrap_peft_model(trainer.model)
        uses_models_loss = _uses_models_loss(trainer)
        reason = unsupported_training_reason(trainer.model, trainer.args, trainer.accelerator.parallelism_config)
        if reason is None and uses_models_loss and not has_transformers_loss(model):
            reason = "the model has a custom loss_function"
        if reason:
            self._fall_back(reason)
            return False

        # TRL's fused head gives the model's loss without the logits of all positions, but it calls neither the model's
        # forward nor its head, so both must be unmodified. This is checked before FSDP or DeepSpeed adds its own hooks.
        is_unmodified = has_transformers_forward(model) and has_plain_head(model)
        self._adds_fused_head = uses_models_loss and is_unmodified and model.can_generate()
        given_liger_config = trainer.args.liger_kernel_config
        if trainer.args.use_liger_kernel:
            _apply_liger_without_fused_loss(trainer)

        if is_sharded(trainer.args):  # A sharded model can't run before its first step.
            self._starts_at_first_step = True
        elif not self._add_to_all_models(trainer.model):
            trainer.args.liger_kernel_config = given_liger_config
            return False
        self._wrap_steps()
        return True

    def positions(self) -> Positions:
        """Return the positions that all models have run on the fast path, and that they would have run without it."""
        run = sum(path.positions_run for path in self._paths)
        given = sum(path.positions_given for path in self._paths)
        return Positions(fast_path=run, unmodified=given)

    def reset_positions(self) -> None:
        for path in self._paths:
            path.reset_positions()

    @contextmanager
    def active(self, is_active: bool = True, log_probs_only: bool = False) -> Iterator[None]:
        """Switch the fast path of all the trainer's models on, or off, inside the block.

        With `log_probs_only`, the LM head on a CPU skips its other statistics, such as the entropy.
        """
        with ExitStack() as stack:
            for path in self._paths:
                stack.enter_context(path.active(is_active, log_probs_only))
            yield

    # Adding the fast path to the models.

    def _fall_back(self, reason: str) -> None:
        report_unsupported(reason, self.is_required)
        if self._on_fallback:
            self._on_fallback()

    def _add_to_all_models(self, wrapped_model: torch.nn.Module) -> bool:
        """Add the fast path to the trained model, and to any reference and teacher models.

        Return False if the trained model's outputs or gradients on the fast path differ from its usual ones.
        `wrapped_model` is the trained model as the trainer calls it, for example inside FSDP's or DeepSpeed's wrapper.
        """
        trainer = self.trainer
        reason = self._add_to_model(trainer.model, wrapped_model, is_trained=True)
        if reason:
            self._fall_back(reason)
            return False

        teachers = getattr(trainer, "teacher_models", {}).values()
        for frozen_model in (getattr(trainer, "ref_model", None), *teachers):
            if frozen_model is not None:  # A compiled model has no truth value.
                self._add_to_frozen_model(frozen_model)

        if self._samples_answers:
            self._share_prompts_in_generation()
            speed_up_answer_groups(trainer)
        if trainer.args.device.type == "cpu":
            keep_freed_memory()
            stop_spinning_when_busy()
        trainer.compact = self
        return True

    def _add_to_frozen_model(self, wrapped_model: torch.nn.Module) -> None:
        """Add the fast path to a reference or teacher model, or give a notice that this model runs without it."""
        model = self.trainer.accelerator.unwrap_model(wrapped_model, keep_torch_compile=False)
        # Calling a compiled wrapper would compile the trial itself.
        model_for_trial = model if self.trainer.args.torch_compile else wrapped_model
        reason = unsupported_reason(model) or self._add_to_model(model, model_for_trial)
        if reason:
            notice(
                f"The fast path is off for the reference or teacher model {model.name_or_path}, because {reason}. That "
                "model runs without this speed-up."
            )

    def _add_to_model(
        self, model: PreTrainedModel, wrapped_model: torch.nn.Module, is_trained: bool = False
    ) -> str | None:
        """Add the fast path to `model`, with all of its rewrites, and then run the trial through `wrapped_model`.

        Return None on success. If the trial fails, restore the model's forwards and return the reason.
        """
        trainer = self.trainer
        args = trainer.args
        model = unwrap_peft_model(model)
        patched_modules = (model, model.base_model, *decoder_layers(model.base_model))
        instance_forwards = {module: vars(module).get("forward") for module in patched_modules}
        adds_fused_head = is_trained and self._adds_fused_head
        if adds_fused_head:
            add_fused_lm_head(model, outputs=("log_probs", "is_top1"))
            expose_head_bias(model)

        # FSDP and DeepSpeed allow no backward pass outside their own step. Of all the rewrites, a sharded model gets
        # only the attention kernel, whose gradients `kernel_trial.py` has checked.
        checks_gradients = is_trained and self._trains and not is_sharded(args)
        if checks_gradients:  # The trial's pass in eval mode would otherwise leave the weights unfit for training.
            disable_4bit_repacking(model)

        path = ModelFastPath(model, trainer.accelerator)
        path.allows_left_padding = self._samples_answers
        path.temperature = getattr(trainer, "temperature", 1.0)
        path.keeps_own_head = getattr(args, "cast_lm_head_to_fp32", False)  # Only TRL's own fused head does this.
        if args.torch_compile:
            path.compile_layers(**trainer.accelerator.state.dynamo_plugin.to_kwargs())
        elif not is_sharded(args):
            path.use_fast_layer_forwards()

        reason = mismatch_reason(path, wrapped_model, self._trial_pads_left, adds_fused_head, checks_gradients)
        if reason is not None:
            _restore_forwards(instance_forwards)
            return reason
        path.reset_positions()
        self._paths.add(path)
        return None

    # Patching the trainer.

    def _share_prompts_in_generation(self) -> None:
        """Patch a trainer that samples answers to run each prompt once for all of its answers."""
        trainer = self.trainer
        model = unwrap_peft_model(trainer.model)
        with trainer.accelerator.autocast():
            self.shares_keys = not is_sharded(trainer.args) and can_share_keys(model)

        @wrap_method(trainer)
        def _generate_single_turn(original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
            """Sample the answers, computing each prompt only once.

            The forward pass that is used for training keeps no key-value cache, so it is switched off for sampling.
            """
            # Continuous batching has a cache and an attention function of its own.
            uses_continuous_batching = getattr(trainer, "use_transformers_continuous_batching", False)
            with self.active(False), ExitStack() as stack:
                if not uses_continuous_batching:
                    stack.enter_context(shared_prompts(model, self.shares_keys))
                return original(*args, **kwargs)

    def _wrap_steps(self) -> None:
        """Patch the trainer's training and prediction steps to run with the fast path switched on."""

        @wrap_method(self.trainer)
        def training_step(
            original: Callable[..., T],
            model: torch.nn.Module,
            inputs: Batch,
            num_items_in_batch: torch.Tensor | int | None = None,
        ) -> T:
            def step(batch: Batch) -> T:
                return original(model, batch, num_items_in_batch)

            return self._run_step(step, model, inputs, needs_logits=False)

        @wrap_method(self.trainer)
        def prediction_step(
            original: Callable[..., T],
            model: torch.nn.Module,
            inputs: Batch,
            prediction_loss_only: bool,
            ignore_keys: list[str] | None = None,
        ) -> T:
            def step(batch: Batch) -> T:
                return original(model, batch, prediction_loss_only, ignore_keys)

            return self._run_step(step, model, inputs, needs_logits=not prediction_loss_only)

    def _run_step(
        self, step: Callable[[Batch], T], wrapped_model: torch.nn.Module, inputs: Batch, needs_logits: bool
    ) -> T:
        """Return `step(inputs)`, run on the fast path unless the step needs outputs at padding positions too."""
        if self._starts_at_first_step:
            self._starts_at_first_step = False
            self._add_to_all_models(wrapped_model)

        if not self._paths or needs_logits or _has_labels_on_padding(inputs):
            return step(inputs)
        if self._may_use_fused_head() and "labels" in inputs and is_plain_text_batch(inputs):
            inputs = {**inputs, "fused_lm_head": True}
        with self.active():
            return step(inputs)

    def _may_use_fused_head(self) -> bool:
        """Return whether this step may use the fused head that `start` added to a plain `Trainer`'s model.

        This is checked at each step, because a callback may have added a hook or a custom loss since the start.
        """
        if not self._adds_fused_head:
            return False
        if is_sharded(self.trainer.args):  # FSDP's or DeepSpeed's own hooks would fail the check.
            return True
        model = unwrap_peft_model(self.trainer.model)
        return has_plain_head(model) and has_transformers_loss(model) and _uses_models_loss(self.trainer)


def _apply_liger_without_fused_loss(trainer: Trainer) -> None:
    """Replace the model's layers with Liger's now, so that the check before the first step includes them.

    Liger's fused loss is switched off, as it is in TRL's trainers, because it would replace the model's forward.
    """
    args = trainer.args
    given_config = args.liger_kernel_config or {}
    args.liger_kernel_config = given_config | {"fused_linear_cross_entropy": False}
    with suppress(ImportError):  # Trainer applies them again when training starts, and then reports a missing Liger.
        apply_liger_kernel(trainer.model, args.liger_kernel_config)


def _restore_forwards(instance_forwards: Mapping[torch.nn.Module, Callable | None]) -> None:
    """Undo the fast path's patches of `forward`, given each module's earlier instance attribute of that name.

    None stands for a module that had no such attribute, and so goes back to its class's method.
    """
    for module, forward in instance_forwards.items():
        vars(module).pop("forward", None)
        if forward:
            module.forward = forward


def _uses_models_loss(trainer: Trainer) -> bool:
    """Return whether the trainer takes the loss that the model returns, and reads no logits."""
    overrides_compute_loss = "compute_loss" in vars(trainer) or type(trainer).compute_loss is not Trainer.compute_loss
    return not (overrides_compute_loss or trainer.compute_loss_func or trainer.label_smoother)


def _has_labels_on_padding(inputs: Batch | list) -> bool:
    """Return whether the collator left labels on padding positions, for which the fast path computes nothing."""
    if not isinstance(inputs, Mapping):  # A trainer that samples gets a list of rows.
        return False
    labels = inputs.get("labels")
    attention_mask = inputs.get("attention_mask")
    if labels is None or attention_mask is None or labels.shape != attention_mask.shape:
        return False
    return bool((labels[attention_mask == 0] != IGNORED_LABEL).any())
