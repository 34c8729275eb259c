"""`recipes audit --write_clean`, and the row's own columns in audit.csv."""

import csv
import gzip
import json
import os
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset
from pyarrow import feather

from recipes import audit
from recipes.audits import auditing
from recipes.storage.outputs import csv_lines
from recipes.toolkit import read_rows
from trainers import Refusal

from support import tiny, vision

WORDS = [f"{one}{other}" for one in tiny.WORDS for other in tiny.WORDS]
TICKETS = [
    {"id": "007", "question": "Où est\nma carte?", "answer": "=1+1"},
    {"id": "1.10", "question": "Où est\nma carte?", "answer": "=1+1"},  # a duplicate
    {"id": "12345678901234567890", "question": 'Is it 5" wide?', "answer": "'tis"},
    {"id": "4", "question": "No answer", "answer": ""},  # unusable
    {"id": "5", "question": "Why?", "answer": "007"},
]
KEPT_TICKETS = TICKETS[::2]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(draw, count=20):
    return " ".join(draw.choices(WORDS, k=count))


def distinct_rows(count):
    draw = random.Random(0)
    return [{"id": number, "question": text(draw), "answer": text(draw)} for number in range(count)]


def write_jsonl(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    return tiny.write_rows(Path(name), rows)


def write_workbook(name, rows):
    workbook = openpyxl.Workbook()
    for values in [list(rows[0]), *(list(row.values()) for row in rows)]:
        workbook.active.append(values)
        for cell in workbook.active[workbook.active.max_row]:
            cell.data_type = "s"
    workbook.save(name)


def write_table(name, rows, delimiter=","):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    ".jsonl": write_jsonl,
    ".json": lambda name, rows: Path(name).write_text(json.dumps(rows, indent=2)),
    ".csv": write_table,
    ".tsv": lambda name, rows: write_table(name, rows, "\t"),
    ".escaped.csv": lambda name, rows: Path(name).write_text("".join(csv_lines(rows)), newline=""),
    ".xlsx": write_workbook,
    ".parquet": lambda name, rows: pq.write_table(pa.Table.from_pylist(rows), name),
    ".feather": lambda name, rows: feather.write_feather(pa.Table.from_pylist(rows), name),
}


def columns_in(name, **flags):
    _, rows = read_rows(dataset_name=name, **flags)
    return [row.columns for row in rows]


@pytest.fixture
def cleaned(cli):
    """Write rows as JSON Lines, run the command on them, and return the rows of the copy."""

    def run(rows, **flags):
        cli("audit", dataset_name=write_jsonl("rows.jsonl", rows), write_clean="clean.jsonl", **flags)
        return tiny.read_rows("clean.jsonl")

    return run


@pytest.fixture
def refused(cli, monkeypatch):
    """Check that the command is refused before it audits any row, and return what it printed."""

    def run(**flags):
        with monkeypatch.context() as patch:
            patch.delattr(auditing, "check_without_model")
            return cli("audit", status=2, **flags)

    return run


# audit.csv


def test_findings_have_the_rows_own_columns_after_the_audits(cli):
    row = '{"id": "007", "version": 1.10, "question": "Why?", "Answer": "=A1", "row_answer": "x", "tags": ["é", "b"]}\n'
    Path("rows.jsonl").write_text(row * 2)
    cli("audit", dataset_name="rows.jsonl", output_dir="audit")

    header, line = csv.reader(Path("audit/audit.csv").read_text("utf-8-sig").splitlines())
    assert header[:-1] == [*auditing.COLUMNS, "id", "version", "question", "row_row_Answer", "row_answer", "tags"]
    assert line[len(auditing.COLUMNS) : -1] == ["'007", "'1.10", "Why?", "'=A1", "x", '["é", "b"]']
    found = audit.run(dataset_name="rows.jsonl")
    assert (found["findings"][0]["id"], found["findings"][0]["tags"], found["removed"]) == ("007", ["é", "b"], {})


