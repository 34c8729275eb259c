"""List and download the files of data sets on the Hugging Face Hub. Data that was read once can be read offline."""

import json
import re
from contextlib import suppress
from pathlib import Path

import xxhash
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from trainers.runtime.errors import Refusal, describe_hub_error, http_status
from trainers.runtime.files import FORMAT_VERSION, write_json

CACHE_NAME = "finetune-recipes"
DataFiles = str | list[str] | dict[str, str | list[str]] | None  # As `data_files` of `datasets.load_dataset`.

_HUB_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[^/]+)/(?P<path>.+)")
_HOW_TO_FILL_THE_CACHE = (
    "To download the data, run the same command once with access to the hub, with --dry_run and without --streaming."
)


def cache_folder(cache_dir: str | None) -> Path:
    """Return this package's cache folder, which is inside `cache_dir` or else inside the cache of `datasets`."""
    import datasets

    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser() / CACHE_NAME


def files_by_split(
    name: str, config: str | None, data_dir: str | None, data_files: DataFiles, cache_dir: str | None
) -> dict[str, list[str]]:
    """Return the files of each split of a hub data set, as addresses that include the commit.

    `name` may also be a local folder with a hub data set's layout. The result is cached for offline use, because
    `datasets` offline knows only the data sets that it has converted to Arrow itself.
    """
    import datasets

    cache_key = xxhash.xxh3_128_hexdigest(json.dumps([name, config, data_dir, data_files]).encode())
    cached_list = cache_folder(cache_dir) / f"{cache_key}.json"
    is_local_folder = Path(name).is_dir()
    if is_offline_mode() and not is_local_folder:
        try:
            return json.loads(cached_list.read_text())["splits"]
        except (OSError, ValueError):
            raise Refusal(
                f"{name} is not a local file or folder, and can't be looked up on the hub because HF_HUB_OFFLINE is "
                f"set. {_HOW_TO_FILL_THE_CACHE}"
            ) from None

    try:
        builder = datasets.load_dataset_builder(name, config, data_dir=data_dir, data_files=data_files)
        splits = {str(split): list(files) for split, files in builder.config.data_files.items()}
    except Exception as error:  # `datasets` has a different exception type for each way in which this can fail.
        reason = " ".join(str(error).splitlines()[:2])
        raise Refusal(
            f"{name} is not a local file or folder, and can't be opened as a hub data set: {reason}"
        ) from error

    with suppress(OSError):  # A read-only cache does no harm while the hub can be reached.
        cached_list.parent.mkdir(parents=True, exist_ok=True)
        write_json(cached_list, {"format_version": FORMAT_VERSION, "splits": splits})
    return splits


def path_to_read(file: str, download: bool, cache_dir: str | None) -> str:
    """Return the path or address from which to read `file`.

    For a hub file, that is its copy in the cache if `download` is set or the hub is offline, and otherwise its address,
    from which it is streamed. Any other file's path is returned unchanged.
    """
    address = _HUB_ADDRESS.fullmatch(file)
    if not address:
        return file
    repository, commit, path = address.groups()
    try:
        if download or is_offline_mode():
            return hf_hub_download(repository, path, revision=commit, repo_type="dataset", cache_dir=cache_dir)
        # This request only checks that the user has access to the file.
        get_hf_file_metadata(hf_hub_url(repository, path, revision=commit, repo_type="dataset"))
        return file
    except LocalEntryNotFoundError as error:
        raise Refusal(
            f"{display_name(file)} is not in the cache, and the hub can't be reached. {_HOW_TO_FILL_THE_CACHE}"
        ) from error
    except HfHubHTTPError as error:
        if http_status(error) in (401, 403):
            advice = "For a gated or private data set, request access on its page, and run `hf auth login`."
        else:
            advice = "Try again later."
        raise Refusal(f"Can't download {display_name(file)}: {describe_hub_error(error)}. {advice}") from error


def display_name(file: str) -> str:
    """Return what messages call a file: "owner/name/path" for a hub address, and otherwise the path itself."""
    address = _HUB_ADDRESS.fullmatch(file)
    if not address:
        return file
    return f"{address['repository']}/{address['path']}"
