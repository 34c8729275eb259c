"""Folders are read whole, a table in doubt gives a message, and limits hold for every format."""

import csv
import datetime
import gzip
import io
import json
import random
import re
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import mark_control_tokens

from recipes.config.yaml_files import read_yaml
from recipes.data.read import json_files, text
from recipes.data.read.excel_formats import format_date, format_number
from recipes.data.read.options import MAX_ROW_CHARACTERS, ReadOptions
from recipes.data.read.readers import read_file
from recipes.data.read.sources import Source, find_collection
from recipes.data.render import tokenise
from recipes.data.rows.values import as_structure
from recipes.data.types import BadRow
from trainers import Refusal

from support import tiny

MADE = tiny.tokenizer()


def texts(records):
    return [MADE.decode(record["input_ids"], skip_special_tokens=True) for record in records]


def read(path, **options):
    rows = read_file(str(path), path.name, set(), {"question", "answer", "text"}.__contains__, ReadOptions(**options))
    return [row.fields for row in rows]


def lines_with(printed, *facts):
    return [line for line in printed.splitlines() if all(fact in line for fact in facts)]


def filled(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("dev-setup.txt faq.txt intro.txt test-plan.txt", "", ""),
        ("faq.txt staff-training.txt", "", ""),
        ("faq.txt training.txt", "", ""),
        ("blood-test.txt faq.txt staff-training.txt train-times.md", "", ""),
        ("faq.jsonl how-to-train-your-dog.jsonl", "", ""),
        ("faq.md train/tickets.md", "", ""),
        ("sft_training_set.jsonl", "my_test_v2.jsonl", ""),
        ("train_corpus.txt", "test_text.txt", "CHANGELOG.md README.md"),
        ("pasta/recipe.json", "", ""),
        ("README.md dev/setup.md intro.md test/plan.md training/hr.md", "", "logo.png .git/config"),
        ("faq.csv staff-training.csv", "", "notes.md"),
        ("corpus.txt", "test.txt", "README.md"),
        ("train/a.md train/dev-notes.md", "test/a.md", "README.txt"),
        ("wiki.train.txt", "wiki.test.txt", ""),
        ("training.txt", "testing.txt", ""),
        ("gsm8k_train.jsonl", "holdout_test.jsonl", "meta.json"),
        ("training_data.jsonl", "test_data.jsonl", ""),
        ("rows.jsonl", "test_data.jsonl", ""),
        ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet", ""),
    ],
)
def test_a_name_picks_a_split_only_where_it_plainly_is_one(train, test, unused, tmp_path):
    found = find_collection(str(filled(tmp_path, f"{train} {test} {unused}")))
    assert found.splits["train"] == [str(tmp_path / name) for name in train.split()]
    assert found.splits.get("test", []) == [str(tmp_path / name) for name in test.split()]
    assert {str(tmp_path / name.removesuffix("/config")) for name in unused.split()} <= found.unused.keys()


@pytest.mark.parametrize(
    ("names", "doubtful"),
    [
        ("dev_train.jsonl dev_test.jsonl prod_train.jsonl", "dev_train.jsonl"),
        ("train_split/train.jsonl train_split/test.jsonl", "train_split/test.jsonl"),
        ("test/train.jsonl train/a.jsonl", "test/train.jsonl"),
        ("data.jsonl test_questions.jsonl", "test_questions.jsonl"),
        ("trainset.jsonl testset.jsonl", "testset.jsonl"),
        ("TrainData.jsonl TestData.jsonl", "TestData.jsonl"),
        ("faq.csv test-results.csv", "test-results.csv"),
        ("corpus.txt corpus_test.txt", "corpus_test.txt"),
    ],
)
def test_a_path_that_speaks_for_and_against_training_is_refused(names, doubtful, train, tmp_path):
    printed = train("sft", status=2, dataset_name=filled(tmp_path / "set", names))
    assert f"set/{doubtful}" in printed and "--eval_dataset_name" in printed


