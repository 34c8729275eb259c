"""What the page shows of a classifier: each row's labels, the confusion matrix's counts, and accuracy by threshold.

These are worked out from all rows, even if the page holds only some of them.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from recipes.evaluation.labels import WHOLE_ANSWER, Pair, labelled, likeliest_label, may_have_labels, pairs_by_report
from recipes.evaluation.metrics import Entry, Result, column

# The values that the page offers for --min_probability. A trained classifier has most of its rows above 0.99.
THRESHOLDS = (*(percent / 100 for percent in range(100)), 0.995, 0.998, 0.999, 0.9995, 0.9999)


class Threshold(NamedTuple):
    """What --min_probability would do at one value."""

    min_probability: float
    labelled: int  # the rows whose probability is at least that
    right: int  # those of them that get their right label


class Classified(NamedTuple):
    """One model's labels. There are several reports if its answers are JSON objects, with labels in their fields."""

    pairs_by_result: dict[int, dict[str, Pair]]  # the right and given label by report, for the `id` of each result
    counts: dict[str, Counter[Pair]]  # by report
    thresholds: list[Threshold]  # empty if the model gives no probabilities


def classify(entry: Entry, results: list[Result]) -> Classified | None:
    """Return the right and the predicted label of each of a model's results, with their counts and thresholds.

    `entry` is the model's part of evaluation.json. Return None if `evaluate` didn't treat the task as a classification.
    """
    rows = may_have_labels(results)
    if not (entry.get("labels") and rows):
        return None
    known = entry.get("known_labels", ())
    references = column(rows, "reference")
    answers = column(rows, "answer")
    reports = pairs_by_report(answers, references, known)

    pairs_by_result: dict[int, dict[str, Pair]] = {}
    for report, pairs in reports.items():
        for index, pair in pairs.items():
            pairs_by_result.setdefault(id(rows[index]), {})[report] = pair
    counts = {report: Counter(pairs.values()) for report, pairs in reports.items()}

    thresholds = []
    if WHOLE_ANSWER in reports and all(result.get("probability") is not None for result in rows):
        likeliest_pairs = list(reports[WHOLE_ANSWER].values())
        likeliest_labels = [likeliest_label(result) for result in rows]
        if likeliest_labels != answers:
            likeliest_pairs = labelled(likeliest_labels, references, known)
        thresholds = _thresholds(column(rows, "probability"), likeliest_pairs)
    return Classified(pairs_by_result, counts, thresholds)


def _thresholds(probabilities: list[float], pairs: list[Pair]) -> list[Threshold]:
    """Return the outcome of each of `THRESHOLDS` at which any row still gets a label."""
    probability = np.array(probabilities)
    is_right = np.array([right == given for right, given in pairs])
    thresholds = []
    for least in THRESHOLDS:
        is_labelled = probability >= least
        if is_labelled.any():
            thresholds.append(Threshold(least, int(is_labelled.sum()), int(is_right[is_labelled].sum())))
    return thresholds
