"""Publish a fixed list of files, in one commit, from one process.

`upload_folder` would split a large push into several commits, and can't put a checkpoint beside the model in one.

A push is an ordinary commit, so all that it replaces stays in the repository's history. It removes a file only if this
run pushed that very file earlier. Where someone else's file would be loaded with the new model, the push is refused.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from transformers import TrainingArguments

from callbacks.checkpoints import MANIFEST, checkpoint_step
from recipes.run.folder import RunFolder, RunState
from recipes.run.public import Shared, copies_to_push
from recipes.run.retries import is_transient, retried
from recipes.run.weights import weights_problem
from recipes.storage.files import RECORD_FILE, read_record, scratch
from trainers.models.towers import PROCESSOR_FILES
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure, http_status, hub_reason

LAST_CHECKPOINT = "last-checkpoint"
_MODEL_FILES = (
    "model*.safetensors", "model.safetensors.index.json", "config.json", "adapter_model.safetensors",
    "adapter_config.json", "generation_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", RECORD_FILE, "train_results.json", "eval_results.json", "all_results.json",
)  # fmt: skip
_PUBLISHED = (
    *_MODEL_FILES, *PROCESSOR_FILES, "tokenizer*", "*.model", "vocab.*", "modeling_*.py", "configuration_*.py",
    "tokenization_*.py", "README.md", "curves.png",
)  # fmt: skip
# A loader goes by these. One that is left from another model would have it load other weights, or another template.
_DECISIVE_FILES = (
    "adapter_config.json", "config.json", "model.safetensors", "model.safetensors.index.json", "chat_template.jinja",
)  # fmt: skip
# What a reader would take for part of the new model, or for its results.
_EARLIER_MODEL_FILES = (*_MODEL_FILES, "tokenizer.model", "vocab.json", "pytorch_model*.bin", "adapter_model.bin")
_KEPT_BACK = {"private_text": "text_is_private", "system_prompt": "system_prompt_is_private"}  # as in recipe.json


class Publisher:
    def __init__(self, args: Any, own: Any, folder: RunFolder, earlier: dict[str, Any]) -> None:
        """`args` has the `hub_` settings, and `own` the `push_` ones. What they leave open is as it was `earlier`."""
        self.repo_id: str = args.hub_model_id or earlier.get("repo_id") or folder.path.resolve().name
        self.revision: str | None = args.hub_revision or earlier.get("revision")
        self.private: bool = earlier.get("private", True) if args.hub_private_repo is None else args.hub_private_repo
        self.must_be_private = self.private and bool(args.hub_private_repo or earlier.get("must_be_private"))
        record = read_record(folder.path / RECORD_FILE)
        refused = kept_back(earlier) | {name: False for name, key in _KEPT_BACK.items() if record.get(key)}
        asked = {"private_text": own.push_private_text, "system_prompt": own.push_system_prompt}
        self._asked = refused | {name: value for name, value in asked.items() if value is not None}
        self.token: str | None = args.hub_token
        self._api, self._folder = HfApi(token=self.token), folder
        self._pushed_files: dict[str, str] = earlier.get("pushed_files", {})  # Each name has its git blob id.

    @property
    def target(self) -> dict[str, Any]:
        where = {"repo_id": self.repo_id, "revision": self.revision, "pushed_files": self._pushed_files}
        return where | {"private": self.private, "must_be_private": self.must_be_private} | kept_back(self._asked)

    def check(self, model_files: Collection[str]) -> None:
        """Make sure of the login, write access and the branch, and that a model with these files can be put there."""
        if not (self.token or get_token()):
            raise Refusal("Pushing needs a login. Run `hf auth login`, or set HF_TOKEN to a token with write access.")
        try:
            self.repo_id = retried(self._api.create_repo, self.repo_id, private=self.private, exist_ok=True).repo_id
            retried(self._api.auth_check, self.repo_id, write=True)
            shared = self._shared()
            self._ensure_branch(self.revision)
            self._refuse_other_model(retried(self._files_at, self.revision), model_files)
        except Refusal:
            raise
        except Exception as error:
            remedy = {
                401: "The token was not accepted: run `hf auth login`, or set HF_TOKEN.",
                403: "Use a token with write access to it, or another --hub_model_id.",
            }.get(http_status(error) or 0, "Check --hub_model_id and --hub_revision, or try again later.")
            kind = RunFailure if is_transient(error) else Refusal
            raise kind(f"Can't push to {self.repo_id}: {self._describe(error)}. {remedy}") from None
        if shared.is_public:
            left_out = "Your prompts, rows and local names stay off it; --push_private_text true includes them"
            notice(f"{self.repo_id} is public" + ("" if shared.private_text else f". {left_out}"))

    def push(self, files: dict[str, Path], message: str, branch: str | None = None) -> list[str]:
        """Make one commit, and return the names of an earlier model's files that stay beside the new ones.

        It removes the rest of a model or of a checkpoint's folder that `files` replaces, if this run pushed that.
        """
        revision = branch or self.revision
        has_weights = any(_matches(name, ["*model*.safetensors"]) for name in files)
        if not has_weights:  # as in a checkpoint of shards: its config would be read with the earlier weights
            files = {name: path for name, path in files.items() if "/" in name}
        if not files:
            return []
        folders = {name.partition("/")[0] for name in files if "/" in name}

        def is_superseded(name: str) -> bool:
            return name.partition("/")[0] in folders or (has_weights and _matches(name, _EARLIER_MODEL_FILES))

        def commit(copies: dict[str, Path]) -> tuple[str, list[str]]:
            self._ensure_branch(branch)
            present = self._files_at(revision)
            if has_weights:
                self._refuse_other_model(present, copies)
            superseded = [name for name in present if name not in copies and is_superseded(name)]
            own = [name for name in superseded if self._pushed_files.get(name) == present[name]]
            additions = [CommitOperationAdd(name, path) for name, path in copies.items()]
            operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, own)]
            made = self._api.create_commit(self.repo_id, operations, commit_message=message, revision=revision)
            return made.oid, [name for name in superseded if name not in own and "/" not in name]

        try:
            with scratch(self._folder.upload) as scratch_folder:
                copies = copies_to_push(files, scratch_folder, self._shared(), self.repo_id)
                commit_id, left_over = retried(commit, copies)
        except Exception as error:
            raise RunFailure(f"The push to {self.repo_id} failed: {self._describe(error)}.") from None
        if not branch:
            self._record_pushed(copies, commit_id)
        return left_over

    def _files_at(self, revision: str | None) -> dict[str, str]:
        """Return the git blob id of each file, by its name."""
        entries = self._api.list_repo_tree(self.repo_id, revision=revision, recursive=True)
        return {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}

    def _record_pushed(self, names: Collection[str], commit_id: str) -> None:
        """Note these files of a commit as this run's. Without the hub's listing they aren't, and are never removed."""
        try:
            present = self._files_at(commit_id)
        except Exception:
            return
        self._pushed_files = {
            name: blob_id
            for name, blob_id in present.items()
            if name in names or self._pushed_files.get(name) == blob_id
        }
        self._folder.update_state(hub=self.target)

    def _refuse_other_model(self, present: dict[str, str], model_files: Collection[str]) -> None:
        in_the_way = [
            name
            for name in _DECISIVE_FILES
            if name in present and name not in model_files and self._pushed_files.get(name) != present[name]
        ]
        if in_the_way:
            raise Refusal(
                f"{self.repo_id} holds another model's {', '.join(in_the_way)}, which would be loaded with this one. "
                "Choose another --hub_model_id, or remove what is in the way with "
                f"`hf repos delete-files {self.repo_id} {' '.join(in_the_way)}"
                + (f" --revision {self.revision}`." if self.revision else "`.")
            )

    def _shared(self) -> Shared:
        """Asked before each push, as a repository can be made public at any time."""
        is_public = not retried(self._api.repo_info, self.repo_id).private
        if is_public and self.must_be_private:
            raise Refusal(_is_public(self.repo_id, "--hub_model_id"))
        text = self._asked.get("private_text", not is_public)
        return Shared(is_public, text, self._asked.get("system_prompt", text))

    def fetch_checkpoint(self, destination: Path) -> Path | None:
        """Download the repository's newest checkpoint, if it has one."""
        try:
            names = retried(self._api.list_repo_files, self.repo_id, revision=self.revision)
            folders = [name.partition("/")[0] for name in names if name.endswith("/" + MANIFEST)]
            numbered = [name for name in folders if re.fullmatch(r"checkpoint-\d+", name)]
            newest = max(numbered, key=lambda name: checkpoint_step(Path(name)), default=None)
            if LAST_CHECKPOINT in folders:
                newest = LAST_CHECKPOINT
            if newest is None:
                return None
            # The folder may also hold what is left of an earlier checkpoint, so the manifest says what to fetch.
            self._download([f"{newest}/{MANIFEST}"], destination)
            listed = _listed_files(destination / newest / MANIFEST)
            if listed:
                self._download([f"{newest}/{name}" for name in listed], destination)
        except Exception as error:
            reason = self._describe(error)
            raise RunFailure(f"Can't look for a checkpoint in {self.repo_id}: {reason}. Try again.") from None
        return destination / newest

    def _download(self, names: list[str], destination: Path) -> None:
        options = {"revision": self.revision, "allow_patterns": names}
        retried(self._api.snapshot_download, self.repo_id, local_dir=destination, **options)

    def _ensure_branch(self, branch: str | None) -> None:
        if branch and branch != "main":
            retried(self._api.create_branch, self.repo_id, branch=branch, exist_ok=True)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, json.JSONDecodeError):
            return "the hub sent an error page"
        token = self.token or get_token()
        return hub_reason(error).replace(token, "***") if token else hub_reason(error)


