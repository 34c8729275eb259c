"""Find the texts that a model's likelihoods were measured on, so that a row's result can show them."""

from typing import Any

from recipes.data.formats.base import Format
from recipes.data.questions import split_at_last_answer
from recipes.data.types import Example, Record

_PARTS_OF_A_ROW = ("prompt", "completion", "chosen", "rejected")


def texts_of_record(example: Example, record: Record, format: Format) -> dict[str, Any]:
    """Return a record's prompt and answers under TRL's names, each as text or as messages. A document has a `text`.

    If the record is only a part of its row, or the row was given as token ids, they are decoded from its tokens.
    """
    is_whole_row = len(example.records) == 1 and not example.is_tokenised
    if is_whole_row and format.has_prompts and "prompt" in example.row:
        return {name: example.row[name] for name in _PARTS_OF_A_ROW if name in example.row}

    decode = format.tokenizer.decode
    sequences = format.sequences(record)
    if not format.has_prompts:
        return {"text": decode(sequences[0].ids, skip_special_tokens=True)}

    prompt_ids, _ = split_at_last_answer(sequences[0])
    texts = {"prompt": decode(prompt_ids)}
    answer_names = ("chosen", "rejected") if format.is_pair else ("completion",)
    for name, sequence in zip(answer_names, sequences, strict=False):
        _, answer_ids = split_at_last_answer(sequence)
        texts[name] = decode(answer_ids, skip_special_tokens=True)
    return texts
