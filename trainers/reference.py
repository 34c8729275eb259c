"""Compute a frozen reference model's log-probabilities once, before training, and look them up in a table afterwards.

The reference model then needs no memory during training. The tables are saved in OUTPUT_DIR/reference_log_probs, so a
resumed run doesn't compute them again. An example is found by a hash of its tokens, and not by its place in the data.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from accelerate.utils import gather_object
from datasets import Dataset
from filelock import FileLock
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from trainers.batching.samplers import data_seed, has_repeated_prompts, order_grouped_by_prompt
from trainers.compact.trainer import TrainerFastPath
from trainers.exact import ItemCount, LossResult
from trainers.images import IMAGE_KEYS
from trainers.runtime.console import progress
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import write_atomically
from trainers.runtime.processes import on_any_process, preserve_random_state
from trainers.runtime.sharding import is_sharded
from trainers.runtime.wrapping import Batch

_TABLE_FORMAT_VERSION = 1
_BATCHES_BETWEEN_SAVES = 200
_REFERENCE_ADAPTER = "ref"  # TRL's name for its frozen copy of an adapter that is trained further


def reference_is_tabulated(args: TrainingArguments, streaming: bool) -> bool:
    """Return whether all the reference's log-probabilities can be computed before training, so that it can be freed."""
    return not (streaming or args.sync_ref_model or is_sharded(args))


def row_bytes(batch: Batch, prefix: str = "") -> list[bytes]:
    """Return, for each row of a batch, bytes that identify its tokens, which of them are scored, and its images.

    Padding doesn't affect the bytes. `prefix` selects other columns of the batch, as "KL_" does `KL_input_ids`.
    """
    # The lowest bit of each number says whether the token is part of the completion.
    ids_with_mask = (2 * batch[f"{prefix}input_ids"] + batch[f"{prefix}completion_mask"]).cpu().numpy()
    lengths = batch[f"{prefix}attention_mask"].sum(1).tolist()
    rows = [row[:length].tobytes() for row, length in zip(ids_with_mask, lengths, strict=True)]
    if IMAGE_KEYS not in batch:
        return rows
    image_keys = batch[IMAGE_KEYS].tolist()  # The key of a row without images is 0.
    return [row + key.to_bytes(8) if key else row for row, key in zip(rows, image_keys, strict=True)]


class ReferenceTable:
    """A cache in a safetensors file, which maps the hash of an example to the reference's log-probabilities for it."""

    def __init__(self, path: Path) -> None:
        """Read the table at `path`. If the file is missing or damaged, start empty, so that all is computed again."""
        self.path = path
        self.values: dict[int, list[float]] = {}
        try:
            stored = load_file(path)
            metadata = safe_open(path, "pt").metadata() or {}
        except (OSError, SafetensorError):
            return
        if metadata.get("checksum") == _checksum(stored):
            self.values = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))

    def save(self) -> None:
        """Write the table to its file atomically, with a checksum."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {
            "keys": torch.tensor(list(self.values.keys())),
            "values": torch.tensor(list(self.values.values())),
        }
        metadata = {"format_version": str(_TABLE_FORMAT_VERSION), "checksum": _checksum(tensors)}
        write_atomically(self.path, save(tensors, metadata))


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    return xxhash.xxh3_128_hexdigest(save(tensors))


class _Tables(NamedTuple):
    """Training has a table of its own, so that the eval data can't affect the trained weights."""

    train: ReferenceTable
    eval: ReferenceTable


