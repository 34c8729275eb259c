"""A saved model, opened for use in the format that it was trained in."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from transformers import set_seed

from recipes.config.arguments import DataArguments, setting
from recipes.config.hardware import device_type
from recipes.data.encoders import Encoder
from recipes.data.shapes import Recogniser
from recipes.run.about import as_trained, read_about
from trainers.errors import Refusal
from trainers.model import load_model
from trainers.origin import find_origin
from trainers.scoring import Scorer
from trainers.tokenizer import load_tokenizer


@dataclass
class UseArguments:
    model_revision: str | None = setting(None, "A branch, tag or commit on the hub.")
    dtype: Literal["bfloat16", "float16", "float32"] | None = setting(
        None, "By default float32, or an adapter's base as trained."
    )
    attn_implementation: str | None = setting(None, "As in transformers.")
    trust_remote_code: bool = setting(False, "Run the code that comes with the model.")
    use_cpu: bool = setting(False, "Stay on the CPU.")
    max_length: int | None = setting(
        None, "The most tokens in a row: by default 1024, or the model's positions if fewer."
    )
    max_new_tokens: int = setting(256, "The longest answer.")
    per_device_eval_batch_size: int = setting(8, "Rows in a forward pass.")
    seed: int = setting(42, "For sampling, intervals and --eval_fraction.")

    def __post_init__(self) -> None:
        for name in ("max_length", "max_new_tokens", "per_device_eval_batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise Refusal(f"--{name} must be above 0.")


class Subject:
    """Its weights load at first use, so that bad data is refused before."""

    def __init__(self, name: str, use: UseArguments, data: DataArguments) -> None:
        self.name, self.use, self.data = name, use, data
        if min(data.max_eval_samples or 1, data.max_train_samples or 1) < 1:
            raise Refusal("--max_eval_samples and --max_train_samples must be above 0.")
        self.origin = find_origin(name, use.model_revision, use.trust_remote_code, data.cache_dir)
        self.about: Mapping[str, Any] = read_about(self.origin)
        self.tokenizer, _ = load_tokenizer(self.origin, data.chat_template)
        positions = self.origin.positions or 1 << 30
        if (use.max_length or 0) > positions:
            raise Refusal(
                f"--max_length {use.max_length} is beyond the {positions} positions of {name}. Give at most that."
            )
        self.max_length = use.max_length or min(1024, positions)

    def encoder(self, kind: type[Encoder]) -> Encoder:
        return kind(self.tokenizer, max(self.origin.vocab_size, len(self.tokenizer)), self.max_length)

    def recogniser(self, pairs: bool, chat_template: str | None = None) -> Recogniser:
        choice = chat_template or self.data.chat_template
        return Recogniser(self.data.columns or {}, pairs, choice, bool(self.tokenizer.chat_template))

    @cached_property
    def model(self) -> Any:
        options = as_trained(self.origin, self.use.dtype)
        options.attn_implementation = self.use.attn_implementation
        device = torch.device(device_type(self.use.use_cpu))
        set_seed(self.use.seed)
        model = load_model(self.origin, options, self.tokenizer, scores=self.origin.is_reward_model, device=device)
        return (model if options.load_in_4bit or options.load_in_8bit else model.to(device)).eval()

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(
            self.model, self.tokenizer.pad_token_id, self.use.per_device_eval_batch_size, self.origin.is_reward_model
        )
