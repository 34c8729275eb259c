"""Report on a classification task: how well each label is recognised, and which labels are confused.

A label's *accuracy* is the share of its rows that were given that label (its recall). Its *F1* also falls when other
rows are wrongly given the label: it is 2 * hits / (rows that have the label + rows that were given it). *Macro-F1* is
the mean of the labels' F1, so a rare label counts as much as a common one.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.data.label_like import looks_like_class_labels
from recipes.evaluation.intervals import Estimate, share_from_jackknife
from recipes.evaluation.metrics import Result
from recipes.inference.answers import Answer
from recipes.inference.labels import LabelSet
from recipes.scoring.json_values import json_fields
from trainers.runtime.console import table

Pair = tuple[str, str]  # a row's right label, and the one that the model gave
Report = dict[str, Any]  # as evaluation.json stores it

_MOST_LABELS_SHOWN = 30  # With more labels than this, only the worst are shown.
_WORST_LABELS_SHOWN = 10
_CONFUSIONS_SHOWN = 5
WHOLE_ANSWER = "answer"  # the name of the report, unless there is one for each JSON field
NO_LABEL = "(no label)"  # stands for any answer that is not one of the labels
_MOST_CONFIDENT_SHARES = {"half": 0.5, "nine tenths": 0.9}  # by their keys in evaluation.json


# From answers to labels.


def may_have_labels(results: list[Result]) -> list[Result]:
    """Return the results that have an answer, and a reference which could be its right label."""
    return [result for result in results if "missing" not in result and result.get("reference", "").strip()]


def pairs_by_report(
    answers: Sequence[str], references: Sequence[str], known: Sequence[str] = ()
) -> dict[str, dict[int, Pair]]:
    """Return the right and the given label by each row's index: for the whole answer, or for each field of JSON."""
    json_references = [json_fields(Answer.from_text(reference).content) for reference in references]
    if not known and all(json_references):
        return _pairs_by_field(answers, json_references)
    pairs = labelled(answers, references, known)
    return {WHOLE_ANSWER: dict(enumerate(pairs))} if pairs else {}


def likeliest_label(result: Result) -> str:
    """Return the label that a result's probability is for, even if --min_probability has left its answer empty."""
    return result.get("unsure_label") or result["answer"]


def labelled(answers: Sequence[str], references: Sequence[str], known: Sequence[str] = ()) -> list[Pair]:
    """Return each row's right and given label. Return [] if no labels are `known` and the references aren't like any.

    References that are not among the known labels become labels too. Those that differ only in case are one label.
    """
    known = [label.strip() for label in known]
    known_labels = LabelSet(known)
    first_spellings: dict[str, str] = {}
    right_labels = []
    for reference in references:
        text = Answer.from_text(reference).content.strip()
        label = known_labels.find(text)
        if label is None:
            label = first_spellings.setdefault(text.casefold(), text)
        right_labels.append(label)
    if not known and not looks_like_class_labels(Counter(right_labels)):
        return []

    all_labels = LabelSet([*known, *first_spellings.values()])
    pairs = []
    for right, answer in zip(right_labels, answers, strict=True):
        given = all_labels.find(answer)
        pairs.append((right, NO_LABEL if given is None else given))
    return pairs


def _pairs_by_field(answers: Sequence[str], references: Sequence[dict[str, Any]]) -> dict[str, dict[int, Pair]]:
    """Return the right and given labels for each field of the JSON references whose values look like labels."""
    values_by_field: dict[str, dict[int, Pair]] = defaultdict(dict)
    for index, (answer, right_fields) in enumerate(zip(answers, references, strict=True)):
        given_fields = json_fields(answer)
        for field, value in right_fields.items():
            given = _as_label(given_fields[field]) if field in given_fields else NO_LABEL
            values_by_field[field][index] = (_as_label(value), given)

    pairs_by_field = {}
    for field, values in values_by_field.items():
        labels = Counter(right for right, _ in values.values())
        if looks_like_class_labels(labels):
            pairs_by_field[field] = {
                index: (right, given if given in labels else NO_LABEL) for index, (right, given) in values.items()
            }
    return pairs_by_field


def _as_label(value: object) -> str:
    """Return a JSON value as a label. A string keeps its quotes unless it is a word, so that "1" and 1 stay apart."""
    if isinstance(value, str) and value[:1].isalpha() and value not in ("true", "false", "null"):
        return value
    return json.dumps(value, ensure_ascii=False)


# Macro-F1.


@dataclass
class _Tally:
    """What one label's F1 is computed from."""

    hits: int = 0  # the rows that have the label and were given it
    uses: int = 0  # the rows that have the label, plus the rows that were given it

    @property
    def f1(self) -> float:
        return 2 * self.hits / self.uses if self.uses else 0.0


def _tally_by_label(pairs: Sequence[Pair]) -> dict[str, _Tally]:
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for right, given in pairs:
        tallies[right].uses += 1
        tallies[given].uses += 1
        if right == given:
            tallies[right].hits += 1
    tallies.pop(NO_LABEL, None)
    return tallies


def macro_f1(pairs: Sequence[Pair], prompts: Sequence[int]) -> Estimate:
    """Estimate the mean F1 of the labels that are right or given in any row, as scikit-learn defines it."""
    totals = _tally_by_label(pairs)
    f1_sum = math.fsum(tally.f1 for tally in totals.values())

    pairs_by_prompt = defaultdict(list)
    for pair, prompt in zip(pairs, prompts, strict=True):
        pairs_by_prompt[prompt].append(pair)

    # The interval needs the value without each prompt. Leaving one out changes only the labels in its own rows, so
    # only those are computed again. A table of all labels by all prompts would take gigabytes.
    without_each = []
    for prompt in sorted(pairs_by_prompt):
        change = 0.0
        label_count = len(totals)
        for label, own in _tally_by_label(pairs_by_prompt[prompt]).items():
            total = totals[label]
            rest = _Tally(total.hits - own.hits, total.uses - own.uses)
            change += rest.f1 - total.f1
            if not rest.uses:
                label_count -= 1
        without_each.append(_mean_f1(f1_sum + change, label_count))
    return share_from_jackknife(_mean_f1(f1_sum, len(totals)), np.array(without_each))


