"""Write the model card of a merged model: that of `recipes merge`, or the merged/ of --merge_adapter.

It is made from the adapter's recipe.json, since the adapter may be a checkpoint or on the hub, without its run.
"""

import re
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from recipes.config.model_arguments import ModelArguments
from recipes.run.card_parts import inline_code, is_hub_id, labels_section, usage_section
from recipes.run.card_scores import scores_section
from recipes.storage.evaluations import read_evaluation_record
from recipes.storage.local_paths import with_paths_shortened
from recipes.task.record import Task
from trainers.models.source import ModelSource
from trainers.runtime.console import printable

_TEMPLATE = Path(__file__).with_name("card_merged.md")
# The table of metrics in a run's card. Only rows of numbers match, so that no note of the user's is copied with it.
_RESULTS_TABLE = re.compile(
    r"(?m)^\| metric \| (before \| after|value) \|\n"
    r"\|( --- \|)+"
    r"(\n\| eval_[^|\n]+ \|( (-?[\d.]+|-?inf|nan|-) \|)+$)+"
)


def write_merged_card(folder: Path, adapter: ModelSource, title: str, name: str) -> None:
    """Write README.md into `folder`, which holds `adapter` merged into its base. The snippets load it as `name`."""
    task = Task.read(adapter)
    # `adapter.base` may be a hidden copy of the base model, whose name would tell the reader nothing.
    base_model = adapter.adapter.base_model_name_or_path if adapter.adapter else adapter.base
    metadata = ModelCardData(
        base_model=base_model if is_hub_id(base_model) else None,
        library_name="transformers",
        pipeline_tag="image-text-to-text" if task.uses_images else adapter.head.pipeline_tag,
        tags=["finetune-recipes", "trl", task.recipe] if task.recipe else ["finetune-recipes"],
    )
    card = ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        task=task,
        title=inline_code(title),
        base_model=inline_code(with_paths_shortened(base_model)),
        labels=labels_section(task),
        results=_results_table(adapter),
        test_scores=scores_section(read_evaluation_record(Path(adapter.name)).newest_scores()).strip(),
        usage=usage_section(task, name, adapter, adapter.head, ModelArguments(), task.uses_images),
    )
    (folder / "README.md").write_text(printable(str(card)), encoding="utf-8")


def _results_table(adapter: ModelSource) -> str | None:
    """Return the table of metrics from the adapter's own card, or None if it has none."""
    path = adapter.file("README.md")
    if path is None:
        return None
    table = _RESULTS_TABLE.search(Path(path).read_text(encoding="utf-8", errors="replace"))
    return table[0] if table else None
