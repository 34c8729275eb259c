"""Estimate how much memory training and generation need, and find out how much is available."""

import ctypes
import os
import platform

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from trl import ModelConfig

from trainers.runtime.cgroups import memory_limits
from trainers.runtime.sharding import Sharding

_FIXED_OVERHEAD_BYTES = 0.9e9  # The libraries themselves or a CUDA context, and one chunk of logits.
_FRAGMENTATION_FACTOR = 1.25  # Activations take a quarter more than their size, for the gaps that the allocator leaves.

# The bytes of one number. Those of quantized weights include their scales.
_FLOAT32 = 4
_FLOAT16 = 2  # and bfloat16
_QUANTIZED_8BIT = 1.1
_QUANTIZED_4BIT = 0.6

# The numbers of two options of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


# What training needs.


def estimate_peak_bytes(
    model: PreTrainedModel,
    options: ModelConfig,
    sharding: Sharding,
    *,
    is_mixed_precision: bool,
    tokens: int,
    model_copies: float,
    checkpointing: bool,
) -> float:
    """Return a rough estimate of one process's peak memory while it trains on a batch with this many tokens.

    `model` may be on the meta device. `model_copies` counts the trained model and frozen ones, such as a reference, in
    units of the trained model's size. `checkpointing` says whether activation checkpointing is on.
    """
    computes_in_half_precision = is_mixed_precision or options.dtype != "float32"
    compute_bytes = _FLOAT16 if computes_in_half_precision else _FLOAT32
    per_token = _activation_bytes_per_token(model.config.get_text_config(), options, compute_bytes, checkpointing)
    activations = _FRAGMENTATION_FACTOR * tokens * per_token
    model_state = _model_state_bytes(model, options, sharding, compute_bytes, model_copies)
    return _FIXED_OVERHEAD_BYTES + model_state + activations


def _activation_bytes_per_token(
    config: PreTrainedConfig, options: ModelConfig, compute_bytes: int, checkpointing: bool
) -> float:
    """Return the bytes that the forward pass keeps for the backward pass, for one token."""
    hidden_size = config.hidden_size
    mlp_size = getattr(config, "intermediate_size", None) or 4 * hidden_size
    mlp_size *= getattr(config, "num_experts_per_tok", 1)

    # A layer keeps the inputs of its two norms in float32, six tensors of the hidden size and four of the MLP's size.
    per_layer = 2 * _FLOAT32 * hidden_size + compute_bytes * (6 * hidden_size + 4 * mlp_size)
    if not options.use_peft:
        per_layer *= 1.5  # The weights' gradients need every input, and the residual stream stays in float32.

    if checkpointing:  # Only each layer's input is kept, and one layer at a time is computed again.
        return per_layer + config.num_hidden_layers * _FLOAT32 * hidden_size
    return per_layer * config.num_hidden_layers


def _model_state_bytes(
    model: PreTrainedModel, options: ModelConfig, sharding: Sharding, compute_bytes: int, model_copies: float
) -> float:
    """Return the bytes that one process needs for weights, gradients and optimizer state.

    `compute_bytes` is the size of a number in the dtype that the model computes in.
    """
    parameters = model.num_parameters()
    # In half precision DeepSpeed keeps weights and gradients in that dtype, and a float32 copy in its optimizer.
    is_half_precision_deepspeed = sharding.backend == "DeepSpeed" and compute_bytes == _FLOAT16
    stored_bytes = _FLOAT32 if options.dtype == "float32" and not is_half_precision_deepspeed else _FLOAT16

    one_copy = _loaded_weight_bytes(model, options, stored_bytes)
    weights = one_copy * model_copies
    trained_parameters = parameters
    if options.use_peft:  # LoRA adds r * (inputs + outputs) parameters to each matrix.
        trained_parameters = options.lora_r * sum(sum(matrix.shape[-2:]) for matrix in _layer_matrices(model))
        weights += _FLOAT32 * trained_parameters

    # Each trained parameter has a gradient, and Adam's two moments in float32.
    if is_half_precision_deepspeed:
        gradients = _FLOAT16 * trained_parameters
        optimizer = 3 * _FLOAT32 * trained_parameters
    else:
        gradients = _FLOAT32 * trained_parameters
        optimizer = 2 * _FLOAT32 * trained_parameters
    total = _bytes_on_one_process(sharding, weights=weights, gradients=gradients, optimizer=optimizer)

    if sharding.stage == 3:
        has_unsharded_weights = options.load_in_4bit and not has_shardable_storage(options)
        if sharding.keeps_gathered or has_unsharded_weights:
            total += min(one_copy, parameters * compute_bytes)
        # At times two layers, the embeddings and the head are gathered, together with their gradients.
        config = model.config.get_text_config()
        total += 4 * (2 * parameters / config.num_hidden_layers + 2 * config.vocab_size * config.hidden_size)
    elif stored_bytes > compute_bytes:
        total += parameters * compute_bytes  # Autocast makes a half-precision copy of each weight.
    return total


