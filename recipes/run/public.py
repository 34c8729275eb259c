"""The copies of our files that go to the hub.

                               private repository       public repository
local paths                    their last part          left out
system prompt, template        as they are              left out
sampled prompts and answers    as they are              left out
train rows' fingerprints       left out                 left out
"""

import hashlib
import json
import pickle
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCard

from callbacks.checkpoints import MANIFEST
from recipes.storage.files import FINGERPRINTS_FILE, RECORD_FILE
from trainers.models.source import LOCAL_BASE
from trainers.runtime.files import checksum

_CONFIGS = ("config.json", "tokenizer_config.json", "generation_config.json")
_FSDP_INDEX = ".metadata"
# All else in a public copy is left out or hidden, so that a setting that is added later is too.
_PUBLIC_RECORD = (
    "format_version", "release", "recipe", "prompt_format", "max_length", "thinking_kwargs", "template_date",
    "held_out_seed", "uses_tools", "base", "base_weights",
)  # fmt: skip
_PUBLIC_IDENTITY = ("train data", "--dtype", "--template_date")  # a run is planned by these
_PUBLIC_FLAG = re.compile(r"--(dtype|optim|attn_implementation|lora_\w+|bnb_\w+|\w+_(type|strategy|mode))")
_NUMBER_OR_SWITCH = re.compile(r"-?[\d.]+(e-?\d+)?|true|false")


class Shared(NamedTuple):
    """What may go to a repository."""

    is_public: bool
    private_text: bool
    system_prompt: bool


def hidden(value: Any) -> Any:
    """A text's hash, which still shows whether it has changed."""
    if not isinstance(value, str | list | dict):
        return value
    return "hidden:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and _leads_outside(value) else value


def _leads_outside(text: str) -> bool:
    """Of the working directory. "/no_think" is no path."""
    if re.match(r"~/|\.\./|[A-Za-z]:\\|\\\\", text):
        return True
    top = re.match(r"/[\w.@ -]{1,100}/", text)
    return top is not None and Path(top[0]).is_dir()


def copies_to_push(files: dict[str, Path], scratch: Path, shared: Shared, repo_id: str) -> dict[str, Path]:
    """`files` by their names on the hub, with copies in `scratch` for those that hold more than may be shared."""
    has_prompts = shared.private_text and shared.system_prompt
    kept_back = (FINGERPRINTS_FILE,) if has_prompts else (FINGERPRINTS_FILE, "rollouts_")
    copies = {name: path for name, path in files.items() if not path.name.startswith(kept_back)}
    # A manifest comes last, because it gives the sizes and checksums of the copies.
    for name, path in sorted(copies.items(), key=lambda item: item[1].name == MANIFEST):
        if path.name == "README.md":
            content = _card(path.read_text(encoding="utf-8", errors="replace"), shared, repo_id).encode()
        elif path.name == _FSDP_INDEX:  # this process has just written it
            index = pickle.loads(path.read_bytes())
            index.storage_meta.checkpoint_id = None
            content = pickle.dumps(index)
        elif path.name in (RECORD_FILE, MANIFEST, "trainer_state.json", "adapter_config.json", *_CONFIGS):
            stored = json.loads(path.read_bytes())
            changed = (
                _manifest(stored, name, path, copies, shared)
                if path.name == MANIFEST
                else _json(stored, path.name, shared)
            )
            if changed == stored:
                continue
            content = json.dumps(changed, indent=2).encode()
        else:
            continue
        copies[name] = scratch / name
        copies[name].parent.mkdir(parents=True, exist_ok=True)
        copies[name].write_bytes(content)
    return copies


def _json(stored: dict[str, Any], name: str, shared: Shared) -> dict[str, Any]:
    if name == RECORD_FILE:
        return _record(stored, shared)
    if name == "adapter_config.json":
        is_local = Path(stored.get("base_model_name_or_path") or "").is_absolute()
        return stored | {"base_model_name_or_path": LOCAL_BASE} if is_local and not shared.private_text else stored
    # A config's other text may be tokens.
    paths = {
        key: value
        for key, value in stored.items()
        if key.endswith(("_path", "_file", "_checkpoint")) and isinstance(value, str)
    }
    if shared.private_text or name not in _CONFIGS:
        return stored | without_folders(paths) | {key: Path(paths[key]).name for key in paths if "checkpoint" in key}
    return {key: value for key, value in stored.items() if key not in paths}


