"""Convert a model or an adapter to GGUF for llama.cpp or Ollama, check it there, and score it beside the original."""

from dataclasses import dataclass
from typing import Literal

from recipes.config.command import Command
from recipes.config.values import setting
from recipes.inference.settings import MODEL_REVISION_HELP, TRUST_REMOTE_CODE_HELP
from recipes.scoring.settings import JUDGE
from trainers.runtime.errors import Refusal


@dataclass
class ExportArguments:
    model_name_or_path: str = setting("", "A hub id, or a folder with a model, an adapter, a run or a checkpoint.")
    output_dir: str | None = setting(None, "The folder for the exported files (default: outputs/export).")
    format: Literal["gguf", "ollama"] = setting(
        "gguf", "`gguf` (the default) writes a GGUF file for llama.cpp. `ollama` also writes a Modelfile beside it."
    )
    quantization: str = setting(
        "f16",
        "The type of the exported weights: f16 (the default), bf16, or a type that llama-quantize makes, such as q8_0 "
        "or q4_k_m.",
    )
    text_only: bool = setting(
        False,
        "Export a vision-language model without its projector, so that it takes only text. This is refused for a model "
        "that was fine-tuned on images.",
    )
    llama_cpp: str | None = setting(
        None, "The folder with llama.cpp's source code. The default is $LLAMA_CPP if that is set, or else ./llama.cpp."
    )
    system_prompt: str | None = setting(
        None,
        "The system prompt to build into the export, for requests that have none. The default is the one that the "
        'model was trained with. Pass "" for no system prompt.',
    )
    system_prompt_file: str | None = setting(None, "A text file that contains the system prompt.")
    chat_template_kwargs: dict | None = setting(
        None, "Arguments for the chat template, as JSON. They override the arguments that were used in training."
    )
    check: bool = setting(
        True,
        "Run the export in llama-server or Ollama, if that is installed, and compare its prompts and answers with "
        "those of transformers. Pass --check false to skip this.",
    )
    prompt: list[str] | None = setting(None, "Your own prompts for --check, which are added to the built-in ones.")
    tools: list[str] | None = setting(
        None, "Tools that --check offers the model with each --prompt: FILE.py, FILE.py:NAME or FILE.json."
    )
    max_new_tokens: int = setting(
        32, "The maximum number of tokens in each answer that --check compares (default: 32).", "positive"
    )
    score: bool | None = setting(
        None,
        "Score the export in llama-server on the run's held-out rows, beside the original model. By default, this is "
        "done unless --check is false.",
    )
    map: str | None = setting(None, "The --map function of the run's training, which --score needs to read its rows.")
    metrics: list[str] | None = setting(
        None,
        "The scorers for --score: any that `evaluate` takes, except the judge. By default, they are the built-in ones "
        "among the run's own --metrics, or else exact_match. A classifier is always scored by its accuracy.",
    )
    max_eval_samples: int = setting(200, "Score at most this many of the held-out rows (default: 200).", "positive")
    eval_max_new_tokens: int = setting(
        256, "The maximum number of tokens in each answer that is scored (default: 256).", "positive"
    )
    model_revision: str | None = setting(None, MODEL_REVISION_HELP)
    trust_remote_code: bool = setting(False, TRUST_REMOTE_CODE_HELP)

    def __post_init__(self) -> None:
        if self.metrics and not self.wants_scores:
            raise Refusal("--metrics has no effect, because the export isn't scored. Pass --score true, or remove it.")
        if JUDGE in (self.metrics or ()):
            raise Refusal(
                "`export` can't use the judge. Remove it from --metrics. To have the export judged, serve it, and run "
                "`recipes evaluate` with --base_url."
            )

    @property
    def wants_scores(self) -> bool:
        return self.check if self.score is None else self.score


def work(options: ExportArguments) -> None:
    """Export the model, and print the command that serves it."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.tools.export.conversion import export

    export(options)


COMMAND = Command(
    usage="export MODEL",
    summary=__doc__,
    example="export outputs/sft --format ollama --quantization q8_0 --llama_cpp llama.cpp",
    classes=(ExportArguments,),
    work=work,
)
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
