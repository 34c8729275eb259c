"""Every refusal of a row ends in a remedy that works. Each one is taken from the message itself, and run."""

import ast
import json
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

import recipes.data.rows
from recipes.data.types import BadRow
from trainers import Refusal

from support import tiny, vision
from support.tiny import turn

ASK, GOOD, GREETING = turn("user", "why"), turn("assistant", "red"), turn("assistant", "dog")
PLAIN = {"question": "why", "answer": "red"}
PAIR = {"question": "why", "chosen": "red", "rejected": "dog"}
CALL = {"name": "count", "arguments": {"item": "pear"}}
AS_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
COMPLETION = {"object": "chat.completion", "choices": [{"message": GOOD, "finish_reason": "stop"}]}
FRUIT = ["brick", "plum", "nail"]
LETTERED_FRUIT = [{"label": letter, "text": text} for letter, text in zip("ABC", FRUIT, strict=True)]

# A flag with its value, which is a word, a quoted text, or both, as in --columns 'a b'=c. It may have no value.
FLAG = r"""--\w+(?: (?!--)(?:'[^']*'|"'"|[^\s'])+)?"""
REMEDY = re.compile(rf"(?:[Pp]ass) ({FLAG}(?: {FLAG})*)")
CODE = re.compile(r"`((?:import|def) [^`]*)`")


class Case(NamedTuple):
    rows: list | str  # a text is a CSV file
    # What is trained after each remedy in the message, in order. Of a pair it is the chosen answer.
    trained: list
    flags: dict | None = None
    recipe: str = "sft"
    placeholders: dict | None = None  # what a user would write for COLUMN, NAMES or FOLDER
    has_images: bool = False


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


