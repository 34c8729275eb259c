"""Score the choices of many prompts, in batches.

    tree = ChoiceTree(tokenizer.encode(label) + [end_id] for label in labels)
    choice_log_probs(model, [Choosing(prompt, tree) for prompt in prompts], PrefixCache(model))

A prefix that the prompts share runs once, each prompt runs once, and so does a start that several choices have.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from trainers.choosing.runners import PlainRunner, Runner, SharedRunner
from trainers.choosing.tree import ChoiceTree, TreeSearch
from trainers.compact.prefix_groups import TokenIds
from trainers.models.images import NO_IMAGES, RowImages
from trainers.prefix_cache import PrefixCache, max_length_in_shared_batch
from trainers.runtime.console import progress
from trainers.runtime.eval_mode import eval_mode
from trainers.runtime.memory import available_bytes, cache_bytes_per_token
from trainers.runtime.processes import preserve_random_state

# Skipped choices may have this share of the choices' probability. Rounding changes a probability by as much.
_TOLERANCE_IN_FLOAT32 = 1e-5
_TOLERANCE_IN_HALF_PRECISION = 1e-3

_MAX_BATCH_SIZE = 32
_MEMORY_FOR_A_BATCH = 0.25  # of the free memory
_COST_OF_A_BATCH = 128  # A further batch's passes take about as long as this many prompt tokens.


class Choosing(NamedTuple):
    """A prompt, and the choices that may follow it."""

    prompt_ids: TokenIds
    tree: ChoiceTree
    scores_every_choice: bool = False  # If False, choices that are too unlikely to matter are skipped.
    required_choices: Collection[int] = ()  # These are scored in any case.


def choice_log_probs(
    model: PreTrainedModel,
    rows: Sequence[Choosing],
    prefixes: PrefixCache,
    on_batch: Callable[[dict[int, np.ndarray]], None],
    batch_size: int | None = None,
    images: RowImages = NO_IMAGES,
) -> None:
    """Compute the log-probability of each row's choices, and pass each batch's to `on_batch`, by the row's index.

    A skipped choice gets -inf. Without a `batch_size`, each batch is as large as memory allows.
    """
    with eval_mode(model), preserve_random_state(), torch.no_grad():
        shareable = [index for index in range(len(rows)) if _can_share(model, rows[index], images, index)]
        if shareable and not prefixes.can_share_trees:
            shareable = []
        shared_prompts = [rows[index].prompt_ids for index in shareable]
        prefix_ids = dict(zip(shareable, prefixes.plan(shared_prompts, _COST_OF_A_BATCH), strict=True))

        batches = _plan_shared_batches(model, rows, prefix_ids, batch_size)
        batches += [[index] for index in range(len(rows)) if index not in prefix_ids]
        for batch in progress(batches, "choosing"):
            prompts = [rows[index].prompt_ids for index in batch]
            trees = [rows[index].tree for index in batch]
            runner: Runner
            if batch[0] in prefix_ids:
                runner = SharedRunner(model, prompts, trees, prefixes.get(prefix_ids[batch[0]]))
            else:
                runner = PlainRunner(model, prompts, trees, images.select_rows(batch))
            log_probs = _search([rows[index] for index in batch], runner, _tolerance(model))
            on_batch(dict(zip(batch, log_probs, strict=True)))


def _can_share(model: PreTrainedModel, row: Choosing, images: RowImages, index: int) -> bool:
    """Return whether a row may be in a batch with others. One with images, or a very long one, may not."""
    has_images = any(images.select_rows([index]).files)
    return not has_images and len(row.prompt_ids) <= max_length_in_shared_batch(model, row.tree.depth)


def _plan_shared_batches(
    model: PreTrainedModel, rows: Sequence[Choosing], prefix_ids: dict[int, tuple[int, ...]], batch_size: int | None
) -> list[list[int]]:
    """Return batches of the rows in `prefix_ids`, such that a batch has one prefix and prompts of similar length."""
    # Keys and values are copied when a pass adds to them, so they take their memory twice.
    token_budget = available_bytes(model.device) * _MEMORY_FOR_A_BATCH / (2 * cache_bytes_per_token(model))

    batches: list[list[int]] = []
    tokens_in_batch = 0
    for index in sorted(prefix_ids, key=lambda index: (prefix_ids[index], len(rows[index].prompt_ids))):
        most_tokens = len(rows[index].prompt_ids) - len(prefix_ids[index]) + len(rows[index].tree.token_ids)
        has_same_prefix = bool(batches) and prefix_ids[batches[-1][0]] == prefix_ids[index]
        fits_in_memory = batch_size or tokens_in_batch + most_tokens <= token_budget
        if has_same_prefix and fits_in_memory and len(batches[-1]) < (batch_size or _MAX_BATCH_SIZE):
            batches[-1].append(index)
            tokens_in_batch += most_tokens
        else:
            batches.append([index])
            tokens_in_batch = most_tokens
    return batches


def _tolerance(model: PreTrainedModel) -> float:
    return _TOLERANCE_IN_FLOAT32 if model.dtype == torch.float32 else _TOLERANCE_IN_HALF_PRECISION


def _search(rows: Sequence[Choosing], runner: Runner, tolerance: float) -> list[np.ndarray]:
    """Search the rows' trees together, round by round, and return the log-probabilities of each row's choices."""
    searches = [
        TreeSearch(row.tree, 0.0 if row.scores_every_choice else tolerance, row.required_choices) for row in rows
    ]
    while True:
        nodes_by_row = [search.nodes_to_run(takes_whole_branches=runner.repeats_prompts) for search in searches]
        if not any(nodes_by_row):
            return [search.choice_log_probs() for search in searches]
        for search, scores in zip(searches, runner.run(nodes_by_row), strict=True):
            for node, child_log_probs in scores.items():
                search.add_scores(node, child_log_probs)
