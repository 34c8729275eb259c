"""Answer HTTP requests with trained models, through OpenAI's chat completions and through /predict."""

import importlib.util
from dataclasses import dataclass

from recipes.config.arguments import MAP_HELP, AskArguments
from recipes.config.command import Command
from recipes.config.values import setting
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.serving.settings import Limits, ListenArguments
from trainers.runtime.errors import Refusal


@dataclass
class ServeArguments(ListenArguments):
    model_name_or_path: list[str] | None = setting(
        None,
        "One or more models. Each is a hub id, or a folder with a model, an adapter or a run. A request names a folder "
        "by its last part. With --base_url, that server holds the weights, and a folder gives only the model's task.",
    )


@dataclass
class ServePromptArguments(AskArguments):
    label_column: str | None = setting(None, 'Pass "" to serve a classifier as a model that writes any text.')
    map: str | None = setting(None, f"For the rows that are sent to /predict. {MAP_HELP}")


def work(
    options: ServeArguments,
    limits: Limits,
    prompting: ServePromptArguments,
    labels: LabelArguments,
    inference: InferenceArguments,
    backend: ServerArguments,
) -> None:
    """Serve the models until a signal stops the command."""
    if not all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn")):
        raise Refusal(
            "`recipes serve` needs FastAPI and uvicorn, which are in this package's `serve` extra. In your clone of "
            'the repository, run: pip install -e ".[serve]"'
        )
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.serving.server import serve

    serve(options.model_name_or_path or [], options, limits, prompting, labels, inference, backend)


COMMAND = Command(
    usage="serve MODEL ...",
    summary=__doc__,
    example="serve outputs/tickets --port 8000",
    classes=(ServeArguments, Limits, ServePromptArguments, LabelArguments, InferenceArguments, ServerArguments),
    work=work,
    also_shown=(
        "min_probability", "choices", "system_prompt", "system_prompt_file", "max_new_tokens", "dtype", "base_url",
        "api_key_env", "max_queue",
    ),
)  # fmt: skip
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
