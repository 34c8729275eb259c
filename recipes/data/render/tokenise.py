r"""Tokenise rendered texts so that each answer follows exactly the tokens that its prompt has on its own.

Tokenising the whole text doesn't guarantee that. The prompt "assistant\n" and the answer "\nHi" could share the token
"\n\n", and a server, which tokenises the prompt alone, would never send that token.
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

# A tokenizer needs over 100 bytes for each character that it gets at once, so longer texts are tokenised in windows.
_WINDOW_CHARACTERS = 200_000  # This is a window's size in characters.
_OVERLAP_CHARACTERS = 4_000  # Consecutive windows share this many characters.
_TOKENS_TO_MATCH = 32  # Two windows are joined where they give this many identical tokens in a row.

_MAX_CACHED_HEADERS = 64

Spans = list[tuple[int, int]]  # Each has a start, and an end that is exclusive.
_PositionedTokens = list[tuple[int, int]]  # Each has its character offset in the whole text, and its id.


class Text(NamedTuple):
    """A rendered text, and the positions of the answers in it, counted in characters."""

    text: str
    spans: Spans = []  # noqa: RUF012


class Tokens(NamedTuple):
    """A tokenised text, and the positions of the answers in it, counted in tokens."""

    ids: list[int]
    spans: Spans


class Tokeniser:
    """Tokenises a batch of texts, and converts their answer spans from characters to tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, texts: list[Text]) -> None:
        """Tokenise all the texts in one call, except for very long ones, which `tokens` handles one by one."""
        self.tokenizer = tokenizer
        self.texts = texts
        self._added_token_ids = set(tokenizer.get_added_vocab().values())

        strings = [text if len(text) <= _WINDOW_CHARACTERS else "" for text, _ in texts]
        if not strings:
            strings = [""]  # A tokenizer rejects an empty batch.
        self._batch = tokenizer(strings, add_special_tokens=False, return_attention_mask=False, verbose=False)

        # Most answers follow the same header, such as "<|im_start|>assistant\n", so its tokens are cached. This is
        # not a method, because caching a method would create a reference cycle, which keeps the batch in memory.
        @lru_cache(_MAX_CACHED_HEADERS)
        def encode_header(header: str) -> list[int]:
            return tokenizer(header, add_special_tokens=False, verbose=False)["input_ids"]

        self._encode_header = encode_header

    def tokens(self, index: int, has_special_token_text: bool, may_split: bool) -> list[Tokens]:
        """Return the tokens of `self.texts[index]`, in which each answer follows the tokens of its prompt alone.

        The result is normally one sequence. If a token would cross the start or end of an answer, the text is
        tokenised in segments instead, and with `may_split` each answer then gets a sequence of its own.

        `has_special_token_text` says that the row spells out special tokens, which are marked to stay ordinary text.
        """
        text, spans = self.texts[index]

        can_use_batch = len(text) <= _WINDOW_CHARACTERS and not has_special_token_text
        if can_use_batch:
            token_spans = self._token_spans_from_offsets(index) if spans else []
            if token_spans is not None:
                return [Tokens(self._batch["input_ids"][index], token_spans)]

        ids = self._encode(text, has_special_token_text)
        prefixes = [self._encode(text[:boundary], has_special_token_text) for boundary in _boundaries(spans)]
        if all(ids[: len(prefix)] == prefix for prefix in prefixes):
            return [Tokens(ids, _spans_from_boundaries([len(prefix) for prefix in prefixes]))]

        spans_by_sequence = [[span] for span in spans] if may_split else [spans]
        return [self._encode_in_segments(text, group, has_special_token_text) for group in spans_by_sequence]

    def _token_spans_from_offsets(self, index: int) -> Spans | None:
        """Convert the answer spans of `self.texts[index]` from characters to tokens, using the tokenizer's offsets.

        Return None if the tokenizer gives no offsets, or if a prompt would get different tokens on its own.
        """
        if self._batch.encodings is None:
            return None
        text, spans = self.texts[index]
        ids = self._batch["input_ids"][index]
        offsets = self._batch.encodings[index].offsets  # Each token has a first character and an exclusive end.

        token_spans = []
        for start, stop in spans:
            first_answer_token = bisect_right(offsets, start, key=lambda offset: offset[1])

            # Tokenising starts afresh at each added token, so only the prompt's part from the last one can differ.
            first_header_token = self._last_added_token_before(ids, first_answer_token)
            header_start = offsets[first_header_token][0] if first_header_token else 0
            if self._encode_header(text[header_start:start]) != ids[first_header_token:first_answer_token]:
                return None

            end_of_answer = bisect_left(offsets, stop, key=lambda offset: offset[0])
            token_spans.append((first_answer_token, end_of_answer))
        return token_spans

    def _last_added_token_before(self, ids: list[int], end: int) -> int:
        """Return the position of the last token in `ids[:end]` that is one of the tokenizer's added tokens, or 0."""
        for position in reversed(range(end)):
            if ids[position] in self._added_token_ids:
                return position
        return 0

    def _encode_in_segments(self, text: str, spans: Spans, has_special_token_text: bool) -> Tokens:
        """Tokenise the text up to the end of its last span, in segments, so that no token crosses a span's edge."""
        boundaries = _boundaries(spans)
        ids = self._encode(text[: boundaries[0]], has_special_token_text)
        token_boundaries = [len(ids)]
        for start, stop in pairwise(boundaries):
            ids += self._encode_continuation(text[start:stop], has_special_token_text)
            token_boundaries.append(len(ids))
        return Tokens(ids, _spans_from_boundaries(token_boundaries))

    def _encode_continuation(self, text: str, has_special_token_text: bool) -> list[int]:
        """Tokenise a text that continues an earlier one.

        Some tokenizers add a space at the start of a text. To avoid that, the text is tokenised after a short prefix
        whose tokens are then removed. Several prefixes are tried, until one doesn't merge with the text.
        """
        for prefix in ("\n", "0", self.tokenizer.eos_token):
            prefix_ids = self._encode(prefix)
            ids = self._encode(prefix + text, has_special_token_text)
            if ids[: len(prefix_ids)] == prefix_ids:
                break
        return ids[len(prefix_ids) :]

    def _encode(self, text: str, has_special_token_text: bool = False) -> list[int]:
        """Return the token ids of one text of any length, without adding BOS or EOS.

        With `has_special_token_text`, special tokens that `mark_control_tokens` has marked become ordinary text.
        """
        from transformers.utils.chat_template_utils import encode_marked_chat

        needs_windows = len(text) > _WINDOW_CHARACTERS and self.tokenizer.is_fast
        if needs_windows and not has_special_token_text:
            return _encode_in_windows(self.tokenizer, text)

        options = {"sanitize_control_tokens": True} if has_special_token_text else {}
        try:
            if needs_windows:
                return encode_marked_chat(_tokenizer_with_windows(self.tokenizer), text)
            return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]
        except ValueError as error:
            raise BadRow(
                "the row contains the text of a special token, which this tokenizer can't encode as ordinary text "
                f"({error}). Remove that text from the row"
            ) from None


