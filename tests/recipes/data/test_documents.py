"""PDF, DOCX, HTML and .txt files as documents."""

import gzip
import importlib.util
import zipfile

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from recipes.toolkit import read_rows

from support import tiny

pytestmark = pytest.mark.draws
LEFT = [f"The left column says that fact {number} is true." for number in range(12)]
RIGHT = [f"On the right there is note {number} to read." for number in range(12)]


def write_pdf(path, *pages):
    """Each page is a list of columns of lines, or None for a picture with a page number."""
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for columns in pages:
            figure = Figure((8, 11))
            if columns is None:
                figure.figimage([[0, 1], [1, 0]])
            for index, lines in enumerate(columns if columns is not None else [["7"]]):
                figure.text(0.05 + 0.5 * index, 0.9, "\n".join(lines), va="top")
            pdf.savefig(figure)
    return path


def write_docx(path):
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    heading = '<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>Café</w:t></w:r></w:p>'
    paragraph = "<w:p><w:r><w:t>snake_case is 5 * 3</w:t></w:r></w:p>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "word/document.xml", f"<w:document {namespace}><w:body>{heading}{paragraph}</w:body></w:document>"
        )
    return path


def listed(source, **settings):
    return list(read_rows(dataset_name=str(source), **settings)[1])


def texts(source, **settings):
    return [row.row["text"] for row in listed(source, **settings)]


@tiny.needs_markitdown
def test_docx_and_html_give_the_text_of_the_same_markdown(tokens, tmp_path):
    (markdown := tmp_path / "a.md").write_text("# Café\n\nsnake_case is 5 * 3\n", encoding="utf-8")
    body = "<script>x = 1</script><h1>Café</h1><p>snake_case is 5 * 3<img src='/home/me/a.png'></p>"
    (tmp_path / "a.html").write_text(body, encoding="utf-8")
    (tmp_path / "old.HTM").write_text(f"<meta charset='windows-1252'>{body}", encoding="cp1252")
    (tmp_path / "a.html.gz").write_bytes(gzip.compress(body.encode()))
    write_docx(tmp_path / "a.docx")
    expected = tokens(markdown, "clm")
    for name in ("a.html", "old.HTM", "a.html.gz", "a.docx"):
        assert tokens(tmp_path / name, "clm") == expected


@pytest.mark.parametrize(
    ("text", "declared", "encoding"),
    [
        ("La crème brûlée est très sucrée.", None, "cp1252"),
        ("It costs 5 € — “cheap”.", "iso-8859-1", "cp1252"),
        ("Привет", "windows-1251", "cp1251"),
        ("Привет, это длинный текст", "windows-1251", "utf-8"),
        ("Привет", "no-such-encoding", "utf-16"),
    ],
)
@tiny.needs_markitdown
def test_html_is_decoded_as_it_was_saved(text, declared, encoding, tmp_path):
    head = f"<meta charset='{declared}'>" if declared else ""
    (tmp_path / "a.html").write_text(f"{head}<p>{text}</p>", encoding=encoding)
    assert texts(tmp_path / "a.html") == [text]


@tiny.needs_markitdown
def test_the_columns_of_a_pdf_are_read_one_after_the_other(tmp_path):
    [text] = texts(write_pdf(tmp_path / "a.pdf", [LEFT, RIGHT], [["The \ufb01nal page."]]))
    assert [line for line in text.splitlines() if line] == [*LEFT, *RIGHT, "The final page."]


@tiny.needs_markitdown
def test_a_scanned_locked_or_damaged_file_is_a_bad_row_with_its_cause(train, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    write_pdf(folder / "figure.pdf", [LEFT], None, [RIGHT])
    write_pdf(folder / "scan.pdf", None, None, [LEFT])
    write_pdf(folder / "blank.pdf", [])
    plain = (folder / "figure.pdf").read_bytes()
    encryption = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >> /ID [<00> <00>]"
    (folder / "locked.pdf").write_bytes(plain.replace(b"trailer\n<<", b"trailer\n<< " + encryption.encode()))
    (folder / "locked.docx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    (folder / "half.docx").write_bytes(write_docx(tmp_path / "a.docx").read_bytes()[:100])
    causes = {"scan.pdf": "scanned", "blank.pdf": "no text", "locked.pdf": "password", "locked.docx": "password"}
    causes["half.docx"] = "complete"

    assert "blank.pdf" in train("clm", status=2, dataset_name=folder)
    printed = train("clm", dataset_name=folder, skip_bad_rows=True, max_dropped_fraction=1, dry_run=True).splitlines()
    for name, cause in (causes | {"figure.pdf": "1 of 3 pages"}).items():
        assert any(f"{name}: " in line and cause in line for line in printed), name
    assert any("6 read, 1 kept" in line for line in printed)


def test_without_the_extra_the_message_names_it(train, monkeypatch, tmp_path):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "markitdown" and find_spec(name, *rest)
    )
    assert ".[documents]" in train("clm", status=2, dataset_name=write_docx(tmp_path / "a.docx"))


def test_a_document_beside_files_of_rows_is_not_data(train, tmp_path):
    (folder := tmp_path / "set").mkdir()
    tiny.write_rows(folder / "rows.jsonl", tiny.rows("sft", 3))
    write_docx(folder / "guidelines.docx")
    printed = train("sft", dataset_name=folder, dry_run=True)
    assert "3 read" in printed and "guidelines.docx" in printed


@pytest.mark.parametrize(
    ("names", "row_count"),
    [
        (["a.txt", "b.md"], 2),
        (["a.txt", "b.txt"], 2),
        (["a.txt"], 2),
        (["train.txt", "test.txt"], 4),
        (["train-001.txt", "train-002.txt"], 4),
    ],
)
def test_a_text_file_is_one_document_among_other_documents(names, row_count, tmp_path):
    for name in names:
        (tmp_path / name).write_text(f"The prose of {name}\nis wrapped.\n")
    assert len(texts(tmp_path)) == row_count
    assert len(texts(tmp_path / "*.*")) == row_count
