"""Turn examples into the tokens that a recipe trains on. Training, evaluation and generation all come through here."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa
from transformers import PreTrainedTokenizerBase
from trl.data_utils import common_prefix_length

from recipes.data.chat import ChatFormat
from recipes.data.rows import BadRow, Dropped, Encoded, Example, Record

Outcome = Encoded | Dropped | BadRow
Spans = list[tuple[int, int]]
_IDS = pa.list_(pa.int32())
_UNLIMITED = 1 << 40


@dataclass
class Encoder:
    """Each field after `vocab_size` is filled from the setting of the same name."""

    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    max_length: int | None = None

    schema: ClassVar[pa.Schema] = pa.schema({"input_ids": _IDS, "labels": _IDS})
    takes_pairs: ClassVar[bool] = False

    def texts(self, example: Example) -> tuple[list[str], Spans]:
        """The texts to tokenise for `example`, and the spans to train on in the first."""
        raise NotImplementedError

    def finish(self, example: Example, tokens: list[list[int]], trained: Spans) -> Encoded | Dropped:
        """The record, from the tokens of those texts and the spans as token positions."""
        raise NotImplementedError

    def assemble(self, records: Iterable[Record]) -> Iterable[Record]:
        """The training examples that a run of kept rows gives."""
        return records

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: its BOS, or nothing."""
        wrapped, bare = (self.tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        return wrapped[: wrapped.index(bare[0])] if bare else []

    @property
    def limit(self) -> int:
        return self.max_length or _UNLIMITED

    def encode(self, examples: Sequence[Example], notes: set[str]) -> list[Outcome]:
        """One outcome an example, from a single call of the tokenizer."""
        plans: list[tuple[Example, list[str], Spans] | BadRow] = []
        for example in examples:
            try:
                example = self.chat.fitted(example, notes) if example.is_chat else example
                plans.append((example, *(self._checked_ids(example) if example.is_tokenised else self.texts(example))))
            except BadRow as error:
                plans.append(error)
        texts = [text for plan in plans if not isinstance(plan, BadRow) for text in plan[1]]
        batch = self.tokenizer(texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False)
        outcomes: list[Outcome] = []
        place = 0
        for plan in plans:
            if isinstance(plan, BadRow):
                outcomes.append(plan)
                continue
            example, own, spans = plan
            bare = batch["input_ids"][place : place + len(own)]
            tokens = [self._started(ids, example.is_chat) for ids in bare]
            if spans:
                added = len(tokens[0]) - len(bare[0])
                spans = [
                    (start + added, stop + added) for start, stop in self._token_spans(batch, place, own[0], spans)
                ]
            outcomes.append(self.finish(example, tokens, spans))
            place += len(own)
        return outcomes

    def prompt_ids(self, example: Example) -> list[int]:
        """The prompt alone, ready for generation."""
        if example.is_tokenised:
            return example.prompt
        example = self.chat.fitted(example, set()) if example.is_chat else example
        return self._started(self._bare_ids(self.prompt_text(example)), example.is_chat)

    def prompt_text(self, example: Example) -> str:
        return self.chat.render(example.prompt, example.template_kwargs, True) if example.is_chat else example.prompt

    def with_end(self, text: str) -> str:
        return text if text.endswith(self.tokenizer.eos_token) else text + self.tokenizer.eos_token

    def _bare_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _started(self, ids: list[int], is_chat: bool) -> list[int]:
        """One BOS at most: a template writes its own, and plain text gets the tokenizer's unless it has it."""
        return ids if is_chat or ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def _token_spans(self, batch: Any, place: int, text: str, spans: Spans) -> Spans:
        if batch.encodings is None:  # a tokenizer without offsets
            ids = batch["input_ids"][place]
            ends = [common_prefix_length(self._bare_ids(text[:end]), ids) for span in spans for end in span]
            return list(zip(ends[::2], ends[1::2], strict=True))
        offsets = batch.encodings[place].offsets
        # A token that straddles the start of an answer is trained, since the model has to write it.
        return [
            (bisect_right(offsets, start, key=lambda o: o[1]), bisect_left(offsets, stop, key=lambda o: o[0]))
            for start, stop in spans
        ]

    def _checked_ids(self, example: Example) -> tuple[list[str], Spans]:
        labels = [label for label in example.labels or () if label != -100]
        for ids in (example.prompt, *example.answers, labels):
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise BadRow(
                    f"the id {wrong} is outside the model's {self.vocab_size:,} tokens. Tokenise it for this model"
                )
        return [], []


@dataclass
class AnswerEncoder(Encoder):
    """Labels on the answer and its end token."""

    assistant_only_loss: bool = True
    completion_only_loss: bool | None = None
    truncation_mode: str = "keep_start"

    def texts(self, example: Example) -> tuple[list[str], Spans]:
        if example.is_chat:
            text, spans = self.chat.answered(example)
            return [text], spans
        return [self.with_end(example.prompt + example.answers[0]), *[example.prompt] * bool(example.prompt)], []

    def finish(self, example: Example, tokens: list[list[int]], trained: Spans) -> Encoded | Dropped:
        ids = example.prompt + example.answers[0] if example.is_tokenised else tokens[0]
        if example.is_tokenised:
            trained = [(len(example.prompt), len(ids))]
        elif not example.is_chat:
            trained = [(common_prefix_length(tokens[1], ids) if example.prompt else 0, len(ids))]
        if self.completion_only_loss is False or (example.is_chat and not self.assistant_only_loss):
            trained = [(0, len(ids))]
        labels = [-100] * len(ids)
        for start, stop in trained:
            labels[start:stop] = ids[start:stop]
        labels = example.labels or labels
        kept = slice(-self.limit, None) if self.truncation_mode == "keep_end" else slice(self.limit)
        is_cut = len(ids) > self.limit
        if max(labels[kept][1:], default=-100) == -100:
            return Dropped("too long" if is_cut else "nothing to train on")
        cut = "start cut" if self.truncation_mode == "keep_end" else "end cut"
        return Encoded({"input_ids": ids[kept], "labels": labels[kept]}, len(ids), cut if is_cut else None)


@dataclass
class DocumentEncoder(Encoder):
    """Every token, with the documents joined by EOS and cut into blocks."""

    min_length: int = 0

    def texts(self, example: Example) -> tuple[list[str], Spans]:
        if example.is_chat:
            text = self.chat.render(example.prompt + example.answers[0], example.template_kwargs)
            return [self.with_end(text.rstrip())], []
        return [self.with_end(example.prompt + example.answers[0])], []

    def finish(self, example: Example, tokens: list[list[int]], trained: Spans) -> Encoded | Dropped:
        ids = example.prompt + example.answers[0] if example.is_tokenised else tokens[0]
        end = [self.tokenizer.eos_token_id] * (ids[-1] != self.tokenizer.eos_token_id)
        if len(ids) < self.min_length:
            return Dropped("too short")
        return Encoded({"input_ids": ids + end, "labels": (example.labels or ids) + end}, len(ids + end))

    def assemble(self, records: Iterable[Record]) -> Iterator[Record]:
        rest: Record = {"input_ids": [], "labels": []}
        for record in records:
            joined = {name: rest[name] + record[name] for name in rest}
            whole = len(joined["input_ids"]) // self.limit * self.limit
            for start in range(0, whole, self.limit):
                yield {name: values[start : start + self.limit] for name, values in joined.items()}
            rest = {name: values[whole:] for name, values in joined.items()}
        if len(rest["input_ids"]) > 1:  # a block's first token is never predicted
            yield rest


@dataclass
class PairEncoder(Encoder):
    """A prompt and two answers, which end at their end token. The prompt is cut first."""

    max_prompt_length: int | None = None

    schema = pa.schema({"prompt_ids": _IDS, "chosen_ids": _IDS, "rejected_ids": _IDS})
    takes_pairs = True

    def texts(self, example: Example) -> tuple[list[str], Spans]:
        return [self.prompt_text(example), *(self.side_text(example, side) for side in range(len(example.answers)))], []

    def side_text(self, example: Example, side: int) -> str:
        if not example.is_chat:
            return self.with_end(example.prompt + example.answers[side])
        text, spans = self.chat.answered(example, side)
        return text[: spans[-1][1]] if spans else text

    def finish(self, example: Example, tokens: list[list[int]], trained: Spans) -> Encoded | Dropped:
        prompt, *sides = tokens or [example.prompt, *(example.prompt + answer for answer in example.answers)]
        # A token that merges across the boundary belongs to the answers.
        shared = min(common_prefix_length(prompt or sides[-1][:-1], side) for side in sides)
        prompt, answers = sides[0][:shared], [side[shared:] for side in sides]
        longest = max(map(len, answers))
        room = self.max_prompt_length or max(self.limit - longest, self.limit // 4, 1)
        cut = None
        if len(prompt) > room:
            prompt, cut = self._cut_prompt(example, prompt, room), "prompt cut"
        if len(prompt) + longest > self.limit:
            if not self.cuts_answers:
                return Dropped("too long")
            answers, cut = [answer[: self.limit - len(prompt)] for answer in answers], "answers cut"
        if answers[0] == answers[-1] and len(answers) == 2:
            return Dropped("too long" if cut == "answers cut" else "equal sides")
        record = {"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[-1], "margin": example.margin}
        return Encoded({name: record[name] for name in self.schema.names}, shared + longest, cut)

    cuts_answers: ClassVar[bool] = True

    def _cut_prompt(self, example: Example, prompt: list[int], room: int) -> list[int]:
        openings = [self._bare_ids(text) for text in self.chat.openings(example)] if example.is_chat else []
        lengths = [common_prefix_length(ids, prompt) for ids in (*openings, [self.tokenizer.bos_token_id])]
        kept = next((length for length in lengths if length <= room * 3 // 4), 0)
        return prompt[:kept] + prompt[len(prompt) - (room - kept) :]


@dataclass
class ScoredPairEncoder(PairEncoder):
    """Pairs for a reward model, rendered to the template's last character as they will be when it is used."""

    schema = PairEncoder.schema.append(pa.field("margin", pa.float64()))
    cuts_answers = False

    def side_text(self, example: Example, side: int) -> str:
        if not example.is_chat:
            return super().side_text(example, side)
        return self.chat.render(example.prompt + example.answers[side], example.template_kwargs)


def prompt_and_answer(record: Record) -> tuple[list[int], list[int]]:
    """A record's last answer and all that precedes it. A document is split after its first few tokens."""
    if "prompt_ids" in record:
        return record["prompt_ids"] or record["chosen_ids"][:1], record["chosen_ids"]
    ids, labels = record["input_ids"], record["labels"]
    stop = max(index for index, label in enumerate(labels) if label != -100) + 1
    start = next((index + 1 for index in reversed(range(stop)) if labels[index] == -100), min(32, stop // 2))
    return ids[:start], ids[start:stop]


def reference_answer(example: Example, record: Record, tokenizer: PreTrainedTokenizerBase) -> str:
    """The answer that `prompt_and_answer` leaves off, whole: the record's may have lost its end."""
    if example.is_tokenised or not example.prompt:
        return tokenizer.decode(prompt_and_answer(record)[1], skip_special_tokens=True)
    if not example.is_chat:
        return example.answers[0]
    replies = [m["content"] for m in example.answers[0] if m["role"] == "assistant" and m.get("weight") != 0]
    turns = sum(trained for trained, _ in groupby(label != -100 for label in record.get("labels", ())))
    return replies[min(turns, len(replies)) - 1]
