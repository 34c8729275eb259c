"""Merge an adapter into its base model, and save a standalone model with its tokenizer, template and configs."""

from dataclasses import dataclass
from typing import Literal

from recipes.config.command import Command
from recipes.config.values import setting
from recipes.inference.settings import TRUST_REMOTE_CODE_HELP


@dataclass
class MergeArguments:
    model_name_or_path: str = setting(
        "", "The adapter to merge: a run folder, a checkpoint, an adapter's hub id, or a sweep's folder."
    )
    output_dir: str = setting("", "The folder for the merged model. It must be new or empty.")
    dtype: Literal["float32", "bfloat16", "float16"] = setting(
        "float32", "The precision to save the merged weights in: float32 (the default, and exact), bfloat16 or float16."
    )
    trust_remote_code: bool = setting(False, TRUST_REMOTE_CODE_HELP)


def work(options: MergeArguments) -> None:
    """Merge the adapter, and save the result to --output_dir."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.tools.merge import merge

    merge(options)


COMMAND = Command(
    usage="merge MODEL",
    summary=__doc__,
    example="merge outputs/sft --output_dir outputs/merged",
    classes=(MergeArguments,),
    work=work,
)
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
