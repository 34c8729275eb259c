r"""Split a document into passages, each with the headings that it stands under.

# Handbook
## Safety            Passage(headings=("Handbook",), text="## Safety\nCall 582.")
Call 582.
Stay calm.           Passage(headings=("Handbook", "Safety"), text="Stay calm.")
"""

import re
from itertools import pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt
from semantic_text_splitter import MarkdownSplitter

from recipes.synthesis.documents import Document
from recipes.toolkit import gist

_LINE_END = re.compile(r"\r\n?|\n")
_MAX_HEADING_LENGTH = 200  # A whole paragraph is a heading to Markdown if a line of dashes follows it.


class Passage(NamedTuple):
    source: str
    headings: tuple[str, ...]  # from the outermost to the innermost
    text: str


class _Heading(NamedTuple):
    start: int  # its position in the document, in characters
    level: int
    title: str


def split_into_passages(document: Document, max_length: int) -> list[Passage]:
    """Return a document's passages. If it has no title, its file's name stands in for one."""
    headings = _find_headings(document.text)
    has_title = bool(headings) and headings[0].level == 1
    stand_in_title = [document.name] if document.name and not has_title else []

    passages = []
    for start, text in MarkdownSplitter(max_length).chunk_indices(document.text):
        if not _has_only_headings(text):  # Those reach the writer with the passages below them.
            titles = (*stand_in_title, *_titles_above(start, headings))
            passages.append(Passage(document.source, titles, text))
    return passages


def _find_headings(text: str) -> list[_Heading]:
    line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
    headings = []
    for token, content in pairwise(MarkdownIt().parse(text)):
        if token.type == "heading_open" and token.map:
            level = int(token.tag.removeprefix("h"))
            headings.append(_Heading(line_starts[token.map[0]], level, gist(content.content, _MAX_HEADING_LENGTH)))
    return headings


def _titles_above(position: int, headings: list[_Heading]) -> list[str]:
    """Return the titles of the sections that began before this position, and are still open there."""
    open_sections: list[_Heading] = []
    for heading in headings:
        if heading.start > position:
            break
        open_sections = [outer for outer in open_sections if outer.level < heading.level]
        if heading.start < position:
            open_sections.append(heading)
    return [heading.title for heading in open_sections]


def _has_only_headings(text: str) -> bool:
    return all(re.match(r"#{1,6} ", line) for line in text.splitlines() if line.strip())
