"""Models, tokenizers and trainers under the recipes. Only the names below are public."""

from trainers.runtime.errors import Refusal, RunFailure
from trainers.tokens import (
    compute_entropy,
    get_response_log_probs,
    masked_normalize,
    sft_microbatch_train_step,
    tokenize_prompt_and_output,
)

__all__ = [
    "Refusal",
    "RunFailure",
    "compute_entropy",
    "get_response_log_probs",
    "masked_normalize",
    "sft_microbatch_train_step",
    "tokenize_prompt_and_output",
]
