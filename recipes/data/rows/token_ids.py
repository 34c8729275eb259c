"""Read a row that comes tokenised.

{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
"""

from itertools import compress
from typing import Any

from recipes.data.formats.base import IGNORED
from recipes.data.rows.shapes import Fields
from recipes.data.rows.values import as_structure
from recipes.data.types import ANSWER_ID_COLUMNS, BadRow


def tokenised_row(fields: Fields) -> dict[str, list[int]]:
    """Return a prompt's and its answers' ids, or one sequence's ids and labels with its masks applied."""
    if "input_ids" not in fields:
        answer_fields = [field for field in ANSWER_ID_COLUMNS if field in fields]
        return {field: fields.read(field, _as_ids) for field in ("prompt_ids", *answer_fields)}

    ids = fields.read("input_ids", _as_ids)
    labels = _one_for_each_token(fields, "labels", len(ids)) if "labels" in fields else ids
    for mask_field in ("completion_mask", "assistant_masks"):
        if mask_field in fields:
            mask = _one_for_each_token(fields, mask_field, len(ids))
            labels = [label if is_trained else IGNORED for label, is_trained in zip(labels, mask, strict=True)]
    if "attention_mask" in fields:
        is_no_padding = _one_for_each_token(fields, "attention_mask", len(ids))
        ids = list(compress(ids, is_no_padding))
        labels = list(compress(labels, is_no_padding))
    return {"input_ids": ids, "labels": labels}


def _as_ids(value: Any, field: str) -> list[int]:
    ids = as_structure(value, field) or []
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, bool}:
        raise BadRow(f"field {field} is not a list of whole numbers. Write it as one")
    return ids


def _one_for_each_token(fields: Fields, field: str, token_count: int) -> list[int]:
    values = fields.read(field, _as_ids)
    if len(values) != token_count:
        raise BadRow(
            f"field {fields.columns[field]} has {len(values)} items and input_ids {token_count}. Make them equal"
        )
    return values
