"""A planned job: all that a recipe needs to build its trainer."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainingArguments, set_seed

from recipes.config.settings import Settings
from recipes.data.load import Data
from trainers.models.adapters import lora_config, refuse_half_of_tied_pair
from trainers.models.loading import expose_head_bias, load_model
from trainers.models.source import Head, ModelSource, find_model
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import wait_for_all
from trainers.runtime.sharding import fsdp_checkpoints_activations, is_sharded, uses_fsdp, whole_models


class Metric(NamedTuple):
    """What a run reports. An evaluation puts `eval_` before the name."""

    name: str
    shown: Literal["never", "log", "table", "curve"] = "table"  # each place includes those before it
    higher_is_better: bool = True
    alias: str | None = None  # a second name in the results
    is_scorer: bool = False  # named by --metrics
    replaces_loss: bool = False  # as what tells how training goes, and which evaluation is the best
    is_evaluated: bool = True  # or else only training logs it


class FrozenModel(NamedTuple):
    """It is found before any weights load, is part of the run's identity, and is named in recipe.json."""

    role: str
    source: ModelSource | None  # None stands for the model itself before training
    is_kept: bool = True  # in memory while the model trains


@dataclass(frozen=True)
class Models:
    """What is known of the trained model before its weights load."""

    source: ModelSource
    head: Head
    tokenizer: PreTrainedTokenizerBase
    new_token_ids: list[int]
    grown_adapter: PeftConfig | None = None  # a config with more rank, layers or tokens for the adapter in `source`
    towers: Sequence[str] = ()  # the names of modules for images or sound, which get no adapter

    def find(self, name: str, revision: str | None = None) -> ModelSource:
        """Another model, with the same cache and the same trust in remote code."""
        return find_model(name, revision, self.source.trust_remote_code, self.source.cache_dir)