# These rows are well-formed, and only their meaning is unclear.
CASES = {
    "chat beside its answer": Case([chat(ASK, GREETING, ASK, response="red")], [["red"], ["dog"]]),
    "chat beside an answer of any name": Case(
        [chat(ASK, GREETING, ASK, id="x7", bot="red cat")], [["red cat"], ["dog"]]
    ),
    "chat beside a one-word answer": Case([chat(ASK, GREETING, ASK, truth="red", note="x")], [["red"], ["dog"]]),
    "chat beside its class": Case([chat(ASK, GREETING, ASK, label="red")], [["red"], ["dog"]]),
    "chat beside a nested answer": Case([chat(ASK, GREETING, ASK, result={"n": 1, "text": "red"})], [["red"], ["dog"]]),
    "chat beside a response": Case(
        [{"request": chat(ASK, GREETING, ASK), "response": COMPLETION}],
        [["red"], ["dog"]],
        {"columns": "messages=request.messages"},
    ),
    "answers as in SQuAD": Case([{"question": "why", "answers": {"start": [1], "text": ["red"]}}], [["red"], ["red"]]),
    "numbered columns": Case(
        [{"question": "why", "option0": "brick", "option1": "plum", "answer": "1"}], [["plum"], ["1"], ["1"]]
    ),
    "a letter in brackets": Case([{"question": "why", "options": FRUIT, "answer": "(B)"}], [["plum"], ["(B)"]]),
    "options beside a chat": Case([chat(ASK, turn("assistant", "B"), options=FRUIT)], [["B"]]),
    "video as a part": Case(
        [chat(turn("user", [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "why"}]), GOOD)], [["red"]]
    ),
    "frames of a video": Case([chat(turn("user", "<image>\nwhy"), GOOD, video="x7")], [["red"]]),
    "an image inside a column": Case([PLAIN | {"meta": {"photo": "img/a.png"}}], [["red"], ["red"]], has_images=True),
    "a text that starts like messages": Case([PLAIN | {"answer": '[{"role" red'}], [['[{"role" red']]),
    "request beside its answer": Case([{"request": chat(ASK, GREETING, ASK), "reply": "red"}], [["red"], ["dog"]]),
    "columns of letters": Case("Question,A,B,C,Answer\nwhy,brick,plum,,B\n", [["plum"], ["B"], ["B"]]),
    "columns that end in letters": Case(
        [{"question": "why", "option_a": "brick", "option_b": "plum", "answer": "b"}], [["plum"], ["b"], ["b"]]
    ),
    "options and a letter": Case([{"question": "why", "options": FRUIT, "answer": "B"}], [["plum"], ["B"]]),
    "options and an index": Case([{"question": "why", "endings": FRUIT, "answer": 1}], [["plum"], ["1"]]),
    "options beside a label": Case(
        [{"text": "why", "options": FRUIT, "key": "B"}],
        [["plum"], ["B"]],
        {"prompt_template": "{text}", "answer_columns": "key"},
    ),
    "choices inside a column": Case(
        [{"key": "B", "question": {"stem": "why", "choices": LETTERED_FRUIT}}],
        [["plum"], ["B"]],
        {"columns": "question=question.stem,answer=key"},
    ),
    "choices from 1": Case(
        [{"question": question, "choices": FRUIT, "answer": number} for question, number in (("why", 2), ("how", 3))],
        [["plum", "nail"]],
        {"skip_bad_rows": True},
    ),
    "choices from 1 in a table": Case(
        'question,choices,meta\nwhy,"[""brick"", ""plum""]","{""key"": 2}"\n',
        [["plum"]],
        {"answer_columns": "meta.key"},
    ),
    "no header": Case(
        "why,red\nhow,cat\n",
        [None, ["red"], ["red", "cat"]],
        placeholders={"NAMES": "question answer"},
    ),
    "no prompt": Case([{"text": "why", "kind": "red"}], [["red"], None], {"answer_columns": "kind"}),
    "no answer": Case([{"query": "why", "answers": "red"}], [["red"], ["red"]]),
    "neither": Case([{"frage": "why", "antwort": "red"}], [None, ["red"]]),
    "video": Case([chat(turn("user", "<video>\nwhy"), GOOD, video="a.mp4")], [["red"]]),
    "audio": Case([PLAIN | {"audio_path": "a.wav"}], [["red"]]),
    "audio in a turn": Case([chat(ASK | {"audios": ["a.wav"]}, GOOD)], [["red"]]),
    "a message as an answer": Case([PLAIN | {"answer": json.dumps(GOOD)}], [[json.dumps(GOOD)], ["red"]]),
    "a printed message as an answer": Case([PLAIN | {"answer": repr(GOOD)}], [[repr(GOOD)], ["red"]]),
    "a message in --answer_columns": Case(
        [{"question": "why", "x": json.dumps(GOOD)}], [[json.dumps(GOOD)], ["red"]], {"answer_columns": "x"}
    ),
    "a wrapped message as an answer": Case(
        [PLAIN | {"answer": json.dumps({"message": GOOD})}], [[json.dumps({"message": GOOD})], ["red"]]
    ),
    "messages in a prompt": Case([PLAIN | {"question": json.dumps(chat(ASK))}], [["red"], ["red"]]),
    "messages in a text": Case([{"text": json.dumps(chat(ASK, GOOD))}], [[json.dumps(chat(ASK, GOOD))], ["red"]]),
    "calls without tools": Case([PLAIN | {"answer": json.dumps([CALL])}], [[json.dumps([CALL])], [AS_CALL]]),
    "a list of calls without tools": Case([PLAIN | {"answer": [CALL]}], [[json.dumps([CALL])], [AS_CALL]]),
    "a history that is none": Case([PLAIN | {"History": "asthma"}], [["red"]]),
    "a history beside messages": Case([{"prompt": [ASK], "answer": "red", "history": [["a", "b"]]}], [["red"]]),
    "tools that are none": Case([PLAIN | {"Tools": "hammer"}], [["red"]]),
    "choices that are none": Case([PLAIN | {"choices": "many"}], [["red"]]),
    "a list as a reference": Case([PLAIN | {"answer": [1, 2]}] * 2, [[]], recipe="grpo"),
    "a text beside a column": Case([{"text": "why", "kind": "red"}], [["red"], ["why"]]),
    "one message a row": Case([{"role": "user", "text": "why"}], [["why"]]),
    "a label of 1": Case([PLAIN | {"label": 1}], [["red"], ["red"]]),
    "a winner of 1": Case(
        [{"question": "why", "response_a": "red", "response_b": "dog", "winner": 1}], [["red"]], recipe="dpo"
    ),
    "chats without a template": Case([chat(ASK, GOOD)], [["red"]], {"chat_template": "none"}),
    "an image for a text model": Case([PLAIN | {"image": "img/a.png"}], [["red"]]),
    "an image in another folder": Case([PLAIN | {"image": "a.png"}], [["red"]], has_images=True),
    "an image in another column": Case([PLAIN | {"filename": "a.png"}], [["red"], ["red"]], has_images=True),
    "an image with a caption": Case([{"image": "img/a.png", "text": "red"}], [["red"]], has_images=True),
    "an image with a label": Case(
        [{"image": "img/a.png", "label": label} for label in ("red", "cat")],
        [["red", "cat"]],
        {"do_eval": False},
        has_images=True,
    ),
    "an image in the template": Case(
        [PLAIN | {"image": "img/a.png"}], [["red"]], {"prompt_template": "{question} {image}"}, has_images=True
    ),
    "a template's image is missing": Case(
        [{"scan": "img/a", "answer": "red"}],
        [["red"]],
        {"prompt_template": "<image>why"},
        placeholders={"COLUMN": "scan"},
        has_images=True,
    ),
}

