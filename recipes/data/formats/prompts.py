"""Rows that a model is to answer. If a row has a last answer, that is removed and becomes the scorers' reference.

{"question": "2 + 3?", "answer": "5"}      prompt_ids   <user> 2 + 3 ? <end> <assistant>
"""

from dataclasses import dataclass

import pyarrow as pa

from recipes.data.formats.base import CHAT_FIELDS, IDS, IGNORED, Format, TokenSequence
from recipes.data.formats.verdicts import LABELLED_SHAPES
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.rows.expected_calls import expected_calls
from recipes.data.types import Dropped, Example, Record, Shape


@dataclass
class Prompts(Format):
    shapes = (*LABELLED_SHAPES, Shape(("prompt",), ("input", "history", "choices", *CHAT_FIELDS)))
    required_fields = "a prompt, or messages"
    columns_hint = "prompt=COLUMN"
    schema = pa.schema({"prompt_ids": IDS})
    model_writes_answers = True

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Return the example without its last answer, and with what the scorers need to know about that answer.

        Remarks for the data report are added to `notes`.
        """
        replies = [] if example.is_tokenised else example.replies()
        last_answer = replies[-1] if replies else ""
        prompt = example.prompt

        if example.is_chat:
            prompt = example.prompt + example.answers[0]
            if prompt and prompt[-1]["role"] == "assistant":
                last_turn = prompt.pop()
                is_answered = last_turn["content"].strip() or "tool_calls" in last_turn
                example.expected_tool_calls = expected_calls(prompt, last_turn) if is_answered else None
            else:
                last_answer = ""  # The chat ends with a question that is still open.
            example.answer_turns_in_prompt = max(len(prompt) - len(example.prompt), 0)

        example.removed_answer = last_answer
        # A row with a worked answer may have its bare result in another column. That is the better reference.
        example.reference = example.reference or last_answer
        if example.is_labelled_good is False:
            notes.add(
                "answers that are labelled bad are not used as references. If the label is a class, pass "
                "--columns label= to ignore it"
            )
            example.reference = ""
            example.expected_tool_calls = None
            example.answer_turns_in_prompt = 0
        return example.with_prompt_and_answers(prompt, [])

    def texts(self, example: Example) -> list[Text]:
        """Return only the prompt's text, since the model writes the answer."""
        return [self.renderer.prompt(example)]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return one record with the prompt's ids, and set `example.length`. Drop an empty or too long prompt."""
        ids = example.prompt if example.is_tokenised else tokens[0].ids
        example.length = len(ids)
        if not ids:
            raise Dropped("the prompt is empty")
        if len(ids) >= self.token_limit:
            raise Dropped(f"the prompt has {len(ids):,} tokens, which leaves no room for an answer")
        return [{"prompt_ids": ids}]

    def sequences(self, record: Record) -> list[TokenSequence]:
        """Return the prompt as one sequence in which no token is trained on."""
        return [TokenSequence(record["prompt_ids"], [IGNORED] * len(record["prompt_ids"]))]
