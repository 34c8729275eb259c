"""Cross-validation: each row is scored by a model that was trained on the other rows."""

import contextlib
import importlib
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from recipes import evaluate, generate
from recipes.audits.checks import UNLIKELY, UNUSABLE, has_labels
from recipes.audits.rows import Finding, Row, words
from recipes.run import run
from recipes.toolkit import say

_NAME_EVAL_DATA = ("eval_dataset_name", "eval_dataset_config", "dataset_eval_split", "max_eval_samples", "eval_rows")
_OF_TRAINING = ("model_name_or_path", "model_revision", "max_train_samples", "sanity_check", "chat_template", "metrics")
_OF_COLUMNS = ("columns", "prompt_template", "answer_columns")
# A label or a choice that has 5% is plausible, and so is a preference that has half.
_LEAST_LOSS = {"label": math.log(20), "choice": math.log(20), "pair": math.log(2), "thumb": math.log(2), "text": 0.0}
_BETA = 0.1  # from log-probabilities to rewards, as in dpo and kto


def recipe_for(row: Row) -> Any:
    name = "dpo" if len(row.answers) == 2 else "kto" if row.label is not None else "sft" if row.prompt else "clm"
    return importlib.import_module(f"recipes.{name}").RECIPE


def unlikely_rows(rows: list[Row], settings: dict[str, Any], folds: int, folder: Path) -> tuple[list[Finding], dict]:
    """The rows whose loss is an outlier and whose model prefers another answer, and every scored row's loss."""
    recipe = recipe_for(rows[0])
    train_rows = [row for row in rows if row.listed.split == "train"]
    by_location = {row.listed.location: row for row in train_rows}
    kind = _kind_of_answer(recipe, rows)
    settings = {name: value for name, value in settings.items() if name not in _NAME_EVAL_DATA}
    settings = {"use_peft": True, "skip_bad_rows": True} | settings | {"eval_fraction": 1 / folds}
    reading = {name: value for name, value in settings.items() if name in evaluate.SETTINGS}
    reading = {name: value for name, value in reading.items() if name not in _OF_TRAINING}
    losses, model_of = {}, {}
    for fold in range(1, folds + 1):
        say(f"\nFold {fold} of {folds}")
        model = folder / f"fold-{fold}"
        # A later release must split the rest of an audit as its first fold did, or the folds would overlap.
        first_fold = {"hold_out_like": folder / "fold-1"} if fold > 1 else {}
        run(recipe, settings | first_fold, eval_fold=fold, do_train=True, do_eval=False, output_dir=model)
        with contextlib.redirect_stdout(io.StringIO()):
            scored = evaluate.run(model, **reading, eval_fold=fold, keep_train_rows=True, output_dir=model / "held_out")
        results = defaultdict(list)
        for result in scored["rows"]:  # a long document or a chat may have several
            results[result["row"]].append(result)
        for location in results.keys() & by_location.keys():
            losses[location], model_of[location] = _loss(results[location], kind), model
    low, high = np.percentile(list(losses.values()), [25, 75])
    fence = max(high + 1.5 * (high - low), _LEAST_LOSS[kind])  # Tukey's, as in a box plot
    suspects = [row for location, row in by_location.items() if losses.get(location, fence) > fence]
    # An opening that several chats share is in every fold's train rows, so no fold can score it.
    openings = {prompt_id for row in train_rows for prompt_id in row.listed.earlier_prompt_ids}
    unscored = [row for row in train_rows if row.listed.location not in losses and row.listed.prompt_id not in openings]
    findings = [Finding(row, UNUSABLE, "the model couldn't score it: see the folds' data reports") for row in unscored]
    for model in sorted(set(model_of.values())):
        own = [row for row in suspects if model_of[row.listed.location] == model]
        for row, preferred in zip(own, _preferred(own, kind, model, reading), strict=True):
            loss = losses[row.listed.location]
            if kind == "pair" or words(preferred) != words(row.answers[0]):
                findings.append(Finding(row, UNLIKELY, _detail(loss, kind), suggestion=preferred, weight=loss))
    return findings, losses


def _kind_of_answer(recipe: Any, rows: list[Row]) -> str:
    if recipe.name == "dpo":
        return "pair"
    if recipe.name == "kto":
        return "thumb"
    if "choices" in rows[0].listed.row:
        return "choice"
    return "label" if has_labels(rows) else "text"


def _loss(results: list[dict[str, Any]], kind: str) -> float:
    if kind == "pair":
        return float(np.logaddexp(0, -_BETA * results[0]["margin"]))
    if kind == "thumb":
        margin = results[0]["gain"] if results[0]["label"] else -results[0]["gain"]
        return float(np.logaddexp(0, -_BETA * margin))
    if kind == "choice":
        return -results[0]["reference_log_prob"]
    total = -sum(result["log_prob"] for result in results)
    # A label is one choice however many tokens it has. A long text is no worse for its length.
    return total if kind == "label" else total / sum(result["tokens"] for result in results)


def _detail(loss: float, kind: str) -> str:
    if kind == "text":
        return f"a model that never saw it has a loss of {loss:.2f} a token"
    return f"a model that never saw it gives this {kind} a probability of {math.exp(-loss):.2g}"


def _preferred(rows: list[Row], kind: str, model: Path, reading: dict[str, Any]) -> list[str]:
    if kind == "pair":
        return [row.answers[1] for row in rows]
    if kind == "thumb":
        return ["(thumbs down)" if row.label else "(thumbs up)" for row in rows]
    if not (rows and rows[0].prompt) or "prompt" not in rows[0].listed.row:  # documents, or token ids
        return [""] * len(rows)
    asking = {name: value for name, value in reading.items() if name in generate.SETTINGS}
    data = [row.listed.columns for row in rows]
    if any("image_files" in turn for row in rows for turn in row.listed.row["prompt"]):  # paths start at the data file
        data = [{"prompt": list(map(_with_paths, row.listed.row["prompt"]))} for row in rows]
        asking = {name: value for name, value in asking.items() if name not in _OF_COLUMNS}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        answers = generate.run(model, **{"max_new_tokens": 128} | asking | {"dataset_name": data})
    return [answer["answer"] or str(answer.get("tool_calls", "")) for answer in answers]


def _with_paths(turn: dict[str, Any]) -> dict[str, Any]:
    images = [file["path"] for file in turn.get("image_files", ())]
    return {"role": turn["role"], "content": turn["content"]} | ({"images": images} if images else {})
