"""Find a chat template's turn markers that are in a base model's vocabulary, but that it was never trained on.

LoRA alone can't teach a model such tokens, because it changes neither the embeddings nor the LM head. They are
recognised by their rows in those matrices: training treats all tokens that never occur alike, so their rows are nearly
equal to each other.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedTokenizerBase

from trainers.models.endings import PROBE_ANSWER, PROBE_QUESTION, added_token_regex, stop_tokens
from trainers.models.source import ModelSource

_VOCABULARY_WEIGHT_NAMES = ("embed", "lm_head", "wte")  # The name of such a weight contains one of these.

# Two rows count as equal if their distance is at most this share of a row's norm. Untrained rows differ only by what
# is left of their random initialisation.
_MAX_RELATIVE_DISTANCE = 0.05

# The markers are compared with up to this many other rows that may be untrained too.
_MAX_ADDED_TOKENS = 512
_MAX_PADDING_ROWS = 8


def untrained_markers(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, may_download: bool, head: str
) -> list[int]:
    """Return the ids of the template's untrained turn markers, or [] if the model can already write the end of a turn.

    The model can't write that token if its row in the LM head nearly equals another token's. `head` is the LM head's
    module name. If the checkpoint has no such weight, the input embeddings serve as the head.
    """
    chat = tokenizer.apply_chat_template([PROBE_QUESTION, PROBE_ANSWER], tokenize=False)
    markers = sorted(set(added_token_regex(tokenizer).findall(chat)))
    marker_ids = tokenizer.convert_tokens_to_ids(markers)
    compared_ids = _ids_to_compare(marker_ids, tokenizer, source.vocab_size)
    if not compared_ids:
        return []

    untrained_by_weight = _near_duplicates_by_weight(source, compared_ids, may_download)
    untrained_anywhere = set().union(*untrained_by_weight.values())
    head_weights = [name for name in untrained_by_weight if head in name.split(".")]
    untrained_in_head = untrained_by_weight[head_weights[0]] if head_weights else untrained_anywhere

    end_of_turn_id = tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer)[0])
    if end_of_turn_id not in untrained_in_head:
        return []
    return sorted(untrained_anywhere & set(marker_ids))


def _ids_to_compare(marker_ids: list[int], tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> list[int]:
    """Return the embedding rows that may be untrained: the markers, other added tokens, and rows without a token."""
    added_ids = sorted(token_id for token_id in tokenizer.get_added_vocab().values() if token_id < vocab_size)
    padding_rows = range(len(tokenizer), vocab_size)
    candidates = [*marker_ids, *added_ids[:_MAX_ADDED_TOKENS], *padding_rows[:_MAX_PADDING_ROWS]]
    return list(dict.fromkeys(token_id for token_id in candidates if token_id < vocab_size))


def _near_duplicates_by_weight(source: ModelSource, token_ids: list[int], may_download: bool) -> dict[str, set[int]]:
    """Return, for each saved matrix that has a row per token, those of the tokens whose row nearly equals another's.

    Only the rows of these tokens are read from the files.
    """
    near_duplicates = {}
    for path in _embedding_files(source, may_download):
        with safe_open(path, "pt") as file:
            weight_names = file.keys()
            for name in weight_names:
                matrix = file.get_slice(name)
                shape = matrix.get_shape()
                if len(shape) == 2 and shape[0] == source.vocab_size:
                    rows = torch.cat([matrix[token_id : token_id + 1] for token_id in token_ids]).float()
                    near_duplicates[name] = _near_duplicates(token_ids, rows)
    return near_duplicates


def _near_duplicates(token_ids: list[int], rows: torch.Tensor) -> set[int]:
    """Return the tokens whose row nearly equals that of another token. `rows` has one row for each of `token_ids`."""
    is_near = torch.cdist(rows, rows) <= _MAX_RELATIVE_DISTANCE * rows.norm(dim=1)
    is_near_another = is_near.sum(1) > 1  # Each row is also near itself.
    return {token_id for token_id, is_duplicate in zip(token_ids, is_near_another, strict=True) if is_duplicate}


def _embedding_files(source: ModelSource, may_download: bool) -> list[str]:
    """Return the paths of the base model's available safetensors files that hold its embeddings or its LM head."""
    filenames = {"model.safetensors"}
    shard_index = source.base_file("model.safetensors.index.json", may_download)
    if shard_index:
        weight_map = json.loads(Path(shard_index).read_bytes())["weight_map"]
        filenames = {
            filename
            for weight, filename in weight_map.items()
            if any(word in weight for word in _VOCABULARY_WEIGHT_NAMES)
        }
    paths = [source.base_file(filename, may_download) for filename in sorted(filenames)]
    return [path for path in paths if path]
