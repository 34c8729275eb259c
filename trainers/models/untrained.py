"""Find turn markers that a base model has in its vocabulary and never saw. LoRA alone can't teach them."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedTokenizerBase

from trainers.models.endings import ANSWER, QUESTION, added_tokens, stop_tokens
from trainers.models.source import ModelSource

_EMBEDDINGS = ("embed", "lm_head", "wte")
_ALIKE = 0.05  # of a row's length. Rows that were never told apart differ only by what is left of their random start


def untrained_markers(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, may_download: bool, head: str
) -> list[int]:
    """None, unless the layer named `head` can't tell the end of a turn from other tokens, and so can't write it.

    Without such a layer in the weights, the input embeddings serve as the head.
    """
    chat = tokenizer.apply_chat_template([QUESTION, ANSWER], tokenize=False)
    markers = tokenizer.convert_tokens_to_ids(sorted(set(added_tokens(tokenizer).findall(chat))))
    added = sorted(index for index in tokenizer.get_added_vocab().values() if index < source.vocab_size)
    others = [*added[:512], *range(len(tokenizer), source.vocab_size)[:8]]  # the last only pad the matrix
    ids = list(dict.fromkeys(index for index in (*markers, *others) if index < source.vocab_size))
    if not ids:
        return []
    alike: dict[str, set[int]] = {}  # by matrix
    for path in _embedding_files(source, may_download):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                matrix = file.get_slice(name)
                if len(matrix.get_shape()) == 2 and matrix.get_shape()[0] == source.vocab_size:
                    rows = torch.cat([matrix[index : index + 1] for index in ids]).float()
                    is_near = torch.cdist(rows, rows) <= _ALIKE * rows.norm(dim=1)
                    alike[name] = {index for index, near in zip(ids, is_near.sum(1) > 1, strict=True) if near}
    anywhere = set().union(*alike.values())
    in_head = next((found for name, found in alike.items() if head in name.split(".")), anywhere)
    end = tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer)[0])
    return sorted(anywhere & set(markers)) if end in in_head else []


def _embedding_files(source: ModelSource, may_download: bool) -> list[str]:
    names = {"model.safetensors"}
    index = source.base_file("model.safetensors.index.json", may_download)
    if index:
        files = json.loads(Path(index).read_bytes())["weight_map"]
        names = {file for weight, file in files.items() if any(word in weight for word in _EMBEDDINGS)}
    return [path for name in sorted(names) if (path := source.base_file(name, may_download))]
