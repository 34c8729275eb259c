"""Add the names of transformers 4 to a saved model's configs, since Ollama and llama.cpp's converter read only those.

transformers 5 writes                                    what is added
rope_parameters: {rope_theta: 1e5, rope_type: default}   rope_theta: 1e5
dtype: float32                                           torch_dtype: float32
extra_special_tokens: [...]                              additional_special_tokens: [...], in its place
chat_template.jinja                                      chat_template, in tokenizer_config.json
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainers.models.endings import end_token_ids

JsonObject = dict[str, Any]

_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def make_portable(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Edit a saved model's config.json and tokenizer_config.json, so that tools for transformers 4 can read them."""
    with edit_json_file(folder / "config.json") as config:
        sub_configs = [value for value in config.values() if isinstance(value, dict) and "model_type" in value]
        for part in (config, *sub_configs):
            _add_older_rope_names(part)
            if "dtype" in part:
                part["torch_dtype"] = part["dtype"]
        generates_text = (folder / "generation_config.json").is_file()
        if generates_text:
            _add_end_tokens(config, tokenizer)

    with edit_json_file(folder / "tokenizer_config.json") as config:
        _add_older_tokenizer_names(config, tokenizer)


@contextmanager
def edit_json_file(path: Path) -> Iterator[JsonObject]:
    """Yield the object in a JSON file, and write it back with the block's changes.

    If the file doesn't exist, the block gets an empty dict, and no file is created.
    """
    content = json.loads(path.read_bytes()) if path.is_file() else {}
    yield content
    if path.is_file():
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _add_end_tokens(config: JsonObject, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add the chat template's end tokens to config.json's `eos_token_id`. Many servers stop only at those listed."""
    listed = config.get("eos_token_id")
    if not isinstance(listed, list):
        listed = [listed]
    distinct = dict.fromkeys([*end_token_ids(tokenizer), *listed])
    ids = [token_id for token_id in distinct if token_id is not None]
    config["eos_token_id"] = ids if len(ids) > 1 else ids[0]


def _add_older_tokenizer_names(config: JsonObject, tokenizer: PreTrainedTokenizerBase) -> None:
    """Change the content of tokenizer_config.json to what transformers 4 would have written."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    config["added_tokens_decoder"] = {
        token_id: {field: getattr(token, field) for field in _ADDED_TOKEN_FIELDS}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }


def _add_older_rope_names(config: JsonObject) -> None:
    """Repeat a config's `rope_parameters` under the top-level names of transformers 4, such as `rope_theta`."""
    rope = dict(config.get("rope_parameters") or {})
    has_parameters_per_layer_type = isinstance(rope.get("full_attention"), dict)
    if has_parameters_per_layer_type:
        sliding = rope.get("sliding_attention") or {}
        if "rope_theta" in sliding:
            config["rope_local_base_freq"] = sliding["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return

    config["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if config.get("model_type", "").startswith("gpt_neox"):  # Only this family has its own names for those two.
        config["rotary_emb_base"] = config["rope_theta"]
        config["rotary_pct"] = config.get("partial_rotary_factor", 1.0)

    # Whatever else is left in `rope` describes the scaling.
    if rope.get("rope_type") == "longrope" and "original_max_position_embeddings" in config:
        # For such a model, transformers 4 accepts no keys but these three.
        config["rope_scaling"] = {
            "type": "longrope",
            "short_factor": rope["short_factor"],
            "long_factor": rope["long_factor"],
        }
    elif rope.keys() - {"rope_type", "type"}:
        config["rope_scaling"] = rope
