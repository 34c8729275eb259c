"""Files as people save them give the same rows as a clean one, or a message that names the place."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from recipes.data.read.options import MAX_ROW_CHARACTERS
from recipes.data.read.readers import read_file
from recipes.data.types import BadRow
from trainers import Refusal

from support import tiny

ROWS = [
    {"prompt": "007", "completion": "1.10"},
    {"prompt": "NA", "completion": "null"},
    {"prompt": "2020-01-02", "completion": ' café, "quoted"; and\na second line €'},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows=ROWS, delimiter=",", header=("prompt", "completion"), suffix=()):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *([*r.values(), *suffix] for r in rows)]
    )
    return text.getvalue()


def read(path):
    return [row.fields for row in read_file(str(path), path.name, set(), lambda name: name in ("prompt", "completion"))]


FILES = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf_and_blanks.jsonl": LINES.replace("\n", "\r\n\r\n").encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "objects.json": "".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "bare_number.jsonl": LINES.replace('"1.10"', "1.10").encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.csv.bz2": bz2.compress(as_csv().encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "windows.CSV": as_csv(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "unicode.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "title.csv": ("My data,\n,\n" + as_csv(header=(" Prompt ", "COMPLETION")) + ",\n").encode(),
    "hint.csv": ("sep=|\n" + as_csv(delimiter="|")).encode(),
    "trailing_comma.csv": as_csv(suffix=[""]).encode(),
}


@pytest.mark.parametrize("name", [*FILES, "a.xlsx", "a.parquet", "saved", "saved_splits"])
def test_text_reaches_the_tokenizer_as_typed(name, tokens, tmp_path):
    path = tmp_path / name
    if name in FILES:
        path.write_bytes(FILES[name])
    elif name == "a.xlsx":
        book = openpyxl.Workbook()
        cells = [
            ["A title"],
            [],
            ["Prompt", "Completion"],
            [7, 1.1],
            ["NA", "null"],
            [datetime.date(2020, 1, 2), ROWS[2]["completion"]],
        ]
        for row in cells:
            book.active.append(row)
        book.active["A4"].number_format, book.active["B4"].number_format = "000", "0.00"
        book.save(path)
    elif name == "a.parquet":
        Dataset.from_list(ROWS).to_parquet(path)
    else:
        rows = Dataset.from_list(ROWS)
        (rows if name == "saved" else DatasetDict(train=rows)).save_to_disk(path)
    texts = [tiny.tokenizer().decode(record["input_ids"]) for record in tokens(path)]
    assert texts == [row["prompt"] + row["completion"] + "</s>" for row in ROWS]


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1, max_size=20).filter(str.strip)
TABLES = st.lists(st.fixed_dictionaries({"prompt": TEXT, "completion": TEXT}), min_size=1, max_size=5)


@given(
    TABLES,
    st.sampled_from([",", ";", "\t", "lines", "array"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_text_survives_any_container(tmp_path_factory, rows, form, encoding, crlf):
    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    texts = {
        "lines": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "array": json.dumps(rows, indent=1),
    }
    path = tmp_path_factory.mktemp("any") / ("a.json" if form in texts else "a.csv")
    text = texts[form] if form in texts else as_csv(rows, form)
    path.write_bytes(text.replace("\n", "\r\n" if crlf else "\n").encode(encoding))
    assert read(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", LINES + '{"prompt": "x", "compl\n', "line 4: .*JSON"),
        ("a.jsonl", '{"prompt": oops\n' + LINES, "line 1: .*JSON"),
        ("a.jsonl", LINES + '{"prompt": "x", "completion": {"a": 1}}', "line 4: .*completion"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', r"line 1: .*messages\[0\].*narrator"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*uD800"),
        ("a.jsonl", '{"frage": "x", "antwort": "y"}', "frage, antwort.*--columns"),
        ("a.jsonl", '{"input_ids": [1, 99999]}', "line 1: .*99999"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, r"line 1: .*\b64\b"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 70 + "]" * 70 + "}", r"line 1: .*\b64\b"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "line 14: .*array"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: .*cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: .*--table_quotes"),
        ("a.csv", "prompt,completion\né,b\n".encode() + b"caf\xe9,d\n", "line 3: .*utf-8"),
        ("a.csv", "prompt,completion\né,caf".encode() + b"\xe9\n", "line 2: .*utf-8"),
        ("a.csv", b"text\ncaf\xe9\n" + "你好\n".encode(), "line 2: .*utf-8"),
        ("a.txt", b"caf\xe9" + b"\n" * 200_000 + "你好".encode(), "line 200001: .*UTF-8"),
        ("a.csv", "```csv\ntext\na\n```\n", "Markdown"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "end-of-stream"),
        ("a.xlsx", "not a workbook", "zip"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_place(name, content, expected, train, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    printed = train("sft", status=2, dataset_name=tmp_path / name)
    assert re.search(f"{re.escape(name)}.*{expected}", printed)


def test_an_empty_file_is_refused(train, tmp_path):
    (path := tmp_path / "a.jsonl").touch()
    assert re.search(r"(?i)\b(no rows|empty)\b", train("sft", status=2, dataset_name=path))


WESTERN = st.sampled_from(["Schöne Grüße aus München", "I don\u2019t know", "Não sei", "crème brûlée", "5 €"])


@given(
    st.lists(WESTERN, min_size=1, max_size=4),
    st.integers(0, 20_000),
    st.sampled_from(["cp1252", "utf-8", "utf-16-le", "utf-16-be"]),
)
def test_an_encoding_is_recognised_however_late_it_shows(tmp_path_factory, words, ascii_rows, encoding):
    rows = [{"prompt": "plain", "completion": "text"}] * ascii_rows
    rows += [{"prompt": word, "completion": "c"} for word in words]
    (path := tmp_path_factory.mktemp("any") / "a.csv").write_bytes(as_csv(rows).encode(encoding))
    assert read(path) == rows


def test_the_report_names_an_encoding_and_the_flag_overrides_it(train, tokens, tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("text\ncafé\n".encode("cp1252"))
    assert re.search(r"a\.csv.*Windows-1252.*--encoding", train("sft", dataset_name=path, dry_run=True))
    path.write_bytes("text\nПривет мир\n".encode("cp1251"))  # noqa: RUF001
    assert "--encoding cp1251" in train("sft", status=2, dataset_name=path)
    assert tiny.tokenizer().decode(tokens(path, encoding="cp1251")[0]["input_ids"]) == "Привет мир</s>"
    assert re.search(r"a\.csv, line 2: .*utf-8", train("sft", status=2, dataset_name=path, encoding="utf-8"))


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Сколько стоит?", "koi8-r"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("你好世界", "gb18030"),
        ("こんにちは", "cp932"),
    ],
)
def test_another_script_is_not_taken_for_windows_1252(line, encoding, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(f"{line}\n".encode(encoding))
    with pytest.raises(Refusal, match="--encoding"):
        read(path)


def test_a_row_beyond_the_size_limit_is_bad_and_the_next_is_read(tmp_path):
    (path := tmp_path / "a.txt").write_text("a" * (MAX_ROW_CHARACTERS + 5) + "\nnext\n")
    large, following = read(path)
    assert isinstance(large, BadRow) and following == {"text": "next"}


READS_AND_LISTS_IMPORTS = """
import sys
from recipes.data.read.sources import Source, find_collection

