"""Pick the device and the precision for this machine."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch
from transformers.utils import is_torch_bf16_gpu_available

from trainers.runtime.errors import Refusal
from trainers.runtime.processes import launcher_flag


def device_type(use_cpu: bool = False) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if use_cpu or launcher_flag("ACCELERATE_USE_CPU") or accelerator is None else accelerator.type


def has_fast_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu":
        # Without these instructions bf16 is emulated, and slower than fp32.
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return is_torch_bf16_gpu_available()


def half_precision(device: str) -> Literal["bfloat16", "float16"]:
    return "bfloat16" if has_fast_bf16(device) else "float16"


def pick_precision(given: Mapping[str, Any], device: str, saved_settings: Mapping[str, Any]) -> dict[str, Any]:
    """`bf16`, `fp16` and `dtype`, where the user left them open. A run in progress keeps those that it started with."""
    bf16, fp16, dtype = given.get("bf16"), given.get("fp16"), given.get("dtype")
    earlier = {name: saved_settings[name] for name in ("bf16", "fp16", "dtype") if name in saved_settings}
    agrees = all(given.get(name) in (None, "auto", value) for name, value in earlier.items())
    if earlier and agrees and dtype in (None, "auto"):  # a given dtype settles the rest, on any machine
        return earlier
    launchers = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if bf16 is None and not fp16:
        if dtype in ("float32", "float16", "bfloat16"):
            bf16, fp16 = dtype == "bfloat16", dtype == "float16" and device != "cpu"
        elif launchers in ("bf16", "fp16"):
            bf16, fp16 = launchers == "bf16", launchers == "fp16"
        elif device != "mps" or given.get("use_peft"):  # on MPS, only for the sake of frozen weights
            bf16 = has_fast_bf16(device)
            fp16 = fp16 is None and device in ("cuda", "mps") and not bf16
    if dtype in (None, "auto"):
        # Small updates vanish in half precision, so whatever is trained stays fp32.
        dtype = "float32"
        if given.get("use_peft") and (bf16 or fp16):
            dtype = "bfloat16" if bf16 else "float16"
    return {"bf16": bool(bf16), "fp16": bool(fp16), "dtype": dtype}


def refuse_unavailable(values: Mapping[str, Any], device: str) -> None:
    """Refuse what the libraries would quietly replace by something else."""
    wants_fsdp = values.get("fsdp") or launcher_flag("ACCELERATE_USE_FSDP")
    if wants_fsdp and (device == "cpu" or "LOCAL_RANK" not in os.environ):
        raise Refusal(
            "FSDP needs GPUs and a launcher (accelerate launch or torchrun); here nothing would be sharded. "
            "Leave FSDP out, or check the settings with --dry_run."
        )
    if device == "cpu" and (values.get("deepspeed") or launcher_flag("ACCELERATE_USE_DEEPSPEED")):
        raise Refusal("DeepSpeed needs GPUs. Leave it out, or check the settings with --dry_run.")
    if device == "cpu" and values.get("fp16"):
        raise Refusal("--fp16 needs a GPU. Leave it out, and the precision is picked for this machine.")
    if device == "cpu" and "flash" in (values.get("attn_implementation") or ""):
        raise Refusal("Flash attention needs a GPU. Leave --attn_implementation out.")
