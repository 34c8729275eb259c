"""A text file is read as it was written, or is refused with the --encoding that reads it."""

# ruff: noqa: RUF001

import gzip
import re
from itertools import islice
from pathlib import Path

import pytest

from recipes.data.read.options import ReadOptions
from recipes.data.read.readers import read_file
from trainers import Refusal

from support import tiny

HEADER = "question,answer\n"
ASCII_ROWS = "What is the name of this thing?,A cat\n" * 10_000  # several blocks
GERMAN = "Wie groß ist die Straße? Schöne Grüße aus München"
RUSSIAN = "Сколько стоит доставка в Москву?"
FOREIGN = [
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("gb18030", "请问这个多少钱？"),
    ("cp932", "配送料はいくらですか"),
    ("iso2022_jp", "配送料はいくらですか"),
    ("iso2022_jp", "こんにちは、お元気ですか"),
    ("mac-roman", GERMAN),
    ("cp850", GERMAN),
    ("iso8859-15", "Das kostet 5 € in München"),
    ("cp1253", "Καλημέρα κόσμε"),
    ("cp1250", "Ile kosztuje przesyłka do Krakowa? Proszę o odpowiedź"),
]


def row(text: str) -> str:
    return f"What does the customer say here?,{text}\n"


def read(path: Path) -> list:
    return [found.fields for found in read_file(str(path), path.name, set(), {"question", "answer"}.__contains__)]


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "text"), FOREIGN)
def test_the_encoding_that_a_refusal_names_gives_the_right_tokens(encoding, text, train, tokens, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + row(text), encoding)
    advised = re.search(r"--encoding ([\w-]+)", train("sft", status=2, dataset_name=path))[1]
    [record] = tokens(path, encoding=advised, max_length=None)
    assert tiny.trained_texts(record, tiny.tokenizer()) == [f"{text}<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", ASCII_ROWS], ids=["at once", "late"])
@pytest.mark.parametrize("utf", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("encoding", "text"), [*FOREIGN, ("cp1252", GERMAN), ("utf-16-le", RUSSIAN), ("utf-8", GERMAN)]
)
def test_the_flag_for_one_file_garbles_no_other(encoding, text, utf, before, tmp_path):
    for name, saved_as in (("a.csv", encoding), ("b.csv", utf)):
        path = tmp_path / name
        path.write_text(HEADER + before + row(text), saved_as)
        rows = read_file(str(path), name, set(), {"question", "answer"}.__contains__, ReadOptions(encoding=encoding))
        assert [found.fields for found in rows][-1]["answer"] == text


def test_a_replacement_character_in_valid_utf8_is_no_damage(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("caf\ufffd or café\n", "utf-8")
    rows = read_file(str(path), path.name, set(), bool, ReadOptions(encoding="cp1251"))
    assert [found.fields for found in rows] == [{"text": "caf\ufffd or café"}]


def test_damaged_utf8_is_an_error_under_another_files_flag_too(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(f"{RUSSIAN}\n".encode() + b"caf\xe9 au lait\n")
    with pytest.raises(Refusal, match=r"a\.txt, line 2"):
        list(read_file(str(path), path.name, set(), bool, ReadOptions(encoding="cp1251")))


def test_a_folder_in_two_encodings_is_trained_as_it_was_written(train, tokens, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text(HEADER + row(RUSSIAN), "cp1251")
    (tmp_path / "data/b.csv").write_text(HEADER + row(GERMAN), "utf-8")
    records = tokens(tmp_path / "data", encoding="cp1251", max_length=None)
    texts = [text for record in records for text in tiny.trained_texts(record, tiny.tokenizer())]
    assert texts == [f"{RUSSIAN}<|im_end|>", f"{GERMAN}<|im_end|>"]
    printed = train("sft", dataset_name=tmp_path / "data", encoding="cp1251", dry_run=True, max_length=None)
    assert re.search(r"b\.csv.*UTF-8.*--encoding", printed)


@pytest.mark.parametrize(("encoding", "text"), FOREIGN)
def test_one_foreign_row_late_in_an_ascii_file_is_refused(encoding, text, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + ASCII_ROWS + row(text), encoding)
    with pytest.raises(Refusal, match=r"a\.csv, line 10002: .*--encoding"):
        read(path)


def test_another_script_is_refused_long_after_a_character_that_windows_1252_shares(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + row("I don’t know") + ASCII_ROWS + row(RUSSIAN), "cp1251")
    with pytest.raises(Refusal, match=r"line 10003: .*--encoding cp1251"):
        read(path)


@pytest.mark.parametrize("text", [GERMAN, "café", "Non so perché la consegna è così lenta", "It’s “fine” – really…"])
def test_western_text_is_read_without_a_flag(text, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + row(text) + ASCII_ROWS + row(text), "cp1252")
    rows = read(path)
    assert rows[0]["answer"] == rows[-1]["answer"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["plain words", GERMAN, RUSSIAN, "一个问题，请问这个多少钱"])
def test_each_utf_is_read_with_or_without_a_byte_order_mark(text, encoding, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(f"{text}\n".encode(encoding) * 3)  # as `cat` joins three files
    assert read(path) == [{"text": text}] * 3


@pytest.mark.parametrize("text", [GERMAN, *(text for _, text in FOREIGN)])
def test_utf8_with_a_damaged_byte_is_an_error_with_its_line(text, tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes((HEADER + row(text)).encode() + b"why,caf\xe9 au lait\n")
    with pytest.raises(Refusal, match=r"a\.csv, line 3: .*utf-8"):
        read(path)


@pytest.mark.parametrize("between", ["", ASCII_ROWS], ids=["near", "far"])
@pytest.mark.parametrize(
    ("first", "second"),
    [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("ascii", "utf-16-le"), ("utf-8", "utf-16"), ("cp1252", "utf-16-le")],
)
def test_joined_files_in_two_encodings_are_refused(first, second, between, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(f"{GERMAN}\n{between}".encode(first, "ignore") + f"{GERMAN}\n".encode(second))
    with pytest.raises(Refusal, match="--encoding"):
        read(path)


@pytest.mark.parametrize(("encoding", "text"), [("ascii", "plain"), ("cp1252", GERMAN), ("utf-16", RUSSIAN)])
def test_the_first_rows_are_read_without_the_files_end(encoding, text, tmp_path):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress((f"{text}\n" * 200_000).encode(encoding), 1) + b"no gzip")
    rows = read_file(str(path), path.name, set(), bool)
    assert [found.fields for found in islice(rows, 3)] == [{"text": text}] * 3


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_damaged_character_among_ascii_is_an_error_with_its_line(line_end, tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes((HEADER + ASCII_ROWS).replace("\n", line_end).encode() + b"why,un caf\xc3\xc3\xa9 noir\xc3\n")
    with pytest.raises(Refusal, match=r"a\.csv, line 10002: "):
        read(path)


def test_damage_after_a_byte_order_mark_is_an_error_with_its_line(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes((HEADER + row("cat")).encode("utf-8-sig") + b"why,\xe9 \xe8 \xe0\n")
    with pytest.raises(Refusal, match="line 3"):
        read(path)
