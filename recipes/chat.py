"""Chat with a model in the terminal. Type /reset to clear the history, and /exit or Ctrl-D to quit."""

from dataclasses import dataclass

from recipes.config.arguments import PromptArguments
from recipes.config.command import Command
from recipes.config.values import setting
from recipes.inference.settings import TEMPERATURE_HELP, InferenceArguments, LabelArguments


@dataclass
class ChatArguments:
    model_name_or_path: str = setting(
        "",
        "A hub id, or a folder with a model, an adapter, a run or a checkpoint. The model is prompted in the format "
        "that it was trained in.",
    )
    temperature: float = setting(0.0, TEMPERATURE_HELP)
    max_tool_calling_iterations: int = setting(
        5, "The maximum number of rounds of tool calls that are run for one of your messages (default: 5).", "positive"
    )


def work(
    options: ChatArguments, prompting: PromptArguments, labels: LabelArguments, inference: InferenceArguments
) -> None:
    """Chat with the model until the user quits."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.tools.chat import chat

    chat(options, prompting, labels, inference)


COMMAND = Command(
    usage="chat MODEL",
    summary=__doc__,
    example="chat outputs/sft",
    classes=(ChatArguments, PromptArguments, LabelArguments, InferenceArguments),
    work=work,
    also_shown=(
        "system_prompt", "system_prompt_file", "tools", "chat_template", "chat_template_kwargs", "max_new_tokens",
        "dtype",
    ),
)  # fmt: skip
main = COMMAND.main

if __name__ == "__main__":
    main()
