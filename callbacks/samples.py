"""Generate during evaluation: a few answers to read, or many to check."""

import json
import textwrap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.metric import MetricCallback, tensorboard_writer
from trainers.generation import Drawn, generate_ids
from trainers.models.images import NO_IMAGES, RowImages
from trainers.runtime.console import say
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.processes import on_main_process, wait_for_all
from trainers.runtime.sharding import is_sharded

SAMPLES_FILE = "samples.jsonl"


class SamplesCallback(TrainerCallback):
    """Answers `prompts` (texts as the model should see them, or token ids) greedily at each evaluation.

    The answers go to the console, to TensorBoard and to `samples.jsonl` in the output folder.
    """

    def __init__(
        self, prompts: Sequence[str | Sequence[int]], max_new_tokens: int = 64, images: RowImages = NO_IMAGES
    ) -> None:
        self.prompts, self.max_new_tokens, self.images = prompts, max_new_tokens, images
        self.writer: Any = None  # TensorBoard's, where a run has one for all

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        tokenizer = kwargs["processing_class"]
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in self.prompts]
        # Every process generates the same answers: a sharded model runs only when all of them call it.
        limits = self.max_new_tokens, args.eval_batch_size
        drawn = generate_ids(kwargs["model"], tokenizer, prompts, *limits, images=self.images)
        answers = [tokenizer.decode(ids) for ids, _ in drawn]
        if not state.is_world_process_zero:
            return
        step = state.global_step
        samples = [
            {"format_version": FORMAT_VERSION, "step": step, "prompt": tokenizer.decode(prompt), "answer": answer}
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        with Path(args.output_dir, SAMPLES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
        for prompt, answer in zip(prompts, answers, strict=True):
            shown = " ".join(tokenizer.decode(prompt, skip_special_tokens=True).split())
            if len(shown) > 100:
                shown = "..." + shown[-100:]
            say(f"Sample at step {step}\n  prompt: {shown}")
            say("  answer: " + answer.strip().replace("\n", "\n" + " " * 10))
        if "tensorboard" in args.report_to:
            with nullcontext(self.writer) if self.writer else tensorboard_writer(args) as writer:
                for number, sample in enumerate(samples, 1):
                    # Indented, so that Markdown shows it as it is.
                    text = textwrap.indent(f"{sample['prompt']}{sample['answer']}", "    ")
                    writer.add_text(f"samples/{number}", text, step)


class AnswersCallback(MetricCallback):
    """Answers every prompt greedily, and adds the means of the scores that `judge` gives the answers.

    It gets them all and the state, and returns each metric's scores, with NaN where one doesn't apply.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        judge: Callable[..., dict[str, list[float]]],
        max_new_tokens: int,
        images: RowImages = NO_IMAGES,
    ) -> None:
        self.prompts, self.judge, self.max_new_tokens, self.images = prompts, judge, max_new_tokens, images
        self.picks_batch_size = False  # from memory, in place of the trainer's
        self.prompt_keys: Sequence[int] = range(len(prompts))  # equal for prompts that count as one in an interval
        self.answers: list[Drawn] = []
        self.scores: dict[str, list[float]] = {}
        self.defers_last_failure = False  # for a caller that saves the model first, and then raises `failure`
        self.failure: RunFailure | None = None

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        # A sharded model runs only when all processes call it, so there each answers every prompt.
        shares = 1 if is_sharded(args) else args.world_size
        own = range(args.process_index % shares, len(self.prompts), shares)
        model, tokenizer, prompts = kwargs["model"], kwargs["processing_class"], [self.prompts[index] for index in own]
        is_free = self.picks_batch_size and not (is_sharded(args) or any(self.images.files))
        limits = self.max_new_tokens, None if is_free else args.eval_batch_size
        drawn = generate_ids(model, tokenizer, prompts, *limits, images=self.images.of(own))
        wait_for_all()
        answers, state = dict(gather_object(list(zip(own, drawn, strict=True)))), kwargs["state"]
        self.answers = [answers[index] for index in range(len(self.prompts))]
        try:
            self.scores = on_main_process(lambda: self.judge(self.answers, state))
        except RunFailure as error:
            if not self.defers_last_failure or state.global_step < state.max_steps:
                raise
            self.failure, self.scores = error, {}
        return {name: float(np.nanmean(scores)) for name, scores in self.scores.items()}