def kept_back(target: dict[str, Any]) -> dict[str, bool]:
    """A refusal to push something is remembered. A permission is for one command."""
    return {name: False for name in _KEPT_BACK if target.get(name) is False}


def carried_over(target: dict[str, Any]) -> dict[str, Any]:
    """Return what holds for a run's later pushes, wherever they go: what it kept back, and the files that it pushed."""
    return kept_back(target) | {"pushed_files": target.get("pushed_files", {})}


def _listed_files(manifest: Path) -> list[str]:
    """Return the files that a checkpoint's manifest names, or none if it is damaged."""
    try:
        return list(json.loads(manifest.read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        return []


def refuse_public_logs(args: TrainingArguments) -> None:
    """The libraries make a new Space or data set private when told to, and write to a public one that exists."""
    space = args.trackio_space_id or ("trackio" in args.report_to and os.environ.get("TRACKIO_SPACE_ID"))
    completions = getattr(args, "log_completions_hub_repo", None)
    for name, kind, flag in (
        (space, "space", "--trackio_space_id"),
        (completions, "dataset", "--log_completions_hub_repo"),
    ):
        if not name or args.hub_private_repo is False:
            continue
        try:
            name = name if "/" in name else f"{retried(HfApi().whoami)['name']}/{name}"
            is_private = retried(HfApi().repo_info, name, repo_type=kind).private
        except RepositoryNotFoundError:
            continue
        except Exception as error:
            raise RunFailure(f"Can't ask the hub whether {name} is public: {hub_reason(error)}.") from None
        if not is_private:
            raise Refusal(_is_public(name, flag))


def _is_public(name: str, flag: str) -> str:
    return f"{name} exists, and is public. Make it private, choose another {flag}, or pass --hub_private_repo false."


def published(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Those of `names`, which a run itself wrote, that belong on the hub."""
    return {name: folder / name for name in names if _matches(name, _PUBLISHED) and (folder / name).is_file()}


def push_result(publisher: Publisher, folder: RunFolder, state: RunState, message: str = "") -> None:
    problem = weights_problem(folder.path)
    if problem:
        raise Refusal(f"In {folder.path} {problem}. Run its training command again, which saves them anew.")
    try:
        left_over = publisher.push(published(folder.path, state.results), message or f"Train for {state.steps} steps")
    except RunFailure as error:
        raise RunFailure(pending_upload_message(error, folder)) from None
    folder.update_state(hub=publisher.target, pushed_to=[publisher.repo_id, publisher.revision])
    say(f"Pushed to {publisher.repo_id}" + (f", branch {publisher.revision}" if publisher.revision else ""))
    if left_over:
        notice(f"{publisher.repo_id} still holds files that this run didn't push: {', '.join(left_over)}")
    if "adapter_config.json" in state.results:
        base = json.loads((folder.path / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
        if base and Path(base).is_absolute():
            notice(
                f"the adapter's base is the local folder {base}, which others don't have. To share a model that stands "
                "alone, make one with `recipes merge`, and `recipes push` its folder"
            )


def pending_upload_message(error: Exception, folder: RunFolder) -> str:
    command = f"python -m recipes.push {shlex.quote(str(folder.path))}"
    return f"{error}\nThe model is safe in {folder.path}. To finish the push:\n  {command}"


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)
