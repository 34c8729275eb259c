"""Which label an answer names, and the figures by label."""

import tracemalloc

import numpy as np
import pytest

from recipes.evaluation.intervals import share
from recipes.evaluation.labels import describe_labels, label_reports, labelled, macro_f1
from recipes.inference.labels import LabelSet

from support.printed_lines import has_line


def random_pairs(rows, labels):
    random = np.random.default_rng(rows)
    pairs = []
    for right, other in random.integers(labels, size=(rows, 2)):
        given = random.choice([str(right), str(other), "(no label)"], p=[0.6, 0.3, 0.1])
        pairs.append((str(right), str(given)))
    return pairs


def macro_f1_from_full_table(pairs, prompts):
    """Compute the estimate from two columns for each label, with a number for each row."""
    labels = {label for pair in pairs for label in pair} - {"(no label)"}
    hits = [[right == given == label for right, given in pairs] for label in labels]
    uses = [[pair.count(label) for pair in pairs] for label in labels]

    def statistic(*sums):
        hit_sums, use_sums = np.split(np.array(sums), 2)
        return (2 * hit_sums / np.maximum(use_sums, 1)).sum(0) / (use_sums > 0).sum(0)

    return share(statistic, hits + uses, prompts)


@pytest.mark.parametrize(("rows", "labels", "prompt_count"), [(60, 3, 60), (80, 50, 80), (90, 9, 25), (5, 2, 1)])
def test_macro_f1_equals_that_from_a_full_table(rows, labels, prompt_count):
    pairs = random_pairs(rows, labels)
    prompts = [2**64 - 1 - row % prompt_count for row in range(rows)]
    found = macro_f1(pairs, prompts)
    expected = macro_f1_from_full_table(pairs, prompts)
    assert found.to_json() == pytest.approx(expected.to_json())
    assert found.pulls == pytest.approx(expected.pulls, abs=1e-9, nan_ok=True)
    assert found.is_share


def test_macro_f1_takes_little_memory_for_many_labels():
    pairs = random_pairs(4000, 2000)
    tracemalloc.start()
    try:
        macro_f1(pairs, range(len(pairs)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1000 * len(pairs)


def test_case_is_ignored_only_where_that_names_one_label():
    labels = LabelSet(["US", "us", " Other"])
    found = [labels.find(text) for text in ("US", " us\n", "Us", "OTHER ", "else")]
    assert found == ["US", "us", None, " Other", None]

    pairs = labelled(["us", "us", "Us", "other"], ["US", "us", "us", "OTHER"], known=["US", "us", "Other"])
    assert pairs == [("US", "us"), ("us", "us"), ("us", "(no label)"), ("Other", "Other")]


def test_references_that_differ_in_case_are_one_label_if_none_are_known():
    assert labelled(["yes"] * 4, ["Yes", "YES", "no", "No"]) == [("Yes", "Yes")] * 2 + [("no", "Yes")] * 2


def test_the_most_confident_rows_are_reported_only_if_every_row_has_a_probability():
    rows = (["a", "a", "b", "b"], ["a", "b", "b", "b"], ["a", "b"])
    printed = describe_labels(label_reports(*rows, [0.9, 0.55, 0.62, 0.6]))
    assert has_line(printed, "50%", "0.62", "1.000")
    assert has_line(printed, "90%", "0.55", "0.750")

    reports = label_reports(*rows, [0.9, None, 0.62, 0.6])
    assert reports["answer"]["surest"] == {}
    assert "confident" not in describe_labels(reports)
