"""Make a trainer load all weights of a checkpoint, also those that are saved under other names than the model uses.

`save_pretrained` writes a model in the layout that it was published in. For many models that differs from the layout in
memory: GPT-NeoX's `lm_head` is saved as `embed_out`, a mixture of experts has one tensor per expert instead of one for
all, and vision-language models use other prefixes. `from_pretrained` converts such weights back. Trainer doesn't, and
skips them, so they would keep the values that they had before the checkpoint was loaded.
"""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel, Trainer

from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import wrap_method


def convert_checkpoint_weights(trainer: Trainer) -> None:
    """Read a full model's checkpoint with `from_pretrained`, both to resume and to reload the best model."""
    is_full_model = isinstance(trainer.model, PreTrainedModel)  # PEFT loads an adapter correctly by itself.
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # Their own files use the layout in memory.
    if not is_full_model or is_sharded:
        return

    @wrap_method(trainer)
    def _load_from_checkpoint(_: Callable, resume_from_checkpoint: str, model: PreTrainedModel | None = None) -> None:
        _load_weights(trainer.model if model is None else model, resume_from_checkpoint)

    @wrap_method(trainer)
    def _load_best_model(_: Callable) -> None:
        _load_weights(trainer.model, trainer.state.best_model_checkpoint)


def _load_weights(model: PreTrainedModel, checkpoint: str) -> None:
    """Copy a checkpoint's weights into the model. Refuse a checkpoint that lacks any of them."""
    # If the model mixes precisions, loading in the widest keeps every weight exact.
    dtypes = {weight.dtype for weight in model.parameters()}
    widest_dtype = max(dtypes, key=lambda dtype: dtype.itemsize)

    # Building a model may draw random numbers, which must not change the rest of the run.
    with torch.random.fork_rng(devices=[]):
        try:
            saved_model, loading_info = type(model).from_pretrained(
                checkpoint, dtype=widest_dtype, use_kernels=False, output_loading_info=True
            )
        except OSError as error:
            raise Refusal(f"Can't load the checkpoint {checkpoint}: {str(error).splitlines()[0]}") from error

    if loading_info["missing_keys"]:
        raise Refusal(
            f"The checkpoint {checkpoint} has no weights for {min(loading_info['missing_keys'])}. Use a checkpoint "
            "that was saved from the same model."
        )
    model.load_state_dict(saved_model.state_dict())
