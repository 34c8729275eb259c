"""How FSDP or DeepSpeed spreads a run over its processes. This is the one place that finds that out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import deepspeed

from trainers.runtime.processes import launcher_flag


def uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp or launcher_flag("ACCELERATE_USE_FSDP"))


def is_sharded(args: TrainingArguments) -> bool:
    """Whether either of them runs the model, which can then be called only by all processes together."""
    return uses_fsdp(args) or args.deepspeed_plugin is not None


@dataclass(frozen=True)
class Sharding:
    backend: Literal["FSDP", "DeepSpeed"] | None = None
    stage: int = 0  # as ZeRO counts: the optimizer is sharded from 1, gradients from 2, and weights at 3, as in FSDP
    processes: int = 1
    offloads_optimizer: bool = False  # to the host
    offloads_weights: bool = False
    keeps_gathered: bool = False  # the weights stay whole from the forward pass to the backward pass

    @property
    def name(self) -> str | None:
        return f"DeepSpeed ZeRO-{self.stage}" if self.backend == "DeepSpeed" else self.backend


def sharding_of(args: TrainingArguments) -> Sharding:
    plugin = args.deepspeed_plugin
    if plugin is not None:
        optimizer, weights = (
            plugin.hf_ds_config.get_value(f"zero_optimization.offload_{part}.device") in ("cpu", "nvme")
            for part in ("optimizer", "param")
        )
        return Sharding("DeepSpeed", plugin.zero_stage, args.world_size, optimizer, weights)
    if not uses_fsdp(args):
        return Sharding()
    config = args.fsdp_config or {}
    offloads = bool(config.get("cpu_offload") or launcher_flag("FSDP_OFFLOAD_PARAMS"))
    reshards = config.get("reshard_after_forward", os.environ.get("FSDP_RESHARD_AFTER_FORWARD"))
    keeps_gathered = str(reshards).lower() in ("false", "shard_grad_op")
    return Sharding("FSDP", 3, args.world_size, offloads, offloads, keeps_gathered)


def checkpoint_kind(args: TrainingArguments) -> str:
    """Only a run of the same kind can read a checkpoint's optimizer."""
    if not uses_fsdp(args):
        return sharding_of(args).name or "none"
    state_dict = (args.fsdp_config or {}).get("state_dict_type") or os.environ.get("FSDP_STATE_DICT_TYPE")
    return f"FSDP with {state_dict or 'its default state dict'}"


def fsdp_checkpoints_activations(args: TrainingArguments) -> bool:
    """FSDP has a switch of its own, and Trainer refuses to have both on."""
    in_config = (args.fsdp_config or {}).get("activation_checkpointing")
    return uses_fsdp(args) and bool(in_config or launcher_flag("FSDP_ACTIVATION_CHECKPOINTING"))


@contextmanager
def zero3_init_disabled() -> Iterator[None]:
    """Under ZeRO-3 transformers shards every model as it is made, with all processes. Inside this block it doesn't."""
    config = deepspeed._hf_deepspeed_config_weak_ref and deepspeed._hf_deepspeed_config_weak_ref()
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            deepspeed.set_hf_deepspeed_config(config)


def gather_head_after_backbone(model: PreTrainedModel) -> None:
    """TRL reads the head's weight and never calls the head, so FSDP2 wouldn't gather it, or sum its gradient."""

    def gather(*_: object) -> None:
        for module in head.modules():
            if isinstance(module, FSDPModule):
                module.unshard()

    head = model.get_output_embeddings()
    if head is not None and any(parameter.requires_grad for parameter in head.parameters()):
        model.base_model.register_forward_hook(gather)
