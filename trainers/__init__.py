"""The models, tokenizers and trainers that the recipes are built on. Only the names below are public."""

from typing import TYPE_CHECKING

from trainers.runtime.errors import Diverged, Refusal, RunFailure
from trainers.runtime.kernel_caches import limit_kernel_caches
from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from trainers.speed import speed_up
    from trainers.tokens import (
        compute_entropy,
        get_response_log_probs,
        masked_normalize,
        sft_microbatch_train_step,
        tokenize_prompt_and_output,
    )

__all__ = [
    "Diverged",
    "Refusal",
    "RunFailure",
    "compute_entropy",
    "get_response_log_probs",
    "masked_normalize",
    "sft_microbatch_train_step",
    "speed_up",
    "tokenize_prompt_and_output",
]

__getattr__ = import_on_first_use(
    {
        "compute_entropy": "trainers.tokens:compute_entropy",
        "get_response_log_probs": "trainers.tokens:get_response_log_probs",
        "masked_normalize": "trainers.tokens:masked_normalize",
        "sft_microbatch_train_step": "trainers.tokens:sft_microbatch_train_step",
        "speed_up": "trainers.speed:speed_up",
        "tokenize_prompt_and_output": "trainers.tokens:tokenize_prompt_and_output",
    }
)

# This can't wait for `speed_up`, because building a trainer may already multiply matrices, which fixes the limits.
limit_kernel_caches()
