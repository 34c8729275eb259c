"""Cross-validation: score each row with a model that was trained on the other rows, and list the unlikely ones."""

import contextlib
import importlib
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from recipes import evaluate, generate
from recipes.audits.rows import UNLIKELY, UNUSABLE, Finding, Row, answers_are_labels, words
from recipes.run import run
from recipes.toolkit import Recipe, say

# A class label, one of a row's choices, a preference, a good or bad rating, or free text.
AnswerKind = Literal["label", "choice", "pair", "rating", "text"]

_EVAL_DATA_SETTINGS = (
    "eval_dataset_name",
    "eval_dataset_config",
    "dataset_eval_split",
    "max_eval_samples",
    "eval_rows",
)
_TRAINING_SETTINGS = (
    "model_name_or_path", "model_revision", "max_train_samples", "sanity_check", "chat_template", "metrics"
)  # fmt: skip
_COLUMN_SETTINGS = ("columns", "prompt_template", "answer_columns")
# A row with a lower loss is never listed. A label with a probability of 5% is plausible, as is a preference with 50%.
_PLAUSIBLE_LOSS = {
    "label": math.log(20),
    "choice": math.log(20),
    "pair": math.log(2),
    "rating": math.log(2),
    "text": 0.0,
}
_BETA = 0.1  # turns differences of log-probabilities into rewards, as in dpo and kto
_LONGEST_SUGGESTION = 128  # tokens


def cross_validate(
    rows: list[Row], settings: dict[str, Any], folds: int, folder: Path
) -> tuple[list[Finding], dict[str, float]]:
    """Return the findings, and each scored row's loss by its location.

    A row is listed if its loss is an outlier, and the model that never saw it prefers another answer.
    """
    recipe = _recipe_for(rows[0])
    kind: AnswerKind = (
        "label" if settings.get("label_column") and recipe.name == "sft" else _kind_of_answer(recipe, rows)
    )
    train_rows = {row.listed.location: row for row in rows if row.listed.split == "train"}

    training_settings = {"use_peft": True, "skip_bad_rows": True} | _without(settings, _EVAL_DATA_SETTINGS)
    training_settings["eval_fraction"] = 1 / folds
    reading_settings = {name: value for name, value in training_settings.items() if name in evaluate.SETTINGS}
    reading_settings = _without(reading_settings, _TRAINING_SETTINGS)
    # A loss must be known for every label, even one that only the held-out fold has. So answers are scored as text.
    if reading_settings.get("label_column"):
        reading_settings["answer_columns"] = [reading_settings["label_column"]]
    reading_settings["label_column"] = ""

    losses: dict[str, float] = {}
    model_of_row: dict[str, Path] = {}
    for fold in range(1, folds + 1):
        say(f"\nFold {fold} of {folds}")
        model = _train_fold(recipe, training_settings, fold, folder)
        for location, results in _score_held_out_rows(model, reading_settings, fold).items():
            if location in train_rows:
                losses[location] = _loss(results, kind)
                model_of_row[location] = model

    findings = _unscored_rows(list(train_rows.values()), losses)
    limit = max(_outlier_limit(list(losses.values())), _PLAUSIBLE_LOSS[kind])
    suspects = [row for location, row in train_rows.items() if location in losses and losses[location] > limit]
    for model in sorted(set(model_of_row.values())):
        own_suspects = [row for row in suspects if model_of_row[row.listed.location] == model]
        preferred_answers = _preferred_answers(own_suspects, kind, model, reading_settings)
        for row, preferred in zip(own_suspects, preferred_answers, strict=True):
            if kind == "pair" or words(preferred) != words(row.answers[0]):
                loss = losses[row.listed.location]
                findings.append(Finding(row, UNLIKELY, _describe_loss(loss, kind), suggestion=preferred, weight=loss))
    return findings, losses


def _recipe_for(row: Row) -> Recipe:
    """Return the recipe that trains on rows like this one."""
    if row.is_pair:
        name = "dpo"
    elif row.label is not None:
        name = "kto"
    elif row.prompt:
        name = "sft"
    else:
        name = "clm"
    return importlib.import_module(f"recipes.{name}").RECIPE


def _kind_of_answer(recipe: Recipe, rows: list[Row]) -> AnswerKind:
    """Return what the rows' answers are: a pair, a rating, a choice, a label or free text."""
    if recipe.name == "dpo":
        return "pair"
    if recipe.name == "kto":
        return "rating"
    if "choices" in rows[0].listed.row:
        return "choice"
    return "label" if answers_are_labels(rows) else "text"


