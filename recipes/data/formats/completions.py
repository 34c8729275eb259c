"""What pairs and labelled rows have in common: each answer is scored as a whole, so the prompt is stored apart from it.

If such a row is too long, its prompt is truncated before its answers are.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from recipes.data.formats.base import IGNORED, TokenSequence, TruncatingFormat, to_rows
from recipes.data.render.template import SPECIAL_TOKEN_TEXT_REMARK
from recipes.data.render.tokenise import Text, Tokens, common_prefix_length
from recipes.data.render.turns import KEPT_AS_ONE_SEQUENCE_REMARK
from recipes.data.types import ANSWER_ID_COLUMNS, Dropped, Example, Record, new_turn
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from datasets import Dataset

_TEMPLATE_THAT_ADDS_NOTHING = "{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass
class Completions(TruncatingFormat):
    max_prompt_length: int | None = None
    padding_free: bool = False
    label_smoothing_factor: float = 0.0
    # The rows are for the user's own TRL trainer, which tokenises their text again. Any differences are reported.
    is_retokenised_by_trl: bool = False

    token_fields = ("max_prompt_length",)
    truncates_answers: ClassVar[bool] = True

    def check(self) -> None:
        """Raise `Refusal` for settings that a recipe which scores whole answers can't use. Warn of --padding_free."""
        if self.train_sampling_strategy not in ("random", "sequential", "group_by_prompt"):
            raise Refusal(
                "This recipe can't group rows by length. Remove --train_sampling_strategy. The fast path skips "
                "padding anyway."
            )
        if self.truncation_mode == "keep_end":
            raise Refusal("--truncation_mode has no effect in this recipe, which truncates prompts first. Remove it.")
        if self.padding_free:
            notice(
                "--padding_free has no effect, because TRL doesn't support it for this recipe. Continuing without it. "
                "The fast path skips padding anyway."
            )
        if self.label_smoothing_factor:
            raise Refusal("--label_smoothing_factor has no effect in a recipe that scores whole answers. Remove it.")
        if self.max_prompt_length and 0 < self.token_limit <= self.max_prompt_length:
            raise Refusal(
                f"--max_prompt_length leaves no room for answers. Set that flag to less than {self.token_limit}."
            )

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Return the example unchanged, so that a pair keeps both of its answers."""
        return example

    def texts(self, example: Example) -> list[Text]:
        """Return the prompt alone, followed by the prompt with each answer."""
        with_answers = [self.renderer.render_scored_answer(example, side) for side in range(len(example.answers))]
        if KEPT_AS_ONE_SEQUENCE_REMARK in example.adapted:
            raise Dropped(
                "the answer has several turns, and this chat template changes earlier turns. Give each answer a row "
                "of its own"
            )

        first_text, answer_spans = with_answers[0]
        if answer_spans:
            answer_start, _ = answer_spans[0]
            return [Text(first_text[:answer_start]), *with_answers]
        return [self.renderer.prompt(example), *with_answers]

    def prompt_and_answers(self, example: Example, tokens: list[Tokens]) -> tuple[list[int], list[list[int]]]:
        """Return the token ids of the prompt and of each answer, truncated to fit, or raise `Dropped`."""
        prompt, answers = self._split_at_end_of_prompt(example, tokens)
        longest_answer = max(len(answer) for answer in answers)
        example.length = len(prompt) + longest_answer

        # However long the answers are, the prompt may keep a quarter of the length.
        prompt_room = self.max_prompt_length or max(self.token_limit - longest_answer, self.token_limit // 4, 1)
        may_truncate_prompt = self.max_prompt_length or self.cut_long_rows
        if len(prompt) > prompt_room and may_truncate_prompt:
            prompt = self._truncate_prompt(example, prompt, prompt_room)
            example.truncation = "prompt cut"

        if len(prompt) + longest_answer > self.token_limit:
            if not (self.truncates_answers and self.cut_long_rows):
                raise Dropped("too long")
            answers = [answer[: self.token_limit - len(prompt)] for answer in answers]
            example.truncation = "answers cut"

        if len(answers) == 2 and answers[0] == answers[1]:
            raise Dropped("too long" if example.truncation == "answers cut" else "equal sides")
        if self.is_retokenised_by_trl and self.truncates_answers:  # `RewardTrainer` takes the tokens as they are.
            self._compare_with_trl(example, prompt, answers)
        return prompt, answers

    def for_trainer(self, examples: Dataset) -> Dataset:
        """Add the text of the tokens to each row, since an unmodified `DPOTrainer` or `KTOTrainer` takes only text."""

        def add_text_columns(batch: dict[str, list]) -> dict[str, list]:
            if "prompt_ids" not in batch:  # Another column is being read alone.
                return batch
            rows = [self._as_text_row(record) for record in to_rows(batch)]
            names = rows[0].keys() if rows else ()
            return batch | {name: [row[name] for row in rows] for name in names}

        return examples.with_transform(add_text_columns)

    def _split_at_end_of_prompt(self, example: Example, tokens: list[Tokens]) -> tuple[list[int], list[list[int]]]:
        """Return the prompt's token ids, and for each answer the ids that follow the prompt."""
        if example.is_tokenised:
            prompt = example.prompt
            sequences = [example.prompt + answer for answer in example.answers]
        else:
            prompt, *sequences = [ids for ids, _ in tokens]
        if not prompt:  # The prompt is then all that the answers start with, as long as each keeps a token.
            prompt = sequences[-1][:-1]
        # In plain text, a token that spans the end of the prompt and the start of an answer belongs to the answer.
        prompt_length = min(common_prefix_length(prompt, sequence) for sequence in sequences)
        return sequences[0][:prompt_length], [sequence[prompt_length:] for sequence in sequences]

    def _truncate_prompt(self, example: Example, prompt: list[int], room: int) -> list[int]:
        """Return `room` tokens of the prompt: its end, and the template's opening if that takes at most 3/4 of them."""
        opening_texts = self.renderer.template.prompt_beginnings(example) if example.is_chat else []
        openings = [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in opening_texts]
        if self.tokenizer.bos_token_id is not None:
            openings.append([self.tokenizer.bos_token_id])

        lengths = (common_prefix_length(opening, prompt) for opening in openings)
        start_length = next((length for length in lengths if length <= room * 3 // 4), 0)
        end_length = room - start_length
        return prompt[:start_length] + prompt[len(prompt) - end_length :]

    def _as_text_row(self, record: Record) -> dict[str, Any]:
        """Return a record as messages, with a chat template that gives exactly the text of its tokens."""
        prompt_text = self.tokenizer.decode(record["prompt_ids"])
        row: dict[str, Any] = {
            "prompt": [new_turn("user", prompt_text)],
            "chat_template_kwargs": {"chat_template": _TEMPLATE_THAT_ADDS_NOTHING},
        }
        for name in ANSWER_ID_COLUMNS:
            if name not in record:
                continue
            ids = record["prompt_ids"] + record[name]
            text = self.tokenizer.decode(ids)
            if self._spells_special_token(ids, text):
                raise Refusal(
                    f"The row {gist(text, 200)!r} contains the text of a special token, which TRL's own trainer would "
                    "mistake for the token itself. Remove the row, or add ReferenceTableMixin to your trainer's base "
                    "classes."
                )
            row[name.removesuffix("_ids")] = [new_turn("assistant", text[len(prompt_text) :])]
        return row

    def _spells_special_token(self, ids: list[int], text: str) -> bool:
        """Return whether `text`, the decoded `ids`, has more special tokens than they do when it is tokenised again."""
        retokenised = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if retokenised == ids:
            return False
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return sum(token in special for token in retokenised) > sum(token in special for token in ids)

    def _compare_with_trl(self, example: Example, prompt: list[int], answers: list[list[int]]) -> None:
        """Note on the example if TRL would tokenise its text differently. Drop it if special tokens would differ."""
        for ids in (prompt, *(prompt + answer for answer in answers)):
            text = self.tokenizer.decode(ids)
            if self.tokenizer.encode(text, add_special_tokens=False, verbose=False) == ids:
                continue
            if SPECIAL_TOKEN_TEXT_REMARK in example.adapted or self._spells_special_token(ids, text):
                raise Dropped("the text spells out a special token, which TRL's trainer would turn into that token")
            example.adapted.add("TRL's trainer will split the same text into different tokens")


def answer_sequence(prompt: list[int], answer: list[int], name: str, is_target: bool) -> TokenSequence:
    """Return the prompt followed by the answer, with only the answer's tokens scored."""
    return TokenSequence(prompt + answer, [IGNORED] * len(prompt) + answer, name, is_target)
