"""Work out how much a run's pushes will store on the hub, before any weights load.

The hub keeps each version of a file in its history, and stores equal files once. The weights of one step therefore
count once, whether they are pushed as the model, inside a checkpoint or to a branch.
"""

import copy
import math
from typing import Any

import torch
from peft import get_peft_model
from tqdm import tqdm
from transformers import TrainingArguments

from recipes.core.job import Job
from recipes.run.weights import trained_size
from trainers.models.adapters import lora_config
from trainers.runtime.sharding import checkpoint_kind, uses_fsdp, zero3_init_disabled

_LARGEST_WEIGHTS_FILE = 50e9  # Above this, transformers saves a model in shards.
# How many values an optimizer keeps for each trained one, by a part of its name. Adam and the others keep two.
_MOMENTS = {"sgd": 0, "adafactor": 0, "lomo": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}


def storage_sentence(job: Job) -> str:
    """Return what the user is told before training: the total, and what it consists of."""
    args = job.settings.training
    weights_bytes, optimizer_bytes = _bytes_per_step(job)
    saves = _save_steps(job) if args.hub_strategy != "end" else set()
    evaluations = _evaluation_steps(job) if job.settings.run.push_each_evaluation else set()
    versions = len(saves | evaluations | {job.steps})
    pushes_optimizer = args.hub_strategy in ("checkpoint", "all_checkpoints") and not args.save_only_model
    optimizers = len(saves) if pushes_optimizer else 0

    total = versions * weights_bytes + optimizers * optimizer_bytes + _tokenizer_bytes(job)
    may_push_less = job.settings.run.early_stopping_patience or args.save_strategy == "best"
    sentence = f"This run's pushes will store {'up to' if may_push_less else 'about'} {_shown(total)} on the hub"
    if versions == 1 and not optimizers:
        return f"{sentence}."
    sentence += f": {versions:,} x {_shown(weights_bytes)} of weights"
    if optimizers:
        sentence += f" and {optimizers:,} x {_shown(optimizer_bytes)} of optimizer state"
    return f"{sentence}. Replaced files stay in the repository's history, and count against your quota."


def expected_model_files(job: Job) -> set[str]:
    """Return the names of the files that will tell a loader what kind of model the result is."""
    names = {"chat_template.jinja"} if job.models.tokenizer.chat_template else set()
    if job.settings.model.use_peft:
        return names | {"adapter_config.json"}
    weights_bytes, _ = _bytes_per_step(job)
    is_sharded = weights_bytes > _LARGEST_WEIGHTS_FILE
    return names | {"config.json", "model.safetensors.index.json" if is_sharded else "model.safetensors"}


def _bytes_per_step(job: Job) -> tuple[float, float]:
    """Return the size of the saved weights, and of what a checkpoint holds beside them."""
    args, options = job.settings.training, job.settings.model
    trained, frozen = _count_saved_values(job)
    if args.deepspeed_plugin is not None:
        # DeepSpeed saves weights in the precision that it computes in. Its checkpoint has the trained ones in float32
        # too, and before ZeRO-3 a further copy of the model.
        weights = (trained + frozen) * (2 if args.bf16 or args.fp16 else 4)
        further_copy = weights if args.deepspeed_plugin.zero_stage < 3 else 0
        return weights, further_copy + trained * (4 + _optimizer_bytes(args, 4))
    frozen_bytes = getattr(torch, options.dtype or "float32").itemsize
    trained_bytes = 4 if options.use_peft else frozen_bytes
    weights = trained * trained_bytes + frozen * frozen_bytes
    # FSDP writes its own copy of the weights. A checkpoint of shards has no other one.
    has_further_copy = uses_fsdp(args) and (options.use_peft or "SHARDED" not in checkpoint_kind(args))
    further_copy = weights if has_further_copy else 0
    return weights, further_copy + trained * _optimizer_bytes(args, trained_bytes)


def _count_saved_values(job: Job) -> tuple[int, int]:
    """Return how many trained values and how many frozen ones the saved model holds."""
    models, options = job.models, job.settings.model
    skeleton = models.source.skeleton(models.head)
    if not options.use_peft:
        frozen = sum(weight.numel() for name in models.towers for weight in skeleton.get_submodule(name).parameters())
        return skeleton.num_parameters() - frozen, frozen
    chosen = models.grown_adapter or models.source.adapter or lora_config(options, skeleton, (), models.towers)
    config: Any = copy.deepcopy(chosen)
    config.inference_mode = False
    config.task_type = models.head.task_type
    config.trainable_token_indices = None  # These few rows can't be set up on the meta device.
    # PEFT saves the embeddings and the head with an adapter that resized them, or that adapts them.
    frozen = 0
    is_resized = len(models.tokenizer) > models.source.vocab_size
    if is_resized or "embed_tokens" in (getattr(config, "target_modules", None) or ()):
        layers = [skeleton.get_input_embeddings(), skeleton.get_output_embeddings() if is_resized else None]
        frozen = sum(layer.weight.numel() for layer in layers if layer is not None)
    with torch.device("meta"), zero3_init_disabled():
        return trained_size(get_peft_model(skeleton, config)), frozen


def _optimizer_bytes(args: TrainingArguments, value_bytes: int) -> float:
    """Return the optimizer's bytes for each trained value."""
    name = args.optim.value
    moments = next((count for part, count in _MOMENTS.items() if part in name), 2)
    if "8bit" in name:
        return moments
    if "4bit" in name:
        return moments / 2
    return moments * value_bytes


def _tokenizer_bytes(job: Job) -> int:
    """Return the size of tokenizer.json, which may be larger than a small adapter."""
    backend = getattr(job.models.tokenizer, "backend_tokenizer", None)
    return len(backend.to_str(pretty=True).encode()) if backend else 0


def _save_steps(job: Job) -> set[int]:
    args = job.settings.training
    if args.save_strategy == "no":
        return set()
    if args.save_strategy == "best":
        return _evaluation_steps(job) | {job.steps}
    return _scheduled_steps(job, args.save_strategy, args.save_steps) | {job.steps}


def _evaluation_steps(job: Job) -> set[int]:
    args = job.settings.training
    if args.eval_strategy == "no" or not job.data.eval:
        return set()
    delay = args.eval_delay * (_steps_per_epoch(job) if args.eval_strategy == "epoch" else 1)
    return {step for step in _scheduled_steps(job, args.eval_strategy, args.eval_steps) if step >= delay}


def _scheduled_steps(job: Job, strategy: str, interval: float) -> set[int]:
    """Return the steps of a schedule by "steps" or by "epoch". An interval below 1 is a share of all steps."""
    if strategy == "epoch":
        interval = _steps_per_epoch(job)
    elif interval < 1:
        interval = math.ceil(interval * job.steps)
    return set(range(int(interval), job.steps + 1, int(interval))) if interval else set()


def _steps_per_epoch(job: Job) -> int:
    examples = job.data.main.size
    if examples is None:  # A stream has no epochs.
        return job.steps
    return math.ceil(examples * job.steps / max(job.examples_consumed(job.steps), 1))


def _shown(size: float) -> str:
    return tqdm.format_sizeof(size, "B")
