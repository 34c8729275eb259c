"""Compare models on a data set, with 95% intervals over prompts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recipes.command import command
from recipes.config.arguments import DataArguments, setting
from recipes.config.flags import describe_flags, parse_dataclasses
from recipes.data.report import describe
from recipes.files import write_json, write_text, writing_to
from recipes.inference.measure import Rows, add_answers, add_reference, figures, read_rows, score_rows
from recipes.inference.saved_model import SavedModel, UseArguments
from trainers.runtime.console import say, table
from trainers.runtime.errors import Refusal

FORMAT_VERSION = 1


@dataclass
class EvaluateArguments:
    model_name_or_path: list[str] | None = setting(None, "One or more models, adapters, runs or checkpoints.")
    metrics: list[Literal["exact_match"]] | None = setting(
        None, "exact_match: also answer and check each prompt. The other figures are always given."
    )
    ref_model_name_or_path: str | None = setting(
        None, "The reference for preference accuracy. By default a DPO run's own."
    )
    output_dir: str = setting(
        "outputs/evaluation", "Gets evaluation.json and evaluation_rows.jsonl (outputs/evaluation)."
    )


_CLASSES = (EvaluateArguments, UseArguments, DataArguments)
_SHOWN = (
    "model_name_or_path", "dataset_name", "dataset_eval_split", "max_eval_samples", "metrics", "max_new_tokens",
    "ref_model_name_or_path", "max_length", "per_device_eval_batch_size", "columns", "chat_template", "dtype",
    "output_dir",
)  # fmt: skip
_HELP = f"""usage: recipes evaluate [--config FILE.yaml] [--name value ...]

{__doc__}

Example:
  recipes evaluate --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct outputs/sft --dataset_name test.jsonl

{describe_flags(_CLASSES, dict.fromkeys(_SHOWN))}

--help-all lists the other data settings."""


def _evaluate(options: EvaluateArguments, use: UseArguments, data: DataArguments) -> None:
    if not options.model_name_or_path:
        raise Refusal("Name one or more models with --model_name_or_path.")
    use.dtype = use.dtype or "float32"  # half precision moves a long answer's log-probability by about a nat
    # All that can be refused, for every model, before any weights load.
    waiting = [_planned(subject, options) for subject in _side_by_side(options.model_name_or_path, use, data)]
    folder = Path(options.output_dir).expanduser()
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    models: dict[str, Any] = {}
    lines = []
    while waiting:  # one at a time, so that each model's memory is free for the next
        name, rows = _measured(*waiting.pop(0), wants_answers=bool(options.metrics))
        metrics = {metric: estimate._asdict() for metric, estimate in figures(rows.results, use.seed).items()}
        prompts = len({result["prompt_key"] for result in rows.results})
        models[name] = {"metrics": metrics, "prompts": prompts, "data": {"source": rows.source, **rows.tally.summary()}}
        lines += [
            json.dumps({"model": name, **r, "prompt_key": f"{r['prompt_key']:016x}"}) + "\n" for r in rows.results
        ]
        write_json(folder / "evaluation.json", {"format_version": FORMAT_VERSION, "dtype": use.dtype, "models": models})
        write_text(folder / "evaluation_rows.jsonl", "".join(lines))
    say(f"\n{_table(models)}\n\nIn brackets, 95% intervals over prompts. Computed in {use.dtype}. Saved to {folder}")


def _side_by_side(names: list[str], use: UseArguments, data: DataArguments) -> list[SavedModel]:
    subjects = [SavedModel(name, use, data) for name in dict.fromkeys(names)]
    longest = max(subject.max_length for subject in subjects)
    for subject in subjects:  # so that no model's rows are cut sooner than another's
        subject.max_length = min(longest, subject.positions)
    return subjects


def _planned(subject: SavedModel, options: EvaluateArguments) -> tuple[SavedModel, SavedModel | None, Rows]:
    rows = read_rows(subject)
    say(f"{subject.name}\n" + describe({"eval": {"source": rows.source, **rows.tally.summary()}}))
    if options.metrics and (subject.origin.is_reward_model or rows.is_documents):
        raise Refusal("--metrics exact_match needs a language model, and rows with a prompt and an answer.")
    compares = "chosen_ids" in rows.records[0] and not subject.origin.is_reward_model
    if options.ref_model_name_or_path and not compares:
        raise Refusal("--ref_model_name_or_path has no effect but on a language model and pairs. Leave it out.")
    return subject, subject.reference(options.ref_model_name_or_path) if compares else None, rows


def _measured(subject: SavedModel, reference: SavedModel | None, rows: Rows, wants_answers: bool) -> tuple[str, Rows]:
    score_rows(subject, rows)
    if wants_answers:
        add_answers(subject, rows)
    if reference:
        del subject.scorer, subject.model
        add_reference(reference, rows)
    return subject.name, rows


def _table(models: dict[str, Any]) -> str:
    def cell(estimate: dict[str, float] | None) -> str:
        return "{value:.3f} [{low:.3f}, {high:.3f}]".format(**estimate) if estimate else "-"

    names = dict.fromkeys(metric for model in models.values() for metric in model["metrics"])
    rows = [[name, *(cell(model["metrics"].get(name)) for model in models.values())] for name in names]
    return table([["", *models], *rows, ["prompts", *(f"{model['prompts']:,}" for model in models.values())]])


def main(argv: list[str] | None = None) -> None:
    with command():
        _evaluate(*parse_dataclasses(_CLASSES, argv, _HELP, "evaluate"))


if __name__ == "__main__":
    main()
