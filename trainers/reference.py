"""For trainers that compare with a frozen reference: compute its log-probabilities once, and keep them in a table."""

from collections import ChainMap
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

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

from trainers.batching.samplers import has_repeats, side_by_side
from trainers.images import IMAGE_KEYS
from trainers.runtime.console import progress
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import write_whole
from trainers.runtime.processes import on_any_process, random_state_kept
from trainers.runtime.sharding import is_sharded
from trainers.runtime.wrapping import Batch
from trainers.speed import Compaction

_FORMAT_VERSION = 1
_SAVE_EVERY = 200  # batches


def reference_is_tabulated(args: TrainingArguments, streaming: bool) -> bool:
    """Whether the reference's values can all be computed before training, so that it need not be kept."""
    return not (streaming or args.sync_ref_model or is_sharded(args))


def row_bytes(batch: Batch, prefix: str = "") -> list[bytes]:
    """Each row's tokens and which of them are scored, without padding, and its images."""
    marked = (2 * batch[f"{prefix}input_ids"] + batch[f"{prefix}completion_mask"]).cpu().numpy()
    lengths = batch[f"{prefix}attention_mask"].sum(1).tolist()
    rows = [row[:length].tobytes() for row, length in zip(marked, lengths, strict=True)]
    images = batch[IMAGE_KEYS].tolist() if IMAGE_KEYS in batch else [0] * len(rows)
    return [row + key.to_bytes(8) if key else row for row, key in zip(rows, images, strict=True)]


