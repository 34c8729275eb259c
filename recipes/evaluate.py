"""Compare models on a data set, with 95% intervals over prompts."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recipes.command import Command
from recipes.commands import RECIPES
from recipes.config.arguments import DataArguments
from recipes.config.values import setting
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.data.formats.documents import Documents
from recipes.data.formats.pairs import Pairs, ScoredPairs
from recipes.data.report import describe
from recipes.files import full_disk_explained, writing_to
from recipes.inference.measure import Measurement
from recipes.inference.saved_model import SavedModel, UseArguments
from recipes.written import WrittenFiles
from trainers.models.source import LM_HEAD
from trainers.runtime.console import say, table
from trainers.runtime.errors import Refusal

FORMAT_VERSION = 1
_SUMMARY_FILE, _ROWS_FILE = "evaluation.json", "evaluation_rows.jsonl"


@dataclass
class EvaluateArguments:
    model_name_or_path: list[str] | None = setting(None, "One or more models, adapters, runs or checkpoints.")
    metrics: list[Literal["exact_match"]] | None = setting(None, "exact_match: also answer and check each prompt.")
    ref_model_name_or_path: str | None = setting(None, "The reference for preferences. By default a run's own.")
    output_dir: str = setting("outputs/evaluation", "The folder for the two result files (outputs/evaluation).")


def _evaluate(options: EvaluateArguments, use: UseArguments, data: DataArguments) -> None:
    models = [SavedModel(name, use, data) for name in dict.fromkeys(options.model_name_or_path or ())]
    longest = max(model.max_length for model in models)
    for model in models:  # so that no model's rows are cut sooner than another's
        model.max_length = min(longest, model.positions)
        model.pick_dtype(wants_exact=True)  # half precision moves a long answer's log-probability by about a nat
    dtype: Any = next((model.options.dtype for model in models if model.options.dtype != "float32"), "float32")
    for model in models:  # and all are measured alike
        model.options.dtype = dtype
    # All that can be refused, for every model, before any weights load.
    waiting = [_planned(model, _formats(models), options) for model in models]
    folder = Path(options.output_dir).expanduser()
    files = WrittenFiles(folder, [file for measurement, _ in waiting for file in measurement.files])
    if taken := next(filter(files.is_input, (_SUMMARY_FILE, _ROWS_FILE)), None):
        raise Refusal(f"The results would replace the data in {folder / taken}. Choose another --output_dir.")
    with writing_to(folder):
        files.private.mkdir(parents=True, exist_ok=True)
    entries: dict[str, Any] = {}
    lines = []
    while waiting:  # one at a time, so that each model's memory is free for the next
        measurement, reference = waiting.pop(0)
        name, results = measurement.model.name, measurement.results(reference, wants_answers=bool(options.metrics))
        entries[name] = {
            "metrics": {metric: estimate._asdict() for metric, estimate in measurement.metrics(results).items()},
            "prompts": len({result["prompt_key"] for result in results}),
            "data": measurement.summary,
        }
        lines += [json.dumps({"model": name, **r, "prompt_key": f"{r['prompt_key']:016x}"}) + "\n" for r in results]
        with full_disk_explained("the results", folder):
            files.write_json(_SUMMARY_FILE, {"format_version": FORMAT_VERSION, "dtype": dtype, "models": entries})
            files.write(_ROWS_FILE, "".join(lines))
    say(f"\n{_table(entries)}\n\nIn brackets, 95% intervals over prompts. Computed in {dtype}. Saved to {folder}")


def _formats(models: list[SavedModel]) -> list[type[Format]]:
    """To try on the rows in turn: any format that one of the models was trained in and that isn't usual, then those."""
    names = [model.record.recipe for model in models if model.record.recipe in RECIPES]
    own = [importlib.import_module(f"recipes.{name}").RECIPE.format for name in names]
    return [*(kind for kind in own if not issubclass(kind, Pairs | Documents | Answers)), Pairs, Documents, Answers]


def _planned(
    model: SavedModel, formats: list[type[Format]], options: EvaluateArguments
) -> tuple[Measurement, SavedModel | None]:
    writes_text = model.source.head is LM_HEAD
    measurement = Measurement(model, formats if writes_text else [ScoredPairs])
    say(f"{model.name}\n" + describe({"eval": measurement.summary, "unused_files": measurement.unused_files}))
    if options.metrics and not (writes_text and measurement.format.has_prompts):
        raise Refusal("--metrics exact_match needs a language model, and rows with a prompt and an answer.")
    if measurement.format.uses_reference:
        return measurement, model.reference(options.ref_model_name_or_path)
    if options.ref_model_name_or_path:
        raise Refusal("--ref_model_name_or_path has no effect but on a language model and preferences. Leave it out.")
    return measurement, None


def _table(models: dict[str, Any]) -> str:
    def cell(estimate: dict[str, float] | None) -> str:
        return "{value:.3f} [{low:.3f}, {high:.3f}]".format(**estimate) if estimate else "-"

    names = dict.fromkeys(metric for model in models.values() for metric in model["metrics"])
    rows = [[name, *(cell(model["metrics"].get(name)) for model in models.values())] for name in names]
    return table([["", *models], *rows, ["prompts", *(f"{model['prompts']:,}" for model in models.values())]])


COMMAND = Command(
    "evaluate MODEL ...",
    __doc__,
    "evaluate HuggingFaceTB/SmolLM2-135M-Instruct outputs/sft --dataset_name test.jsonl",
    (EvaluateArguments, UseArguments, DataArguments),
    _evaluate,
    also_shown="dataset_name dataset_eval_split max_eval_samples max_new_tokens max_length columns chat_template dtype",
)
main = COMMAND.main

if __name__ == "__main__":
    main()
