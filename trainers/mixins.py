"""What we add to the stock trainers. The loops and the losses stay the libraries' own."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer

from trainers.compact.path import CompactPath
from trainers.compact.support import mismatch_reason, report_unsupported, unsupported_in_training
from trainers.models.loading import expose_head_bias
from trainers.models.portable import make_portable
from trainers.runtime.memory import keep_freed_memory
from trainers.runtime.modes import follow_umask
from trainers.runtime.processes import random_state_kept, real_rows, summed, without_repeats
from trainers.runtime.sharding import gather_head_after_backbone, is_sharded
from trainers.sampling import PromptGroupSampler, has_repeats, side_by_side

Batch = dict[str, Any]


class RunMixin(Trainer):
    """What a run needs from any trainer, whatever its batches hold. `with_run_mixin` adds it to one that lacks it."""

    loss_sum: Any = 0.0  # of all steps so far, on this process
    evaluated_step: int | None = None
    eval_batch: Batch | None = None  # while it is evaluated; Trainer doesn't show it to callbacks
    writes_model_card = True
    before_checkpoint: Callable[[Path], None] | None = None  # Trainer has no callback for that moment
    after_saving: Callable[[Path], None] | None = None
    prompt_sampler: Any = None
    train_prompts: Any = None  # the key of each row's prompt, where rows can be put in any order
    eval_prompts: Any = None
    tokens_seen: Any = 0  # on this process, since it started

    def group_by_prompt(self, prompt_keys: Any) -> None:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self.prompt_sampler = PromptGroupSampler(prompt_keys, self.args.per_device_train_batch_size, seed)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self.prompt_sampler or super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        if has_repeats(self.eval_prompts) and len(eval_dataset) == len(self.eval_prompts):
            return self.grouped_eval_order()
        return super()._get_eval_sampler(eval_dataset)

    def grouped_eval_order(self) -> list[int]:
        return side_by_side(self.eval_prompts)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            # Resumed from the checkpoint on which it ended, where Trainer would take one step more.
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if isinstance(inputs, Mapping) and "input_ids" in inputs:
            mask = inputs.get("attention_mask")
            self.tokens_seen += inputs["input_ids"].numel() if mask is None else mask.sum()
        self.loss_sum += loss.to(torch.float64 if self.args.use_cpu else torch.float32)
        return loss

    def prediction_step(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        self.eval_batch = inputs
        try:
            return super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.eval_batch = None

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        # A DataLoader draws a seed, so evaluating would otherwise change the dropout masks that follow.
        self.evaluated_step = self.state.global_step
        with random_state_kept():
            return super().evaluate(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if getattr(self.train_dataset, "resumes_itself", False):
            return dataloader
        # Trainer sets the epoch after the skipping, which on several processes hides our samplers from it.
        if hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(self.state.epoch or 0))
        return super().get_resumed_dataloader(dataloader, num_batches)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_adapter = isinstance(self.model, PeftModel)
        if self.before_checkpoint and _internal_call and output_dir:
            self.before_checkpoint(Path(output_dir))
        # Where only shards follow, Trainer would race with the other processes to see whether the checkpoint exists.
        os.makedirs(output_dir or self.args.output_dir, exist_ok=True)
        if self.is_deepspeed_enabled and self.deepspeed and (is_adapter or not _internal_call):
            # A config that doesn't gather the weights for saving suits checkpoints, and would leave no result.
            zero_config = self.deepspeed._config.zero_config
            configured = zero_config.gather_16bit_weights_on_model_save
            zero_config.gather_16bit_weights_on_model_save = True
            super().save_model(output_dir, _internal_call)
            zero_config.gather_16bit_weights_on_model_save = configured
        elif self.is_fsdp_enabled and (is_adapter or not _internal_call):  # likewise SHARDED_STATE_DICT
            self._save(output_dir, self.accelerator.get_state_dict(self.model))
        else:
            super().save_model(output_dir, _internal_call)
        if self.args.should_save and is_adapter and self.model.can_generate():
            # PEFT leaves it out, and it holds the end token that was trained.
            self.model.generation_config.save_pretrained(output_dir or self.args.output_dir)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if state_dict and not isinstance(self.model, PeftModel):  # gathered, a tied head is a second copy
            tied = getattr(self.model, "all_tied_weights_keys", ())
            state_dict = {name: weight for name, weight in state_dict.items() if name not in tied}
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            follow_umask(folder := Path(output_dir or self.args.output_dir))
            if isinstance(self.processing_class, PreTrainedTokenizerBase):
                make_portable(folder, self.processing_class)
            if self.after_saving:
                self.after_saving(folder)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.writes_model_card:
            super().create_model_card(*args, **kwargs)


def with_run_mixin(trainer: Trainer) -> RunMixin:
    if not isinstance(trainer, RunMixin):
        trainer.__class__ = type(type(trainer).__name__, (RunMixin, type(trainer)), {})
    return trainer


class TokenBatchMixin(RunMixin):
    """For batches of tokens: the compact path, and no weight on repeated rows. List it before the TRL trainer."""

    head_statistics: tuple[str, ...] = ()  # what the loss reads from the LM head beside log-probabilities

    def __init__(self, *, compact: str | None = None, **kwargs: Any) -> None:
        saved_adapter = {}
        if isinstance(model := kwargs.get("model"), PeftModel):
            saved_adapter = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
        super().__init__(**kwargs)
        self.step_rows: list[int] = []  # the real rows of each micro-batch still to come in this step
        self.step_total_rows = 0  # and of the whole step, on all processes
        self.compact: CompactPath | None = None
        self._compact_mode: str = compact or getattr(self.args, "compact", "auto")
        self._compact_is_decided = False
        self.finish_setup()
        expose_head_bias(self.model)
        if self.is_fsdp_enabled:
            gather_head_after_backbone(self.language_model)
        if isinstance(self.model, PeftModel) and not self.is_deepspeed_enabled:  # which keeps fp32 copies itself
            # Small updates vanish in half precision. TRL casts QLoRA's adapters to it, and PEFT leaves a head in it.
            is_mixed = self.args.bf16 or self.args.fp16
            for parameter in self.model.parameters():
                if parameter.requires_grad and is_mixed and parameter.dtype != torch.float32:
                    parameter.data = saved_adapter.get(parameter, parameter.data).to(parameter.device, torch.float32)
        if not is_sharded(self.args):
            self._decide_compact(self.model)

    def finish_setup(self) -> None:
        """A subclass's last changes to the model, before the compact path wraps it."""

    @property
    def language_model(self) -> Any:
        """The transformers model, inside its adapter if it has one."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        # Private in TRL, but the only way to give its preference trainers tokens. Rows of text still go to TRL.
        if isinstance(dataset, Dataset) and not {"input_ids", "prompt_ids", "chosen_ids"} & set(dataset.column_names):
            return super()._prepare_dataset(dataset, *args, **kwargs)
        return dataset

    def _decide_compact(self, model: torch.nn.Module) -> None:
        """Done at the first step for a sharded model, which can't run before."""
        if self._compact_is_decided:
            return
        self._compact_is_decided = True
        if self.is_fsdp_enabled:
            # FSDP notes which weights are trained at its first pass, so that mustn't be one with the adapter off.
            with torch.no_grad(), random_state_kept():
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.args.device))
        if self._compact_mode == "off":
            return
        self.args.parallelism_config = self.accelerator.parallelism_config
        reason = unsupported_in_training(self.model, self.args)
        if reason is None:
            self.compact, reason = self.tried_path(self.model, model)
        if reason is not None:
            self.compact = None
            report_unsupported(reason, self._compact_mode)
        elif self.args.device.type == "cpu":
            keep_freed_memory()

    def new_path(self, model: Any, autocast: bool) -> CompactPath:
        return CompactPath(model, self.head_statistics, autocast)

    def tried_path(self, model: Any, wrapped: torch.nn.Module) -> tuple[CompactPath, str | None]:
        """A compact path under `model`, and how it differs from the stock forward, if it does."""
        autocast = bool(self.accelerator.native_amp)
        path = self.new_path(model, autocast)
        with self.accelerator.autocast():
            return path, mismatch_reason(path, wrapped, autocast)

    def compacted(self, log_probs_only: bool = False) -> AbstractContextManager:
        return self.compact.active(log_probs_only) if self.compact else nullcontext()

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        self.step_rows = []
        batches = super().get_batch_samples(self._counted(epoch_iterator), num_batches, device)
        self.step_total_rows = int(summed(torch.tensor(sum(self.step_rows))))
        return batches

    def _counted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        size = self.args.per_device_train_batch_size
        for batch in batches:
            if "labels" in batch:
                batch["labels"] = without_repeats(batch["labels"], batch.get("position_ids"), size)
            self.step_rows.append(self.count_rows(batch, real_rows(size)))
            yield batch

    def count_rows(self, batch: Batch, at_most: int) -> int:
        """The examples in a batch that count towards the loss."""
        return min(len(batch["input_ids"]), at_most)

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        self._decide_compact(model)
        with self.compacted():
            loss = super().training_step(model, inputs, num_items_in_batch)
        del self.step_rows[:1]
        return loss

    def prediction_step(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        self._decide_compact(model)
        with self.compacted():
            return super().prediction_step(model, inputs, *args, **kwargs)


def recording(model: torch.nn.Module) -> tuple[Any, list[Any]]:
    """A stand-in for `model` to hand to TRL's loss, and the list that gets each of its outputs."""
    outputs: list[Any] = []

    def forward(**kwargs: Any) -> Any:
        outputs.append(model(**kwargs))
        return outputs[-1]

    return forward, outputs
