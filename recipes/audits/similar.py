"""Rows that nearly repeat an earlier one. MinHash finds the candidates, so no row is compared with all others."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from rensa import RMinHash, RMinHashLSH

from recipes.audits.rows import Row

SIMILAR = 0.7  # the share of word pairs that two texts have in common
_HASHES, _BANDS = 64, 16  # 99% of the texts that are that similar become candidates
_MOST_CANDIDATES = 20
_LEAST_PAIRS = 5
_MOST_EDITED_PAIRS = 8  # two changed words
_SAMPLE = 2000


def near_duplicates(rows: list[Row]) -> Iterator[tuple[Row, Row, float]]:
    """Each with the earlier row and their similarity. Within a split, the answers must be similar too."""
    template, index = _template(rows), RMinHashLSH(SIMILAR, _HASHES, _BANDS)

    def parts(row: Row) -> list[set[str]]:
        answers = row.plain_answers if row.prompt else row.plain_answers[1:]
        return [_pairs(row.prompt_words) - template, *map(_pairs, answers)]

    for number, row in enumerate(rows):
        own = parts(row)
        pairs = own[0] if len(own[0]) >= _LEAST_PAIRS else set().union(*own) - template
        if len(pairs) < _LEAST_PAIRS:
            continue
        signature = RMinHash(_HASHES, 0)
        signature.update(list(pairs))
        candidates = sorted(index.query(signature))
        scores = [
            (_similarity(own, parts(rows[other]), rows[other].listed.split != row.listed.split), -other)
            for other in candidates[:_MOST_CANDIDATES]
            if (rows[other].context, rows[other].label) == (row.context, row.label)
        ]
        similarity, other = max(scores, default=(0, 0))
        if similarity >= SIMILAR:
            yield row, rows[-other], similarity
        elif len(candidates) < _MOST_CANDIDATES:  # so that many rows about one passage don't slow each search down
            index.insert(number, signature)


def _template(rows: list[Row]) -> set[str]:
    """Word pairs that many prompts have, such as an instruction's, make no two of them alike."""
    questions = {row.prompt_words for row in rows[:: len(rows) // _SAMPLE + 1]}
    counts = Counter(pair for question in questions for pair in _pairs(question))
    return {pair for pair, count in counts.items() if count >= max(8, len(questions) / 10)}


def _pairs(text: str) -> set[str]:
    return set(map(" ".join, pairwise(["", *text.split(), ""])))


def _similarity(first: list[set[str]], second: list[set[str]], is_across_splits: bool) -> float:
    shares = [len(one & other) / max(len(one | other), 1) for one, other in zip(first, second, strict=False)]
    if is_across_splits and len(first[0]) >= _LEAST_PAIRS:
        return shares[0]
    if len(first) == 3 and shares[0] == 1:  # a prompt's pairs compare its answers, which are often much alike
        return 0
    # Equal labels say little, so two questions about one passage would pass for one.
    is_label = len(first) == 2 and len(first[1]) < _LEAST_PAIRS
    return 0 if is_label and len(first[0] ^ second[0]) > _MOST_EDITED_PAIRS else min(shares)
