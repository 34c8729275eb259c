"""Push a run's model and checkpoints to the Hugging Face Hub: a fixed list of files, in one commit, from one process.

    publisher = Publisher(training_args, run_args, folder, earlier_state={})
    publisher.check(names_of_model_files)   # before training
    push_result(publisher, folder, state)   # after training

`upload_folder` isn't used, because it would split a large push into several commits, and can't put a checkpoint and the
model into the same commit.

A push is an ordinary commit, so everything that it replaces stays in the repository's history. It deletes a file only
if this run pushed that very file earlier. If someone else's file would be loaded with the new model, it is refused.
"""

import json
import re
import shlex
from collections.abc import Collection
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token

from callbacks.checkpoints import MANIFEST, checkpoint_step
from recipes.run.folder import RunFolder, RunState
from recipes.run.hub_files import FILES_THAT_STEER_LOADING, includes_weights, publishable_files, superseded_files
from recipes.run.public import SharingPolicy, redact_files
from recipes.run.retries import is_transient, with_retries
from recipes.run.weights import weights_problem
from recipes.storage.files import scratch
from recipes.task.privacy import withheld_text, withheld_text_of_model
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure, describe_hub_error, http_status

LAST_CHECKPOINT = "last-checkpoint"  # The folder in the repository that `--hub_strategy checkpoint` pushes to.


class HubSettings(Protocol):
    """The flags that say where to push. Both `TrainingArguments` and the `push` command's arguments have them."""

    hub_model_id: str | None
    hub_revision: str | None
    hub_private_repo: bool | None
    hub_token: str | None


class PrivacySettings(Protocol):
    """The flags that say which of the user's text may be pushed. None means that the flag wasn't given."""

    push_private_text: bool | None
    push_system_prompt: bool | None


class _Commit(NamedTuple):
    id: str
    leftover_files: list[str]  # An earlier model's files that weren't deleted, because this run didn't push them.


