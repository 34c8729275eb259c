"""A kind of row, and how its trainer is fed with it.

row -> TRL's row -> texts -> tokens -> records -> the trainer's rows
   `shapes`, `parse`   `texts`      `records`   `arrange`, `for_trainer`, `feed`
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments

from recipes.data.render.renderer import Renderer
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.rows.sides import with_whole_answers
from recipes.data.types import Example, Record, Shape
from trainers.models.images import ImageFile, Processor, RowImages
from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import around
from trainers.sampling import PromptGroupSampler, has_repeats, side_by_side

IDS = pa.list_(pa.int32())
IMAGE_FILES = pa.field("image_files", pa.list_(pa.struct({"path": pa.string(), "digest": pa.string()})))
CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")
PAIR_SHAPES: tuple[Shape, ...] = (
    Shape(("chosen_ids", "rejected_ids"), ("prompt_ids", "margin")),
    Shape(("messages", "chosen", "rejected"), ("margin", *CHAT_FIELDS)),
    Shape(("chosen", "rejected"), ("prompt", "input", "history", "margin", *CHAT_FIELDS)),
)


class TokenSequence(NamedTuple):
    ids: list[int]
    labels: list[int]  # -100 where a token isn't scored
    name: str = ""  # of the answer, where a prompt can have answers of several kinds
    is_target: bool = True  # whether the model should learn to write it


@dataclass
class Format:
    """Each field after `is_train` takes the value of the setting with its name, where a recipe has that setting."""

    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    is_train: bool = False
    max_length: int | None = None
    dataset_text_field: str = "text"
    shuffle_dataset: bool = False
    train_sampling_strategy: str = "random"
    chat_template_kwargs: dict[str, Any] | None = None
    template_date: str | None = None
    names_text: bool = False  # the user has said which column holds a document
    label_is_verdict: bool = False  # the recipe settles that a `label` of 1 or 0 means a good or a bad answer
    processor: Processor | None = None  # of a model that takes images
    without_processor: str = "the model takes only text. Choose a vision-language model"

    # The first shape that fits a row is taken.
    shapes: ClassVar[tuple[Shape, ...]] = (
        Shape(("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
        *PAIR_SHAPES[:2],
        Shape(("messages",), CHAT_FIELDS),
        Shape(("messages", "completion"), ("choices", *CHAT_FIELDS)),  # where the answer's column is named
        Shape(("prompt", "completion"), ("input", "history", "choices", *CHAT_FIELDS)),
        PAIR_SHAPES[2],
        Shape(("text",)),
    )
    needs: ClassVar[str] = "text, messages, or prompt and completion"  # for a row that fits no shape
    columns_hint: ClassVar[str] = (
        "question=COLUMN,answer=COLUMN or text=COLUMN, or --prompt_template with --answer_columns"
    )
    schema: ClassVar[pa.Schema] = pa.schema({"input_ids": IDS, "labels": IDS})  # of a record
    stored_name: ClassVar[str] = ""  # checkpoints of a stream hold a digest of it, so it never changes
    token_fields: ClassVar[tuple[str, ...]] = ()  # the further fields that decide the tokens
    filters: ClassVar[dict[str, str]] = {}  # reasons to drop a row that the user asked for, and how to undo each
    defaults: ClassVar[dict[str, Any]] = {}  # where the trainer's config has others
    trainer_settings: ClassVar[dict[str, Any]] = {}  # what makes the trainer take the records as they are
    has_prompts: ClassVar[bool] = True
    takes_images: ClassVar[bool] = True
    asks_about_text: ClassVar[bool] = False  # whether a `text` beside other columns may be a prompt
    answers_per_row: ClassVar[int] = 1  # 2 for a pair, and 0 where the model is to answer

    def check(self) -> None:
        """Raise `Refusal` for settings that don't go with this kind of row."""

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.chat_template_kwargs or {}, self.template_date)

    @property
    def limit(self) -> int:
        return self.max_length or 1 << 40

    @property
    def running_tools(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the trainer runs. They take the place of a row's own."""
        return []

    @property
    def image_refusal(self) -> str | None:
        """Why a row can't have an image, and what to do about that."""
        if not self.takes_images:
            return "this takes only text. Use sft, dpo, kto or grpo"
        if self.processor is None:
            return self.without_processor
        return "rows with images can't be packed. Leave packing and --padding_free out" if self.packs else None

    def images(self, rows: Iterable[Sequence[ImageFile] | None]) -> RowImages:
        return RowImages(self.processor, [files or () for files in rows])

    @property
    def may_split(self) -> bool:
        """Whether a text may give several sequences."""
        return False

    @property
    def packs(self) -> bool:
        """Whether several examples share a row, in training or evaluation, so that the model must keep them apart."""
        return False

    @property
    def packed_as(self) -> tuple[int, str] | None:
        """The length and the strategy, where this split's examples go through TRL's `pack_dataset`."""
        return None

    def token_settings(self) -> dict[str, Any]:
        """Checkpoints of a stream hold a digest of these, so a new setting joins only when it is used."""
        settings = {name: getattr(self, name) for name in ("vocab_size", "max_length", *self.token_fields)}
        if not getattr(self, "cut_long_rows", True):
            settings["cut_long_rows"] = False
        return settings | ({"chat_template_kwargs": self.chat_template_kwargs} if self.chat_template_kwargs else {})

    # From a row to records.

    def parse(self, example: Example, notes: set[str]) -> Example:
        """`example` as this format takes it, whatever shape its row had."""
        if len(example.answers) < 2:
            return example
        notes.add("the rows are pairs: their chosen side is used")
        example = with_whole_answers(example)
        return example.with_sides(example.prompt, example.answers[:1])

    def texts(self, example: Example) -> list[Text]:
        """The texts to tokenise for `example`."""
        raise NotImplementedError

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """From the tokens of those texts. It notes the length and any cut on `example`, or raises `Dropped`."""
        raise NotImplementedError

    def assemble(self, records: Iterable[Record]) -> Iterable[Record]:
        """The training examples that a run of records gives."""
        return records

    # What a record holds.

    def sequences(self, record: Record) -> list[TokenSequence]:
        return [TokenSequence(record["input_ids"], record["labels"])]

    def batch_ids(self, records: list[Record]) -> list[list[int]]:
        """The longest rows that the model may run for a batch of that many records."""
        return [sequence.ids for record in records for sequence in self.sequences(record)]

    def sampled(self, record: Record) -> str:
        """What the dry run shows for tokens that only training will add."""
        return ""

    def advice(self, labels: Counter) -> list[str]:
        """Notes for the report, given the number of train records with each label."""
        return []

    # From records to a trainer.

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """From the examples that `--dump_tokens` shows to the trainer's rows. A stream's chunks come without a seed."""
        if self.is_train and self.shuffle_dataset and seed is not None:
            return examples.shuffle(seed=seed, keep_in_memory=True)
        return examples

    def for_trainer(self, examples: Dataset) -> Dataset:
        """With what TRL's stock trainer wants beside the tokens, made as each row is read."""
        return examples

    def for_own_trainer(self, examples: Dataset) -> Dataset:
        """The same as real columns, which a user can map, read and save."""
        rows = self.for_trainer(examples)
        if rows is examples:
            return examples
        return rows.map(dict, batched=True, remove_columns=rows.column_names, keep_in_memory=True).with_format(None)

    def as_messages(self, example: Example) -> list[dict[str, Any]]:
        """Rows from which TRL, tokenising them itself, trains on the same turns."""
        return [example.row]

    def feed(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        """Decide the order of a built trainer's rows. The arrays have each row's batch key, if rows may move."""
        args = trainer.args
        trainer.train_prompts = train_prompts
        if self.train_sampling_strategy == "group_by_prompt" and train_prompts is not None:

            @around(trainer)
            def _get_train_sampler(*_: Any) -> PromptGroupSampler:
                return self._groups(train_prompts, args.per_device_train_batch_size, data_seed(args))

        @around(trainer)
        def _get_eval_sampler(stock: Callable, rows: Dataset) -> Any:
            if eval_prompts is not None and has_repeats(eval_prompts) and len(rows) == len(eval_prompts):
                return self._eval_order(eval_prompts, args.per_device_eval_batch_size)
            return stock(rows)

    def _groups(self, prompts: np.ndarray, batch_size: int, seed: int) -> PromptGroupSampler:
        return PromptGroupSampler(prompts, batch_size, seed)

    def _eval_order(self, prompts: np.ndarray, batch_size: int) -> list[int]:
        return side_by_side(prompts)

    def count_steps(self, args: TrainingArguments, examples: int) -> int:
        """The optimizer steps that the trainer takes."""
        batches = examples / (args.per_device_train_batch_size * args.world_size)
        batches = math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)
        if not batches:
            raise Refusal(f"--dataloader_drop_last leaves no batch of the {examples} examples. Leave it out.")
        if args.max_steps > 0:
            return args.max_steps
        return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))

    def count_examples(self, args: TrainingArguments, steps: int) -> int:
        """How many of the train examples a run is done with after that many steps."""
        return steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def for_any_model(kind: type[Format], text_column: str | None = None) -> Format:
    """Return a format that recognises rows, chats and images too, without a model. It can't tokenise them."""
    any_model: Any = SimpleNamespace(chat_template="any")
    format = kind(tokenizer=any_model, processor=any_model, vocab_size=0)
    if text_column:
        format.dataset_text_field = text_column
        format.names_text = True
    return format


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def with_columns(examples: Dataset, make: Callable[[Record], dict[str, Any]]) -> Dataset:
    """Each row gets the columns that `make` gives for it, whenever it is read."""

    def transform(batch: dict[str, list]) -> dict[str, list]:
        made = [make(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True)]
        return batch | {name: [row[name] for row in made] for name in (made[0] if made else ())}

    return examples.with_transform(transform)
