"""For rows whose answers are judged whole: the prompt's tokens apart from each answer's, and the prompt cut first."""

from dataclasses import dataclass
from typing import Any, ClassVar

from datasets import Dataset
from trl.data_utils import common_prefix_length

from recipes.data.formats.base import Format, TokenSequence, with_columns
from recipes.data.render.template import TYPED_MARKERS
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.render.turns import JOINED
from recipes.data.types import ANSWER_IDS, Dropped, Example, Record, new_turn
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal

_VERBATIM = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}


@dataclass
class Completions(Format):
    max_prompt_length: int | None = None
    cut_long_rows: bool = False
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    label_smoothing_factor: float = 0.0
    is_tokenised_again: bool = False  # by a stock trainer, so the report says where that gives other tokens

    token_fields = ("max_prompt_length",)
    cuts_answers: ClassVar[bool] = True

    def check(self) -> None:
        if self.train_sampling_strategy not in ("random", "sequential", "group_by_prompt"):
            raise Refusal("These rows can't be grouped by length. Leave that out: the compact path skips padding.")
        if self.truncation_mode == "keep_end":
            raise Refusal("--truncation_mode has no effect here: prompts are cut. Leave it out.")
        if self.padding_free:
            notice("padding_free: no effect, as TRL has none for these rows; the compact path skips padding")
        if self.label_smoothing_factor:
            raise Refusal("--label_smoothing_factor has no effect where answers are judged whole. Leave it out.")
        if self.max_prompt_length and 0 < self.limit <= self.max_prompt_length:
            raise Refusal(f"--max_prompt_length leaves no room for answers. Make it less than {self.limit}.")

    def parse(self, example: Example, notes: set[str]) -> Example:
        return example

    def texts(self, example: Example) -> list[Text]:
        """The prompt, and then the prompt with each answer."""
        sides = [self.renderer.judged(example, side) for side in range(len(example.answers))]
        if JOINED in example.adapted:
            raise Dropped("with an answer of several turns, of which a server would send the earlier ones rewritten")
        text, spans = sides[0]
        return [Text(text[: spans[0][0]]) if spans else self.renderer.prompt(example), *sides]

    def prompt_and_answers(self, example: Example, tokens: list[Tokens]) -> tuple[list[int], list[list[int]]]:
        prompt, *sides = [ids for ids, _ in tokens] or [example.prompt, *(example.prompt + a for a in example.answers)]
        # In plain text, a token that merges across the boundary belongs to the answers.
        shared = min(common_prefix_length(prompt or sides[-1][:-1], side) for side in sides)
        prompt, answers = sides[0][:shared], [side[shared:] for side in sides]
        longest = max(map(len, answers))
        example.length = shared + longest
        room = self.max_prompt_length or max(self.limit - longest, self.limit // 4, 1)
        if len(prompt) > room and (self.max_prompt_length or self.cut_long_rows):
            prompt, example.cut = self._cut_prompt(example, prompt, room), "prompt cut"
        if len(prompt) + longest > self.limit:
            if not (self.cuts_answers and self.cut_long_rows):
                raise Dropped("too long")
            answers, example.cut = [answer[: self.limit - len(prompt)] for answer in answers], "answers cut"
        if len(answers) == 2 and answers[0] == answers[1]:
            raise Dropped("too long" if example.cut == "answers cut" else "equal sides")
        if self.is_tokenised_again and self.cuts_answers:
            self._compare_with_trl(example, prompt, answers)
        return prompt, answers

    def for_trainer(self, examples: Dataset) -> Dataset:
        """`DPOTrainer` and `KTOTrainer` take no tokens. So they get their text, and a template that adds nothing."""

        def as_text(record: Record) -> dict[str, Any]:
            start = self.tokenizer.decode(record["prompt_ids"])
            row: dict[str, Any] = {"prompt": [new_turn("user", start)], "chat_template_kwargs": _VERBATIM}
            for name in filter(record.__contains__, ANSWER_IDS):
                whole = self.tokenizer.decode(record["prompt_ids"] + record[name])
                row[name.removesuffix("_ids")] = [new_turn("assistant", whole[len(start) :])]
                if self._has_typed_marker(record["prompt_ids"] + record[name], whole):
                    raise Refusal(
                        f"TRL's own trainer would take a typed marker for the token, in the row {gist(whole, 200)!r}. "
                        "Remove the row, or list ReferenceTableMixin before the trainer's class."
                    )
            return row

        return with_columns(examples, lambda record: as_text(record) if "prompt_ids" in record else {})

    def _has_typed_marker(self, ids: list[int], text: str) -> bool:
        """Whether tokenising their text again gives more special tokens than `ids` have."""
        again = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if again == ids:
            return False
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return sum(token in special for token in again) > sum(token in special for token in ids)

    def _compare_with_trl(self, example: Example, prompt: list[int], answers: list[list[int]]) -> None:
        for ids in (prompt, *(prompt + answer for answer in answers)):
            text = self.tokenizer.decode(ids)
            if self.tokenizer.encode(text, add_special_tokens=False, verbose=False) == ids:
                continue
            if TYPED_MARKERS in example.adapted or self._has_typed_marker(ids, text):
                raise Dropped("with a typed marker, which TRL's trainer would take for the token")
            example.adapted.add("TRL's trainer tokenises the same text in other pieces")

    def _cut_prompt(self, example: Example, prompt: list[int], room: int) -> list[int]:
        """Keep the template's opening, if it leaves room, and the prompt's end."""
        texts = self.renderer.template.openings(example) if example.is_chat else []
        openings = [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        lengths = [common_prefix_length(ids, prompt) for ids in (*openings, [self.tokenizer.bos_token_id])]
        kept = next((length for length in lengths if length <= room * 3 // 4), 0)
        return prompt[:kept] + prompt[len(prompt) - (room - kept) :]


def completed(prompt: list[int], answer: list[int], name: str, is_target: bool) -> TokenSequence:
    return TokenSequence(prompt + answer, [-100] * len(prompt) + answer, name, is_target)