# No flag can mend these rows. The user's own function can, and they can be skipped.
BROKEN = {
    "text that is a list": PLAIN | {"question": "why", "answer": [turn("assistant", {"a": 1})]},
    "no list": {"messages": "7"},
    "no JSON": {"messages": "[{"},
    "no message": chat("why"),
    "no role": chat({"says": "why"}),
    "unknown role": chat(turn("customer", "why")),
    "no content": chat({"role": "user", "says": "why"}),
    "unknown part": chat(turn("user", [{"type": "file"}]), GOOD),
    "incomplete part": chat(ASK, turn("assistant", [{"toolUse": 3}])),
    "call without a name": chat(ASK, GOOD | {"tool_calls": [{"arguments": {}}]}),
    "call with unknown arguments": chat(ASK, GOOD | {"tool_calls": [{"name": "count", "kwargs": {"item": "pear"}}]}),
    "answer that is begun": {"prompt": [ASK, GREETING], "completion": [GOOD]},
    "no choice": {"question": "why", "choices": FRUIT, "answer": "pear"},
    "choice or index": {"question": "why", "choices": [1, 0], "answer": 0},
    "ids that are none": {"input_ids": ["a"]},
    "too few labels": {"input_ids": [5, 6], "labels": [5]},
    "unknown response": {"request": chat(ASK), "response": {"result": 7}},
    "streamed response": {"request": chat(ASK), "response": f"data: {json.dumps(COMPLETION)}"},
    "incomplete response": {"request": chat(ASK), "response": COMPLETION | {"choices": [{"text": "red"}]}},
    "result without a request": {"custom_id": "a", "response": {"status_code": 200, "body": COMPLETION}},
}
BROKEN_WITH_FLAGS = {
    "missing column": (PLAIN, {"answer_columns": "meta.key"}),
    "missing key": (PLAIN | {"meta": {"other": 1}}, {"answer_columns": "meta.key"}),
    "missing index": (PLAIN | {"meta": [1]}, {"answer_columns": "meta.key"}),
    "path into a text": (PLAIN | {"meta": "red"}, {"answer_columns": "meta.key"}),
    "missing named column": (PLAIN, {"columns": "answer=meta.key"}),
    "tools beside a text": ({"text": "why"}, {"tools": "tools.json"}),
    "margin": (PAIR | {"margin": "wide"}, {"recipe": "reward"}),
    "winner": ({"question": "why", "response_a": "a", "response_b": "b", "a_wins": "maybe"}, {"recipe": "dpo"}),
    "missing image column": (PLAIN, {"columns": "images=photo", "has_images": True}),
    "image without a user": (chat(GOOD, image="img/a.png"), {"has_images": True}),
    "image in an answer": (chat(ASK, GOOD | {"image": "img/a.png"}), {"has_images": True}),
    "too many images": (chat(turn("user", "<image>"), GOOD, images=["img/a.png"] * 2), {"has_images": True}),
    "too few images": (chat(turn("user", "<image><image>"), GOOD, images=["img/a.png"]), {"has_images": True}),
}
# A field that may be left out has a flag for that, whatever is wrong with it.
CASES |= {
    f"optional {name}": Case([PLAIN | columns], [["red"]])
    for name, columns in {
        "history": {"history": [["a"]]},
        "tools": {"tools": [7]},
        "tool": {"tools": [{"toolSpec": 7}]},
        "choice": {"choices": ["red", ""]},
        "template arguments": {"chat_template_kwargs": [7]},
    }.items()
}
MENDED_ROW = PLAIN | {"meta": {"key": "red"}, "photo": ""}


