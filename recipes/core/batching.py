"""Choose the `Batching` that goes with a kind of row."""

from recipes.data.formats.base import Format
from recipes.data.formats.labelled import Labelled
from recipes.data.formats.rollouts import Rollouts, trl_rows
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