def test_a_folder_of_documents_is_read_whole_and_the_rest_is_named(tokens, train, tmp_path):
    docs, shared = filled(tmp_path / "docs", "b/c.md logo.png"), filled(tmp_path / "shared", "d.txt")
    (docs / "a.md").write_text("# One\r\n\r\ntwo\r\n")
    (shared / "d.txt").write_text("three\nfour\n")
    for name, target in {"linked": shared, "loop": docs, "again": docs / "b", "gone": tmp_path / "gone"}.items():
        (docs / name).symlink_to(target)
    assert texts(tokens(docs)) == ["# One\n\ntwo", "b/c.md", "three\nfour"]
    assert texts(tokens(docs, txt_rows="lines"))[2:] == ["three", "four"]
    options = {"dataset_name": docs, "output_dir": docs / "out", "cache_dir": docs, "max_steps": 1}
    train("clm", **options)
    named = tiny.read_json(docs, "out/data_report.json")["unused_files"].values()
    assert {name for names in named for name in names} == {str(docs / n) for n in ("logo.png", "loop", "again", "gone")}
    printed = train("clm", **options)
    assert "finished" in printed.lower() and lines_with(printed, str(docs / "out"), "written")


def test_the_data_may_lie_in_the_output_folder_and_an_idle_split_is_named(train, tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in ("train", "validation", "test"):
        tiny.write_rows(run / f"{name}.jsonl", tiny.rows("sft", 4))
    assert str(run / "test.jsonl") in train("sft", dataset_name=run)
    unused = tiny.read_json(run, "data_report.json")["unused_files"]
    [reason] = [reason for reason, files in unused.items() if str(run / "test.jsonl") in files]
    assert "test" in reason
    assert "finished" in train("sft", dataset_name=run).lower()


def test_a_commands_outputs_are_no_data(train, tokens, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("data", "questions"):
        tiny.write_rows(folder / f"{name}.jsonl", tiny.rows("sft", 4))
    options = {"dataset_name": folder, "eval_fraction": 0.5, "do_train": False, "output_dir": folder / "out"}
    for _ in range(2):
        train("sft", dump_tokens=folder / "tokens.jsonl", **options)
    assert len(tokens(folder)) == 8


@pytest.mark.parametrize(
    "rows",
    [
        '"open\ta1\nq2\ta2\nIs it 5"\tno\n',
        'q0\t"two\nlines"\nq1\t"open\nq2\ta2\nq3\tsize 5"\n',
        'q1,"open\nq2,yes, sure\nq3,5"\n',
        '11,"open\n12,500\nq13,500"\n',
        'q1,"open\nIs $1,200 much?,yes\nq3,5"\n',
    ],
)
def test_a_stray_quote_is_doubted_wherever_it_stands(rows, tmp_path):
    (path := tmp_path / "a.csv").write_text(("question\tanswer\n" if "\t" in rows else "question,answer\n") + rows)
    with pytest.raises(Refusal, match="--table_quotes"):
        read(path)


STRAY = 'question\tanswer\nq1\t"Opening quote\nq2\tplain\nq3\tit is 5"\nq4\tfine\n'


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_quotes_in_doubt_give_a_message_whose_advice_works(delimiter, tokens, train, tmp_path):
    (path := tmp_path / "a.csv").write_text(STRAY.replace("\t", delimiter))
    printed = train("sft", status=2, dataset_name=path)
    assert lines_with(printed, "a.csv, line 2", "line 4", "--table_quotes csv", "--table_quotes text")
    assert len(tokens(path, table_quotes="csv")) == 2
    assert '"Opening quote' in texts(records := tokens(path, table_quotes="text"))[0] and len(records) == 4


@pytest.mark.parametrize(
    "cell", ["Hello,\nthere, you", "def f():\n\treturn 1", 'say "a"\nb,c', "one\ntwo", "It costs $1,200.\n#### 1,200"]
)
@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_ordinary_cells_of_several_lines_are_not_doubted(cell, delimiter, tmp_path):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), ("q", cell), (cell, "a")])
    assert read(path) == [{"question": "q", "answer": cell}, {"question": cell, "answer": "a"}]


