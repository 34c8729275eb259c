"""Find out how FSDP or DeepSpeed spreads a run over its processes, and work around two effects of sharding.

A sharding setting may come from `TrainingArguments`, or from the environment variables of `accelerate launch`. Other
modules ask the functions here, which look in both places.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from accelerate import DeepSpeedPlugin
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import deepspeed

from trainers.runtime.processes import launcher_flag


def uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp or launcher_flag("ACCELERATE_USE_FSDP"))


def is_sharded(args: TrainingArguments) -> bool:
    """Return whether FSDP or DeepSpeed runs the model, which all processes must then call together."""
    return uses_fsdp(args) or args.deepspeed_plugin is not None


@dataclass(frozen=True)
class Sharding:
    """What a run shards and offloads. The defaults describe a run without FSDP or DeepSpeed."""

    backend: Literal["FSDP", "DeepSpeed"] | None = None
    # ZeRO's stage: 1 shards the optimizer state, 2 also the gradients, and 3 also the weights. FSDP counts as 3.
    stage: int = 0
    processes: int = 1
    offloads_optimizer: bool = False  # from the GPU to the host
    offloads_weights: bool = False
    keeps_gathered: bool = False  # The weights are not sharded again between the forward and the backward pass.

    @property
    def name(self) -> str | None:
        """A name such as "FSDP" or "DeepSpeed ZeRO-2", or None for a run that isn't sharded."""
        return f"DeepSpeed ZeRO-{self.stage}" if self.backend == "DeepSpeed" else self.backend


def sharding_of(args: TrainingArguments) -> Sharding:
    """Return what a run with these arguments shards and offloads."""
    plugin = args.deepspeed_plugin
    if plugin is not None:
        return Sharding(
            backend="DeepSpeed",
            stage=plugin.zero_stage,
            processes=args.world_size,
            offloads_optimizer=_deepspeed_offloads(plugin, "optimizer"),
            offloads_weights=_deepspeed_offloads(plugin, "param"),
        )
    if not uses_fsdp(args):
        return Sharding()

    config = args.fsdp_config or {}
    offloads = bool(config.get("cpu_offload") or launcher_flag("FSDP_OFFLOAD_PARAMS"))
    reshard_after_forward = config.get("reshard_after_forward", os.environ.get("FSDP_RESHARD_AFTER_FORWARD"))
    return Sharding(
        backend="FSDP",
        stage=3,
        processes=args.world_size,
        offloads_optimizer=offloads,
        offloads_weights=offloads,
        keeps_gathered=str(reshard_after_forward).lower() in ("false", "shard_grad_op"),
    )


def _deepspeed_offloads(plugin: DeepSpeedPlugin, part: Literal["optimizer", "param"]) -> bool:
    """Return whether DeepSpeed keeps the optimizer's state, or the parameters, on the CPU or on disk."""
    device = plugin.hf_ds_config.get_value(f"zero_optimization.offload_{part}.device")
    return device in ("cpu", "nvme")


def checkpoint_kind(args: TrainingArguments) -> str:
    """Return a name for the format in which a run saves its optimizer state.

    A run can resume only from a checkpoint of the same kind. The name is stored in checkpoints, and must not change.
    """
    if not uses_fsdp(args):
        return sharding_of(args).name or "none"
    config = args.fsdp_config or {}
    state_dict_type = config.get("state_dict_type") or os.environ.get("FSDP_STATE_DICT_TYPE")
    return f"FSDP with {state_dict_type or 'its default state dict'}"


def fsdp_checkpoints_activations(args: TrainingArguments) -> bool:
    """Return whether FSDP's own activation checkpointing is on. Trainer refuses to have its own on as well."""
    is_in_config = (args.fsdp_config or {}).get("activation_checkpointing")
    return uses_fsdp(args) and bool(is_in_config or launcher_flag("FSDP_ACTIVATION_CHECKPOINTING"))


@contextmanager
def zero3_init_disabled() -> Iterator[None]:
    """Make transformers create unsharded models inside this block.

    Under DeepSpeed ZeRO-3, transformers otherwise shards every model as it is created, which takes all processes. It
    decides that by a global DeepSpeed config, which is unset here and restored afterwards.
    """
    weak_reference = deepspeed._hf_deepspeed_config_weak_ref
    config = None if weak_reference is None else weak_reference()
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            deepspeed.set_hf_deepspeed_config(config)


def gather_head_after_backbone(model: PreTrainedModel) -> None:
    """Add a hook that makes FSDP2 gather a trained LM head's weights after each forward pass of the model's backbone.

    FSDP2 gathers a module's weights when the module is called. TRL reads the head's weight and never calls the head,
    so without this hook FSDP2 would neither gather that weight nor sum its gradient over the processes.
    """
    head = model.get_output_embeddings()
    if head is None or not any(parameter.requires_grad for parameter in head.parameters()):
        return

    def gather_head(*_: object) -> None:
        for module in head.modules():
            if isinstance(module, FSDPModule):
                module.unshard()

    model.base_model.register_forward_hook(gather_head)
