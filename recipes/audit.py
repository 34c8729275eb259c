"""Find duplicates, leaks between splits and likely wrong answers in a data set. The data is not changed."""

import os
import sys
from typing import Any

from recipes.audits.settings import parse_audit_flags, resolve_audit_settings
from recipes.toolkit import answer_without_imports, command

HELP = f"""usage: recipes audit [MODEL] --dataset_name DATA [--write_clean FILE] [--folds N] [--name value ...]

{__doc__}

Example:
  recipes audit --dataset_name data.jsonl
  recipes audit --dataset_name train.csv --eval_dataset_name test.csv --write_clean clean.csv
  recipes audit HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name data.jsonl --folds 3

Settings:
  --dataset_name        A file, a folder, a glob pattern or a hub id. Its eval split is checked too.
  --eval_dataset_name   A separate file of eval rows.
  --config              A run's config file. Only its settings about the data are used.
  --write_clean         Write a copy of the train data, in its format, without duplicates, leaks and unusable rows.
  --folds               Cross-validate: train the model N times, and score each row with a model that never saw it.
  --output_dir          The folder for audit.csv and for the folds' runs (default: outputs/audit).

The rows are read as in training, so --columns, --prompt_template and --answer_columns apply. The folds are trained with
LoRA, and take the flags of `recipes sft --help`, such as --learning_rate and --num_train_epochs."""


def run(model: str | os.PathLike | None = None, **flags: Any) -> dict[str, Any]:
    """Audit a data set, and write audit.csv. The keyword arguments have the names of the flags.

    Return the file's lines as `findings`, their `counts` by problem, `remarks` on the data set as a whole, with
    `folds` the `losses` of all rows, and with `write_clean` the locations of the `removed` rows by reason.
    """
    from recipes.audits.auditing import audit  # It imports `datasets`, which --help shouldn't wait for.

    if model:
        flags["model_name_or_path"] = model
    return audit(resolve_audit_settings(flags))


def main(argv: list[str] | None = None) -> None:
    """Run `recipes audit` from the command line."""
    argv = sys.argv[1:] if argv is None else argv
    answer_without_imports(argv or ["--help"], HELP)
    with command():
        run(**parse_audit_flags(argv, HELP))


if __name__ == "__main__":
    main()
