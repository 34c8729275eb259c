"""The LM head for a CPU, where it replaces TRL's fused head.

It computes logits only at the positions that have a label, a chunk of positions at a time, so that the logits of a
whole batch are never in memory.
"""

from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx
from trl.trainer.utils import FusedCausalLMOutput

from trainers.compact.cpu_linear import linear
from trainers.compact.inputs import IGNORED_LABEL

_FORWARD_CHUNK_SIZE = 128
_SOFTMAX_CHUNK_SIZE = 16  # The logits of so few positions stay in the CPU's cache during the several passes over them.
# The backward pass takes larger chunks, since each chunk costs it a pass over the whole gradient of the weight.
_BACKWARD_CHUNK_SIZE = 512


def score_tokens(
    hidden: torch.Tensor,
    head: torch.nn.Module,
    labels: torch.Tensor,
    statistics: tuple[str, ...],
    num_items_in_batch: torch.Tensor | int | None = None,
    temperature: float = 1.0,
) -> FusedCausalLMOutput:
    """Return what TRL's fused head returns: the loss, each label's log-probability, and the named `statistics`.

    `labels` are not shifted yet. Each per-token field is (batch, length - 1), and zero where there is no label.
    """
    labels = labels[:, 1:]
    has_label = labels != IGNORED_LABEL
    hidden = hidden[:, :-1][has_label]

    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        hidden = hidden.to(torch.get_autocast_dtype(device_type))
    with torch.autocast(device_type, enabled=False):
        outputs = _ChunkedLogProbs.apply(
            hidden, head.weight, head.bias, labels[has_label], temperature, statistics, torch.is_grad_enabled()
        )
    per_label = dict(zip(("log_probs", *statistics), outputs, strict=True))

    fields = {
        name: values.new_zeros(has_label.shape).masked_scatter(has_label, values) for name, values in per_label.items()
    }
    num_labels = has_label.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return FusedCausalLMOutput(loss=-per_label["log_probs"].sum() / num_labels, label_mask=has_label, **fields)


class _Projection(NamedTuple):
    """The LM head's parameters, and the temperature that its logits are divided by."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    temperature: float

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits in fp32, divided by the temperature."""
        return self.scaled(linear(hidden, self.weight, self.bias))

    def scaled(self, raw_logits: torch.Tensor) -> torch.Tensor:
        """Convert the head's output to fp32 and divide it by the temperature. This may overwrite `raw_logits`."""
        logits = raw_logits.float()
        return logits if self.temperature == 1 else logits.div_(self.temperature)