def _mean_f1(f1_sum: float, label_count: int) -> float:
    return f1_sum / label_count if label_count else math.nan


# The reports.


def label_reports(
    answers: Sequence[str],
    references: Sequence[str],
    known: Sequence[str] = (),
    probabilities: Sequence[float | None] = (),
    likeliest_labels: Sequence[str] = (),
) -> dict[str, Report]:
    """Return a report for the whole answer, or one for each field of JSON references, or {} if there are no labels.

    `probabilities` has the model's confidence in each answer. It is used only if every row has one.
    `likeliest_labels` are what that confidence is in, if --min_probability has left some answers empty.
    """
    pairs = pairs_by_report(answers, references, known)
    reports = {name: _report(list(by_index.values())) for name, by_index in pairs.items()}
    if WHOLE_ANSWER in reports:
        likeliest_pairs = labelled(likeliest_labels or answers, references, known)
        reports[WHOLE_ANSWER] |= _report_on_confidence(likeliest_pairs, probabilities)
    return reports


def _report(pairs: list[Pair]) -> Report:
    pair_counts = Counter(pairs)
    right_counts = Counter(right for right, _ in pairs)
    given_counts = Counter(given for _, given in pairs)

    labels = {}
    for label, rows in sorted(right_counts.items()):
        tally = _Tally(hits=pair_counts[label, label], uses=rows + given_counts[label])
        labels[label] = {"rows": rows, "accuracy": tally.hits / rows, "f1": tally.f1}
    confusions = [
        {"label": right, "answer": given, "rows": rows}
        for (right, given), rows in pair_counts.most_common()
        if right != given
    ]
    is_right = np.array([right == given for right, given in pairs])
    [(commonest_label, commonest_rows)] = right_counts.most_common(1)
    return {
        "labels": labels,
        "confusions": confusions[:_CONFUSIONS_SHOWN],
        "accuracy": float(is_right.mean()),
        "macro_f1": macro_f1(pairs, range(len(pairs))).value,
        "commonest_label": {"label": commonest_label, "accuracy": commonest_rows / len(pairs)},
        "no_label": given_counts[NO_LABEL],
        "surest": {},
    }


def _report_on_confidence(pairs: list[Pair], probabilities: Sequence[float | None]) -> Report:
    """Return the accuracy on the most confident rows as `surest`, and their lowest probability as `surest_from`."""
    if not probabilities or None in probabilities:
        return {}

    is_right = np.array([right == given for right, given in pairs])
    most_confident_first = np.argsort(-np.array(probabilities), kind="stable")
    accuracies = {}
    lowest_probabilities = {}
    for key, share in _MOST_CONFIDENT_SHARES.items():
        rows = most_confident_first[: math.ceil(share * len(is_right))]
        accuracies[key] = float(is_right[rows].mean())
        lowest_probabilities[key] = probabilities[rows[-1]]
    return {"surest": accuracies, "surest_from": lowest_probabilities}


# Printing them.


def describe_labels(reports: dict[str, Report]) -> str:
    """Return the text that is printed for the result of `label_reports`."""
    return "\n\n".join(_describe_report(name, report) for name, report in reports.items())


def _describe_report(name: str, report: Report) -> str:
    commonest = report["commonest_label"]
    lines = [
        _table_of_labels(name, report["labels"]),
        f"  macro-F1 {report['macro_f1']:.3f}, accuracy {report['accuracy']:.3f}",
        f"  accuracy of always giving the most common label ({commonest['label']}): {commonest['accuracy']:.3f}",
    ]
    for key, accuracy in report["surest"].items():
        least = math.floor(report["surest_from"][key] * 100) / 100  # Rounded up, it would leave some of the rows out.
        lines.append(
            f"  accuracy on the {_MOST_CONFIDENT_SHARES[key]:.0%} most confident rows "
            f"(probability {least:.2f} or more): {accuracy:.3f}"
        )
    if not report["surest"]:  # Answers that have probabilities were chosen from the labels.
        lines.append(f"  answers that are not one of the labels: {report['no_label']:,}")

    confusions = [f"{entry['label']} as {entry['answer']} ({entry['rows']:,})" for entry in report["confusions"]]
    if confusions:
        lines.append(f"  most often confused: {', '.join(confusions)}")
    return "\n".join(lines)


def _table_of_labels(name: str, labels: dict[str, dict[str, float]]) -> str:
    """Return a table of each label's figures, or of the labels with the lowest F1 if there are many."""
    shown = list(labels)
    title = "label" if name == WHOLE_ANSWER else name
    if len(labels) > _MOST_LABELS_SHOWN:
        shown = sorted(labels, key=lambda label: labels[label]["f1"])[:_WORST_LABELS_SHOWN]
        title = f"the worst {_WORST_LABELS_SHOWN} of {len(labels):,}"

    rows = [[title, "rows", "accuracy", "F1"]]
    for label in shown:
        figures = labels[label]
        rows.append([label, f"{figures['rows']:,}", f"{figures['accuracy']:.2f}", f"{figures['f1']:.2f}"])
    return table(rows)
