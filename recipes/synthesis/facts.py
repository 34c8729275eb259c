"""Turn the writer's pairs of a question and an answer into facts, by keeping those that their passage supports."""

from collections import defaultdict
from typing import NamedTuple

from recipes.synthesis.drops import Drops
from recipes.synthesis.passages import Passage
from recipes.synthesis.prompts import borrows_from_example
from recipes.synthesis.quotes import plain, stands_in
from recipes.synthesis.replies import parse_reply
from recipes.synthesis.writer import Reply
from recipes.toolkit import comparable_text

GIVES_ANSWER_AWAY = "the question gives the answer away"
FROM_EXAMPLE = "the question is about the prompt's example"
CONTRADICTION = "the same question has another answer too"
DUPLICATE = "duplicate"


class Fact(NamedTuple):
    question: str
    answer: str
    quote: str
    source: str

    @property
    def comparable_answer(self) -> str:
        return comparable_text(plain(self.answer))

    def has_answer_in(self, text: str) -> bool:
        return stands_in(self.answer.removesuffix(".").casefold(), text.casefold())


def facts_of_passage(passage: Passage, reply: Reply, max_count: int, drops: Drops) -> list[Fact]:
    """Return the facts in the writer's reply about a passage, and count the pairs that are left out."""
    facts: list[Fact] = []
    for fields in parse_reply(reply, ("question", "answer", "quote"), "pairs", passage.source, drops):
        fact = Fact(**fields, source=passage.source)
        reason = _reason_to_drop(fact, passage, facts)
        if not reason and len(facts) == max_count:
            reason = "more than --questions_per_passage"
        if reason:
            _drop(fact, reason, drops)
        else:
            facts.append(fact)
    return facts


def _reason_to_drop(fact: Fact, passage: Passage, earlier_facts: list[Fact]) -> str | None:
    if not stands_in(fact.quote, passage.text):
        return "the quote is not in the passage"
    # Without this, any sentence of the passage would vouch for any answer.
    if not fact.has_answer_in(fact.quote):
        return "the answer is not in the quote"
    if fact.has_answer_in(fact.question):
        return GIVES_ANSWER_AWAY
    if borrows_from_example(fact.question, " ".join([*passage.headings, passage.text])):
        return FROM_EXAMPLE
    for earlier in earlier_facts:
        if plain(earlier.quote) == plain(fact.quote) and earlier.comparable_answer == fact.comparable_answer:
            return DUPLICATE
    return None


def with_distinct_questions(facts: list[Fact], drops: Drops) -> list[Fact]:
    """Return the first fact for each question, and none for a question that has different answers."""
    contradicted = contradicted_questions(facts)
    by_question: dict[str, Fact] = {}
    for fact in facts:
        question = comparable_text(fact.question)
        if question in contradicted:
            _drop(fact, CONTRADICTION, drops)
        elif question in by_question:
            _drop(fact, DUPLICATE, drops)
        else:
            by_question[question] = fact
    return list(by_question.values())


def contradicted_questions(facts: list[Fact]) -> set[str]:
    """Return the questions that have more than one answer, in the form in which prompts are compared."""
    answers = defaultdict(set)
    for fact in facts:
        answers[comparable_text(fact.question)].add(fact.comparable_answer)
    return {question for question, distinct in answers.items() if len(distinct) > 1}


def _drop(fact: Fact, reason: str, drops: Drops) -> None:
    drops.add("pairs", reason, fact.source, f"{fact.question} -> {fact.answer}")
