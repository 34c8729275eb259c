"""Compare local or served models on a data set, and report each metric with a 95% confidence interval."""

from dataclasses import dataclass
from typing import Any

from recipes.config.arguments import DataArguments
from recipes.config.command import Command
from recipes.config.values import fields_of, setting
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.settings import SCORER_CHOICES, JudgeArguments


@dataclass
class EvaluateArguments:
    model_name_or_path: list[str] | None = setting(
        None,
        "One or more models to evaluate. Each is a hub id, a folder with a model, an adapter or a run, or the name of "
        "a model at --base_url. Without --dataset_name, a run is evaluated on its own eval rows, beside the model that "
        "it started from.",
    )
    metrics: list[str] | None = setting(
        None, f"Also generate an answer to each prompt, and score it with these scorers: {SCORER_CHOICES}"
    )
    regression_sets: list[str] | None = setting(
        None,
        "Further data sets that show whether a model has forgotten what the first model knows: files, folders, hub "
        "ids, or `general`, a bundled set of 300 short prompts. The models are asked without their task's template, "
        "labels and system prompt.",
    )
    regression_metrics: list[str] | None = setting(
        None,
        "Scorers for the answers to your own regression sets. Without any, those are measured by the likelihood of "
        "their answers. Rows with choices need none.",
    )
    regression_max_new_tokens: int | None = setting(
        None, "The most tokens in an answer to a regression set (default: 64 for `general`, and else 256).", "positive"
    )
    max_tool_calling_iterations: int | None = setting(
        None,
        "Run the model's calls to the functions in --tools, for up to this many rounds, and score its final answer. "
        "By default, no calls are run.",
        "positive",
    )
    keep_train_rows: bool = setting(
        False, "Also score the rows that any of the models was trained on. By default, they are left out."
    )
    judge_grades: str | None = setting(
        None,
        "Evaluate the judge instead of a model. The judge grades the answers in the data, and its grades are compared "
        "with your own grades in the column of this name.",
    )
    ref_model_name_or_path: str | None = setting(
        None,
        "The reference model that preference metrics are measured against. By default, each run uses the reference "
        "model of its training.",
    )
    output_dir: str = setting(
        "outputs/evaluation",
        "The folder for report.html, evaluation.json and evaluation_rows.jsonl (default: outputs/evaluation).",
    )


def work(
    options: EvaluateArguments,
    inference: InferenceArguments,
    data: DataArguments,
    labels: LabelArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> dict[str, Any]:
    """Run the evaluation, and return the content of evaluation.json, with each row's results under "rows"."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.evaluation.comparison import evaluate

    return evaluate(options, inference, data, labels, server, judge)


COMMAND = Command(
    usage="evaluate MODEL ...",
    summary=__doc__,
    example="evaluate outputs/sft",
    classes=(EvaluateArguments, InferenceArguments, DataArguments, LabelArguments, ServerArguments, JudgeArguments),
    work=work,
    also_shown=(
        "dataset_name", "dataset_eval_split", "eval_fraction", "max_eval_samples", "max_new_tokens", "max_length",
        "columns", "map", "system_prompt", "prompt_template", "answer_columns", "chat_template", "tools",
        "dtype", "base_url", "api_key_env", "judge_model", "judge_base_url", "judge_rubric", "judge_rubric_file",
        "system_prompt_file", "label_column", "choices", "min_probability",
    ),
    in_place_of_model="judge_grades",
)  # fmt: skip
SETTINGS = frozenset(fields_of(COMMAND.classes))  # the names of the settings that `run` accepts
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