@dataclass(frozen=True)
class Job:
    settings: Settings
    models: Models
    frozen: Mapping[str, FrozenModel]  # by role
    data: Data
    metrics: tuple[Metric, ...]
    stock_reason: str | None  # why it doesn't take the compact path
    steps: int = 0
    activation_checkpointing: bool = False  # not a recorded setting: it follows the machine, and changes no result
    peak_bytes: float = 0
    callbacks: Sequence[TrainerCallback] = ()  # the user's
    loaded_adapter: dict[torch.nn.Parameter, torch.Tensor] = field(default_factory=dict)  # before a trainer rounds it

    @property
    def objective(self) -> Metric:
        return objective_of(self.metrics)

    @property
    def frozen_sources(self) -> dict[str, ModelSource]:
        return {role: frozen.source or self.models.source for role, frozen in self.frozen.items()}

    def examples_before(self, step: int) -> int:
        """How many of the train examples a run is done with after that many steps."""
        return self.data.main.format.count_examples(self.settings.training, step)

    def trainer_arguments(self, **changes: Any) -> dict[str, Any]:
        """What a stock trainer takes, with `peft_config` where an adapter is to be added. The weights load here.

        `changes` are made to the trainer's config.
        """
        models = self.models
        model = self._load(models.source, models.grown_adapter)
        if isinstance(model, PeftModel):
            self.loaded_adapter.update({weight: weight.data for weight in model.parameters() if weight.requires_grad})
        format = self.data.main.format
        # A trainer that samples its answers hands the images to the processor itself.
        processor = format.processor if self.data.has_images and not format.answers_per_row else None
        arguments = {
            "model": model,
            "args": self._training_arguments(changes),
            "processing_class": processor.stock if processor else models.tokenizer,
            "train_dataset": self.data.main.placeholder_dataset(),  # TRL wants train rows even to evaluate
            "eval_dataset": self.data.eval.placeholder_dataset() if self.data.eval else None,
        }
        peft_config = lora_config(self.settings.model, model, models.new_token_ids, models.towers)
        if peft_config is None:
            return arguments
        # A run that is resumed can't change its adapter's layers any more.
        if models.new_token_ids and not self.settings.started_with:
            refuse_half_of_tied_pair(peft_config, model)
        peft_config.revision = models.source.commit()  # so that it loads on this base, even if the hub's changes
        return arguments | {"peft_config": peft_config}

    def load_frozen(self, role: str) -> PreTrainedModel:
        args, source, dtype = self.settings.training, self.frozen_sources[role], None
        if args.device.type != "cpu" and (args.bf16 or args.fp16) and "dtype" not in self.settings.given:
            dtype = "bfloat16" if args.bf16 else "float16"
        model = self._load(source, dtype=dtype).requires_grad_(False).eval()
        expose_head_bias(model)
        if not isinstance(model, PeftModel):
            return model
        if model.active_peft_config.is_prompt_learning or isinstance(model.get_output_embeddings(), BaseTunerLayer):
            raise Refusal(f"The adapter {source.name} can't be a reference as it is. Merge it first: `recipes merge`.")
        # TRL takes no PeftModel here. The layers inside keep their adapters, and merging would round them.
        return model.get_base_model()

    def _training_arguments(self, changes: dict[str, Any]) -> TrainingArguments:
        """A copy, since trainers change theirs."""
        args = copy.copy(self.settings.training)
        # The trainer neither pushes nor sees a token: it would upload the whole folder, and pickle the token into it.
        args.push_to_hub, args.hub_token, args.model_init_kwargs = False, None, None
        # For trackio's Space and TRL's data set of completions. A static Space is always public.
        args.hub_private_repo = args.hub_private_repo is not False
        args.trackio_static_space_id = args.trackio_static_space_id or False
        args.activation_checkpointing = args.gradient_checkpointing = (
            self.activation_checkpointing and not fsdp_checkpoints_activations(args)
        )
        if args.train_sampling_strategy == "group_by_prompt":  # ours, and the trainer is given the sampler
            args.train_sampling_strategy = type(args).train_sampling_strategy
        args.accelerator_config = copy.copy(args.accelerator_config)
        args.accelerator_config.dispatch_batches = False  # each process reads a stream itself, to resume exactly
        if self.data.has_images and args.ddp_find_unused_parameters is None:  # a batch of text leaves the tower out
            args.ddp_find_unused_parameters = not self.settings.model.freeze_vision_tower
        vars(args).update(self.data.main.format.trainer_settings, **changes)
        return args

    def _load(self, source: ModelSource, grown: PeftConfig | None = None, dtype: str | None = None) -> PreTrainedModel:
        settings, args = self.settings, self.settings.training
        options = copy.copy(settings.model)
        is_stored_whole = not (options.use_peft or source.adapter or settings.loading.from_scratch)
        if is_sharded(args) and (args.bf16 or args.fp16) and is_stored_whole and options.dtype == "float32":
            # Converting would give each process a full copy. FSDP upcasts on the first, and DeepSpeed its shards.
            options.dtype = "auto"
        options.dtype = dtype or options.dtype  # type: ignore[assignment]
        set_seed(args.seed)  # for a score head, new embeddings or fresh weights
        with whole_models() if source.adapter else nullcontext():  # an adapter can't be merged into shards
            model = load_model(
                source,
                options,
                self.models.tokenizer,
                head=self.models.head,
                device=args.device,
                fresh_weights=settings.loading.from_scratch,
                grown_adapter=grown,
                # accelerate ties weights anew, which fails inside PEFT's wrappers. Frozen ones lose nothing by this.
                unties_head=uses_fsdp(args) and options.use_peft,
                **settings.loading.model_init_kwargs or {},
            )
        wait_for_all()  # one node may have had to download it
        return model


def objective_of(metrics: Sequence[Metric]) -> Metric:
    return next((metric for metric in metrics if metric.replaces_loss), Metric("loss", higher_is_better=False))