class _AutogradContext(FunctionCtx):
    """Declares, for type checkers, what `_ChunkedLogProbs` reads from its context."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[torch.Tensor, ...]
    temperature: float
    output_names: list[str]


class _ChunkedLogProbs(torch.autograd.Function):
    """Maps hidden states, (tokens, width), to each label's log-probability and statistics, without keeping logits."""

    @staticmethod
    def forward(
        ctx: _AutogradContext,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        temperature: float,
        statistics: tuple[str, ...],
        is_grad_enabled: bool,
    ) -> tuple[torch.Tensor, ...]:
        """Return the labels' log-probabilities, and then each of `statistics`. Only entropy among those has a gradient.

        The caller passes `is_grad_enabled`, because gradients are always disabled inside a custom function's forward.
        """
        weight = weight.to(hidden.dtype)
        if bias is not None:
            bias = bias.to(hidden.dtype)
        outputs = {}
        for name in ("log_probs", *statistics):
            dtype = torch.bool if name == "is_top1" else torch.float32
            outputs[name] = hidden.new_empty(len(hidden), dtype=dtype)

        # If the head is frozen, the backward pass needs only each hidden state's gradient, which is known here up to
        # a factor. Computing it now spares the backward pass from computing the logits again.
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        is_head_frozen = not (trains_weight or trains_bias)
        nll_grad = torch.empty_like(hidden) if is_grad_enabled and is_head_frozen else None
        _fill_outputs(outputs, nll_grad, hidden, _Projection(weight, bias, temperature), labels)

        ctx.save_for_backward(nll_grad, hidden, weight, bias, labels)  # type: ignore[arg-type]  # None is allowed.
        ctx.temperature = temperature
        ctx.output_names = list(outputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[name] for name in statistics if name != "entropy"))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: _AutogradContext, *output_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the hidden states, the weight and the bias, and None for the other four inputs."""
        nll_grad, hidden, weight, bias, labels = ctx.saved_tensors
        grads = {
            name: grad / ctx.temperature
            for name, grad in zip(ctx.output_names, output_grads, strict=True)
            if grad is not None
        }
        log_probs_grad = grads.get("log_probs", torch.zeros(len(hidden)))
        entropy_grad = grads.get("entropy")

        if nll_grad is not None and entropy_grad is None:  # The head is frozen, and the forward pass did the work.
            hidden_grad = (nll_grad * -log_probs_grad[:, None]).to(hidden.dtype)
            return hidden_grad, None, None, None, None, None, None

        _, trains_weight, *_ = ctx.needs_input_grad
        projection = _Projection(weight, bias, ctx.temperature)
        input_grads = _gradients_from_logits(hidden, projection, labels, log_probs_grad, entropy_grad, trains_weight)
        return *input_grads, None, None, None, None


def _fill_outputs(
    outputs: dict[str, torch.Tensor],
    nll_grad: torch.Tensor | None,
    hidden: torch.Tensor,
    projection: _Projection,
    labels: torch.Tensor,
) -> None:
    """Compute the logits in chunks, and write each token's log-probability and statistics into the `outputs` tensors.

    If `nll_grad` is given, fill it with the gradient of each token's negative log-likelihood with respect to its hidden
    state, not yet divided by the temperature.
    """
    for chunk in _chunks(len(hidden), _FORWARD_CHUNK_SIZE):
        logits = linear(hidden[chunk], projection.weight, projection.bias)
        for rows in _chunks(len(logits), _SOFTMAX_CHUNK_SIZE):
            outputs_of_rows = {name: values[chunk][rows] for name, values in outputs.items()}
            targets = labels[chunk][rows]
            probs = _fill_from_logits(outputs_of_rows, projection.scaled(logits[rows]), targets, nll_grad is not None)
            if nll_grad is not None and probs is not None:
                logits[rows] = _subtract_one_hot(probs, targets)  # The logits' memory now holds their gradient.
        if nll_grad is not None:
            nll_grad[chunk] = linear(logits, projection.weight.T)


def _fill_from_logits(
    outputs: dict[str, torch.Tensor], logits: torch.Tensor, targets: torch.Tensor, needs_probs: bool
) -> torch.Tensor | None:
    """Write some tokens' results into `outputs`, and return their probabilities if those were computed.

    They always are with `needs_probs`. They overwrite `logits`.
    """
    log_probs = logits.log_softmax(-1)
    outputs["log_probs"].copy_(log_probs.gather(1, targets[:, None])[:, 0])
    if "is_top1" in outputs:
        predictions = logits.numpy().argmax(-1)  # NumPy's argmax is vectorised.
        outputs["is_top1"].copy_(torch.from_numpy(predictions) == targets)
    if "mean_logits" in outputs:
        outputs["mean_logits"].copy_(logits.mean(-1))
    if not (needs_probs or "entropy" in outputs or "log_sum_sq_probs" in outputs):
        return None

    probs = torch.exp(log_probs, out=logits)
    if "entropy" in outputs:
        outputs["entropy"].copy_(-log_probs.mul_(probs).sum(-1))
    if "log_sum_sq_probs" in outputs:
        outputs["log_sum_sq_probs"].copy_(probs.square().sum(-1).log())
    return probs


def _gradients_from_logits(
    hidden: torch.Tensor,
    projection: _Projection,
    labels: torch.Tensor,
    log_probs_grad: torch.Tensor,
    entropy_grad: torch.Tensor | None,
    trains_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Compute the logits again in chunks, and return the gradients of the hidden states, the weight and the bias.

    `log_probs_grad` and `entropy_grad` have one value for each token, and are divided by the temperature already.
    """
    weight = projection.weight
    hidden_grad = torch.empty_like(hidden)
    weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
    bias_grad = None if projection.bias is None else torch.zeros_like(projection.bias, dtype=torch.float32)

    for chunk in _chunks(len(hidden), _BACKWARD_CHUNK_SIZE):
        probs = projection.logits(hidden[chunk]).softmax(-1)
        grad_from_entropy = None
        if entropy_grad is not None:  # This comes first, because the next step overwrites `probs`.
            grad_from_entropy = _entropy_gradient(probs) * entropy_grad[chunk, None]
        logits_grad = _subtract_one_hot(probs, labels[chunk]).mul_(-log_probs_grad[chunk, None])
        if grad_from_entropy is not None:
            logits_grad += grad_from_entropy
        logits_grad = logits_grad.to(weight.dtype)

        hidden_grad[chunk] = linear(logits_grad, weight.T)
        if weight_grad is not None:
            weight_grad += linear(logits_grad.T, hidden[chunk].T)
        if bias_grad is not None:
            bias_grad += logits_grad.sum(0)
    return hidden_grad, weight_grad, bias_grad


def _entropy_gradient(probs: torch.Tensor) -> torch.Tensor:
    """Return the gradient of each row's entropy with respect to its logits: -p * log(p) - p * entropy."""
    entropy_terms = torch.special.entr(probs)
    return entropy_terms - probs * entropy_terms.sum(-1, keepdim=True)


def _subtract_one_hot(probs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Subtract 1 from each target's probability, in place, which gives the logits' gradient under cross-entropy."""
    probs[torch.arange(len(targets)), targets] -= 1
    return probs


def _chunks(length: int, size: int) -> list[slice]:
    """Return consecutive slices of `size` items that together cover `length` items."""
    return [slice(start, start + size) for start in range(0, length, size)]