def _without(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _train_fold(recipe: Recipe, settings: dict[str, Any], fold: int, folder: Path) -> Path:
    """Train a model on all rows outside one fold, and return its folder."""
    output_dir = folder / f"fold-{fold}"
    if fold > 1:  # If a later release resumes the audit, it must split the rows as the first fold did.
        settings = settings | {"hold_out_like": folder / "fold-1"}
    run(recipe, settings, part_of=folder, eval_fold=fold, do_train=True, do_eval=False, output_dir=output_dir)
    return output_dir


def _score_held_out_rows(model: Path, settings: dict[str, Any], fold: int) -> dict[str, list[dict[str, Any]]]:
    """Return `evaluate`'s results for each row of a fold, by its location. A long document or a chat has several."""
    with contextlib.redirect_stdout(io.StringIO()):
        scored = evaluate.run(model, **settings, eval_fold=fold, keep_train_rows=True, output_dir=model / "held_out")
    results_by_location = defaultdict(list)
    for result in scored["rows"]:
        results_by_location[result["row"]].append(result)
    return results_by_location


def _loss(results: list[dict[str, Any]], kind: AnswerKind) -> float:
    """Return the negative log-probability that the model gives a row's answer, given `evaluate`'s results for it."""
    first = results[0]
    if kind == "pair":
        return float(np.logaddexp(0, -_BETA * first["margin"]))
    if kind == "rating":
        margin = first["gain"] if first["label"] else -first["gain"]
        return float(np.logaddexp(0, -_BETA * margin))
    if kind == "choice":
        return -first["reference_log_prob"]

    total = -sum(result["log_prob"] for result in results)
    if kind == "label":  # A label is one decision, however many tokens it has.
        return total
    return total / sum(result["tokens"] for result in results)  # A text is no worse for being long.


def _outlier_limit(losses: list[float]) -> float:
    """Return the loss above which a box plot shows a value as an outlier."""
    lower_quartile, upper_quartile = np.percentile(losses, [25, 75])
    return upper_quartile + 1.5 * (upper_quartile - lower_quartile)


def _unscored_rows(rows: list[Row], losses: dict[str, float]) -> list[Finding]:
    """Return a finding for each row that no fold has scored, such as one that is too long for the model."""
    # A row that is only the opening of longer chats is in every fold's train rows. That is no fault of the row.
    openings = {prompt_id for row in rows for prompt_id in row.listed.earlier_prompt_ids}
    unscored = [row for row in rows if row.listed.location not in losses and row.listed.prompt_id not in openings]
    return [Finding(row, UNUSABLE, "the model couldn't score it: see the folds' data reports") for row in unscored]


def _describe_loss(loss: float, kind: AnswerKind) -> str:
    """Describe a held-out row's loss for the user: per token for free text, and otherwise as a probability."""
    if kind == "text":
        return f"a model that never saw it has a loss of {loss:.2f} per token"
    return f"a model that never saw it gives this {kind} a probability of {math.exp(-loss):.2g}"


def _preferred_answers(rows: list[Row], kind: AnswerKind, model: Path, settings: dict[str, Any]) -> list[str]:
    """Return the answer that the model would give each row, or "" where it can't be prompted."""
    if kind == "pair":
        return [row.answers[1] for row in rows]
    if kind == "rating":
        return ["(thumbs down)" if row.label else "(thumbs up)" for row in rows]
    if not rows or not rows[0].prompt or "prompt" not in rows[0].listed.row:  # documents, or token ids
        return [""] * len(rows)

    settings = {name: value for name, value in settings.items() if name in generate.SETTINGS}
    prompts = [row.listed.columns for row in rows]
    # The paths of images are relative to the data file, so those rows are passed with the paths that were found.
    if any("image_files" in turn for row in rows for turn in row.listed.row["prompt"]):
        prompts = [{"prompt": [_with_image_paths(turn) for turn in row.listed.row["prompt"]]} for row in rows]
        settings = _without(settings, _COLUMN_SETTINGS)

    settings = {"max_new_tokens": _LONGEST_SUGGESTION} | settings | {"dataset_name": prompts}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        answers = generate.run(model, **settings)
    return [answer["answer"] or str(answer.get("tool_calls", "")) for answer in answers]


def _with_image_paths(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a message as a user would write it, with the absolute paths of its images."""
    message = {"role": turn["role"], "content": turn["content"]}
    if turn.get("image_files"):
        message["images"] = [file["path"] for file in turn["image_files"]]
    return message
