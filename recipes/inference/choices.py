"""The choices that `--choices` names, and their tokens after a prompt. [[ ]] is scored:

a row's own choices, as in lm-eval     Question: ... Answer:[[ plum]]
labels, as they were trained           <user> ... <assistant> [[card <end>]]      which is no part of card_fee
"""

import json
import os
from dataclasses import replace

from recipes.data.encode import encode_chunk
from recipes.data.formats.base import Format, TokenSequence
from recipes.data.formats.completions import answer_sequence
from recipes.data.questions import split_at_last_answer
from recipes.data.read.options import ReadOptions
from recipes.data.read.text import TextFile
from recipes.data.types import Example, new_turn
from recipes.task.record import TrainingRecord
from trainers.models.endings import PROBE_QUESTION
from trainers.models.source import find_model
from trainers.runtime.errors import Refusal


def read_labels(given: list[str], encoding: str | None) -> list[str]:
    if len(given) > 1:
        return list(dict.fromkeys(given))
    [name] = given
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        labels = TrainingRecord.read(find_model(path)).labels
        if not labels:
            raise Refusal(f"--choices: {name} has no small set of train answers on record. Name a file of them.")
        return labels
    try:
        lines = list(TextFile(path, name, set(), ReadOptions(encoding)).lines())
    except OSError as error:
        raise Refusal(f"--choices: can't read {name}: {error.strerror}. Name a file with one choice a line.") from error
    labels = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if len(labels) < 2:
        raise Refusal(f"--choices: {name} has fewer than two choices. Write one a line.")
    return labels


class ChoiceTokens:
    def __init__(self, format: Format, positions: int) -> None:
        """`format` is that of answers to learn."""
        self.format, self.positions = format, positions
        self._markers = {number for token, number in format.tokenizer.get_added_vocab().items() if token.strip()}
        self._known: dict[str, list[list[int]]] = {}

    def sequences(self, example: Example, labels: list[str] | None) -> list[TokenSequence]:
        if example.is_tokenised:
            raise Refusal(f"{example.location}: choices can't follow token ids. Give the prompt as text.")
        if example.is_chat and labels:  # after a template's header, they have the same tokens whatever was asked
            [(prompt, _)], key = self._encoded(example, labels[:1]), json.dumps(example.template_kwargs, default=str)
            if key not in self._known:
                self._known[key] = [
                    ids for _, ids in self._encoded(example.with_prompt_and_answers([PROBE_QUESTION], []), labels)
                ]
            sides = [(prompt, ids) for ids in self._known[key]]
        else:
            sides = self._encoded(example, labels or example.choices)
        sequences = []
        for prompt, answer in sides:
            while not labels and len(answer) > 1 and answer[-1] in self._markers:
                answer = answer[:-1]
            if example.images and len(prompt) + len(answer) > self.positions:
                raise Refusal(f"{example.location} is too long with its images. Use --processor_kwargs to shrink them.")
            sequences.append(answer_sequence(prompt[len(answer) - self.positions :], answer, "", True))
        return sequences

    def _encoded(self, example: Example, choices: list[str]) -> list[tuple[list[int], list[int]]]:
        answers = [[new_turn("assistant", choice)] if example.is_chat else choice for choice in choices]
        rows = [replace(example, records=[]).with_prompt_and_answers(example.prompt, [answer]) for answer in answers]
        encoded, _ = encode_chunk(self.format, rows)
        for problem in filter(None, (row.problem for row in encoded)):
            raise Refusal(f"{example.location}: a choice can't be scored: {problem}. Correct it.")
        return [split_at_last_answer(self.format.sequences(row.records[-1])[0]) for row in encoded]
