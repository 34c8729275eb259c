"""DPO, with each pair's reference log-probabilities computed once."""

import os
import shutil
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer

from trainers.base import Batch
from trainers.models.source import ModelSource
from trainers.models.tokenizer import load_tokenizer
from trainers.pairs import PairTrainer
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import on_any_process, random_state_kept

REFERENCE_FOLDER = "reference_log_probs"
_FORMAT_VERSION = 1
_SAVE_EVERY = 200  # batches


def refuse_unfit_reference(reference: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    if reference.is_reward_model:
        raise Refusal(f"The reference {reference.name} is a reward model. Choose a language model.")
    if not load_tokenizer(reference)[0].get_vocab().items() <= tokenizer.get_vocab().items():
        raise Refusal(
            f"The reference {reference.name} has another vocabulary than the model. Choose one with the same."
        )


def reference_is_tabulated(args: DPOConfig, streaming: bool) -> bool:
    """Whether the reference's values can all be computed before training, so that it need not be kept."""
    is_sharded = args.fsdp or args.deepspeed_plugin or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    return not (streaming or args.sync_ref_model or is_sharded)


class ReferenceTable:
    """The reference's (chosen, rejected) log-probabilities by the pair's tokens, kept in a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = load_file(path)
            self.values = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))
        except (OSError, SafetensorError):  # a cache: what is missing is computed again
            self.values = {}

    @staticmethod
    def keys(batch: Batch) -> list[int]:
        marked = (2 * batch["input_ids"] + batch["completion_mask"]).cpu().numpy()
        rows = [
            row[:length].tobytes() for row, length in zip(marked, batch["attention_mask"].sum(1).tolist(), strict=True)
        ]
        half = len(rows) // 2
        return [xxhash.xxh3_64_intdigest(rows[i] + b"|" + rows[half + i]) >> 1 for i in range(half)]

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"keys": torch.tensor(list(self.values)), "values": torch.tensor(list(self.values.values()))}
        save_file(tensors, partial := self.path.with_suffix(".partial"), {"format_version": str(_FORMAT_VERSION)})
        partial.replace(self.path)


class DPORecipeTrainer(PairTrainer, DPOTrainer):
    accuracy_metric, margin_metric = "rewards/accuracies", "rewards/margins"

    def __init__(self, *, args: DPOConfig, ignore_bias_buffers: bool = False, **kwargs: Any) -> None:
        self.head_statistics = ("entropy", "mean_logits", "is_top1", *("log_sum_sq_probs",) * args.use_weighting)
        # With this set, TRL loads no second model.
        args.precompute_ref_log_probs = reference_is_tabulated(args, not isinstance(kwargs["train_dataset"], Dataset))
        # The order of the rows must be the same for the table and for training, whoever reseeds in between.
        args.data_seed = args.seed if args.data_seed is None else args.data_seed
        self._tables: dict[bool, ReferenceTable] = {}  # training's is apart, so evaluating can't change a result
        super().__init__(args=args, **kwargs)
        self.precompute_ref_logps = True  # TRL's loss then reads the values that `compute_loss` puts in the batch
        self._has_reference = True
        if ignore_bias_buffers:
            # DDP can't broadcast boolean buffers, and this private attribute is its only way to leave them out.
            names = [name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.bool]
            self.model._ddp_params_and_buffers_to_ignore = names
        if args.precompute_ref_log_probs:
            # TRL's digest of the reference's weights, and what else decides the values.
            key = (
                _FORMAT_VERSION,
                self._precompute_model_hash,
                args.mixed_precision,
                args.ld_alpha,
                bool(self.compact),
            )
            folder = Path(args.output_dir, REFERENCE_FOLDER)
            for training, split in ((True, "train"), (False, "eval")):
                name = f"{split}-{xxhash.xxh3_64_hexdigest(repr(key).encode())}.safetensors"
                self._tables[training] = ReferenceTable(folder / name)

    def _finish_setup(self) -> None:
        # TRL's frozen copy of an adapter that is trained further misses the rows of its trained tokens.
        parameters = dict(self.model.named_parameters())
        for name, parameter in parameters.items():
            if name.endswith(".ref"):
                parameter.data.copy_(parameters[name.removesuffix("ref") + "default"])

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and "ref" in getattr(self.model, "peft_config", ()):
            shutil.rmtree(Path(output_dir or self.args.output_dir, "ref"))  # building the trainer makes it again

    def _precompute_ref_logps(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset  # TRL's private pass takes every row on the stock path; `tabulate_reference` replaces it

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.tabulate_reference()
        return super().train(*args, **kwargs)

    def tabulate_reference(self) -> None:
        """Score the pairs that the run will see while the model still is its own reference, then let that go."""
        if not self._tables or not self._has_reference:
            return
        with random_state_kept():
            loader = self.get_train_dataloader()
            epochs, *_, max_steps = self.set_initial_training_values(self.args, loader)
            # The very batches of the first epoch, so that the first loss is exact and every attempt rounds alike.
            count = len(loader)
            if self.args.train_sampling_strategy in ("random", "sequential"):
                count = min(count, max_steps * self.args.gradient_accumulation_steps)
            for epoch in range(epochs if self.args.dataloader_drop_last else 1):
                loader.set_epoch(epoch)
                self._fill(self._tables[True], islice(loader, count), count)
            if self.eval_dataset is not None:
                loader = self.get_eval_dataloader()
                self._fill(self._tables[False], loader, len(loader))
        if isinstance(self.model, PeftModel) and "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")  # TRL's frozen copy of an adapter that is trained further
        self.ref_model, self._has_reference = None, False
        self.accelerator.free_memory()

    def _fill(self, table: ReferenceTable, batches: Iterable[Batch], count: int) -> None:
        self.model.eval()
        unsaved = 0
        hidden = self.args.disable_tqdm or not self.is_world_process_zero()
        for batch in tqdm(batches, "reference", count, leave=False, disable=hidden, delay=1):
            keys = table.keys(batch)
            if not on_any_process(any(key not in table.values for key in keys)):
                continue
            values = torch.stack(self._reference_log_probs(batch), 1).tolist()
            for key, value in gather_object(list(zip(keys, values, strict=True))):
                table.values.setdefault(key, value)
            unsaved += 1
            if unsaved % _SAVE_EVERY == 0 and self.args.should_save:
                table.save()
        if unsaved and self.args.should_save:
            table.save()

    def _reference_log_probs(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.model if self.ref_model is None else self.ref_model
        # Copies, because `PerplexityCallback` knows a batch by its tensors and must not count this pass.
        batch = {name: value.clone() for name, value in self._prepare_inputs(batch).items()}
        with self.compacted(log_probs_only=True):
            return self.compute_ref_log_probs(model, batch)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        keys = ReferenceTable.keys(inputs) if self._tables else []
        tables = [self._tables[split].values for split in self._tables if split or not self.model.training]
        values = [next((table[key] for table in reversed(tables) if key in table), None) for key in keys]
        if keys and None not in values:
            chosen, rejected = torch.tensor(values, device=inputs["input_ids"].device).T
        elif self._has_reference:
            chosen, rejected = self._reference_log_probs(inputs)
        else:
            raise RunFailure(
                "The reference is gone once training starts. Give all eval data when building the trainer."
            )
        inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def row_scores(self, output: Any) -> torch.Tensor:
        return output.log_probs

    def margins(self, scores: torch.Tensor, inputs: Batch) -> torch.Tensor:
        if self.ld_alpha is not None:  # tokens beyond the shorter answer's length count less
            mask = inputs["completion_mask"][:, 1:]
            shorter = torch.minimum(*mask.sum(1).chunk(2)).repeat(2)
            scores = torch.where(mask.cumsum(1) > shorter[:, None], self.ld_alpha * scores, scores)
        chosen, rejected = scores.sum(1).chunk(2)
        return self.beta * ((chosen - inputs["ref_chosen_logps"]) - (rejected - inputs["ref_rejected_logps"]))
