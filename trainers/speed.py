"""Apply the fast path to a trainer that is already built. `trainers/compact/__init__.py` explains how it works.

    trainer = DPOTrainer(model, train_dataset=pairs)
    speed_up(trainer).train()

Below is every patch that the fast path makes on a library's object, in order, each with the function that makes it and
its reason. File names are those in `trainers/compact/`. `recipes/run/patches.py` lists a run's other patches.

On import. These only register new names, and change no model:

1.  Two custom torch operators (blocks.py), so that torch.compile doesn't trace the loops of the CPU's attention.
2.  Four functions in transformers' `AttentionInterface`, which is how a model's layers can be given another attention:
    `flat_row_attention` (attention.py), `_shared_prompt_attention` (decoding.py), and `_prefix_attention` and
    `_recording_attention` (prefixes.py).

When the fast path starts. Patches 4 to 7 are made on the trained model, and then 5 to 7 on each reference or teacher
model. A model that fails its trial gets its forwards back. If that is the trained model, 3 is undone and none follow.

3.  `args.liger_kernel_config`, by `_apply_liger_without_fused_loss`. Liger's fused loss would replace the model's
    forward. Liger's layers are applied now, and not only when training starts, so that the trial includes them.
4.  The model's `forward` and its head's `bias`, by `_add_to_model`, which calls TRL's `add_fused_lm_head` and then
    `expose_head_bias`. A plain `Trainer` would compute the logits of all positions. TRL's trainers have this already.
5.  The `forward` of the backbone and of the model, by `ModelFastPath._wrap_forward` (path.py). These run the batch as a
    flat row, and on a CPU replace the fused head.
6.  During the trial only (trial.py), which comes after 7: a forward hook on the backbone, to read the hidden states,
    and random values in a new LoRA adapter's B matrices, without which its A matrices would have no gradient. Before
    it, `disable_4bit_repacking` keeps bitsandbytes from converting the weights for a kernel without a backward pass.
7.  With --torch_compile, each decoder layer's `forward` and torch's `recompile_limit`, by `compile_decoder_layers`
    (compiling.py). A layer is compiled by itself, for flat rows of any length, and needs several graphs.
8.  `trainer._generate_single_turn`, by `_share_prompts_in_generation`. It switches the fast path off while the trainer
    samples, and applies patches 18 and 19 instead.
9.  `trainer._generate_and_score_completions` and `_prepare_inputs`, by `_group_answers_by_prompt` (groups.py). TRL
    shuffles a prompt's answers into different micro-batches, each of which would run the prompt again.
10. `trainer.compute_loss`, by `_skip_answers_without_advantage` (groups.py). Such answers have no gradient.
11. On a CPU, glibc's allocator, by `keep_freed_memory`. Freed activations would be zeroed by the kernel in each step.
    Also OpenMP's waiting, by `stop_spinning_when_busy`. Spinning threads would hold cores that other programs need.
    Before all patches, `speed_up` calls `limit_kernel_caches`, as `import recipes` does. oneDNN's would keep growing.
12. `trainer.compact`, by `_add_to_all_models`. It holds the `TrainerFastPath`, and so shows that the fast path is on.
    `speed_up` also adds the callback `_SayWhatWasSaved`.
13. `trainer.training_step` and `prediction_step`, by `_wrap_steps`, to switch the fast path on for each step. A sharded
    model can't run before its first step, so there this patch comes before 4, and the first step makes 4 to 12.

During a step, all in path.py:

14. Each LoRA layer's `cast_input_dtype_enabled` and `forward`, and on a CPU in fp32 each linear layer's `forward`, by
    `ModelFastPath._switch`. PEFT makes needless copies and calls, and oneDNN is faster than PyTorch's usual library.
15. `config._attn_implementation`, by `ModelFastPath._select_attention`. A flat row needs `flat_row_attention`.
16. A hook on each attention layer, by `ModelFastPath._add_attention_hooks`, once a pass with gradients has taken the
    original forward. It stays, so that activation checkpointing repeats each pass with that pass's own attention.
17. A gradient hook on the last hidden states, by `_forbid_gradient_on_padding`. A loss that reads padding positions
    would silently be wrong, since nothing is computed for them.

During a call of `generate` only. Patch 8 applies 18 and 19, and `trainers/generation.py` applies 18, 20 and 21:

18. Two hooks on the backbone, by `shared_prompts` (decoding.py), so that a prompt runs once for all of its answers.
19. On a CPU, the `forward` of linear and LoRA layers, `config._attn_implementation` and the cache's keys and values,
    also by `shared_prompts`. These speed up the products, and keep one copy of a prompt's keys.
20. Two hooks on the backbone and `config._attn_implementation`, by `Prefix._replaced_attention` (prefixes.py), so that
    a prefix of many prompts runs once.
21. Two hooks on the model, by `ended_rows_dropped` (ended_rows.py). They remove the rows that have ended from the
    inputs and the cache, which `generate` would keep running until the last row ends.

`trainers/generation.py`, and the trials of 19 and 20, also switch off fields of the model's `generation_config` with
`only_generation_fields`, so that those don't affect which token is chosen. Outside a trainer, `SequenceScorer` in
`trainers/scoring.py` makes patches 4 to 6 on the model that it scores with, and 15 while it scores.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.integrations.liger import apply_liger_kernel
from trl.trainer.utils import add_fused_lm_head

from trainers.compact.compiling import decoder_layers
from trainers.compact.decoding import can_share_keys, shared_prompts
from trainers.compact.groups import speed_up_answer_groups
from trainers.compact.inputs import IGNORED_LABEL, is_plain_text_batch
from trainers.compact.path import ModelFastPath, unwrap_peft_model
from trainers.compact.positions import Positions, skipped_share
from trainers.compact.rule import why_no_fast_path
from trainers.compact.support import report_unsupported, unsupported_reason, unsupported_training_reason
from trainers.compact.trainer_batches import has_own_dataloader, sample_trainer_positions
from trainers.compact.trial import mismatch_reason
from trainers.compact.unmodified import has_plain_head, has_transformers_forward, has_transformers_loss
from trainers.models.loading import disable_4bit_repacking, expose_head_bias
from trainers.runtime.console import notice, say
from trainers.runtime.kernel_caches import limit_kernel_caches
from trainers.runtime.memory import keep_freed_memory
from trainers.runtime.processes import sum_across_processes
from trainers.runtime.sharding import is_sharded
from trainers.runtime.spinning import stop_spinning_when_busy
from trainers.runtime.wrapping import Batch, wrap_method

T = TypeVar("T")
AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def speed_up(trainer: AnyTrainer, force: bool = False) -> AnyTrainer:
    """Patch a TRL or transformers trainer to take the same steps while running fewer tokens, and return the trainer.

    Where the fast path can't be exact, or isn't expected to be faster, a notice says why and the trainer stays
    unmodified. With `force`, only the first of these counts. When training ends, a line says what was saved.
    """
    if getattr(trainer, "compact", None):  # The fast path is on already.
        return trainer

    limit_kernel_caches()  # This must come before the checks, which compute the first products.
    reason = _unsuitable_setup_reason(trainer)
    if reason is None:
        model = unwrap_peft_model(trainer.model)
        reason = why_no_fast_path(
            trainer.model,
            trainer.args,
            weight_dtype=model.dtype,
            sample_batches=partial(sample_trainer_positions, trainer),
            chosen_attention=_chosen_attention(model),
            must_be_faster=not force,
        )
    if reason:
        report_unsupported(reason, is_required=False)
        return trainer

    fast_path = TrainerFastPath(trainer, trains=trainer.train_dataset is not None or has_own_dataloader(trainer))
    if fast_path.start():
        trainer.add_callback(_SayWhatWasSaved(fast_path))
    return trainer


def _unsuitable_setup_reason(trainer: Trainer) -> str | None:
    """Return why the fast path doesn't suit the way that the trainer was given its model, or None if it does."""
    if not isinstance(unwrap_peft_model(trainer.model), PreTrainedModel) or trainer.model_init:
        return "speed_up needs a trainer that was given a transformers model as `model`, and no `model_init`"
    if trainer.args.n_gpu > 1 or trainer.is_model_parallel:
        return "this process uses several GPUs. Start one process for each GPU with `accelerate launch`"
    return None


