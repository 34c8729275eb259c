"""What is wrong with rows, as far as that shows without a model."""

import graphlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from rapidfuzz import process
from rapidfuzz.distance import OSA

from recipes.audits.rows import Finding, Row
from recipes.audits.similar import near_duplicates
from recipes.toolkit import gist

UNUSABLE, CONTRADICTION, CONTRADICTING_PAIR = "unusable", "contradicting answers", "contradicting pairs"
TYPO, IN_TRAIN, UNLIKELY = "label typo", "eval row in train", "unlikely answer"
DUPLICATE, NEAR_DUPLICATE, LENGTH = "duplicate", "near duplicate", "explained by length"
WORST_FIRST = (UNUSABLE, CONTRADICTION, CONTRADICTING_PAIR, TYPO, IN_TRAIN, UNLIKELY, DUPLICATE, NEAR_DUPLICATE, LENGTH)
_LONGEST_LABEL, _MOST_LABELS = 60, 1000
_NUMBER = re.compile(r"^-?\d+|\d+")  # labels that differ in one are different labels


def check(rows: list[Row]) -> tuple[list[Finding], list[str]]:
    """The findings, and remarks on the whole data set. Train rows come before eval rows."""
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[row.listed.prompt_id].append(row)
    findings = [*_repeats(rows), *_typos(rows)]
    groups = [group for group in by_prompt.values() if len(group) > 1 and group[0].prompt]
    if rows and len(rows[0].answers) == 2:
        findings += [finding for group in groups for finding in _cycles(group)]
        by_length, remarks = _length(rows)
        return findings + by_length, remarks
    differing = [found for found in map(_contradictions, groups) if found]
    if rows and rows[0].label is None and len(differing) >= max(10, len(by_prompt) / 2) and not has_labels(rows):
        return findings, [f"{len(differing):,} prompts have several answers. That is the rule here, so none is listed."]
    return findings + [finding for found in differing for finding in found], []


def has_labels(rows: list[Row]) -> bool:
    """Whether the answers are a small set."""
    answers = Counter(row.answers for row in rows)
    return len(answers) <= min(_MOST_LABELS, len(rows) / 3) and all(len(one) == 1 for one in answers)


def _repeats(rows: list[Row]) -> Iterator[Finding]:
    """Yield the eval rows that are in the train data, and the rows that repeat an earlier one, exactly or nearly."""
    leaks = list(_leaks(rows))
    yield from leaks
    leaked = {id(finding.row) for finding in leaks}
    first: dict[tuple, Row] = {}
    for row in rows:
        if id(row) in leaked:
            continue
        other = first.setdefault((row.context, row.prompt_words, row.plain_answers, row.label), row)
        if other is not row and row.listed.row == other.listed.row:
            yield Finding(row, DUPLICATE, "the same as an earlier row", other)
        elif other is not row:
            yield Finding(row, NEAR_DUPLICATE, "its prompt and answer have the same words", other, weight=2)
    for row, other, similarity in near_duplicates(list(first.values())):
        problem = NEAR_DUPLICATE if row.listed.split == other.listed.split else IN_TRAIN
        yield Finding(row, problem, f"{similarity:.0%} of their word pairs are the same", other, weight=similarity)


def _leaks(rows: list[Row]) -> Iterator[Finding]:
    by_prompt: dict[int, Row] = {}
    by_words: dict[tuple, Row] = {}
    for row in rows:
        # With the same answers, another system prompt doesn't make it another row.
        wordings = [(row.context, row.prompt_words), (row.prompt_words, row.plain_answers)]
        if row.listed.split == "train":
            for prompt_id in (row.listed.prompt_id, *row.listed.earlier_prompt_ids):
                by_prompt.setdefault(prompt_id, row)
            for wording in wordings:
                by_words.setdefault(wording, row)
            continue
        same_words = [by_words[wording] for wording in wordings if wording in by_words]
        if row.listed.prompt_id in by_prompt:
            yield Finding(row, IN_TRAIN, "a train row has the same prompt", by_prompt[row.listed.prompt_id], weight=2)
        elif same_words:
            yield Finding(row, IN_TRAIN, "a train row's prompt has the same words", same_words[0], weight=2)