def test_image_bytes_are_not_written_to_the_findings(cli):
    vision.draw(Path("a.png"), 0)
    image = {"bytes": Path("a.png").read_bytes(), "path": "a.png"}
    rows = [{"image": image, "question": "What?", "answer": answer} for answer in ("a", "a", "")]
    rows.append({"image": image, "question": "<image><image>Two?", "answer": "b"})
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    cli("audit", dataset_name="rows.parquet", output_dir="audit", write_clean="audit/clean.parquet")
    assert "PNG" not in Path("audit/audit.csv").read_text()
    assert pq.read_table("audit/clean.parquet").to_pylist() == rows[:1]


# Which rows are removed


def test_only_duplicates_leaks_and_unusable_rows_are_removed():
    rows = [row | {"answer": ("billing", "delivery")[row["id"] % 2]} for row in distinct_rows(30)]
    doubtful = [
        rows[0] | {"question": rows[0]["question"].upper()},
        rows[1] | {"answer": "billing"},
        {"question": "Where is it?", "answer": "delivrey"},
    ]
    repeats = [rows[2] | {"id": 99}, doubtful[0]]
    write_jsonl("rows.jsonl", [*rows, *doubtful, *repeats, {"question": "No answer"}])
    write_jsonl("test.jsonl", rows[29:])
    before = [Path(name).read_bytes() for name in ("rows.jsonl", "test.jsonl")]

    found = audit.run(dataset_name="rows.jsonl", eval_dataset_name="test.jsonl", write_clean=Path("clean.jsonl"))
    assert tiny.read_rows("clean.jsonl") == [*rows[:29], *doubtful]
    assert found["removed"] == {
        "unusable": ["rows.jsonl, line 36"],
        "duplicate": ["rows.jsonl, line 34", "rows.jsonl, line 35"],
        "leak": ["rows.jsonl, line 30"],
    }
    assert found["counts"]["duplicate"] == 2
    assert [Path(name).read_bytes() for name in ("rows.jsonl", "test.jsonl")] == before


def test_every_train_row_that_gives_an_eval_row_away_is_removed(cleaned):
    secret, *rows = distinct_rows(400)
    opening = [tiny.turn("user", secret["question"]), tiny.turn("assistant", "Which?")]
    leaks = [
        secret,
        secret | {"answer": "Another answer"},
        secret | {"system": "Be brief."},
        {"messages": [*opening, tiny.turn("user", "That one"), tiny.turn("assistant", "Fine")]},
        *(secret | {"question": f"{secret['question']} {word}"} for word in WORDS[:25]),
    ]
    assert cleaned([*leaks, *rows], eval_dataset_name=write_jsonl("test.jsonl", [secret])) == rows


@pytest.mark.parametrize("seed", range(12))
def test_an_audit_of_the_copy_finds_no_duplicate_leak_or_unusable_row(seed):
    draw = random.Random(seed)
    questions = [text(draw, draw.choice([2, 6, 20])) for _ in range(60)]

    def new_row(number, question):
        question = draw.choice([question, question, question.upper(), f"{question} {text(draw, 1)}"])
        return {"id": str(number), "question": question, "answer": draw.choice(["yes", "no", "a\nb, c"] * 4 + [""])}

    rows = [new_row(number, draw.choice(questions)) for number in range(200)]
    write_jsonl("test.jsonl", [new_row(0, question) | {"answer": "yes"} for question in questions[:15]])
    extension = list(WRITERS)[seed % len(WRITERS)]
    WRITERS[extension](f"rows{extension}", rows)
    flags = {"eval_dataset_name": "test.jsonl", "table_quotes": "csv"}

    removed = audit.run(dataset_name=f"rows{extension}", write_clean=f"clean{extension}", **flags)["removed"]
    assert all(removed.values())
    gone = {location for locations in removed.values() for location in locations}
    _, listed = read_rows(dataset_name=f"rows{extension}")
    assert columns_in(f"clean{extension}") == [row.columns for row in listed if row.location not in gone]
    counts = audit.run(dataset_name=f"clean{extension}", **flags)["counts"]
    assert counts.keys() & {"duplicate", "eval row in train", "unusable"} == set()


def test_rows_that_are_held_out_are_copied_too(cleaned):
    rows = distinct_rows(20)
    assert cleaned(rows * 2, eval_fraction=0.5) == rows


