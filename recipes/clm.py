"""Causal language modelling (continued pretraining): train a model on every token of your documents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.metrics import PERPLEXITY, Metric
from recipes.core.recipe import Recipe
from recipes.data.formats.documents import Documents
from recipes.features.samples import SampleArguments, ShowSamples
from recipes.run.lifecycle import entry_points, run_function
from trainers.runtime.errors import Refusal
from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from transformers import Trainer

    from recipes.core.job import Job

_CONFIG = "recipes.config.clm_config:CLMConfig"
# The training_args.bin of stored runs is a pickle that names the class `recipes.clm.CLMConfig`.
__getattr__ = import_on_first_use({"CLMConfig": _CONFIG})


@dataclass
class CLMArguments(SampleArguments):
    min_train_seq_length: int | None = setting(None, "Drop train documents with fewer tokens than this.", "may_change")
    min_eval_seq_length: int | None = setting(None, "Drop eval documents with fewer tokens than this.", "may_change")
    from_scratch: bool = setting(False, "Start from random weights, and use only the model's config and tokenizer.")
    tokenizer_name: str | None = setting(
        None, "The hub id or folder of the tokenizer, if it is not the model's.", "may_change"
    )
    load_states_in_eval_from_model_path: bool = setting(
        False, "When only evaluating a checkpoint, log the results at that checkpoint's step instead of step 0."
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """As in transformers' run_clm.py, --do_train alone doesn't evaluate, and --do_eval alone doesn't train."""
        has_eval_schedule = "do_eval" in shared
        if has_eval_schedule:
            return shared
        if given.get("do_train") and "do_eval" not in given:
            return shared | {"do_eval": False}
        return shared | {"do_train": not given.get("do_eval")}

    def check(self, settings: Settings) -> None:
        """Refuse --from_scratch with LoRA, and --load_states_in_eval_from_model_path in a run that trains."""
        super().check(settings)
        if self.from_scratch and settings.model.use_peft:
            raise Refusal("--from_scratch trains all weights, so it can't be combined with --use_peft.")
        if self.load_states_in_eval_from_model_path and settings.training.do_train:
            raise Refusal(
                "--load_states_in_eval_from_model_path is for a run that only evaluates. To continue training from a "
                "checkpoint, use --resume_from_checkpoint."
            )


def make_trainer(job: Job) -> Trainer:
    """Load the model, add a LoRA adapter if the run needs a new one, and return a plain `Trainer` for it."""
    # The libraries are imported here, and not at the top of the file, so that --help doesn't wait for them.
    from peft import get_peft_model
    from transformers import Trainer, set_seed
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    model = job.load_model()
    peft_config = job.peft_config(model)
    if peft_config:  # Unlike TRL's trainers, `Trainer` doesn't add the adapter itself.
        set_seed(job.settings.training.seed)
        model = get_peft_model(model, peft_config)

    return Trainer(
        model=model,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        # TRL's collator keeps the labels as they are. That of transformers would mask EOS if it is the pad token too.
        data_collator=DataCollatorForLanguageModeling(job.models.tokenizer.pad_token_id),
    )


RECIPE = Recipe(
    name="clm",
    summary=__doc__,
    config=_CONFIG,
    arguments=CLMArguments,
    format=Documents,
    make_trainer=make_trainer,
    hooks=(ShowSamples(),),
    learning_rates=(5e-5, 3e-4),
    metrics=(PERPLEXITY, Metric("token_accuracy", alias="accuracy")),  # run_clm.py reports it as eval_accuracy.
    compared_by="perplexity",
    in_short_help={"from_scratch": None},
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
