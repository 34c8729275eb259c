"""Have FSDP2 and DeepSpeed really shard on CPU processes over gloo, by telling accelerate that it has GPUs."""

import os
import sys
from unittest.mock import patch

import torch
import transformers
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import PartialState
from accelerate.utils import DistributedType, prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from recipes.core import resolve
from recipes.launch import launch_files
from trainers.compact import attention, path


def launcher(name, folder, precision="no", **changes):
    """Return the variables that `accelerate launch` sets for a shipped config, with `changes` to its sharding."""
    config = yaml.safe_load(launch_files()[f"{name}.yaml"].read_text()) | {"mixed_precision": precision}
    config.get("fsdp_config", config.get("deepspeed_config")).update(changes)
    (file := folder / "launcher.yaml").write_text(yaml.safe_dump(config))
    with patch.dict(os.environ), patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        before = dict(os.environ)
        words = ["--config_file", str(file), "--num_processes", "2", "script.py"]
        args, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
        if args.use_deepspeed:
            args.deepspeed_fields_from_accelerate_config = ",".join(config["deepspeed_config"])
        environment = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    return {name: value for name, value in environment.items() if before.get(name) != value}


def install():
    """Patch this process to shard on the CPU, and to print what is sharded. Call this before the command runs."""
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    resolve.device_type = lambda _: "cuda"
    # The branches that a GPU takes: attention by SDPA, and TRL's own head.
    attention.block_attention = attention.attention_by_branch
    path._LOGIT_TRANSFORMS = ("vocab_size",)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        _shard_small_weights_too()
    step = transformers.Trainer.training_step

    def reported(trainer, *args, **kwargs):
        loss = step(trainer, *args, **kwargs)
        if not hasattr(trainer, "has_reported"):
            trainer.has_reported = True
            print(f"sharded: {_sharded_part(trainer)}", flush=True)
            if getattr(trainer, "ref_model", None) is not None:
                layers = [m for m in trainer.ref_model.modules() if type(m).__name__.endswith("DecoderLayer")]
                print(f"reference layers sharded: {sum(hasattr(layer, 'unshard') for layer in layers)}", flush=True)
        return loss

    transformers.Trainer.training_step = reported


def _shard_small_weights_too():
    import deepspeed
    from accelerate.utils import DeepSpeedPlugin

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++; gloo does the work
    deepspeed.utils.logger.setLevel("ERROR")
    made = DeepSpeedPlugin.__post_init__

    def with_no_threshold(plugin):
        made(plugin)
        # The default buckets take gigabytes, and weights below the threshold are never released.
        sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 100_000)
        plugin.deepspeed_config["zero_optimization"].update(sizes, stage3_param_persistence_threshold=0)

    DeepSpeedPlugin.__post_init__ = with_no_threshold


def _sharded_part(trainer):
    matrices = [weight for name, weight in trainer.model.named_parameters() if ".mlp." in name and "bias" not in name]
    if all(hasattr(weight, "ds_id") and weight.ds_tensor.numel() < weight.ds_numel for weight in matrices):
        return "weights"
    if all(hasattr(weight, "to_local") and weight.to_local().numel() < weight.numel() for weight in matrices):
        return "weights"
    optimizer = getattr(trainer.deepspeed, "optimizer", None)
    held = sum(part.numel() for part in getattr(optimizer, "single_partition_of_fp32_groups", ()))
    trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    return "optimizer" if 0 < held < 0.6 * trained else "nothing"
