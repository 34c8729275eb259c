"""Read a PDF, DOCX or HTML file as one document, with the `documents` extra, which is MarkItDown.

DOCX and HTML become Markdown. A PDF becomes plain text through pdfminer, which MarkItDown itself is built on, because
MarkItDown's own PDF converter takes two columns of prose for a table, and mixes their lines.
"""

import codecs
import importlib.util
import io
import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from recipes.config.code import described
from recipes.config.data_files import HTML, file_format
from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE
from recipes.data.read.text import TextFile, open_bytes
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal, Stopped

if TYPE_CHECKING:
    from pdfminer.layout import LTItem

_MAX_FILE_BYTES = 256_000_000
# A page that has a picture and less text than this is a scan. It may still have a page number or a stamp.
_FEWEST_CHARACTERS_OF_A_TEXT_PAGE = 40
_UNKNOWN_GLYPH = re.compile(r"\(cid:\d+\)")  # pdfminer writes this where a font doesn't say which character it draws.
_MAX_UNKNOWN_GLYPH_SHARE = 0.2
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_HOW_TO_ADD_TEXT = "Add a text layer with an OCR program, such as OCRmyPDF"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # A DOCX file with a password is such a container, and not a zip archive.
# The text is to be trained on, so it gets no backslashes that the document doesn't have, and no paths of pictures.
_MARKDOWN_OPTIONS = {
    "escape_asterisks": False,
    "escape_underscores": False,
    "strip": ["img"],
    "table_infer_header": True,
}


class _Document(NamedTuple):
    text: str
    remarks: tuple[str, ...] = ()  # about what is missing from the text


class _Page(NamedTuple):
    text: str
    is_scan: bool


# A command reads its data several times, and converting is slow. So the results are kept, by a hash of the file.
_converted: dict[str, _Document] = {}
_MAX_DOCUMENTS_KEPT = 5000


def read_document(file: TextFile) -> Row:
    """Return the file as one row with the field `text`, or as a bad row that says why it has no text."""
    if not all(importlib.util.find_spec(name) for name in ("markitdown", "pdfminer", "mammoth")):
        raise Refusal(
            f"Reading {file.name} needs MarkItDown, which is in this package's `documents` extra. In your clone of the "
            'repository, run: pip install -e ".[documents]"'
        )
    with open_bytes(file.path) as opened:
        content = opened.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        return Row(file.name, BadRow(f"the file is larger than {_MAX_FILE_BYTES // 1_000_000} MB. Split it"))

    if file_format(file.path) in HTML:
        content = _html_text(file, content).encode()

    key = xxhash.xxh3_128_hexdigest(content) + file_format(file.path)
    try:
        document = _converted.get(key) or _convert(content, file_format(file.path))
    except BadRow as problem:
        file.add_note(f"{file.name}: {problem}")  # With --skip_bad_rows, the report would not show the cause otherwise.
        return Row(file.name, BadRow(str(problem)))
    if len(_converted) < _MAX_DOCUMENTS_KEPT:
        _converted[key] = document

    for remark in document.remarks:
        file.add_note(f"{file.name}: {remark}")
    return Row(file.name, {"text": document.text})


def _html_text(file: TextFile, content: bytes) -> str:
    """Return the text of an HTML file, which is decoded like any text file unless it declares its encoding."""
    from bs4.dammit import EncodingDetector

    declared = EncodingDetector.find_declared_encoding(content, is_html=True)
    try:
        encoding = codecs.lookup(declared or "").name
    except LookupError:
        encoding = None
    if encoding in ("ascii", "iso8859-1"):
        encoding = "cp1252"  # as the HTML standard says
    if encoding and not file.options.encoding:
        file = replace(file, options=replace(file.options, encoding=encoding))
    return "".join(file.line_pieces())


def _convert(content: bytes, extension: str) -> _Document:
    """Return the text of a file's content, or raise `BadRow`."""
    try:
        document = _read_pdf(content) if extension == ".pdf" else _Document(_as_markdown(content, extension))
    except (BadRow, Stopped):
        raise
    except Exception as error:  # The parsers raise all kinds of errors for a damaged file.
        raise BadRow(
            f"the file can't be read as {extension.removeprefix('.').upper()} ({described(error)[:200]}). Check that "
            "it is complete, and that its extension matches its format"
        ) from None
    if len(document.text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    return document


def _as_markdown(content: bytes, extension: str) -> str:
    from markitdown import StreamInfo
    from markitdown.converters import DocxConverter, HtmlConverter

    if content.startswith(_OLE_SIGNATURE):
        raise BadRow("the file is locked with a password, or is an old .doc file. Save it as DOCX without a password")
    converter = HtmlConverter() if extension in HTML else DocxConverter()
    return converter.convert(io.BytesIO(content), StreamInfo(extension=extension), **_MARKDOWN_OPTIONS).markdown.strip()


def _read_pdf(content: bytes) -> _Document:
    """Return the text of all pages. Raise `BadRow` if the PDF is locked, or if most of it has no readable text."""
    pages = _pdf_pages(content)
    scan_count = sum(page.is_scan for page in pages)
    if scan_count > len(pages) / 2:
        raise BadRow(
            f"the PDF seems to be scanned, as {scan_count} of its {len(pages)} pages are pictures without text. "
            f"{_HOW_TO_ADD_TEXT}"
        )

    text, unknown_glyphs = _UNKNOWN_GLYPH.subn("", "\n\n".join(page.text for page in pages if page.text))
    if not text.strip() or unknown_glyphs > _MAX_UNKNOWN_GLYPH_SHARE * (len(text) + unknown_glyphs):
        raise BadRow(f"the PDF has no text that can be read, but at most the shapes of its letters. {_HOW_TO_ADD_TEXT}")

    remarks = []
    if scan_count:
        remarks.append(f"{scan_count} of {len(pages)} pages are pictures, and any text in them is not read")
    if unknown_glyphs:
        remarks.append(f"{unknown_glyphs:,} characters are left out, as their fonts don't say which they are")
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return _Document(text, tuple(remarks))


def _pdf_pages(content: bytes) -> list[_Page]:
    from pdfminer.high_level import extract_pages
    from pdfminer.layout import LAParams, LTImage, LTTextBox
    from pdfminer.pdfdocument import PDFEncryptionError

    logging.getLogger("pdfminer").setLevel(logging.ERROR)  # It warns of details of fonts, without naming the file.
    pages = []
    try:
        for layout in extract_pages(io.BytesIO(content), laparams=LAParams(all_texts=True)):
            items = list(_items_in(layout))
            paragraphs = [item.get_text().strip() for item in items if isinstance(item, LTTextBox)]
            text = "\n\n".join(filter(None, paragraphs))
            has_picture = any(isinstance(item, LTImage) for item in items)
            pages.append(_Page(text, is_scan=has_picture and len(text) < _FEWEST_CHARACTERS_OF_A_TEXT_PAGE))
    except PDFEncryptionError:
        raise BadRow("the PDF is locked with a password. Save a copy without one") from None
    return pages


def _items_in(item: "LTItem") -> Iterator["LTItem"]:
    """Yield the boxes of text, the pictures and the shapes on a page, including those inside its figures."""
    from pdfminer.layout import LTLayoutContainer

    if not isinstance(item, LTLayoutContainer):
        yield item
        return
    for child in item:
        yield from _items_in(child)
