"""The token-level steps of supervised fine-tuning, for a training loop of your own.

One micro-batch takes three calls:

    batch = tokenize_prompt_and_output(prompts, outputs, tokenizer)
    log_probs = get_response_log_probs(model, batch["input_ids"], batch["labels"])["log_probs"]
    loss, metrics = sft_microbatch_train_step(log_probs, batch["response_mask"], gradient_accumulation_steps=1)
"""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase


def tokenize_prompt_and_output(
    prompts: Sequence[str], outputs: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> dict[str, torch.Tensor]:
    """Tokenise each prompt and each output separately, without special tokens, then join and right-pad them.

    Return `input_ids` (without the last column), `labels` (without the first column), and a boolean `response_mask`
    that is true where a label is a token of the output.
    """
    if len(prompts) != len(outputs):
        raise ValueError(f"Got {len(prompts)} prompts and {len(outputs)} outputs. Pass one output for each prompt.")
    all_prompt_ids = tokenizer(list(prompts), add_special_tokens=False)["input_ids"]
    all_output_ids = tokenizer(list(outputs), add_special_tokens=False)["input_ids"]

    rows = []
    output_masks = []
    for prompt_ids, output_ids in zip(all_prompt_ids, all_output_ids, strict=True):
        row = torch.tensor(prompt_ids + output_ids, dtype=torch.long)
        rows.append(row)
        output_masks.append(torch.arange(len(row)) >= len(prompt_ids))

    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
    is_output = pad_sequence(output_masks, batch_first=True)
    return {"input_ids": ids[:, :-1].clone(), "labels": ids[:, 1:].clone(), "response_mask": is_output[:, 1:]}


def compute_entropy(logits: torch.Tensor) -> torch.Tensor:
    """Return the entropy in nats over the last dimension, in at least fp32. Logits of -inf are allowed."""
    log_probs = _log_softmax_in_full_precision(logits)
    # An impossible token would otherwise add 0 * -inf, which is NaN.
    return -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)


def label_log_probs(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of each already shifted label, in at least fp32, and zero where the label is -100."""
    log_probs = _log_softmax_in_full_precision(logits).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return log_probs.masked_fill(labels < 0, 0)


def get_response_log_probs(
    model: torch.nn.Module, input_ids: torch.Tensor, labels: torch.Tensor, return_token_entropy: bool = False
) -> dict[str, torch.Tensor]:
    """Run the model, and return the `log_probs` of the already shifted `labels`, and if requested `token_entropy`.

    Both are (batch, length) and differentiable.
    """
    logits = model(input_ids).logits
    result = {"log_probs": label_log_probs(logits, labels)}
    if return_token_entropy:
        result["token_entropy"] = compute_entropy(logits)
    return result


def masked_normalize(
    tensor: torch.Tensor, mask: torch.Tensor, dim: int | None = None, normalize_constant: float = 1.0
) -> torch.Tensor:
    """Sum `tensor` where `mask` is set, along `dim` or over all dimensions, and divide by `normalize_constant`."""
    return torch.where(mask.bool(), tensor, 0).sum(dim) / normalize_constant


def normalized_loss(
    log_probs: torch.Tensor, mask: torch.Tensor, normalize_constant: float, rows: float
) -> torch.Tensor:
    """Return a micro-batch's share of the loss: minus the masked sum of `log_probs`, over `normalize_constant * rows`.

    `rows` is the number of rows in the whole optimizer step, so that the shares add up to an average over its rows.
    """
    return -masked_normalize(log_probs, mask, normalize_constant=normalize_constant) / rows


def sft_microbatch_train_step(
    policy_log_probs: torch.Tensor,
    response_mask: torch.Tensor,
    gradient_accumulation_steps: int,
    normalize_constant: float = 1.0,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Call backward on one micro-batch's share of the loss, and return that share with metrics to log."""
    rows_per_step = len(policy_log_probs) * gradient_accumulation_steps
    loss = normalized_loss(policy_log_probs, response_mask, normalize_constant, rows_per_step)
    loss.backward()

    response_tokens = response_mask.bool().sum()
    mean_token_loss = -masked_normalize(policy_log_probs.detach(), response_mask) / response_tokens.clamp(min=1)
    return loss.detach(), {"response_tokens": response_tokens, "mean_token_loss": mean_token_loss}


def _log_softmax_in_full_precision(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
