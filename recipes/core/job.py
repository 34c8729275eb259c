"""`Job`: the settings, models and data of a run. A recipe's factory takes its trainer's arguments from it.

def make_trainer(job):
    model = job.load_model()
    return SFTTrainer(
        model=model,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from recipes.config.settings import Settings
from recipes.core.batching import batching_for
from recipes.core.metrics import Metric, objective_of
from recipes.core.models import FrozenModel, Models
from recipes.data.load import Data
from recipes.task.record import Task
from recipes.task.writing import task_of_run
from trainers.batching.base import Batching
from trainers.models.adapters import lora_config, refuse_half_of_tied_pair
from trainers.models.loading import expose_head_bias, load_model
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import wait_for_all
from trainers.runtime.sharding import fsdp_checkpoints_activations, is_sharded, uses_fsdp, zero3_init_disabled

if TYPE_CHECKING:
    from recipes.core.hooks import Hooks

HalfPrecision = Literal["bfloat16", "float16"]


@dataclass(frozen=True)
class MemoryPlan:
    """The memory that one process is expected to need, and whether it checkpoints activations to stay within it."""

    positions: int = 0  # the token positions of the largest batch
    peak_bytes: float = 0
    activation_checkpointing: bool = False

    def apply_to(self, args: TrainingArguments) -> None:
        """Turn a trainer's activation checkpointing on or off. It stays off if FSDP does that work instead."""
        args.activation_checkpointing = self.activation_checkpointing and not fsdp_checkpoints_activations(args)
        args.gradient_checkpointing = args.activation_checkpointing


