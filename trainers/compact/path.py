"""Put the compact forward under a model, to be switched on for a step and off for everything else."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trainers.compact import lora
from trainers.compact.attention import IMPLEMENTATION
from trainers.compact.head import score_tokens
from trainers.compact.layout import find_layout, kernel_dtypes
from trainers.runtime.errors import RunFailure

# A config with one of these changes its logits after the head, which TRL's head knows how to do.
_LOGIT_TRANSFORMS = (
    "final_logit_softcapping", "logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier",
    "logits_mup_width_multiplier", "unpadded_vocab_size",
)  # fmt: skip
# All that a batch of text may hold. `RewardTrainer` passes its margins on, and the last three say again what the
# positions say of a packed row.
_TEXT_INPUTS = (
    "input_ids", "attention_mask", "position_ids", "labels", "num_items_in_batch", "margin", "cu_seq_lens_q",
    "cu_seq_lens_k", "seq_idx",
)  # fmt: skip


def language_model(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The transformers model, inside its adapter if it has one."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


class CompactPath:
    """Inside `with path.active():` the model takes and returns what it always does, with less work in between."""

    def __init__(self, model: PreTrainedModel | PeftModel, accelerator: Accelerator | None = None) -> None:
        self.model = language_model(model)
        self.backbone = self.model.base_model
        self.left_padded = False
        self.temperature = 1.0
        # What the head reports beside log-probabilities. None leaves the head to the model.
        self.statistics: tuple[str, ...] | None = None
        self.is_mixed_precision = bool(accelerator and accelerator.native_amp)
        self.autocast = accelerator.autocast if accelerator else nullcontext
        self._lora_layers = [layer for layer in self.model.modules() if isinstance(layer, LoraLayer)]
        self._short_forwards: dict[torch.nn.Module, Callable] = {}
        self._config = self.backbone.config.get_text_config()
        self._stock_attention = self._config._attn_implementation
        self._is_active = self._log_probs_only = self._layers_choose = False
        self._labels: torch.Tensor | None = None
        self._run: Callable = _call
        self._wrap(self.backbone, self._backbone_forward)
        if self.model is not self.backbone:
            self._wrap(self.model, self._model_forward)

    @contextmanager
    def active(self, is_active: bool = True, log_probs_only: bool = False) -> Iterator[None]:
        """Keep the backward pass inside the block too: activation checkpointing runs the layers again there."""
        before = self._is_active, self._log_probs_only
        self._switch(is_active, log_probs_only)
        try:
            yield
        finally:
            self._switch(*before)

    def compile_layers(self, **options: Any) -> None:
        """Each decoder layer by itself, for rows of any length. A compiler around the model passes over the rest."""
        self._run = torch.compiler.disable(_call)
        # A layer has a graph with and without gradients, the adapter and shared tokens, and one for each layer type.
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
        for layer in self.backbone.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(
                    _layer_forward, layer.forward, torch.compile(layer.forward, **options)
                )

    def shorten_lora(self) -> None:
        """Half of a GPU step's calls are PEFT's. This passes over the adapters' modules, which sharding relies on."""
        if self.is_mixed_precision and kernel_dtypes(self.model.device):
            forwards = {layer: lora.for_training(layer) for layer in self._lora_layers}
            self._short_forwards = {layer: forward for layer, forward in forwards.items() if forward}

    def _switch(self, is_active: bool, log_probs_only: bool) -> None:
        self._is_active, self._log_probs_only = is_active, log_probs_only
        self._use_attention(self._stock_attention)
        # PEFT copies each LoRA input to fp32, which autocast then rounds back to the very same values. Its own
        # switch for that, `disable_input_dtype_casting`, fails on a model with trainable tokens.
        if self.is_mixed_precision:
            for layer in self._lora_layers:
                vars(layer)["cast_input_dtype_enabled"] = not is_active  # a module's own setter is slow
        for layer, forward in self._short_forwards.items():
            if is_active:
                vars(layer)["forward"] = forward
            else:
                vars(layer).pop("forward", None)

    def _wrap(self, module: torch.nn.Module, compact_forward: Callable) -> None:
        stock: Any = module.forward

        @functools.wraps(type(module).forward)  # Trainer reads the signature
        def forward(owner: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if owner is not module:  # a deep copy, which has weights of its own
                unbound = stock.__func__ if kwargs.get("fused_lm_head") else type(owner).forward
                return unbound(owner, *args, **kwargs)
            return self._run(compact_forward, stock, *args, **kwargs) if self._is_active else stock(*args, **kwargs)

        module.forward = types.MethodType(forward, module)

    def _use_attention(self, name: str) -> None:
        # Private, because `set_attn_implementation` inspects every submodule's source: too slow for each step.
        self._config._attn_implementation = name

    def _let_layers_choose(self) -> None:
        """A step may have passes of both kinds, and activation checkpointing runs each again with its own attention."""

        def choose(_: torch.nn.Module, __: tuple, kwargs: dict[str, Any]) -> None:
            if self._is_active:
                self._use_attention(IMPLEMENTATION if "compact_layout" in kwargs else self._stock_attention)

        for layer in self.backbone.modules():
            if hasattr(layer, "is_causal"):  # transformers' attention layers
                layer.register_forward_pre_hook(choose, with_kwargs=True)
        self._layers_choose = True

    def _backbone_forward(self, stock: Callable, input_ids: torch.Tensor | None = None, **kwargs: Any) -> Any:
        labels, self._labels = self._labels, None
        layout = None
        if input_ids is not None and is_text_alone(kwargs):
            mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
            layout = find_layout(input_ids, mask, positions, labels, self.left_padded)
        self._use_attention(self._stock_attention if layout is None else IMPLEMENTATION)
        if layout is None:
            if torch.is_grad_enabled() and not self._layers_choose:
                self._let_layers_choose()
            return stock(input_ids, **kwargs)
        kwargs.update(attention_mask=None, position_ids=layout.position_ids, use_cache=False, compact_layout=layout)
        output = stock(layout.input_ids, **kwargs)
        output.last_hidden_state = layout.restore(output.last_hidden_state)
        if labels is None and mask is not None:  # The fused head reads no padding, but the caller's own loss may.
            _forbid_gradient_on_padding(output.last_hidden_state, mask)
        return output

    def _model_forward(self, stock: Callable, *args: Any, **kwargs: Any) -> Any:
        labels = kwargs.get("labels")
        if args or labels is None or not kwargs.get("fused_lm_head") or not is_text_alone(kwargs):
            return stock(*args, **kwargs)
        self._labels = labels
        changes_logits = any(getattr(self._config, name, None) for name in _LOGIT_TRANSFORMS)
        with self.autocast():  # accelerate puts it around the forward that it finds, which may not be the fused one
            if labels.device.type != "cpu" or changes_logits or self.statistics is None:
                return stock(**kwargs)
            inputs = {name: kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids")}
            statistics = () if self._log_probs_only else self.statistics
            hidden = self.backbone(**inputs, use_cache=False).last_hidden_state
            head = self.model.get_output_embeddings()
            return score_tokens(hidden, head, labels, statistics, kwargs.get("num_items_in_batch"), self.temperature)


def _forbid_gradient_on_padding(hidden: torch.Tensor, attention_mask: torch.Tensor) -> None:
    """Make the backward pass fail if the loss depends on padding positions, for which nothing was computed."""

    def check(gradient: torch.Tensor) -> None:
        # When fp16 overflows, a masked position gets infinity times zero, and the step is skipped anyway.
        finite = gradient[attention_mask == 0].nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        if finite.any():
            raise RunFailure(
                "The loss reads the model's outputs at padding positions, which the compact path doesn't compute. "
                "Mask them with attention_mask, or train without speed_up (in a recipe: --compact off)."
            )

    if hidden.requires_grad:
        hidden.register_hook(check)


def _call(function: Callable, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _layer_forward(stock: Callable, compiled: Callable, *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.get("compact_layout")
    if layout is None:
        return stock(*args, **kwargs)
    # Left to find out which sizes vary, the compiler would start over for each.
    inputs = (*args, kwargs.get("position_ids"), *(kwargs.get("position_embeddings") or ()))
    for states in inputs:
        if torch.is_tensor(states) and states.shape[:2] == layout.input_ids.shape:
            torch._dynamo.maybe_mark_dynamic(states, 1)
    for indices in (layout.paths, layout.branch_offsets, layout.path_offsets):
        torch._dynamo.maybe_mark_dynamic(indices, 0)
    return compiled(*args, **kwargs)


def cache_in(inputs: Mapping[str, Any]) -> Cache | None:
    """Models have it under several names."""
    return next((value for value in inputs.values() if isinstance(value, Cache)), None)


def is_text_alone(inputs: Mapping[str, Any]) -> bool:
    """Images, a cache, and the outputs of single layers take the stock forward."""
    if cache_in(inputs) is not None or inputs.get("output_hidden_states"):
        return False
    others = (value for name, value in inputs.items() if name not in _TEXT_INPUTS)
    return not inputs.get("output_attentions") and not any(map(torch.is_tensor, others))