def _record(stored: dict[str, Any], shared: Shared) -> dict[str, Any]:
    if shared.private_text:
        record = without_folders(stored) | {key: stored[key] for key in stored.keys() & {"prompt_template", "labels"}}
    else:
        # A further model, such as the reference, has a revision only if it is on the hub.
        on_hub = tuple(
            key.removesuffix("_revision") for key, value in stored.items() if key.endswith("_revision") and value
        )
        record = {key: value for key, value in stored.items() if key in _PUBLIC_RECORD or key.startswith(on_hub)}
        switches = {
            name: value for name, value in stored.get("chat_template_kwargs", {}).items() if hidden(value) == value
        }
        record |= {"chat_template_kwargs": switches} if switches else {}
    record.pop("system_prompt", None)
    return record | {key: stored[key] for key in stored.keys() & {"system_prompt"} if shared.system_prompt}


def _manifest(stored: dict[str, Any], name: str, path: Path, copies: dict[str, Path], shared: Shared) -> dict[str, Any]:
    listing = without_folders(stored)
    for file in stored["files"]:
        copy = copies.get(f"{Path(name).parent.as_posix()}/{file}")
        if copy is None:
            del listing["files"][file], listing["checksums"][file]
        elif copy != path.parent / file:
            listing["files"][file], listing["checksums"][file] = copy.stat().st_size, checksum(copy)
    if shared.private_text:
        return listing
    listing["identity"] = {
        key: value if key in _PUBLIC_IDENTITY else hidden(value) for key, value in stored["identity"].items()
    }
    listing["trackers"] = {key: value for key, value in stored.get("trackers", {}).items() if key != "trackio"}
    if "stream" in listing:  # its report names files and columns, and quotes rows
        tally = listing["stream"]["tally"]
        tally |= {"notes": [], "first_bad_row": "", "shapes": {}, "answers": None}
        for part in ("dropped", "cut", "left_out", "adapted"):
            tally[part] = {
                reason: rows | {"examples": ["an earlier row"]} for reason, rows in tally.get(part, {}).items()
            }
    return listing


def _card(text: str, shared: Shared, repo_id: str) -> str:
    """By the lines that card_template.md writes, so that what the user has added stays."""
    text = text.replace("\r\n", "\n")
    if not shared.system_prompt:
        text = re.sub(r"(?m)^system_prompt = .*$", 'system_prompt = "..."  # not published', text)
    if shared.private_text:
        return text
    metadata = ModelCard(text, ignore_metadata_errors=True).data
    on_hub = [metadata.get("base_model"), *(metadata.get("datasets") or ())]

    def source(match: re.Match) -> str:
        return match[0] if match[2].strip("` ").partition(" (")[0] in on_hub else f"{match[1]}(not published)"

    def command(match: re.Match) -> str:
        lines = []
        for word in shlex.split(match[3].replace(" \\\n", " ")):
            if re.fullmatch(r"--\w+", word):
                lines.append([word])
            elif lines:
                is_plain = word in on_hub or _PUBLIC_FLAG.fullmatch(lines[-1][0]) or _NUMBER_OR_SWITCH.fullmatch(word)
                lines[-1].append(shlex.quote(word) if is_plain else "...")
        return match[1] + " \\\n  ".join([match[2], *map(" ".join, lines)]) + "\n"

    text = re.sub(
        r"(?ms)^(`{3,}bash\n)((?:recipes|torchrun|python) [^\n]*?) \\\n  (--.*?)\n(?=`{3,}\n\nLocal files)",
        command,
        text,
    )
    text = re.sub(r"(?m)^# (`.*`|Its prompts were written as: .*)\n", "", text)
    text = re.sub(r"(?m)^name = .*(?=  # the hub id)", f'name = "{repo_id}"', text)
    text = re.sub(r"(starting from [a-z ]+ )(`.*`)", source, text)
    text = re.sub(r"(?m)^(\| (?:train|eval) \| )(`.*`)", source, text)
    return re.sub(
        r", \*\*\{.*\}(?=\)\.to)",
        lambda match: match[0] if ": '" not in match[0] and ': "' not in match[0] else "",
        text,
    )
