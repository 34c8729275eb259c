"""`Format`: a kind of row, and how it becomes token ids.

A row passes through these methods, in this order:

    parse         keeps the parts of the row that this kind trains on
    texts         renders them with the chat template
                  (`recipes/data/encode.py` tokenises the texts of many rows at once)
    records       makes records of the tokens, such as {"input_ids": [...], "labels": [...]}
    assemble      joins or cuts the records of several rows, where they aren't trained one by one
    arrange       shuffles them
    for_trainer   adds whatever else TRL's trainer wants in each row
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pyarrow as pa

from recipes.data.render.renderer import Renderer
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.rows.messages import from_transcript
from recipes.data.types import Example, Record, Shape
from trainers.models.image_files import ImageFile

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase

    from trainers.models.images import Processor, RowImages

IGNORED = -100  # the label of a token that isn't trained on
_NO_LIMIT = 1 << 40

# Column types of the Arrow files in which records are cached.
IDS = pa.list_(pa.int32())
IMAGE_FILES = pa.field("image_files", pa.list_(pa.struct({"path": pa.string(), "digest": pa.string()})))

# Fields that any row with a prompt may have.
CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")
TOKENISED_PAIR = Shape(("chosen_ids", "rejected_ids"), ("prompt_ids", "margin"))
PAIR_AFTER_CHAT = Shape(("messages", "chosen", "rejected"), ("margin", *CHAT_FIELDS))
PAIR = Shape(("chosen", "rejected"), ("prompt", "input", "history", "margin", *CHAT_FIELDS))


class TokenSequence(NamedTuple):
    """One sequence of a record, as the model sees it. A pair has two."""

    ids: list[int]
    labels: list[int]  # `IGNORED` where a token isn't scored
    name: str = ""  # such as "chosen" or "rejected"
    is_target: bool = True  # False for an answer that the model should learn to avoid


@dataclass
class Format:
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    is_train: bool = False

    # These fields, and those of the subclasses, are filled from the settings of the same names.
    max_length: int | None = None
    dataset_text_field: str = "text"
    shuffle_dataset: bool = False
    train_sampling_strategy: str = "random"
    chat_template_kwargs: dict[str, Any] | None = None
    template_date: str | None = None

    text_field_is_given: bool = False  # The user passed --dataset_text_field.
    label_is_verdict: bool = False  # A `label` of 1 or 0 is known to mean a good or a bad answer, and not a class.
    processor: Processor | None = None  # the image processor, if the model takes images
    why_no_processor: str = "the model takes only text. Choose a vision-language model"

    # The sets of fields that a row may have. The first one that fits is used.
    shapes: ClassVar[tuple[Shape, ...]] = (
        Shape(("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
        TOKENISED_PAIR,
        PAIR_AFTER_CHAT,
        Shape(("messages",), CHAT_FIELDS),
        Shape(("messages", "completion"), ("choices", *CHAT_FIELDS)),  # a chat, and its answer in another column
        Shape(("prompt", "completion"), ("input", "history", "choices", *CHAT_FIELDS)),
        PAIR,
        Shape(("text",)),
    )
    # The message about a row that fits no shape names these fields, and suggests this value of --columns.
    required_fields: ClassVar[str] = "text, messages, or prompt and completion"
    columns_hint: ClassVar[str] = (
        "question=COLUMN,answer=COLUMN or text=COLUMN, or --prompt_template with --answer_columns"
    )

    schema: ClassVar[pa.Schema] = pa.schema({"input_ids": IDS, "labels": IDS})  # the columns of a record
    # A stream's checkpoints store a hash of this name and of these fields' values, so the name must never change.
    stored_name: ClassVar[str] = ""
    token_fields: ClassVar[tuple[str, ...]] = ()  # the subclass's fields that affect the tokens

    # Reasons for dropping a row that don't count towards --max_dropped_fraction, each with how to keep such rows.
    intended_drops: ClassVar[dict[str, str]] = {}
    defaults: ClassVar[dict[str, Any]] = {}  # defaults of settings, where they differ from the trainer's config
    trainer_settings: ClassVar[dict[str, Any]] = {}  # config values that make the trainer use the records unchanged

    has_prompts: ClassVar[bool] = True  # False for documents.
    is_pair: ClassVar[bool] = False  # A row needs both a chosen and a rejected answer.
    model_writes_answers: ClassVar[bool] = False  # A record has only the prompt's tokens.
    takes_images: ClassVar[bool] = True
    text_may_be_prompt: ClassVar[bool] = False  # A `text` column beside others is ambiguous, so the user is asked.

    # What follows from the settings.

    def check(self) -> None:
        """Raise `Refusal` for settings that don't go with this kind of row."""

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.chat_template_kwargs or {}, self.template_date)

    @property
    def token_limit(self) -> int:
        """`max_length`, or a number that no row reaches if there is none."""
        return self.max_length or _NO_LIMIT

    @property
    def is_for_any_model(self) -> bool:
        """Whether the tokenizer and the processor are stand-ins, since there is no model or it is behind a server."""
        return self.vocab_size == 0

    @property
    def sequences_per_record(self) -> int:
        return 2 if self.is_pair else 1

    @property
    def running_tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that the trainer runs. They replace the tools that a row lists."""
        return []

    @property
    def why_no_images(self) -> str | None:
        """Why rows can't have images and what to do about it, as the end of a sentence. None if they can."""
        if not self.takes_images:
            return "this recipe takes only text. Use sft, dpo, kto or grpo"
        if self.processor is None:
            return self.why_no_processor
        if self.uses_packing:
            return "rows with images can't be packed. Remove --packing, --eval_packing and --padding_free"
        return None

    @property
    def may_split_chats(self) -> bool:
        """Whether a chat may become several sequences, if the template changes its earlier turns."""
        return False

    @property
    def uses_packing(self) -> bool:
        """Whether several examples share one sequence, in training or in evaluation."""
        return False

    @property
    def packing_options(self) -> tuple[int, str] | None:
        """The length and the strategy for TRL's `pack_dataset`, or None if this split isn't packed."""
        return None

    def token_settings(self) -> dict[str, Any]:
        """Return the settings that affect the tokens.

        A stream's checkpoints store a hash of them. So a setting is included only when it differs from how earlier
        releases behaved, or else their runs couldn't resume.
        """
        settings = {name: getattr(self, name) for name in ("vocab_size", "max_length", *self.token_fields)}
        if self.chat_template_kwargs:
            settings["chat_template_kwargs"] = self.chat_template_kwargs
        return settings

    # From a row to records.

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Return the example reduced to what this kind of row trains on. Add any remarks for the user to `notes`."""
        if len(example.answers) < 2:
            return example
        notes.add("the rows are preference pairs, so only their chosen answers are used")
        example = with_whole_answers(example)
        return example.with_prompt_and_answers(example.prompt, example.answers[:1])

    def texts(self, example: Example) -> list[Text]:
        """Return the texts to tokenise for an example."""
        raise NotImplementedError

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return an example's records, given the tokens of each of its `texts`, or raise `Dropped`.

        This also sets `example.length`, and `example.truncation` if tokens were truncated.
        """
        raise NotImplementedError

    def assemble(self, records: Iterable[Record]) -> Iterable[Record]:
        """Return the training examples that consecutive records give. Usually each record is one example."""
        return records

    # What a record holds.

    def sequences(self, record: Record) -> list[TokenSequence]:
        """Return the token sequences in a record, each with its labels. By default there is only one."""
        return [TokenSequence(record["input_ids"], record["labels"])]

    def images(self, files_by_row: Iterable[Sequence[ImageFile] | None]) -> RowImages:
        """Return these image files together with the processor that makes model inputs of them."""
        from trainers.models.images import RowImages

        return RowImages(self.processor, [files or () for files in files_by_row])

    def describe_sampled_answers(self, record: Record) -> str:
        """Return what a dry run prints after a prompt whose answers will only be sampled during training."""
        return ""

    def advice(self, labels: Counter) -> list[str]:
        """Return notes for the data report, given the number of train records with each label."""
        return []

    # From records to a trainer's data set.

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """Return the examples in the order in which the trainer gets them. `seed` is None for a chunk of a stream."""
        if self.is_train and self.shuffle_dataset and seed is not None:
            return examples.shuffle(seed=seed, keep_in_memory=True)
        return examples

    def for_trainer(self, examples: Dataset) -> Dataset:
        """Return the examples with any further columns that TRL's trainer needs, computed as each row is read."""
        return examples

    def for_own_trainer(self, examples: Dataset) -> Dataset:
        """Return the rows of `for_trainer` with those columns stored, so that a user can map, read and save them."""
        rows = self.for_trainer(examples)
        if rows is examples:
            return examples
        stored = rows.map(dict, batched=True, remove_columns=rows.column_names, keep_in_memory=True)
        return stored.with_format(None)

    def as_messages(self, example: Example) -> list[dict[str, Any]]:
        """Return rows of text on which TRL, tokenising them itself, would train the same turns."""
        return [example.row]