def _chosen_attention(model: PreTrainedModel) -> str | None:
    """Return the model's attention implementation, or None if it is the one that transformers gives it by default."""
    attention = model.config._attn_implementation
    return None if attention == model.get_correct_attn_implementation(None) else attention


class _SayWhatWasSaved(TrainerCallback):
    """Prints, when training ends, how many token positions the fast path has spared the trainer's models."""

    def __init__(self, fast_path: "TrainerFastPath") -> None:
        self.fast_path = fast_path

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.fast_path.reset_positions()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        run, given = sum_across_processes(torch.tensor(self.fast_path.positions())).tolist()
        if not given:
            return
        share = skipped_share([Positions(run, given)])
        saving = f"{share:.0%} of them" if share > 0 else "nothing"  # On a GPU, the flat row's length is rounded up.
        say(f"speed_up ran {run:,} token positions in place of {given:,} with padding, which saved {saving}.")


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
        """With `is_required`, a model that can't use the fast path is refused, where otherwise there is a notice.

        `on_fallback` is called after that notice, which for a sharded model comes only in the first step. A trainer
        that only evaluates passes `trains=False`, which spares it the memory for checking gradients.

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
        """Add the fast path to the trained model and to the frozen models. Return False if the trained model fails.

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
            """Sample with each prompt run once. The training step's fast path, which has no cache, is off meanwhile."""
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
    """Switch off Liger's fused loss, as TRL's trainers do, and apply its layers now, for the trial to run them."""
    args = trainer.args
    given_config = args.liger_kernel_config or {}
    args.liger_kernel_config = given_config | {"fused_linear_cross_entropy": False}
    with suppress(ImportError):  # Trainer applies them again when training starts, and then reports a missing Liger.
        apply_liger_kernel(trainer.model, args.liger_kernel_config)


def _restore_forwards(instance_forwards: Mapping[torch.nn.Module, Callable | None]) -> None:
    """Give each module the `forward` attribute that it had before. With None, it uses its class's method again."""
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
