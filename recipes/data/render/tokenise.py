"""Tokenise texts so that each answer follows exactly the tokens that its prompt has by itself.

Tokenised whole, the prompt "assistant\\n" and the answer "\\nHi" can share the token "\\n\\n", which no server sends.
"""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.data.types import BadRow

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WINDOW, _OVERLAP = 200_000, 4_000  # characters. A tokenizer needs over 100 bytes for each that it is given at once
_AGREEING = 32  # tokens
Spans = list[tuple[int, int]]


class Text(NamedTuple):
    text: str
    spans: Spans = []  # noqa: RUF012  # of the answers, in characters


class Tokens(NamedTuple):
    ids: list[int]
    spans: Spans  # of the answers, in tokens


class Tokeniser:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, texts: list[Text]) -> None:
        """All of `texts` are tokenised at once."""
        self.tokenizer, self.texts = tokenizer, texts
        strings = [text.text if len(text.text) <= _WINDOW else "" for text in texts] or [""]
        self._batch = tokenizer(strings, add_special_tokens=False, return_attention_mask=False, verbose=False)
        self._added_ids = set(tokenizer.get_added_vocab().values())

        # Most turns open alike. Caching a method would make a reference cycle, which keeps the batch in memory.
        @lru_cache(64)
        def encode_header(header: str) -> list[int]:
            return tokenizer(header, add_special_tokens=False, verbose=False)["input_ids"]

        self._encode_header = encode_header

    def tokens(self, index: int, has_typed_markers: bool, may_split: bool) -> list[Tokens]:
        """One sequence, or with `may_split` one for each span where one can't hold every prompt's tokens."""
        (text, spans), ids = self.texts[index], self._batch["input_ids"][index]
        is_in_batch = len(text) <= _WINDOW and not has_typed_markers
        if is_in_batch:
            found = self._spans_by_offsets(index) if spans else []
            if found is not None:
                return [Tokens(ids, found)]

        def encode(piece: str) -> list[int]:
            return self._encode(piece, has_typed_markers)

        ids, starts = encode(text), [encode(text[:end]) for span in spans for end in span]
        if all(ids[: len(start)] == start for start in starts):
            return [Tokens(ids, [(len(one), len(other)) for one, other in zip(starts[::2], starts[1::2], strict=True)])]
        groups = [[span] for span in spans] if may_split else [spans]
        return [self._piecewise(text, group, has_typed_markers) for group in groups]

    def _spans_by_offsets(self, index: int) -> Spans | None:
        if self._batch.encodings is None:
            return None
        (text, spans), ids = self.texts[index], self._batch["input_ids"][index]
        offsets, found = self._batch.encodings[index].offsets, []
        for start, stop in spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            # Tokenising starts anew at each added token, so only the prompt's last stretch can differ.
            anchor = next((place for place in reversed(range(first)) if ids[place] in self._added_ids), 0)
            if self._encode_header(text[offsets[anchor][0] if anchor else 0 : start]) != ids[anchor:first]:
                return None
            found.append((first, bisect_left(offsets, stop, key=lambda offset: offset[0])))
        return found

    def _piecewise(self, text: str, spans: Spans, has_typed_markers: bool) -> Tokens:
        ends = [end for span in spans for end in span]
        ids = self._encode(text[: ends[0]], has_typed_markers)
        lengths = [len(ids)]
        for start, stop in pairwise(ends):
            ids += self._continuation(text[start:stop], has_typed_markers)
            lengths.append(len(ids))
        return Tokens(ids, list(zip(lengths[::2], lengths[1::2], strict=True)))

    def _continuation(self, text: str, has_typed_markers: bool) -> list[int]:
        """After a lead that doesn't merge with it, since some tokenizers put a space at the start of a text."""
        for lead in ("\n", "0", self.tokenizer.eos_token):
            lead_ids, ids = self._encode(lead), self._encode(lead + text, has_typed_markers)
            if ids[: len(lead_ids)] == lead_ids:
                break
        return ids[len(lead_ids) :]

    def _encode(self, text: str, has_typed_markers: bool = False) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        is_long = len(text) > _WINDOW and self.tokenizer.is_fast
        if is_long and not has_typed_markers:
            return self._encode_in_windows(text)
        options = {"sanitize_control_tokens": True} if has_typed_markers else {}
        try:
            if is_long:
                return encode_marked_chat(self._with_windows(), text)
            return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]
        except ValueError as error:
            raise BadRow(f"a typed marker can't be tokenised as text ({error}). Remove it") from None

    def _with_windows(self) -> PreTrainedTokenizerBase:
        """For transformers, which encodes the stretches between typed markers one by one."""

        def encode(text: str, **options: Any) -> list[int]:
            return self._encode_in_windows(text) if len(text) > _WINDOW else self.tokenizer.encode(text, **options)

        windowed = copy.copy(self.tokenizer)
        vars(windowed)["encode"] = encode
        return windowed

    def _encode_in_windows(self, text: str) -> list[int]:
        """The tokens of the whole. Windows overlap, and are joined where both have the same run of tokens."""

        def window(start: int, size: int) -> list[tuple[int, int]]:
            """Each token's place in `text`, and its id."""
            found = self.tokenizer(text[start : start + size], add_special_tokens=False, verbose=False).encodings[0]
            return [(start + offset, token) for (offset, _), token in zip(found.offsets, found.ids, strict=True)]

        ids: list[int] = []
        shared: dict[int, int] = {}  # one object for each id, not for each token
        start, size, taken = 0, _WINDOW, 0
        tokens = window(start, size)
        while start + size < len(text):
            overlap = bisect_left(tokens, (start + size - _OVERLAP, 0))
            join = bisect_left(tokens, (start + size - _OVERLAP // 2, 0))
            if overlap < join <= len(tokens) - _AGREEING:
                following = window(tokens[overlap][0], _WINDOW)
                place = bisect_left(following, (tokens[join][0], 0))
                if following[place : place + _AGREEING] == tokens[join : join + _AGREEING]:
                    ids += (shared.setdefault(token, token) for _, token in tokens[taken:join])
                    start, size, taken, tokens = tokens[overlap][0], _WINDOW, place, following
                    continue
            size += size // 4  # as inside one very long word
            tokens = window(start, size)
        return ids + [token for _, token in tokens[taken:]]


def common_prefix_length(ids: list[int], other_ids: list[int]) -> int:
    """Return how many tokens two sequences start with in common. TRL has this too, but importing it loads PyTorch."""
    return len(commonprefix([ids, other_ids]))
