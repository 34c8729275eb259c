"""One model's results on each row of a data set, and the figures that they add up to."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from recipes.data.encoders import (
    AnswerEncoder,
    DocumentEncoder,
    Encoder,
    PairEncoder,
    ScoredPairEncoder,
    prompt_and_answer,
    reference_answer,
)
from recipes.data.prepare import all_kept_rows
from recipes.data.report import RowCounts
from recipes.data.rows import Example, Record
from recipes.data.selection import Selection, select
from recipes.inference.saved_model import SavedModel
from recipes.intervals import Estimate, ratio, share
from trainers.generation import generate_answers, is_exact_match
from trainers.runtime.errors import Refusal

Result = dict[str, Any]


@dataclass
class Rows:
    source: str
    tally: RowCounts
    records: list[Record]
    results: list[Result]  # for each record: its place and its prompt's key, then what is measured
    examples: list[Example]
    is_documents: bool = False


def read_rows(subject: SavedModel) -> Rows:
    """The eval rows if there are any, and otherwise the data set itself, tokenised for this model."""

    def selection(pairs: bool) -> Selection:
        args = subject.data
        # Strings are templated, or not, as they were in training.
        trained_as = subject.about.get("prompt_format") if args.chat_template == "auto" else None
        choice = {"chat": "tokenizer", "question": "messages"}.get(trained_as or "")
        train, held = select(args, subject.recogniser(pairs, choice), subject.use.seed, args.cache_dir, True)
        if not (chosen := held or train):
            raise Refusal("Name the data with --dataset_name.")
        limit = min(filter(None, (args.max_eval_samples, chosen.limit, 50 * args.sanity_check)), default=None)
        return dataclasses.replace(chosen, limit=limit)

    def first_example(rows: Selection) -> Example | None:
        start = dataclasses.replace(rows, limit=100).items(set())
        return next((item.example for item in start if isinstance(item.example, Example)), None)

    rows = selection(pairs=True)
    kind: type[Encoder] = ScoredPairEncoder if subject.origin.is_reward_model else PairEncoder
    if kind is PairEncoder and first_example(rows) is None:
        first = first_example(rows := selection(pairs=False))
        kind = DocumentEncoder if first and not first.prompt and not first.is_tokenised else AnswerEncoder
    encoder, read = subject.encoder(kind), Rows(rows.label, RowCounts(), [], [], [], kind is DocumentEncoder)
    for place, example, record in all_kept_rows(rows, encoder, read.tally, subject.data.skip_bad_rows):
        for block in encoder.assemble([record]):  # each document by itself, so that it is one unit of the intervals
            read.records.append(block)
            read.results.append({"row": place, "prompt_key": example.prompt_key()})
            read.examples.append(example)
    read.tally.examples = len(read.records)
    read.tally.check("eval", subject.data.max_dropped_fraction)
    return read


def score_rows(subject: SavedModel, rows: Rows) -> None:
    records = rows.records
    if "labels" in records[0]:
        sums = subject.scorer.token_sums([r["input_ids"] for r in records], [r["labels"] for r in records])
        for result, own in zip(rows.results, sums, strict=True):
            result |= own
        return
    sides = _sides(subject, records)
    for result, record, (chosen, rejected) in zip(rows.results, records, sides, strict=True):
        result["chosen_is_longer"] = (1 + _sign(len(record["chosen_ids"]) - len(record["rejected_ids"]))) / 2
        if subject.origin.is_reward_model:
            result |= {"chosen_score": chosen, "rejected_score": rejected, "margin": chosen - rejected}
        else:
            result |= chosen | {"rejected_log_prob": rejected["log_prob"]}


def add_reference(reference: SavedModel, rows: Rows) -> None:
    """DPO's margin: how much more the model prefers the chosen side than its reference does."""
    for result, (chosen, rejected) in zip(rows.results, _sides(reference, rows.records), strict=True):
        result |= {"reference_log_prob": chosen["log_prob"], "reference_rejected_log_prob": rejected["log_prob"]}
        result["margin"] = (result["log_prob"] - chosen["log_prob"]) - (
            result["rejected_log_prob"] - rejected["log_prob"]
        )


def add_answers(subject: SavedModel, rows: Rows) -> None:
    prompts = [prompt_and_answer(record)[0] for record in rows.records]
    use = subject.use
    answers = generate_answers(
        subject.model, subject.tokenizer, prompts, use.max_new_tokens, use.per_device_eval_batch_size
    )
    for result, example, record, answer in zip(rows.results, rows.examples, rows.records, answers, strict=True):
        reference = reference_answer(example, record, subject.tokenizer)
        result |= {"answer": answer, "exact_match": is_exact_match(answer, reference)}


def figures(results: list[Result], seed: int) -> dict[str, Estimate]:
    def column(name: str) -> list[Any]:
        return [result[name] for result in results]

    prompts, found = column("prompt_key"), {}
    if "tokens" in results[0]:
        value, low, high = ratio(column("log_prob"), column("tokens"), prompts, seed)
        found["perplexity"] = Estimate(math.exp(-value), math.exp(-high), math.exp(-low))
        found["token_accuracy"] = ratio(column("correct_tokens"), column("tokens"), prompts, seed)
        found["entropy"] = ratio(column("entropy"), column("tokens"), prompts, seed)
    if "margin" in results[0]:
        found["preference_accuracy"] = share([margin > 0 for margin in column("margin")], prompts, seed)
    if "rejected_log_prob" in results[0]:
        found["chosen_is_likelier"] = share([r["log_prob"] > r["rejected_log_prob"] for r in results], prompts, seed)
    for name in ("chosen_is_longer", "exact_match"):
        if name in results[0]:
            found[name] = share(column(name), prompts, seed)
    return found


def _sides(subject: SavedModel, records: list[Record]) -> list[tuple[Any, Any]]:
    """Each pair's two results. Its sides are neighbours in a batch, so their prompt is computed once."""
    sides = [(record["prompt_ids"], record[name]) for record in records for name in ("chosen_ids", "rejected_ids")]
    ids = [prompt + answer for prompt, answer in sides]
    values: list[Any]
    if subject.origin.is_reward_model:
        values = subject.scorer.rewards(ids)
    else:
        values = subject.scorer.token_sums(ids, [[-100] * len(prompt) + answer for prompt, answer in sides])
    return list(zip(values[::2], values[1::2], strict=True))


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
