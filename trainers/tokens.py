"""Token-level pieces of supervised fine-tuning, for a training loop of your own."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase


def tokenize_prompt_and_output(
    prompts: Sequence[str], outputs: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> dict[str, torch.Tensor]:
    """Tokenise each side alone, without special tokens, then join and right-pad them.

    Returns `input_ids` (the last column left off), `labels` (the first column left off), and a boolean
    `response_mask` that is true where a label is a token of the output.
    """
    if len(prompts) != len(outputs):
        raise ValueError(f"Got {len(prompts)} prompts and {len(outputs)} outputs; each prompt needs one output.")
    sides = [tokenizer(list(texts), add_special_tokens=False)["input_ids"] for texts in (prompts, outputs)]
    rows = list(zip(*sides, strict=True))
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    ids = pad_sequence([torch.tensor(prompt + output, dtype=torch.long) for prompt, output in rows], True, pad_id)
    mask = pad_sequence([torch.arange(len(prompt + output)) >= len(prompt) for prompt, output in rows], True)
    return {"input_ids": ids[:, :-1].clone(), "labels": ids[:, 1:].clone(), "response_mask": mask[:, 1:]}


def compute_entropy(logits: torch.Tensor) -> torch.Tensor:
    """The entropy in nats over the last dimension, in at least fp32. Logits of -inf are allowed."""
    log_probs = _log_softmax(logits)
    return -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)


def label_log_probs(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The log-probability of each label, in at least fp32, and zero where the label is -100."""
    picked = _log_softmax(logits).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return picked.masked_fill(labels < 0, 0)


def get_response_log_probs(
    model: torch.nn.Module, input_ids: torch.Tensor, labels: torch.Tensor, return_token_entropy: bool = False
) -> dict[str, torch.Tensor]:
    """`log_probs` of the already shifted `labels`, and if asked `token_entropy`: batch x length, differentiable."""
    logits = model(input_ids).logits
    result = {"log_probs": label_log_probs(logits, labels)}
    if return_token_entropy:
        result["token_entropy"] = compute_entropy(logits)
    return result


def masked_normalize(
    tensor: torch.Tensor, mask: torch.Tensor, dim: int | None = None, normalize_constant: float = 1.0
) -> torch.Tensor:
    """The sum of `tensor` where `mask` is set, along `dim` or over everything, divided by the constant."""
    return torch.where(mask.bool(), tensor, 0).sum(dim) / normalize_constant


def normalized_loss(
    log_probs: torch.Tensor, mask: torch.Tensor, normalize_constant: float, rows: float
) -> torch.Tensor:
    """Minus each row's masked sum over the constant, averaged over the `rows` of a whole optimizer step."""
    return -masked_normalize(log_probs, mask, normalize_constant=normalize_constant) / rows


def sft_microbatch_train_step(
    policy_log_probs: torch.Tensor,
    response_mask: torch.Tensor,
    gradient_accumulation_steps: int,
    normalize_constant: float = 1.0,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Call backward on one micro-batch's share of the loss, and return that share with metrics to log."""
    rows = len(policy_log_probs) * gradient_accumulation_steps
    loss = normalized_loss(policy_log_probs, response_mask, normalize_constant, rows)
    loss.backward()
    tokens = response_mask.bool().sum()
    token_loss = -masked_normalize(policy_log_probs.detach(), response_mask) / tokens.clamp(min=1)
    return loss.detach(), {"response_tokens": tokens, "mean_token_loss": token_loss}


def _log_softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
