"""Estimate how much a run's pushes will store on the hub, before any weights are loaded.

The hub keeps each version of a file in its history, and stores equal files once. The weights of one step therefore
count once, whether they are pushed as the model, inside a checkpoint or to a branch.
"""

import copy
import math
from typing import NamedTuple

import torch
from peft import PeftConfig, get_peft_model
from tqdm import tqdm
from transformers import PreTrainedModel, TrainingArguments

from recipes.core.job import Job
from recipes.run.weights import count_trained_values
from trainers.models.adapters import lora_config
from trainers.runtime.sharding import checkpoint_kind, uses_fsdp, zero3_init_disabled

_LARGEST_WEIGHTS_FILE_BYTES = 50e9  # Above this, transformers saves a model in shards.
_FLOAT32_BYTES = 4
_HALF_PRECISION_BYTES = 2
# How many values (moments) an optimizer keeps for each trained parameter, by a part of the optimizer's name.
_MOMENT_COUNTS = {"sgd": 0, "adafactor": 0, "lomo": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
_DEFAULT_MOMENT_COUNT = 2  # This is right for Adam and its variants.


class _SavedBytes(NamedTuple):
    """The size of what is saved at one step."""

    weights: float
    optimizer: float  # This is all that a checkpoint holds beside the weights, including any second copy of them.


class _ParameterCounts(NamedTuple):
    """How many parameters the saved model or adapter holds."""

    trained: int
    frozen: int


def describe_hub_storage(job: Job) -> str:
    """Return the message, shown before training, that says how much the run's pushes will store on the hub."""
    args = job.settings.training
    run_settings = job.settings.run
    size = _saved_bytes_per_step(job)

    pushed_saves = _save_steps(job) if args.hub_strategy != "end" else set()
    pushed_evaluations = _evaluation_steps(job) if run_settings.push_each_evaluation else set()
    weights_count = len(pushed_saves | pushed_evaluations | {job.steps})
    pushes_optimizer = args.hub_strategy in ("checkpoint", "all_checkpoints") and not args.save_only_model
    optimizer_count = len(pushed_saves) if pushes_optimizer else 0
    total_bytes = weights_count * size.weights + optimizer_count * size.optimizer + _tokenizer_bytes(job)

    may_push_less = run_settings.early_stopping_patience or args.save_strategy == "best"
    qualifier = "up to" if may_push_less else "about"
    sentence = f"This run's pushes will store {qualifier} {_format_bytes(total_bytes)} on the hub"
    if weights_count == 1 and not optimizer_count:
        return f"{sentence}."

    sentence += f": {weights_count:,} x {_format_bytes(size.weights)} of weights"
    if optimizer_count:
        sentence += f" and {optimizer_count:,} x {_format_bytes(size.optimizer)} of optimizer state"
    return f"{sentence}. Replaced files stay in the repository's history, and count against your quota."


def expected_model_files(job: Job) -> set[str]:
    """Predict which of the files that decide what `from_pretrained` loads the trained model will have, by name."""
    names = set()
    if job.models.tokenizer.chat_template:
        names.add("chat_template.jinja")
    if job.settings.model.use_peft:
        return names | {"adapter_config.json"}

    is_saved_in_shards = _saved_bytes_per_step(job).weights > _LARGEST_WEIGHTS_FILE_BYTES
    weights_file = "model.safetensors.index.json" if is_saved_in_shards else "model.safetensors"
    return names | {"config.json", weights_file}


def _saved_bytes_per_step(job: Job) -> _SavedBytes:
    """Estimate the size of the saved weights, and of what a checkpoint holds beside them."""
    args = job.settings.training
    model_settings = job.settings.model
    counts = _count_saved_parameters(job)
    if args.deepspeed_plugin is not None:
        return _saved_bytes_with_deepspeed(args, counts)

    bytes_per_frozen = getattr(torch, model_settings.dtype or "float32").itemsize
    bytes_per_trained = _FLOAT32_BYTES if model_settings.use_peft else bytes_per_frozen
    weights = counts.trained * bytes_per_trained + counts.frozen * bytes_per_frozen
    optimizer_state = counts.trained * _optimizer_bytes_per_parameter(args, bytes_per_trained)

    # FSDP writes its own copy of the weights. In a sharded checkpoint of a full model, that is the only copy.
    has_second_copy = uses_fsdp(args) and (model_settings.use_peft or "SHARDED" not in checkpoint_kind(args))
    second_copy = weights if has_second_copy else 0
    return _SavedBytes(weights, second_copy + optimizer_state)


def _saved_bytes_with_deepspeed(args: TrainingArguments, counts: _ParameterCounts) -> _SavedBytes:
    """Estimate the size of the weights that DeepSpeed saves, and of what its checkpoint holds beside them."""
    # DeepSpeed saves the weights in the precision that it computes in.
    bytes_per_parameter = _HALF_PRECISION_BYTES if args.bf16 or args.fp16 else _FLOAT32_BYTES
    weights = (counts.trained + counts.frozen) * bytes_per_parameter

    # Its checkpoint also has the trained weights in float32, and, below ZeRO stage 3, a second copy of the model.
    optimizer_state = counts.trained * (_FLOAT32_BYTES + _optimizer_bytes_per_parameter(args, _FLOAT32_BYTES))
    second_copy = weights if args.deepspeed_plugin.zero_stage < 3 else 0
    return _SavedBytes(weights, second_copy + optimizer_state)


def _count_saved_parameters(job: Job) -> _ParameterCounts:
    """Count the trained and the frozen parameters that the run saves, on a copy of the model without weights."""
    models = job.models
    skeleton = models.source.skeleton(models.head)
    if job.settings.model.use_peft:
        return _count_adapter_parameters(job, skeleton)

    frozen = 0
    for tower_name in models.towers:  # These are the image and audio encoders that aren't trained.
        frozen += sum(weight.numel() for weight in skeleton.get_submodule(tower_name).parameters())
    return _ParameterCounts(trained=skeleton.num_parameters() - frozen, frozen=frozen)


def _count_adapter_parameters(job: Job, skeleton: PreTrainedModel) -> _ParameterCounts:
    """Count the parameters that PEFT saves for the run's adapter. `skeleton` is the base model on the meta device."""
    models = job.models
    config: PeftConfig = copy.deepcopy(
        models.grown_adapter or models.source.adapter or lora_config(job.settings.model, skeleton, (), models.towers)
    )
    config.inference_mode = False
    config.task_type = models.head.task_type
    config.trainable_token_indices = None  # These few rows of the embeddings can't be set up on the meta device.

    # PEFT saves the embeddings with an adapter that adapts them. If they were resized, it saves the output layer too.
    is_resized = len(models.tokenizer) > models.source.vocab_size
    adapts_embeddings = "embed_tokens" in (getattr(config, "target_modules", None) or ())
    saved_layers = []
    if is_resized or adapts_embeddings:
        saved_layers.append(skeleton.get_input_embeddings())
    if is_resized:
        saved_layers.append(skeleton.get_output_embeddings())
    frozen = sum(layer.weight.numel() for layer in saved_layers if layer is not None)

    with torch.device("meta"), zero3_init_disabled():
        trained = count_trained_values(get_peft_model(skeleton, config))
    return _ParameterCounts(trained, frozen)


def _optimizer_bytes_per_parameter(args: TrainingArguments, parameter_bytes: int) -> float:
    """Return the size of the optimizer's state for one trained parameter, which itself takes `parameter_bytes`."""
    optimizer_name = args.optim.value
    matching_counts = (count for name_part, count in _MOMENT_COUNTS.items() if name_part in optimizer_name)
    moment_count = next(matching_counts, _DEFAULT_MOMENT_COUNT)
    if "8bit" in optimizer_name:
        return moment_count
    if "4bit" in optimizer_name:
        return moment_count / 2
    return moment_count * parameter_bytes


def _tokenizer_bytes(job: Job) -> int:
    """Return the size of tokenizer.json, which may be larger than a small adapter, or 0 if there is no such file."""
    backend = getattr(job.models.tokenizer, "backend_tokenizer", None)
    if not backend:
        return 0
    return len(backend.to_str(pretty=True).encode())


def _save_steps(job: Job) -> set[int]:
    """Return the steps at which the run may save a checkpoint."""
    args = job.settings.training
    if args.save_strategy == "no":
        return set()
    if args.save_strategy == "best":
        return _evaluation_steps(job) | {job.steps}
    return _scheduled_steps(job, args.save_strategy, args.save_steps) | {job.steps}


def _evaluation_steps(job: Job) -> set[int]:
    """Return the steps at which the run is scheduled to evaluate during training."""
    args = job.settings.training
    if args.eval_strategy == "no" or not job.data.eval:
        return set()

    earliest_step = args.eval_delay
    if args.eval_strategy == "epoch":  # --eval_delay then counts epochs.
        earliest_step *= _steps_per_epoch(job)
    return {step for step in _scheduled_steps(job, args.eval_strategy, args.eval_steps) if step >= earliest_step}


def _scheduled_steps(job: Job, strategy: str, interval: float) -> set[int]:
    """Return the steps at which Trainer saves or evaluates with the strategy "steps" or "epoch".

    `interval` is the value of --save_steps or --eval_steps. Below 1, it is a fraction of the run's steps.
    """
    if strategy == "epoch":
        interval = _steps_per_epoch(job)
    elif interval < 1:
        interval = math.ceil(interval * job.steps)
    if not interval:
        return set()
    return set(range(int(interval), job.steps + 1, int(interval)))


def _steps_per_epoch(job: Job) -> int:
    """Return how many steps one pass over the train data takes. A stream has no epochs, so it counts as one pass."""
    examples_per_epoch = job.data.main.size
    if examples_per_epoch is None:
        return job.steps
    examples_in_run = max(job.examples_consumed(job.steps), 1)
    return math.ceil(examples_per_epoch * job.steps / examples_in_run)


def _format_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, "B")