def test_an_input_row_is_removed_only_if_all_rows_made_from_it_are(cleaned, monkeypatch):
    def read_with_two_parts(**settings):
        files, listed = read_rows(**settings)
        first, second, third, fourth, _ = listed
        return files, [first, second._replace(source_location=third.location), third, fourth]

    monkeypatch.setattr(auditing, "read_rows", read_with_two_parts)
    one, other = distinct_rows(2)
    assert cleaned([one, other, one, one, one]) == [one, other, one, one]


def test_good_rows_of_another_kind_stay(cleaned):
    rows = distinct_rows(20)
    pair = {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}
    rated_bad = {"question": "How?", "answer": "No idea.", "label": False}
    assert cleaned([*rows, pair, pair | {"chosen": ""}, rated_bad, {"colour": "red"}]) == [*rows, pair, rated_bad]


def test_a_text_without_its_label_is_not_taken_for_a_document(cleaned):
    rows = [{"text": row["question"], "topic": "a"} for row in distinct_rows(5)]
    assert cleaned([*rows, {"text": "Why?"}], prompt_template="{text}", answer_columns="topic") == rows


def test_without_an_answer_only_rows_that_are_equal_in_all_columns_are_duplicates(cleaned):
    rows = [{"question": "Why?", "topic": "a"}, {"question": "Why?", "topic": "b"}]
    assert cleaned([*rows, rows[0]]) == rows


def test_many_unusable_rows_are_removed_only_on_request(cli, cleaned):
    rows = distinct_rows(30) + [{"question": f"Why {number}?", "reply": "So."} for number in range(12)]
    printed = cli("audit", status=2, dataset_name=write_jsonl("rows.jsonl", rows), write_clean="clean.jsonl")
    assert "rows.jsonl, line 31" in printed and "--max_dropped_fraction" in printed
    assert not Path("clean.jsonl").exists()
    assert cleaned(rows, max_dropped_fraction=1) == rows[:30]


def test_a_copy_without_rows_is_refused(cli):
    path = write_jsonl("rows.jsonl", distinct_rows(3))
    assert "--write_clean" in cli("audit", status=2, dataset_name=path, eval_dataset_name=path, write_clean="c.jsonl")
    assert not Path("c.jsonl").exists()


@pytest.mark.slow
def test_a_row_that_the_model_of_the_folds_cannot_score_stays(settings):
    rows = [*tiny.rows("sft", 20), {"question": text(random.Random(0), 500), "answer": "Too long"}]
    options = settings("sft", dataset_name=write_jsonl("rows.jsonl", [*rows, rows[0]]), max_steps=1, max_length=128)
    found = audit.run(**options, folds=2, write_clean="clean.jsonl")
    assert found["counts"]["unusable"] == 1
    assert tiny.read_rows("clean.jsonl") == rows


# The format of the copy


@pytest.mark.parametrize("file_count", [1, 2])
@pytest.mark.parametrize("extension", WRITERS)
def test_the_copy_reads_back_as_the_kept_rows(extension, file_count, cli):
    Path("data").mkdir()
    for number, rows in enumerate([TICKETS] if file_count == 1 else [TICKETS[:2], TICKETS[2:]]):
        WRITERS[extension](f"data/part{number}{extension}", rows)
    cli("audit", dataset_name="data", write_clean=f"clean{extension}")
    assert columns_in(f"clean{extension}") == KEPT_TICKETS


