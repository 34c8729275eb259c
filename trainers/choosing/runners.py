"""Two ways to have a model score the nodes of choice trees, for a batch of prompts.

`SharedRunner` runs each token once. `PlainRunner` runs the whole prompt again for each branch, and works with any model
and with images.
"""

import inspect
from collections.abc import Sequence
from typing import Protocol

import torch
from transformers import PreTrainedModel
from trl.trainer.utils import pad

from trainers.choosing.tree import ROOT, ChoiceTree
from trainers.compact.attention import UnsupportedAttention
from trainers.compact.path import unwrap_peft_model
from trainers.compact.prefixes import Prefix
from trainers.compact.support import unsupported_reason
from trainers.compact.trees import TokenTrees, select_log_probs
from trainers.compact.trial import logits_agree
from trainers.models.images import NO_IMAGES, RowImages

NodeScores = dict[int, list[float]]  # the log-probabilities of each node's children

_MAX_SEQUENCES_IN_A_PASS = 8
_MAX_TOKENS_IN_A_PASS = 8192
_FIRST_IDS_OF_TRIALS = (100, 300, 400, 700)


class Runner(Protocol):
    # True if each round costs a pass over the prompt, so that a search should take as few rounds as it can.
    repeats_prompts: bool

    def run(self, nodes_by_prompt: Sequence[list[int]]) -> list[NodeScores]:
        """Run some nodes of each prompt's tree. A node's parent must come before it, in this call or an earlier one."""


class SharedRunner:
    """Keeps the keys and values of the prompts and the nodes, so that each is run only once."""

    repeats_prompts = False

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Sequence[int]],
        trees: Sequence[ChoiceTree],
        prefix: Prefix | None,
    ) -> None:
        self._trees = trees
        self._tokens = TokenTrees(model, prompts, prefix)
        self._slots_by_node = [{ROOT: slots[-1]} for slots in self._tokens.prompt_slots]

    def run(self, nodes_by_prompt: Sequence[list[int]]) -> list[NodeScores]:
        next_ids_by_slot = {}
        for tree, slots, nodes in zip(self._trees, self._slots_by_node, nodes_by_prompt, strict=True):
            for node in nodes:
                if node != ROOT:
                    slots[node] = self._tokens.add_token(tree.token_ids[node], slots[tree.parents[node]])
                next_ids_by_slot[slots[node]] = tree.next_token_ids(node)

        log_probs = self._tokens.run(next_ids_by_slot)
        return [
            {node: log_probs[slots[node]] for node in nodes}
            for slots, nodes in zip(self._slots_by_node, nodes_by_prompt, strict=True)
        ]


class PlainRunner:
    """Runs the model's own forward on whole sequences: a prompt, followed by one path through its tree."""

    repeats_prompts = True

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], trees: Sequence[ChoiceTree], images: RowImages
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._trees = trees
        self._images = images

    def run(self, nodes_by_prompt: Sequence[list[int]]) -> list[NodeScores]:
        return [self._run_one_prompt(index, nodes) for index, nodes in enumerate(nodes_by_prompt)]

    def _run_one_prompt(self, index: int, nodes: list[int]) -> NodeScores:
        """Run the paths that lead to the deepest of `nodes`, which pass through all the others."""
        tree = self._trees[index]
        parents = {tree.parents[node] for node in nodes}
        paths = [tree.path_to(node) for node in nodes if node not in parents]
        longest_sequence = len(self._prompts[index]) + tree.depth
        batch_size = max(min(_MAX_SEQUENCES_IN_A_PASS, _MAX_TOKENS_IN_A_PASS // longest_sequence), 1)

        scores: NodeScores = {}
        for start in range(0, len(paths), batch_size):
            batch = paths[start : start + batch_size]
            for path, logits in zip(batch, self._logits_along(index, batch), strict=True):
                path_nodes = [ROOT, *path]
                next_ids = [tree.next_token_ids(node) for node in path_nodes]
                scores |= zip(path_nodes, select_log_probs(logits, next_ids), strict=True)
        return {node: scores[node] for node in nodes}

    def _logits_along(self, index: int, paths: list[list[int]]) -> torch.Tensor:
        """Return the logits after the prompt and after each node of the paths, as (paths, tokens, vocabulary)."""
        token_ids = self._trees[index].token_ids
        rows = [torch.tensor([*self._prompts[index], *(token_ids[node] for node in path)]) for path in paths]
        # Padding at the end of a row can't change what comes before it, so any token will do.
        input_ids = pad(rows, 0).to(self._model.device)
        attention_mask = pad([torch.ones_like(row) for row in rows], 0).to(self._model.device)

        kept_positions = 1 + max(len(path) for path in paths)
        inputs = self._images.select_rows([index] * len(paths)).model_inputs(input_ids)
        options = {"logits_to_keep": kept_positions} if _can_skip_logits(self._model) else {}
        output = self._model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **inputs, **options)
        return output.logits[:, -kept_positions:]


def can_share_tokens(model: PreTrainedModel) -> bool:
    """Return whether `SharedRunner` gives this model's log-probabilities, by trying both runners on small trees."""
    if unsupported_reason(model) or not _can_skip_logits(model):
        return False
    # In half precision, a real model's outputs on some meaningless tokens differ widely by rounding alone. A model that
    # the runner doesn't suit differs on any tokens.
    return any(_runners_agree(model, first_id) for first_id in _FIRST_IDS_OF_TRIALS)


def _runners_agree(model: PreTrainedModel, first_id: int) -> bool:
    """Return whether both runners give the same scores for two prompts and a tree of the tokens from `first_id` on."""
    vocab_size = model.config.get_text_config().vocab_size

    def ids(*offsets: int) -> list[int]:
        return [(first_id + offset) % vocab_size for offset in offsets]

    prefix_ids = ids(0, 1, 2)
    prompts = [prefix_ids + ids(3, 4, 5), prefix_ids + ids(6)]
    # Each branch ends in many tokens, so that rounding errors even out.
    choices = [ids(*branch, last) for branch in ([7, 8], [7, 9], [10]) for last in range(11, 43)]
    trees = [ChoiceTree(choices)] * len(prompts)
    inner_nodes = [node for node, children in enumerate(trees[0].children) if children]

    def log_probs_from(runner: Runner) -> torch.Tensor:
        scores = [*runner.run([[ROOT]] * len(prompts)), *runner.run([inner_nodes[1:]] * len(prompts))]
        return torch.tensor([value for by_node in scores for values in by_node.values() for value in values])

    try:
        expected = log_probs_from(PlainRunner(model, prompts, trees, NO_IMAGES))
        actual = log_probs_from(SharedRunner(model, prompts, trees, Prefix(model, prefix_ids)))
    except (UnsupportedAttention, RuntimeError, ValueError, LookupError, AttributeError, TypeError):
        return False  # The model attends in a way of its own.
    return logits_agree(model, actual, expected)


def _can_skip_logits(model: PreTrainedModel) -> bool:
    return "logits_to_keep" in inspect.signature(type(unwrap_peft_model(model)).forward).parameters
