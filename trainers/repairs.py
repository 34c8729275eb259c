"""What a run needs from any trainer, and the libraries don't do by themselves."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer

from trainers.compact.path import language_model
from trainers.models.loading import expose_head_bias
from trainers.models.portable import make_portable
from trainers.runtime.modes import follow_umask
from trainers.runtime.processes import random_state_kept, without_repeats
from trainers.runtime.sharding import gather_head_after_backbone
from trainers.runtime.wrapping import Batch, around


def repair_model(trainer: Trainer, loaded: Mapping[torch.nn.Parameter, torch.Tensor]) -> None:
    """`loaded` has the values of a saved adapter's weights, as they were before the trainer was built."""
    model, args = trainer.model, trainer.args
    expose_head_bias(model)
    if trainer.is_fsdp_enabled:
        gather_head_after_backbone(language_model(model))
    if not isinstance(model, PeftModel):
        return
    if (args.bf16 or args.fp16) and not trainer.is_deepspeed_enabled:  # which keeps fp32 copies itself
        # Small updates vanish in half precision. TRL casts QLoRA's adapters to it, and PEFT leaves a head in it.
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                parameter.data = loaded.get(parameter, parameter.data).to(parameter.device, torch.float32)


def repair_loop(trainer: Trainer) -> None:
    """No weight on repeated rows, and the same steps whether or not the run was evaluated or resumed."""

    def masked(batch: Batch) -> Batch:
        if "labels" in batch:
            size = trainer.args.per_device_train_batch_size
            batch["labels"] = without_repeats(batch["labels"], batch.get("position_ids"), size)
        return batch

    @around(trainer)
    def get_batch_samples(stock: Callable, batches: Iterator[Batch], *args: Any) -> tuple[list, Any]:
        if trainer.state.global_step >= trainer.state.max_steps or trainer.control.should_training_stop:
            # Resumed from the checkpoint on which it ended, where Trainer would take one step more.
            trainer.control.should_training_stop = True
            return [], None
        return stock(map(masked, batches), *args)

    @around(trainer)
    def evaluate(stock: Callable, *args: Any, **kwargs: Any) -> dict[str, float]:
        with random_state_kept():  # a DataLoader draws a seed, which would change the dropout masks that follow
            return stock(*args, **kwargs)

    @around(trainer)
    def get_resumed_dataloader(stock: Callable, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if getattr(trainer.train_dataset, "resumes_itself", False):
            return dataloader
        # Trainer sets the epoch after the skipping, which on several processes hides our samplers from it.
        if hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(trainer.state.epoch or 0))
        return stock(dataloader, num_batches)

    if trainer.is_fsdp_enabled:
        _run_once_before_the_first_step(trainer)


def _run_once_before_the_first_step(trainer: Trainer) -> None:
    """FSDP notes which weights are trained at its first pass, so that mustn't be one with the adapter off."""
    has_run = False

    def training_step(stock: Callable, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            with torch.no_grad(), random_state_kept():
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=trainer.args.device))
        return stock(model, *args, **kwargs)

    @around(trainer)
    def prediction_step(*args: Any, **kwargs: Any) -> Any:
        return training_step(*args, **kwargs)

    around(trainer)(training_step)


def repair_saving(trainer: Trainer, after_saving: Callable[[Path], None]) -> None:
    """Whatever the trainer saves is a whole model that other tools load. `after_saving` gets its folder."""
    is_adapter = isinstance(trainer.model, PeftModel)

    @around(trainer)
    def save_model(stock: Callable, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # Where only shards follow, Trainer would race with the other processes to see whether the checkpoint exists.
        os.makedirs(output_dir or trainer.args.output_dir, exist_ok=True)
        # A config that doesn't gather the weights for saving suits checkpoints, and would leave no result.
        must_gather = is_adapter or not _internal_call
        if must_gather and trainer.is_deepspeed_enabled and trainer.deepspeed:
            zero_config = trainer.deepspeed._config.zero_config
            configured = zero_config.gather_16bit_weights_on_model_save
            zero_config.gather_16bit_weights_on_model_save = True
            stock(output_dir, _internal_call)
            zero_config.gather_16bit_weights_on_model_save = configured
        elif must_gather and trainer.is_fsdp_enabled:
            trainer._save(output_dir, trainer.accelerator.get_state_dict(trainer.model))
        else:
            stock(output_dir, _internal_call)

    @around(trainer)
    def _save(stock: Callable, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        model, folder = trainer.model, Path(output_dir or trainer.args.output_dir)
        if state_dict and not is_adapter:  # gathered, a tied head is a second copy
            tied = getattr(model, "all_tied_weights_keys", ())
            state_dict = {name: weight for name, weight in state_dict.items() if name not in tied}
        # TRL's frozen copy of an adapter is left out: building the trainer makes it again.
        frozen = model.peft_config.pop("ref", None) if is_adapter else None
        if frozen:
            weights = model.state_dict() if state_dict is None else state_dict
            state_dict = {name: weight for name, weight in weights.items() if "ref" not in name.split(".")}
        try:
            stock(output_dir, state_dict)
        finally:
            if frozen:
                model.peft_config["ref"] = frozen
        if not trainer.args.should_save:
            return
        follow_umask(folder)
        if isinstance(trainer.processing_class, PreTrainedTokenizerBase):
            make_portable(folder, trainer.processing_class)
        if is_adapter and model.can_generate():  # PEFT leaves it out, and it holds the end token that was trained
            model.generation_config.save_pretrained(folder)
        after_saving(folder)
