"""Find the label that a text names.

labels = LabelSet(["US", "us", "Other"])
labels.find("us")         "us"
labels.find(" OTHER\\n")   "Other"
labels.find("Us")         None, because it could mean either of two labels
"""

from collections.abc import Iterable


class LabelSet:
    """A classifier's labels. Whitespace around a label or a text is ignored, and case only if that leaves no doubt."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._by_text: dict[str, str] = {}
        for label in labels:
            self._by_text.setdefault(label.strip(), label)

        self._by_folded_text: dict[str, list[str]] = {}
        for text, label in self._by_text.items():
            self._by_folded_text.setdefault(text.casefold(), []).append(label)

    def find(self, text: str) -> str | None:
        """Return the label that equals the text, or else the only one that differs from it in case, or else None."""
        text = text.strip()
        if text in self._by_text:
            return self._by_text[text]
        candidates = self._by_folded_text.get(text.casefold(), [])
        return candidates[0] if len(candidates) == 1 else None
