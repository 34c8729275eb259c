"""Tokenise texts so that each answer follows exactly the tokens that its prompt has by itself.

Tokenised whole, the prompt "assistant\\n" and the answer "\\nHi" can share the token "\\n\\n", which no server sends.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import pairwise

from transformers import PreTrainedTokenizerBase

from recipes.data.rows import BadRow, Spans, Text, Tokens


class Tokeniser:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, texts: list[Text]) -> None:
        """All of `texts` are tokenised at once."""
        self.tokenizer, self.texts = tokenizer, texts
        strings = [text.text for text in texts] or [""]
        self._batch = tokenizer(strings, add_special_tokens=False, return_attention_mask=False, verbose=False)
        self._added_ids = set(tokenizer.get_added_vocab().values())
        self._encode_header = lru_cache(64)(self._encode)

    def tokens(self, index: int, has_typed_markers: bool, may_split: bool) -> list[Tokens]:
        """One sequence, or with `may_split` one for each span where one can't hold every prompt's tokens."""
        (text, spans), ids = self.texts[index], self._batch["input_ids"][index]
        if not has_typed_markers and (found := self._spans_by_offsets(index) if spans else []) is not None:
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
        options = {"sanitize_control_tokens": True} if has_typed_markers else {}
        try:
            return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]
        except ValueError as error:
            raise BadRow(f"a typed marker can't be tokenised as text ({error}). Remove it") from None
