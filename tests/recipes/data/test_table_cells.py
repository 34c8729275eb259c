"""Every cell of a table is read or reported, and a CSV file that this package writes is read back as it was given."""

import csv
import re
import shutil
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.data.read.readers import read_file
from recipes.data.types import BadRow
from recipes.storage.outputs import csv_lines
from trainers import Refusal

from support import tiny

FORMULAS = [
    {"id": "007", "phone": "+49 30 1234", "amount": "-5 €", "prompt": "=1+1"},
    {"id": "1234567890123456789", "phone": "@bob", "amount": "+5", "prompt": "- first"},
    {"id": "1-2", "phone": "-1e-5", "amount": "-", "prompt": "007"},
    {"id": "MAR1", "phone": "'tis", "amount": "12", "prompt": "'=quoted"},
]


def read(path: Path, notes: set[str] | None = None) -> list:
    is_known = {"question", "answer", "text", "problem", "system", "input"}.__contains__
    return [row.fields for row in read_file(str(path), path.name, set() if notes is None else notes, is_known)]


def write_table(path: Path, table: list[list[str]]) -> Path:
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in table:
            book.active.append([cell or None for cell in line])
        book.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)
    return path


def stored_cells(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_row_whose_values_are_known_column_names_is_trained(name, tokens, tmp_path):
    table = [["Body", "Type", "Team"], ["why", "problem", "system"], ["how", "question", "input"]]
    options = {"prompt_template": "{Body} {Type}", "answer_columns": "Team"}
    expected = [{"question": "why problem", "answer": "system"}, {"question": "how question", "answer": "input"}]
    assert tokens(write_table(tmp_path / name, table), **options) == tokens(expected)


@pytest.mark.parametrize("other", [["input", "text", ""], ["id", "answer", "question"]])
def test_the_header_of_a_file_with_other_columns_is_not_trained(other, tmp_path):
    rows = read(write_table(tmp_path / "a.csv", [["question", "answer", "source"], ["why", "red", "web"], other]))
    assert [type(row) for row in rows] == [dict, BadRow]


@pytest.mark.parametrize(
    "table",
    [
        [["question", "answer"], ["why", "a|problem|system|input|b"], ["how", "so"]],
        [["text"], ["problem;system"], ["one"], ["two"]],
    ],
)
def test_known_names_inside_a_cell_choose_no_separator(table, tmp_path):
    assert read(write_table(tmp_path / "a.csv", table)) == [dict(zip(table[0], row, strict=True)) for row in table[1:]]


def test_a_first_row_of_known_names_doesnt_replace_a_header_of_unknown_ones(tmp_path):
    with pytest.raises(Refusal, match=r"a\.csv.*line 2"):
        read(write_table(tmp_path / "a.csv", [["Type", "Team"], ["problem", "system"], ["bug", "web"]]))


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_cells_under_empty_header_cells_are_read(name, tokens, tmp_path):
    table = [["question", "answer", "", ""], ["why", "red", "", "checked"], ["how", "cat", "", ""]]
    path = write_table(tmp_path / name, table)
    plain = [{"question": "why", "answer": "red"}, {"question": "how", "answer": "cat"}]
    assert read(path) == [plain[0] | {"Unnamed: 3": "checked"}, plain[1]]
    assert tokens(path) == tokens(plain)


def test_an_unquoted_separator_is_noticed_though_every_line_ends_in_one(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer,\nwhy,red,\nwell, how,cat,\n")
    good, bad = read(path)
    assert good == {"question": "why", "answer": "red"}
    assert isinstance(bad, BadRow)


def test_each_cell_is_read_or_reported(tmp_path):
    header = ["", "question", "", "note", "note.1", "note"]
    notes: set[str] = set()
    [row] = read(write_table(tmp_path / "a.csv", [header, list("0abcde"), header]), notes)
    assert list(row.values()) == list("abcde")
    assert any("column 1" in note for note in notes)
    assert any("line 3" in note for note in notes)


def test_generated_answers_are_safe_in_a_spreadsheet_and_train_as_they_were_given(serve, cli, tokens, tmp_path):
    source = write_table(tmp_path / "in.csv", [list(FORMULAS[0]), *(list(row.values()) for row in FORMULAS)])
    server = serve(lambda _: "=SUM(1)")
    cli("generate", "big", base_url=server.url, dataset_name=source, output_file=tmp_path / "out.csv")

    _, *rows = stored_cells(tmp_path / "out.csv")
    assert [row[0] for row in rows] == ["'007", "'1234567890123456789", "'1-2", "'MAR1"]
    assert {cell for row in rows for cell in row if not cell.startswith("'")} == {"12", ""}

    expected = [row | {"answer": "=SUM(1)"} for row in FORMULAS]
    options = {"prompt_template": "{id} {phone} {amount} {prompt}", "answer_columns": "answer"}
    copied = shutil.copy(tmp_path / "out.csv", tmp_path / "copied.csv")
    assert tokens(copied) == tokens(expected)
    assert tokens(copied, **options) == tokens(expected, **options)
    saved_again = write_table(tmp_path / "edited.xlsx", stored_cells(copied))
    assert tokens(saved_again, **options) == tokens(expected, **options)


def test_another_tools_apostrophes_are_text(tokens, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('"question","answer"\r\n"why","\'=1+1"\r\n"how","\'007_x000D_"\r\n', "utf-8-sig")
    trained = [tiny.trained_texts(record, tiny.tokenizer()) for record in tokens(path)]
    assert trained == [["'=1+1<|im_end|>"], ["'007_x000D_<|im_end|>"]]


def test_joined_outputs_are_each_read_by_their_own_header(tmp_path):
    rows = [{"question": "why", "answer": answer} for answer in ("red", "=1", "cat", "'007")]
    path = tmp_path / "a.csv"
    path.write_bytes("".join(text for row in rows for text in csv_lines([row])).encode())
    assert read(path) == rows


def test_numbers_stay_numbers_and_a_plain_table_gets_no_further_column():
    text = "".join(csv_lines([{"answer": "Room 5", "score": -0.25, "line": 12, "cut": True, "note": None}]))
    assert text == '\ufeff"answer","score","line","cut","note"\r\n"Room 5","-0.25","12","true",""\r\n'


PIECES = [*"'=+-@\",;|\t\r\n\0\ufeff _07.eé", "x000D", "_x000D_", "_x005F_", "true", "(cells escaped with ')"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(st.characters(codec="utf-8"), max_size=8)


@settings(max_examples=500)
@given(CELLS.filter(str.strip), st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4))
def test_any_table_is_read_back_exactly_and_holds_no_formula(tmp_path_factory, name, pairs):
    rows = [{"question": f"q{first}", "answer": first, name: second} for first, second in pairs]
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_bytes("".join(csv_lines(rows)).encode())
    assert read(path) == rows
    for line in stored_cells(path):
        assert not any(re.match(r"\s*([=+@]|-(?!\d+$)|0\d+$)", cell) for cell in line)
