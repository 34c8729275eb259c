"""`LocalModel`: a model whose weights are in this process.

The weights are loaded at first use, so that bad settings and bad data are refused before that.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from recipes.config.arguments import AskArguments
from recipes.config.hardware import device_type, half_precision
from recipes.config.model_arguments import ModelArguments
from recipes.config.values import instantiate
from recipes.data.encode import chunks, encode_chunk, json_digest
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.render.template import unused_template_arguments
from recipes.data.render.tokenise import common_prefix_length
from recipes.data.rows.compose import Composer
from recipes.data.types import Example, Message, Record, Row, images_in, new_turn
from recipes.inference.answerer import Answerer, BatchSizes, Resuming, has_saved_text
from recipes.inference.answers import Answer
from recipes.inference.model import Model, Result
from recipes.inference.names import best_run_if_sweep
from recipes.inference.queries import Query
from recipes.inference.settings import InferenceArguments
from recipes.task.prompting import TaskRecogniser
from recipes.task.record import Task, base_model_arguments
from trainers.compact.float32_attention import avoid_quadratic_attention
from trainers.compact.lora import use_fast_decoding_forwards
from trainers.image_features import encode_images_once
from trainers.models.generation_config import all_end_token_ids, read_generation_config
from trainers.models.heads import LM_HEAD
from trainers.models.images import Processor
from trainers.models.loading import load_model
from trainers.models.sharing import SharedBases
from trainers.models.source import ModelSource, find_model
from trainers.models.tokenizer import load_tokenizer
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import available_bytes
from trainers.scoring import SequenceScorer

SequenceScores = dict[str, float]  # a sequence's results from `SequenceScorer`

_DEFAULT_BLOCK_LENGTH = 1024
_MEMORY_FOR_FLOAT32 = 0.7  # A model is loaded in float32 only if it takes at most this fraction of the free memory.
# Each opening needs batches of its own. So with more in one call, it is left to the prefix cache which are worth that.
_MAX_OPENINGS_IN_A_CALL = 4
_CACHED_OPENINGS = 32


class LocalModel(Model):
    """A model from a folder or from the hub. Make one with `LocalModel.open`."""

    may_be_patched = True  # The weights were loaded for this object alone, and never change.

    def __init__(
        self,
        name: str,
        source: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        task: Task,
        options: ModelArguments,
        args: InferenceArguments,
        prompting: AskArguments,
    ) -> None:
        """`options` say in which precision and quantization the weights are loaded."""
        super().__init__(name, task, args, prompting)
        self.source = source
        self.tokenizer = tokenizer
        self.options = options
        self.writes_text = source.head is LM_HEAD

        self.positions = source.positions or sys.maxsize
        if (args.max_length or 0) > self.positions:
            raise Refusal(
                f"--max_length {args.max_length} exceeds the context length of {name}, which is {self.positions} "
                "tokens. Lower it."
            )
        # Documents are split into blocks of this length.
        self.block_length = args.max_length or min(max(_DEFAULT_BLOCK_LENGTH, task.max_length or 0), self.positions)

        self.bases: SharedBases | None = None  # Set this to share the base's weights with other adapters.
        self.is_long_lived = False  # Set this if queries keep coming, so that a system prompt is worth keeping.
        self._cached_opening = lru_cache(_CACHED_OPENINGS)(self._opening_ids)

        for unused in unused_template_arguments(tokenizer, self.data.chat_template_kwargs):
            notice(f"The chat template of {name} doesn't use {unused}, so --chat_template_kwargs has no effect on it.")
        if self.data.processor_kwargs:
            _ = self.processor  # Making it checks those settings.

    @classmethod
    def open(cls, name: str, args: InferenceArguments, prompting: AskArguments) -> "LocalModel":
        """Read the configs, the tokenizer and the task of the model that a folder or a hub id names."""
        cache_dir = getattr(prompting, "cache_dir", None)
        source = find_model(best_run_if_sweep(name), args.model_revision, args.trust_remote_code, cache_dir)
        task = Task.read(source)
        if source.head is LM_HEAD:
            read_generation_config(source)  # This refuses one that transformers can't load, before any work is done.
        tokenizer, _ = load_tokenizer(source, prompting.chat_template)
        options = base_model_arguments(source, args.dtype)
        options.attn_implementation = args.attn_implementation
        return cls(name, source, tokenizer, task, options, args, prompting)

    def identity(self) -> str:
        return self._weights_identity

    @cached_property
    def _weights_identity(self) -> str:
        return self.source.identity()  # This reads all the weights.

    # Prompts.

    @property
    def trained_as(self) -> str:
        chosen_template = self.data.chat_template
        if chosen_template not in ("auto", "none") or any(self.data.tools or ()):
            return "chat"
        prompt_format = self.task.prompt_format or "chat"
        has_template = bool(self.tokenizer.chat_template) and chosen_template != "none"
        if prompt_format == "chat" and not has_template:
            return "plain"
        return prompt_format

    @cached_property
    def processor(self) -> Processor | None:
        """The image processor, or None if the model takes only text."""
        # A model's own settings are saved in its processor's files. A model that borrows a task gets them from here.
        from_task = self.task.processor_kwargs if self.source.has_towers else {}
        return Processor.for_model(self.source, self.tokenizer, from_task | (self.data.processor_kwargs or {}))

    def _make_format(self, kind: type[Format], max_length: int | None) -> Format:
        # A row's own answer shows whether the model should think. Without one, it does as in most of its training.
        thinking_kwargs = self.task.thinking_kwargs if kind.model_writes_answers else {}
        template_kwargs = thinking_kwargs | self.task.chat_template_kwargs | (self.data.chat_template_kwargs or {})
        default_length = self.positions if kind.has_prompts else self.block_length
        values = {
            "tokenizer": self.tokenizer,
            "vocab_size": max(self.source.vocab_size, len(self.tokenizer)),
            "processor": self.processor,
            "max_length": max_length or self.args.max_length or default_length,
            "cut_long_rows": True,  # Truncating a row does no harm here, since nothing is learnt from it.
            "chat_template_kwargs": template_kwargs,
            "template_date": self.data.template_date or self.task.template_date,
        }
        return instantiate(kind, values)

    def tokenise(self, examples: Iterable[Example], format: Format, notes: set[str] | None = None) -> Iterator[Example]:
        for chunk in chunks(examples):
            encoded = encode_chunk(format, chunk)
            if notes is not None:
                notes |= encoded.notes
            yield from encoded.examples

    def with_tokens(self, question: Question) -> Question:
        if question.prompt_ids or isinstance(question.prompt, str):
            return question
        example = self._example_of_turns(question.prompt, question.tools, question.template_kwargs)
        return question._replace(prompt_ids=example.records[0]["prompt_ids"])

    def has_room_for_answer(self, question: Question) -> bool:
        return len(question.prompt_ids) < self.positions

    def prompt_ids(self, turns: list[Message], tools: list[dict] | None = None) -> list[int]:
        """Return the tokens of a chat that ends with the user's turn, exactly as it is, with the system prompt added.

        A model that wasn't trained on chats gets only the last turn.
        """
        return self._example_of_turns(turns, tools).records[0]["prompt_ids"]

    def prompt_text(self, turns: list[Message], tools: list[dict] | None = None) -> str:
        """Return the text of which `prompt_ids` gives the tokens."""
        renderer = self.format(Prompts, sys.maxsize).renderer
        example = renderer.adapt_to_template(self._example_of_turns(turns, tools), set())
        return renderer.prompt(example).text

    def _example_of_turns(
        self, turns: list[Message], tools: list[dict] | None, template_kwargs: dict | None = None
    ) -> Example:
        """Tokenise turns that are final already, so that neither the task's template nor its tools are added."""
        fields: dict[str, Any] = {"prompt": turns, "tools": tools, "chat_template_kwargs": template_kwargs}
        if self.trained_as != "chat" and not images_in(turns):
            system_prompt = turns[0]["content"] if turns[0]["role"] == "system" else ""
            fields = {self.prompt_column: turns[-1]["content"], "system": system_prompt}

        format = self.format(Prompts, sys.maxsize)
        data = replace(self.data, prompt_template=None, columns=None, answer_columns=None, label_column=None)
        task = Task(system_prompt=self.task.system_prompt)
        recogniser = TaskRecogniser(task, format, data, self._chat_template_setting(keeps_raw_prompts=False))
        [example] = self.tokenise(recogniser.examples([Row("", fields)], set()), format)
        if example.problem:
            raise Refusal(f"The chat can't be used: {example.problem}.")
        return example

    # Answers.

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        answerer = self._answerer
        if self.is_long_lived:
            answerer.prefixes.expect(self._openings(queries))
        return answerer.answer(queries, self._resuming())

    def _has_saved_text(self, query: Query) -> bool:
        resuming = self._resuming()
        return resuming is not None and has_saved_text(query, resuming)

    @cached_property
    def _answerer(self) -> Answerer:
        return self._new_answerer()

    def _new_answerer(self) -> Answerer:
        given_size = self.args.per_device_eval_batch_size
        fixed_size = self.args.fixed_batch_size
        batch_sizes = BatchSizes(given_size, given_size if self.is_long_lived else fixed_size, fixed_size)
        return Answerer(lambda: self.model, self.format(Answers, sys.maxsize), self.positions, batch_sizes)

    def _resuming(self) -> Resuming | None:
        if not self.journal.path:
            return None
        # A precision that was chosen automatically follows the free memory, which must not void a lasting journal.
        dtype = self.args.dtype if self.journal.is_lasting else self.options.dtype
        return Resuming(self.journal, [self.identity(), dtype], self.data.processor_kwargs)

    def _openings(self, queries: Sequence[Query]) -> list[list[int]]:
        """Return the tokens that the queries' prompts have before their own text: the system prompt and the tools."""
        distinct = set()
        for query in queries:
            prompt = query.question.prompt
            has_system_turn = (
                not isinstance(prompt, str) and isinstance(prompt[0], dict) and prompt[0]["role"] == "system"
            )
            system_prompt = prompt[0]["content"] if has_system_turn else ""  # type: ignore[index]
            distinct.add(json.dumps([system_prompt, query.question.tools, query.question.template_kwargs]))
        if len(distinct) > _MAX_OPENINGS_IN_A_CALL:
            return []
        return [self._cached_opening(description) for description in sorted(distinct)]

    def _opening_ids(self, description: str) -> list[int]:
        """Return the tokens that all prompts start with, given their system prompt, tools and template arguments."""
        system_prompt, tools, template_kwargs = json.loads(description)
        system_turns = [new_turn("system", system_prompt)] if system_prompt else []
        template_start = Composer(self.prompt_template).fixed_parts()[0]
        try:
            first, second = (
                self._example_of_turns([*system_turns, new_turn("user", template_start + text)], tools, template_kwargs)
                for text in ("a", "0")
            )
        except Refusal:
            return []
        ids = first.records[0]["prompt_ids"]
        length = common_prefix_length(ids, second.records[0]["prompt_ids"])
        return ids[: max(length - 1, 0)]  # The last token may merge with the start of another text.

    # Likelihoods and rewards.

    def scores(self, format: Format, records: Sequence[Record]) -> list[list[SequenceScores]]:
        """Return the scores of each record's sequences, from the journal if a stopped attempt has left them there."""
        sequences = [
            (sequence, record.get("image_files")) for record in records for sequence in format.sequences(record)
        ]
        resuming = self._resuming()
        if resuming:
            keys = [json_digest([resuming[1:], sequence.ids, sequence.labels, files]) for sequence, files in sequences]
        else:
            keys = [str(index) for index in range(len(sequences))]
        found = self.journal.saved_answers(keys)

        # Sorted, the sequences that start alike are neighbours in a batch, where their common start runs only once.
        waiting = [index for index, key in enumerate(keys) if key not in found]
        waiting.sort(key=lambda index: sequences[index][0].ids)
        if waiting:
            rows = [sequences[index][0].ids for index in waiting]
            labels = [sequences[index][0].labels for index in waiting]
            images = format.images(sequences[index][1] for index in waiting)
            waiting_keys = (keys[index] for index in waiting)
            for batch in self._scorer(rows, labels, images):
                by_key = {next(waiting_keys): scores for scores in batch}
                self.journal.add(by_key)
                found |= by_key

        in_order = iter(keys)
        return [[found[next(in_order)] for _ in format.sequences(record)] for record in records]

    def reward_results(self, examples: Sequence[Example]) -> list[Result]:
        all_scores = self.scores(self.format(ScoredAnswers), [example.records[0] for example in examples])
        results = []
        for example, scores in zip(examples, all_scores, strict=True):
            result = {"answer": example.answers[0], "cut": example.truncation, "score": scores[0]["score"]}
            is_pair = len(example.answers) == 2
            if is_pair:
                result |= {"rejected": example.answers[1], "rejected_score": scores[1]["score"]}
            results.append(result)
        return results

    @cached_property
    def _scorer(self) -> SequenceScorer:
        return SequenceScorer(
            self.model,
            self.source.head,
            self.tokenizer.pad_token_id,
            self.args.per_device_eval_batch_size,
            may_compact=not self.args.attn_implementation,
            may_patch=self.may_be_patched,
        )

    # The weights.

    def pick_dtype(self, wants_exact: bool) -> None:
        """Choose the precision, unless --dtype gives it.

        In half precision, a row's results change with the batch that it is in. So `wants_exact` asks for float32, if
        the model fits into memory that way.
        """
        if self.args.dtype:
            return
        device = torch.device(device_type(self.args.use_cpu))
        bytes_per_weight = 1 if self.options.is_quantized else 4
        size = self.source.skeleton(self.source.head).num_parameters() * bytes_per_weight
        if wants_exact and size < _MEMORY_FOR_FLOAT32 * available_bytes(device):
            self.options.dtype = "float32"
        elif device.type != "cpu":
            self.options.dtype = half_precision(device.type)
        elif self.options.dtype == "float16":  # A CPU is very slow in that.
            self.options.dtype = "float32"

    @cached_property
    def model(self) -> PreTrainedModel:
        """The weights, with any adapter unmerged. They go straight to their device, without a copy in host memory."""
        device = torch.device(device_type(self.args.use_cpu))
        placement: dict[str, Any] = {} if device.type == "cpu" else {"device_map": {"": device}}
        set_seed(self.args.seed)
        model = load_model(
            self.source,
            self.options,
            self.tokenizer,
            head=self.source.head,
            device=device,
            needs_head=True,
            bases=self.bases,
            **placement,
        )
        if self.bases:
            self.bases.share_unchanged_weights()

        if self.writes_text:
            self._add_end_tokens_of_task(model)
        if self.processor:
            encode_images_once(model)
        if not self.args.attn_implementation:
            avoid_quadratic_attention(model)
        use_fast_decoding_forwards(model.eval())
        return model

    def _add_end_tokens_of_task(self, model: PreTrainedModel) -> None:
        """Make answers end at the tokens that ended them in training, even under another --chat_template."""
        vocabulary = self.tokenizer.get_vocab() if self.task.end_tokens else {}
        trained_ids = [vocabulary[token] for token in self.task.end_tokens if token in vocabulary]
        config = model.generation_config
        config.eos_token_id = list(dict.fromkeys([*all_end_token_ids(config, self.tokenizer), *trained_ids]))

    def release(self) -> None:
        for name in ("model", "_scorer", "_answerer"):
            vars(self).pop(name, None)


def use_same_dtype(models: Sequence[LocalModel]) -> str | None:
    """Make all models compute in one precision, and return it, or None if there are no models.

    Without --dtype, that is float32 if every model fits in memory that way, since half precision changes a long
    answer's log-probability by about one nat.
    """
    if not models:
        return None
    for model in models:
        model.pick_dtype(wants_exact=True)

    lower_precisions = [model.options.dtype for model in models if model.options.dtype != "float32"]
    dtype = lower_precisions[0] if lower_precisions else "float32"
    for model in models:
        model.options.dtype = dtype
    return dtype


def share_base_weights(models: Sequence[LocalModel]) -> None:
    """Have the models that have the same base hold one copy of its weights. Call this before any of them loads."""
    models_by_base = defaultdict(list)
    for model in models:
        models_by_base[model.source.base].append(model)
    for group in models_by_base.values():
        bases = SharedBases() if len(group) > 1 else None
        for model in group:
            model.bases = bases
