"""Find the reasons why a model can't use the fast path that show in its config or in the training arguments.

Each reason is a clause that completes "The fast path is off, because ...". A model without such a reason must still
pass the trial in `trial.py`.
"""

import torch
from accelerate import ParallelismConfig
from peft import PeftModel, PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from trainers.compact.attention import MAX_FLASH_HEAD_DIM
from trainers.compact.layout import flash_kernel_dtypes
from trainers.compact.unmodified import has_transformers_attention
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import on_any_process
from trainers.runtime.sharding import is_sharded

# These adapters treat each token by itself, wherever it is in the batch. A trial can't tell whether another kind does,
# because a new adapter changes no output yet.
_TOKENWISE_ADAPTERS = (PeftType.LORA, PeftType.IA3, PeftType.LOHA, PeftType.LOKR)


def stateful_layer_types(model: PreTrainedModel | PeftModel) -> list[str]:
    """Return the model's layer types other than full and sliding attention, such as recurrent or convolutional ones."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return sorted(set(layer_types) - {"full_attention", "sliding_attention"})


def unsupported_reason(model: PreTrainedModel | PeftModel) -> str | None:
    """Return why the fast path would change the model's results, or None if no reason shows without running the model.

    The model may be on the meta device.
    """
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder model"
    adapter_reason = _unsupported_adapter_reason(model)
    if adapter_reason:
        return adapter_reason

    config = model.config.get_text_config()
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "the model uses ALiBi, which takes each token's position from its column in the batch"
    layer_types = stateful_layer_types(model)
    if layer_types:
        return f"the model's {', '.join(layer_types)} layers carry state from one token to the next"
    if not model.is_backend_compatible():
        return "the model's layers don't use transformers' AttentionInterface"
    if not has_transformers_attention(model):
        return "the model has a custom attention function"
    return None


def _unsupported_adapter_reason(model: PreTrainedModel | PeftModel) -> str | None:
    """Return why one of the model's PEFT adapters rules out the fast path, or None if none does."""
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        return "prompt tuning adds virtual tokens before each row"
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        return "the model has an adapter on its LM head"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in _TOKENWISE_ADAPTERS:
            adapter_type = PeftType(adapter.peft_type).value
            return f"the model's {adapter_type} adapter is not known to process each token independently of the others"
        if getattr(adapter, "alora_invocation_tokens", None):
            return "the model's aLoRA adapter applies only from a certain position in each row"
    return None


def unsupported_training_reason(
    model: PreTrainedModel | PeftModel, args: TrainingArguments, parallelism: ParallelismConfig | None
) -> str | None:
    """Return why training `model` with `args` can't use the fast path, or None if neither shows an obstacle."""
    if _has_router_loss(model, args):
        return "the mixture-of-experts router loss depends on how often each token occurs in the batch"
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return "sequence or tensor parallelism splits each row across processes"
    if args.torch_compile and is_sharded(args):
        return "--torch_compile compiles a sharded model as a whole, and not layer by layer"
    if args.use_liger_kernel and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy"):
        return "Liger's fused_linear_cross_entropy replaces the model's forward"
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length of the batch"
    return unsupported_reason(model)


def _has_router_loss(model: PreTrainedModel | PeftModel, args: TrainingArguments) -> bool:
    """Return whether training adds the load-balancing loss of a mixture-of-experts model."""
    config = model.config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        return False
    coefficient = getattr(args, "router_aux_loss_coef", None)
    if coefficient is None:
        coefficient = getattr(config, "router_aux_loss_coef", 0)
    return bool(coefficient or config.output_router_logits)


def slowdown_reason(model: PreTrainedModel | PeftModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the fast path would be slower than the original forward, although exact, or None if it wouldn't.

    On any device but a CPU, the fast path is fast only where it can use the variable-length flash attention kernel.
    """
    if device.type == "cpu":
        return None
    if dtype not in flash_kernel_dtypes(device):
        return "its attention is fast only on a CPU, or in half precision on NVIDIA's Ampere GPUs and newer ones"

    config = model.config.get_text_config()
    if any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")):
        return "the model uses attention dropout, and the fast path's attention kernel has no dropout"
    key_head_dim, value_head_dim = head_sizes(config)
    if key_head_dim > MAX_FLASH_HEAD_DIM or key_head_dim != value_head_dim:
        return f"the fast path's attention kernel needs equal key and value head sizes of at most {MAX_FLASH_HEAD_DIM}"
    return None


def head_sizes(config: PreTrainedConfig) -> tuple[int, int]:
    """Return the size of a key head and of a value head. They differ in DeepSeek's attention."""
    key_head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    if not key_head_dim:
        key_head_dim = config.hidden_size // config.num_attention_heads
    return key_head_dim, getattr(config, "v_head_dim", None) or key_head_dim


def agreed_reason(reason: str | None) -> str | None:
    """Return a reason on every process if any process has one, so that all of them take the same path."""
    if on_any_process(reason is not None):
        return reason or "it was ruled out on another process"
    return None


def report_unsupported(reason: str, is_required: bool) -> None:
    """Tell the user why the fast path is off, or raise `Refusal` if they required it with --compact on."""
    if is_required:
        raise Refusal(
            f"--compact on requires the fast path, which can't give exact results in this run, because {reason}. Use "
            "--compact auto to train without it."
        )
    notice(f"The fast path is off, because {reason}. The run continues without this speed-up.")