@dataclass(frozen=True)
class Job:
    """A run that is planned and checked. No weights are loaded until the factory asks for them."""

    settings: Settings
    hooks: Sequence["Hooks"]
    models: Models
    frozen_models: Mapping[str, FrozenModel]  # by role, such as "reference" or "teacher"
    data: Data
    metrics: tuple[Metric, ...]
    why_no_fast_path: str | None  # None if the run uses the fast path (--compact)
    defining: tuple[str, ...] = ()  # the settings that change the meaning of the recipe's own metrics
    steps: int = 0  # the number of optimizer steps in the whole run
    # These are made for this machine. They change no result, so they aren't stored among the settings.
    memory: MemoryPlan = MemoryPlan()
    memory_without_fast_path: MemoryPlan = MemoryPlan()  # It applies if the loaded model fails the fast path's trial.
    callbacks: Sequence[TrainerCallback] = ()  # those that the user passed from Python
    part_of: Path | None = None  # the folder of the sweep or audit that this run belongs to
    # The values of a saved adapter's parameters, as they were loaded. TRL may round them to half precision.
    loaded_adapter: dict[torch.nn.Parameter, torch.Tensor] = field(default_factory=dict)

    # The arguments of the trainer.

    def trainer_arguments(self, **changes: Any) -> dict[str, Any]:
        """Load the model, and return the arguments that all of TRL's trainers take.

        `changes` are applied to the trainer's config. `peft_config` is included only if a new adapter is trained.
        """
        model = self.load_model()
        arguments = {
            "model": model,
            "args": self.trainer_config(**changes),
            "train_dataset": self.train_dataset,
            "eval_dataset": self.eval_dataset,
            "processing_class": self.processing_class,
        }
        peft_config = self.peft_config(model)
        if peft_config is not None:
            arguments["peft_config"] = peft_config
        return arguments

    def load_model(self) -> PreTrainedModel | PeftModel:
        """Load the weights of the model to train, with its adapter if the run continues one."""
        model = self._load(self.models.source, self.models.grown_adapter)
        if isinstance(model, PeftModel):
            self.loaded_adapter.update({weight: weight.data for weight in model.parameters() if weight.requires_grad})
        return model

    def task(self) -> Task:
        """Return what the run teaches the model to do, as it is saved in recipe.json."""
        return task_of_run(self.settings, self.models.source, self.data)

    def trainer_config(self, **changes: Any) -> TrainingArguments:
        """Return the trainer's `args`, with `changes` applied. It is a copy, because trainers modify theirs."""
        args = copy.copy(self.settings.training)
        args.model_init_kwargs = None  # The model is loaded already.

        # The run pushes by itself. Trainer would upload the whole folder, with the token pickled into it.
        args.push_to_hub = False
        args.hub_token = None
        # Trainer still creates trackio's Space and TRL's data set of completions. They are private by default, and a
        # static Space, which is always public, is only made on request.
        args.hub_private_repo = args.hub_private_repo is not False
        args.trackio_static_space_id = args.trackio_static_space_id or False

        self.memory.apply_to(args)

        # Trainer doesn't know this strategy. `Batching` gives it the sampler.
        if args.train_sampling_strategy == "group_by_prompt":
            args.train_sampling_strategy = type(args).train_sampling_strategy

        # Each process reads a stream by itself, which is what lets it resume exactly.
        args.accelerator_config = copy.copy(args.accelerator_config)
        args.accelerator_config.dispatch_batches = False

        # A batch without images gives a trained image encoder no gradient, and DDP must be told to expect that.
        if self.data.has_images and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = not self.settings.model.freeze_vision_tower

        vars(args).update(self.data.main.format.trainer_settings, **changes)
        return args

    @property
    def train_dataset(self) -> Dataset:
        """The tokenised train rows. TRL's trainers require some, so a run that only evaluates passes its eval rows."""
        return self.data.main.placeholder_dataset()

    @property
    def eval_dataset(self) -> Dataset | None:
        """Return the eval data set to construct the trainer with, or None if the run has no eval data."""
        return self.data.eval.placeholder_dataset() if self.data.eval else None

    @property
    def processing_class(self) -> PreTrainedTokenizerBase | ProcessorMixin:
        """The tokenizer, or the image processor for a trainer that samples answers to prompts with images."""
        format = self.data.main.format
        if self.data.has_images and format.model_writes_answers and format.processor:
            return format.processor.hf_processor
        return self.models.tokenizer

    def peft_config(self, model: PreTrainedModel | PeftModel) -> PeftConfig | None:
        """Return the LoRA config for the loaded model, or None if no new adapter is trained."""
        models = self.models
        config = lora_config(self.settings.model, model, models.new_token_ids, models.towers)
        if config is None:
            return None
        # A resumed run can't change its adapter's layers any more, so only a new run is refused.
        if models.new_token_ids and not self.settings.saved_settings:
            refuse_half_of_tied_pair(config, model)
        config.revision = models.source.commit()  # The adapter then loads on this base, even if the hub's changes.
        return config

    def load_frozen(self, role: str) -> PreTrainedModel:
        """Load the weights of the frozen model with this role, in eval mode and without gradients."""
        source = self.frozen_sources[role]
        model = self._load(source, dtype=self._dtype_of_frozen_models())
        model.requires_grad_(False).eval()
        expose_head_bias(model)
        if not isinstance(model, PeftModel):
            return model

        has_adapted_head = isinstance(model.get_output_embeddings(), BaseTunerLayer)
        if model.active_peft_config.is_prompt_learning or has_adapted_head:
            raise Refusal(
                f"The adapter {source.name} uses prompt tuning or changes the output layer, so it can't be used as "
                f"the {role} model. Merge it into its base first, with `recipes merge`."
            )
        # TRL accepts no PeftModel here. The layers inside still apply the adapter, and merging it would round them.
        return model.get_base_model()

    # What the rest of a run needs to know.

    @property
    def objective(self) -> Metric:
        return objective_of(self.metrics)

    @property
    def frozen_sources(self) -> dict[str, ModelSource]:
        """Return where each frozen model is loaded from, by role. The default is the trained model's source."""
        return {role: frozen.source or self.models.source for role, frozen in self.frozen_models.items()}

    @property
    def batching(self) -> Batching:
        """Return the rule that arranges this run's rows into batches."""
        return batching_for(self.data.main.format)

    def examples_consumed(self, step: int) -> int:
        """Return how many train examples the run has finished with after `step` optimizer steps."""
        return self.batching.count_examples(self.settings.training, step)

    def _dtype_of_frozen_models(self) -> HalfPrecision | None:
        """Return the half precision in which a GPU stores frozen models, or None to load them like the trained one."""
        args = self.settings.training
        if args.device.type == "cpu" or "dtype" in self.settings.given:
            return None
        if args.bf16:
            return "bfloat16"
        return "float16" if args.fp16 else None

    def _load(
        self, source: ModelSource, grown_adapter: PeftConfig | None = None, dtype: HalfPrecision | None = None
    ) -> PreTrainedModel | PeftModel:
        """Reset the random seed, load a model, and wait for all processes. `dtype` overrides --dtype."""
        settings = self.settings
        args = settings.training
        options = copy.copy(settings.model)

        loads_plain_checkpoint = not (options.use_peft or source.adapter or settings.loading.from_scratch)
        is_mixed_precision = args.bf16 or args.fp16
        if dtype:
            options.dtype = dtype
        elif is_sharded(args) and is_mixed_precision and loads_plain_checkpoint and options.dtype == "float32":
            # Converting to float32 now would give each process a full copy. FSDP and DeepSpeed convert it later.
            options.dtype = "auto"

        set_seed(args.seed)  # A score head, new embeddings and --from_scratch all start from random weights.
        with zero3_init_disabled() if source.adapter else nullcontext():  # An adapter can't be merged into shards.
            model = load_model(
                source,
                options,
                self.models.tokenizer,
                head=self.models.head,
                device=args.device,
                fresh_weights=settings.loading.from_scratch,
                grown_adapter=grown_adapter,
                # Under FSDP, accelerate ties the head to the embeddings again, which fails inside PEFT's wrappers.
                # With LoRA both are frozen, so untying them changes nothing.
                unties_head=uses_fsdp(args) and options.use_peft,
                **(settings.loading.model_init_kwargs or {}),
            )
        wait_for_all()  # One node may have had to download the weights.
        return model
