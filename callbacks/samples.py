"""A callback that generates a few answers at each evaluation, for the user to read."""

import json
import textwrap
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypedDict

from torch.utils.tensorboard import SummaryWriter
from transformers import (
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from callbacks.metric import tensorboard_writer
from trainers.generation import generate_ids
from trainers.models.images import NO_IMAGES, RowImages
from trainers.runtime.console import say
from trainers.runtime.files import FORMAT_VERSION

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


def _print_sample(prompt: str, answer: str, step: int) -> None:
    """Print the end of a prompt on one line, and the whole answer below it."""
    prompt = " ".join(prompt.split())
    if len(prompt) > _PRINTED_PROMPT_CHARACTERS:
        prompt = "..." + prompt[-_PRINTED_PROMPT_CHARACTERS:]
    say(f"Sample at step {step}\n  prompt: {prompt}")

    label = "  answer: "
    say(label + answer.strip().replace("\n", "\n" + " " * len(label)))
