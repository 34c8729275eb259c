"""How much memory a run will need, and how much there is."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel, TrainingArguments
from trl import ModelConfig

from trainers.runtime.processes import is_sharded

_RUNTIME_BYTES = 0.9e9  # the libraries themselves, or a CUDA context, and a chunk of logits


def estimate_peak_bytes(
    model: PreTrainedModel,
    options: ModelConfig,
    args: TrainingArguments,
    tokens: int,
    model_copies: int,
    checkpointing: bool,
) -> float:
    """A rough peak for one process on a batch of `tokens`. `model` may be on the meta device."""
    lora_rank = options.lora_r if options.use_peft else None
    weight_bytes: float = 4 if options.dtype == "float32" else 2
    if options.load_in_4bit or options.load_in_8bit:
        weight_bytes = 0.6 if options.load_in_4bit else 1.1  # with their scales
    config = model.config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    parameters = trained = model.num_parameters()
    if lora_rank:
        matrices = [p for name, p in model.named_parameters() if p.dim() == 2 and "embed" not in name]
        trained = lora_rank * sum(sum(matrix.shape) for matrix in matrices)
    # A trained weight has a gradient and two Adam moments, all in fp32.
    states = parameters * weight_bytes * model_copies + trained * (16 if lora_rank else 12)
    if is_sharded(args):
        states /= args.world_size
    value_bytes = 2 if args.bf16 or args.fp16 or weight_bytes == 2 else 4
    if weight_bytes == 4 and value_bytes == 2:
        states += parameters * 2  # autocast's copies
    inner = (getattr(config, "intermediate_size", None) or 4 * width) * getattr(config, "num_experts_per_tok", 1)
    # Saved per token and layer: two norms' inputs in fp32, six tensors of the model's width, four of the MLP's.
    per_layer = 8 * width + value_bytes * (6 * width + 4 * inner)
    if not lora_rank:
        per_layer *= 1.5  # weight gradients need every input, and the residual stream stays fp32
    per_token = per_layer + layers * 4 * width if checkpointing else per_layer * layers
    return _RUNTIME_BYTES + states + 1.25 * tokens * per_token  # a quarter more for the allocator's gaps


def available_bytes(args: TrainingArguments) -> float:
    """What one process can count on: its GPU's memory, or its share of the machine's."""
    if args.device.type == "cuda":
        return torch.cuda.mem_get_info(args.device)[0]
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's or a Slurm job's limit, where there is one
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available / args.world_size


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. By default it returns them to the kernel, which zeroes them each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)