def _loaded_weight_bytes(model: PreTrainedModel, options: ModelConfig, stored_bytes: int) -> float:
    """Return the size of one copy of the model's weights, where an unquantized weight takes `stored_bytes`."""
    size = model.num_parameters() * stored_bytes
    if not (options.load_in_4bit or options.load_in_8bit):
        return size
    quantized_bytes = _QUANTIZED_4BIT if options.load_in_4bit else _QUANTIZED_8BIT
    quantized_parameters = sum(matrix.numel() for matrix in _layer_matrices(model))
    return size - quantized_parameters * (stored_bytes - quantized_bytes)


def _layer_matrices(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """Return the matrices that quantization and LoRA apply to, which are all but the embeddings and the head."""
    parameters = model.base_model.named_parameters()
    return [parameter for name, parameter in parameters if parameter.dim() >= 2 and "embed" not in name]


def _bytes_on_one_process(sharding: Sharding, *, weights: float, gradients: float, optimizer: float) -> float:
    """Return how many of these bytes stay on one process's device after offloading and sharding."""
    if sharding.offloads_optimizer:
        optimizer = 0
    if sharding.offloads_weights:
        weights = 0
        gradients = 0
    if sharding.stage >= 1:
        optimizer /= sharding.processes
    if sharding.stage >= 2:
        gradients /= sharding.processes
    if sharding.stage >= 3:
        weights /= sharding.processes
    return optimizer + gradients + weights


def has_shardable_storage(options: ModelConfig) -> bool:
    """Return whether 4-bit weights are packed into a floating-point dtype. FSDP can shard them only if they are."""
    return "float" in (options.bnb_4bit_quant_storage or "")


# What generation needs.


def cache_bytes_per_token(model: PreTrainedModel) -> float:
    """Return the memory that one token's keys and values take in all layers together."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return model.dtype.itemsize * 2 * config.num_hidden_layers * key_value_heads * head_size


def generation_bytes_per_row(model: PreTrainedModel, shared: int, prompt: int, answer: int) -> float:
    """Return a rough estimate of the memory that one row of a batch needs in `generate`.

    `prompt` and `answer` are lengths in tokens. The first `shared` tokens of the prompt are a prefix whose keys and
    values are stored once for all rows, so they aren't in this row's cache.
    """
    config = model.config.get_text_config()
    hidden_size = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden_size // heads
    attention_size = heads * head_size
    unshared = prompt - shared

    cache_bytes = (unshared + answer) * cache_bytes_per_token(model)

    # One layer at a time holds its activations, a copy of the shared keys and values, and at worst all its scores.
    activations = unshared * 16 * hidden_size
    keys_and_values = prompt * 4 * attention_size
    attention_scores = unshared * prompt * 2 * heads
    one_layer = activations + keys_and_values + attention_scores

    logit_bytes = 16 * config.vocab_size
    return cache_bytes + model.dtype.itemsize * one_layer + logit_bytes


# What is available.


def available_bytes(device: torch.device) -> float:
    """Return the memory that this process can still use on a device.

    On a GPU that is its free memory. On the CPU it is an equal share, among the processes on this machine, of the
    available RAM or of the memory limit of the container or Slurm job, whichever is lower.
    """
    if device.type == "cuda":
        cached_by_pytorch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, _ = torch.cuda.mem_get_info(device)
        return free + cached_by_pytorch
    available = min([psutil.virtual_memory().available, *memory_limits()])
    return available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def keep_freed_memory() -> None:
    """Make glibc's allocator keep freed memory for reuse, for the rest of the process.

    By default it returns large blocks, such as activations on the CPU, to the kernel, which zeroes them at each step.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Blocks below 32 MiB come from the heap.
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)  # The heap shrinks only when 1 GiB at its end is free.
