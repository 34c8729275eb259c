"""Pick the device and the precision for this machine."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from trainers.runtime.errors import Refusal
from trainers.runtime.processes import launched_with


def device_type(use_cpu: bool = False) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if use_cpu or launched_with("CPU") or accelerator is None else accelerator.type


def has_fast_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu":
        # Without these instructions bf16 is emulated, and slower than fp32.
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def pick_precision(given: Mapping[str, Any], device: str) -> dict[str, Any]:
    """`bf16`, `fp16` and `dtype`, where the user left them open."""
    bf16, fp16, dtype = given.get("bf16"), given.get("fp16"), given.get("dtype")
    launchers = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if bf16 is None and not fp16:
        if dtype in ("float32", "float16", "bfloat16"):
            bf16, fp16 = dtype == "bfloat16", dtype == "float16" and device != "cpu"
        elif launchers in ("bf16", "fp16"):
            bf16, fp16 = launchers == "bf16", launchers == "fp16"
        else:
            bf16 = has_fast_bf16(device)
            fp16 = fp16 is None and device == "cuda" and not bf16
    if dtype in (None, "auto"):
        # Small updates vanish in half precision, so whatever is trained stays fp32.
        dtype = "bfloat16" if bf16 and given.get("use_peft") else "float32"
    return {"bf16": bool(bf16), "fp16": bool(fp16), "dtype": dtype}


def refuse_unavailable(values: Mapping[str, Any], device: str) -> None:
    """Refuse what the libraries would quietly replace by something else."""
    if (values.get("fsdp") or launched_with("FSDP")) and (device == "cpu" or "LOCAL_RANK" not in os.environ):
        raise Refusal(
            "FSDP needs GPUs and a launcher (accelerate launch or torchrun); here nothing would be sharded. "
            "Leave FSDP out, or check the settings with --dry_run."
        )
    if device == "cpu" and (values.get("deepspeed") or launched_with("DEEPSPEED")):
        raise Refusal("DeepSpeed needs GPUs. Leave it out, or check the settings with --dry_run.")
    if device == "cpu" and values.get("fp16"):
        raise Refusal("--fp16 needs a GPU. Leave it out, and the precision is picked for this machine.")
    if device == "cpu" and "flash" in (values.get("attn_implementation") or ""):
        raise Refusal("Flash attention needs a GPU. Leave --attn_implementation out.")