class ReferenceTable:
    """The reference's log-probabilities by a hash of the example's tokens, kept in a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values: dict[int, list[float]] = {}
        try:
            stored, metadata = load_file(path), safe_open(path, "pt").metadata() or {}
        except (OSError, SafetensorError):  # a cache: what is missing or damaged is computed again
            return
        if metadata.get("checksum") == _checksum(stored):
            self.values = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"keys": torch.tensor(list(self.values)), "values": torch.tensor(list(self.values.values()))}
        metadata = {"format_version": str(_FORMAT_VERSION), "checksum": _checksum(tensors)}
        write_whole(self.path, save(tensors, metadata))


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    return xxhash.xxh3_128_hexdigest(save(tensors))


class ReferenceTableMixin(Trainer):
    """List it before `DPOTrainer` or `KTOTrainer`, and before `ExactMeansMixin`."""

    reference_columns: tuple[str, ...]  # where TRL's loss reads what its `compute_ref_log_probs` returns
    compact: Compaction | None = None
    train_prompts: np.ndarray | None = None  # the key of each row's prompt, if rows may be scored in any order

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        """For each of those columns, the `row_bytes` that it scores."""
        raise NotImplementedError

    def reference_setting(self) -> Any:
        """Any setting that changes the reference's values."""

    def __init__(self, *, args: TrainingArguments, **kwargs: Any) -> None:
        # The order of the rows must be the same for the table and for training, whoever reseeds in between.
        args.data_seed = args.seed if args.data_seed is None else args.data_seed
        self._tables: dict[str, ReferenceTable] = {}  # training's is apart, so evaluating can't change a result
        super().__init__(args=args, **kwargs)
        self.precompute_ref_logps = True  # TRL's loss then reads the values that `compute_loss` puts in the batch

    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        """Rows that have their tokens aren't tokenised again, and so need no text."""
        if "prompt_ids" in (dataset.column_names or ()):
            return dataset.with_format(None)
        return super()._prepare_dataset(dataset, *args)

    def _precompute_ref_logps(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset  # TRL's private pass takes every row on the stock path; `tabulate_reference` replaces it

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.tabulate_reference()
        return super().train(*args, **kwargs)

    def tabulate_reference(self) -> None:
        """Score the examples that the run will see while the model still is its own reference, then let that go."""
        if self._tables or not self.args.precompute_ref_log_probs:
            return
        how = (self.args.mixed_precision, self.reference_setting(), bool(self.compact))
        name = xxhash.xxh3_64_hexdigest(repr((_FORMAT_VERSION, self._reference_digest(), *how)).encode())
        folder = Path(self.args.output_dir, "reference_log_probs")
        # Runs share the tables through a link. The first to come fills them, and the others wait for that.
        is_shared = folder.is_symlink() and self.args.should_save
        with FileLock(folder / "lock") if is_shared else nullcontext(), random_state_kept():
            tables = {split: ReferenceTable(folder / f"{split}-{name}.safetensors") for split in ("train", "eval")}
            loader = self.get_train_dataloader()
            epochs, *_, max_steps = self.set_initial_training_values(self.args, loader)
            count = len(loader)
            if self.args.train_sampling_strategy in ("random", "sequential"):
                count = min(count, max_steps * self.args.gradient_accumulation_steps)
            for epoch in range(epochs if self.args.dataloader_drop_last else 1):
                loader.set_epoch(epoch)
                if self.compact and self.train_prompts is not None and has_repeats(self.train_prompts):
                    grouped = self._grouped(islice(loader.batch_sampler, count), self.train_prompts)
                    self._fill(tables["train"], grouped, len(grouped))
                else:  # training's very batches, so that the first loss is exact
                    self._fill(tables["train"], islice(loader, count), count)
            if self.eval_dataset is not None:
                loader = self.get_eval_dataloader()
                self._fill(tables["eval"], loader, len(loader))
        if isinstance(self.model, PeftModel) and "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")  # TRL's frozen copy of an adapter that is trained further
        self.ref_model, self._tables = None, tables
        self.accelerator.free_memory()

    def _reference_digest(self) -> str:
        """TRL's covers a new adapter too, which is switched off in the reference."""
        if self.ref_model is not None or not isinstance(self.model, PeftModel) or "ref" in self.model.peft_config:
            return self._precompute_model_hash
        digest = xxhash.xxh3_128()
        for name, tensor in self.model.state_dict().items():
            if self.model.active_adapter not in name.split("."):
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def _grouped(self, batches: Iterable[list[int]], prompts: np.ndarray) -> DataLoader:
        """A loader of the rows in these batches of all processes, with each prompt's side by side."""
        rows = np.unique(gather_object([row for batch in batches for row in batch]))
        order = rows[side_by_side(prompts[rows])].tolist()
        if self.args.dataloader_drop_last:  # this loader would drop its end too
            order += order[:1] * (-len(order) % (self._train_batch_size * self.args.world_size))
        return self._get_dataloader(self.train_dataset, "Reference", self._train_batch_size, lambda _: order)

    def _fill(self, table: ReferenceTable, batches: Iterable[Batch], count: int) -> None:
        self.model.eval()
        unsaved = 0
        for batch in batches if self.args.disable_tqdm else progress(batches, "reference", count):
            keys = self._keys(batch)
            if not on_any_process(any(key not in table.values for key in keys)):
                continue
            values = self._reference_log_probs(batch).T.tolist()
            for key, value in gather_object(list(zip(keys, values, strict=True))):
                table.values.setdefault(key, value)
            unsaved += 1
            if unsaved % _SAVE_EVERY == 0 and self.args.should_save:
                table.save()
        if unsaved and self.args.should_save:
            table.save()

    def _keys(self, batch: Batch) -> list[int]:
        examples = zip(*self.reference_rows(batch), strict=True)
        return [xxhash.xxh3_64_intdigest(b"|".join(rows)) >> 1 for rows in examples]  # 63 bits fit an int64

    def _looked_up(self, batch: Batch) -> torch.Tensor | None:
        """Columns x examples, if the tables have all of the batch."""
        if not self._tables:
            return None
        known: Any = self._tables["train"].values
        if not self.model.training:
            known = ChainMap(self._tables["eval"].values, known)
        values = [known.get(key) for key in self._keys(batch)]
        return None if None in values else torch.tensor(values, device=batch["input_ids"].device).T

    def _reference_log_probs(self, batch: Batch) -> torch.Tensor:
        model = self.model if self.ref_model is None else self.ref_model
        # Copies, because `PerplexityCallback` knows a batch by its tensors and must not count this pass.
        batch = {name: value.clone() for name, value in self._prepare_inputs(batch).items() if name != IMAGE_KEYS}
        with self.compact.active(log_probs_only=True) if self.compact else nullcontext():
            return torch.stack(self.compute_ref_log_probs(model, batch)[: len(self.reference_columns)])

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        values = self._looked_up(inputs)
        if values is None and self._tables:
            raise RunFailure(
                "The reference is gone once training starts. Give all eval data when building the trainer."
            )
        if values is None:
            values = self._reference_log_probs(inputs)
        inputs = {**inputs, **dict(zip(self.reference_columns, values, strict=True))}
        inputs.pop(IMAGE_KEYS, None)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
