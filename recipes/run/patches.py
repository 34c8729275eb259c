"""Every patch that a run applies to the libraries' objects, in order, each with its reason.

A patch is the last resort, for what no argument, subclass or callback of the libraries can do. Where two patches wrap
the same method, the later one runs first and calls the earlier one.

    create_trainer    one patch that lasts only while the recipe's factory runs
    patch_trainer     patches of any recipe's trainer, also of one that `build()` returns
    patch_for_run     further patches when the command runs that trainer in an output folder

Two other kinds of change are listed where they are made. The fast path, which `speed_up` also offers alone, has its
patches at the top of `trainers/speed.py`. What is adjusted on a model and its tokenizer as they load, before there is a
trainer, is at the top of `trainers/models/__init__.py`.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin, Trainer, TrainerCallback

from callbacks.metric import MetricCallback
from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.data.render.tools import with_tool_support
from recipes.run.evaluations import EvaluationDump
from recipes.run.folder import CHECKPOINT_FILES, RunFolder
from recipes.run.progress import Progress, describe_memory
from recipes.run.trackers import Trackers
from recipes.run.vllm import loading_into_vllm
from recipes.task.in_memory import BuiltModel, remember_built_model
from recipes.task.writing import write_fingerprints, write_task
from trainers.compact.path import unwrap_peft_model
from trainers.compact.trainer import TrainerFastPath
from trainers.image_features import encode_images_once
from trainers.images import collate_images
from trainers.models.loading import expose_head_bias
from trainers.models.source import ModelSource
from trainers.models.towers import copy_processor
from trainers.patches import loading, saving, training_loop
from trainers.patches.precision import keep_adapter_in_float32
from trainers.runtime.console import say
from trainers.runtime.processes import on_main_process
from trainers.runtime.sharding import gather_head_after_backbone


def create_trainer(recipe: Recipe, job: Job) -> Trainer:
    """Call the recipe's factory."""
    # TRL gives vLLM only the model's name, so vLLM would ignore --model_revision and --cache_dir.
    with loading_into_vllm(job):
        return recipe.make_trainer(job)


def patch_trainer(trainer: Trainer, job: Job, callbacks: Sequence[TrainerCallback]) -> None:
    """Patch the trainer that a factory returned, and add the callbacks to it."""
    _patch_model(trainer, job)
    _patch_batches(trainer, job)
    _start_fast_path(trainer, job)
    _patch_training_loop(trainer)
    _patch_saving(trainer, job)
    _add_callbacks(trainer, callbacks)


def patch_for_run(trainer: Trainer, folder: RunFolder, progress: Progress, trackers: Trackers) -> None:
    """Connect the trainer to the run's folder, progress and trackers, and stop it writing a model card."""
    # TRL writes a model card at each checkpoint, which would overwrite the run's own.
    trainer.create_model_card = lambda *_, **__: None

    # Callbacks see neither the loss nor the tokens of a step.
    progress.watch_training_steps(trainer)

    # Trainer's train_loss covers only the steps since resuming.
    progress.correct_train_loss(trainer)

    # A tracker would close its run when training ends, before the final evaluation is logged.
    trackers.keep_open_after_training()

    # If the run is killed during a save, the next attempt must know that the partial checkpoint is the run's own.
    def announce(checkpoint: Path) -> None:
        on_main_process(lambda: folder.files.begin_unfinished_folder(checkpoint.name, CHECKPOINT_FILES))

    saving.before_each_checkpoint(trainer, announce)


def _patch_model(trainer: Trainer, job: Job) -> None:
    """Make the model work with TRL's fused output layer, and keep its adapter in float32."""
    # TRL's fused output layer reads the head's bias, which PEFT's wrapper of a trained head may hide.
    expose_head_bias(trainer.model)

    # That layer also reads the head's weights without calling the head, so FSDP wouldn't gather them.
    if trainer.is_fsdp_enabled:
        gather_head_after_backbone(unwrap_peft_model(trainer.model))

    # Small updates to an adapter would be rounded away in half precision.
    keep_adapter_in_float32(trainer, job.loaded_adapter)
    job.loaded_adapter.clear()


def _patch_batches(trainer: Trainer, job: Job) -> None:
    """Give the trainer the run's stream and samplers, and add images to its batches."""
    data = job.data
    format = data.main.format

    # TRL's trainers don't accept the class of a resumable stream, so the trainer was built with its first row.
    is_stream = data.main.size is None
    if is_stream:
        trainer.train_dataset = data.main.dataset

    # Trainer has no argument for a sampler. Rows that share a prompt must be neighbours for that prompt to run once.
    train_prompts = data.train.batch_keys() if data.train else None
    eval_prompts = data.eval.batch_keys() if data.eval else None
    job.batching.set_samplers(trainer, train_prompts, eval_prompts)

    may_have_images = data.has_images or is_stream  # Only the first rows of a stream are known yet.
    if format.processor is None or format.why_no_images or not may_have_images:
        return

    # TRL's collators for images would tokenise the rows again, so the images are added to the text collator's batches.
    if not format.model_writes_answers:
        collate_images(trainer, format.processor)

    # Callbacks decode tokens with `processing_class`, and need a tokenizer for that.
    if isinstance(trainer.processing_class, ProcessorMixin):
        trainer.callback_handler.processing_class = job.models.tokenizer

    # A frozen image encoder would encode the same image again for each answer, and once more for the reference.
    if data.has_images and job.settings.model.freeze_vision_tower:
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:
                encode_images_once(trainer.accelerator.unwrap_model(model))


