"""What `evaluate` and `generate` ask of a model, whether it is local or served."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recipes.config.arguments import AskArguments, DataArguments
from recipes.config.values import instantiate
from recipes.data.formats.base import Format
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.report import RowCounts
from recipes.data.rows.shapes import FIELDS, Recogniser
from recipes.data.selection import PromptSplit, SplitRule, select_train_and_eval_rows
from recipes.data.types import BadRow, Example
from recipes.inference.answers import Answer
from recipes.inference.settings import InferenceArguments
from recipes.storage.journal import Journal
from recipes.task.record import TrainingRecord
from trainers.runtime.console import notice


class Choice(NamedTuple):
    text: str  # empty where a server gave none of them
    probability: float | None = None  # among the choices. A server gives none
    text_by_character: str | None = None  # the likeliest for its length, as in lm-eval's acc_norm
    is_cut: bool = False
    missing: str = ""  # why a server gave no reply
    log_probs: dict[str, float] | None = None  # of each choice, among the choices. A server gives none


class Model:
    tokenizer: Any = None
    writes_text = True

    def __init__(self, name: str, args: InferenceArguments, asking: AskArguments) -> None:
        self.name, self.args, self.data = name, args, instantiate(DataArguments, vars(asking))
        self.record = TrainingRecord()
        self.split_seed = args.seed  # for --eval_fraction
        self.split_rule: SplitRule = PromptSplit
        self.journal = Journal()

    # From rows to questions.

    @property
    def system_prompt(self) -> str:
        return (self.record.system_prompt or "") if self.data.system_text is None else self.data.system_text

    @property
    def trained_as(self) -> str:
        return "chat"

    @property
    def prompt_column(self) -> str:
        return "question" if self.trained_as == "question" else "prompt"

    def format(self, kind: type[Format], max_length: int | None = None) -> Format:
        raise NotImplementedError

    def recogniser(self, format: Format, chat_template: str | None = None) -> Recogniser:
        """By default, strings go through the template if the model is one for chats."""
        chosen = self.data.chat_template
        if chosen == "auto":
            chosen = chat_template or ("tokenizer" if self.trained_as == "chat" else "messages")
        recogniser = Recogniser(format, self.data, chosen)
        recogniser.system_prompt = self.system_prompt if format.has_prompts else ""
        return recogniser

    def recogniser_as_trained(self, format: Format) -> Recogniser:
        """Return one that puts strings through the chat template, or not, as the model's training did."""
        templates = {"chat": "tokenizer", "question": "messages"}
        return self.recogniser(format, templates.get(self.record.prompt_format or "", "auto"))

    def kept(self, examples: Iterable[Example], format: Format, counts: RowCounts, skips: bool) -> Iterator[Example]:
        """Those that it can be asked, with their records. `skips` is for bad rows."""
        raise NotImplementedError

    def use_columns_of(self, record: TrainingRecord, needs_answers: bool, finds_eval_split: bool) -> None:
        """Take a training's template and answer columns, where the user gave none and the rows have those columns."""
        fields = {"prompt_template": "prompt", **({"answer_columns": "completion"} if needs_answers else {})}
        for name, field in fields.items():
            is_given = getattr(self.data, name) or set(FIELDS[field]) & set(self.data.columns or ())
            if is_given or not getattr(record, name):
                continue
            changed = replace(self.data, **{name: getattr(record, name)})
            recogniser = Recogniser(self.format(Prompts), replace(changed, columns=None))
            train, held = select_train_and_eval_rows(changed, recogniser, self.args.seed, finds_eval_split)
            rows = (held or train).sources[0].rows(set(), recogniser.is_known)  # type: ignore[union-attr]
            try:
                recogniser.composer.composed(next((row.fields for row in rows if isinstance(row.fields, dict)), {}))
                self.data = changed
            except BadRow as error:
                notice(f"{self.name} is used without training's --{name}: {error}")

    def notice_missing_tools(self, examples: Iterable[Example] = ()) -> None:
        if self.record.uses_tools and not (self.data.tools or any(example.has_tools for example in examples)):
            notice(f"{self.name} was trained with tools, and is shown none; --tools names them")

    # Asking it.

    def with_tokens(self, question: Question) -> Question:
        """For one that has none yet."""
        return question

    def answers(self, questions: Sequence[Question], temperature: float = 0.0) -> list[Answer]:
        raise NotImplementedError

    def expect(self, questions: Sequence[Question]) -> None:
        """All that `samples` will be asked, a few at a time."""

    def samples(self, questions: Sequence[Question], count: int, temperature: float, first: int) -> list[Answer]:
        """`count` to each question, from all tokens. `first` is the number of the first question in its file."""
        raise NotImplementedError

    def has_broken_off_answers(self) -> bool:
        """Return whether any answer so far is missing because a server failed, and not because it refused the row."""
        return False

    def choose(self, examples: Sequence[Example], labels: list[str] | None) -> list[Choice]:
        """Among `labels`, or else among each row's own choices."""
        raise NotImplementedError

    # What it is.

    def identity(self) -> str:
        raise NotImplementedError

    def train_fingerprints(self) -> np.ndarray | None:
        """Of the rows that it was trained on, where those are known."""
        return None

    def release(self) -> None:
        """Let the weights go, until they are next used."""