@pytest.mark.parametrize("title", ["", "Orders, by day\n\n"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t"), ("a.csv", "|")])
def test_commas_in_prose_do_not_hide_the_delimiter_if_no_column_is_known(name, delimiter, title, tmp_path):
    rows = [{"order": "Tea\nand cake", "reply": "Yes"}, *[{"order": "Eggs, ham, toast, jam", "reply": "No"}] * 2]
    with (path := tmp_path / name).open("w", newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])
    assert read(path) == rows


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("item;price\n\nTea;1,50\nCake;2,50\n", {"item": "Tea", "price": "1,50"}),
        ("code,note\nint a = 1;,first,\nint b = 2;,second,\n", {"code": "int a = 1;", "note": "first"}),
        ("Top 1,000 orders\n\nid;item;n\n1;Tea;2\n", {"id": "1", "item": "Tea", "n": "2"}),
        ("Report,2024\nid;item;n\n1;Tea;2,50\n", {"id": "1", "item": "Tea", "n": "2,50"}),
        ('Report,2024\n\n"id";"item";"n"\n1;Tea;2\n', {"id": "1", "item": "Tea", "n": "2"}),
        ("Report,2024;;\nid;item;n\n1;Tea;2\n", {"id": "1", "item": "Tea", "n": "2"}),
        ("Report,2024\nShop,Berlin\n\nid;item;n\n1;Tea;2\n", {"id": "1", "item": "Tea", "n": "2"}),
        ("Report,2024\nid;price, EUR\n1;2\n2;3\n", {"id": "1", "price, EUR": "2"}),
        ("Report,2024\nitem;price\nTea;1,50\nCake;2,50\n", {"item": "Tea", "price": "1,50"}),
        ("Orders, by day\n\nitem;note\nTea;hot\nCake;dry\n", {"item": "Tea", "note": "hot"}),
        ('item;"free\nform\ntext"\nTea;hot, sweet, milky\n', {"item": "Tea", "free\nform\ntext": "hot, sweet, milky"}),
        ("title, tags\nAlien, space|horror\nUp, kids|comedy\n", {"title": "Alien", "tags": "space|horror"}),
        ("Shop|March\nid,item,n\n1,Tea,2\n", {"id": "1", "item": "Tea", "n": "2"}),
        ("# from: shop; 2024\n# licence: MIT; v2\n\nid,item,n\n1,Tea,2\n", {"id": "1", "item": "Tea", "n": "2"}),
        (
            'doc,kind\n"Report\n' + "| 1 | 2 |\n" * 40 + '",long\n',
            {"doc": "Report\n" + "| 1 | 2 |\n" * 40, "kind": "long"},
        ),
    ],
)
def test_the_delimiter_is_that_of_the_header_whatever_is_above_or_below_it(content, first_row, tmp_path):
    (path := tmp_path / "a.csv").write_text(content)
    assert read(path)[0] == first_row


def test_an_open_quote_before_huge_lines_is_refused_with_its_line(tmp_path):
    huge_line = "a" * (MAX_ROW_CHARACTERS // 2) + "\n"
    (path := tmp_path / "a.csv").write_text('item;note\nTea;"open\n' + huge_line * 3)
    with pytest.raises(Refusal, match="line 2"):
        read(path)


def test_a_heading_below_the_header_does_not_hide_the_delimiter(tmp_path):
    (path := tmp_path / "a.csv").write_text("item;price\nDrinks\nTea;1,50\nCake;2,50\n")
    assert read(path)[-2:] == [{"item": "Tea", "price": "1,50"}, {"item": "Cake", "price": "2,50"}]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("What is this?,A cat\nWhat is it called?,Text\nWhy?,So\n", 2),
        ("a\nb\ntext\nc\n", 3),
        ("a,b\nc,d\nquestion,answer\ne,f\n", 3),
    ],
)
def test_a_header_in_doubt_gives_a_message(content, line, train, tmp_path):
    (path := tmp_path / "a.csv").write_text(content)
    assert lines_with(train("sft", status=2, dataset_name=path), "a.csv", f"line {line}", "header")
    path.write_text("Exported,today\nBy,me\n\nquestion,answer\ne,f\n")
    assert lines_with(train("sft", dry_run=True, dataset_name=path), "a.csv", "line 4", "'Exported'")


