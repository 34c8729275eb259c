"""Rows to be answered. A last answer that a row already has is left off.

{"question": "2 + 3?", "answer": "5"}      prompt_ids   <user> 2 + 3 ? <end> <assistant>
"""

from dataclasses import dataclass

import pyarrow as pa

from recipes.data.formats.base import CHAT_FIELDS, IDS, Format, TokenSequence
from recipes.data.formats.verdicts import LABELLED_SHAPES
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.rows.calls import expected_calls
from recipes.data.types import Dropped, Example, Record, Shape


@dataclass
class Prompts(Format):
    shapes = (*LABELLED_SHAPES, Shape(("prompt",), ("input", "history", "choices", *CHAT_FIELDS)))
    needs = "a prompt, or messages"
    columns_hint = "prompt=COLUMN"
    schema = pa.schema({"prompt_ids": IDS})
    answers_per_row = 0

    def parse(self, example: Example, notes: set[str]) -> Example:
        prompt, replies = example.prompt, [] if example.is_tokenised else example.replies()
        result, example.reference = example.reference, replies[-1] if replies else ""
        if example.is_chat:
            prompt = prompt + example.answers[0]
            if prompt and prompt[-1]["role"] == "assistant":
                prompt, last = prompt[:-1], prompt[-1]
                is_answered = last["content"].strip() or "tool_calls" in last
                example.calls = expected_calls(prompt, last) if is_answered else None
            else:
                example.reference = ""
            example.answered_turns = max(len(prompt) - len(example.prompt), 0)
        example.own_answer, example.reference = example.reference, result or example.reference
        if example.verdict is False:
            notes.add("answers that are labelled bad are no references; for a class, pass --columns label=")
            example.reference = ""
            example.calls = None
            example.answered_turns = 0
        return example.with_sides(prompt, [])

    def texts(self, example: Example) -> list[Text]:
        return [self.renderer.prompt(example)]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        ids = example.prompt if example.is_tokenised else tokens[0].ids
        example.length = len(ids)
        if not 0 < len(ids) < self.limit:
            raise Dropped(f"the prompt has {len(ids):,} tokens, which leaves the model nothing to do")
        return [{"prompt_ids": ids}]

    def sequences(self, record: Record) -> list[TokenSequence]:
        return [TokenSequence(record["prompt_ids"], [-100] * len(record["prompt_ids"]))]
