"""Put the compact forward under a model, to be switched on for a step and off for everything else."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from trainers.compact.attention import IMPLEMENTATION
from trainers.compact.head import score_tokens
from trainers.compact.layout import find_layout

# A config with one of these changes its logits after the head, which TRL's head knows how to do.
_LOGIT_TRANSFORMS = (
    "final_logit_softcapping", "logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier",
)  # fmt: skip


class CompactPath:
    """Inside `with path.active():` the model takes and returns what it always does, with less work in between."""

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        statistics: tuple[str, ...],
        autocast: bool,
        left_padded: bool = False,
        temperature: float = 1.0,
        keeps_stock_head: bool = False,
    ) -> None:
        self.left_padded, self.temperature, self.keeps_stock_head = left_padded, temperature, keeps_stock_head
        self.model = model.get_base_model() if isinstance(model, PeftModel) else model
        self.backbone = self.model.base_model
        self.statistics = statistics  # what the head reports beside log-probabilities; none for a reward model
        self.scores_tokens = bool(statistics)
        # PEFT copies each LoRA input to fp32, which autocast then rounds back to the very same values. Its own
        # switch for that, `disable_input_dtype_casting`, fails on a model with trainable tokens.
        self._needless_casts = [layer for layer in self.model.modules() if autocast and isinstance(layer, LoraLayer)]
        self._config = self.backbone.config.get_text_config()
        self._stock_attention = self._config._attn_implementation
        self._is_active = False
        self._labels: torch.Tensor | None = None
        self._wrap(self.backbone, self._backbone_forward)
        self._wrap(self.model, self._model_forward)

    @contextmanager
    def active(self, log_probs_only: bool = False) -> Iterator[None]:
        """Keep the backward pass inside the block too: activation checkpointing runs the layers again there."""
        before = self._is_active, self.statistics
        self._is_active, self.statistics = True, () if log_probs_only else self.statistics
        self._cast_lora_inputs(False)
        try:
            yield
        finally:
            self._is_active, self.statistics = before
            self._cast_lora_inputs(not self._is_active)
            self._use_attention(self._stock_attention)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For generating in the middle of a step, which happens outside autocast."""
        was_active, self._is_active = self._is_active, False
        self._use_attention(self._stock_attention)
        self._cast_lora_inputs(True)
        try:
            yield
        finally:
            self._is_active = was_active
            self._cast_lora_inputs(not was_active)

    def _cast_lora_inputs(self, enabled: bool) -> None:
        for layer in self._needless_casts:
            layer.cast_input_dtype_enabled = enabled

    def _wrap(self, module: torch.nn.Module, compact_forward: Callable) -> None:
        stock = module.forward

        @functools.wraps(type(module).forward)  # Trainer reads the signature
        def forward(_: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            return compact_forward(stock, *args, **kwargs) if self._is_active else stock(*args, **kwargs)

        module.forward = types.MethodType(forward, module)

    def _use_attention(self, name: str) -> None:
        # Private, because `set_attn_implementation` inspects every submodule's source: too slow for each step.
        self._config._attn_implementation = name

    def _backbone_forward(self, stock: Callable, input_ids: torch.Tensor | None = None, **kwargs: Any) -> Any:
        labels, self._labels = self._labels, None
        layout = None
        if input_ids is not None and kwargs.get("token_type_ids") is None:
            mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
            layout = find_layout(input_ids, mask, positions, labels, self.left_padded)
        self._use_attention(self._stock_attention if layout is None else IMPLEMENTATION)
        if layout is None:
            return stock(input_ids, **kwargs)
        kwargs.update(attention_mask=None, position_ids=layout.position_ids, use_cache=False, compact_layout=layout)
        output = stock(layout.input_ids, **kwargs)
        output.last_hidden_state = layout.restore(output.last_hidden_state)
        return output

    def _model_forward(self, stock: Callable, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head") or kwargs.get("labels") is None:
            return stock(*args, **kwargs)
        labels = self._labels = kwargs["labels"]
        changes_logits = any(getattr(self._config, name, None) for name in _LOGIT_TRANSFORMS)
        if labels.device.type != "cpu" or changes_logits or self.keeps_stock_head:
            return stock(*args, **kwargs)
        inputs = {name: kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids")}
        hidden = self.backbone(**inputs, use_cache=False).last_hidden_state
        head = self.model.get_output_embeddings()
        return score_tokens(hidden, head, labels, self.statistics, kwargs.get("num_items_in_batch"), self.temperature)
