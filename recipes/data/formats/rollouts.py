"""Prompts that the model answers itself as it trains. Each keeps what a scorer needs to judge the answers.

{"question": "2 + 3?", "answer": "5"}      prompt_ids   <user> 2 + 3 ? <end> <assistant>
                                           question     {"prompt": [...], "reference": "5", "columns": {...}}
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from recipes.data.formats.base import IDS, data_seed
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.render.images import with_parts
from recipes.data.render.template import TYPED_MARKERS
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.render.tools import for_tool_loop
from recipes.data.rows import calls
from recipes.data.tools import environment_tools, load_environment, load_tools, schemas_of
from recipes.data.types import Dropped, Example, Message, Record
from trainers.models.images import open_image
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import around
from trainers.sampling import EpochSampler, generation_batch

# TRL gives these a meaning of its own, so a row's columns of these names reach only the scorers that are ours.
_TAKEN = (
    "prompt", "prompts", "completion", "completions", "chosen", "rejected", "messages", "prompt_ids", "completion_ids",
    "image", "images", "stored_row",
)  # fmt: skip


@dataclass
class Rollouts(Prompts):
    max_prompt_length: int | None = None
    max_completion_length: int = 512
    num_generations: int = 1
    is_tokenised_again: bool = False  # by a stock trainer, so the report says where that gives other tokens
    reward_funcs: Sequence[str] = ()
    tools: Sequence[str] = ()
    environment: str | None = None

    shapes = tuple(shape for shape in Prompts.shapes if shape.required != ("text",))  # a document has no prompt
    columns_hint = "question=COLUMN"
    schema = pa.schema({"prompt_ids": IDS, "question": pa.string(), "location": pa.string()})
    stored_name = "rollouts"
    token_fields = ("max_prompt_length", "max_completion_length")
    trainer_settings = {"remove_unused_columns": False}  # noqa: RUF012

    @cached_property
    def running_tools(self) -> list[dict[str, Any]]:
        methods = environment_tools(load_environment(self.environment)) if self.environment else []
        return schemas_of([*load_tools(self.tools).functions, *methods])

    @property
    def image_refusal(self) -> str | None:
        if self.running_tools and not super().image_refusal:
            return "tools can't be run for such rows. Leave --tools and --environment out"
        return super().image_refusal

    @property
    def _asks_at_each_call(self) -> bool:
        return calls.SCORER in self.reward_funcs

    def token_settings(self) -> dict[str, Any]:
        settings = super().token_settings()
        return settings | {"scorers": min(len(self.reward_funcs), 2)} if self._asks_at_each_call else settings

    def check(self) -> None:
        if self.running_tools and self.tokenizer.chat_template:
            for_tool_loop(self.tokenizer)
        if self.train_sampling_strategy != "random":
            raise Refusal(
                "--train_sampling_strategy has no effect here: a prompt's answers are kept together anyway. "
                "Leave it out; --shuffle_dataset false reads the rows in order."
            )
        if 0 < self.limit <= self.max_completion_length:
            raise Refusal(
                f"--max_completion_length {self.max_completion_length} leaves no room for a prompt within "
                f"{self.limit:,} tokens. Lower it."
            )

    def _asked(self, example: Example) -> list[Example]:
        if not self._asks_at_each_call:
            return [example]
        is_scored = example.calls is not None or len(self.reward_funcs) > 1
        return [*calls.earlier_turns(example, example.prompt), *([example] if is_scored else [])] or [example]

    def texts(self, example: Example) -> list[Text]:
        return list(map(self.renderer.prompt, self._asked(example)))

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """A prompt isn't cut, as that would ask another question than the one that is scored."""
        prompts = [example.prompt] if example.is_tokenised else [one.ids for one in tokens]
        example.length = len(prompts[-1])
        if self.max_prompt_length and example.length > self.max_prompt_length:
            raise Dropped("longer than --max_prompt_length")
        if example.length + self.max_completion_length > self.limit:
            raise Dropped("too long to leave room for --max_completion_length")
        if example.images and (TYPED_MARKERS in example.adapted or self._has_own_template_arguments(example)):
            raise Dropped("with an image and a typed marker, tools or template arguments, which TRL would not render")
        return list(map(self._record, self._asked(example), prompts))

    def _has_own_template_arguments(self, example: Example) -> bool:
        return example.template_kwargs != (self.chat_template_kwargs or {})

    def _record(self, example: Example, ids: list[int]) -> Record:
        prompt = self.tokenizer.decode(ids) if example.is_tokenised else example.prompt
        if self.is_tokenised_again and ids != self._tokenised_by_trl(prompt):
            example.adapted.add("TRL's trainer renders the prompt itself, and gets other tokens")
        if example.images:  # they may move, and the record has their paths
            prompt = _with_images(prompt, [{"digest": file["digest"]} for file in example.images])
        question = {"prompt": prompt, "reference": example.reference, "columns": example.columns}
        tools = example.template_kwargs.get("tools")
        # Checkpoints hold a digest of the records, so these join only where they are used.
        if tools or example.calls or self._asks_at_each_call:
            question |= {"tools": tools, "calls": example.calls}
        return {"prompt_ids": ids, "question": json.dumps(question, default=str), "location": example.location}

    def _tokenised_by_trl(self, prompt: str | list) -> list[int]:
        if isinstance(prompt, str):
            has_bos = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
            return self.tokenizer.encode(prompt, add_special_tokens=not has_bos)
        kwargs = self.chat_template_kwargs or {}
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **kwargs)["input_ids"]

    def batch_ids(self, records: list[Record]) -> list[list[int]]:
        prompts = [record["prompt_ids"] for record in records[: math.ceil(len(records) / self.num_generations)]]
        rows = [prompt for prompt in prompts for _ in range(self.num_generations)][: len(records)]
        return [prompt + [number] * self.max_completion_length for number, prompt in enumerate(rows)]

    def sampled(self, record: Record) -> str:
        answers = "its own answer" if self.num_generations == 1 else f"{self.num_generations} answers of its own"
        reference = stored_question(record).right_answer
        shown = f"[[{answers}, of up to {self.max_completion_length} tokens]]"
        if self.running_tools:
            shown += " The tools' results count towards those, and are not trained."
        return f"{shown}\nreference: {gist(reference, 300)}" if reference else shown

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        return examples  # the trainer shuffles

    def for_trainer(self, examples: Dataset) -> Dataset:
        """TRL's `prompt`, and the columns that it passes to reward functions."""
        return examples.with_transform(_trl_rows)

    def for_own_trainer(self, examples: Dataset) -> Dataset:
        columns = _trl_rows(examples[:])
        del columns["stored_row"]
        return Dataset.from_dict(columns, on_mixed_types="use_json")

    def feed(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        args = trainer.args
        if isinstance(trainer.train_dataset, IterableDataset):
            trainer.train_dataset = _RepeatedStream(trainer.train_dataset, trainer, self.num_generations)

        @around(trainer)
        def _get_train_sampler(_: Any, rows: Dataset) -> EpochSampler:
            return EpochSampler(
                rows, self.num_generations, *generation_batch(args), args.shuffle_dataset, data_seed(args)
            )

    def count_steps(self, args: TrainingArguments, examples: int) -> int:
        prompts, micro_batches = generation_batch(args)
        if examples < prompts:
            raise Refusal(
                f"A generation batch takes {prompts} prompts, and the train data has {examples}. Add rows, or lower "
                "--per_device_train_batch_size or --gradient_accumulation_steps."
            )
        if examples % prompts:
            which = "others each time" if args.shuffle_dataset else "the last ones"
            notice(f"an epoch leaves out {examples % prompts} prompts, {which}, to fill batches of {prompts}")
        steps = math.ceil(examples // prompts * micro_batches / args.gradient_accumulation_steps)
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps)

    def count_examples(self, args: TrainingArguments, steps: int) -> int:
        prompts, micro_batches = generation_batch(args)
        return steps * args.gradient_accumulation_steps // micro_batches * prompts


def stored_question(record: Record) -> Question:
    question = Question(record["location"], prompt_ids=record["prompt_ids"], **json.loads(record["question"]))
    if not record.get("image_files"):
        return question
    return question._replace(prompt=_with_images(question.prompt, record["image_files"]))


def _with_images(turns: Any, files: list) -> list[Message]:
    """In place of those that they have."""
    given = iter(files)
    return [
        turn | {"image_files": list(islice(given, len(turn["image_files"])))} if "image_files" in turn else turn
        for turn in turns
    ]


def trl_row(record: Record) -> dict[str, Any]:
    return {name: values[0] for name, values in _trl_rows({name: [record[name]] for name in record}).items()}


def _trl_rows(batch: dict[str, list]) -> dict[str, list]:
    records = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    questions = list(map(stored_question, records))
    references = [question.right_answer for question in questions]
    names = dict.fromkeys(name for question in questions for name in question.columns if name not in _TAKEN)
    own = {name: [question.columns.get(name) for question in questions] for name in names}
    prompts = {"prompt": [question.prompt for question in questions], "prompt_ids": batch["prompt_ids"]}
    if any(record.get("image_files") for record in records):
        prompts["images"] = [list(map(open_image, record["image_files"] or ())) for record in records]
        prompts["prompt"] = [[with_parts(turn, always=True) for turn in one.prompt] for one in questions]  # type: ignore[arg-type]
    if any(question.tools for question in questions):
        prompts["tools"] = [question.tools for question in questions]
    return {"reference": references, "solution": references} | own | prompts | {"stored_row": records}


class _RepeatedStream(IterableDataset):
    """What `EpochSampler` does, for a stream."""

    def __init__(self, stream: IterableDataset, trainer: Trainer, num_generations: int) -> None:
        self.stream, self.trainer, self.num_generations = stream, trainer, num_generations

    @property
    def resumes_itself(self) -> bool:
        return getattr(self.stream, "resumes_itself", False)

    def __iter__(self) -> Iterator[Record]:
        args, records = self.trainer.args, iter(self.stream)
        prompts, repeats = generation_batch(args)
        # A stream that resumes itself starts with the generation batch that the checkpoint was in.
        done = self.trainer.state.global_step * args.gradient_accumulation_steps % repeats if self.resumes_itself else 0
        while batch := list(islice(records, prompts)):
            names = dict.fromkeys(name for record in batch for name in record)
            columns = _trl_rows({name: [record.get(name) for record in batch] for name in names})
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            for _ in range(repeats - done):
                yield from (row for row in rows for _ in range(self.num_generations))
            done = 0
