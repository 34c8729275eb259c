"""Choose the device and the precision for this machine."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch
from transformers.utils import is_torch_bf16_gpu_available

from trainers.runtime.errors import Refusal
from trainers.runtime.processes import launcher_flag

_PRECISION_SETTINGS = ("bf16", "fp16", "dtype")


def device_type(use_cpu: bool = False) -> str:
    """Return "cuda", "mps" or another accelerator's name, or "cpu" if there is none or the user asked for the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if use_cpu or launcher_flag("ACCELERATE_USE_CPU") or accelerator is None:
        return "cpu"
    return accelerator.type


def has_fast_bf16(device: str) -> bool:
    """Return whether the hardware computes in bfloat16 itself. Where that is emulated, it is slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return is_torch_bf16_gpu_available()


def half_precision(device: str) -> Literal["bfloat16", "float16"]:
    return "bfloat16" if has_fast_bf16(device) else "float16"


def pick_precision(given: Mapping[str, Any], device: str, saved_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings `bf16`, `fp16` and `dtype`, choosing those that the user left open.

    A resumed run keeps the precision that it started with, even on a machine where another would be chosen.
    """
    has_dtype = given.get("dtype") not in (None, "auto")  # It then decides the other two, on any machine.
    saved = {name: saved_settings[name] for name in _PRECISION_SETTINGS if name in saved_settings}
    agrees_with_saved = all(given.get(name) in (None, "auto", value) for name, value in saved.items())
    if saved and agrees_with_saved and not has_dtype:
        return saved

    mixed_precision = _choose_mixed_precision(given, device)
    if has_dtype:
        dtype = given["dtype"]
    elif given.get("use_peft") and mixed_precision["bf16"]:
        dtype = "bfloat16"
    elif given.get("use_peft") and mixed_precision["fp16"]:
        dtype = "float16"
    else:
        dtype = "float32"  # Small updates are lost in half precision, so only frozen weights are stored in it.
    return {**mixed_precision, "dtype": dtype}


def _choose_mixed_precision(given: Mapping[str, Any], device: str) -> dict[str, bool]:
    """Return the settings `bf16` and `fp16`, which say in which half precision the model computes, if in any."""
    if given.get("bf16") is not None or given.get("fp16"):
        return {"bf16": bool(given.get("bf16")), "fp16": bool(given.get("fp16"))}

    dtype = given.get("dtype")
    if dtype in ("float32", "float16", "bfloat16"):
        return {"bf16": dtype == "bfloat16", "fp16": dtype == "float16" and device != "cpu"}

    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launcher_precision in ("bf16", "fp16"):
        return {"bf16": launcher_precision == "bf16", "fp16": launcher_precision == "fp16"}

    if device == "mps" and not given.get("use_peft"):  # On a Mac, it is used only to make frozen weights smaller.
        return {"bf16": False, "fp16": False}
    if has_fast_bf16(device):
        return {"bf16": True, "fp16": False}
    return {"bf16": False, "fp16": given.get("fp16") is None and device in ("cuda", "mps")}


def refuse_unavailable(values: Mapping[str, Any], device: str) -> None:
    """Refuse settings that need hardware which is missing. The libraries would silently ignore or replace them."""
    wants_fsdp = values.get("fsdp") or launcher_flag("ACCELERATE_USE_FSDP")
    has_launcher = "LOCAL_RANK" in os.environ
    if wants_fsdp and (device == "cpu" or not has_launcher):
        raise Refusal(
            "FSDP needs GPUs and a launcher (accelerate launch or torchrun), or nothing would be sharded. Remove the "
            "FSDP settings, or check them without training by adding --dry_run."
        )
    if device != "cpu":
        return
    if values.get("deepspeed") or launcher_flag("ACCELERATE_USE_DEEPSPEED"):
        raise Refusal(
            "DeepSpeed needs GPUs, and this run is on the CPU. Remove the DeepSpeed settings, or check them without "
            "training by adding --dry_run."
        )
    if values.get("fp16"):
        raise Refusal("--fp16 needs a GPU. Remove it, and the precision is chosen automatically for this machine.")
    if "flash" in (values.get("attn_implementation") or ""):
        raise Refusal("Flash attention needs a GPU. Remove --attn_implementation.")
