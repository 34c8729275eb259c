"""Make whatever a trainer saves a complete model that other tools can load."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, Trainer

from trainers.models.portable import make_portable
from trainers.runtime.permissions import follow_umask
from trainers.runtime.wrapping import wrap_method

StateDict = dict[str, torch.Tensor]


def gather_sharded_weights(trainer: Trainer) -> None:
    """Under FSDP and DeepSpeed, save an adapter and the final model as ordinary weight files.

    A launcher config that doesn't gather the shards is fine for the checkpoints of a full model. But it would leave the
    run without a result.
    """
    is_adapter = isinstance(trainer.model, PeftModel)

    @wrap_method(trainer)
    def save_model(original: Callable, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # If only shards are written, Trainer's check for the folder would race with the other processes.
        os.makedirs(output_dir or trainer.args.output_dir, exist_ok=True)

        is_checkpoint = _internal_call
        must_gather = is_adapter or not is_checkpoint
        if must_gather and trainer.is_deepspeed_enabled and trainer.deepspeed:
            zero_config = trainer.deepspeed._config.zero_config
            configured_value = zero_config.gather_16bit_weights_on_model_save
            zero_config.gather_16bit_weights_on_model_save = True
            original(output_dir, _internal_call)
            zero_config.gather_16bit_weights_on_model_save = configured_value
        elif must_gather and trainer.is_fsdp_enabled:
            trainer._save(output_dir, trainer.accelerator.get_state_dict(trainer.model))
        else:
            original(output_dir, _internal_call)


def omit_duplicate_weights(trainer: Trainer) -> None:
    """Don't save a head that is tied to the embeddings, or the frozen copy of an adapter that TRL calls "ref"."""
    is_adapter = isinstance(trainer.model, PeftModel)

    @wrap_method(trainer)
    def _save(original: Callable, output_dir: str | None = None, state_dict: StateDict | None = None) -> None:
        model = trainer.model
        if state_dict and not is_adapter:  # Once gathered from shards, the tied head is a separate tensor.
            tied_names = getattr(model, "all_tied_weights_keys", ())
            state_dict = {name: weight for name, weight in state_dict.items() if name not in tied_names}

        if not (is_adapter and "ref" in model.peft_config):
            original(output_dir, state_dict)
            return

        # Building the trainer makes this copy again when the run resumes.
        reference_config = model.peft_config.pop("ref")
        try:
            weights = model.state_dict() if state_dict is None else state_dict
            original(output_dir, {name: weight for name, weight in weights.items() if "ref" not in name.split(".")})
        finally:
            model.peft_config["ref"] = reference_config


def complete_saved_model(trainer: Trainer, add_files: Callable[[Path], None]) -> None:
    """After each save, add what other tools need to load the model, and then call `add_files` with its folder."""

    @wrap_method(trainer)
    def _save(original: Callable, output_dir: str | None = None, state_dict: StateDict | None = None) -> None:
        original(output_dir, state_dict)
        if not trainer.args.should_save:
            return

        folder = Path(output_dir or trainer.args.output_dir)
        follow_umask(folder)
        if isinstance(trainer.processing_class, PreTrainedTokenizerBase):
            make_portable(folder, trainer.processing_class)
        # PEFT doesn't save the generation config, which has the end token that the adapter was trained to write.
        if isinstance(trainer.model, PeftModel) and trainer.model.can_generate():
            trainer.model.generation_config.save_pretrained(folder)
        add_files(folder)


def save_with_tokenizer(trainer: Trainer, choose_tokenizer: Callable[[], PreTrainedTokenizerBase | None]) -> None:
    """Save the tokenizer that `choose_tokenizer` returns at that moment, or the trainer's own if it returns None."""

    @wrap_method(trainer)
    def _save(original: Callable, *args: Any, **kwargs: Any) -> None:
        own_processing_class = trainer.processing_class
        tokenizer = choose_tokenizer()
        if tokenizer is not None:
            trainer.processing_class = tokenizer
        try:
            original(*args, **kwargs)
        finally:
            trainer.processing_class = own_processing_class


def before_each_checkpoint(trainer: Trainer, function: Callable[[Path], None]) -> None:
    """Call `function` with a checkpoint's folder before anything is written to it. Trainer has no such callback."""

    @wrap_method(trainer)
    def save_model(original: Callable, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir:
            function(Path(output_dir))
        original(output_dir, _internal_call)
