"""The model card: a run's report, with no training rows, secrets or local paths."""

import json
import re
import shlex
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from matplotlib.figure import Figure

from recipes.run.job import Job
from recipes.run.progress import comparison

_LIBRARIES = ("finetune-recipes", "transformers", "trl", "peft", "datasets", "accelerate", "torch")
_NOT_IN_COMMAND = ("push_to_hub", "hub_", "push_each_evaluation", "cache_dir", "report_to")
_ABSOLUTE_PATH = re.compile(r"(?:~|[A-Za-z]:)?[/\\].*", re.DOTALL)


def write_card(folder: Path, job: Job, report: dict[str, Any], history: list[dict], before: dict, after: dict) -> None:
    settings = job.settings
    name = (settings.get("hub_model_id") or "").rpartition("/")[2] or Path(settings.get("output_dir")).resolve().name
    dataset = settings.get("dataset_name")
    metadata = ModelCardData(
        base_model=job.origin.base if _is_hub_id(job.origin.base) and not settings.get("from_scratch") else None,
        datasets=[dataset] if dataset and _is_hub_id(dataset) else None,
        library_name="peft" if settings.model.use_peft else "transformers",
        pipeline_tag="text-classification" if settings.recipe.scores else "text-generation",
        tags=["finetune-recipes", "trl", settings.recipe.name],
    )
    kind = "A LoRA adapter trained" if settings.model.use_peft else "Trained"
    start = "fresh weights with the config of" if settings.get("from_scratch") else "the model"
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_code(name)}",
        f"{kind} with the `{settings.recipe.name}` recipe of finetune-recipes for {job.steps:,} steps, "
        f"starting from {start} {_code(_public(settings.get('model_name_or_path')))}.",
        "## Results",
        _table(comparison(before, after)) if after else "The run had no eval data.",
        *(["![Training loss and evaluation by step](curves.png)"] * _draw_curves(history, folder / "curves.png")),
        "## Data",
        _table(_data_rows(job, report)),
        *(
            [f"{report.get('shared_prompts', 0):,} eval prompts are in the train data too."]
            * bool(report.get("shared_prompts"))
        ),
        "## Use",
        _block("python", _snippet(job, settings.get("hub_model_id") or name, report["train"]["prompt_format"])),
        "## Reproduce",
        _block("bash", _command(job)),
        "Local files and folders are given by their names alone. Versions: "
        + ", ".join(f"{library} {version(library)}" for library in _LIBRARIES)
        + ".",
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def _public(value: Any) -> Any:
    """`value` with each path that leads out of the working directory cut to its last part."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    is_outside = isinstance(value, str) and (_ABSOLUTE_PATH.fullmatch(value) or value.startswith("../"))
    return Path(value).name if is_outside else value


def _data_rows(job: Job, report: dict[str, Any]) -> list[list[str]]:
    rows = [["split", "source", "rows read", "kept", "cut", "dropped"]]
    for split in ("train", "eval"):
        if entry := report.get(split):
            source = " + ".join(map(_public, entry["source"].split(" + ")))
            counts = [
                ", ".join(f"{e['count']:,} {why}" for why, e in entry[kind].items()) or "0"
                for kind in ("cut", "dropped")
            ]
            rows.append(
                [
                    split,
                    _code(source).replace("|", "\\|"),
                    f"{entry['rows_read']:,}",
                    f"{entry['rows_kept']:,}",
                    *counts,
                ]
            )
    return rows


def _command(job: Job) -> str:
    processes, name = job.settings.training.world_size, job.settings.recipe.name
    is_shipped = name.isidentifier() and find_spec(f"recipes.{name}")
    alone, launched = (f"recipes {name}", f"-m recipes.{name}") if is_shipped else (f"python {name}.py", f"{name}.py")
    lines = [f"torchrun --nproc_per_node {processes} {launched}" if processes > 1 else alone]
    for flag, value in _public(job.settings.recorded()).items():
        if flag.startswith(_NOT_IN_COMMAND):
            continue
        words = value if isinstance(value, list) and all(isinstance(item, str | float) for item in value) else [value]
        if value is not None and value != []:
            lines.append(
                f"--{flag} {shlex.join(word if isinstance(word, str) else json.dumps(word) for word in words)}"
            )
    return " \\\n  ".join(lines)


def _snippet(job: Job, name: str, prompt_format: str) -> str:
    scores, options = job.settings.recipe.scores, job.settings.model
    auto = f"Auto{'Peft' * options.use_peft}ModelFor{'SequenceClassification' if scores else 'CausalLM'}"
    imports, arguments, before, after = ["AutoTokenizer"], ["name"], [], []
    if not options.use_peft:
        imports.append(auto)
    elif scores:
        arguments.append("num_labels=1")
        after.append("model.config.pad_token_id = tokenizer.pad_token_id")
    else:  # PEFT takes the base model's generation config, which may stop at another token
        imports.append("GenerationConfig")
        after.append("model.generation_config = GenerationConfig.from_pretrained(name)")
    if options.load_in_4bit or options.load_in_8bit:
        four_bits = (
            f'load_in_4bit=True, bnb_4bit_quant_type="{options.bnb_4bit_quant_type}", '
            f'bnb_4bit_use_double_quant={options.use_bnb_nested_quant}, bnb_4bit_compute_dtype="{options.dtype}"'
        )
        imports.append("BitsAndBytesConfig")
        before.append(f"as_trained = BitsAndBytesConfig({four_bits if options.load_in_4bit else 'load_in_8bit=True'})")
        arguments.append("quantization_config=as_trained")
    if job.origin.trust_remote_code:
        arguments.append("trust_remote_code=True")
    lines = [
        *[f"from peft import {auto}"] * options.use_peft,
        f"from transformers import {', '.join(sorted(imports))}",
        "",
        f"name = {json.dumps(name)}  # the hub id, or the folder",
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        *before,
        f"model = {auto}.from_pretrained({', '.join(arguments)})",
        *after,
    ]
    return "\n".join(lines + _use_of_model(scores, prompt_format))


def _use_of_model(scores: bool, prompt_format: str) -> list[str]:
    question, answer, lines = "What is 2 + 3?", "5", []
    if prompt_format == "chat":
        chat = [{"role": "user", "content": question}, *[{"role": "assistant", "content": answer}] * scores]
        lines.append(f"chat = {json.dumps(chat)}")
        call = "tokenizer.apply_chat_template(chat" + ", add_generation_prompt=True" * (not scores)
    else:
        text = question + ("\n" if prompt_format == "question" else " " * scores) + answer * scores
        call = f"tokenizer({json.dumps(text)}" + " + tokenizer.eos_token" * scores
    lines.append(f'inputs = {call}, return_tensors="pt").to(model.device)')
    if scores:
        return [*lines, "print(model(**inputs).logits.item())"]
    return [
        *lines,
        "output = model.generate(**inputs, max_new_tokens=32)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))',
    ]


def _draw_curves(history: list[dict], path: Path) -> bool:
    names = ("loss", "eval_perplexity", "eval_accuracy", "eval_rewards/accuracies", "eval_exact_match")
    series = {name: points for name in names if (points := {e["step"]: e[name] for e in history if name in e})}
    if not series:
        return False
    figure = Figure(figsize=(4 * len(series), 3), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True):
        is_training = name == "loss"
        axes.plot(
            list(points),
            list(points.values()),
            marker="o" if len(points) < 15 else None,
            color="C0" if is_training else "C1",
        )
        axes.set(title="training loss" if is_training else name.replace("_", " "), xlabel="step")
        if "accurac" in name or "exact_match" in name:
            axes.set_ylim(-0.02, 1.02)
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
    return True


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    padding = " " * ("`" in text)
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
