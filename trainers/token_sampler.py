"""Sample answers from the whole vocabulary, with random numbers that belong to the answer and not to its batch.

transformers draws for a whole batch from the global random state, so an answer would depend on the other rows and on
all that was generated before. Here an answer follows from the seed, the prompt's number and the sample's number:

    draws = draws_for_prompt(seed=42, prompt_number=7, count=3)
    model.generate(three_rows, do_sample=False, logits_processor=[TokenSampler(temperature, draws, model.device)])
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import LogitsProcessor, TopPLogitsWarper

# Changing any of these changes the answers of every seed, including the rest of an output file that is half written.
_ANSWERS_PER_GENERATOR = 8
_SEED_STRIDE = 1_000_003
_GROUP_STRIDE = 0x9E3779B1


class Draw(NamedTuple):
    """Says where one answer's random numbers come from.

    At each token, the generator with `seed` fills a matrix of `num_rows` rows, and this answer uses the row `row`.
    """

    seed: int
    num_rows: int
    row: int


class Sampling(NamedTuple):
    """How to sample the answers to a list of prompts."""

    temperature: float
    draws: Sequence[Draw]  # There is one for each prompt that is answered.
    top_p: float = 1.0  # Only the likeliest tokens that together have this probability are drawn from.

    def for_prompts(self, indices: Iterable[int]) -> "Sampling":
        """Return the same temperature with the draws of only the prompts at `indices`."""
        return self._replace(draws=[self.draws[index] for index in indices])


def draws_for_prompt(seed: int, prompt_number: int, count: int) -> list[Draw]:
    """Return the sources of random numbers for `count` independent answers to one prompt.

    `prompt_number` is the prompt's position in its file. The answers are split into groups that each share a generator.
    """
    draws = []
    for group, first_answer in enumerate(range(0, count, _ANSWERS_PER_GENERATOR)):
        # A generator on the CPU reads only the lowest 32 bits of its seed.
        group_seed = (seed * _SEED_STRIDE + prompt_number + group * _GROUP_STRIDE) % 2**32
        group_size = min(_ANSWERS_PER_GENERATOR, count - first_answer)
        draws += [Draw(group_seed, group_size, row) for row in range(group_size)]
    return draws


class TokenSampler(LogitsProcessor):
    """Turns greedy decoding into sampling, for one call of `generate` that has one row for each of `draws`.

    It divides each probability by an exponential random number. The token with the largest quotient is then a sample
    from the distribution, which is also how `torch.multinomial` works.
    """

    def __init__(self, temperature: float, draws: Sequence[Draw], device: torch.device, top_p: float = 1.0) -> None:
        """Create a seeded random generator for each distinct pair of seed and row count among the draws."""
        self.temperature = temperature
        self.draws = draws
        self.device = device
        self._keep_likeliest = TopPLogitsWarper(top_p) if top_p < 1 else None
        self._generators = {
            (draw.seed, draw.num_rows): torch.Generator(device).manual_seed(draw.seed) for draw in draws
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Return new scores for the next token, whose argmax in each row is a sample at this sampler's temperature."""
        vocab_size = scores.shape[1]
        noise_by_generator = {}
        for (seed, num_rows), generator in self._generators.items():
            matrix = torch.empty(num_rows, vocab_size, device=self.device)
            noise_by_generator[seed, num_rows] = matrix.exponential_(generator=generator)
        noise = torch.stack([noise_by_generator[draw.seed, draw.num_rows][draw.row] for draw in self.draws])

        # With the largest score at zero, dividing by even a tiny temperature can't overflow.
        shifted_scores = scores - scores.max(-1, keepdim=True).values
        scaled_scores = shifted_scores / self.temperature
        if self._keep_likeliest:
            scaled_scores = self._keep_likeliest(input_ids, scaled_scores)
        return scaled_scores.softmax(-1) / noise
