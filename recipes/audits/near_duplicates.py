"""Find rows that nearly repeat an earlier one.

Texts are compared by their sets of adjacent word pairs. MinHash finds the candidates, so that no row has to be compared
with all others.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from rensa import RMinHash, RMinHashLSH

from recipes.audits.rows import Row

_SIMILAR = 0.7  # the share of their word pairs that two texts must have in common
# With these, 99% of the texts that are that similar become candidates.
_HASHES = 64
_BANDS = 16
_MOST_CANDIDATES = 20
_LEAST_PAIRS = 5  # A text with fewer word pairs is too short to be told from others.
_MOST_EDITED_PAIRS = 8  # Changing two words removes four pairs and adds four.
_SAMPLE_SIZE = 2000

WordPairs = set[str]


def near_duplicates(rows: list[Row]) -> Iterator[tuple[Row, Row, float]]:
    """Yield each such row with the most similar earlier row, and their similarity from 0 to 1."""
    boilerplate = _boilerplate(rows)
    index = RMinHashLSH(_SIMILAR, _HASHES, _BANDS)

    for number, row in enumerate(rows):
        parts = _word_pairs_of_parts(row, boilerplate)
        signature = _signature(parts, boilerplate)
        if signature is None:
            continue
        candidates = sorted(index.query(signature))

        best_similarity = 0.0
        most_similar = row
        for other in (rows[other_number] for other_number in candidates[:_MOST_CANDIDATES]):
            if other.context != row.context or other.label != row.label:
                continue
            is_across_splits = other.listed.split != row.listed.split
            similarity = _similarity(parts, _word_pairs_of_parts(other, boilerplate), is_across_splits)
            if similarity > best_similarity:
                best_similarity = similarity
                most_similar = other

        if best_similarity >= _SIMILAR:
            yield row, most_similar, best_similarity
        elif len(candidates) < _MOST_CANDIDATES:  # Many rows about one passage would slow every search down.
            index.insert(number, signature)


def rows_near_eval_rows(rows: list[Row], eval_rows: list[Row]) -> Iterator[Row]:
    """Yield each train row in `rows` that nearly repeats one of `eval_rows`. `near_duplicates` finds only the best."""
    boilerplate = _boilerplate(rows)
    eval_parts = [_word_pairs_of_parts(row, boilerplate) for row in eval_rows]
    index = RMinHashLSH(_SIMILAR, _HASHES, _BANDS)
    for number, parts in enumerate(eval_parts):
        signature = _signature(parts, boilerplate)
        if signature is not None:
            index.insert(number, signature)

    for row in rows:
        parts = _word_pairs_of_parts(row, boilerplate)
        signature = _signature(parts, boilerplate)
        if row.listed.split != "train" or signature is None:
            continue
        for number in sorted(index.query(signature))[:_MOST_CANDIDATES]:
            is_comparable = eval_rows[number].context == row.context and eval_rows[number].label == row.label
            if is_comparable and _similarity(eval_parts[number], parts, is_across_splits=True) >= _SIMILAR:
                yield row
                break


def _signature(parts: list[WordPairs], boilerplate: WordPairs) -> RMinHash | None:
    """Return the hash by which a row with these word pairs is looked up, or None if the row is too short."""
    # A row is looked up by its prompt, or if that is very short, by its prompt and answers together.
    lookup_pairs = parts[0] if len(parts[0]) >= _LEAST_PAIRS else set().union(*parts) - boilerplate
    if len(lookup_pairs) < _LEAST_PAIRS:
        return None
    signature = RMinHash(_HASHES, 0)
    signature.update(list(lookup_pairs))
    return signature


def _boilerplate(rows: list[Row]) -> WordPairs:
    """Return the word pairs that many prompts have, such as an instruction's. They don't make two prompts alike."""
    step = len(rows) // _SAMPLE_SIZE + 1
    prompts = {row.prompt_words for row in rows[::step]}
    counts = Counter(pair for prompt in prompts for pair in _word_pairs(prompt))
    return {pair for pair, count in counts.items() if count >= max(8, len(prompts) / 10)}


def _word_pairs(text: str) -> WordPairs:
    """Return the pairs of adjacent words in a text. Its first and last word also make a pair with nothing."""
    return set(map(" ".join, pairwise(["", *text.split(), ""])))


def _word_pairs_of_parts(row: Row, boilerplate: WordPairs) -> list[WordPairs]:
    """Return the word pairs of a row's prompt, followed by those of each answer. A document counts as a prompt."""
    answers = row.answer_words if row.prompt else row.answer_words[1:]
    return [_word_pairs(row.prompt_words) - boilerplate, *map(_word_pairs, answers)]


def _similarity(first: list[WordPairs], second: list[WordPairs], is_across_splits: bool) -> float:
    """Return how similar two rows are, from 0 to 1, given the word pairs of each one's prompt and answers."""
    similarities = [len(one & other) / max(len(one | other), 1) for one, other in zip(first, second, strict=False)]
    prompt_pairs, *answer_pairs = first

    if is_across_splits and len(prompt_pairs) >= _LEAST_PAIRS:  # A similar prompt is a leak, whatever its answer.
        return similarities[0]
    if len(answer_pairs) == 2 and similarities[0] == 1:  # Preference pairs for one prompt often have similar answers.
        return 0
    # Equal labels say little. Two different questions about one long passage must not count as the same row.
    answer_is_label = len(answer_pairs) == 1 and len(answer_pairs[0]) < _LEAST_PAIRS
    if answer_is_label and len(prompt_pairs ^ second[0]) > _MOST_EDITED_PAIRS:
        return 0
    return min(similarities)
