"""Add the fast path to one model, so that it can be switched on for a step and stays off for everything else.

    path = ModelFastPath(model)
    with path.active():
        model(**batch).loss.backward()

The *backbone* is the model without its head: transformers' `base_model`.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from accelerate import Accelerator
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from trainers.compact import cpu_linear, lora
from trainers.compact.attention import FLAT_ROW_ATTENTION
from trainers.compact.compiling import compile_decoder_layers
from trainers.compact.head import score_tokens
from trainers.compact.inputs import is_plain_text_batch
from trainers.compact.layout import find_layout, flash_kernel_dtypes
from trainers.runtime.errors import RunFailure

T = TypeVar("T")
Forward = Callable[..., ModelOutput]

# A model whose config sets one of these changes its logits after the LM head. TRL's fused head knows how to do that,
# and the head in `head.py` doesn't.
_LOGIT_TRANSFORMS = (
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "output_multiplier",
    "lm_head_multiplier",
    "logits_mup_width_multiplier",
    "unpadded_vocab_size",
)


def unwrap_peft_model(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """Return the transformers model inside a `PeftModel`, or `model` itself if PEFT hasn't wrapped it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


class ModelFastPath:
    """The fast path of one model. Creating this object wraps the forwards of the model and of its backbone.

    Inside `with path.active():` the model takes and returns the same things as always, with less work in between.
    Outside such a block, the wrappers just call the original forwards.
    """

    def __init__(self, model: PreTrainedModel | PeftModel, accelerator: Accelerator | None = None) -> None:
        """Wrap the forward methods of the model and its backbone, in place, so that they can take the fast path."""
        self.model = unwrap_peft_model(model)
        self.backbone = self.model.base_model
        self.is_mixed_precision = bool(accelerator and accelerator.native_amp)
        self.autocast = accelerator.autocast if accelerator else nullcontext

        # The creator of this object may change these four.
        self.allows_left_padding = False
        self.temperature = 1.0
        self.keeps_own_head = False  # Whether the trial must leave `head_statistics` at None.
        # What the CPU's LM head reports besides log-probabilities. With None, the model's own fused head is used.
        self.head_statistics: tuple[str, ...] | None = None

        # The positions of all batches that took the fast path: as they were given, and as they were run.
        self.positions_given = 0
        self.positions_run = 0

        self._config = self.backbone.config.get_text_config()
        self._original_attention = self._config._attn_implementation
        self._lora_layers = [layer for layer in self.model.modules() if isinstance(layer, LoraLayer)]
        self._fast_layer_forwards: dict[torch.nn.Module, Callable] = {}
        self._is_active = False
        self._log_probs_only = False
        self._has_attention_hooks = False
        # The model's forward leaves its labels here for the backbone's forward, which has no such argument.
        self._pending_labels: torch.Tensor | None = None
        self._call_fast_forward: Callable = _call  # `compile_layers` replaces this.

        self._wrap_forward(self.backbone, self._backbone_forward)
        if self.model is not self.backbone:
            self._wrap_forward(self.model, self._model_forward)

    @contextmanager
    def active(self, is_active: bool = True, log_probs_only: bool = False) -> Iterator[None]:
        """Switch the fast path on, or off, inside the block. `log_probs_only` skips the CPU head's other statistics.

        Keep the backward pass inside the block too, because activation checkpointing runs the layers again there.
        """
        was_active = self._is_active
        was_log_probs_only = self._log_probs_only
        self._switch(is_active, log_probs_only)
        try:
            yield
        finally:
            self._switch(was_active, was_log_probs_only)

    def reset_positions(self) -> None:
        self.positions_given = 0
        self.positions_run = 0

    def compile_layers(self, **compile_options: Any) -> None:
        """Compile each decoder layer, and make any torch.compile around the model skip the rest of the fast path."""
        self._call_fast_forward = torch.compiler.disable(_call)
        compile_decoder_layers(self.backbone, **compile_options)

    def use_fast_layer_forwards(self) -> None:
        """Give plain LoRA layers, and on a CPU in float32 plain linear layers, faster forwards while the path is on.

        Don't use this on a sharded model: these forwards never call an adapter's own modules, and sharding relies on
        those calls.
        """
        is_float32 = all(weight.dtype == torch.float32 for weight in self.model.parameters())
        has_flash_kernel = bool(flash_kernel_dtypes(self.model.device))
        is_on_cpu = self.model.device.type == "cpu" and not has_flash_kernel
        if is_on_cpu and not self.is_mixed_precision:
            self._fast_layer_forwards = cpu_linear.faster_forwards(self.backbone)

        adapters_have_inputs_dtype = self.is_mixed_precision or is_float32
        if adapters_have_inputs_dtype and (is_on_cpu or has_flash_kernel):
            for layer in self._lora_layers:
                forward = lora.fast_training_forward(layer, adds_in_place=is_on_cpu)
                if forward:
                    self._fast_layer_forwards[layer] = forward

    def _switch(self, is_active: bool, log_probs_only: bool) -> None:
        """Switch the fast path on or off, with its changes to layers. Each forward then selects its attention."""
        self._is_active = is_active
        self._log_probs_only = log_probs_only
        self._select_attention(self._original_attention)

        # PEFT copies each LoRA input to fp32, which autocast then rounds back to the very same values. PEFT's own way
        # to skip that copy, `disable_input_dtype_casting`, fails on a model with trainable tokens.
        if self.is_mixed_precision:
            for layer in self._lora_layers:
                vars(layer)["cast_input_dtype_enabled"] = not is_active  # `Module.__setattr__` would be slow.

        for layer, forward in self._fast_layer_forwards.items():
            if is_active:
                vars(layer)["forward"] = forward
            else:
                vars(layer).pop("forward", None)

    def _wrap_forward(self, module: torch.nn.Module, fast_forward: Forward) -> None:
        """Have `module` call `fast_forward(original_forward, ...)` in place of its forward while the path is on."""
        original = module.forward

        @functools.wraps(type(module).forward)  # Trainer reads the forward's signature.
        def forward(owner: torch.nn.Module, *args: Any, **kwargs: Any) -> ModelOutput:
            if owner is not module:  # The owner is a deep copy, and `original` would run the wrong model's weights.
                if kwargs.get("fused_lm_head"):
                    return cast(types.MethodType, original).__func__(owner, *args, **kwargs)
                return type(owner).forward(owner, *args, **kwargs)
            if self._is_active:
                return self._call_fast_forward(fast_forward, original, *args, **kwargs)
            return original(*args, **kwargs)

        module.forward = types.MethodType(forward, module)

    def _select_attention(self, implementation: str) -> None:
        """Switch the model to the attention implementation with this name."""
        # The public `set_attn_implementation` inspects every submodule's source, which is too slow for each step.
        self._config._attn_implementation = implementation

    def _add_attention_hooks(self) -> None:
        """Have each attention layer select the attention function that fits its inputs, just before it runs.

        One step may run some passes on the fast path and others on the original forward. Activation checkpointing runs
        the layers of all those passes again during the backward pass, and each must get the attention it had before.
        """

        def select_attention(_layer: torch.nn.Module, _args: tuple, kwargs: dict[str, Any]) -> None:
            if self._is_active:
                self._select_attention(FLAT_ROW_ATTENTION if "compact_layout" in kwargs else self._original_attention)

        for layer in self.backbone.modules():
            if hasattr(layer, "is_causal"):  # This attribute marks transformers' attention layers.
                layer.register_forward_pre_hook(select_attention, with_kwargs=True)
        self._has_attention_hooks = True

    def _backbone_forward(self, original: Forward, input_ids: torch.Tensor | None = None, **kwargs: Any) -> ModelOutput:
        """Run the backbone on the batch's flat row, and return the hidden states in the shape of the batch.

        A batch that can't be laid out as a flat row, such as one with images, is run as it is.
        """
        labels = self._pending_labels
        self._pending_labels = None
        attention_mask = kwargs.get("attention_mask")
        layout = None
        if input_ids is not None and is_plain_text_batch(kwargs):
            position_ids = kwargs.get("position_ids")
            layout = find_layout(input_ids, attention_mask, position_ids, labels, self.allows_left_padding)

        if layout is None:
            self._select_attention(self._original_attention)
            if torch.is_grad_enabled() and not self._has_attention_hooks:
                self._add_attention_hooks()
            return original(input_ids, **kwargs)

        self.positions_given += layout.batch_shape.numel()
        self.positions_run += layout.input_ids.numel()
        self._select_attention(FLAT_ROW_ATTENTION)
        kwargs.update(attention_mask=None, position_ids=layout.position_ids, use_cache=False, compact_layout=layout)
        output = original(layout.input_ids, **kwargs)
        output.last_hidden_state = layout.to_batch_shape(output.last_hidden_state)

        # There are labels only for a fused head, which reads no padding. The caller's own loss might read some.
        if labels is None and attention_mask is not None:
            _forbid_gradient_on_padding(output.last_hidden_state, attention_mask)
        return output

    def _model_forward(self, original: Forward, *args: Any, **kwargs: Any) -> ModelOutput:
        """Run the whole model. If the caller asks for TRL's fused head on a CPU, use the head of `head.py` instead.

        With either of those heads, the backbone gets the labels, so that it can skip the sequences that have none.
        """
        labels = kwargs.get("labels")
        if args or labels is None or not kwargs.get("fused_lm_head") or not is_plain_text_batch(kwargs):
            return original(*args, **kwargs)

        self._pending_labels = labels
        changes_logits = any(getattr(self._config, name, None) for name in _LOGIT_TRANSFORMS)
        # accelerate adds autocast to the forward that it finds on the model, which may not be the fused forward.
        with self.autocast():
            if labels.device.type != "cpu" or changes_logits or self.head_statistics is None:
                return original(**kwargs)

            inputs = {name: kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids")}
            hidden = self.backbone(**inputs, use_cache=False).last_hidden_state
            head = self.model.get_output_embeddings()
            statistics = () if self._log_probs_only else self.head_statistics
            return score_tokens(hidden, head, labels, statistics, kwargs.get("num_items_in_batch"), self.temperature)


def _forbid_gradient_on_padding(hidden: torch.Tensor, attention_mask: torch.Tensor) -> None:
    """Make the backward pass fail if the loss depends on padding positions, for which nothing was computed."""

    def check_gradient(gradient: torch.Tensor) -> None:
        # When fp16 overflows, a masked position gets infinity times zero, and the step is skipped anyway.
        finite_gradient_on_padding = gradient[attention_mask == 0].nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        if finite_gradient_on_padding.any():
            raise RunFailure(
                "The loss reads the model's outputs at padding positions, which the fast path doesn't compute. Mask "
                "those positions in your loss with attention_mask, or train without speed_up (in a recipe, pass "
                "--compact off)."
            )

    if hidden.requires_grad:
        hidden.register_hook(check_gradient)


def _call(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`. This exists so that `torch.compiler.disable` can be applied once, for any function."""
    return function(*args, **kwargs)
