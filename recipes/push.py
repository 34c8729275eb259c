"""Upload a finished run or a merged model to the Hugging Face Hub, or retry a run's upload that failed."""

from dataclasses import dataclass

from recipes.config.arguments import PUSH_PRIVATE_TEXT, PUSH_SYSTEM_PROMPT
from recipes.config.command import Command
from recipes.config.values import setting


@dataclass
class PushArguments:
    model_name_or_path: str = setting("", "The folder of a finished run, or a folder that `recipes merge` wrote.")
    hub_model_id: str | None = setting(
        None,
        "The repository to upload to, such as me/my-model. The default is the run's own --hub_model_id if it has one, "
        "or else the folder's name.",
    )
    hub_revision: str | None = setting(None, "The branch of the repository to upload to.")
    hub_private_repo: bool | None = setting(
        None,
        "By default, a new repository is created as private. Pass false to create it as public. Pass true to also "
        "refuse to upload to an existing repository that is public.",
    )
    hub_token: str | None = setting(
        None, "A Hugging Face token with write access. The default is $HF_TOKEN, or else the token of `hf auth login`."
    )
    push_private_text: bool | None = setting(None, PUSH_PRIVATE_TEXT)
    push_system_prompt: bool | None = setting(None, PUSH_SYSTEM_PROMPT)


def work(options: PushArguments) -> None:
    """Upload the run or the merged model."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for PyTorch.
    from recipes.tools.push import push

    push(options)


COMMAND = Command(
    usage="push RUN",
    summary=__doc__,
    example="push outputs/sft --hub_model_id me/my-model",
    classes=(PushArguments,),
    work=work,
)
main = COMMAND.main

if __name__ == "__main__":
    main()