class Publisher:
    """Pushes one run's files to one repository, and records which files there are the run's own."""

    def __init__(
        self, args: HubSettings, privacy: PrivacySettings, folder: RunFolder, earlier_state: dict[str, Any]
    ) -> None:
        """Decide where to push and what may be shared, without contacting the hub.

        `earlier_state` is the `hub` entry that an earlier command stored in run_state.json, or {}. It supplies the
        settings that the flags leave open.
        """
        self.repo_id: str = args.hub_model_id or earlier_state.get("repo_id") or folder.path.resolve().name
        self.revision: str | None = args.hub_revision or earlier_state.get("revision")
        self.token: str | None = args.hub_token

        # A new repository is private by default. An existing public one is refused only if the user asked for privacy.
        self.private: bool = earlier_state.get("private", True)
        if args.hub_private_repo is not None:
            self.private = args.hub_private_repo
        self.must_be_private = self.private and bool(args.hub_private_repo or earlier_state.get("must_be_private"))

        self._text_permissions = _text_permissions(privacy, folder, earlier_state)
        self._api = HfApi(token=self.token)
        self._folder = folder
        self._pushed_files: dict[str, str] = earlier_state.get("pushed_files", {})  # Each name has its git blob id.

    @property
    def hub_state(self) -> dict[str, Any]:
        """The `hub` entry of run_state.json: where the run pushes, what it has pushed, and which text it withholds."""
        return {
            "repo_id": self.repo_id,
            "revision": self.revision,
            "pushed_files": self._pushed_files,
            "private": self.private,
            "must_be_private": self.must_be_private,
            **withheld_text(self._text_permissions),
        }

    def check_can_push(self, model_files: Collection[str]) -> None:
        """Raise an error unless a model with these file names can be pushed. Warn if the repository is public.

        This checks the login and write access, and creates the repository and the branch if they don't exist.
        """
        if not (self.token or get_token()):
            raise Refusal(
                "Pushing to the hub needs a login. Run `hf auth login`, or set HF_TOKEN to a token with write access."
            )
        try:
            repository = with_retries(self._api.create_repo, self.repo_id, private=self.private, exist_ok=True)
            self.repo_id = repository.repo_id  # This includes the owner, which the user may have omitted.
            with_retries(self._api.auth_check, self.repo_id, write=True)
            policy = self._sharing_policy()
            self._create_branch_if_missing(self.revision)
            existing_files = with_retries(self._blob_ids_at, self.revision)
            self._refuse_files_of_another_model(existing_files, model_files)
        except Refusal:
            raise
        except Exception as error:
            raise self._access_error(error) from None

        if policy.is_public:
            warning = f"The hub repository {self.repo_id} is public."
            if not policy.shares_private_text:
                warning += (
                    " Your prompts, data rows and local file names are removed from what is pushed. To include them, "
                    "pass --push_private_text true."
                )
            notice(warning)

    def push(self, files: dict[str, Path], message: str, branch: str | None = None) -> list[str]:
        """Upload `files` in one commit, and return the names of an earlier model's files that remain beside them.

        `files` maps each path in the repository to a local file. Text that may not be shared is removed from the
        uploaded copies. `branch` is for a push to another branch than the run's own.
        """
        if not includes_weights(files):
            # A checkpoint may have its weights only as shards. Its config must not go to the top of the repository,
            # where it would be loaded with the earlier weights.
            files = {name: path for name, path in files.items() if "/" in name}
        if not files:
            return []

        try:
            with scratch(self._folder.upload) as scratch_folder:
                uploads = redact_files(files, scratch_folder, self._sharing_policy(), self.repo_id)
                commit = with_retries(self._commit, uploads, message, branch)
        except Exception as error:
            raise RunFailure(f"The push to {self.repo_id} on the hub failed: {self._error_reason(error)}.") from None

        if not branch:
            self._record_pushed_files(uploads, commit.id)
        return commit.leftover_files

    def fetch_checkpoint(self, destination: Path) -> Path | None:
        """Download the repository's newest checkpoint into `destination`. Return its folder, or None if it has none."""
        try:
            names = with_retries(self._api.list_repo_files, self.repo_id, revision=self.revision)
            checkpoint = _newest_checkpoint_folder(names)
            if checkpoint is None:
                return None

            # The folder may also hold leftovers of an earlier checkpoint, so only the manifest's files are fetched.
            self._download([f"{checkpoint}/{MANIFEST}"], destination)
            listed_names = _files_listed_in(destination / checkpoint / MANIFEST)
            if listed_names:
                self._download([f"{checkpoint}/{name}" for name in listed_names], destination)
        except Exception as error:
            raise RunFailure(
                f"Can't look for a checkpoint to resume from in the hub repository {self.repo_id}: "
                f"{self._error_reason(error)}. Run the same command again."
            ) from None
        return destination / checkpoint

    def _commit(self, uploads: dict[str, Path], message: str, branch: str | None) -> _Commit:
        """Make one commit that adds `uploads`, and deletes the files that they supersede if this run pushed those."""
        revision = branch or self.revision
        self._create_branch_if_missing(branch)
        existing_files = self._blob_ids_at(revision)
        if includes_weights(uploads):
            self._refuse_files_of_another_model(existing_files, uploads)

        operations: list[CommitOperation] = [CommitOperationAdd(name, path) for name, path in uploads.items()]
        leftover_files = []
        for name in superseded_files(existing_files, uploads):
            if self._was_pushed_by_this_run(name, existing_files[name]):
                operations.append(CommitOperationDelete(name))
            elif "/" not in name:
                leftover_files.append(name)

        commit = self._api.create_commit(self.repo_id, operations, commit_message=message, revision=revision)
        return _Commit(commit.oid, leftover_files)

    def _blob_ids_at(self, revision: str | None) -> dict[str, str]:
        """Return the git blob id of each file in a revision of the repository, by the file's path."""
        entries = self._api.list_repo_tree(self.repo_id, revision=revision, recursive=True)
        return {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}

    def _was_pushed_by_this_run(self, name: str, blob_id: str) -> bool:
        """Return whether this run pushed the file, and nobody has changed its content in the repository since."""
        return self._pushed_files.get(name) == blob_id

    def _record_pushed_files(self, names: Collection[str], commit_id: str) -> None:
        """Record in run_state.json that this run pushed these files of a commit, so a later push may delete them."""
        try:
            blob_ids = self._blob_ids_at(commit_id)
        except Exception:
            return  # The push itself has succeeded. Without the record, these files are just never deleted.

        self._pushed_files = {
            name: blob_id
            for name, blob_id in blob_ids.items()
            if name in names or self._was_pushed_by_this_run(name, blob_id)
        }
        self._folder.update_state(hub=self.hub_state)

    def _refuse_files_of_another_model(self, existing_files: dict[str, str], model_files: Collection[str]) -> None:
        """Raise `Refusal` if the repository has someone else's files that would be loaded with the new model.

        `existing_files` has the blob id of each file in the repository, and `model_files` the names to be pushed.
        """
        conflicts = []
        for name in FILES_THAT_STEER_LOADING:
            is_not_overwritten = name in existing_files and name not in model_files
            if is_not_overwritten and not self._was_pushed_by_this_run(name, existing_files[name]):
                conflicts.append(name)
        if not conflicts:
            return

        delete_command = f"hf repos delete-files {self.repo_id} {' '.join(conflicts)}"
        if self.revision:
            delete_command += f" --revision {self.revision}"
        raise Refusal(
            f"The hub repository {self.repo_id} has files of another model that would be loaded together with this "
            f"one: {', '.join(conflicts)}. Choose another --hub_model_id, or delete them with `{delete_command}`."
        )

    def _sharing_policy(self) -> SharingPolicy:
        """Ask the hub whether the repository is public, and return which of the user's text may be pushed to it.

        This is called before each push, because a repository can be made public at any time.
        """
        is_public = not with_retries(self._api.repo_info, self.repo_id).private
        if is_public and self.must_be_private:
            raise public_repository_refusal(self.repo_id, "--hub_model_id")

        shares_private_text = self._text_permissions.get("private_text", not is_public)
        shares_system_prompt = self._text_permissions.get("system_prompt", shares_private_text)
        return SharingPolicy(is_public, shares_private_text, shares_system_prompt)

    def _download(self, names: list[str], destination: Path) -> None:
        """Download the repository's files that match `names` into `destination`, retrying if the hub fails."""
        with_retries(
            self._api.snapshot_download,
            self.repo_id,
            local_dir=destination,
            revision=self.revision,
            allow_patterns=names,
        )

    def _create_branch_if_missing(self, branch: str | None) -> None:
        if branch and branch != "main":
            with_retries(self._api.create_branch, self.repo_id, branch=branch, exist_ok=True)

    def _access_error(self, error: Exception) -> Refusal | RunFailure:
        """Return the error for a failed check of the repository: `RunFailure` if it is transient, else `Refusal`."""
        status = http_status(error)
        if status == HTTPStatus.UNAUTHORIZED:
            remedy = "The hub did not accept the token. Run `hf auth login`, or set HF_TOKEN to a valid token."
        elif status == HTTPStatus.FORBIDDEN:
            remedy = "Use a token with write access to that repository, or choose another --hub_model_id."
        else:
            remedy = "Check --hub_model_id and --hub_revision, or try again later."

        message = f"Can't push to the hub repository {self.repo_id}: {self._error_reason(error)}. {remedy}"
        return RunFailure(message) if is_transient(error) else Refusal(message)

    def _error_reason(self, error: Exception) -> str:
        """Return why a request to the hub failed, as part of a message, with the access token masked."""
        if isinstance(error, json.JSONDecodeError):
            return "the hub sent an error page"
        reason = describe_hub_error(error)
        token = self.token or get_token()
        return reason.replace(token, "***") if token else reason