def common_prefix_length(ids: list[int], other_ids: list[int]) -> int:
    """Return how many tokens two sequences start with in common. TRL has this too, but importing it loads PyTorch."""
    return len(commonprefix([ids, other_ids]))


def _boundaries(spans: Spans) -> list[int]:
    """Flatten spans into their starts and ends: [(1, 4), (6, 9)] gives [1, 4, 6, 9]."""
    return [boundary for span in spans for boundary in span]


def _spans_from_boundaries(boundaries: list[int]) -> Spans:
    """Pair up alternating starts and ends: [1, 4, 6, 9] gives [(1, 4), (6, 9)]."""
    return list(zip(boundaries[::2], boundaries[1::2], strict=True))


# Very long texts.


def _tokenizer_with_windows(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer whose `encode` method tokenises very long texts in windows, to save memory.

    transformers' `encode_marked_chat` calls that method for each stretch of text between marked special tokens.
    """

    def encode(text: str, **options: Any) -> list[int]:
        if len(text) > _WINDOW_CHARACTERS:
            return _encode_in_windows(tokenizer, text)
        return tokenizer.encode(text, **options)

    windowed = copy.copy(tokenizer)
    vars(windowed)["encode"] = encode
    return windowed


def _encode_in_windows(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Return the same token ids as tokenising a very long text at once would, while using far less memory.

    The text is tokenised in overlapping windows. Tokens near a window's edge may be wrong, so two windows are joined
    in the middle of their overlap, and only if both give the same run of tokens there.
    """
    ids: list[int] = []
    interned_ids: dict[int, int] = {}  # This keeps one int object for each distinct id, and not one for each token.

    start = 0
    size = _WINDOW_CHARACTERS
    window = _tokenise_window(tokenizer, text, start, size)
    first_unused = 0  # The window's tokens before this one are already covered by `ids`.
    while start + size < len(text):
        end = start + size
        first_overlapping = _first_token_from(window, end - _OVERLAP_CHARACTERS)
        join = _first_token_from(window, end - _OVERLAP_CHARACTERS // 2)

        if first_overlapping < join <= len(window) - _TOKENS_TO_MATCH:
            next_start, _ = window[first_overlapping]
            next_window = _tokenise_window(tokenizer, text, next_start, _WINDOW_CHARACTERS)
            join_offset, _ = window[join]
            join_in_next = _first_token_from(next_window, join_offset)

            if next_window[join_in_next : join_in_next + _TOKENS_TO_MATCH] == window[join : join + _TOKENS_TO_MATCH]:
                ids += (interned_ids.setdefault(token_id, token_id) for _, token_id in window[first_unused:join])
                start = next_start
                size = _WINDOW_CHARACTERS
                window = next_window
                first_unused = join_in_next
                continue

        # The windows can't be joined here, for example inside one very long word. Try again with a larger window.
        size += size // 4
        window = _tokenise_window(tokenizer, text, start, size)
    return ids + [token_id for _, token_id in window[first_unused:]]


def _tokenise_window(tokenizer: PreTrainedTokenizerBase, text: str, start: int, size: int) -> _PositionedTokens:
    """Tokenise `size` characters of the text from `start`. Return each token's offset in the whole text, and its id."""
    [encoding] = tokenizer(text[start : start + size], add_special_tokens=False, verbose=False).encodings
    return [(start + offset, token_id) for (offset, _), token_id in zip(encoding.offsets, encoding.ids, strict=True)]


def _first_token_from(tokens: _PositionedTokens, offset: int) -> int:
    """Return the index of the first token that starts at or after a character offset."""
    return bisect_left(tokens, (offset, 0))