@dataclass
class TruncatingFormat(Format):
    """A kind of row that --cut_long_rows applies to."""

    cut_long_rows: bool = False
    truncation_mode: str = "keep_start"

    def token_settings(self) -> dict[str, Any]:
        """Return the settings that affect the tokens, including `cut_long_rows` if that is off."""
        settings = super().token_settings()
        if not self.cut_long_rows:
            settings["cut_long_rows"] = False
        return settings


def with_whole_answers(example: Example) -> Example:
    """Return a pair of transcripts with the words that both last answers start with moved from the prompt to them."""
    if not (isinstance(example.prompt, str) and from_transcript(example.prompt)):
        return example
    _, _, opening = example.prompt.rpartition("Assistant:")
    answers = [opening + answer for answer in example.answers]
    return example.with_prompt_and_answers(example.prompt.removesuffix(opening), answers)


def for_any_model(kind: type[Format], text_column: str | None = None) -> Format:
    """Return a format that recognises rows, chats and images too, without a model. It can't tokenise them."""
    any_model: Any = SimpleNamespace(chat_template="any")
    format = kind(tokenizer=any_model, processor=any_model, vocab_size=0)
    if text_column:
        format.dataset_text_field = text_column
        format.text_field_is_given = True
    return format


def to_rows(columns: dict[str, list]) -> list[dict[str, Any]]:
    """Convert a batch of `datasets`, which is a dict of columns, to a list of rows."""
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
