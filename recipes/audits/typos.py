"""Find misspelt labels: rare ones that are one or two edits away from a much more common one."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from rapidfuzz import process
from rapidfuzz.distance import OSA

from recipes.audits.rows import MOST_LABELS, TYPO, Finding, Row

_LONGEST_LABEL = 60  # characters
_LEAST_ROWS_OF_COMMON_LABEL = 5
_TIMES_MORE_COMMON = 5
_NUMBER = re.compile(r"^-?\d+|\d+")
_SEPARATOR_INSIDE_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")


def label_typos(rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each row whose answer, or a field of whose JSON answer, looks like a misspelt label."""
    rows_by_field_and_label: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for field, label in _labels_in_answer(row).items():
            rows_by_field_and_label[field][label].append(row)
    for rows_by_label in rows_by_field_and_label.values():
        yield from _typos_in_field(rows_by_label)


def _typos_in_field(rows_by_label: dict[str, list[Row]]) -> Iterator[Finding]:
    """Yield a finding for each row whose label looks like a misspelling of a much more common label."""
    counts = {label: len(rows) for label, rows in rows_by_label.items()}
    commonest_first = sorted(counts, key=lambda label: -counts[label])[:MOST_LABELS]
    common_labels = [label for label in commonest_first if counts[label] >= _LEAST_ROWS_OF_COMMON_LABEL]
    is_free_text = sum(counts[label] for label in common_labels) < sum(counts.values()) / 2
    if is_free_text:
        return

    common_spellings = [_simplified(label) for label in common_labels]
    for label, rows in rows_by_label.items():
        for index in _close_spellings(label, common_spellings):
            meant = common_labels[index]
            has_same_numbers = _NUMBER.findall(meant) == _NUMBER.findall(label)  # "level 1" is no typo of "level 2".
            if has_same_numbers and counts[meant] >= _TIMES_MORE_COMMON * len(rows):
                detail = f"{len(rows):,} rows have {label}, and {counts[meant]:,} have {meant}"
                for row in rows:
                    yield Finding(row, TYPO, detail, rows_by_label[meant][0], meant, weight=-len(rows))
                break


def _close_spellings(label: str, spellings: list[str]) -> Iterator[int]:
    """Yield the indices of the `spellings` that a label could be a typo of, the closest first."""
    if len(label) < 3:
        most_edits = 0
    elif len(label) < 8:
        most_edits = 1
    else:
        most_edits = 2
    simplified = _simplified(label)
    for spelling, edits, index in process.extract(simplified, spellings, scorer=OSA.distance, score_cutoff=most_edits):
        has_other_prefix = edits == 2 and spelling[0] != simplified[0]  # such as "invalid" and "valid"
        if not has_other_prefix:
            yield index


def _labels_in_answer(row: Row) -> dict[str, str]:
    """Return the short texts in a row's answer: the fields of a JSON object, or the answer itself under the name ""."""
    if not row.prompt or len(row.answers) != 1:
        return {}
    answer = row.answers[0].strip()
    fields = {"": answer}
    if answer.startswith("{"):
        try:
            fields = json.loads(answer)
        except (ValueError, RecursionError):
            return {}
    return {name: text for name, text in fields.items() if isinstance(text, str) and len(text) <= _LONGEST_LABEL}


def _simplified(label: str) -> str:
    """Return a label in lower case, without a final full stop or the spaces, hyphens and underscores between words."""
    return _SEPARATOR_INSIDE_WORDS.sub("", label.casefold()).rstrip(".")
