"""For TRL's trainers that sample answers as they train: our prompt tokens, each prompt run once, and an exact resume.

TRL's loader gives a generation batch once for each micro-batch that will be cut from it, and samples on the first.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainingArguments
from trl.trainer.utils import RepeatSampler

from trainers.compact.decoding import can_share_keys, shared_prompts
from trainers.compact.path import CompactPath
from trainers.compact.support import unsupported_reason
from trainers.mixins import Batch, TokenBatchMixin
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import random_state_kept
from trainers.runtime.sharding import is_sharded


def generation_batch(args: Any) -> tuple[int, int]:
    """Its prompts, on all processes together, and how many micro-batches are trained on their answers."""
    micro_batches = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    answers = args.per_device_train_batch_size * args.world_size * micro_batches
    return answers // getattr(args, "num_generations", 1), micro_batches * getattr(args, "num_iterations", 1)


class EpochSampler(RepeatSampler):
    """TRL's order follows from all the epochs before, which a resumed run hasn't drawn."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + getattr(self, "epoch", 0))
        return super().__iter__()


class RepeatedStream(IterableDataset):
    """What that sampler does, for a stream."""

    def __init__(self, trainer: "RolloutMixin") -> None:
        self.trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        trainer, rows = self.trainer, iter(self.trainer.train_dataset)
        prompts, repeats = generation_batch(trainer.args)
        # A stream that resumes itself starts with the generation batch that the checkpoint was in.
        done = trainer._step % repeats if getattr(trainer.train_dataset, "resumes_itself", False) else 0
        while batch := list(islice(rows, prompts)):
            for _ in range(repeats - done):
                yield from (row for row in batch for _ in range(getattr(trainer, "num_generations", 1)))
            done = 0


class RolloutMixin(TokenBatchMixin):
    """Its rows have `prompt_ids`, and a `question` with the prompt as it was read. List it before TRL's trainer."""

    def __init__(self, **kwargs: Any) -> None:
        self._frozen_paths: list[CompactPath] = []
        self._shares_keys = False
        self._prompt_ids: list[list[int]] = []
        super().__init__(**kwargs)

    def frozen_models(self) -> Iterable[torch.nn.Module]:
        """The other models that score the samples."""
        return ()

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        args: TrainingArguments = self.args
        prompts, repeats = generation_batch(args)
        seed = args.seed if args.data_seed is None else args.data_seed
        rows = self.train_dataset if dataset is None else dataset
        return EpochSampler(rows, getattr(self, "num_generations", 1), prompts, repeats, self.shuffle_dataset, seed)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader:
        is_stream = kwargs.get("is_training") and isinstance(dataset, IterableDataset)
        return super()._get_dataloader(RepeatedStream(self) if is_stream else dataset, *args, **kwargs)

    def count_rows(self, batch: Any, at_most: int) -> int:
        return at_most

    def _decide_compact(self, model: torch.nn.Module) -> None:
        was_decided = self._compact_is_decided
        super()._decide_compact(model)
        if was_decided or not self.compact:
            return
        with self.accelerator.autocast():
            self._shares_keys = not is_sharded(self.args) and can_share_keys(self.language_model)
        for wrapped in self.frozen_models():
            frozen = self.accelerator.unwrap_model(wrapped)
            if (reason := unsupported_reason(frozen)) is None:
                path, reason = self.tried_path(frozen, wrapped)
            if reason is None:
                self._frozen_paths.append(path)
            else:
                notice(f"using the stock forward for {frozen.name_or_path}, because {reason}")

    @contextmanager
    def compacted(self, log_probs_only: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().compacted(log_probs_only))
            for path in self._frozen_paths:
                stack.enter_context(path.active(log_probs_only))
            yield

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._prompt_ids = [row["prompt_ids"] for row in inputs]
        batch = super()._generate_and_score_completions(
            [row | {"prompt": json.loads(row["question"])["prompt"]} for row in inputs]
        )
        if self.model.training:
            self.tokens_seen += batch["prompt_mask"].sum() + batch["completion_mask"].sum()
        return batch

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], None, dict]:
        return self._prompt_ids, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self.compact:
                stack.enter_context(self.compact.paused())
                stack.enter_context(shared_prompts(self.language_model, self._shares_keys))
            return super()._generate_single_turn(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Every evaluation draws the same random numbers, so that two differ by the model alone."""
        with random_state_kept():
            set_seed(self.args.seed, device_specific=True)
            return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # TRL would log None for a metric that had no value, such as a reward that applied to no answer.
        mode = "train" if self.model.training else "eval"
        known = {name: values for name, values in self._metrics[mode].items() if not all(map(math.isnan, values))}
        self._metrics[mode] = defaultdict(list, known)
        super().log(logs, *args, **kwargs)


def count_steps(args: Any, examples: int) -> int:
    prompts, micro_batches = generation_batch(args)
    if examples < prompts:
        raise Refusal(
            f"A generation batch takes {prompts} prompts, and the train data has {examples}. Add rows, or lower "
            "--per_device_train_batch_size or --gradient_accumulation_steps."
        )
    if examples % prompts:
        which = "others each time" if args.shuffle_dataset else "the last ones"
        notice(f"an epoch leaves out {examples % prompts} prompts, {which}, to fill batches of {prompts}")
    if args.max_steps > 0:
        return args.max_steps
    return math.ceil(
        args.num_train_epochs * math.ceil(examples // prompts * micro_batches / args.gradient_accumulation_steps)
    )


def count_examples(args: Any, steps: int) -> int:
    prompts, micro_batches = generation_batch(args)
    return steps * args.gradient_accumulation_steps // micro_batches * prompts
