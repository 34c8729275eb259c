"""Remove the user's private text from the copies of a run's files that are pushed to the hub.

By default, a repository gets:

                                      if it is private     if it is public
    local paths                       their last part      nothing
    system prompt, prompt template    all                  nothing
    sampled prompts and answers       all                  nothing
    fingerprints of the train rows    nothing              nothing

--push_private_text and --push_system_prompt override that. The local files are never changed.
"""

import hashlib
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from callbacks.checkpoints import MANIFEST
from recipes.run.public_card import redact_card
from recipes.storage.files import FINGERPRINTS_FILE, RECORD_FILE
from recipes.storage.local_paths import with_paths_shortened
from trainers.models.source import LOCAL_BASE_PLACEHOLDER
from trainers.runtime.files import checksum

_MODEL_CONFIGS = ("config.json", "tokenizer_config.json", "generation_config.json")
_REDACTED_JSON_FILES = (RECORD_FILE, MANIFEST, "trainer_state.json", "adapter_config.json", *_MODEL_CONFIGS)
_FSDP_INDEX_FILE = ".metadata"
_SAMPLED_ANSWERS_PREFIX = "rollouts_"  # A checkpoint's files with this prefix hold prompts and answers, as tokens.

# These two list what is public. Everything else is removed or hashed, so a setting that is added later is private too.
_PUBLIC_RECORD_KEYS = (
    "format_version", "release", "recipe", "prompt_format", "max_length", "thinking_kwargs", "template_date",
    "held_out_seed", "uses_tools", "base", "base_weights",
)  # fmt: skip
# These are never paths, even if they look like one.
_RECORD_KEYS_WITHOUT_PATHS = ("prompt_template", "labels", "tools", "end_tokens")
_PUBLIC_IDENTITY_KEYS = ("train data", "--dtype", "--template_date")  # Planning a resumed run needs their real values.


class SharingPolicy(NamedTuple):
    """Which of the user's text may be pushed to a repository."""

    is_public: bool
    shares_private_text: bool  # The prompt template, column names, labels, sampled answers and names of local files.
    shares_system_prompt: bool


def redact_files(files: dict[str, Path], scratch: Path, policy: SharingPolicy, repo_id: str) -> dict[str, Path]:
    """Return the files to upload in place of `files`. Both map a path in the repository to a local file.

    A file that may not be shared at all is omitted. A file that has some text that may not be shared is replaced by a
    copy without that text, which is written to the folder `scratch`.
    """
    withheld_prefixes: tuple[str, ...] = (FINGERPRINTS_FILE,)
    if not (policy.shares_private_text and policy.shares_system_prompt):
        withheld_prefixes += (_SAMPLED_ANSWERS_PREFIX,)
    uploads = {name: path for name, path in files.items() if not path.name.startswith(withheld_prefixes)}

    # Manifests come last, because they must list the sizes and checksums of the other files' redacted copies.
    for name in sorted(uploads, key=lambda name: files[name].name == MANIFEST):
        content = _redacted_content(name, uploads, policy, repo_id)
        if content is not None:
            redacted_copy = scratch / name
            redacted_copy.parent.mkdir(parents=True, exist_ok=True)
            redacted_copy.write_bytes(content)
            uploads[name] = redacted_copy
    return uploads


def hashed_if_text(value: object) -> object:
    """Return a hash in place of a string, list or dict, and any other JSON value unchanged.

    The hash keeps the text private, and still shows whether it has changed when a run is resumed.
    """
    if not _may_hold_text(value):
        return value
    serialized = json.dumps(value, sort_keys=True).encode()
    return "hidden:" + hashlib.sha256(serialized).hexdigest()[:16]


def _may_hold_text(value: object) -> bool:
    return isinstance(value, str | list | dict)


def _redacted_content(name: str, uploads: dict[str, Path], policy: SharingPolicy, repo_id: str) -> bytes | None:
    """Return the bytes to upload for the file `uploads[name]`, or None if that file can be uploaded unchanged."""
    path = uploads[name]
    if path.name == "README.md":
        card = path.read_text(encoding="utf-8", errors="replace")
        return redact_card(card, repo_id, policy.shares_private_text, policy.shares_system_prompt).encode()
    if path.name == _FSDP_INDEX_FILE:
        return _fsdp_index_without_local_path(path)
    if path.name not in _REDACTED_JSON_FILES:
        return None

    original = json.loads(path.read_bytes())
    if path.name == MANIFEST:
        redacted = _redact_manifest(original, name, uploads, policy)
    elif path.name == RECORD_FILE:
        redacted = _redact_training_record(original, policy)
    elif path.name == "adapter_config.json":
        redacted = _redact_adapter_config(original, policy)
    else:
        redacted = _redact_path_entries(original, path.name, policy)

    if redacted == original:
        return None
    return json.dumps(redacted, indent=2).encode()


