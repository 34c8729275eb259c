"""Plan a job: all that can be read, refused and settled before any weights load."""

import dataclasses
import difflib
import inspect
import math
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from recipes.command import set_library_log_level
from recipes.config.settings import Settings
from recipes.data.load import Data, load_data, make_encoder
from recipes.run.chaining import continue_adapter, notice_other_format
from recipes.run.job import Job
from trainers.compact.support import report_unsupported, unsupported_in_training
from trainers.dpo import refuse_unfit_reference
from trainers.models.adapters import lora_config
from trainers.models.source import ModelSource, find_model
from trainers.models.tokenizer import load_tokenizer
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import available_bytes, estimate_peak_bytes
from trainers.runtime.processes import on_any_process

_NEED_EVAL_DATA = (
    "do_eval",
    "generate_during_eval",
    "metrics",
    "push_each_evaluation",
    "metric_for_best_model",
    "eval_on_start",
)


def plan_job(settings: Settings) -> Job:
    """Read the configs and the data, refuse what can be refused, and settle what was left open."""
    get = settings.get
    set_library_log_level(settings.training.get_process_log_level())

    def find(name: str, revision: str | None = None) -> ModelSource:
        return find_model(name, revision, get("trust_remote_code"), get("cache_dir"))

    origin = find(get("model_name_or_path"), get("model_revision"))
    tokenizer_origin = (
        dataclasses.replace(origin, name=get("tokenizer_name"), revision=None) if get("tokenizer_name") else origin
    )
    tokenizer, new_token_ids = load_tokenizer(
        tokenizer_origin, get("chat_template"), get("eos_token"), get("pad_token")
    )
    reference = find(get("ref_model_name_or_path")) if get("ref_model_name_or_path") else None
    if reference:
        refuse_unfit_reference(reference, tokenizer)
    skeleton = origin.skeleton(settings.recipe.scores)
    _fit_to_model(settings, origin, skeleton, tokenizer)
    grown_adapter = None
    if origin.adapter:
        grown_adapter = continue_adapter(settings, origin, skeleton, new_token_ids)
    else:
        lora_config(settings.model, skeleton, new_token_ids)  # for what it refuses
    data = load_data(settings, make_encoder(settings.recipe.encoder, settings, tokenizer, origin.vocab_size))
    _fit_to_data(settings, data)
    notice_other_format(settings, origin, data.prompt_format)
    job = Job(settings, origin, reference, tokenizer, new_token_ids, data, grown_adapter)
    if settings.run.compact != "off":
        if reason := unsupported_in_training(skeleton, settings.training):
            report_unsupported(reason, settings.run.compact)
        job.is_compact = reason is None
    if data.train:
        _schedule(job, data.train.for_trainer)
        _fit_to_memory(job, skeleton)
    return job