@pytest.fixture
def attempt(cli, settings, vision_models, tmp_path, monkeypatch):
    """attempt(case, words) makes a dry run on the case's rows. It returns what was printed, or else what is trained."""
    monkeypatch.chdir(tmp_path)
    image = vision.draw(tmp_path / "img/a.png", 0)
    (tmp_path / "img/a").write_bytes(Path(image).read_bytes())
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "count"}]))

    def run(case, words=(), status=0):
        if isinstance(case.rows, str):
            (path := tmp_path / "rows.csv").write_text(case.rows)
        else:
            path = tiny.write_rows(tmp_path / "rows.jsonl", case.rows)
        values = settings(case.recipe, dataset_name=path, dry_run=True, dump_tokens="dump.jsonl", max_length=None)
        if case.has_images:
            values["model_name_or_path"] = vision_models("qwen2_5_vl")
        replaced = {word.removeprefix("--") for word in words if word.startswith("--")}
        values |= {name: value for name, value in (case.flags or {}).items() if name not in replaced}
        printed = cli(case.recipe, *words, status=status, **values)
        return printed if status else trained_answers(values["model_name_or_path"], case.recipe)

    return run


def trained_answers(model, recipe):
    tokenizer = AutoTokenizer.from_pretrained(model)
    records = tiny.read_rows("dump.jsonl") if recipe != "grpo" else []
    texts = [
        text
        for record in records
        for text in tiny.trained_texts({"labels": record.get("labels") or record["chosen_ids"]}, tokenizer)
    ]
    return [re.sub(r"(<\|im_end\|>|</s>)\n?$", "", text).strip() for text in texts]


def remedies_in(printed, case, mended_row=None):
    """Yield the words of each remedy in a refusal, after saving any code that it needs."""
    [message] = [line for line in printed.splitlines() if line.startswith("error:")]
    for match in REMEDY.finditer(message):
        flags = match[1].removesuffix(".").removesuffix(",")
        if flags.startswith("--skip_bad_rows"):
            continue
        for placeholder, value in (case.placeholders or {}).items():
            flags = flags.replace(placeholder, value)
        if "FILE.py:FUNCTION" in flags:
            Path("own.py").write_text(f"def mend(row):\n    return {mended_row or PLAIN!r}\n")
            flags = flags.replace("FILE.py:FUNCTION", "own.py:mend")
        Path("convert.py").write_text("\n".join(CODE.findall(message)))
        yield shlex.split(flags)


@pytest.mark.parametrize("name", CASES)
def test_each_remedy_in_a_refusal_works(name, attempt):
    case = CASES[name]
    printed = attempt(case, status=2)
    assert re.search(r"rows\.(jsonl|csv), line \d|--prompt_template would|The rows are chats", printed)

    outcomes = []
    for words, expected in zip(remedies_in(printed, case), case.trained, strict=True):
        # None marks a remedy that is only a pattern, such as --columns question=COLUMN. It has a test of its own.
        outcomes.append(None if expected is None else attempt(case, words))
    assert outcomes == case.trained


def test_the_pattern_for_unknown_columns_works_once_it_is_filled_in(attempt):
    case = CASES["neither"]
    pattern, _ = remedies_in(attempt(case, status=2), case)
    assert attempt(case, [word.replace("COLUMN", "frage", 1).replace("COLUMN", "antwort") for word in pattern]) == [
        "red"
    ]


def broken_case(name):
    row, options = BROKEN_WITH_FLAGS.get(name) or (BROKEN[name], {})
    flags = {flag: value for flag, value in options.items() if flag not in ("recipe", "has_images")}
    return Case([row], [], flags, options.get("recipe", "sft"), has_images=options.get("has_images", False))


