"""Divide the wordings of each fact's question between train and test, so that no prompt is in both."""

import random
from typing import NamedTuple

from recipes.synthesis.drops import Drops
from recipes.synthesis.facts import (
    CONTRADICTION,
    DUPLICATE,
    FROM_EXAMPLE,
    GIVES_ANSWER_AWAY,
    Fact,
    contradicted_questions,
)
from recipes.synthesis.prompts import borrows_from_example
from recipes.synthesis.replies import parse_reply
from recipes.synthesis.settings import SynthesizeArguments
from recipes.synthesis.writer import Reply
from recipes.toolkit import comparable_text

_MIN_TRAIN_WORDINGS = 2


class WordedFact(NamedTuple):
    fact: Fact
    train: list[str]
    test: list[str]


def divide_wordings(
    facts: list[Fact],
    replies: list[Reply],
    all_pairs: list[Fact],
    options: SynthesizeArguments,
    seed: int,
    drops: Drops,
) -> list[WordedFact]:
    """Return each fact that has enough wordings for both splits. `replies` has the other wordings of each.

    `all_pairs` also has the facts that were dropped for contradicting each other, whose questions must not come back.
    """
    candidates = [_candidates(fact, reply, drops) for fact, reply in zip(facts, replies, strict=True)]
    reworded = [
        fact._replace(question=wording)
        for fact, wordings in zip(facts, candidates, strict=True)
        for wording in wordings
    ]
    contradicted = contradicted_questions(all_pairs + reworded)

    min_count = min(options.train_wordings, _MIN_TRAIN_WORDINGS) + 1
    used: set[str] = set()
    worded_facts = []
    for fact, wordings in zip(facts, candidates, strict=True):
        distinct = []
        for wording in wordings:
            prompt = comparable_text(wording)
            if prompt in contradicted:
                drops.add("wordings", CONTRADICTION, fact.source, wording)
            elif prompt in used:
                drops.add("wordings", DUPLICATE, fact.source, wording)
            else:
                used.add(prompt)
                distinct.append(wording)

        if len(distinct) < min_count:
            drops.add("pairs", "too few distinct wordings", fact.source, fact.question)
        else:
            worded_facts.append(_divide(fact, distinct, options, seed, drops))
    return worded_facts


def _candidates(fact: Fact, reply: Reply, drops: Drops) -> list[str]:
    """Return the fact's own question, followed by the reply's usable wordings."""
    wordings = [fact.question]
    for fields in parse_reply(reply, ("question",), "wordings", fact.source, drops):
        wording = fields["question"]
        if fact.has_answer_in(wording):
            drops.add("wordings", GIVES_ANSWER_AWAY, fact.source, wording)
        elif borrows_from_example(wording, fact.question):
            drops.add("wordings", FROM_EXAMPLE, fact.source, wording)
        else:
            wordings.append(wording)
    return wordings


def _divide(fact: Fact, wordings: list[str], options: SynthesizeArguments, seed: int, drops: Drops) -> WordedFact:
    """Draw the test wordings, and leave the others for train. If there are too few, both splits get fewer."""
    wanted = options.train_wordings + options.test_wordings
    for wording in wordings[wanted:]:
        drops.add("wordings", "more than needed", fact.source, wording)
    wordings = wordings[:wanted]

    test_count = max(1, len(wordings) * options.test_wordings // wanted)
    # Each fact has a seed of its own, so that a new document doesn't move other facts' wordings to the other split.
    rng = random.Random(f"{seed} {fact.question}")
    test = rng.sample(wordings[1:], test_count)  # The first was written with the passage in view, and is trained on.
    train = [wording for wording in wordings if wording not in test]
    return WordedFact(fact, train, test)