@pytest.mark.parametrize(
    ("value", "format", "shown"),
    [
        (2.5, "0", "3"), (0.125, "0.00", "0.13"), (1.005, "0.00", "1.01"), (-2.5, "0", "-3"), (-0.001, "0.00", "0.00"),
        (0.145, "0%", "15%"), (0.5, "#.##", ".5"), (1.5, "0.0#", "1.5"), (1234567, "#,##0", "1,234,567"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"), (-5, "#,##0.00_);[Red](#,##0.00)", "(5.00)"), (7, "000", "007"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"), (0, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)', "$-"),
        (12345, "0.00E+00", "1.23E+04"), (0.000999, "0.0E+00", "1.0E-03"), (5551234, "000\\-0000", "555-1234"),
        (1250000, '0.0,,"M"', "1.3M"), (0.1 + 0.2, "General", "0.3"), (12, "@", "12"),
        (42, "GENERAL", "42"), (3, '0" kg"', "3 kg"),
    ],
)  # fmt: skip
def test_a_number_reads_as_excel_shows_it(value, format, shown):
    assert format_number(value, format) == shown


@pytest.mark.parametrize(
    ("format", "shown"),
    [
        ("d mmm yyyy", "9 Mar 2024"), ("dd/mm/yy hh:mm", "09/03/24 14:05"), ("h:mm AM/PM", "2:05 PM"),
        ("mm:ss", "05:07"), ("mm-dd-yy", "2024-03-09 14:05:07"),
        ("[$-409]dddd\\,\\ mmmm\\ d;@", "Saturday, March 9"), ("yyyy\\-mm", "2024-03"),
    ],
)  # fmt: skip
def test_a_date_reads_as_excel_shows_it(format, shown):
    assert format_date(datetime.datetime(2024, 3, 9, 14, 5, 7), format) == shown
    assert format_date(datetime.timedelta(hours=26, minutes=3), "[h]:mm") == "26:03"


def test_error_cells_are_bad_rows_where_they_are_used(tokens, train, tmp_path):
    book = openpyxl.Workbook()
    for row in [("prompt", "completion", "aside"), ("a", 2.5, "#REF!"), ("b", "#N/A"), ("c", 0.5)]:
        book.active.append(row)
    book.active["B2"].number_format, book.active["B4"].number_format = "0", "# ?/?"
    book.save(path := tmp_path / "a.xlsx")
    assert lines_with(train("sft", status=2, dataset_name=path), "a.xlsx, row 3", "completion", "#N/A")
    assert texts(tokens(path, skip_bad_rows=True, max_dropped_fraction=1)) == ["a3"]


def saved(path, rows):
    table, kind = pa.Table.from_pylist(rows), path.name.partition(".")[2]
    if kind == "parquet":
        pq.write_table(table, path, compression="zstd")
    elif kind in ("arrow", "feather"):
        pyarrow.feather.write_feather(table, path)
    elif kind == "xlsx":  # openpyxl would cut a long text
        book = openpyxl.Workbook()
        for cell in ["text", *(f"<{index}>" for index in range(len(rows)))]:
            book.active.append([cell])
        book.save(buffer := io.BytesIO())
        with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                part = old.read(name).decode()
                for index, row in enumerate(rows):
                    part = part.replace(f"&lt;{index}&gt;", row["text"])
                new.writestr(name, part)
    else:
        lines = "\n".join(row["text"] for row in rows)
        forms = {
            "json": json.dumps(rows),
            "wrapped.json": json.dumps({"meta": {"tags": ["a"]}, "data": rows}),
            "csv": f"text\n{lines}",
        }
        forms |= {"jsonl": "\n".join(map(json.dumps, rows)), "txt": lines, "md": lines}
        content = forms[kind.removesuffix(".gz")].encode()
        path.write_bytes(gzip.compress(content, 1, mtime=0) if kind.endswith(".gz") else content)
    return path


KINDS = "jsonl.gz json.gz wrapped.json csv.gz txt.gz md.gz xlsx parquet arrow feather".split()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_refuses_a_row_beyond_the_limit(kind, train, tmp_path):
    path = saved(tmp_path / f"a.{kind}", [{"text": "a" * (MAX_ROW_CHARACTERS + 100)}, {"text": "next"}])
    assert "16,000,000" in train("sft", status=2, dataset_name=path)
    if kind not in ("csv.gz", "md.gz"):
        large, following = read(path, skip_bad_rows=True)
        assert isinstance(large, BadRow) and following == {"text": "next"}


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "', '{"data": [{"text": "'])
def test_a_row_without_end_is_refused_and_the_rest_is_never_read(start, train, tmp_path):
    member = gzip.compress(b"a" * (MAX_ROW_CHARACTERS // 2), 1)
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(start.encode()) + member * 6 + b"no gzip")
    assert "16,000,000" in train("sft", status=2, dataset_name=path, eval_fraction=0.1)


def test_the_start_of_an_array_is_read_without_its_end(tokens, tmp_path):
    rows = json.dumps([{"text": f"row {number}"} for number in range(200_000)], indent=1).encode()
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(rows[:-9], 1) + b"no gzip")
    assert len(tokens(path, max_train_samples=100, sample_rows="first")) == 100


def test_a_slice_counts_rows_only_if_it_must_and_keeps_its_identity(tmp_path):
    lines = gzip.compress(b'{"text": "a"}\n' * 100_000, 1)
    (tmp_path / "my-rows.jsonl.gz").write_bytes(lines + b"no gzip")
    collection = find_collection(str(tmp_path))
    source = Source(collection, "my-rows[:500] + train[2:3]")
    assert len(list(source.rows(set(), bool))) == 501
    assert [part[1:] for part in source.identity()[0]] == [(None, "500"), ("2", "3")]
    for split in ("train[10:50%]", "train[:200%]", "train[5]", "train[:5"):
        with pytest.raises(Refusal, match=re.escape(repr(split))):
            Source(collection, split)


def test_nesting_is_limited_in_arrow_files_and_printed_lists(tmp_path):
    deep = "x"
    for _ in range(70):
        deep = [deep]
    pq.write_table(pa.Table.from_pylist([{"text": "a", "b": deep[0][0][0][0][0]}]), tmp_path / "a.parquet")
    with pytest.raises((Refusal, BadRow), match=r"(?i)nested|recursion"):
        raise read(tmp_path / "a.parquet")[0]
    with pytest.raises(BadRow, match="nested"):
        as_structure(repr(deep), "tools")


@pytest.mark.parametrize(
    "content",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
        "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)),
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
        "columns: &a [*a]",
        "columns: " + "[" * 5000,
        "# " + "a" * 600_000,
    ],
    ids=["aliases", "merges", "chain", "loop", "deep", "large"],
)
def test_yaml_beyond_the_limits_is_refused(content, train, tmp_path):
    (path := tmp_path / "a.yaml").write_text(content)
    printed = train("sft", status=2, config=path)
    message = printed.partition("a.yaml")[2]
    assert "500,000" in message or re.search(r"\b64\b", message)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["bytes", "metaspace"])