def _start_fast_path(trainer: Trainer, job: Job) -> None:
    """Skip the computation that padding and repeated prompts would take."""
    trainer.compact = getattr(trainer, "compact", None)  # It is set already if the factory called `speed_up`.
    if not job.why_no_fast_path and not trainer.compact:
        TrainerFastPath(
            trainer,
            is_required=job.settings.run.compact == "on",
            corrects_positions=True,
            on_fallback=partial(_use_memory_plan_without_fast_path, trainer, job),
            trains=job.settings.training.do_train,
        ).start()


def _use_memory_plan_without_fast_path(trainer: Trainer, job: Job) -> None:
    """Switch to the plan for padded batches, which need more memory than the header has announced."""
    if not job.settings.training.do_train:
        return
    plan = job.memory_without_fast_path
    say(f"Without the fast path, training needs {describe_memory(plan, job.settings)}.")

    had_checkpointing = trainer.args.activation_checkpointing
    plan.apply_to(trainer.args)
    # Trainer reads that setting when training starts, but a sharded model's trial comes in its first step.
    if trainer.is_in_train and trainer.args.activation_checkpointing and not had_checkpointing:
        trainer.model.activation_checkpointing_enable()


def _patch_training_loop(trainer: Trainer) -> None:
    """Correct the places where Trainer's loop would repeat rows, resume inexactly or leave an adapter untrained."""
    # Rows that are repeated to fill the last batch of an epoch would be trained on twice.
    training_loop.mask_repeated_rows(trainer)

    # A run that was killed after its last checkpoint would take one step too many.
    training_loop.take_no_step_after_the_last(trainer)

    # An evaluation would change the dropout masks that follow it, and so the trained weights.
    training_loop.keep_random_state_in_evaluation(trainer)

    # A resumed run would skip rows of a stream twice, or skip rows in the order of the wrong epoch.
    training_loop.resume_data_at_right_row(trainer)

    # Resuming, or reloading the best model, would skip the weights that are saved under other names, such as experts.
    loading.convert_checkpoint_weights(trainer)

    # FSDP would never train an adapter that was disabled in the first forward pass.
    if trainer.is_fsdp_enabled:
        training_loop.run_model_once_before_first_step(trainer)


def _patch_saving(trainer: Trainer, job: Job) -> None:
    """Make the trainer save whole weights without duplicates, the task and the right tokenizer."""
    # A sharded run would save only shards, which `from_pretrained` can't load.
    saving.gather_sharded_weights(trainer)

    # A tied head, and TRL's reference copy of an adapter, would be saved as weights of their own.
    saving.omit_duplicate_weights(trainer)

    # `evaluate`, `chat` and the other commands must know how the saved model was prompted.
    frozen_weights = {}
    if trainer.args.should_save:
        frozen_weights = {role: (source, source.identity()) for role, source in job.frozen_sources.items()}
    saving.complete_saved_model(trainer, partial(_write_task_files, job, frozen_weights))

    # `recipes.load(trainer.model)` must know that too, although the model has no folder.
    built = BuiltModel(job.models.source, job.models.tokenizer, job.task, job.data.main)
    remember_built_model(trainer.accelerator.unwrap_model(trainer.model), built)

    # The saved chat template must be the one that the rows were rendered with.
    saving.save_with_tokenizer(trainer, partial(_tokenizer_to_save, trainer, job))


def _add_callbacks(trainer: Trainer, callbacks: Sequence[TrainerCallback]) -> None:
    """Add the callbacks to the trainer, and hook in those that must see its batches."""
    for callback in callbacks:
        # --dump_evaluations needs the order of the eval rows, which callbacks don't see.
        if isinstance(callback, EvaluationDump):
            callback.watch_eval_order()

        # A metric must be added to the logs before the trackers read them, so its callback goes first in the list.
        # `PerplexityCallback.attach` also wraps `prediction_step` and hooks the model, to see each batch's output.
        if isinstance(callback, MetricCallback):
            callback.attach(trainer)
        else:
            trainer.add_callback(callback)


def _write_task_files(job: Job, frozen_weights: dict[str, tuple[ModelSource, str]], folder: Path) -> None:
    """Write recipe.json, and the files of the image processor, beside a saved model."""
    write_task(folder, job.task(), frozen_weights)
    write_fingerprints(folder, job.models.source, job.data.main)
    copy_processor(job.models.source, folder)
    if job.data.main.format.processor:
        job.data.main.format.processor.save_settings(folder)


def _tokenizer_to_save(trainer: Trainer, job: Job) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer to save in place of the trainer's `processing_class`, or None to save that."""
    tokenizer = job.models.tokenizer
    # This is decided at each save, because a stream may show only later that its rows have tools.
    if tokenizer.chat_template and job.task().uses_tools:
        return with_tool_support(tokenizer)
    if isinstance(trainer.processing_class, ProcessorMixin):  # `copy_processor` copies the processor's own files.
        return tokenizer
    return None
