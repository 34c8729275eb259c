"""A saved model, opened for use in the format that it was trained in."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from transformers import set_seed

from recipes.config.arguments import DataArguments, setting
from recipes.config.hardware import device_type
from recipes.data.encoders import Encoder
from recipes.data.shapes import Recogniser
from recipes.inference.record import as_trained, read_about
from trainers.dpo import refuse_unfit_reference
from trainers.models.loading import load_model
from trainers.models.source import find_model
from trainers.models.tokenizer import load_tokenizer
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.scoring import Scorer


@dataclass
class UseArguments:
    model_revision: str | None = setting(None, "A branch, tag or commit on the hub.")
    dtype: Literal["bfloat16", "float16", "float32"] | None = setting(
        None, "By default float32; for generate, an adapter's base as trained."
    )
    attn_implementation: str | None = setting(None, "As in transformers.")
    trust_remote_code: bool = setting(False, "Run the code that comes with the model.")
    use_cpu: bool = setting(False, "Stay on the CPU.")
    max_length: int | None = setting(None, "The most tokens in a row: by default 1024, or a longer training length.")
    max_new_tokens: int = setting(256, "The longest answer.")
    per_device_eval_batch_size: int = setting(8, "Rows in a forward pass.")
    seed: int = setting(42, "For sampling, intervals and --eval_fraction.")

    def __post_init__(self) -> None:
        for name in ("max_length", "max_new_tokens", "per_device_eval_batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise Refusal(f"--{name} must be above 0.")


class SavedModel:
    """Its weights load at first use, so that bad data is refused before."""

    def __init__(self, name: str, use: UseArguments, data: DataArguments) -> None:
        self.name, self.use, self.data = name, use, data
        if min(data.max_eval_samples or 1, data.max_train_samples or 1) < 1:
            raise Refusal("--max_eval_samples and --max_train_samples must be above 0.")
        self.origin = find_model(name, use.model_revision, use.trust_remote_code, data.cache_dir)
        self.about: Mapping[str, Any] = read_about(self.origin)
        self.tokenizer, _ = load_tokenizer(self.origin, data.chat_template)
        self.options = as_trained(self.origin, use.dtype)
        self.options.attn_implementation = use.attn_implementation
        self.positions = self.origin.positions or sys.maxsize
        if (use.max_length or 0) > self.positions:
            raise Refusal(
                f"--max_length {use.max_length} is beyond the {self.positions} positions of {name}. Give at most that."
            )
        self.max_length = use.max_length or min(max(1024, self.about.get("max_length") or 0), self.positions)

    def reference(self, chosen: str | None) -> "SavedModel | None":
        """The model that this one's preferences are measured against: the one chosen, or else its DPO run's own."""
        other = (
            SavedModel(chosen, replace(self.use, model_revision=None), self.data) if chosen else self._own_reference()
        )
        if other is None:
            return None
        if (other.origin.name, other.origin.commit()) == (self.origin.name, self.origin.commit()):
            notice(f"{self.name} is the reference itself, so it has no preference accuracy")
            return None
        refuse_unfit_reference(other.origin, self.tokenizer)
        # As in training: the same tokens, precision and quantization, so that the margin holds no other difference.
        other.tokenizer = self.tokenizer
        other.options = replace(self.options, **self.about.get("base", {}) | {"dtype": self.options.dtype})
        return other

    def _own_reference(self) -> "SavedModel | None":
        if not (name := self.about.get("reference")):
            return None
        try:
            other = SavedModel(name, replace(self.use, model_revision=self.about.get("reference_revision")), self.data)
            if "reference_weights" not in self.about or self.about["reference_weights"] == other.origin.identity():
                return other
            problem = "has changed since"
        except Refusal:
            problem = "can't be opened"
        notice(
            f"{self.name} was trained against {name}, which {problem}. Preference accuracy is left out unless "
            "--ref_model_name_or_path names a reference"
        )
        return None

    def encoder(self, kind: type[Encoder]) -> Encoder:
        return kind(self.tokenizer, max(self.origin.vocab_size, len(self.tokenizer)), self.max_length)

    def recogniser(self, pairs: bool, chat_template: str | None = None) -> Recogniser:
        choice = chat_template or self.data.chat_template
        return Recogniser(self.data.columns or {}, pairs, choice, bool(self.tokenizer.chat_template))

    @cached_property
    def model(self) -> Any:
        options, device = self.options, torch.device(device_type(self.use.use_cpu))
        set_seed(self.use.seed)
        model = load_model(self.origin, options, self.tokenizer, scores=self.origin.is_reward_model, device=device)
        return (model if options.load_in_4bit or options.load_in_8bit else model.to(device)).eval()

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(
            self.model, self.tokenizer.pad_token_id, self.use.per_device_eval_batch_size, self.origin.is_reward_model
        )
