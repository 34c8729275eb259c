"""Whether the compact path is exact for a model: first from its config, then by trying it."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import ParallelismConfig
from peft import PeftModel, PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from trainers.compact.layout import kernel_dtypes
from trainers.compact.path import CompactPath
from trainers.compact.unmodified import has_transformers_attention
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import on_any_process, random_state_kept
from trainers.runtime.sharding import is_sharded

_STATISTICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
# These adapters treat each token by itself, wherever it lies in the batch. A trial can't tell that of another kind,
# because a new adapter changes no output yet.
_TOKENWISE_ADAPTERS = (PeftType.LORA, PeftType.IA3, PeftType.LOHA, PeftType.LOKR)


def stateful_layers(model: PreTrainedModel | PeftModel) -> list[str]:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return sorted(set(kinds) - {"full_attention", "sliding_attention"})


def unsupported_reason(model: PreTrainedModel | PeftModel) -> str | None:
    """Why `model` needs the stock path, if that shows without running it. It may be on the meta device."""
    config: PreTrainedConfig = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        return "prompt tuning puts its own tokens before each row"
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        return "its LM head has an adapter"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in _TOKENWISE_ADAPTERS:
            return f"its {PeftType(adapter.peft_type).value} adapter is not known to treat each token by itself"
        if getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter is switched on from a position in each row"
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "ALiBi takes positions from the columns of the batch"
    if stateful_layers(model):
        return f"its {', '.join(stateful_layers(model))} layers carry state along the row"
    if not model.is_backend_compatible():
        return "its layers don't use transformers' attention interface"
    if not has_transformers_attention(model):
        return "it has an attention function of its own"
    return None


def unsupported_in_training(
    model: PreTrainedModel | PeftModel, args: TrainingArguments, parallelism: ParallelismConfig | None
) -> str | None:
    """The same for training it with `args`."""
    config = model.config.get_text_config()
    router_weight = getattr(args, "router_aux_loss_coef", None)
    if router_weight is None:
        router_weight = getattr(config, "router_aux_loss_coef", 0)
    if hasattr(config, "output_router_logits") and (router_weight or config.output_router_logits):
        return "the router loss counts the tokens of the batch"
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return "sequence and tensor parallelism split the rows"
    if args.torch_compile and is_sharded(args):
        return "--torch_compile takes a sharded model whole"
    if args.use_liger_kernel and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy"):
        return "Liger's fused_linear_cross_entropy replaces the forward"
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length"
    return unsupported_reason(model)


def slower_reason(model: PreTrainedModel | PeftModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the path would be exact and yet the slow choice. Off the CPU it needs the variable-length kernel."""
    config = model.config.get_text_config()
    if device.type == "cpu":
        return None
    if dtype not in kernel_dtypes(device):
        return "its attention kernel needs half precision and an Ampere GPU or a newer one"
    if any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")):
        return "its attention kernel has no dropout"
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or 0
    if width > 256 or width != getattr(config, "v_head_dim", width):
        return "its attention kernel doesn't take this model's head sizes"
    return None


def mismatch_reason(
    path: CompactPath, forward: Callable[..., Any], pads_left: bool = False, checks_loss: bool = False
) -> str | None:
    """Run a small batch both ways and say how they differ, if they do. All processes get the same verdict.

    `forward` is the model as its trainer calls it. What its stock head reports becomes the path's `statistics`.
    `checks_loss` is for a trainer that would take the model's own loss, which may have more terms than ours.
    """
    is_fp32 = not path.is_mixed_precision and all(p.dtype == torch.float32 for p in path.model.parameters())
    was_training = path.model.training
    path.model.eval()
    try:
        with random_state_kept(), torch.no_grad(), path.autocast():
            stock = _outputs(path, forward, pads_left)
            if "log_probs" in stock:
                path.statistics = tuple(name for name in _STATISTICS if name in stock)
            with path.active():
                ours = _outputs(path, forward, pads_left)
            compared: list[str] = [name for name in ("hidden", "log_probs") if name in stock]
            if checks_loss:
                stock["loss"] = _outputs(path, forward, pads_left, is_fused=False)["loss"]
                compared.append("loss")
        error = max(float((ours[name] - stock[name]).norm() / stock[name].norm()) for name in compared)
        # Half precision differs by a percent or two from rounding alone; wrong attention differs by tens.
        is_close = error < (1e-3 if is_fp32 else 0.08)
        reason = None if is_close else f"its outputs differ from the stock forward's by {error:.1e}"
    except Exception as error:  # whatever a model that no test has seen does, the stock path is still there
        reason = str(error).partition("\n")[0] or type(error).__name__
    finally:
        path.model.train(was_training)
    if on_any_process(reason is not None):
        return reason or "it differs from the stock forward on another process"
    return None


def _outputs(
    path: CompactPath, forward: Callable[..., Any], pads_left: bool, is_fused: bool = True
) -> dict[str, torch.Tensor]:
    vocab_size = path.model.config.get_text_config().vocab_size
    # Three rows: two share a prefix, and two are padded.
    ids = torch.randint(3, min(vocab_size, 1000), (3, 12), generator=torch.Generator().manual_seed(0))
    ids[1, :5] = ids[0, :5]
    real = torch.arange(12) < torch.tensor([[12], [9], [6]])
    real[2, :2] = not pads_left
    device = next(path.model.parameters()).device
    ids, real = ids.to(device), real.to(device)
    inputs = {"input_ids": ids, "attention_mask": real.long(), "use_cache": False}
    if path.model.get_output_embeddings() is not None:
        inputs["labels"] = ids.masked_fill(~(real & real.roll(1, 1)), -100)
        inputs |= {"fused_lm_head": True} if is_fused else {}
    seen: list[torch.Tensor] = []
    with path.backbone.register_forward_hook(lambda _, __, output: seen.append(output[0][real].float())):
        output = forward(**inputs)
    return {"hidden": seen[0], **output}


def logits_agree(model: PreTrainedModel, ours: torch.Tensor, stock: torch.Tensor) -> bool:
    """Those of a trial of generation, as far as the model's precision allows."""
    is_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type)
    return bool((ours - stock).norm() < (1e-3 if is_fp32 else 0.05) * stock.norm())


def report_unsupported(reason: str, is_required: bool) -> None:
    if is_required:
        raise Refusal(f"--compact on can't be exact for this run: {reason}. Use --compact auto.")
    notice(f"using the stock forward, because {reason}")
