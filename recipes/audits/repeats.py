"""Find rows that repeat an earlier one, and eval rows that are also in the train data."""

import json
from collections.abc import Iterator
from typing import Any

from recipes.audits.near_duplicates import near_duplicates, rows_near_eval_rows
from recipes.audits.rows import DUPLICATE, IN_TRAIN, NEAR_DUPLICATE, Finding, Row

_EXACT_MATCH_WEIGHT = 2  # above any similarity, so that exact matches are listed first


def repeated_rows(rows: list[Row]) -> Iterator[Finding]:
    """Yield the leaks, then the exact duplicates, then the near duplicates. Each row is reported at most once."""
    leaks = list(_leaks(rows))
    yield from leaks
    leaked_rows = {id(finding.row) for finding in leaks}

    first_by_words: dict[tuple, Row] = {}
    variants: dict[str, Row] = {}  # the rows that have an earlier row's words but not its exact text, by their text
    for row in rows:
        if id(row) in leaked_rows:
            continue
        first = first_by_words.setdefault((row.context, row.prompt_words, row.answer_words, row.label), row)
        if first is row:
            continue
        same = first if row.listed.row == first.listed.row else variants.setdefault(exact_text(row.listed.row), row)
        if same is not row:
            yield Finding(row, DUPLICATE, "the same as an earlier row", same)
        else:
            detail = "its prompt and answer have the same words as an earlier row's"
            yield Finding(row, NEAR_DUPLICATE, detail, first, weight=_EXACT_MATCH_WEIGHT)

    for row, earlier, similarity in near_duplicates(list(first_by_words.values())):
        problem = NEAR_DUPLICATE if row.listed.split == earlier.listed.split else IN_TRAIN
        yield Finding(row, problem, f"{similarity:.0%} of their word pairs are the same", earlier, weight=similarity)


def train_rows_that_leak(rows: list[Row]) -> list[Row]:
    """Return all train rows that give an eval row away, so that `repeated_rows` finds no leak among the others."""
    leaking_rows: list[Row] = []
    # Which wording counts as boilerplate depends on the rows, so removing some can bring another leak to light.
    while leaks := [finding for finding in repeated_rows(rows) if finding.problem == IN_TRAIN]:
        eval_rows = [finding.row for finding in leaks]
        eval_prompts = {row.listed.prompt_id for row in eval_rows}
        eval_words = {key for row in eval_rows for key in _word_keys(row)}

        found = {id(finding.other) for finding in leaks}
        found |= {id(row) for row in rows_near_eval_rows(rows, eval_rows)}
        for row in rows:
            gives_prompt_away = eval_prompts.intersection(_prompt_ids(row)) or eval_words.intersection(_word_keys(row))
            if row.listed.split == "train" and gives_prompt_away:
                found.add(id(row))
        leaking_rows += [row for row in rows if id(row) in found]
        rows = [row for row in rows if id(row) not in found]
    return leaking_rows


def exact_text(fields: dict[str, Any]) -> str:
    """Return a text that is equal for rows with equal fields."""
    return json.dumps(fields, sort_keys=True, default=str)


def _leaks(rows: list[Row]) -> Iterator[Finding]:
    """Yield each eval row whose prompt a train row has too. All train rows must come before the eval rows."""
    train_by_prompt: dict[int, Row] = {}
    train_by_words: dict[tuple, Row] = {}
    for row in rows:
        word_keys = _word_keys(row)
        if row.listed.split == "train":
            for prompt_id in _prompt_ids(row):
                train_by_prompt.setdefault(prompt_id, row)
            for key in word_keys:
                train_by_words.setdefault(key, row)
            continue

        same_prompt = train_by_prompt.get(row.listed.prompt_id)
        same_words = [train_by_words[key] for key in word_keys if key in train_by_words]
        if same_prompt:
            yield Finding(row, IN_TRAIN, "a train row has the same prompt", same_prompt, weight=_EXACT_MATCH_WEIGHT)
        elif same_words:
            detail = "a train row's prompt has the same words"
            yield Finding(row, IN_TRAIN, detail, same_words[0], weight=_EXACT_MATCH_WEIGHT)


def _prompt_ids(row: Row) -> list[int]:
    """Return the hashes of all prompts that training on the row shows a model."""
    return [row.listed.prompt_id, *row.listed.earlier_prompt_ids]


def _word_keys(row: Row) -> list[tuple]:
    """Return two keys, either of which makes a leak if a train row and an eval row share it."""
    # If the answers are the same too, a different system prompt doesn't make it a different row.
    return [(row.context, row.prompt_words), (row.prompt_words, row.answer_words)]
