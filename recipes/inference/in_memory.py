"""`ModelInMemory`: a model object that belongs to the caller, such as `trainer.model`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from recipes.config.arguments import AskArguments
from recipes.config.model_arguments import ModelArguments
from recipes.config.values import instantiate
from recipes.inference.answerer import Resuming
from recipes.inference.answers import Answer
from recipes.inference.local import LocalModel
from recipes.inference.queries import Query
from recipes.inference.settings import InferenceArguments
from recipes.storage.files import RECORD_FILE, read_fingerprints
from recipes.task.in_memory import find_built_model
from recipes.task.record import Task
from trainers.compact.path import unwrap_peft_model
from trainers.models.source import ModelSource, with_towers_if_any
from trainers.models.tokenizer import load_tokenizer
from trainers.runtime.errors import Refusal

# The caller has loaded the weights already, so these settings can't apply.
_LOADING_SETTINGS = ("dtype", "attn_implementation", "model_revision", "use_cpu")


class ModelInMemory(LocalModel):
    """Uses the caller's model as it is. The caller may train it further between two calls, so nothing is cached."""

    may_be_patched = False

    @classmethod
    def around(
        cls,
        name: str,
        model: PreTrainedModel | PeftModel | LocalModel,
        args: InferenceArguments,
        prompting: AskArguments,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> "ModelInMemory":
        """Wrap a model of transformers or PEFT, or the weights of a model that `recipes.load` has returned."""
        for setting in _LOADING_SETTINGS:
            if getattr(args, setting):
                raise Refusal(f"{setting} has no effect on a model that is in memory already. Remove it.")

        if isinstance(model, LocalModel):
            weights = model.model
            source, own_tokenizer, task = model.source, model.tokenizer, model.task
        else:
            weights = model
            source, own_tokenizer, task = _describe(model, args, prompting, needs_tokenizer=tokenizer is None)

        options = instantiate(ModelArguments, {"dtype": str(weights.dtype).removeprefix("torch."), "use_peft": True})
        wrapped = cls(name, source, tokenizer or own_tokenizer, task, options, args, prompting)
        wrapped.model = weights
        return wrapped

    @property
    def train_fingerprints(self) -> np.ndarray:
        """The hashes of the model's train prompts, from earlier stages and from the recipe that built it."""
        of_earlier_stages = read_fingerprints(Path(self.source.name))
        built = find_built_model(self.model)
        if built is None:
            return of_earlier_stages
        return np.union1d(of_earlier_stages, np.asarray(built.train_rows.fingerprints, np.uint64))

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        return self._new_answerer().answer(queries)

    def _resuming(self) -> Resuming | None:
        return None  # Nothing would show whether saved answers are from these weights.

    def pick_dtype(self, wants_exact: bool) -> None:
        """Leave the precision as the caller has chosen it."""

    def release(self) -> None:
        """Keep the weights, since they can't be loaded again."""


def _describe(
    model: PreTrainedModel | PeftModel, args: InferenceArguments, prompting: AskArguments, needs_tokenizer: bool
) -> tuple[ModelSource, PreTrainedTokenizerBase | None, Task]:
    """Return where a model came from, its tokenizer and its task. The tokenizer is None if it isn't needed."""
    adapter = model.active_peft_config if isinstance(model, PeftModel) else None
    unwrapped = unwrap_peft_model(model)
    config = type(unwrapped.config).from_dict(
        unwrapped.config.to_dict() | {"architectures": [type(unwrapped).__name__]}
    )

    built = find_built_model(model)
    if built:
        return replace(built.source, config=config, adapter=adapter), built.tokenizer, built.task()

    name = unwrapped.name_or_path
    source = ModelSource(name, None, name, None, config, None, args.trust_remote_code, None)
    source = replace(with_towers_if_any(source), adapter=adapter)
    if needs_tokenizer and not name:
        raise Refusal("This model wasn't loaded from a folder or the hub. Pass its tokenizer to recipes.load too.")
    tokenizer = load_tokenizer(replace(source, adapter=None), prompting.chat_template)[0] if needs_tokenizer else None
    # PEFT doesn't keep the folder that an adapter came from, so the task in its base's folder is not the adapter's.
    task = Task.from_file(Path(name, RECORD_FILE)) if name and adapter is None else Task()
    return source, tokenizer, task