@pytest.mark.parametrize("name", [*BROKEN, *BROKEN_WITH_FLAGS])
def test_a_broken_row_can_be_converted_or_skipped(name, attempt):
    case = broken_case(name)
    good_row = MENDED_ROW if case.recipe == "sft" else PAIR
    printed = attempt(case, status=2)
    assert "rows.jsonl, line 1" in printed and "--skip_bad_rows" in printed

    [words] = remedies_in(printed, case, good_row)
    [converted] = attempt(case, words)
    assert converted.startswith("red")
    among_good_rows = case._replace(rows=[*case.rows, *[good_row] * 4])
    assert attempt(among_good_rows, ["--skip_bad_rows"]) == [converted] * 4


def test_a_column_name_stays_text_in_the_code_and_the_flags_of_a_remedy(attempt):
    column = "it's a, b=c'] or exit() #"
    case = Case([{"question": "why", column: json.dumps(GOOD)}], [], {"columns": {"answer": column}})
    as_text, as_message = (attempt(case, words) for words in remedies_in(attempt(case, status=2), case))
    assert (as_text, as_message) == ([json.dumps(GOOD)], ["red"])


# These refuse the flags themselves, before any row is read, or only pass another error on.
NOT_ABOUT_A_ROW = {"__init__", "from_settings", "_refuse_unsuitable_flags", "_names_by_field"}


@pytest.mark.slow
def test_no_refusal_of_a_row_is_missing_from_these_tests(attempt, monkeypatch):
    made_at = set()

    def record(error, *args):
        frame = sys._getframe(1)
        made_at.add((Path(frame.f_code.co_filename).name, frame.f_lineno))
        Exception.__init__(error, *args)

    monkeypatch.setattr(BadRow, "__init__", record)
    monkeypatch.setattr(Refusal, "__init__", record)
    for case in (*CASES.values(), *map(broken_case, (*BROKEN, *BROKEN_WITH_FLAGS))):
        attempt(case, status=2)

    refusals = {
        (path.name, node.lineno)
        for path in Path(recipes.data.rows.__file__).parent.glob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name not in NOT_ABOUT_A_ROW
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("BadRow", "Refusal")
    }
    assert len(refusals) > 40 and sorted(refusals - made_at) == []


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        (chat(ASK, GOOD, ASK, id="x7", source="sharegpt", at="2025-01-01 10:00"), ["red"]),
        ({"question": "why? A. brick B. plum C. nail", "options": FRUIT, "answer": "B"}, ["B"]),
        ({"question": "why", "tags": FRUIT, "answer": 1}, ["1"]),
        (chat(ASK, GOOD, ASK, prompt="why", category="Open QA", response_time_ms=120), ["red"]),
        ({"question": "why", "tags": FRUIT, "answer": "C"}, ["C"]),
        (PLAIN | {"source": "talk.mp3", "video_id": "x7"}, ["red"]),
        ({"question": "what is <video>", "answer": "red", "id": "x7"}, ["red"]),
        (PLAIN | {"answer": '{"name": "Ann", "role": "user"}'}, ['{"name": "Ann", "role": "user"}']),
        (PLAIN | {"answer": json.dumps({"step": CALL})}, [json.dumps({"step": CALL})]),
    ],
)
def test_a_row_that_only_resembles_a_refused_one_is_trained(row, answers, attempt):
    assert attempt(Case([row], [])) == answers


def test_a_later_stage_inherits_an_unused_column_without_losing_its_own_choices(train, tokens, tmp_path):
    rows = [{"question": "why", "options": FRUIT, "answer": "B"}] * 2
    first = tmp_path / "first"
    train("sft", dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), columns="unused=options", output_dir=first)
    choice_rows = [{"question": "why", "choices": FRUIT, "answer": 1}]
    for later_rows, answer in ((rows[:1], "B"), (choice_rows, "plum")):
        [record] = tokens(later_rows, model_name_or_path=first)
        assert tiny.trained_texts(record, tiny.tokenizer()) == [f"{answer}<|im_end|>"]
