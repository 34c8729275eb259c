"""Callbacks that generate answers at each evaluation: a few for the user to read, or many to be scored."""

import json
import textwrap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from accelerate.utils import gather_object
from torch.utils.tensorboard import SummaryWriter
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from callbacks.metric import MetricCallback, tensorboard_writer
from trainers.generation import GeneratedAnswer, generate_ids
from trainers.models.images import NO_IMAGES, RowImages
from trainers.runtime.console import say
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.processes import on_main_process, wait_for_all
from trainers.runtime.sharding import is_sharded

SAMPLES_FILE = "samples.jsonl"
_PRINTED_PROMPT_CHARACTERS = 100


class _Sample(TypedDict):
    """One line of samples.jsonl."""

    format_version: int
    step: int
    prompt: str
    answer: str


class SamplesCallback(TrainerCallback):
    """Generates a greedy answer to each of `prompts` at each evaluation, for the user to read.

    A prompt is a list of token ids, or a text exactly as the model should see it: no chat template is applied. The
    answers go to the console, to TensorBoard and to `samples.jsonl` in the output folder.
    """

    def __init__(
        self, prompts: Sequence[str | Sequence[int]], max_new_tokens: int = 64, images: RowImages = NO_IMAGES
    ) -> None:
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self.images = images
        self.writer: SummaryWriter | None = None  # A run sets this, to keep all its TensorBoard logs in one place.

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Answer the prompts with the current model, and on the main process save, print and log the answers."""
        tokenizer = kwargs["processing_class"]
        prompt_ids = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in self.prompts]
        # Every process generates the same answers, because a sharded model runs only when all of them call it.
        answers = generate_ids(
            kwargs["model"], tokenizer, prompt_ids, self.max_new_tokens, args.eval_batch_size, images=self.images
        )
        if not state.is_world_process_zero:
            return

        step = state.global_step
        samples = [
            _Sample(
                format_version=FORMAT_VERSION,
                step=step,
                prompt=tokenizer.decode(prompt),
                answer=tokenizer.decode(answer_ids),
            )
            for prompt, (answer_ids, _) in zip(prompt_ids, answers, strict=True)
        ]
        with Path(args.output_dir, SAMPLES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)

        for prompt, sample in zip(prompt_ids, samples, strict=True):
            _print_sample(tokenizer.decode(prompt, skip_special_tokens=True), sample["answer"], step)
        if "tensorboard" in args.report_to:
            self._write_to_tensorboard(samples, args)

    def _write_to_tensorboard(self, samples: list[_Sample], args: TrainingArguments) -> None:
        """Log each prompt with its answer as text, through the run's writer or else through one that is opened here."""
        with nullcontext(self.writer) if self.writer else tensorboard_writer(args) as writer:
            for number, sample in enumerate(samples, 1):
                # TensorBoard renders text as Markdown, which leaves an indented block as it is.
                text = textwrap.indent(sample["prompt"] + sample["answer"], "    ")
                writer.add_text(f"samples/{number}", text, sample["step"])


class AnswersCallback(MetricCallback):
    """Generates a greedy answer to every prompt at each evaluation, and adds the answers' mean scores as metrics.

    `judge` is called with all the answers and the `TrainerState`. It returns a list of scores for each metric, with one
    score for each answer, and NaN where the metric doesn't apply to an answer.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        judge: Callable[..., dict[str, list[float]]],
        max_new_tokens: int,
        images: RowImages = NO_IMAGES,
    ) -> None:
        self.prompts = prompts
        self.judge = judge
        self.max_new_tokens = max_new_tokens
        self.images = images

        # The caller may change these three settings.
        # If True, batches are as large as memory allows, and the trainer's eval batch size is ignored.
        self.chooses_own_batch_size = False
        # Prompts with equal keys count as one prompt in a confidence interval.
        self.prompt_keys: Sequence[int] = range(len(prompts))
        # If True, an error of `judge` at the last step is stored in `failure`, so the caller can save the model first.
        self.defers_last_failure = False

        # These are the results of the latest evaluation.
        self.answers: list[GeneratedAnswer] = []
        self.scores: dict[str, list[float]] = {}
        self.failure: RunFailure | None = None

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        """Answer all prompts, score the answers on the main process, and return each metric's mean score."""
        state = kwargs["state"]
        self.answers = self._answer_all_prompts(args, kwargs["model"], kwargs["processing_class"])
        try:
            self.scores = on_main_process(lambda: self.judge(self.answers, state))
        except RunFailure as error:
            is_last_step = state.global_step >= state.max_steps
            if not (self.defers_last_failure and is_last_step):
                raise
            self.failure = error
            self.scores = {}
        return {name: float(np.nanmean(scores)) for name, scores in self.scores.items()}

    def _answer_all_prompts(
        self, args: TrainingArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> list[GeneratedAnswer]:
        """Divide the prompts among the processes, and return all answers on each process, in the prompts' order."""
        # A sharded model runs only when all processes call it, so then each process answers every prompt.
        model_is_sharded = is_sharded(args)
        share_count = 1 if model_is_sharded else args.world_size
        own_indices = range(args.process_index % share_count, len(self.prompts), share_count)
        own_prompts = [self.prompts[index] for index in own_indices]

        sizes_batches_by_memory = self.chooses_own_batch_size and not model_is_sharded and not any(self.images.files)
        batch_size = None if sizes_batches_by_memory else args.eval_batch_size
        own_answers = generate_ids(
            model, tokenizer, own_prompts, self.max_new_tokens, batch_size, images=self.images.select_rows(own_indices)
        )

        wait_for_all()  # Gathering would time out while a slower process is still generating.
        answer_by_index = dict(gather_object(list(zip(own_indices, own_answers, strict=True))))
        return [answer_by_index[index] for index in range(len(self.prompts))]


def _print_sample(prompt: str, answer: str, step: int) -> None:
    """Print the end of a prompt on one line, and the whole answer below it."""
    prompt = " ".join(prompt.split())
    if len(prompt) > _PRINTED_PROMPT_CHARACTERS:
        prompt = "..." + prompt[-_PRINTED_PROMPT_CHARACTERS:]
    say(f"Sample at step {step}\n  prompt: {prompt}")

    label = "  answer: "
    say(label + answer.strip().replace("\n", "\n" + " " * len(label)))
