"""Open the models that a user names: folders, hub ids, objects in memory, or the models of a server."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from recipes.config.arguments import AskArguments, PromptArguments
from recipes.config.dependents import effective_settings
from recipes.config.given import given_settings
from recipes.config.values import PythonValue, as_model_name, instantiate
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.in_memory import ModelInMemory
from recipes.inference.label_files import read_labels
from recipes.inference.local import LocalModel, use_same_dtype
from recipes.inference.model import Model
from recipes.inference.names import best_run_if_sweep, has_model_config, is_folder, short_name
from recipes.inference.served import TASK_FIELD, ServedModel
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.storage.files import RECORD_FILE
from recipes.task.record import Task
from trainers.runtime.errors import Refusal

_SETTINGS_OF_LOAD = (InferenceArguments, PromptArguments, LabelArguments, ServerArguments)


def load(
    model: str | os.PathLike | torch.nn.Module,
    /,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    lazy: bool = False,
    **settings: Any,
) -> Model:
    """Load a model once, and return an object whose `predict` and `chat` ask it as it was trained.

    `model` is a folder, a hub id, a model in memory, or with `base_url` a model behind a server. `tokenizer` is for a
    model in memory whose tokenizer can't be found by its name. The settings have the names of `generate`'s flags.
    With `lazy`, the weights are loaded only when an answer needs them.
    """
    given = given_settings(_SETTINGS_OF_LOAD, settings, "load")
    given = effective_settings(_SETTINGS_OF_LOAD, given, {})
    args, prompting, labels, server = (instantiate(cls, given) for cls in _SETTINGS_OF_LOAD)

    name = as_model_name(model)
    if tokenizer is not None and not isinstance(name, PythonValue):
        raise Refusal("A tokenizer can be passed only with a model in memory. Any other model has its own.")
    [opened] = open_models([name], args, prompting, labels, server, tokenizer)  # type: ignore[arg-type]
    check_labels(opened)
    if isinstance(opened, LocalModel):
        use_same_dtype([opened])
        if not lazy:
            opened.is_long_lived = True
            _ = opened.model  # This loads the weights.
    return opened


def open_models(
    names: Sequence[str],
    args: InferenceArguments,
    prompting: AskArguments,
    labels: LabelArguments,
    server: ServerArguments,
    tokenizer: PreTrainedTokenizerBase | None = None,
    all_are_served: bool = False,
) -> list[Model]:
    """Open each distinct model with its task, without loading any weights.

    With --base_url, some of the models may still be local, unless `all_are_served` is set.
    """
    names = list(dict.fromkeys(names))
    served_names = []
    if server.base_url:
        served_names = names if all_are_served else _served_names(names, server)

    models: list[Model] = []
    for name in names:
        if name in served_names:
            models.append(_open_served_model(name, args, prompting, server, is_only_model=len(served_names) == 1))
        elif isinstance(name, PythonValue):
            models.append(_open_in_memory(name, args, prompting, tokenizer))
        else:
            models.append(LocalModel.open(name, args, prompting))

    given_labels = read_labels(labels.choices, getattr(prompting, "encoding", None)) if labels.choices else ()
    for model in models:
        model.given_labels = given_labels
        model.min_probability = labels.min_probability
    return models


def check_labels(model: Model) -> None:
    """Refuse settings about labels that can't apply to this model."""
    if not model.writes_text and (model.given_labels or model.data.label_column):
        raise Refusal(f"--choices and --label_column need a language model, but {model.name} is a reward model.")
    if model.data.label_column and not model.labels:
        raise Refusal(f"{model.name} has no labels of its own, so --label_column needs --choices. Name the labels.")
    if model.min_probability and not model.labels:
        raise Refusal(
            f"--min_probability applies only to labels, and {model.name} is no classifier. Train it with "
            "--label_column, or name the labels with --choices."
        )
    if model.min_probability and not model.gives_probabilities:
        raise Refusal(
            f"--min_probability needs each label's probability, which the server of {model.name} doesn't give. Remove "
            "that flag, or use the model without --base_url."
        )


def _open_served_model(
    name: str, args: InferenceArguments, prompting: AskArguments, server: ServerArguments, is_only_model: bool
) -> ServedModel:
    """Open a model of the server at --base_url. If `name` is a folder, the model's task is read from there."""
    endpoint = _new_endpoint(server)
    if is_folder(name):
        task = Task.from_file(Path(best_run_if_sweep(name)).expanduser() / RECORD_FILE)
        name_at_server = _name_of_folder_at_server(name, endpoint, is_only_model)
        return ServedModel(name, task, args, prompting, endpoint, server.extra_body, name_at_server)

    # Some servers answer to any name with their one model, which would then be compared with itself.
    if not is_only_model and endpoint.lacks(name):
        raise Refusal(f"{name} is not a folder, and {endpoint.base_url} doesn't list such a model. Correct the name.")
    listed_task = (endpoint.models() or {}).get(name, {}).get(TASK_FIELD)
    task = Task.from_server(listed_task) if isinstance(listed_task, dict) else Task()
    return ServedModel(name, task, args, prompting, endpoint, server.extra_body)


def _new_endpoint(server: ServerArguments) -> Endpoint:
    """Return a new client for the server. Each model needs its own, which learns the fields that this model refuses."""
    return Endpoint(str(server.base_url), server.api_key_env, server.max_concurrency)


def _served_names(names: list[str], server: ServerArguments) -> list[str]:
    """Return the names that stand for models of the server.

    Those are the names that can't be loaded here. If all of them can, then --base_url says that the server holds them.
    """
    endpoint = _new_endpoint(server)

    def can_be_loaded(name: str) -> bool:
        if isinstance(name, PythonValue):
            return True
        if is_folder(name):
            return has_model_config(name)
        is_hub_id = len(names) > 1 and "/" in name and endpoint.lacks(name)
        return is_hub_id

    served_names = [name for name in names if not can_be_loaded(name)]
    if served_names:
        return served_names
    if not all(is_folder(name) for name in names):
        raise Refusal("--base_url has no effect, because the server lists none of the models. Correct their names.")
    return names


def _name_of_folder_at_server(folder: str, endpoint: Endpoint, is_only_model: bool) -> str:
    """Return the name under which the server has the model of a folder. Refuse if it has several, and none fits."""
    listed = endpoint.models()
    if listed is None:
        return short_name(folder)
    absolute_path = os.path.abspath(os.path.expanduser(folder))
    for name in (short_name(folder), f"{short_name(folder)}:latest", folder, absolute_path):
        if name in listed:
            return name

    # llama-server names its one model after the GGUF file. `recipes serve` would have listed the folder's name.
    is_named_by_folder = any(TASK_FIELD in entry for entry in listed.values())
    if len(listed) == 1 and is_only_model and not is_named_by_folder:
        return next(iter(listed))
    raise Refusal(
        f"{endpoint.base_url} lists no model named {short_name(folder)}, after the folder {folder}. It has "
        f"{', '.join(list(listed)[:10]) or 'none'}. Serve the model under the folder's name, or remove --base_url."
    )


def _open_in_memory(
    name: PythonValue, args: InferenceArguments, prompting: AskArguments, tokenizer: PreTrainedTokenizerBase | None
) -> Model:
    if not isinstance(name.value, LocalModel) and not hasattr(name.value, "config"):
        raise Refusal(
            f"A {type(name.value).__name__} can't be used as a model. Pass a folder, a hub id, a model of transformers "
            "or PEFT, or a local model from recipes.load."
        )
    return ModelInMemory.around(str(name), name.value, args, prompting, tokenizer)
