"""Find the reference model that a model's preferences are measured against."""

from dataclasses import replace

from recipes.inference.local import LocalModel
from trainers.models.tokenizer import refuse_incompatible_reference
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


def open_reference(model: LocalModel, named: str | None) -> LocalModel | None:
    """Return the reference that the user has `named`, or else that of the model's own run. None if there is neither."""
    if named:
        reference = LocalModel.open(named, replace(model.args, model_revision=None), model.data)
    else:
        of_training = _reference_of_training(model)
        if of_training is None:
            return None
        reference = of_training

    is_same_source = (reference.source.name, reference.source.commit()) == (model.source.name, model.source.commit())
    if is_same_source and model.may_be_patched:  # A model in memory may have been trained since it was loaded.
        notice(f"{model.name} is the reference model itself, so it gets no preference accuracy.")
        return None
    refuse_incompatible_reference(reference.source, model.tokenizer)

    # As in training, both have the same tokens, precision and quantization. The margin then holds no other difference.
    reference.tokenizer = model.tokenizer
    reference.processor = model.processor
    reference.options = replace(model.options, **model.task.base_options(model.options.dtype))
    return reference


def _reference_of_training(model: LocalModel) -> LocalModel | None:
    """Return the reference that the model was trained against, or None if it had none, or that is gone or changed."""
    task = model.task
    if not task.reference:
        return None
    try:
        args = replace(model.args, model_revision=task.reference_revision)
        reference = LocalModel.open(task.reference, args, model.data)
        if task.reference_weights in (None, reference.identity()):
            return reference
        problem = "has changed since"
    except Refusal:
        problem = "can't be opened"
    notice(
        f"{model.name} was trained against {task.reference}, which {problem}. Continuing without its preference "
        "accuracy. To measure that, name a reference with --ref_model_name_or_path."
    )
    return None