def _contradictions(group: list[Row]) -> list[Finding]:
    """Of rows with one prompt. Where most of them agree, only the others."""
    if group[0].label is not None:
        rows = {(row.plain_answers, row.label): row for row in group}
        votes = Counter((row.plain_answers, row.label) for row in group)
        return [
            Finding(row, CONTRADICTION, "the same answer has both labels", rows[row.plain_answers, not row.label])
            for row in group
            if votes[row.plain_answers, not row.label] >= votes[row.plain_answers, row.label]
        ]
    counts = Counter(row.plain_answers for row in group).most_common()
    if len(counts) == 1:
        return []
    rows_of = {row.plain_answers: row for row in reversed(group)}
    (commonest, most), (second, runner_up) = counts[:2]
    findings = []
    for row in group:
        if row.plain_answers != commonest or most == runner_up:
            other = rows_of[second if row.plain_answers == commonest else commonest]
            detail = f"the same prompt is also answered: {gist(other.answers[0])}"
            findings.append(
                Finding(row, CONTRADICTION, detail, other, other.answers[0] if most > runner_up else "", most)
            )
    return findings


def _cycles(group: list[Row]) -> Iterator[Finding]:
    """Pairs of one prompt that no ranking of its answers agrees with."""
    rows_of = defaultdict(list)
    for row in group:
        if len(set(row.plain_answers)) == 2:
            rows_of[row.plain_answers].append(row)
    while True:
        ranking = graphlib.TopologicalSorter[str]()
        for chosen, rejected in rows_of:
            ranking.add(rejected, chosen)
        try:
            return ranking.prepare()
        except graphlib.CycleError as error:
            answers = error.args[1]
        cycle = [rows_of.pop(pair) for pair in pairwise(answers)]
        detail = "another pair prefers the other answer" if len(cycle) == 2 else f"{len(cycle)} pairs go in a circle"
        for place, rows in enumerate(cycle):
            yield from (
                Finding(row, CONTRADICTING_PAIR, detail, cycle[place - 1][0], weight=-len(cycle)) for row in rows
            )


def _typos(rows: list[Row]) -> Iterator[Finding]:
    """An answer, or a field of one in JSON, that is an edit or two from one that is at least five times as common."""
    by_field: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for field, label in _labels(row).items():
            by_field[field][label].append(row)
    for rows_of in by_field.values():
        common = sorted(rows_of, key=lambda label: -len(rows_of[label]))[:_MOST_LABELS]
        common = [label for label in common if len(rows_of[label]) >= 5]
        if sum(len(rows_of[label]) for label in common) < sum(map(len, rows_of.values())) / 2:
            continue  # free text
        keys = list(map(_letters, common))
        for label, own in rows_of.items():
            edits = 0 if len(label) < 3 else 1 if len(label) < 8 else 2
            for key, distance, index in process.extract(_letters(label), keys, scorer=OSA.distance, score_cutoff=edits):
                meant = common[index]
                if distance == 2 and key[0] != _letters(label)[0]:  # such as "invalid" and "valid"
                    continue
                if len(rows_of[meant]) >= 5 * len(own) and _NUMBER.findall(meant) == _NUMBER.findall(label):
                    detail = f"{len(own):,} rows have {label}, and {len(rows_of[meant]):,} have {meant}"
                    yield from (Finding(row, TYPO, detail, rows_of[meant][0], meant, -len(own)) for row in own)
                    break


def _labels(row: Row) -> dict[str, str]:
    if not row.prompt or len(row.answers) != 1:
        return {}
    fields = {"": row.answers[0].strip()}
    if fields[""].startswith("{"):
        try:
            fields = json.loads(fields[""])
        except (ValueError, RecursionError):
            return {}
    return {name: text for name, text in fields.items() if isinstance(text, str) and len(text) <= _LONGEST_LABEL}


def _letters(label: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", label.casefold()).rstrip(".")


def _length(rows: list[Row]) -> tuple[list[Finding], list[str]]:
    """Only where length predicts the preferences as a whole: in any fair set, the longer answer wins half the time."""
    ratios = [(max(len(row.answers[0]), 1) / max(len(row.answers[1]), 1), row) for row in rows]
    unequal = [ratio > 1 for ratio, _ in ratios if ratio != 1]
    if not unequal:
        return [], []
    share = sum(unequal) / len(unequal)
    side, share = ("longer", share) if share >= 0.5 else ("shorter", 1 - share)
    remark = f"The {side} answer is chosen in {share:.0%} of the {len(unequal):,} pairs whose answers differ in length."
    if share < 0.65 or (share - 0.5) * len(unequal) ** 0.5 < 1.3:  # the second is a sign test at 1%
        return [], [remark]
    factors = ((ratio if side == "longer" else 1 / ratio, row) for ratio, row in ratios)
    findings = [
        Finding(row, LENGTH, f"the chosen answer is {factor:.1f} times {side}", weight=factor)
        for factor, row in factors
        if factor >= 1.5
    ]
    return findings, [f"{remark} A model can learn that in place of what you prefer."]
