"""Attention for one new token in each row, where several rows read a single copy of the keys of their start.

    shared keys     each row's own keys
    a b c           d e      The first two rows continue "a b c",
                    x y
    p q r           s t      and the last two continue "p q r".
                    u v

The shared keys are a prompt that several answers are sampled from (`decoding.py`), or a prefix of many prompts
(`prefixes.py`).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class KeysAndValues(NamedTuple):
    """Some tokens' keys and values in one layer. Both are (key heads, tokens, head_dim), or a batch of such."""

    keys: torch.Tensor
    values: torch.Tensor


def attend_with_shared_keys(
    query: torch.Tensor,
    own: KeysAndValues,
    shared: KeysAndValues,
    is_hidden: torch.Tensor,
    scale: float | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Return the attention output as (rows, 1, heads, head_dim).

    Args:
        query: (rows, heads, 1, head_dim).
        own: Each row's keys and values after the shared ones, as (rows, key heads, tokens, head_dim).
        shared: (starts, key heads, tokens, head_dim). Each start belongs to equally many neighbouring rows.
        is_hidden: (rows, keys), true for the keys that a row can't see. It may stop before the last keys.
        scale: The factor for the scores. None is the usual one.
    """
    num_rows, num_heads, _, head_dim = query.shape
    num_starts, num_key_heads, shared_length, _ = shared.keys.shape
    by_start = (num_starts, num_rows // num_starts)

    # This runs in fp32, because on a CPU a bf16 product would first make a transposed copy of the keys. The einsum
    # letters are s for starts, r for a start's rows, h for key heads, g for the query heads of a key head, t for tokens
    # and d for head_dim.
    with torch.autocast(query.device.type, enabled=False):
        grouped_query = query.float().reshape(*by_start, num_key_heads, -1, head_dim) * (scale or head_dim**-0.5)
        shared_scores = torch.einsum("srhgd,shtd->srhgt", grouped_query, shared.keys.float())
        own_scores = grouped_query @ own.keys.float().unflatten(0, by_start).mT
        scores = torch.cat([shared_scores, own_scores], -1)
        scores[..., : is_hidden.shape[1]].masked_fill_(is_hidden.view(*by_start, 1, 1, -1), -torch.inf)
        weights = F.dropout(scores.softmax(-1), dropout)

        output = torch.einsum("srhgt,shtd->srhgd", weights[..., :shared_length], shared.values.float())
        output += weights[..., shared_length:] @ own.values.float().unflatten(0, by_start)
    return output.reshape(num_rows, 1, num_heads, -1).to(query.dtype)