@given(st.lists(st.sampled_from([*tiny.WORDS, " ", " ", "\n\n", "é😀", "a" * 700, " " * 90, "</s>"]), min_size=400))
def test_a_long_text_gets_the_tokens_that_it_has_whole(style, words):
    made, whole = tiny.tokenizer(style), "".join(words)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_WINDOW_CHARACTERS": 600, "_OVERLAP_CHARACTERS": 200, "_TOKENS_TO_MATCH": 8}.items():
            patch.setattr(tokenise, name, value)
        [(ids, _)] = tokenise.Tokeniser(made, [tokenise.Text(whole)]).tokens(0, False, False)
        marked = mark_control_tokens(whole + "</s>" + whole, re.compile("</s>"))
        [(as_text, _)] = tokenise.Tokeniser(made, [tokenise.Text(marked)]).tokens(0, True, False)
    assert ids == made.encode(whole, add_special_tokens=False)
    assert as_text == made(marked, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(codec="utf-8"))
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner))


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(st.fixed_dictionaries({"text": VALUES}), min_size=1), st.sampled_from([None, 1]), st.integers(4, 40))
def test_json_read_in_pieces_equals_json_read_whole(tmp_path_factory, rows, indent, piece):
    (path := tmp_path_factory.mktemp("json") / "a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_BYTES", piece)
        patch.setattr(json_files, "_LOOKAHEAD_CHARACTERS", piece)
        assert read(path) == rows


