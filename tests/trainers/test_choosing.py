"""Choices are scored as a prefix tree, against one plain forward pass for each choice."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from trainers.choosing.batches import Choosing, choice_log_probs
from trainers.choosing.tree import ChoiceTree, TreeSearch
from trainers.compact import trees
from trainers.prefix_cache import PrefixCache

from support import tiny

SHARING = ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma3_text", "deepseek_v3", "qwen3_moe", "phi3"]
PLAIN = ["bloom", "gemma2", "lfm2"]
# One is the start of another, and two are equal.
CHOICES = [[5, 6, 7, 2], [5, 6, 8, 9, 2], [5, 6], [10, 2], [10, 2], [11, 12, 13, 14, 15, 16, 2]]


def some_prompts(prefix_length=20):
    draw = random.Random(0)
    prefix = draw.choices(range(3, 300), k=prefix_length)
    return prefix, [prefix + draw.choices(range(3, 300), k=length) for length in (1, 40, 7, 18)]


def scored(model, rows, prefixes):
    found = {}
    choice_log_probs(model, rows, prefixes, found.update)
    return np.array([found[index] for index in range(len(rows))])


def one_by_one(model, prompts, choices):
    return [
        [tiny.log_prob(model, prompt + ids, [-100] * len(prompt) + ids)[0] for ids in choices] for prompt in prompts
    ]


def tokens_run(model):
    """Return a list that gets the number of tokens of each of the model's passes from now on."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


@pytest.mark.parametrize("kind", SHARING + PLAIN)
def test_each_choice_gets_the_log_probability_of_a_plain_pass(kind, models, monkeypatch):
    monkeypatch.setattr(trees, "_MAX_TOKENS_ON_CPU", 24)  # Prompts and trees then take several passes each.
    model = AutoModelForCausalLM.from_pretrained(models(kind), attn_implementation="eager")
    prefix, prompts = some_prompts()
    prefixes = PrefixCache(model)
    prefixes.expect([prefix])
    rows = [Choosing(prompt, ChoiceTree(CHOICES), scores_every_choice=True) for prompt in prompts]
    np.testing.assert_allclose(scored(model, rows, prefixes), one_by_one(model, prompts, CHOICES), atol=2e-4)
    assert prefixes.can_share_trees == (kind in SHARING)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_skipping_unlikely_choices_changes_no_probability(kind, models):
    model = AutoModelForCausalLM.from_pretrained(models(kind, initializer_range=1.0))  # It is very sure of itself.
    draw = random.Random(1)
    choices = [[*draw.choices(range(3, 300), k=draw.randint(1, 3)), 2] for _ in range(40)]
    _, prompts = some_prompts()
    for prompt in prompts:  # Each prompt gets one likely choice, as it has with a trained classifier.
        choices.append(model.generate(torch.tensor([prompt]), max_new_tokens=2, do_sample=False)[0, -2:].tolist())
    rows = [Choosing(prompt, ChoiceTree(choices), required_choices=[7]) for prompt in prompts]
    found = torch.tensor(scored(model, rows, PrefixCache(model)))
    expected = torch.tensor(one_by_one(model, prompts, choices), dtype=torch.float64)

    assert found.isinf().sum() > found.numel() / 4
    torch.testing.assert_close(found.softmax(-1), expected.softmax(-1), rtol=0, atol=1e-4)
    torch.testing.assert_close(found[:, 7], expected[:, 7], rtol=1e-4, atol=0)


def test_every_token_runs_once_and_an_expected_prefix_once_for_all_calls(models):
    model = AutoModelForCausalLM.from_pretrained(models())
    prefix, prompts = some_prompts(prefix_length=200)
    prefixes = PrefixCache(model)
    assert prefixes.can_share_trees
    counts = tokens_run(model)
    for prompt in prompts:
        prefixes.expect([prefix])
        scored(model, [Choosing(prompt, ChoiceTree(CHOICES), scores_every_choice=True)], prefixes)
    inner_nodes = len({tuple(ids[:length]) for ids in CHOICES for length in range(1, len(ids))})
    assert sum(counts) == len(prefix) + sum(len(prompt) - len(prefix) + inner_nodes for prompt in prompts)


@given(
    choices=st.lists(
        st.lists(st.integers(0, 3), min_size=1, max_size=5).map(tuple), min_size=2, max_size=30, unique=True
    ),
    sharpness=st.floats(0, 30),
    takes_whole_branches=st.booleans(),
)
def test_a_search_skips_no_more_than_its_tolerance(choices, sharpness, takes_whole_branches):
    tree = ChoiceTree([*ids, 4] for ids in choices)
    logits = torch.tensor(np.random.default_rng(0).normal(size=(len(tree.token_ids), 6)) * sharpness)
    log_probs = logits.log_softmax(-1).numpy()
    search = TreeSearch(tree, tolerance=1e-3)
    while nodes := search.nodes_to_run(takes_whole_branches):
        for node in nodes:
            search.add_scores(node, log_probs[node, tree.next_token_ids(node)])

    paths = [tree.path_to(node) for node in tree.last_nodes]
    expected = torch.tensor([sum(log_probs[tree.parents[n], tree.token_ids[n]] for n in path) for path in paths])
    found = torch.tensor(search.choice_log_probs())
    assert found.max() == pytest.approx(expected.max())
    assert expected.softmax(0)[found.isinf()].sum() <= 1e-3
