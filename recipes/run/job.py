"""A planned job, and the trainer that is built from it."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, get_scheduler, set_seed

from callbacks.perplexity import PerplexityCallback
from callbacks.samples import ExactMatchCallback, SamplesCallback
from recipes.config.settings import Settings
from recipes.data.corpus import WindowDataset
from recipes.data.encoders import prompt_and_answer
from recipes.data.load import Data
from trainers.models.adapters import lora_config
from trainers.models.loading import expose_head_bias, load_model
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal

_SAMPLE_PROMPTS = 3


@dataclass
class Job:
    settings: Settings
    origin: ModelSource
    reference: ModelSource | None
    tokenizer: PreTrainedTokenizerBase
    new_token_ids: list[int]
    data: Data
    grown_adapter: PeftConfig | None = None
    steps: int = 0
    is_compact: bool = False
    peak_bytes: float = 0

    @property
    def examples_per_step(self) -> int:
        args = self.settings.training
        return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size

    def trainer_arguments(self) -> dict[str, Any]:
        """What every trainer takes. This is where the weights load."""
        model = self._load(self.origin, self.grown_adapter)
        train = self.data.train or self.data.eval  # TRL wants train rows even to evaluate
        assert train is not None
        return {
            "model": model,
            "args": self.settings.training,
            "processing_class": self.tokenizer,
            "train_dataset": train.for_trainer,
            "eval_dataset": self.data.eval and self.data.eval.for_trainer,
            "peft_config": lora_config(self.settings.model, model, self.new_token_ids),
            "compact": self.settings.run.compact if self.is_compact else "off",
        }

    def load_frozen(self, origin: ModelSource) -> PreTrainedModel:
        model = self._load(origin).requires_grad_(False).eval()
        expose_head_bias(model)
        if not isinstance(model, PeftModel):
            return model
        if model.active_peft_config.is_prompt_learning or isinstance(model.get_output_embeddings(), LoraLayer):
            raise Refusal(f"The adapter {origin.name} can't be a reference as it is. Merge it first: `recipes merge`.")
        # TRL takes no PeftModel here. The layers inside keep their adapters, and merging would round them.
        return model.get_base_model()

    def _load(self, origin: ModelSource, grown_adapter: PeftConfig | None = None) -> PreTrainedModel:
        settings = self.settings
        set_seed(settings.training.seed)  # for a score head, new embeddings or fresh weights
        return load_model(
            origin,
            settings.model,
            self.tokenizer,
            scores=settings.recipe.scores,
            device=settings.training.device,
            fresh_weights=bool(settings.get("from_scratch")),
            grown_adapter=grown_adapter,
            **settings.get("model_init_kwargs") or {},
        )

    def _try_optimizer_settings(self, trainer: Trainer) -> None:
        """Trainer would find fault with these only once training starts, and the run folder has changed."""
        args = trainer.args
        trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
        try:
            stand_in = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
            steps = max(self.steps, 1)
            get_scheduler(
                args.lr_scheduler_type, stand_in, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
            )
        except (ValueError, TypeError) as error:
            raise Refusal(f"--lr_scheduler_type and --lr_scheduler_kwargs don't fit: {error}") from error

    def make_trainer(self) -> Trainer:
        settings = self.settings
        try:
            trainer = settings.recipe.make_trainer(self)
            self._try_optimizer_settings(trainer)
        except (ValueError, NotImplementedError, ImportError) as error:  # how the libraries refuse settings
            raise Refusal(str(error)) from error
        if isinstance(trainer.train_dataset, WindowDataset):
            trainer.add_callback(trainer.train_dataset)
        if not settings.recipe.scores:
            PerplexityCallback().attach(trainer)
        if self.data.eval and settings.get("generate_during_eval"):
            prompts = [prompt_and_answer(record)[0] for record in self.data.eval.records(_SAMPLE_PROMPTS)]
            trainer.add_callback(SamplesCallback(prompts, settings.get("max_new_tokens") or 64))
        if self.data.eval and self.data.references:
            prompts = [prompt_and_answer(record)[0] for record in self.data.eval.records()]
            ExactMatchCallback(prompts, self.data.references, settings.get("max_new_tokens") or 256).attach(trainer)
        return trainer
