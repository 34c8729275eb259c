"""Prompts that the model answers during training. Each record also keeps what a scorer needs to judge the answers.

{"question": "2 + 3?", "answer": "5"}      prompt_ids   <user> 2 + 3 ? <end> <assistant>
                                           question     {"prompt": [...], "reference": "5", "columns": {...}}
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from recipes.data.formats.base import IDS, to_rows
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.render.images import with_content_parts
from recipes.data.render.template import SPECIAL_TOKEN_TEXT_REMARK
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.render.tools import tokenizer_for_tool_loop
from recipes.data.rows import expected_calls
from recipes.data.tools import environment_tools, load_environment, load_tools, schemas_of
from recipes.data.types import Dropped, Example, Message, Record
from trainers.models.image_files import open_image
from trainers.runtime.console import gist
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from datasets import Dataset

# TRL gives these names a meaning of its own. A user's column with such a name isn't passed to TRL, so only the built-in
# scorers see it, through `stored_row`.
_RESERVED_COLUMNS = (
    "prompt", "prompts", "completion", "completions", "chosen", "rejected", "messages", "prompt_ids", "completion_ids",
    "image", "images", "stored_row",
)  # fmt: skip


@dataclass
class Rollouts(Prompts):
    max_prompt_length: int | None = None
    max_completion_length: int = 512
    num_generations: int = 1
    reward_funcs: Sequence[str] = ()
    tools: Sequence[str] = ()
    environment: str | None = None
    # The rows are for the user's own TRL trainer, which tokenises their text again. Any differences are reported.
    is_retokenised_by_trl: bool = False

    shapes = tuple(shape for shape in Prompts.shapes if shape.required != ("text",))  # A document has no prompt.
    columns_hint = "question=COLUMN"
    schema = pa.schema({"prompt_ids": IDS, "question": pa.string(), "location": pa.string()})
    stored_name = "rollouts"
    token_fields = ("max_prompt_length", "max_completion_length")
    trainer_settings: ClassVar = {"remove_unused_columns": False}  # The reward functions get all columns.

    @cached_property
    def running_tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the --tools functions and the --environment methods, which the trainer runs."""
        methods = environment_tools(load_environment(self.environment)) if self.environment else []
        return schemas_of([*load_tools(self.tools).functions, *methods])

    @property
    def why_no_images(self) -> str | None:
        """Why rows can't have images, such as that tools are run, and what to do about it. None if they can."""
        reason = super().why_no_images
        if reason is None and self.running_tools:
            return "tools can't be run for rows with images. Remove --tools and --environment"
        return reason

    @property
    def _rewards_tool_calls(self) -> bool:
        return expected_calls.SCORER in self.reward_funcs

    def token_settings(self) -> dict[str, Any]:
        """Return the settings that affect the tokens, including whether tool calls are the only reward."""
        settings = super().token_settings()
        if self._rewards_tool_calls:  # `_prompts_of` depends on whether that scorer is the only one.
            settings["scorers"] = min(len(self.reward_funcs), 2)
        return settings

    def check(self) -> None:
        """Raise `Refusal` for a chat template, sampling strategy or answer length that this recipe can't use."""
        if self.running_tools and self.tokenizer.chat_template:
            tokenizer_for_tool_loop(self.tokenizer)  # It refuses a template with which tools can't be run.
        if self.train_sampling_strategy != "random":
            raise Refusal(
                "--train_sampling_strategy has no effect in this recipe, which always keeps a prompt's answers "
                "together. Remove it. To read the rows in order, pass --shuffle_dataset false."
            )
        if 0 < self.token_limit <= self.max_completion_length:
            raise Refusal(
                f"--max_completion_length {self.max_completion_length} leaves no room for a prompt within the limit of "
                f"{self.token_limit:,} tokens. Lower --max_completion_length."
            )

    def texts(self, example: Example) -> list[Text]:
        """Return the text of each prompt for which answers will be sampled. One chat may give several."""
        return [self.renderer.prompt(prompt) for prompt in self._prompts_of(example)]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Drop a prompt that is too long. Truncating it would ask another question than the one that is scored."""
        prompt_ids = [example.prompt] if example.is_tokenised else [ids for ids, _ in tokens]
        example.length = len(prompt_ids[-1])
        if self.max_prompt_length and example.length > self.max_prompt_length:
            raise Dropped("the prompt is longer than --max_prompt_length")
        if example.length + self.max_completion_length > self.token_limit:
            raise Dropped("the prompt is too long to leave room for --max_completion_length")

        # TRL renders a prompt with images by itself, and with the run's template arguments only.
        if example.images:
            has_own_template_arguments = example.template_kwargs != (self.chat_template_kwargs or {})
            if SPECIAL_TOKEN_TEXT_REMARK in example.adapted or has_own_template_arguments:
                raise Dropped(
                    "TRL can't render a prompt with an image that also has tools, its own template arguments, or the "
                    "text of a special token"
                )
        return [self._record(prompt, ids) for prompt, ids in zip(self._prompts_of(example), prompt_ids, strict=False)]

    def describe_sampled_answers(self, record: Record) -> str:
        """Return a dry run's placeholder for the answers that will be sampled, and the reference answer if any."""
        answers = "its own answer" if self.num_generations == 1 else f"{self.num_generations} answers of its own"
        description = f"[[{answers}, of up to {self.max_completion_length} tokens]]"
        if self.running_tools:
            description += " The tools' results count towards that length, and are not trained on."
        reference = stored_question(record).right_answer
        if reference:
            description += f"\nreference: {gist(reference, 300)}"
        return description

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """Return the examples in their given order."""
        return examples  # The trainer's sampler shuffles them.

    def for_trainer(self, examples: Dataset) -> Dataset:
        """Give each row TRL's `prompt`, and the columns that TRL passes on to the reward functions."""
        return examples.with_transform(_batch_for_trl)

    def for_own_trainer(self, examples: Dataset) -> Dataset:
        """Return a data set with the columns that TRL's trainer and reward functions read, for a user's trainer."""
        from datasets import Dataset

        columns = _batch_for_trl(examples[:])
        del columns["stored_row"]
        return Dataset.from_dict(columns, on_mixed_types="use_json")

    def _prompts_of(self, example: Example) -> list[Example]:
        """Return the prompts that a row gives. If tool calls are rewarded, each assistant turn in a chat gives one."""
        if not self._rewards_tool_calls:
            return [example]
        prompts = list(expected_calls.earlier_turns(example, example.prompt))
        last_turn_is_scored = example.expected_tool_calls is not None or len(self.reward_funcs) > 1
        if last_turn_is_scored or not prompts:
            prompts.append(example)
        return prompts

    def _record(self, example: Example, ids: list[int]) -> Record:
        """Return a prompt's record: its ids, what the scorers need as JSON, and the row's location.

        If TRL would tokenise the prompt differently, this notes that in `example.adapted`, for the data report.
        """
        prompt = self.tokenizer.decode(ids) if example.is_tokenised else example.prompt
        if self.is_retokenised_by_trl and ids != self._tokenise_as_trl_does(prompt):
            example.adapted.add("TRL's trainer will render the prompt itself, and get different tokens")

        # Checkpoints store a hash of the records. So a question has no image paths, since the files may move, and it
        # has the entries about tools only where they are used.
        if example.images:
            prompt = _replace_images(prompt, [{"digest": file["digest"]} for file in example.images])
        question = {"prompt": prompt, "reference": example.reference, "columns": example.columns}
        tools = example.template_kwargs.get("tools")
        if tools or example.expected_tool_calls or self._rewards_tool_calls:
            question |= {"tools": tools, "calls": example.expected_tool_calls}
        return {"prompt_ids": ids, "question": json.dumps(question, default=str), "location": example.location}

    def _tokenise_as_trl_does(self, prompt: str | list[Message]) -> list[int]:
        """Return the token ids that TRL's trainer would make of this prompt."""
        if isinstance(prompt, str):
            has_bos = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
            return self.tokenizer.encode(prompt, add_special_tokens=not has_bos)
        template_kwargs = self.chat_template_kwargs or {}
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **template_kwargs)["input_ids"]


