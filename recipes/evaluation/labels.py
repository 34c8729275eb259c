"""Where the references come from a few labels: how each label fares, and what it is taken for."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from recipes.data.report import looks_like_class_labels
from recipes.evaluation.intervals import Estimate, share
from recipes.inference.answers import Answer
from recipes.scoring.matching import json_fields
from trainers.runtime.console import table

_LABELS_SHOWN, _CONFUSIONS = 30, 5
_WHOLE, _NO_LABEL = "answer", "(no label)"
_SUREST = {"half": 0.5, "nine tenths": 0.9}
Pair = tuple[str, str]  # the right label, and the one that was given


def labelled(answers: Sequence[str], references: Sequence[str], known: Sequence[str] = ()) -> list[Pair]:
    """Nothing, unless the labels are `known` or the references show themselves to be some."""
    references = [Answer.from_text(reference).content.strip() for reference in references]
    labels = {label.strip().casefold(): label.strip() for label in (*reversed(references), *known)}
    rights = [labels[reference.casefold()] for reference in references]
    if not known and not looks_like_class_labels(Counter(rights)):
        return []
    given = (labels.get(answer.strip().casefold(), _NO_LABEL) for answer in answers)
    return list(zip(rights, given, strict=True))


def macro_f1(pairs: Sequence[Pair], prompts: Sequence[int]) -> Estimate:
    """Over the labels that are right or given in any row, as in scikit-learn."""

    def statistic(*sums: np.ndarray) -> np.ndarray:
        hits, uses = np.split(np.array(sums), 2)
        return (2 * hits / np.maximum(uses, 1)).sum(0) / (uses > 0).sum(0)

    rights, given = map(np.array, zip(*pairs, strict=True))
    labels = sorted({*rights, *given} - {_NO_LABEL})
    hits = [(rights == label) & (given == label) for label in labels]
    return share(statistic, [*hits, *(1 * (rights == label) + (given == label) for label in labels)], prompts)


def label_reports(
    answers: Sequence[str], references: Sequence[str], known: Sequence[str] = (), probabilities: Sequence[float] = ()
) -> dict[str, Any]:
    """For the whole answer, or for each field of JSON references."""
    expected = [json_fields(Answer.from_text(reference).content) for reference in references]
    if known or not all(expected):
        pairs = labelled(answers, references, known)
        return {_WHOLE: _report(pairs, probabilities)} if pairs else {}
    columns: dict[str, list[Pair]] = {}
    for given, right in zip(map(json_fields, answers), expected, strict=True):
        for field, value in right.items():
            columns.setdefault(field, []).append((_spelled(value), _spelled(given[field]) if field in given else ""))
    reports = {}
    for field, pairs in columns.items():
        labels = Counter(right for right, _ in pairs)
        if looks_like_class_labels(labels):
            reports[field] = _report([(right, given if given in labels else _NO_LABEL) for right, given in pairs], ())
    return reports


def describe_labels(reports: dict[str, Any]) -> str:
    parts = []
    for name, report in reports.items():
        labels, commonest = report["labels"], report["commonest_label"]
        is_long = len(labels) > _LABELS_SHOWN
        shown = sorted(labels, key=lambda label: labels[label]["f1"])[:10] if is_long else labels
        title = f"the worst 10 of {len(labels)}" if is_long else "label" if name == _WHOLE else name
        cells = ("{rows:,}", "{accuracy:.2f}", "{f1:.2f}")
        rows = [[label, *(cell.format(**labels[label]) for cell in cells)] for label in shown]
        lines = [table([[title, "rows", "accuracy", "F1"], *rows])]
        lines.append(f"  macro-F1 {report['macro_f1']:.3f}, accuracy {report['accuracy']:.3f}")
        lines.append(f"  always giving the commonest label, {commonest['label']}: {commonest['accuracy']:.3f}")
        lines += [f"  on the {part} that it is surest of: {value:.3f}" for part, value in report["surest"].items()]
        if not report["surest"]:
            lines.append(f"  answers that are no label: {report['no_label']:,}")
        confusions = [f"{one['label']} as {one['answer']} ({one['rows']:,})" for one in report["confusions"]]
        if confusions:
            lines.append(f"  most often confused: {', '.join(confusions)}")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _spelled(value: Any) -> str:
    """Text that would pass for a number keeps its quotes, as JSON tells the two apart."""
    is_word = isinstance(value, str) and value[:1].isalpha() and value not in ("true", "false", "null")
    return value if is_word else json.dumps(value, ensure_ascii=False)


def _report(pairs: list[Pair], probabilities: Sequence[float]) -> dict[str, Any]:
    counts, (rights, given) = Counter(pairs), map(Counter, zip(*pairs, strict=True))
    labels = {
        label: {
            "rows": rows,
            "accuracy": counts[label, label] / rows,
            "f1": 2 * counts[label, label] / (rows + given[label]),
        }
        for label, rows in sorted(rights.items())
    }
    wrong = [(label, answer, rows) for (label, answer), rows in counts.most_common() if label != answer]
    hits = np.array([right == answer for right, answer in pairs])
    by_sureness = hits[np.argsort(-np.array(probabilities), kind="stable")] if probabilities else None
    [(commonest, rows)] = rights.most_common(1)
    return {
        "labels": labels,
        "confusions": [{"label": label, "answer": answer, "rows": rows} for label, answer, rows in wrong[:_CONFUSIONS]],
        "accuracy": float(hits.mean()),
        "macro_f1": macro_f1(pairs, range(len(pairs))).value,
        "commonest_label": {"label": commonest, "accuracy": rows / len(pairs)},
        "no_label": given[_NO_LABEL],
        "surest": {
            part: float(by_sureness[: math.ceil(size * len(pairs))].mean())
            for part, size in _SUREST.items()
            if by_sureness is not None
        },
    }
