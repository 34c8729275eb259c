"""How often evaluate's 95% intervals hold the truth, in a seeded simulation. Each trial draws another truth.

python benchmarks/coverage.py
"""

import numpy as np

from recipes.evaluation import intervals
from recipes.evaluation.intervals import mean
from trainers.runtime.console import table


def right_or_wrong(draw, prompts):
    truth = draw.uniform(0.02, 0.98)
    return truth, mean(draw.random(prompts) < truth, range(prompts), 0)


def several_rows_a_prompt(draw, prompts):
    truth = draw.uniform(0.1, 0.9)
    keys = np.repeat(range(prompts), draw.integers(1, 7, prompts))
    chances = draw.beta(4 * truth, 4 * (1 - truth), prompts)
    return truth, mean(draw.random(len(keys)) < chances[keys], keys, 0)


def grades(draw, prompts):
    shares = draw.dirichlet([1] * 5)
    return shares @ np.arange(5) / 4, mean(draw.choice(5, prompts, p=shares) / 4, range(prompts), 0)


def skewed_scores(draw, prompts):
    shape = draw.uniform(1, 10)
    return 3 * shape, mean(draw.gamma(shape, 3, prompts), range(prompts), 0)


def losses(draw, prompts):
    return draw.integers(5, 200, prompts), draw.gamma(8, 1 / 4, prompts)  # tokens, and a loss of 2 for each


def perplexity(draw, prompts):
    tokens, loss = losses(draw, prompts)
    return np.exp(2), intervals.perplexity(tokens * loss, tokens, range(prompts), 0)


def paired_right_or_wrong(draw, prompts):
    shares = draw.dirichlet([1] * 4)  # of both wrong, only the second right, only the first, and both
    cells = draw.choice(4, prompts, p=shares)
    return shares[2] - shares[1], mean(cells // 2, range(prompts), 0).minus(mean(cells % 2, range(prompts), 0), 0)


def paired_rare_differences(draw, prompts):
    gain, loss = draw.uniform(0, 0.1, 2)
    cells = draw.choice(4, prompts, p=[0.4, loss, gain, 0.6 - gain - loss])
    return gain - loss, mean(cells // 2, range(prompts), 0).minus(mean(cells % 2, range(prompts), 0), 0)


def paired_grades(draw, prompts):
    shares = draw.dirichlet([1, 2, 4, 2, 1])
    before = draw.integers(2, 9, prompts)
    after = before + draw.choice(5, prompts, p=shares) - 2
    truth = shares @ np.arange(-2, 3) / 10
    return truth, mean(after / 10, range(prompts), 0).minus(mean(before / 10, range(prompts), 0), 0)


def paired_perplexity(draw, prompts):
    tokens, loss = losses(draw, prompts)
    gain = draw.uniform(0, 0.3)
    sides = (loss - draw.normal(gain, 0.1, prompts), loss)
    after, before = (intervals.perplexity(tokens * side, tokens, range(prompts), 0) for side in sides)
    return np.exp(2 - gain) - np.exp(2), after.minus(before, 0)


KINDS = {
    kind.__name__.replace("_", " "): kind
    for kind in (
        right_or_wrong, several_rows_a_prompt, grades, skewed_scores, perplexity, paired_right_or_wrong, paired_grades,
        paired_perplexity,
    )
}  # fmt: skip
# On few prompts these are mostly none or one, so that any rule covers either too seldom or nearly always.
COARSE = {"paired rare differences": paired_rare_differences}


def coverage(kind, prompts, trials):
    draw = np.random.default_rng(0)
    found = [(KINDS | COARSE)[kind](draw, prompts) for _ in range(trials)]
    return np.mean([one.low <= truth <= one.high for truth, one in found if one.low is not None])


if __name__ == "__main__":
    sizes = (20, 50, 200)
    rows = [[kind, *(f"{coverage(kind, size, 4000):.1%}" for size in sizes)] for kind in KINDS | COARSE]
    print(table([["prompts", *map(str, sizes)], *rows]))