def stored_question(record: Record) -> Question:
    """Return the question that a record of `Rollouts` holds as JSON."""
    fields = json.loads(record["question"])
    if record.get("image_files"):
        fields["prompt"] = _replace_images(fields["prompt"], record["image_files"])
    return Question(record["location"], prompt_ids=record["prompt_ids"], **fields)


def trl_rows(records: list[Record]) -> list[dict[str, Any]]:
    """Return records of `Rollouts` as the rows that TRL's trainers take, all with the same columns."""
    names = dict.fromkeys(name for record in records for name in record)
    complete_records = [{name: record.get(name) for name in names} for record in records]
    return to_rows(_trl_columns(complete_records))


def _replace_images(turns: list[Message], files: Sequence[object]) -> list[Message]:
    """Return the turns with their image files replaced by `files`, in order."""
    remaining = iter(files)
    replaced = []
    for turn in turns:
        if "image_files" in turn:
            turn = turn | {"image_files": list(islice(remaining, len(turn["image_files"])))}
        replaced.append(turn)
    return replaced


def _batch_for_trl(batch: dict[str, list]) -> dict[str, list]:
    """Convert a batch of records to TRL's columns. Unlike a lambda, it can be pickled for a loader's workers."""
    return _trl_columns(to_rows(batch))


def _trl_columns(records: list[Record]) -> dict[str, list]:
    """Return the records as the columns that TRL's trainer reads and passes to reward functions."""
    questions = [stored_question(record) for record in records]
    references = [question.right_answer for question in questions]
    # TRL's own reward functions call the reference `solution`. A user's column of either name replaces it.
    columns: dict[str, list] = {"reference": references, "solution": references}

    for name in dict.fromkeys(name for question in questions for name in question.columns):
        if name not in _RESERVED_COLUMNS:
            columns[name] = [question.columns.get(name) for question in questions]

    columns["prompt"] = [question.prompt for question in questions]
    columns["prompt_ids"] = [record["prompt_ids"] for record in records]
    if any(record.get("image_files") for record in records):
        columns["images"] = [[open_image(file) for file in record["image_files"] or ()] for record in records]
        columns["prompt"] = [[with_content_parts(turn, always=True) for turn in prompt] for prompt in columns["prompt"]]
    if any(question.tools for question in questions):
        columns["tools"] = [question.tools for question in questions]
    columns["stored_row"] = records
    return columns
