"""Save the Hugging Face model folder that llama.cpp's converter turns into a GGUF file."""

import shutil
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from recipes.inference.local import LocalModel
from recipes.storage.files import RECORD_FILES
from recipes.task.held_out_rows import TrainedRun
from recipes.task.record import base_model_arguments
from trainers.models.endings import stop_tokens
from trainers.models.merging import save_standalone, write_merged
from trainers.models.portable import edit_json_file
from trainers.models.source import ModelSource, find_file
from trainers.runtime.console import say

_SENTENCEPIECE_FILE = "tokenizer.model"


def save_for_converter(model: LocalModel, folder: Path, chat_template: str, adds_bos: bool) -> None:
    """Save the model with any adapter merged in, and with a tokenizer that makes a server prompt it as in training.

    `chat_template` is the Jinja template for the server, and `adds_bos` says whether the server should add a BOS token.
    """
    source = model.source
    tokenizer = model.tokenizer
    if source.adapter:
        accuracy_sentence = write_merged(source, folder, base_model_arguments(source), RECORD_FILES)
        say(f"Merged the adapter into its base model. {accuracy_sentence}")
    else:
        save_standalone(model.model, tokenizer, source, folder, RECORD_FILES)
    # Without SentencePiece's own file, such a tokenizer is converted inexactly, or as Gemma 3's, not at all.
    sentencepiece_file = _find_sentencepiece_file(source)
    if sentencepiece_file:
        shutil.copyfile(sentencepiece_file, folder / _SENTENCEPIECE_FILE)

    (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
    # A server stops at the EOS token, so for a chat model, that must be the token that ends a turn.
    eos_token = stop_tokens(tokenizer)[0] if model.trained_as == "chat" else tokenizer.eos_token
    with edit_json_file(folder / "tokenizer_config.json") as config:
        config["chat_template"] = chat_template
        config["eos_token"] = eos_token
        config["add_bos_token"] = adds_bos
    _keep_added_tokens_in_answers(folder, tokenizer, chat_template)
    _limit_tiles_if_images_are_not_split(folder)


def _find_sentencepiece_file(source: ModelSource) -> str | None:
    """Return the path of the model's tokenizer.model, or None if it has none.

    transformers doesn't save that file. So for a trained model, it is taken from the model that the run started from,
    through any earlier stages.
    """
    path = source.file(_SENTENCEPIECE_FILE) or source.base_file(_SENTENCEPIECE_FILE)
    name = source.base
    visited = set()
    while not path and name not in visited:
        visited.add(name)
        run = TrainedRun.find(name)
        if run is None:
            break
        name = str(Path(run.settings["model_name_or_path"]).expanduser())
        with suppress(OSError, ValueError):  # That model may have been removed since.
            path = find_file(name, _SENTENCEPIECE_FILE, run.settings.get("model_revision"), source.cache_dir)
    return path


def _limit_tiles_if_images_are_not_split(folder: Path) -> None:
    """Edit the image processor's settings in `folder`, so that llama.cpp splits images no more than it has to.

    llama.cpp ignores `do_image_splitting`, a setting of SmolVLM and Idefics3. It always scales an image to `size`, and
    cuts that into tiles of `max_image_size`. So a model that was trained on one tile an image would get up to 17.
    """
    with (
        edit_json_file(folder / "preprocessor_config.json") as image_config,
        edit_json_file(folder / "processor_config.json") as processor_config,
    ):
        for settings in (image_config, processor_config.get("image_processor", {})):
            if settings.get("do_image_splitting") is False and "max_image_size" in settings:
                settings["size"] = settings["max_image_size"]


def _keep_added_tokens_in_answers(folder: Path, tokenizer: PreTrainedTokenizerBase, chat_template: str) -> None:
    """Edit the tokenizer files in `folder`, so that added tokens such as <cite> are not marked as special.

    llama-server removes special tokens from its answers. Only the tokens that structure a chat should be removed:
    BOS, padding, the unknown token, the stop tokens, and any that the chat template writes.
    """
    structural_tokens = {tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token, *stop_tokens(tokenizer)}
    with (
        edit_json_file(folder / "tokenizer.json") as backend,
        edit_json_file(folder / "tokenizer_config.json") as config,
    ):
        added_tokens = [*backend.get("added_tokens", ()), *config["added_tokens_decoder"].values()]
        visible_tokens = set()
        for token in added_tokens:
            text = token["content"]
            if text not in structural_tokens and text not in chat_template:
                token["special"] = False
                visible_tokens.add(text)

        special_tokens = config.get("additional_special_tokens", ())
        config["additional_special_tokens"] = [text for text in special_tokens if text not in visible_tokens]