def push_result(publisher: Publisher, folder: RunFolder, state: RunState, message: str = "") -> None:
    """Push a finished run's model, record the push in its state, and warn of what may confuse those who download it."""
    problem = weights_problem(folder.path)
    if problem:
        raise Refusal(
            f"Can't push the model in {folder.path}, because {problem}. Run its training command again, which will "
            "save the weights again."
        )

    files = publishable_files(folder.path, state.results)
    try:
        leftover_files = publisher.push(files, message or f"Train for {state.steps} steps")
    except RunFailure as error:
        raise RunFailure(pending_upload_message(error, folder)) from None
    folder.update_state(hub=publisher.hub_state, pushed_to=[publisher.repo_id, publisher.revision])

    branch = f", branch {publisher.revision}" if publisher.revision else ""
    say(f"Pushed to {publisher.repo_id}{branch}")
    if leftover_files:
        notice(
            f"The hub repository {publisher.repo_id} still has files of an earlier model: {', '.join(leftover_files)}. "
            "They weren't deleted, because this run didn't push them."
        )
    if "adapter_config.json" in state.results:
        _warn_if_base_model_is_local(folder.path / "adapter_config.json")


def pending_upload_message(error: Exception, folder: RunFolder) -> str:
    """Return the message of a failed push, followed by the command that pushes the saved model later."""
    command = f"python -m recipes.push {shlex.quote(str(folder.path))}"
    return f"{error}\nThe trained model is saved in {folder.path}. To try the push again, run:\n  {command}"


