"""Keep a run's logs, which may hold prompts and answers, out of public repositories on the hub."""

import os

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from transformers import TrainingArguments

from recipes.run.hub import public_repository_refusal
from recipes.run.retries import with_retries
from trainers.runtime.errors import RunFailure, describe_hub_error


def refuse_public_logs(args: TrainingArguments) -> None:
    """Raise `Refusal` if trackio's logs or TRL's logged completions would go to an existing public repository.

    These libraries create a new Space or dataset as private when told to, but write to an existing one even if it is
    public. `--hub_private_repo false` allows that.
    """
    if args.hub_private_repo is False:
        return

    space_id = args.trackio_space_id
    if not space_id and "trackio" in args.report_to:
        space_id = os.environ.get("TRACKIO_SPACE_ID")
    if space_id:
        _refuse_if_public(space_id, "space", "--trackio_space_id")

    completions_repo_id = getattr(args, "log_completions_hub_repo", None)  # Only some recipes have this setting.
    if completions_repo_id:
        _refuse_if_public(completions_repo_id, "dataset", "--log_completions_hub_repo")


def _refuse_if_public(repo_id: str, repo_type: str, flag: str) -> None:
    """Raise `Refusal` if the repository that `flag` names exists and is public."""
    try:
        if "/" not in repo_id:
            user_name = with_retries(HfApi().whoami)["name"]
            repo_id = f"{user_name}/{repo_id}"
        is_private = with_retries(HfApi().repo_info, repo_id, repo_type=repo_type).private
    except RepositoryNotFoundError:
        return
    except Exception as error:
        raise RunFailure(
            f"Can't check whether the hub repository {repo_id}, which would get this run's logs, is public: "
            f"{describe_hub_error(error)}."
        ) from None
    if not is_private:
        raise public_repository_refusal(repo_id, flag)
