"""Answer prompts with a local or served model, or score answers with a reward model."""

from dataclasses import dataclass
from typing import Any

from recipes.config.arguments import RowArguments
from recipes.config.command import Command
from recipes.config.values import fields_of, setting
from recipes.inference.settings import TEMPERATURE_HELP, InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.settings import JudgeArguments
from recipes.tools.generate.settings import BestOfArguments


@dataclass
class GenerateArguments:
    model_name_or_path: str = setting(
        "",
        "A hub id, a folder with a model, an adapter, a run or a checkpoint, or the name of a model at --base_url. A "
        "local model is prompted in the format that it was trained in.",
    )
    prompt: list[str] | None = setting(
        None,
        "One or more prompts, each in quotes. Each is put into the model's template. For a file, use --dataset_name.",
    )
    image: list[str] | None = setting(
        None, "One or more image files. They are all attached to each --prompt, or to a fixed template."
    )
    answer: list[str] | None = setting(None, "One or more answers to a single --prompt, for a reward model to score.")
    temperature: float = setting(0.0, TEMPERATURE_HELP)
    output_file: str | None = setting(
        None,
        "Write the results to this file, as JSON Lines. If its name ends in .csv, write a table that has the input's "
        "columns followed by the results.",
    )


def work(
    options: GenerateArguments,
    data: RowArguments,
    labels: LabelArguments,
    best_of: BestOfArguments,
    inference: InferenceArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> list[dict[str, Any]]:
    """Generate or score the answers, and return a dict for each."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.tools.generate.answering import generate

    return generate(options, data, labels, best_of, inference, server, judge)


COMMAND = Command(
    usage="generate MODEL",
    summary=__doc__,
    example='generate outputs/sft --prompt "What is 17 + 25?"',
    classes=(
        GenerateArguments, RowArguments, LabelArguments, BestOfArguments, InferenceArguments, ServerArguments,
        JudgeArguments,
    ),
    work=work,
    also_shown=(
        "dataset_name", "dataset_eval_split", "max_eval_samples", "columns", "map", "prompt_template",
        "system_prompt", "tools", "num_samples", "reward_funcs", "keep", "min_score", "max_new_tokens", "dtype",
        "base_url", "api_key_env", "system_prompt_file", "choices", "min_probability",
    ),
)  # fmt: skip
SETTINGS = frozenset(fields_of(COMMAND.classes))  # the names of the settings that `run` accepts
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
