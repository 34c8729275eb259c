r"""Store some choices as a prefix tree of their tokens, and search it for one prompt's likely choices.

    choices                  tree
    card_fee <end>           (prompt) - card - _fee  - <end>
    card_lost <end>                   \      \ _lost - <end>
    top_up <end>                       top - _up - <end>

A choice's probability is the product of its tokens' probabilities. So all the choices below a node, together, are at
most as likely as the path to that node. If "top" has a probability of 1e-9, "_up" and "<end>" need not be scored: they
can't change the other choices' probabilities by as much as the model's own rounding does.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

ROOT = 0  # the node that stands for the prompt


class ChoiceTree:
    """The tokens of some choices. Nodes are numbered, and a node's number is higher than its parent's."""

    def __init__(self, choices: Iterable[Sequence[int]]) -> None:
        self.token_ids = [-1]  # by node
        self.parents = [-1]
        self.children: list[list[int]] = [[]]
        self.last_nodes: list[int] = []  # by choice
        self.depth = 0  # the number of tokens in the longest choice

        nodes: dict[tuple[int, int], int] = {}  # by the parent and the token
        for choice in choices:
            node = ROOT
            for token_id in choice:
                if (node, token_id) not in nodes:
                    nodes[node, token_id] = self._add_node(node, token_id)
                node = nodes[node, token_id]
            self.last_nodes.append(node)
            self.depth = max(self.depth, len(choice))

    def path_to(self, node: int) -> list[int]:
        """Return the nodes from the root's child down to `node`."""
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def next_token_ids(self, node: int) -> list[int]:
        return [self.token_ids[child] for child in self.children[node]]

    def _add_node(self, parent: int, token_id: int) -> int:
        node = len(self.token_ids)
        self.token_ids.append(token_id)
        self.parents.append(parent)
        self.children.append([])
        self.children[parent].append(node)
        return node


class TreeSearch:
    """Decides, in rounds, which nodes the model must run for one prompt. Running a node scores its children.

    Call `nodes_to_run`, pass each node's result to `add_scores`, and repeat until no nodes are left.
    """

    def __init__(self, tree: ChoiceTree, tolerance: float, required_choices: Collection[int] = ()) -> None:
        """Start a search, in which the skipped choices may have at most `tolerance` of the choices' probability.

        With a tolerance of 0, every choice is scored. The `required_choices` are scored however unlikely they are.
        """
        self.tree = tree
        self._tolerance = tolerance
        self._required_nodes = {node for choice in required_choices for node in tree.path_to(tree.last_nodes[choice])}
        self._log_probs = np.full(len(tree.token_ids), -np.inf)  # of the path to each node, once that is known
        self._log_probs[ROOT] = 0.0
        self._last_nodes = np.array(tree.last_nodes)
        self._frontier = {ROOT}  # the nodes that are scored, and whose children are not

    def nodes_to_run(self, takes_whole_branches: bool) -> list[int]:
        """Return the nodes of the next round, each after its parent, or [] if the search is finished.

        A chosen node comes with its descendants down to the next fork, since a model that has started on a label
        usually finishes it. With `takes_whole_branches` it comes with all of them, which takes fewer rounds.
        """
        if not self._tolerance:
            return self._with_descendants(self._frontier, stops_at_forks=False)
        if ROOT in self._frontier:
            return self._with_descendants([ROOT], stops_at_forks=True)
        chosen = {*self._nodes_that_matter(), *(self._frontier & self._required_nodes)}
        return self._with_descendants(chosen, stops_at_forks=not takes_whole_branches)

    def add_scores(self, node: int, child_log_probs: Sequence[float]) -> None:
        """Record the log-probabilities of a node's children, given the path to that node."""
        self._frontier.discard(node)
        for child, log_prob in zip(self.tree.children[node], child_log_probs, strict=True):
            self._log_probs[child] = self._log_probs[node] + log_prob
            if self.tree.children[child]:
                self._frontier.add(child)

    def choice_log_probs(self) -> np.ndarray:
        """Return each choice's log-probability, which is -inf for a choice that was skipped."""
        return self._log_probs[self._last_nodes]

    def _nodes_that_matter(self) -> list[int]:
        """Return the likeliest nodes of the frontier, such that the others together can probably be skipped."""
        if not self._frontier:
            return []
        nodes = np.array(sorted(self._frontier, key=lambda node: (self._log_probs[node], node)))
        log_prob_up_to = np.logaddexp.accumulate(self._log_probs[nodes])  # from the least likely node on
        unscored = log_prob_up_to[-1]
        choices = self.choice_log_probs()
        scored = np.logaddexp.reduce(choices)

        changes_no_probability = unscored <= scored + math.log(self._tolerance)
        if changes_no_probability and unscored < choices.max():
            return []
        # The frontier's probability is only an upper limit for its choices', so half of the tolerance is kept in hand.
        may_be_skipped = np.logaddexp(scored, unscored) + math.log(self._tolerance / 2)
        skipped_count = min(int(np.searchsorted(log_prob_up_to, may_be_skipped)), len(nodes) - 1)
        return nodes[skipped_count:].tolist()

    def _with_descendants(self, nodes: Iterable[int], stops_at_forks: bool) -> list[int]:
        """Return the nodes and their descendants, depth first. A node without children needs no run, and is omitted."""
        found = []
        waiting = sorted(nodes, reverse=True)
        while waiting:
            node = waiting.pop()
            children = self.tree.children[node]
            if children:
                found.append(node)
            if len(children) == 1 or not stops_at_forks:
                waiting += reversed(children)
        return found
