"""A saved model, opened for use in the format that it was trained in."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import set_seed
from transformers.generation import BaseStreamer

from recipes.config.arguments import AskArguments
from recipes.config.hardware import device_type, half_precision
from recipes.config.values import instantiate
from recipes.data.encode import encode_chunk, json_digest, tokenise_usable_examples
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format, TokenSequence
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.render.template import unused_template_arguments
from recipes.data.report import RowCounts
from recipes.data.types import Example, Message, Record, Row, images_in
from recipes.inference.answers import Answer, AnswerReader
from recipes.inference.choices import ChoiceTokens
from recipes.inference.model import Choice, Model
from recipes.inference.settings import InferenceArguments
from recipes.storage.files import read_fingerprints
from recipes.task.record import TrainingRecord, base_model_arguments
from trainers.generation import GeneratedAnswer, SharedPrefixes, generate_ids
from trainers.image_features import encode_images_once
from trainers.models.generation_config import read_generation_config
from trainers.models.heads import LM_HEAD
from trainers.models.images import Processor, RowImages
from trainers.models.loading import load_model
from trainers.models.source import find_model
from trainers.models.tokenizer import load_tokenizer, refuse_incompatible_reference
from trainers.runtime.console import notice, progress
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import available_bytes
from trainers.scoring import SequenceScorer
from trainers.token_sampler import Sampling, draws_for_prompt


class SavedModel(Model):
    """Its weights load at first use, so that bad data is refused before."""

    def __init__(self, name: str, args: InferenceArguments, asking: AskArguments) -> None:
        super().__init__(name, args, asking)
        data = self.data
        self.source = find_model(name, args.model_revision, args.trust_remote_code, data.cache_dir)
        self.record = TrainingRecord.read(self.source)
        self.writes_text = self.source.head is LM_HEAD
        if self.writes_text:
            read_generation_config(self.source)  # One that transformers can't load is refused before any work.
        self.tokenizer, _ = load_tokenizer(self.source, data.chat_template)
        for unread in unused_template_arguments(self.tokenizer, data.chat_template_kwargs):
            notice(f"--chat_template_kwargs: the chat template of {name} doesn't read {unread}")
        self.processor = Processor.for_model(self.source, self.tokenizer, data.processor_kwargs)
        self.options = base_model_arguments(self.source, args.dtype)
        self.options.attn_implementation = args.attn_implementation
        self.positions = self.source.positions or sys.maxsize
        if (args.max_length or 0) > self.positions:
            raise Refusal(f"--max_length {args.max_length} is beyond {name}'s {self.positions} positions. Lower it.")
        self.block_length = args.max_length or min(max(1024, self.record.max_length or 0), self.positions)

    @property
    def trained_as(self) -> str:
        if self.data.chat_template not in ("auto", "none") or self.data.tools:
            return "chat"
        has_template = self.tokenizer.chat_template and self.data.chat_template != "none"
        trained = self.record.prompt_format or "chat"
        return "plain" if trained == "chat" and not has_template else trained

    def identity(self) -> str:
        return self.source.identity()

    def train_fingerprints(self) -> np.ndarray | None:
        found = read_fingerprints(Path(self.source.name))
        return found if len(found) else None

    def kept(self, examples: Iterable[Example], format: Format, counts: RowCounts, skips: bool) -> Iterator[Example]:
        return tokenise_usable_examples(examples, format, counts, skips)

    def with_tokens(self, question: Question) -> Question:
        ids = question.prompt_ids or self.prompt_ids(question.prompt, question.tools)  # type: ignore[arg-type]
        return question._replace(prompt_ids=ids)

    def prompt_ids(self, turns: list[Message], tools: list[dict] | None = None) -> list[int]:
        """Of a chat that ends with the user's turn. A model that is not for chats gets none of its history."""
        return self._asked(turns, tools).records[0]["prompt_ids"]

    def prompt_text(self, turns: list[Message], tools: list[dict] | None = None) -> str:
        """Those tokens as text."""
        renderer = self._prompts.renderer
        return renderer.prompt(renderer.adapt_to_template(self._asked(turns, tools), set())).text

    @cached_property
    def _prompts(self) -> Format:
        return self.format(Prompts, sys.maxsize)

    def _asked(self, turns: list[Message], tools: list[dict] | None) -> Example:
        row: dict[str, Any] = {"prompt": turns, "tools": tools}
        if self.trained_as != "chat" and not images_in(turns):
            system = turns[0]["content"] if turns[0]["role"] == "system" else ""
            row = {self.prompt_column: turns[-1]["content"], "system": system}
        [example], _ = encode_chunk(self._prompts, list(self.recogniser(self._prompts).examples([Row("", row)], set())))
        if example.problem:
            raise Refusal(f"{example.problem}.")
        return example

    def pick_dtype(self, wants_exact: bool) -> None:
        """Where the user left it open. In half precision, results change with the batch that a row is in."""
        if self.args.dtype:
            return
        device = torch.device(device_type(self.args.use_cpu))
        size = self.source.skeleton(self.source.head).num_parameters() * (1 if self.options.is_quantized else 4)
        if wants_exact and size < 0.7 * available_bytes(device):
            self.options.dtype = "float32"
        elif device.type != "cpu":
            self.options.dtype = half_precision(device.type)
        elif self.options.dtype == "float16":
            self.options.dtype = "float32"

    def reference(self, chosen: str | None) -> "SavedModel | None":
        """The model that this one's preferences are measured against: the one chosen, or else its run's own."""
        args = replace(self.args, model_revision=None)
        other = SavedModel(chosen, args, self.data) if chosen else self._own_reference()
        if other is None:
            return None
        if (other.source.name, other.source.commit()) == (self.source.name, self.source.commit()):
            notice(f"{self.name} is the reference itself, so it has no preference accuracy")
            return None
        refuse_incompatible_reference(other.source, self.tokenizer)
        # As in training: the same tokens, precision and quantization, so that the margin holds no other difference.
        other.tokenizer, other.processor = self.tokenizer, self.processor
        other.options = replace(self.options, **self.record.base_options(self.options.dtype))
        return other

    def _own_reference(self) -> "SavedModel | None":
        name = self.record.reference
        if not name:
            return None
        try:
            other = SavedModel(name, replace(self.args, model_revision=self.record.reference_revision), self.data)
            if self.record.reference_weights in (None, other.source.identity()):
                return other
            problem = "has changed since"
        except Refusal:
            problem = "can't be opened"
        notice(
            f"{self.name} was trained against {name}, which {problem}. Preference accuracy is left out unless "
            "--ref_model_name_or_path names a reference"
        )
        return None

    def format(self, kind: type[Format], max_length: int | None = None) -> Format:
        vocab_size = max(self.source.vocab_size, len(self.tokenizer))
        # A row's own answer shows whether the model should think. Without one, it does as in most of its training.
        kwargs = self.record.thinking_kwargs if kind.model_writes_answers else {}
        values = {
            "tokenizer": self.tokenizer,
            "vocab_size": vocab_size,
            "processor": self.processor,
            "max_length": max_length
            or self.args.max_length
            or (self.positions if kind.has_prompts else self.block_length),
            "cut_long_rows": True,  # nothing is learnt from them here
            "chat_template_kwargs": kwargs | self.record.chat_template_kwargs | (self.data.chat_template_kwargs or {}),
            "template_date": self.data.template_date or self.record.template_date,
        }
        return instantiate(kind, values)

    def answers(
        self,
        questions: Sequence[Question],
        temperature: float = 0.0,
        first: int = 0,
        streamer: BaseStreamer | None = None,
    ) -> list[Answer]:
        """Return an answer to each question, from the journal where a stopped attempt left one.

        The questions are numbered from `first`, and a sampled answer follows from that number and the seed.
        """
        keys = list(map(str, range(len(questions))))
        if self.journal.path:
            how = json_digest(
                [self.identity(), self.options.dtype, self.args.max_new_tokens, temperature, self.args.seed]
            )
            keys = [json_digest([how, key, *self._asked_with(one)]) for key, one in zip(keys, questions, strict=True)]
        saved = self.journal.saved_answers(keys)
        finished = {index: saved[key] for index, key in enumerate(keys) if key in saved}

        def keep(batch: dict[int, GeneratedAnswer]) -> None:
            self.journal.add({keys[index]: answer for index, answer in batch.items()})

        if len(finished) == len(questions):
            drawn = list(finished.values())
        else:
            images = self._images(questions)
            # A vision tower's memory is not estimated, and a resumed job must sample in the same batches.
            follows_memory = not (temperature or any(images.files))
            drawn = generate_ids(
                self.model,
                self.tokenizer,
                [question.prompt_ids for question in questions],
                self.args.max_new_tokens,
                self.args.per_device_eval_batch_size if follows_memory else self.args.fixed_batch_size,
                images=images,
                sampling=self._sampling(temperature, range(first, first + len(questions)), count=1),
                finished=finished,
                on_batch=keep,
                streamer=streamer,
            )
        return [self._reader.read(question, *one) for question, one in zip(questions, drawn, strict=True)]

    def _sampling(self, temperature: float, numbers: range, count: int) -> Sampling | None:
        """Return the temperature and random seeds for `count` answers to each question, or None for greedy answers.

        `numbers` are the questions' positions in their file, from which the seeds follow.
        """
        if not temperature:
            return None
        draws = [draw for number in numbers for draw in draws_for_prompt(self.args.seed, number, count)]
        return Sampling(temperature, draws)

    def _asked_with(self, question: Question) -> list[Any]:
        images = [file["digest"] for file in images_in(question.prompt)]
        return [question.prompt_ids, *([images, self.data.processor_kwargs] if images else [])]

    def _images(self, questions: Iterable[Question | Example]) -> RowImages:
        return RowImages(self.processor, [images_in(question.prompt) for question in questions])

    def expect(self, questions: Sequence[Question]) -> None:
        self._expected = questions
        vars(self).pop("_shared", None)

    @cached_property
    def _shared(self) -> SharedPrefixes:
        prompts = [question.prompt_ids for question in self._expected]
        return SharedPrefixes(self.model, prompts, self.args.max_new_tokens, self._images(self._expected))

    def samples(self, questions: Sequence[Question], count: int, temperature: float, first: int) -> list[Answer]:
        numbers = range(first, first + len(questions))
        repeated = [question for question in questions for _ in range(count)]
        drawn = generate_ids(
            self.model,
            self.tokenizer,
            [question.prompt_ids for question in repeated],
            self.args.max_new_tokens,
            self.args.fixed_batch_size,
            images=self._images(repeated),
            sampling=self._sampling(temperature, numbers, count),
            shared=self._shared.for_prompts(number for number in numbers for _ in range(count)),
        )
        return [self._reader.read(question, *one) for question, one in zip(repeated, drawn, strict=True)]

    @cached_property
    def _reader(self) -> AnswerReader:
        return AnswerReader(self.tokenizer)

    def choose(self, examples: Sequence[Example], labels: list[str] | None) -> list[Choice]:
        tokens, chosen = ChoiceTokens(self.format(Answers, sys.maxsize), self.positions), []
        most = max((len(labels or example.choices) for example in examples), default=1)
        size = max(self.args.fixed_batch_size // most, 1)
        for start in progress(range(0, len(examples), size), "choosing"):
            batch = examples[start : start + size]
            sequences: list[TokenSequence] = [one for example in batch for one in tokens.sequences(example, labels)]
            images = self._images(example for example in batch for _ in labels or example.choices)
            rows = [one.ids for one in sequences], [one.labels for one in sequences]
            scores = iter(self._scorer(*rows, together=True, images=images))
            for choices in (labels or example.choices for example in batch):
                log_probs = torch.tensor([score["log_prob"] for score in islice(scores, len(choices))])
                lengths = torch.tensor([len(choice.removeprefix(" ")) for choice in choices])
                best, by_character = int(log_probs.argmax()), int((log_probs / lengths).argmax())
                probability = float(log_probs.softmax(0)[best])
                by_choice = dict(zip(choices, log_probs.log_softmax(0).tolist(), strict=True))
                chosen.append(Choice(choices[best], probability, choices[by_character], log_probs=by_choice))
        return chosen

    def scores(self, format: Format, records: list[Record]) -> list[list[dict[str, float]]]:
        """Of each record's sequences. Those that open alike are neighbours in a batch, so a prompt is computed once."""
        groups = [format.sequences(record) for record in records]
        order = sorted(range(len(groups)), key=lambda index: groups[index][0].ids)
        groups = [groups[index] for index in order]
        rows = [sequence.ids for group in groups for sequence in group]
        labels = [sequence.labels for group in groups for sequence in group]
        files = (records[index].get("image_files") for index, group in zip(order, groups, strict=True) for _ in group)
        scores = iter(self._scorer(rows, labels, images=format.images(files)))
        found = {index: list(islice(scores, len(group))) for index, group in zip(order, groups, strict=True)}
        return [found[index] for index in range(len(records))]

    def release(self) -> None:
        for name in ("model", "_scorer", "_shared"):
            vars(self).pop(name, None)

    @cached_property
    def _scorer(self) -> SequenceScorer:
        pad_id, batch_size = self.tokenizer.pad_token_id, self.args.per_device_eval_batch_size
        return SequenceScorer(self.model, self.source.head, pad_id, batch_size, not self.args.attn_implementation)

    @cached_property
    def model(self) -> Any:
        options, device = self.options, torch.device(device_type(self.args.use_cpu))
        set_seed(self.args.seed)
        model = load_model(self.source, options, self.tokenizer, head=self.source.head, device=device, needs_head=True)
        if self.processor:
            encode_images_once(model)
        return (model if options.is_quantized else model.to(device)).eval()
