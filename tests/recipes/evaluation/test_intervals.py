"""A 95% interval covers the truth 93 to 97% of the time. `benchmarks/coverage.py` has the whole simulation."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from recipes.evaluation import intervals
from recipes.evaluation.evaluators import Evaluator
from recipes.evaluation.intervals import mean

SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/coverage.py"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIMULATION["KINDS"])
def test_coverage_on_twenty_prompts(kind, monkeypatch):
    monkeypatch.setattr(intervals, "_DRAWS", 400)
    assert 0.93 <= SIMULATION["coverage"](kind, prompts=20, trials=2000) <= 0.97


def test_known_values():
    hits = [1] * 30 + [0] * 70
    assert mean(hits, range(100), 0)[:3] == pytest.approx((0.3, 0.2189, 0.3958), abs=1e-4)  # Wilson's, from a table
    # With no losses, the upper end is where Wilson's is for the gains alone.
    nothing = mean([0] * 100, range(100), 0)
    assert mean(hits, range(100), 0).minus(nothing, 0).high == pytest.approx(0.3958, abs=2e-4)
    assert nothing.minus(nothing, 0)[:3] == pytest.approx((0, -0.037, 0.037), abs=2e-4)


def test_rows_that_share_a_prompt_count_once():
    scores = np.random.default_rng(0).normal(size=40).tolist()
    assert mean(scores * 6, [*range(40)] * 6, 0)[:3] == pytest.approx(mean(scores, range(40), 0)[:3])


def test_too_few_prompts_or_no_spread_give_no_interval():
    for scores in ([11.359], [0, 1] * 9, list(range(19)), [11.359] * 50):
        found = mean(scores, range(len(scores)), 0)
        assert found[1:3] == (None, None) and found.value == pytest.approx(np.mean(scores))
    assert mean([0, 1] * 50, [0, 1, 2, 3] * 25, 0).low is None


def test_no_interval_holds_a_value_that_its_metric_cannot_have():
    losses = [0.001 * row for row in range(19)] + [3.0]  # a model that knows all rows but one
    results = [
        {"log_prob": -loss, "entropy": loss, "tokens": 1, "correct_tokens": 1, "prompt_key": row}
        for row, loss in enumerate(losses)
    ]
    metrics = Evaluator().metrics(results, seed=0)
    assert metrics["perplexity"].low == 1 and metrics["entropy"].low == 0
    assert metrics["perplexity"].value == pytest.approx(np.exp(np.mean(losses)))
    assert metrics["perplexity"].high > metrics["perplexity"].value

    good = mean([1 - loss / 3 for loss in losses], range(20), 0)
    bad = mean([0] * 20, range(20), 0)
    assert good.minus(bad, 0).high == 1 and bad.minus(good, 0).low == -1