ONE = '{"n": 1.10, "question":"\\u00e9 é \u2028 ]", "answer": "a", "big": 123456789012345678901234567890}'
TWO = '{"answer": "b", "question": "q", "x": NaN}'
# In each text, the parts between < and > are those that the copy omits.
TEXTS = {
    "lines.jsonl": f"\ufeff{ONE}\r\n\r\n<{ONE}\r\n{{broken\r\n>{TWO}",
    "array.json": f"[\n  {ONE},\n  <{ONE},\n  >{TWO}<,\n  {TWO}>\n]\n",
    "array_on_one_line.json": f"[<7, >{ONE}, {TWO}]",
    "wrapper.json": f'{{\n "note": "[x]", "v": 1.10,\n "data": [\n{ONE},\n<{ONE},\n>{TWO}\n], "z": {{"a": []}}\n}}\n',
    "wrappers.jsonl": f'{{"data": [{ONE}<, {ONE}>]}}\n<{{"data": [{ONE}]}}\n>{TWO}\n',
    "objects.json": f"{{\n{ONE[1:]}\n<{{\n{ONE[1:]}\n>{TWO}\n",
    "title.csv": 'sep=;\r\nTickets\r\n\r\nquestion;answer\r\n"é\r\nb";007\r\n<"é\r\nb";007\r\n>5" wide;1.10',
    "joined.csv": "question,answer\nq,a\n<q,a\n>answer,question\nb,r\n<c,too,many\n>",
    "old_mac.tsv": "question\tanswer\rq\ta\r<q\ta\r>r\tb\r",
    "lines.txt": "één\n\n two \x0c 2\n<één\n>three",
}


def original_and_copy(marked_text):
    parts = marked_text.replace(">", "<").split("<")
    return "".join(parts), "".join(parts[::2])


@pytest.mark.parametrize("name", TEXTS)
def test_the_text_of_kept_rows_is_unchanged(name, cli):
    original, expected = original_and_copy(TEXTS[name])
    Path(name).write_bytes(original.encode())
    cli("audit", dataset_name=name, write_clean=f"clean_{name}")
    assert Path(f"clean_{name}").read_bytes().decode() == expected


@pytest.mark.parametrize(
    ("encoding", "word", "flags"),
    [("cp1252", "café", {}), ("utf-16", "café", {}), ("utf-16-be", "café", {}), ("cp932", "表", {"encoding": "cp932"})],
)
def test_the_copy_keeps_the_encoding(encoding, word, flags, cli):
    original, expected = original_and_copy(f"question,answer\n{word},a\n<{word},a\n>Why?,b\n")
    Path("rows.csv").write_bytes(original.encode(encoding))
    cli("audit", dataset_name="rows.csv", write_clean="clean.csv", **flags)
    assert Path("clean.csv").read_bytes() == expected.encode(encoding)


@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".xz", ".zst", ".zip"])
def test_the_copy_is_compressed_as_its_name_says(compression, cli):
    Path("rows.jsonl.gz").write_bytes(gzip.compress(write_jsonl("rows.jsonl", TICKETS).read_bytes()))
    cli("audit", dataset_name="rows.jsonl.gz", write_clean=f"clean.jsonl{compression}")
    assert columns_in(f"clean.jsonl{compression}") == KEPT_TICKETS
    if compression == ".zip":
        assert zipfile.ZipFile("clean.jsonl.zip").namelist() == ["clean.jsonl"]


def test_a_table_keeps_its_schema_and_the_names_of_its_labels(cli):
    columns = {"question": ["a", "a", "b"], "answer": ["x", "x", "y"], "topic": [1, 1, 0], "id": [2**63 - 1, 2, None]}
    dataset = Dataset.from_dict(columns).cast_column("topic", ClassLabel(names=["card", "loan"]))
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("saved")
    cli("audit", dataset_name="rows.parquet", write_clean="clean.parquet")
    cli("audit", dataset_name="saved", write_clean="clean.arrow")

    assert pq.read_schema("clean.parquet").equals(pq.read_schema("rows.parquet"), check_metadata=True)
    for copy in (Dataset(pq.read_table("clean.parquet")), Dataset.from_file("clean.arrow")):
        assert copy.features == dataset.features
        assert copy.to_list() == dataset.to_list()[::2]


def test_a_workbook_keeps_its_sheets_types_and_formats(cli):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "Notes on the export"
    sheet = workbook.create_sheet("Tickets")
    for values in (["question", "answer", "price"], ["q", "a"], ["q", "a"], ["hidden", "b"], ["r", 7, 0.5], ["s", "c"]):
        sheet.append(values)
    sheet.row_dimensions[4].hidden = True
    sheet["B5"].number_format = "000"
    sheet["A5"].hyperlink = "https://example.com/5"
    sheet.merge_cells("C5:C6")
    workbook.save("rows.xlsx")

    cli("audit", dataset_name="rows.xlsx", write_clean="clean.xlsx")
    notes, tickets = openpyxl.load_workbook("clean.xlsx").worksheets
    assert notes["A1"].value == "Notes on the export"
    assert list(tickets.values)[1:] == [("q", "a", None), ("r", 7, 0.5), ("s", "c", None)]
    assert (tickets["A3"].hyperlink.target, str(tickets.merged_cells)) == ("https://example.com/5", "C3:C4")
    assert [row["answer"] for row in columns_in("clean.xlsx")] == ["a", "007", "c"]