@pytest.mark.parametrize("form", ["{0}\n{0}\n", "[{0},\n{0},]", '{{\n"data": [{0}, {0}]}}'])
def test_an_array_reads_as_lines_do(form, tmp_path):
    path = tmp_path / "a.json"
    path.write_text(form.format('{"answer": 1e-05, "question": NaN, "text": "a\tb"}'))
    rows = [(row["answer"].spelling, row["question"], row["text"]) for row in read(path)]
    assert rows == [("1e-05", None, "a\tb")] * 2


def mutations(content, seed, count):
    draw = random.Random(seed)
    for _ in range(count):
        changed = bytearray(content)
        for _ in range(draw.randint(1, 4)):
            place, new = draw.randrange(len(changed) + 1), draw.choices(b'"\\,;\t\n\r[]{}:*&!-0e\0\xff', k=2)
            changed[place : place + draw.choice([0, 1, 1, 8])] = new[: draw.randint(0, 2)]
        yield bytes(changed)


def plainly_read(kind, content):
    """What the format's usual reader makes of a file, as rows. It raises where that reader has a doubt."""
    if kind == "parquet":
        return pq.ParquetFile(io.BytesIO(content)).read(use_threads=False).to_pylist()
    if kind == "xlsx":
        header, *rows = openpyxl.load_workbook(io.BytesIO(content)).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    if b"\0" in content:
        raise ValueError("this may be UTF-16")
    whole = io.TextIOWrapper(io.BytesIO(content), "utf-8").read()
    lines = [line for line in whole.split("\n") if line.strip()]
    if kind == "md":
        return [{"text": whole.rstrip()}]
    if kind == "txt":
        return [{"text": line} for line in lines]
    if kind == "csv":
        header, *rows = filter(None, csv.reader(io.StringIO(whole), strict=True))
        if header != ["text"] or re.search("[;\t]", whole):
            raise ValueError("the header or the separator is in doubt")
        return [dict(zip(header, row, strict=True)) for row in rows if "".join(row).strip()]
    if kind == "jsonl":
        return list(map(json.loads, lines))
    return json.loads(whole) if kind == "json" else json.loads(whole)["data"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "json", "wrapped.json", "csv", "txt", "md", "xlsx", "parquet"])
def test_a_damaged_file_gives_the_rows_that_it_plainly_has_or_a_message(kind, tmp_path):
    path = saved(tmp_path / f"a.{kind}", [{"text": word} for word in ("é one", '"two, 2"', "three")])
    whole = path.read_bytes()
    compared = refused = 0
    for content in [whole, *mutations(whole, kind, 300)]:
        path.write_bytes(content)
        try:
            expected = plainly_read(kind, content)
        except Exception:  # each reader has errors of its own
            expected = None
        try:
            rows = read(path)
        except Refusal as error:
            assert expected is None and path.name in str(error), content
            refused += 1
            continue
        assert all(isinstance(row, dict | BadRow) for row in rows)
        if expected is not None:
            found = [row if isinstance(row, dict) else BadRow for row in rows]
            assert found == [row if isinstance(row, dict) else BadRow for row in expected], content
            compared += 1
    assert compared > 1 and refused > 1


def test_damaged_yaml_is_read_as_pyyaml_reads_it_or_refused(tmp_path):
    path, whole = tmp_path / "a.yaml", b"a: &x [1, {b: 2024-01-02}]\nc: *x\nd:\n  - e: !!str 1.5\n    <<: {f: g}\n"
    readable = 0
    for content in mutations(whole, 0, 1000):
        path.write_bytes(content)
        try:
            expected = yaml.safe_load(content)
        except (yaml.YAMLError, ValueError):
            with pytest.raises(Refusal, match=path.name):
                read_yaml(path)
        else:
            assert read_yaml(path) == expected
            readable += 1
    assert 100 < readable < 900


@settings(max_examples=300)
@given(st.floats(-1e18, 1e18), st.text('0#?.,%;E+-"$\\_*[]() @', min_size=1, max_size=10))
def test_any_number_format_gives_text_or_is_declined(value, format):
    try:
        assert isinstance(format_number(value, format), str)
    except NotImplementedError:
        assert "[" in format