def _fit_to_model(
    settings: Settings, origin: ModelSource, skeleton: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    positions, length = origin.positions, settings.get("max_length")
    if length == -1:
        settings.pick(max_length=min(1024, tokenizer.model_max_length, positions or 1024))
    elif positions and (length is None or length > positions):
        if length and "max_length" in settings.given:
            raise Refusal(f"--max_length {length} is beyond the model's {positions} positions. Give at most that.")
        settings.pick(max_length=positions)
    takes_positions = "position_ids" in inspect.signature(skeleton.forward).parameters and not getattr(
        origin.config, "alibi", False
    )
    if not takes_positions and any(map(settings.get, ("packing", "eval_packing", "padding_free"))):
        raise Refusal(f"A {origin.config.model_type} model can't keep packed examples apart. Leave packing out.")
    targets = settings.model.lora_target_modules
    layers = [f".{name}" for name, _ in skeleton.named_modules()]
    for target in targets if isinstance(targets, list) else ():
        if not any(layer.endswith(f".{target}") for layer in layers):
            nearest = difflib.get_close_matches(target, {layer.rpartition(".")[2] for layer in layers}, 1, 0)[0]
            raise Refusal(f"--lora_target_modules: the model has no layer {target}. Did you mean {nearest}?")


def _fit_to_data(settings: Settings, data: Data) -> None:
    if settings.trains and not data.train:
        raise Refusal("There is no train data. Name it with --dataset_name.")
    needs = next((name for name in _NEED_EVAL_DATA if settings.get(name)), None)
    if not data.eval and (needs or not settings.trains):
        asked = "eval_strategy" if settings.get("eval_strategy") != "no" else needs or "do_train false"
        raise Refusal(f"--{asked} needs eval data. Add --eval_dataset_name, --dataset_eval_split or --eval_fraction.")
    if settings.evaluates is False and any(
        map(settings.get, ("eval_dataset_name", "dataset_eval_split", "eval_fraction"))
    ):
        notice("the eval data is not used: that takes --do_eval")
    best = (settings.training.metric_for_best_model or "loss").removeprefix("eval_")
    known = ["loss", *settings.recipe.metrics, *(settings.get("metrics") or ())]
    if best not in known:
        raise Refusal(f"--metric_for_best_model {best} is not measured in this run. Choose from {', '.join(known)}.")


def _schedule(job: Job, rows: Any) -> None:
    settings, args = job.settings, job.settings.training
    job.steps = args.max_steps
    if not job.data.stream:
        batches = len(rows) / (args.per_device_train_batch_size * args.world_size)
        if not (batches := math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)):
            raise Refusal(f"--dataloader_drop_last leaves no batch of the {len(rows)} examples. Leave it out.")
        if args.max_steps < 0:
            job.steps = math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))
    if args.save_strategy == "steps" and "save_steps" not in settings.values:
        follows_eval = args.load_best_model_at_end and args.eval_steps
        settings.pick(save_steps=follows_eval or min(500, max(10, job.steps // 10)))
    if args.logging_strategy == "steps" and "logging_steps" not in settings.values:
        settings.pick(logging_steps=min(25, max(1, job.steps // 20)))


def _fit_to_memory(job: Job, skeleton: PreTrainedModel) -> None:
    settings, args, model = job.settings, job.settings.training, job.settings.model
    tokens = _batch_tokens(job)
    weight_bytes = 0.6 if model.load_in_4bit else 1.1 if model.load_in_8bit else 4 if model.dtype == "float32" else 2
    keeps_reference = (
        settings.recipe.has_reference
        and (job.data.stream or args.sync_ref_model)
        and (job.reference or not model.use_peft)
    )

    def peak(checkpointing: bool) -> float:
        return estimate_peak_bytes(
            skeleton,
            args,
            tokens=tokens,
            weight_bytes=weight_bytes,
            lora_rank=model.lora_r if model.use_peft else None,
            model_copies=2 if keeps_reference else 1,
            checkpointing=checkpointing,
        )

    checkpointing = settings.given.get("activation_checkpointing")
    if checkpointing is None:
        is_tight = on_any_process(peak(False) > 0.8 * available_bytes(args))
        checkpointing = is_tight and skeleton.supports_gradient_checkpointing
    # Not recorded in run.yaml: it follows the machine, and changes no result.
    args.activation_checkpointing = args.gradient_checkpointing = checkpointing
    job.peak_bytes = peak(checkpointing)


def _batch_tokens(job: Job) -> int:
    """The tokens of a batch of long rows: all at the 95th percentile, or padded to the longest."""
    args, split = job.settings.training, job.data.train
    assert split is not None
    sides = 2 if job.settings.recipe.encoder.takes_pairs else 1
    if not isinstance(split.rows, Dataset) or job.settings.get("packing"):
        return args.per_device_train_batch_size * sides * (args.max_length or 1024)
    columns = [name for name in split.rows.column_names if name.endswith("_ids")]
    lengths: Any = sum(pc.list_value_length(split.rows.data.column(name)).to_numpy() for name in columns)
    row = (
        sorted(lengths)[len(lengths) * 95 // 100]
        if job.is_compact
        else sides * min(lengths.max(), args.max_length or 1 << 30)
    )
    return int(row) * args.per_device_train_batch_size
