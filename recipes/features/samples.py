"""`--generate_during_eval`: answer a few eval prompts at each evaluation, for the user to read."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks, RecipeArguments
from recipes.data.questions import split_at_last_answer
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from recipes.core.job import Job

_SAMPLE_COUNT = 3
_DEFAULT_MAX_NEW_TOKENS = 64


@dataclass
class SampleArguments(RecipeArguments):
    generate_during_eval: bool = setting(
        False, "At each evaluation, print the model's answers to a few eval prompts.", "may_change", "needs_eval_data"
    )
    max_new_tokens: int | None = setting(
        None,
        "The maximum number of tokens in an answer (default: 64 for --generate_during_eval, 256 for --metrics).",
        "positive",
        "may_change",
    )

    @property
    def generates_answers(self) -> bool:
        return self.generate_during_eval

    def check(self, settings: Settings) -> None:
        """Refuse --max_new_tokens in a run that generates no answers."""
        super().check(settings)
        if self.max_new_tokens and not self.generates_answers:
            raise Refusal("--max_new_tokens has no effect without --generate_during_eval or --metrics.")


class ShowSamples(Hooks):
    settings_group = SampleArguments

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        """Return the callback that prints answers to the first few eval prompts, for --generate_during_eval."""
        from callbacks.samples import SamplesCallback

        own: SampleArguments = job.settings.own
        split = job.data.eval
        if not (own.generate_during_eval and split):
            return []

        format = split.format
        # KTO's data also has bad answers. Only prompts with a good answer are shown.
        usable = (record for record in split.records() if format.sequences(record)[0].is_target)
        records = list(islice(usable, _SAMPLE_COUNT))
        prompts = []
        for record in records:
            prompt_ids, _ = split_at_last_answer(format.sequences(record)[0])
            prompts.append(prompt_ids)
        images = format.images(record.get("image_files") for record in records)
        return [SamplesCallback(prompts, own.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS, images)]
