"""Rows of plain text. The documents are joined with EOS, and cut into blocks of `max_length` tokens.

{"text": "a b c"}          block 1   a b c <eos>
{"text": "d e f g h"}      block 2   d e f g        Every token is trained.
                           block 3   h <eos>
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from recipes.data.formats.base import Format
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.types import Dropped, Example, Record


@dataclass
class Documents(Format):
    min_train_seq_length: int = 0
    min_eval_seq_length: int = 0

    stored_name = "DocumentEncoder"
    token_fields = ("min_length",)
    intended_drops: ClassVar = {"too short": "Lower --min_train_seq_length or --min_eval_seq_length"}
    has_prompts = False
    takes_images = False
    columns_hint = "text=COLUMN"

    @property
    def min_length(self) -> int:
        """The fewest tokens that a document of this split must have to be kept."""
        return self.min_train_seq_length if self.is_train else self.min_eval_seq_length

    def texts(self, example: Example) -> list[Text]:
        """Return the whole row as one text that ends with the end-of-sequence token."""
        text = self.renderer.render_full_text(example).text.rstrip()
        return [Text(self.renderer.with_eos(text))]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return the document's one record, ending with the end token, and set `example.length`. Drop a short one."""
        ids = example.prompt + example.answers[0] if example.is_tokenised else tokens[0].ids
        if len(ids) < self.min_length:
            raise Dropped("too short")
        labels = example.row.get("labels") or ids  # A tokenised row may bring its own.
        eos_id = self.tokenizer.eos_token_id
        missing_eos = [] if ids[-1] == eos_id else [eos_id]
        example.length = len(ids) + len(missing_eos)
        return [{"input_ids": ids + missing_eos, "labels": labels + missing_eos}]

    def assemble(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield blocks of `max_length` tokens, and then a shorter one with what is left."""
        block_length = self.token_limit
        ids: list[int] = []
        labels: list[int] = []
        for record in records:
            ids += record["input_ids"]
            labels += record["labels"]
            end_of_full_blocks = len(ids) // block_length * block_length
            for start in range(0, end_of_full_blocks, block_length):
                block = slice(start, start + block_length)
                yield {"input_ids": ids[block], "labels": labels[block]}
            del ids[:end_of_full_blocks]
            del labels[:end_of_full_blocks]
        if len(ids) > 1:  # A block's first token is never predicted, so a single token would teach nothing.
            yield {"input_ids": ids, "labels": labels}