def test_a_formula_is_replaced_by_its_result(cli):
    workbook = openpyxl.Workbook()
    for values in (["question", "answer"], ["q", "a"], ["q", "a"], ["r", "=LEN(A4)"]):
        workbook.active.append(values)
    workbook.save("uncomputed.xlsx")
    with zipfile.ZipFile("uncomputed.xlsx") as source, zipfile.ZipFile("rows.xlsx", "w") as computed:
        for name in source.namelist():
            computed.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>1</v>", source.read(name)))

    assert "formulas" in cli("audit", dataset_name="rows.xlsx", write_clean="clean.xlsx")
    assert list(openpyxl.load_workbook("clean.xlsx").active.values)[1:] == [("q", "a"), ("r", 1)]


def test_a_copy_that_would_be_read_differently_is_not_written(cli):
    # Only the duplicate's doubled quote shows that the last two lines are one row.
    Path("rows.csv").write_text('question,answer\nq,5" wide\nq,"5"" wide"\nr,"one\ntwo,three"\n')
    assert "--table_quotes" in cli("audit", status=2, dataset_name="rows.csv", write_clean="clean.csv")
    assert not Path("clean.csv").exists()
    cli("audit", dataset_name="rows.csv", write_clean="clean.csv", table_quotes="csv")


# What is refused


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"dataset_name": "rows.jsonl", "write_clean": "clean.csv"}, ".jsonl"),
        ({"dataset_name": "rows.jsonl", "write_clean": "missing/clean.jsonl"}, "missing"),
        ({"dataset_name": "rows.jsonl", "dataset_train_split": "train[:2]"}, "--dataset_train_split"),
        ({"datasets": [{"path": "rows.jsonl"}, {"path": "data/a.jsonl"}]}, "--dataset_name"),
        ({"dataset_name": "rows.*"}, ".csv"),
        ({"dataset_name": "*.csv", "write_clean": "data/clean.csv"}, "other.csv"),
        ({"dataset_name": "*.parquet", "write_clean": "data/clean.parquet"}, "other.parquet"),
        ({"dataset_name": "*.xlsx", "write_clean": "data/clean.xlsx"}, "rows.xlsx"),
        ({"dataset_name": "documents", "write_clean": "clean.md"}, "a.md"),
        ({"dataset_name": "rows.csv", "write_clean": "audit.csv", "output_dir": "."}, "audit.csv"),
        ({"dataset_name": "data", "write_clean": "data/clean.jsonl"}, "data/clean.jsonl"),
        ({"dataset_name": "data/*.jsonl", "write_clean": "data/clean.jsonl"}, "data/clean.jsonl"),
        ({"dataset_name": "**/a*.jsonl", "write_clean": "all.jsonl"}, "all.jsonl"),
    ],
)
def test_what_cannot_be_copied_is_refused_before_the_audit(flags, named, refused):
    for extension in (".csv", ".parquet", ".xlsx"):
        WRITERS[extension](f"rows{extension}", TICKETS)
        WRITERS[extension](f"other{extension}", [{"answer": "a", "question": "q"}])
    write_jsonl("rows.jsonl", TICKETS)
    write_jsonl("data/a.jsonl", TICKETS)
    Path("documents").mkdir()
    Path("documents/a.md").write_text("# A title\n\nSome text.")

    flags = {"write_clean": "clean.jsonl"} | flags
    assert named in refused(**flags)
    assert not Path(flags["write_clean"]).exists()