class ReferenceTableMixin(Trainer):
    """Gives TRL's loss the reference's log-probabilities, from tables if `precompute_ref_log_probs` is set.

    List it before `DPOTrainer` or `KTOTrainer`, and before `ExactMeansMixin`. A subclass sets `reference_columns`, and
    implements `reference_rows`.
    """

    # The keys of a batch under which TRL's loss expects the values that `compute_ref_log_probs` returns, in that order.
    reference_columns: tuple[str, ...]
    compact: TrainerFastPath | None = None  # the fast path, if it is on
    # A hash of each train row's prompt. It is None if the rows must be scored in the same batches as in training.
    train_prompts: np.ndarray | None = None

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        """Return, for each of `reference_columns`, the `row_bytes` of the rows whose log-probabilities it holds."""
        raise NotImplementedError(
            f"{type(self).__name__} uses ReferenceTableMixin, so it must implement reference_rows."
        )

    def reference_setting(self) -> object:
        """Return any setting that changes the reference's log-probabilities. Each value has its own tables."""
        return None

    def __init__(self, *, args: TrainingArguments, **kwargs: Any) -> None:
        """Build the trainer with a fixed `args.data_seed`, and make its loss read stored reference values."""
        # With a data seed, the tables and training see the rows in the same order, even if torch is reseeded between.
        args.data_seed = data_seed(args)
        self._tables: _Tables | None = None
        super().__init__(args=args, **kwargs)
        self.precompute_ref_logps = True  # TRL's loss then reads the values that `compute_loss` puts into the batch.

    # TRL's and Trainer's methods.

    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        """Skip TRL's tokenisation for rows that have their tokens already, so that they need no text columns."""
        if "prompt_ids" in (dataset.column_names or ()):
            return dataset.with_format(None)
        return super()._prepare_dataset(dataset, *args)

    def _precompute_ref_logps(self, dataset: Dataset, *args: Any) -> Dataset:
        """Skip TRL's own pass, which scores every row, and without the fast path. `tabulate_reference` replaces it."""
        return dataset

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Compute and store the reference model's log-probabilities, and then train."""
        self.tabulate_reference()
        return super().train(*args, **kwargs)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: ItemCount = None
    ) -> LossResult:
        """Add the reference's log-probabilities to the batch, and return TRL's loss."""
        if self._tables is None:
            log_probs = self._reference_log_probs(inputs)
        else:
            log_probs = self._look_up_log_probs(self._tables, inputs)
        inputs = {**inputs, **dict(zip(self.reference_columns, log_probs, strict=True))}
        inputs.pop(IMAGE_KEYS, None)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    # Filling the tables.

    def tabulate_reference(self) -> None:
        """Score all examples that the run will see with the reference, and then free the reference.

        This must come before the first step, since without a `ref_model` the untrained model serves as the reference.
        It does nothing if the tables are filled already, or if `precompute_ref_log_probs` is off.
        """
        if self._tables is not None or not self.args.precompute_ref_log_probs:
            return
        table_id = self._table_id()
        folder = Path(self.args.output_dir, "reference_log_probs")

        # Several runs may share the folder through a link. The first one fills the tables, while the others wait.
        needs_lock = folder.is_symlink() and self.args.should_save
        lock = FileLock(folder / "lock") if needs_lock else nullcontext()
        with lock, preserve_random_state():
            tables = _Tables(
                train=ReferenceTable(folder / f"train-{table_id}.safetensors"),
                eval=ReferenceTable(folder / f"eval-{table_id}.safetensors"),
            )
            self._fill_train_table(tables.train)
            if self.eval_dataset is not None:
                eval_loader = self.get_eval_dataloader()
                self._fill(tables.eval, eval_loader, len(eval_loader))

        if self._has_reference_adapter():
            self.model.delete_adapter(_REFERENCE_ADAPTER)
        self.ref_model = None
        self._tables = tables
        self.accelerator.free_memory()

    def _table_id(self) -> str:
        """Return a hash, for the tables' file names, of the weights and settings that decide the log-probabilities."""
        deciding = (
            _TABLE_FORMAT_VERSION,
            self._hash_reference_weights(),
            self.args.mixed_precision,
            self.reference_setting(),
            bool(self.compact),
        )
        return xxhash.xxh3_64_hexdigest(repr(deciding).encode())

    def _hash_reference_weights(self) -> str:
        """Return a hash of the reference's weights.

        With a new adapter, the reference is the model with that adapter disabled. TRL's hash would include the
        adapter's weights all the same, so only the base model's are hashed in that case.
        """
        is_base_of_new_adapter = (
            self.ref_model is None and isinstance(self.model, PeftModel) and not self._has_reference_adapter()
        )
        if not is_base_of_new_adapter:
            return self._precompute_model_hash
        digest = xxhash.xxh3_128()
        for name, tensor in self.model.state_dict().items():
            is_adapter_weight = self.model.active_adapter in name.split(".")
            if not is_adapter_weight:
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def _has_reference_adapter(self) -> bool:
        """Return whether TRL has added a frozen copy of the model's adapter, to serve as the reference."""
        return isinstance(self.model, PeftModel) and _REFERENCE_ADAPTER in self.model.peft_config

    def _fill_train_table(self, table: ReferenceTable) -> None:
        """Score the train rows that the run will reach. In a run of less than an epoch, that need not be all rows."""
        args = self.args
        loader = self.get_train_dataloader()
        epochs, *_, max_steps = self.set_initial_training_values(args, loader)
        batch_count = len(loader)
        if args.train_sampling_strategy in ("random", "sequential"):
            batch_count = min(batch_count, max_steps * args.gradient_accumulation_steps)

        # One epoch has all rows, unless its last batch is dropped. Then each epoch may lack different rows.
        epochs_to_score = epochs if args.dataloader_drop_last else 1
        for epoch in range(epochs_to_score):
            loader.set_epoch(epoch)
            if self.compact and self.train_prompts is not None and has_repeated_prompts(self.train_prompts):
                # The fast path runs a prompt only once for all the rows of a batch that share it.
                index_batches = islice(loader.batch_sampler, batch_count)
                grouped_loader = self._loader_grouped_by_prompt(index_batches, self.train_prompts)
                self._fill(table, grouped_loader, len(grouped_loader))
            else:
                # In training's own batches the reference rounds exactly as the model does, so the first loss is exact.
                self._fill(table, islice(loader, batch_count), batch_count)

    def _loader_grouped_by_prompt(self, index_batches: Iterable[list[int]], prompt_keys: np.ndarray) -> DataLoader:
        """Return a loader of the train rows in all processes' `index_batches`, with each prompt's rows together."""
        own_rows = [row for batch in index_batches for row in batch]
        rows = np.unique(gather_object(own_rows))
        order = rows[order_grouped_by_prompt(prompt_keys[rows])].tolist()
        if self.args.dataloader_drop_last:
            # This loader would drop an incomplete last batch too, so that batch is filled with copies of one row.
            global_batch_size = self._train_batch_size * self.args.world_size
            missing_rows = -len(order) % global_batch_size
            order += order[:1] * missing_rows
        return self._get_dataloader(self.train_dataset, "Reference", self._train_batch_size, lambda _: order)

    def _fill(self, table: ReferenceTable, batches: Iterable[Batch], batch_count: int) -> None:
        """Score each batch that has an example which isn't in the table yet, and save the table along the way."""
        self.model.eval()
        if not self.args.disable_tqdm:
            batches = progress(batches, "reference", batch_count)

        scored_batches = 0
        for batch in batches:
            keys = self._example_keys(batch)
            has_new_example = any(key not in table.values for key in keys)
            if not on_any_process(has_new_example):  # The processes gather their results, so they must skip together.
                continue
            log_probs_by_example = self._reference_log_probs(batch).T.tolist()
            for key, log_probs in gather_object(list(zip(keys, log_probs_by_example, strict=True))):
                table.values.setdefault(key, log_probs)
            scored_batches += 1
            if scored_batches % _BATCHES_BETWEEN_SAVES == 0 and self.args.should_save:
                table.save()
        if scored_batches and self.args.should_save:
            table.save()

    # The log-probabilities of one batch.

    def _example_keys(self, batch: Batch) -> list[int]:
        """Return the hash by which each example of a batch is stored. It has 63 bits, so that it fits into an int64."""
        rows_by_example = zip(*self.reference_rows(batch), strict=True)
        return [xxhash.xxh3_64_intdigest(b"|".join(rows)) >> 1 for rows in rows_by_example]

    def _look_up_log_probs(self, tables: _Tables, batch: Batch) -> torch.Tensor:
        """Return a batch's reference log-probabilities from the tables, with the shape (columns, examples)."""
        known: Mapping[int, list[float]] = tables.train.values
        if not self.model.training:
            known = ChainMap(tables.eval.values, tables.train.values)
        log_probs = [known.get(key) for key in self._example_keys(batch)]
        if None in log_probs:
            raise RunFailure(
                "This batch has rows that the reference model didn't score before training, and the reference model is "
                "no longer in memory. Pass all eval data when you build the trainer."
            )
        return torch.tensor(log_probs, device=batch["input_ids"].device).T

    def _reference_log_probs(self, batch: Batch) -> torch.Tensor:
        """Run the reference on a batch, and return its log-probabilities with the shape (columns, examples)."""
        model = self.model if self.ref_model is None else self.ref_model
        # The tensors are copied because `PerplexityCallback` recognises a batch by them, and must not count this pass.
        inputs = {name: value.clone() for name, value in self._prepare_inputs(batch).items() if name != IMAGE_KEYS}
        fast_path = self.compact.active(log_probs_only=True) if self.compact else nullcontext()
        with fast_path:
            log_probs = self.compute_ref_log_probs(model, inputs)
            return torch.stack(log_probs[: len(self.reference_columns)])
