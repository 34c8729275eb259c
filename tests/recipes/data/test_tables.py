"""A table's rows are what its sheet shows, or they are counted as bad."""

import datetime
import zipfile

import openpyxl
import pytest

from recipes.data.read.readers import read_file
from recipes.data.types import BadRow

from support import tiny

HEADER = ("question", "answer")


def read(path, notes=None):
    rows = read_file(str(path), path.name, set() if notes is None else notes, lambda name: name.lower() in HEADER)
    return [row.fields for row in rows]


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in (HEADER, *rows):
        book.active.append(row)
    return book


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (lambda sheet: sheet.cell(3, 2, '=A3&"!"'), ["answer", "formula"]),
        (lambda sheet: sheet.merge_cells("B2:B3"), ["answer", "merged"]),
        (lambda sheet: setattr(sheet.row_dimensions[3], "hidden", True), ["hidden"]),
    ],
    ids=["formula", "merged", "filtered"],
)
def test_a_row_that_the_sheet_doesnt_show_whole_is_bad(change, facts, train, tokens, tmp_path):
    book = workbook(("why", "red"), ("how", "cat"), ("what", "dog"))
    change(book.active)
    book.save(path := tmp_path / "a.xlsx")
    message = train("sft", status=2, dataset_name=path).partition("a.xlsx, row 3")[2]
    assert all(fact in message for fact in facts)
    kept = tokens(path, skip_bad_rows=True, max_dropped_fraction=0.5)
    assert kept == tokens([{"question": "why", "answer": "red"}, {"question": "what", "answer": "dog"}])


def test_a_sheet_that_is_not_read_is_counted(tmp_path):
    book, notes = workbook(("why", "red")), set()
    more = book.create_sheet("More")
    for row in [("how", "cat"), ("what", "dog")]:
        more.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert len(read(path, notes)) == 1
    [note] = notes
    assert all(fact in note for fact in ("a.xlsx", "More", "2"))


@pytest.mark.parametrize(
    ("value", "format", "text"),
    [
        (datetime.datetime(2024, 3, 9), 'ggge"年"m"月"d"日"', "2024-03-09"),
        (datetime.time(15, 5), "h:mm A/P", "15:05:00"),
        ("Order_x0020_Date", "General", "Order_x0020_Date"),
        ("Order_x005F_x0020_Date", "General", "Order_x0020_Date"),  # as a spreadsheet stores that text
        *((45360, number, "2024-03-09") for number in (27, 31, 32, 55, 57, 58)),
    ],
)
def test_a_regional_date_is_in_iso_form_and_text_stays_as_typed(value, format, text, tmp_path):
    book = workbook(("why", value))
    book.active["B2"].number_format = format if isinstance(format, str) else "0.00"
    book.save(tmp_path / "draft.xlsx")
    with zipfile.ZipFile(tmp_path / "draft.xlsx") as draft, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as final:
        for name in draft.namelist():  # openpyxl can't write a built-in format that it doesn't know
            final.writestr(name, draft.read(name).replace(b'numFmtId="2"', f'numFmtId="{format}"'.encode()))
    assert read(tmp_path / "a.xlsx") == [{"question": "why", "answer": text}]


def test_joined_files_are_read_by_each_ones_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,answer\nq1,a1\nANSWER,Question\na2,q2\nQuestion,Answer\nq3,a3\n")
    assert read(path) == [{"question": f"q{number}", "answer": f"a{number}"} for number in (1, 2, 3)]


def test_no_column_is_lost_to_another_of_its_name(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,note,note\nq,a,b\n")
    assert read(path) == [{"question": "q", "note": "a", "note.1": "b"}]


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!", "#NV", "#BEZUG!", "#ERROR!"])
def test_excels_error_in_a_csv_is_a_bad_row_where_it_is_used(error, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"question,answer,aside\nwhy,{error},\nwhat is {error}?,red,{error}\n")
    bad, good = read(path)
    assert isinstance(bad, BadRow) and error in str(bad) and good["answer"] == "red"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Привет, мир"), ("cp1251", "Да"), ("gb18030", "你好世界"), ("cp932", "こんにちは")],
)
def test_another_script_is_read_only_with_its_encoding(encoding, text, train, tokens, tmp_path):
    (path := tmp_path / "a.csv").write_text(f'question,answer\nwhy,"{text}"\n', encoding)
    assert "--encoding" in train("sft", status=2, dataset_name=path)
    assert tokens(path, encoding=encoding) == tokens([{"question": "why", "answer": text}])


def test_a_text_beside_another_column_is_refused_with_both_readings(train, tokens, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,category\nwhy,cat\n")
    printed = train("sft", status=2, dataset_name=path)
    for flag in ("--prompt_template '{text}'", "--answer_columns category", "--columns text=text"):
        assert flag in printed
    [answered], [whole] = (
        tokens(path, prompt_template="{text}", answer_columns="category"),
        tokens(path, columns="text=text"),
    )
    assert tiny.trained_texts(answered, tiny.tokenizer()) == ["cat<|im_end|>"]
    assert tiny.trained_texts(whole, tiny.tokenizer()) == ["why</s>"]
