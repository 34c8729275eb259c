"""Find rows that repeat an earlier one, and eval rows that are also in the train data."""

from collections.abc import Iterator

from recipes.audits.near_duplicates import near_duplicates
from recipes.audits.rows import DUPLICATE, IN_TRAIN, NEAR_DUPLICATE, Finding, Row

_EXACT_MATCH_WEIGHT = 2  # above any similarity, so that exact matches are listed first


def repeated_rows(rows: list[Row]) -> Iterator[Finding]:
    """Yield the leaks, then the exact duplicates, then the near duplicates. Each row is reported at most once."""
    leaks = list(_leaks(rows))
    yield from leaks
    leaked_rows = {id(finding.row) for finding in leaks}

    first_by_words: dict[tuple, Row] = {}
    for row in rows:
        if id(row) in leaked_rows:
            continue
        first = first_by_words.setdefault((row.context, row.prompt_words, row.answer_words, row.label), row)
        if first is row:
            continue
        if row.listed.row == first.listed.row:
            yield Finding(row, DUPLICATE, "the same as an earlier row", first)
        else:
            detail = "its prompt and answer have the same words as an earlier row's"
            yield Finding(row, NEAR_DUPLICATE, detail, first, weight=_EXACT_MATCH_WEIGHT)

    for row, earlier, similarity in near_duplicates(list(first_by_words.values())):
        problem = NEAR_DUPLICATE if row.listed.split == earlier.listed.split else IN_TRAIN
        yield Finding(row, problem, f"{similarity:.0%} of their word pairs are the same", earlier, weight=similarity)


def _leaks(rows: list[Row]) -> Iterator[Finding]:
    """Yield each eval row whose prompt a train row has too. All train rows must come before the eval rows."""
    train_by_prompt: dict[int, Row] = {}
    train_by_words: dict[tuple, Row] = {}
    for row in rows:
        # If the answers are the same too, a different system prompt doesn't make it a different row.
        word_keys = [(row.context, row.prompt_words), (row.prompt_words, row.answer_words)]

        if row.listed.split == "train":
            for prompt_id in (row.listed.prompt_id, *row.listed.earlier_prompt_ids):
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
