"""The trainers that predict tokens: on answers (sft) and on documents (clm)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed
from trl import SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import add_fused_lm_head

from trainers.mixins import Batch, TokenBatchMixin, recording
from trainers.tokens import normalized_loss


class SFTRecipeTrainer(TokenBatchMixin, SFTTrainer):
    head_statistics = ("entropy", "is_top1")

    def __init__(self, *, normalize_constant: float | None = None, **kwargs: Any) -> None:
        self.normalize_constant = normalize_constant
        super().__init__(**kwargs)

    def count_rows(self, batch: Batch, at_most: int) -> int:
        if "attention_mask" in batch:
            return super().count_rows(batch, at_most)
        # Packed: each example restarts the positions, and padding has no labels.
        example = (batch["position_ids"] == 0).flatten().cumsum(0)
        return len(example[batch["labels"].flatten() != -100].unique())

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.normalize_constant is None or not self.model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        forward, outputs = recording(model)
        super().compute_loss(forward, inputs, False, num_items_in_batch)  # for its entropy and accuracy
        rows = self.step_total_rows / self.args.world_size  # DDP averages over the processes
        loss = normalized_loss(outputs[0].log_probs, outputs[0].label_mask, self.normalize_constant, rows)
        # Trainer divides by the accumulation steps itself where it has no token count.
        return loss * self.current_gradient_accumulation_steps if num_items_in_batch is None else loss


@dataclass
class CLMConfig(TrainingArguments):
    """`TrainingArguments`, and the settings that TRL's configs add under the same names."""

    logging_steps: float = field(default=10, metadata={"help": "Log every N steps, or at this share of the run."})
    max_length: int | None = field(default=1024, metadata={"help": "Tokens in a block."})
    trust_remote_code: bool = field(default=False, metadata={"help": "Run the code that comes with the model."})
    model_init_kwargs: dict[str, Any] | str | None = field(default=None, metadata={"help": "For `from_pretrained`."})
    dataset_text_field: str = field(default="text", metadata={"help": "The column that holds the text."})
    dataset_num_proc: int | None = field(default=None, metadata={"help": "Processes that tokenise."})
    shuffle_dataset: bool = field(default=False, metadata={"help": "Shuffle the blocks once, before any sampling."})
    eos_token: str | None = field(default=None, metadata={"help": "The token that ends a document."})
    pad_token: str | None = field(default=None, metadata={"help": "The token to pad with."})


class CLMRecipeTrainer(TokenBatchMixin):
    head_statistics = ("is_top1",)
    _returns_predictions = False

    def __init__(
        self,
        *,
        model: PreTrainedModel | PeftModel,
        args: TrainingArguments,
        processing_class: PreTrainedTokenizerBase,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        if peft_config is not None:
            set_seed(args.seed)
            model = get_peft_model(model, peft_config)
        # TRL's collator takes the labels as given. Transformers' masks EOS wherever that is the pad token too.
        collator = DataCollatorForLanguageModeling(processing_class.pad_token_id)
        super().__init__(model=model, args=args, processing_class=processing_class, data_collator=collator, **kwargs)

    def finish_setup(self) -> None:
        add_fused_lm_head(self.language_model, outputs=("log_probs", *self.head_statistics))

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        wants_logits = self.label_smoother or self._returns_predictions
        if self.compact and not wants_logits:
            inputs = {**inputs, "fused_lm_head": True}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        self._returns_predictions = not prediction_loss_only
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        finally:
            self._returns_predictions = False
