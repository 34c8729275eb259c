"""Print how often the 95% intervals of `recipes evaluate` contain the true value, in a seeded simulation.

    python benchmarks/coverage.py

Each kind of metric has a function that simulates one evaluation of `prompts` prompts. It draws a new true value, draws
scores that follow from that value, and returns the true value with the estimate that is made from the scores. The
paired kinds estimate the difference between two models on the same prompts.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipes.evaluation import intervals
from recipes.evaluation.intervals import Estimate
from trainers.runtime.console import table

PROMPT_COUNTS = (20, 50, 200)
TRIALS = 4000
MEAN_LOSS = 2  # of a simulated token


class Trial(NamedTuple):
    truth: float
    estimate: Estimate


def estimate_mean(scores: np.ndarray) -> Estimate:
    """Estimate the mean of scores that each belong to another prompt."""
    return intervals.mean(scores, range(len(scores)), seed=0)


def estimate_perplexity(token_counts: np.ndarray, mean_losses: np.ndarray) -> Estimate:
    """Estimate the perplexity from each prompt's number of tokens and mean loss per token."""
    return intervals.perplexity(token_counts * mean_losses, token_counts, range(len(token_counts)), seed=0)


def draw_losses(rng: Generator, prompts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each prompt's number of tokens, and its mean loss per token, which is `MEAN_LOSS` on average."""
    token_counts = rng.integers(5, 200, prompts)
    mean_losses = rng.gamma(8, MEAN_LOSS / 8, prompts)
    return token_counts, mean_losses


def estimate_accuracy_difference(rng: Generator, prompts: int, probabilities: np.ndarray) -> Estimate:
    """Draw which of two models is right on each prompt, and estimate the first one's accuracy minus the second's.

    The four `probabilities` are those that both are wrong, only the second is right, only the first is, and both are.
    """
    outcomes = rng.choice(4, prompts, p=probabilities)
    first_is_right, second_is_right = np.divmod(outcomes, 2)
    return estimate_mean(first_is_right).minus(estimate_mean(second_is_right), seed=0)


def right_or_wrong(rng: Generator, prompts: int) -> Trial:
    """Simulate an accuracy, with one row for each prompt."""
    accuracy = rng.uniform(0.02, 0.98)
    is_right = rng.random(prompts) < accuracy
    return Trial(accuracy, estimate_mean(is_right))


def several_rows_a_prompt(rng: Generator, prompts: int) -> Trial:
    """Simulate an accuracy where each prompt has one to six rows, which share that prompt's chance of being right."""
    accuracy = rng.uniform(0.1, 0.9)
    prompt_of_row = np.repeat(range(prompts), rng.integers(1, 7, prompts))
    chance_by_prompt = rng.beta(4 * accuracy, 4 * (1 - accuracy), prompts)
    is_right = rng.random(len(prompt_of_row)) < chance_by_prompt[prompt_of_row]
    return Trial(accuracy, intervals.mean(is_right, prompt_of_row, seed=0))


def grades(rng: Generator, prompts: int) -> Trial:
    """Simulate a mean of five grades: 0, 0.25, 0.5, 0.75 and 1."""
    probabilities = rng.dirichlet([1] * 5)
    scores = rng.choice(5, prompts, p=probabilities) / 4
    return Trial(probabilities @ np.arange(5) / 4, estimate_mean(scores))


def skewed_scores(rng: Generator, prompts: int) -> Trial:
    """Simulate a mean of unbounded scores that follow a gamma distribution."""
    shape = rng.uniform(1, 10)
    scale = 3
    return Trial(scale * shape, estimate_mean(rng.gamma(shape, scale, prompts)))


def perplexity(rng: Generator, prompts: int) -> Trial:
    """Simulate a perplexity over answers of different lengths."""
    token_counts, mean_losses = draw_losses(rng, prompts)
    return Trial(np.exp(MEAN_LOSS), estimate_perplexity(token_counts, mean_losses))


def paired_right_or_wrong(rng: Generator, prompts: int) -> Trial:
    """Simulate the difference in accuracy between two models."""
    probabilities = rng.dirichlet([1] * 4)
    _, only_second_right, only_first_right, _ = probabilities
    return Trial(only_first_right - only_second_right, estimate_accuracy_difference(rng, prompts, probabilities))


def paired_rare_differences(rng: Generator, prompts: int) -> Trial:
    """Simulate the difference in accuracy between two models that disagree on few prompts."""
    only_first_right, only_second_right = rng.uniform(0, 0.1, 2)
    both_right = 0.6 - only_first_right - only_second_right
    probabilities = np.array([0.4, only_second_right, only_first_right, both_right])
    return Trial(only_first_right - only_second_right, estimate_accuracy_difference(rng, prompts, probabilities))


def paired_grades(rng: Generator, prompts: int) -> Trial:
    """Simulate the change in a mean of grades out of ten, where each grade moves by up to two points."""
    changes = np.arange(-2, 3)
    probabilities = rng.dirichlet([1, 2, 4, 2, 1])
    before = rng.integers(2, 9, prompts)
    after = before + rng.choice(changes, prompts, p=probabilities)
    difference = estimate_mean(after / 10).minus(estimate_mean(before / 10), seed=0)
    return Trial(probabilities @ changes / 10, difference)


def paired_perplexity(rng: Generator, prompts: int) -> Trial:
    """Simulate the change in perplexity when each prompt's loss falls by about the same amount."""
    token_counts, losses_before = draw_losses(rng, prompts)
    mean_gain = rng.uniform(0, 0.3)
    losses_after = losses_before - rng.normal(mean_gain, 0.1, prompts)
    before = estimate_perplexity(token_counts, losses_before)
    after = estimate_perplexity(token_counts, losses_after)
    return Trial(np.exp(MEAN_LOSS - mean_gain) - np.exp(MEAN_LOSS), after.minus(before, seed=0))


# The tests require a coverage of 93 to 97% for each of these.
KINDS = {
    "right or wrong": right_or_wrong,
    "several rows a prompt": several_rows_a_prompt,
    "grades": grades,
    "skewed scores": skewed_scores,
    "perplexity": perplexity,
    "paired right or wrong": paired_right_or_wrong,
    "paired grades": paired_grades,
    "paired perplexity": paired_perplexity,
}
# With rare differences, a few prompts mostly have no difference or just one. Any rule for the interval then covers the
# truth either too seldom or nearly always, so this kind is only printed.
ALL_KINDS = KINDS | {"paired rare differences": paired_rare_differences}


def coverage(kind: str, prompts: int, trials: int) -> float:
    """Return the share of simulated intervals that contain the true value. Trials without an interval are left out."""
    rng = np.random.default_rng(0)
    contains_truth = []
    for _ in range(trials):
        truth, estimate = ALL_KINDS[kind](rng, prompts)
        if estimate.low is not None and estimate.high is not None:
            contains_truth.append(estimate.low <= truth <= estimate.high)
    return float(np.mean(contains_truth))


def main() -> None:
    rows = [["prompts", *map(str, PROMPT_COUNTS)]]
    for kind in ALL_KINDS:
        rows.append([kind, *(f"{coverage(kind, prompts, TRIALS):.1%}" for prompts in PROMPT_COUNTS)])
    print(table(rows))


if __name__ == "__main__":
    main()
