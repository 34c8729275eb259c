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
_FRONT_MATTER = re.compile(r"\A---\n(?:[\w-]+:.*\n)(?:.+\n)*?---\n")  # Markdown would take its last line for a heading.
_MAX_HEADING_LENGTH = 200  # A whole paragraph is a heading to Markdown if a line of dashes follows it.


class Passage(NamedTuple):
    source: str
    headings: tuple[str, ...]  # from the outermost to the innermost
    text: str


class _Heading(NamedTuple):
    start: int  # its position in the document, in characters
    level: int
    title: str


class _Table(NamedTuple):
    start: int
    end: int
    header: str  # the line with the columns' names, and the line of dashes below it


def split_into_passages(document: Document, max_length: int) -> list[Passage]:
    """Return a document's passages. If it has no title, its file's name stands in for one."""
    headings, tables = _find_headings_and_tables(document.text)
    has_title = bool(headings) and headings[0].level == 1
    stand_in_title = [document.name] if document.name and not has_title else []

    passages = []
    for start, text in MarkdownSplitter(max_length).chunk_indices(document.text):
        if not _has_only_headings(text):  # Those reach the writer with the passages below them.
            titles = (*stand_in_title, *_titles_above(start, headings))
            passages.append(Passage(document.source, titles, _table_header_above(start, tables) + text))
    return passages


def _find_headings_and_tables(text: str) -> tuple[list[_Heading], list[_Table]]:
    line_starts = [0, *(match.end() for match in _LINE_END.finditer(text)), len(text)]
    front_matter = _FRONT_MATTER.match(text)
    start_of_body = front_matter.end() if front_matter else 0

    headings = []
    tables = []
    for token, content in pairwise(MarkdownIt().enable("table").parse(text)):
        if not token.map:
            continue
        first_line, end_line = token.map
        start = line_starts[first_line]
        if token.type == "heading_open" and start >= start_of_body:
            level = int(token.tag.removeprefix("h"))
            headings.append(_Heading(start, level, gist(content.content, _MAX_HEADING_LENGTH)))
        elif token.type == "table_open":
            tables.append(_Table(start, line_starts[end_line], header=text[start : line_starts[first_line + 2]]))
    return headings, tables


def _table_header_above(position: int, tables: list[_Table]) -> str:
    """Return the header of the table whose rows this position is in, or "". Without it, the cells mean nothing."""
    for table in tables:
        if table.start < position < table.end:
            return table.header[: position - table.start]
    return ""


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