for path in sys.argv[1:]:
    assert len(list(Source(find_collection(path), "train").rows(set(), bool))) == 3
    print(*sorted({"torch", "datasets", "openpyxl"} & sys.modules.keys()))
"""


def test_reading_imports_only_the_libraries_that_a_format_needs_and_never_torch(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES, "utf-8")
    (tmp_path / "a.csv").write_text(as_csv(), "utf-8")
    book = openpyxl.Workbook()
    for row in [ROWS[0].keys(), *(row.values() for row in ROWS)]:
        book.active.append(list(row))
    book.save(tmp_path / "a.xlsx")
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")

    paths = [tmp_path / name for name in ("a.jsonl", "a.csv", "a.xlsx", "a.parquet", "saved")]
    printed = subprocess.check_output([sys.executable, "-c", READS_AND_LISTS_IMPORTS, *paths], text=True)
    assert printed.splitlines() == ["", "", "openpyxl", "datasets openpyxl", "datasets openpyxl"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_row_without_its_closing_brace_is_reported_at_its_end(line_end, train, tmp_path):
    good = '{"text": "red cat"}'
    path = tmp_path / "rows.jsonl"
    path.write_bytes(line_end.join([good, good[:-1], good, ""]).encode())
    printed = train("sft", status=2, dataset_name=path, dry_run=True)
    assert "rows.jsonl, line 2" in printed
    assert f"column {len(good)}" in printed