def test_the_two_files_of_a_batch_job_are_refused(refused):
    write_jsonl("job/input.jsonl", [{"custom_id": "r1", "body": {"messages": [tiny.turn("user", "Why?")]}}])
    response = {"status_code": 200, "body": {"choices": [{"message": tiny.turn("assistant", "Because.")}]}}
    write_jsonl("job/output.jsonl", [{"id": "b1", "custom_id": "r1", "response": response, "error": None}])
    assert "custom_id" in refused(dataset_name="job", write_clean="clean.jsonl")


def test_rows_from_python_are_refused():
    with pytest.raises(Refusal, match="--write_clean"):
        audit.run(dataset_name=TICKETS, write_clean="clean.jsonl")


@pytest.mark.parametrize("name", ["rows.jsonl", "test.jsonl", "soft.jsonl", "hard.jsonl", "mine.jsonl"])
def test_no_file_of_the_user_is_replaced(name, refused):
    for file in ("rows.jsonl", "test.jsonl", "mine.jsonl"):
        write_jsonl(file, TICKETS)
    os.symlink("rows.jsonl", "soft.jsonl")
    os.link("rows.jsonl", "hard.jsonl")
    assert name in refused(dataset_name="rows.jsonl", eval_dataset_name="test.jsonl", write_clean=name)
    assert tiny.read_rows(name) == TICKETS


def test_an_earlier_copy_is_kept_and_an_edited_one_is_not_replaced(cleaned, refused):
    rows = distinct_rows(3)
    Path("clean.jsonl").touch()
    assert cleaned(rows) == cleaned(rows * 2) == rows
    assert not Path("kept-1").exists()
    assert cleaned(rows[:2]) == rows[:2]
    assert tiny.read_rows("kept-1/clean.jsonl") == rows

    assert "clean.jsonl" in refused(dataset_name="clean.jsonl", write_clean="clean.jsonl")
    write_jsonl("clean.jsonl", rows[:1])
    assert "clean.jsonl" in refused(dataset_name="rows.jsonl", write_clean="clean.jsonl")


@pytest.mark.parametrize(("extension", "image"), [(".jsonl", "a.png"), (".csv", '["a.png"]')])
def test_relative_image_paths_keep_the_copy_beside_its_data(extension, image, cli, refused):
    Path("data").mkdir()
    vision.draw(Path("data/a.png"), 0)
    rows = [{"images": image, "question": "What?", "answer": "a"}]
    WRITERS[extension](f"data/rows{extension}", rows * 2)
    assert "a.png" in refused(dataset_name=f"data/rows{extension}", write_clean=f"clean{extension}")

    cli("audit", dataset_name=f"data/rows{extension}", write_clean=f"data/clean{extension}")
    assert columns_in(f"data/clean{extension}") == rows
    assert columns_in("data") == rows * 2  # Reading the folder skips the copy.


def test_absolute_image_paths_can_be_copied_anywhere(cli):
    vision.draw(Path("a.png"), 0)
    rows = [{"image": os.path.abspath("a.png"), "question": "What?", "answer": "a"}]
    cli("audit", dataset_name=write_jsonl("data/rows.jsonl", rows * 2), write_clean="clean.jsonl")
    assert tiny.read_rows("clean.jsonl") == rows


def test_a_line_goes_if_any_of_the_rows_that_map_makes_of_it_leaks():
    first, second, third, fourth = distinct_rows(4)
    lines = [{"thread": [first, second]}, {"thread": [third, fourth]}]
    audit.run(
        dataset_name=write_jsonl("train.jsonl", lines),
        eval_dataset_name=write_jsonl("eval.jsonl", [{"thread": [fourth]}]),
        map=lambda row: row["thread"],
        write_clean="clean.jsonl",
    )
    assert tiny.read_rows("clean.jsonl") == lines[:1]


def test_many_cut_answers_in_a_log_are_no_sign_of_a_missing_flag():
    lines = [
        {"request": {"messages": [tiny.turn("user", row["question"])]}, "response": row["answer"], "finish_reason": end}
        for row, end in zip(distinct_rows(30), ["stop", "length"] * 15, strict=True)
    ]
    audit.run(dataset_name=write_jsonl("log.jsonl", lines), write_clean="clean.jsonl")
    assert tiny.read_rows("clean.jsonl") == lines[::2]