def hub_state_for_any_repository(hub_state: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a run's stored `hub` state that applies to its later pushes, to whichever repository.

    That is which text the user has withheld, and which files the run has pushed.
    """
    return withheld_text(hub_state) | {"pushed_files": hub_state.get("pushed_files", {})}


def public_repository_refusal(repo_id: str, flag: str) -> Refusal:
    return Refusal(
        f"The hub repository {repo_id} already exists and is public, but this run may write only to a private one. "
        f"Make it private, choose another {flag}, or pass --hub_private_repo false to allow a public one."
    )


def _text_permissions(privacy: PrivacySettings, folder: RunFolder, earlier_state: dict[str, Any]) -> dict[str, bool]:
    """Return whether the user allows "private_text" and "system_prompt" to be pushed. A kind is absent if undecided.

    This command's flags decide first. Without a flag, text stays withheld if the run's state or the model's recipe.json
    says that it was withheld before.
    """
    permissions = withheld_text(earlier_state) | withheld_text_of_model(folder.path)
    if privacy.push_private_text is not None:
        permissions["private_text"] = privacy.push_private_text
    if privacy.push_system_prompt is not None:
        permissions["system_prompt"] = privacy.push_system_prompt
    return permissions


def _newest_checkpoint_folder(repository_files: list[str]) -> str | None:
    """Return last-checkpoint if it has a manifest, or else the highest checkpoint-N that has one, or else None."""
    folders = [name.partition("/")[0] for name in repository_files if name.endswith(f"/{MANIFEST}")]
    if LAST_CHECKPOINT in folders:
        return LAST_CHECKPOINT
    numbered_folders = [name for name in folders if re.fullmatch(r"checkpoint-\d+", name)]
    return max(numbered_folders, key=lambda name: checkpoint_step(Path(name)), default=None)


def _files_listed_in(manifest_path: Path) -> list[str]:
    """Return the names of the files that a checkpoint's manifest lists, or [] if the manifest is damaged."""
    try:
        return list(json.loads(manifest_path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        return []


def _warn_if_base_model_is_local(adapter_config_path: Path) -> None:
    base_model = json.loads(adapter_config_path.read_bytes()).get("base_model_name_or_path")
    if base_model and Path(base_model).is_absolute():
        notice(
            "The push succeeded. But other people can't load the pushed adapter, because its base model is the local "
            f"folder {base_model}. To share a complete model, make one with `recipes merge`, and upload its folder "
            "with `recipes push`."
        )
