"""Choose the `Batching` that goes with a kind of row."""

import math

from recipes.data.formats.base import Format
from recipes.data.formats.labelled import Labelled
from recipes.data.formats.rollouts import Rollouts, trl_rows
from recipes.data.types import Record
from trainers.batching.base import Batching
from trainers.batching.generation import GenerationBatching
from trainers.batching.kto import KTOBatching


def batching_for(format: Format) -> Batching:
    """Return the rule that arranges rows of this format into batches."""
    groups_by_prompt = format.train_sampling_strategy == "group_by_prompt"
    if isinstance(format, Rollouts):
        return GenerationBatching(format.num_generations, trl_rows)
    if isinstance(format, Labelled) and format.loss_type == "kto":  # The other loss has no KL term.
        return KTOBatching(groups_by_prompt)
    return Batching(groups_by_prompt)


def sequences_in_batch(format: Format, records: list[Record]) -> list[list[int]]:
    """Return the token ids that the model would run for a batch of as many records, to estimate time and memory."""
    if not isinstance(format, Rollouts):
        return [sequence.ids for record in records for sequence in format.sequences(record)]

    # Such a batch has several answers to each of a few prompts. Each answer is taken to be as long as it may be, and
    # is filled with its own number, so that it shares no tokens with another.
    prompt_count = math.ceil(len(records) / format.num_generations)
    prompts = [record["prompt_ids"] for record in records[:prompt_count] for _ in range(format.num_generations)]
    return [prompt + [number] * format.max_completion_length for number, prompt in enumerate(prompts[: len(records)])]
