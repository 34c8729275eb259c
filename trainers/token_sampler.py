"""Sample answers from all tokens, with random numbers that belong to the answer and not to its batch.

transformers draws for a whole batch from the global random state, so an answer would depend on its neighbours and on
all that was generated before it. Here it follows from the seed, the prompt's number and the sample's number:

    draws = draws_for_prompt(seed=42, prompt_number=7, count=3)
    model.generate(three_rows, do_sample=False, logits_processor=[TokenSampler(temperature, draws, model.device)])
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import LogitsProcessor

# Changing any of these changes what every seed gives, also for the rest of a file that is half written.
_ANSWERS_PER_GENERATOR = 8
_SEED_STRIDE = 1_000_003
_GROUP_STRIDE = 0x9E3779B1


class Draw(NamedTuple):
    """One answer's random numbers: at each token, a generator with `seed` fills `rows` rows, and it takes `row`."""

    seed: int
    rows: int
    row: int


class Sampling(NamedTuple):
    temperature: float
    draws: Sequence[Draw]  # One for each prompt that is answered.

    def of(self, indices: Iterable[int]) -> "Sampling":
        return Sampling(self.temperature, [self.draws[index] for index in indices])


def draws_for_prompt(seed: int, prompt_number: int, count: int) -> list[Draw]:
    """Return the draws of `count` independent answers to the prompt that has this number in its file."""
    draws = []
    for group, first in enumerate(range(0, count, _ANSWERS_PER_GENERATOR)):
        # A generator on the CPU reads only the lowest 32 bits of its seed.
        group_seed = (seed * _SEED_STRIDE + prompt_number + group * _GROUP_STRIDE) % 2**32
        rows = min(_ANSWERS_PER_GENERATOR, count - first)
        draws += [Draw(group_seed, rows, row) for row in range(rows)]
    return draws


class TokenSampler(LogitsProcessor):
    """Turns greedy decoding into sampling, for one call of `generate` whose rows have these `draws`.

    It divides each probability by an exponential random number. The largest quotient is then a sample from the
    distribution, which is also how `torch.multinomial` works.
    """

    def __init__(self, temperature: float, draws: Sequence[Draw], device: torch.device) -> None:
        self.temperature = temperature
        self.draws = draws
        self.device = device
        self._generators = {(draw.seed, draw.rows): torch.Generator(device).manual_seed(draw.seed) for draw in draws}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        noise = {
            (seed, rows): torch.empty(rows, scores.shape[1], device=self.device).exponential_(generator=generator)
            for (seed, rows), generator in self._generators.items()
        }
        own_noise = torch.stack([noise[draw.seed, draw.rows][draw.row] for draw in self.draws])
        # With the largest score at zero, no temperature is so small that the quotient overflows.
        shifted = scores - scores.max(-1, keepdim=True).values
        return (shifted / self.temperature).softmax(-1) / own_noise
