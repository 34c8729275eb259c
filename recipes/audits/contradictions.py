"""Find rows that have the same prompt and disagree about its answer."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from recipes.audits.rows import CONTRADICTING_PAIR, CONTRADICTION, Finding, Row
from recipes.toolkit import gist


def contradicting_answers(group: list[Row]) -> list[Finding]:
    """Return findings for rows of one prompt that have different answers. If most agree, only the others get one."""
    if group[0].label is not None:
        return _contradicting_labels(group)

    counts = Counter(row.answer_words for row in group).most_common()
    if len(counts) == 1:
        return []
    (commonest, highest_count), (second_commonest, second_count) = counts[:2]
    has_majority = highest_count > second_count
    first_row_with = {row.answer_words: row for row in reversed(group)}

    findings = []
    for row in group:
        has_commonest_answer = row.answer_words == commonest
        if has_commonest_answer and has_majority:
            continue
        other = first_row_with[second_commonest if has_commonest_answer else commonest]
        detail = f"the same prompt is also answered: {gist(other.answers[0])}"
        suggestion = other.answers[0] if has_majority else ""
        findings.append(Finding(row, CONTRADICTION, detail, other, suggestion, weight=highest_count))
    return findings


def contradicting_pairs(group: list[Row]) -> Iterator[Finding]:
    """Yield findings for preference pairs of one prompt that go in a circle, such as A over B and B over A."""
    rows_by_preference = defaultdict(list)  # by the chosen and the rejected answer
    for row in group:
        if len(set(row.answer_words)) == 2:
            rows_by_preference[row.answer_words].append(row)

    while circle := _find_circle(rows_by_preference):
        steps = [rows_by_preference.pop(preference) for preference in pairwise(circle)]
        detail = "another pair prefers the other answer" if len(steps) == 2 else f"{len(steps)} pairs go in a circle"
        for position, rows in enumerate(steps):
            previous_row = steps[position - 1][0]
            for row in rows:
                yield Finding(row, CONTRADICTING_PAIR, detail, previous_row, weight=-len(steps))


def _contradicting_labels(group: list[Row]) -> list[Finding]:
    """Return findings for answers that are labelled both good and bad. A label that wins the vote gets none."""
    last_row_with = {(row.answer_words, row.label): row for row in group}
    votes = Counter((row.answer_words, row.label) for row in group)
    findings = []
    for row in group:
        opposite = (row.answer_words, not row.label)
        if votes[opposite] >= votes[row.answer_words, row.label]:
            findings.append(Finding(row, CONTRADICTION, "the same answer has both labels", last_row_with[opposite]))
    return findings


def _find_circle(preferences: Iterable[tuple[str, ...]]) -> list[str]:
    """Return a chain of answers, each preferred to the next, that ends where it began. Return [] if there is none."""
    ranking = graphlib.TopologicalSorter[str]()
    for chosen, rejected in preferences:
        ranking.add(rejected, chosen)
    try:
        ranking.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []
