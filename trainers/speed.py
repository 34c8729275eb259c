"""Apply the fast path to a trainer that is already built. `trainers/compact/__init__.py` explains how it works.

    trainer = DPOTrainer(model, train_dataset=pairs)
    speed_up(trainer).train()

Below is every patch that the fast path makes on a library's object, in order, each with the function that makes it and
its reason. File names are those in `trainers/compact/`, where trainer.py makes the patches of the trainer itself.
`recipes/run/patches.py` lists a run's other patches.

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

from functools import partial
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback

from trainers.compact.path import unwrap_peft_model
from trainers.compact.positions import Positions, skipped_share
from trainers.compact.rule import why_no_fast_path
from trainers.compact.support import report_unsupported
from trainers.compact.trainer import TrainerFastPath
from trainers.compact.trainer_batches import has_own_dataloader, sample_trainer_positions
from trainers.runtime.console import say
from trainers.runtime.processes import sum_across_processes

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def speed_up(trainer: AnyTrainer, force: bool = False) -> AnyTrainer:
    """Patch a TRL or transformers trainer to take the same steps while running fewer tokens, and return the trainer.

    Where the fast path can't be exact, or isn't expected to be faster, a notice says why and the trainer stays
    unmodified. With `force`, only the first of these counts. When training ends, a line says what was saved.
    """
    if getattr(trainer, "compact", None):  # The fast path is on already.
        return trainer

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

    def __init__(self, fast_path: TrainerFastPath) -> None:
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
