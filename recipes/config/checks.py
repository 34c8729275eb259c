"""Refuse settings that would have no effect, or that contradict each other."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

Lookup = Callable[[str], Any]

_LORA = (
    "lora_r", "lora_alpha", "lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "use_rslora",
    "use_dora", "lora_dropout", "lora_task_type",
)  # fmt: skip
# A switch, the values that turn it on (None: any true one), and the settings that do nothing while it is off.
_DEPENDENTS: list[tuple[str, tuple | None, tuple[str, ...]]] = [
    ("use_peft", None, (*_LORA, "merge_adapter")),
    ("load_in_4bit", None, ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")),
    ("packing", None, ("packing_strategy",)),
    ("streaming", None, ("shuffle_buffer_size",)),
    ("eval_dataset_name", None, ("eval_dataset_config",)),
    ("dataset_name", None, ("dataset_config",)),
    ("sync_ref_model", None, ("ref_model_mixup_alpha", "ref_model_sync_steps")),
    ("use_liger_kernel", None, ("liger_kernel_config",)),
    ("fsdp", None, ("fsdp_config",)),
    ("eval_strategy", ("steps",), ("eval_steps",)),
    ("eval_strategy", ("steps", "epoch"), ("eval_delay",)),
    ("save_strategy", ("steps",), ("save_steps",)),
    ("logging_strategy", ("steps",), ("logging_steps",)),
    ("loss_type", ("discopop",), ("discopop_tau",)),
    ("loss_type", ("exo_pair", "robust", "aot", "aot_unpaired", "udpo"), ("label_smoothing",)),
    ("f_divergence_type", ("alpha_divergence",), ("f_alpha_divergence_coef",)),
    (
        "push_to_hub",
        None,
        ("hub_model_id", "hub_token", "hub_private_repo", "hub_strategy", "hub_revision", "push_each_evaluation"),
    ),
]
_NEVER_USED = {
    "do_predict": "Use `recipes generate` after training",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint, at the end of the step",
    "save_on_each_node": "The output folder must be one that all nodes share",
    "hub_always_push": "Pushes are never skipped",
    "precompute_ref_batch_size": "The reference is scored in the batches of training",
    "batch_eval_metrics": "Metrics are always summed batch by batch",
}
_POSITIVE = (
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs",
    "lora_r", "max_train_samples", "max_eval_samples", "max_prompt_length", "max_new_tokens", "normalize_constant",
    "eval_fraction", "save_steps", "eval_steps", "logging_steps",
)  # fmt: skip
_DPO_LOSSES = (
    "sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired",
    "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo",
)  # fmt: skip


def is_idle(name: str, get: Lookup) -> bool:
    return any(name in names and not _is_on(get(switch), on) for switch, on, names in _DEPENDENTS)


def without_idle(given: Mapping[str, Any], get: Lookup) -> dict[str, Any]:
    """`given` less what is switched off on purpose. Where the switch was merely forgotten, a refusal."""
    kept = dict(given)
    for switch, on, names in _DEPENDENTS:
        idle = [name for name in names if kept.get(name) not in (None, False)]
        if not idle or _is_on(get(switch), on):
            continue
        if switch not in given:
            needed = f"--{switch}" + (f" {' or '.join(on)}" if on else "")
            raise Refusal(f"--{idle[0]} has no effect without {needed}. Add that, or leave --{idle[0]} out.")
        notice(f"{', '.join(idle)}: no effect, as {switch} is {given[switch]}")
        kept = {name: value for name, value in kept.items() if name not in idle}
    for name, reason in _NEVER_USED.items():
        if given.get(name):
            raise Refusal(f"--{name} has no effect here. {reason}; leave the setting out.")
    return kept


def check_together(get: Lookup, scores: bool, takes_pairs: bool) -> None:
    for name in _POSITIVE:
        if get(name) is not None and get(name) <= 0:
            raise Refusal(f"--{name} must be above 0, not {get(name):g}.")
    max_length = get("max_length")
    sources = [name for name in ("dataset_name", "datasets", "dataset_mixture") if get(name)]
    task_type = "SEQ_CLS" if scores else "CAUSAL_LM"
    streams = get("streaming") and get("max_steps") > 0
    losses = get("loss_type") or []
    known_losses = _DPO_LOSSES if takes_pairs else ("nll", "dft", "chunked_nll")
    unknown_losses = set([losses] if isinstance(losses, str) else losses) - set(known_losses)
    rules = [
        (not get("model_name_or_path"), "Name the model with --model_name_or_path."),
        (not sources and not get("eval_dataset_name"), "Name the data with --dataset_name."),
        (len(sources) > 1, f"Give only one of {' and '.join(sources)}."),
        (not get("output_dir") and not get("dry_run"), "Name the run's folder with --output_dir."),
        (get("learning_rate") < 0 or get("max_steps") == 0, "--learning_rate and --max_steps must be above 0."),
        (max_length is not None and -1 != max_length < 2, "--max_length must be at least 2, or -1 to have it picked."),
        (not 0 <= get("max_dropped_fraction") <= 1, "--max_dropped_fraction takes a share from 0 to 1."),
        (not 0 <= get("lora_dropout") < 1, "--lora_dropout takes a share from 0 to below 1."),
        (unknown_losses, f"Unknown --loss_type {', '.join(unknown_losses)}. Choose from {', '.join(known_losses)}."),
        (
            (get("load_in_4bit") or get("load_in_8bit")) and not get("use_peft"),
            "Quantized weights can't be trained. Add --use_peft to train an adapter, or leave quantization out.",
        ),
        (
            get("use_peft") and get("lora_task_type") != task_type,
            f"This recipe's --lora_task_type is {task_type}. Leave the setting out.",
        ),
        (
            not get("do_train") and (get("push_to_hub") or get("merge_adapter")),
            "Without training there is nothing to push or merge. Use `recipes push` or `recipes merge`.",
        ),
        (get("from_scratch") and get("use_peft"), "--from_scratch trains every weight. Leave --use_peft out."),
        (
            get("dtype") == "float16" and not get("use_peft"),
            "Full training of float16 weights underflows. Leave --dtype out; --fp16 computes in half precision.",
        ),
        (
            get("eval_fraction") and (get("eval_dataset_name") or get("dataset_eval_split")),
            "--eval_fraction holds out train rows, and eval data is named too. Give only one of them.",
        ),
        (
            (get("eval_fraction") or 0) >= 1 and (get("streaming") or get("eval_fraction") % 1),
            "--eval_fraction takes a share below 1, such as 0.05.",
        ),
        (
            get("streaming") and not streams and not get("max_train_samples") and get("do_train"),
            "A stream's length is unknown. With --streaming give --max_steps or --max_train_samples.",
        ),
        (
            streams and get("dataloader_num_workers"),
            "A stream is read in the training process, to resume exactly. Leave --dataloader_num_workers out.",
        ),
        (
            streams and "epoch" in (get("save_strategy"), get("eval_strategy"), get("logging_strategy")),
            "A stream has no epochs. Save, evaluate and log by steps.",
        ),
        (
            get("packing") and get("packing_strategy") == "wrapped",
            "--packing_strategy wrapped lets examples attend to each other. Use bfd, or the clm recipe for documents.",
        ),
        (
            get("packing_strategy") not in (None, "bfd", "bfd_split", "wrapped"),
            "--packing_strategy takes bfd or bfd_split.",
        ),
        (
            get("train_sampling_strategy") not in ("random", "sequential") and (takes_pairs or streams),
            "Pairs and streams can't be grouped by length. Leave that out: the compact path skips padding anyway.",
        ),
        ((get("packing") or get("eval_packing")) and not max_length, "--packing needs a --max_length."),
        (
            get("eval_packing") and get("padding_free") and int(os.environ.get("WORLD_SIZE", 1)) > 1,
            "--eval_packing with --padding_free can't be scored exactly on several processes. Leave one out.",
        ),
        (
            takes_pairs and (get("padding_free") or get("truncation_mode") == "keep_end"),
            "--padding_free and --truncation_mode have no effect on pairs, whose prompts are cut. Leave them out.",
        ),
        (
            takes_pairs and get("label_smoothing_factor"),
            "--label_smoothing_factor has no effect on pairs. For dpo there is --label_smoothing.",
        ),
        (
            get("max_prompt_length") and max_length and 0 < max_length <= get("max_prompt_length"),
            f"--max_prompt_length leaves no room for answers. Make it less than --max_length, which is {max_length}.",
        ),
        (
            get("normalize_constant") and (get("loss_type") == "dft" or get("label_smoothing_factor")),
            "--normalize_constant replaces the loss. Leave --loss_type and --label_smoothing_factor out.",
        ),
        (
            get("metrics") and False in (get("assistant_only_loss"), get("completion_only_loss")),
            "--metrics exact_match needs prompts and answers told apart. Train on the answers only.",
        ),
        (
            get("max_new_tokens") and not (get("generate_during_eval") or get("metrics")),
            "--max_new_tokens has no effect without --generate_during_eval or --metrics exact_match.",
        ),
        (
            get("sync_ref_model") and (get("use_peft") or get("precompute_ref_log_probs")),
            "--sync_ref_model moves the reference, so it goes with neither --use_peft nor --precompute_ref_log_probs.",
        ),
        (
            get("load_states_in_eval_from_model_path") and get("do_train"),
            "--load_states_in_eval_from_model_path is for --do_eval alone. To train on, use --resume_from_checkpoint.",
        ),
    ]
    for is_broken, message in rules:
        if is_broken:
            raise Refusal(message)


def _is_on(value: Any, on: tuple | None) -> bool:
    return bool(value) if on is None else any(item in on for item in (value if isinstance(value, list) else [value]))