def _fsdp_index_without_local_path(path: Path) -> bytes:
    """Return the pickled index of a sharded FSDP checkpoint, without the local folder that it was saved to."""
    index = pickle.loads(path.read_bytes())  # Unpickling is safe here, because this process has just written the file.
    index.storage_meta.checkpoint_id = None
    return pickle.dumps(index)


def _redact_adapter_config(config: dict[str, Any], policy: SharingPolicy) -> dict[str, Any]:
    """Return adapter_config.json with a placeholder for a local base model's path, unless private text is shared."""
    has_local_base = Path(config.get("base_model_name_or_path") or "").is_absolute()
    if has_local_base and not policy.shares_private_text:
        return config | {"base_model_name_or_path": LOCAL_BASE_PLACEHOLDER}
    return config


def _redact_path_entries(content: dict[str, Any], file_name: str, policy: SharingPolicy) -> dict[str, Any]:
    """Return a model's config or trainer_state.json with the entries that hold local paths shortened or removed.

    They are removed from a config if private text isn't shared, and otherwise shortened to their last part.
    """
    # Paths are recognised by their keys, because other text in a config may be a token that only looks like a path.
    paths = {
        key: value
        for key, value in content.items()
        if key.endswith(("_path", "_file", "_checkpoint")) and isinstance(value, str)
    }
    if file_name in _MODEL_CONFIGS and not policy.shares_private_text:
        return {key: value for key, value in content.items() if key not in paths}

    redacted = dict(content)
    for key, path in paths.items():
        # A checkpoint's path names the output folder, so it is shortened even if it is inside the working directory.
        redacted[key] = Path(path).name if "checkpoint" in key else with_paths_shortened(path)
    return redacted


def _redact_training_record(record: dict[str, Any], policy: SharingPolicy) -> dict[str, Any]:
    """Return recipe.json with only the entries that the policy allows to be shared."""
    if policy.shares_private_text:
        redacted = with_paths_shortened(record)
        for key in _RECORD_KEYS_WITHOUT_PATHS:
            if key in record:
                redacted[key] = record[key]
    else:
        redacted = _public_record_entries(record)

    redacted.pop("system_prompt", None)
    if policy.shares_system_prompt and "system_prompt" in record:
        redacted["system_prompt"] = record["system_prompt"]
    return redacted


def _public_record_entries(record: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of recipe.json that have none of the user's text and no names of local files."""
    # A further model, such as the reference, has the entries ROLE, ROLE_revision and ROLE_weights. They are public if
    # the model is on the hub, and only such a model has a revision.
    roles_on_hub = tuple(
        key.removesuffix("_revision") for key, value in record.items() if key.endswith("_revision") and value
    )
    public = {key: value for key, value in record.items() if key in _PUBLIC_RECORD_KEYS or key.startswith(roles_on_hub)}

    template_kwargs = record.get("chat_template_kwargs", {})
    kwargs_without_text = {name: value for name, value in template_kwargs.items() if not _may_hold_text(value)}
    if kwargs_without_text:
        public["chat_template_kwargs"] = kwargs_without_text
    return public


def _redact_manifest(
    manifest: dict[str, Any], name: str, uploads: dict[str, Path], policy: SharingPolicy
) -> dict[str, Any]:
    """Return a checkpoint's manifest as it is pushed: without private text, and describing the uploaded files.

    `name` is the manifest's own path in the repository. `uploads` has the local file to upload for each such path.
    """
    redacted = with_paths_shortened(manifest)

    local_folder = uploads[name].parent
    folder_on_hub = Path(name).parent.as_posix()
    for file_name in manifest["files"]:
        upload = uploads.get(f"{folder_on_hub}/{file_name}")
        if upload is None:  # The file is withheld.
            del redacted["files"][file_name]
            del redacted["checksums"][file_name]
        elif upload != local_folder / file_name:  # The file is replaced by a redacted copy.
            redacted["files"][file_name] = upload.stat().st_size
            redacted["checksums"][file_name] = checksum(upload)
    if policy.shares_private_text:
        return redacted

    redacted["identity"] = {
        key: value if key in _PUBLIC_IDENTITY_KEYS else hashed_if_text(value)
        for key, value in manifest["identity"].items()
    }
    # A run's id in trackio is its name, which comes from --run_name or from the output folder.
    tracker_ids = manifest.get("trackers", {})
    redacted["trackers"] = {tracker: run_id for tracker, run_id in tracker_ids.items() if tracker != "trackio"}
    if "stream" in redacted:
        _clear_text_from_stream_report(redacted["stream"]["tally"])
    return redacted


def _clear_text_from_stream_report(tally: dict[str, Any]) -> None:
    """Remove file names, column names and quoted rows from a stream's stored data report, in place. Counts are kept."""
    tally.update(notes=[], first_bad_row="", shapes={}, answers=None)
    for section in ("dropped", "cut", "left_out", "adapted"):
        entries = tally.get(section, {})
        tally[section] = {reason: entry | {"examples": ["an earlier row"]} for reason, entry in entries.items()}
