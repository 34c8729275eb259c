"""What is known about a run's models before their weights are loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trainers.models.heads import Head

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedTokenizerBase

    from trainers.models.source import ModelSource


@dataclass(frozen=True)
class Models:
    """The model that is trained, and its tokenizer."""

    source: ModelSource  # where its files are, and its config
    head: Head
    tokenizer: PreTrainedTokenizerBase
    new_token_ids: list[int]  # tokens of the chat template whose embeddings have never been trained
    # If `source` is an adapter that gets a higher rank, more layers or new tokens, this is its new config.
    grown_adapter: PeftConfig | None = None
    towers: Sequence[str] = ()  # the names of its image or audio encoders, which get no LoRA layers

    def find(self, name: str, revision: str | None = None) -> ModelSource:
        """Look up another model, with this one's cache folder and --trust_remote_code."""
        from trainers.models.source import find_model

        return find_model(name, revision, self.source.trust_remote_code, self.source.cache_dir)


class FrozenModel(NamedTuple):
    """A model that a run uses and doesn't train, such as a reference, a teacher or a reward model.

    It is named in recipe.json, and a run resumes only if its weights are unchanged.
    """

    role: str
    source: ModelSource | None  # None stands for the trained model as it was before training.
    is_kept: bool = True  # It stays in memory during training, which counts in the memory estimate.
