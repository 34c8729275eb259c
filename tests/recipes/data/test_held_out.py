"""Every command means the same by "the same prompt", and so holds out the same rows."""

import re
import shlex
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from recipes import audit, evaluate, sft
from recipes.data.holding_out import HeldOutShare, PromptGroups
from recipes.data.prompt_identity import PromptIdentity, Turn
from recipes.run import run
from recipes.toolkit import read_rows
from trainers import Refusal

from support import tiny, tools
from support.tiny import turn


def chat(*texts, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return {"messages": [turn(roles[place % 2], text) for place, text in enumerate(texts)]}


ROWS = {
    "half say hello": lambda n: chat("Hello!" if n % 2 else f"topic {n}", "Hi", f"why {n}", "cat"),
    "all say hi": lambda n: chat("Hi", "Hello", f"why {n}", "cat"),
    "the bot opens": lambda n: chat("Hi", f"why {n}", "cat", first="assistant") | {"system": "Be kind"},
    "a document as the system prompt": lambda n: {"system": f"Document {n}", "question": "Sum up", "answer": "cat"},
    "one stem": lambda n: {"question": "Which?", "choices": ["cat", f"dog {n}"], "answer": 0},
    "other earlier answers": lambda n: chat("Guess", f"{n}", "Again", "cat"),
    "other tools": lambda n: chat("why", "cat") | {"tools": [{"type": "function", "function": {"name": f"f{n}"}}]},
}


def held_out(rows, **settings):
    _, listed = read_rows(dataset_name=rows, **settings)
    return sorted(int(row.location.rpartition(" ")[2]) - 1 for row in listed if row.split == "eval")


@pytest.mark.parametrize("kind", ROWS)
def test_a_fifth_is_held_out_and_each_fold_is_a_third(kind, tokens):
    rows = [ROWS[kind](number) for number in range(30)]
    assert len(tokens(rows, eval_fraction=0.2, max_length=None)) == 24
    folds = [held_out(rows, eval_fraction=1 / 3, eval_fold=fold) for fold in (1, 2, 3)]
    assert list(map(len, folds)) == [10, 10, 10]
    assert sorted(row for fold in folds for row in fold) == list(range(30))


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_every_command_holds_out_the_same_rows(streaming, train, models, serve, tmp_path):
    rows = [chat(f"topic {n // 2}", "tell me", f"why {n}", "cat") | {"system": "Be brief"} for n in range(40)]
    data = {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0.2}
    train("sft", **data, max_steps=1, streaming=streaming)
    expected = held_out(data["dataset_name"], eval_fraction=0.2)
    assert len(expected) == tiny.read_json(tmp_path, "run/data_report.json")["eval"]["rows_kept"] == 8

    server = serve(lambda _: "cat")
    for names, options in (
        ([tmp_path / "run"], {}),
        ([tmp_path / "run"], {"choices": ["cat", "dog"]}),
        ([models()], {"system_prompt": "Another", "metrics": "exact_match", "max_new_tokens": 1}),
        (["big"], {"base_url": server.url, "metrics": "exact_match"}),
    ):
        found = evaluate.run(*names, **data, **options, output_dir=tmp_path / "out")
        assert [int(row["row"].rpartition(" ")[2]) - 1 for row in found["rows"]] == expected
        assert found["rows_left_out"] == 0


def test_no_setting_and_no_way_of_writing_a_row_changes_the_split(tokens, models):
    rows = [{"question": f"why {number}", "answer": "cat"} for number in range(40)]
    expected = held_out(rows, eval_fraction=0.25)
    for changed_rows, settings in (
        (rows, {"system_prompt": "Be brief"}),
        (rows, {"prompt_template": "Ticket: {question} Label:", "answer_columns": ["answer"]}),
        ([chat(row["question"].upper() + "?", "dog") for row in rows], {}),
        ([{"prompt": row["question"], "chosen": "cat", "rejected": "dog"} for row in rows], {}),
        ([{"prompt": row["question"]} for row in rows], {}),
    ):
        assert held_out(changed_rows, eval_fraction=0.25, **settings) == expected
    base = {"model_name_or_path": models(template=None)}
    trained = [row for number, row in enumerate(rows) if number not in expected]
    assert tokens(rows, eval_fraction=0.25, **base) == tokens(trained, **base)


def test_chats_that_differ_only_in_earlier_answers_or_tools_are_new(train, tmp_path):
    trained = [chat("Guess", f"{number}", "Again", "cat") for number in range(4)]
    train("sft", dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", trained), max_steps=1)
    new = [chat("Guess", "9", "Again", "cat"), trained[0] | {"tools": [{"name": "f"}]}]
    found = evaluate.run(tmp_path / "run", dataset_name=[*new, trained[1], chat("guess", "1")], output_dir=tmp_path)
    assert (found["rows_left_out"], len(found["rows"])) == (2, 2)


@pytest.mark.parametrize("is_in_rows", [True, False])
def test_the_same_question_under_another_system_prompt_is_new(is_in_rows, train, tmp_path):
    row = chat("Sum up", "cat")
    trained = row | {"system": "Document A"} if is_in_rows else row
    path = tiny.write_rows(tmp_path / "rows.jsonl", [trained])
    train("sft", dataset_name=path, system_prompt=None if is_in_rows else "Document A", max_steps=1)
    rows = [row, *(row | {"system": f"Document {name}"} for name in "ABC")]
    found = evaluate.run(tmp_path / "run", dataset_name=rows, output_dir=tmp_path)
    assert found["rows_left_out"] == 2  # a row without a system prompt is asked with the model's
    assert [int(one["row"].rpartition(" ")[2]) for one in found["rows"]] == [3, 4]


def test_two_answers_with_other_tool_calls_have_one_prompt():
    rows = [tools.log("why", tools.call("look", word=word), turn("tool", word), "cat") for word in ("a", "b")]
    assert len({row.prompt_id for row in read_rows(dataset_name=rows)[1]}) == 1


def test_a_log_that_saves_a_chat_after_each_turn_keeps_the_chat_on_one_side():
    texts = [["Hi", "Hello", f"why {n}", "cat", "and", "dog", "thanks", "bye"] for n in range(20)]
    rows = [chat(*one[:length]) for one in texts for length in (2, 4, 6, 8)]
    found = held_out(rows, eval_fraction=0.15)
    assert list(Counter(row // 4 for row in found).values()) == [3] * 4
    assert not [row for row in found if row % 4 == 0]  # the greeting is trained in the other chats


CHATS = {
    "an edited question": lambda n: [
        chat(f"why {n}", "cat"),
        chat(f"why {n}", "cat", "how", "dog"),
        chat(f"why {n}", "cat", "what", "dog"),
    ],
    "two branches": lambda n: [chat(f"why {n}", "cat", last, "dog") for last in ("how", "what")],
    "the time in the system prompt": lambda n: [
        chat(*["Hi", "Hello", f"why {n}", "cat", "how", "dog"][:length]) | {"system": f"Time: {n}:{length}"}
        for length in (4, 6)
    ],
    "three system prompts": lambda n: [chat(f"why {n}", "cat") | {"system": system} for system in "abc"],
    "a document and its questions": lambda n: [
        chat(*["Sum up", f"cat {n}", "how", "dog"][:length]) | {"system": f"Document {n}"} for length in (2, 4)
    ],
}


@pytest.mark.parametrize("kind", CHATS)
def test_no_chat_lies_on_both_sides(kind):
    size = len(CHATS[kind](0))
    found = held_out([row for number in range(20) for row in CHATS[kind](number)], eval_fraction=0.2)
    assert list(Counter(row // size for row in found).values()) == [size] * 4


def test_a_stream_that_cant_be_counted_keeps_chats_whole_too(monkeypatch, tmp_path):
    monkeypatch.setattr("recipes.data.read.sources._MAX_BYTES_TO_READ_IN_ADVANCE", 0)
    monkeypatch.setattr("recipes.data.selection._ROWS_TO_FIND_GREETINGS", 60)
    texts = [["Hi", "Hello", f"why {n}", "cat", "how", "dog"] for n in range(500)]
    path = tiny.write_rows(tmp_path / "rows.jsonl", [chat(*one[:length]) for one in texts for length in (2, 4, 6)])
    chats = Counter(row // 3 for row in held_out(path, eval_fraction=0.2, streaming=True))
    assert set(chats.values()) == {2} and len(chats) == pytest.approx(100, abs=25)


def test_folds_leave_a_greeting_in_and_share_the_rest():
    rows = [chat("Hi", "Hello")] * 10 + [chat("Hi", "Hello", f"why {number}", "cat") for number in range(40)]
    assert [len(held_out(rows, eval_fraction=0.2, eval_fold=fold)) for fold in range(1, 6)] == [8] * 5
    with pytest.raises(Refusal, match=r"\b5 folds"):
        held_out(rows[:14], eval_fraction=0.2, eval_fold=1)


OPENINGS = {
    "greetings": lambda opening, n: chat(opening, "Hello", f"why {n}", "cat"),
    "fixed questions about documents": lambda opening, n: chat(opening, "cat") | {"system": f"Invoice {n}"},
    "stems": lambda opening, n: {"question": opening, "choices": ["cat", f"dog {n}"], "answer": 0},
}


@pytest.mark.parametrize("count", [5, 7, 9])
@pytest.mark.parametrize("kind", OPENINGS)
def test_the_eval_rows_are_not_one_of_a_few_openings(kind, count):
    rows = [OPENINGS[kind](f"opening {opening}", n) for n in range(60) for opening in range(count)]
    found = held_out(rows, eval_fraction=0.2)
    rows_by_opening = Counter(row % count for row in found)
    assert len(found) == 12 * count
    assert len(rows_by_opening) == count and max(rows_by_opening.values()) < 30


@pytest.mark.parametrize("kind", ["greetings", "fixed questions about documents"])
def test_each_of_many_openings_stays_on_one_side(kind):
    rows = [OPENINGS[kind](f"problem {problem}", n) for problem in range(15) for n in range(12)]
    assert list(Counter(row // 12 for row in held_out(rows, eval_fraction=0.2)).values()) == [12] * 3


@pytest.mark.parametrize(("repeats", "sizes"), [(45, [14, 14, 14, 13, 45]), (25, [9, 8, 8, 9, 8, 8, 9, 8, 8, 25])])
def test_a_prompt_with_more_rows_than_a_fold_is_a_fold_by_itself(repeats, sizes):
    rows = [{"question": f"why {max(number, repeats - 1)}", "answer": f"{number}"} for number in range(100)]
    folds = [held_out(rows, eval_fraction=1 / len(sizes), eval_fold=fold + 1) for fold in range(len(sizes))]
    assert list(map(len, folds)) == sizes
    assert sorted(row for fold in folds for row in fold) == list(range(100))


def test_the_first_fold_and_the_plain_share_have_their_own_cache_entries(tokens):
    rows = [chat("Hi", "Hello")] * 10 + [chat("Hi", "Hello", f"why {number}", "cat") for number in range(40)]
    assert len(tokens(rows, eval_fraction=0.2)) == 40
    assert len(tokens(rows, eval_fraction=0.2, eval_fold=1)) == 42


@pytest.mark.slow
@pytest.mark.parametrize("is_second_stage", [False, True])
def test_a_run_needs_no_other_runs_folder_where_its_seed_gives_the_same_rows(
    is_second_stage, train, trained, cli, data, tmp_path
):
    options = {"dataset_name": data["sft"] / "train.jsonl", "eval_fraction": 0.2, "max_steps": 1}
    if is_second_stage:
        options["model_name_or_path"] = trained("sft", "base")
    train("sft", **options, output_dir=tmp_path / "first")
    train("sft", **options, hold_out_like=tmp_path / "first")
    train("sft", **options, hold_out_like=tmp_path / "first", seed=3, output_dir=tmp_path / "seeded")
    (tmp_path / "first").rename(tmp_path / "moved")
    cli("sft", config=tmp_path / "run/run.yaml", output_dir=tmp_path / "again")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "again")
    seeded = {"config": tmp_path / "seeded/run.yaml", "dry_run": True, "output_dir": tmp_path / "new"}
    assert "--hold_out_like ''" in cli("sft", **seeded, status=2)
    cli("sft", **seeded, hold_out_like="")


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(0, 9))
@example([2, 1, 20, 10], 42)
def test_the_number_of_rows_that_a_refusal_names_works(repeats, seed):
    prompts = [PromptIdentity((Turn("user", f"q{n}"),)) for n, count in enumerate(repeats) for _ in range(count)]
    try:
        PromptGroups(prompts, HeldOutShare(0.2, None, seed)).held_out_prompt_ids()
    except Refusal as refusal:
        for rows in re.findall(r"--eval_rows (\d+)", str(refusal)):
            assert PromptGroups(prompts, HeldOutShare(int(rows), None, seed)).held_out_prompt_ids()


def test_a_number_of_rows_that_cant_be_met_is_refused_with_one_that_can():
    rows = [{"question": f"why {number % 11}", "answer": f"{number}"} for number in range(990)]
    with pytest.raises(Refusal, match="--eval_rows 90"):
        held_out(rows, eval_rows=5)
    assert len(held_out(rows, eval_rows=90)) == 90


@pytest.mark.parametrize("is_copied", [False, True])
def test_evaluate_holds_out_the_rows_of_a_mixture_with_a_seed(is_copied, train, data, tmp_path):
    mixture = {"datasets": [{"id": str(data["sft"] / "train.jsonl"), "weight": 0.8}], "test_split_size": 0.3}
    train("sft", dataset_name=None, dataset_mixture=mixture, seed=7, max_steps=1)
    if is_copied:
        (tmp_path / "run/run.yaml").unlink()
    found = evaluate.run(tmp_path / "run", dataset_mixture=mixture, output_dir=tmp_path / "out")
    assert (len(found["rows"]), found["rows_left_out"]) == (6, 0)


@pytest.mark.slow
def test_a_later_stage_holds_out_the_rows_of_the_stage_before(train, tmp_path):
    def rows_of(run):
        found = evaluate.run(tmp_path / run, **data, output_dir=tmp_path / "out")
        return [row["row"] for row in found["rows"]], found["rows_left_out"]

    data = {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows("dpo", 40)), "eval_fraction": 0.25}
    train("sft", **data, seed=7, max_steps=1, output_dir=tmp_path / "first")
    train("dpo", **data, model_name_or_path=tmp_path / "first", max_steps=1, output_dir=tmp_path / "second")
    train("sft", **data, hold_out_like=tmp_path / "second", max_steps=1, output_dir=tmp_path / "other")
    assert rows_of("first") == rows_of("second") == rows_of("other")
    assert len(rows_of("first")[0]) == 10


def test_a_prompt_with_many_rows_is_not_held_out_whole():
    rows = [{"question": "Hi" if number < 60 else f"why {number}", "answer": f"{number}"} for number in range(100)]
    for seed in range(8):
        assert len(held_out(rows, eval_fraction=0.2, seed=seed)) == 20
    with pytest.raises(Refusal, match=r"--eval_fraction 0\.2\b.*\b2\b.*\b62\b"):
        held_out(rows[:62], eval_fraction=0.2)


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=4), min_size=30), st.integers(0, 9))
def test_no_held_out_prompt_is_trained_on(chats, seed):
    chats += [[f"only {number}"] for number in range(len(chats))]
    prompts = [PromptIdentity(tuple(Turn("user", text) for text in texts)) for texts in chats]
    ids = PromptGroups(prompts, HeldOutShare(0.2, None, seed)).held_out_prompt_ids()
    held = [texts for texts, prompt in zip(chats, prompts, strict=True) if prompt.id in ids]
    trained = [texts for texts, prompt in zip(chats, prompts, strict=True) if prompt.id not in ids]
    assert not [texts for texts in held for other in trained if other[: len(texts)] == texts]
    assert len(held) / len(chats) == pytest.approx(0.2, abs=0.1)


def test_a_percentage_is_refused_and_both_remedies_work(train, tokens):
    printed = train("sft", status=2, eval_fraction=20)
    assert "--eval_fraction 0.2" in printed and "--eval_rows 20" in printed
    rows = [{"question": f"why {number}", "answer": "cat"} for number in range(50)]
    assert len(tokens(rows, eval_fraction=0.2)) == 40
    assert len(tokens(rows, eval_rows=20)) == len(tokens(rows, test_split_size=20)) == 30


def test_intervals_count_the_same_prompts_in_training_and_in_evaluate(settings, tmp_path):
    rows = [chat("Hi", "Hello", f"why {number // 2}" + "?" * (number % 2), "cat") for number in range(12)]
    scoring = {"metrics": "exact_match", "max_new_tokens": 1}
    run(sft.RECIPE, settings("sft", max_steps=1), eval_dataset_name=rows, dump_evaluations=tmp_path / "dump", **scoring)
    found = evaluate.run(tmp_path / "run", dataset_name=rows, output_dir=tmp_path / "out", **scoring)
    keys = sorted(int(row["prompt_key"], 16) for row in found["rows"])
    assert len(set(keys)) == 6
    for parts in tiny.read_json(tmp_path, "dump/step-1.json")["metrics"].values():
        assert sorted(parts["prompts"]) == keys


class TestLabels:
    ROWS = tuple({"text": f"why {n}", "label": n // 30, "label_text": ("no", "yes")[n // 30]} for n in range(60))
    TASK = (("prompt_template", "{text}"), ("answer_columns", "label_text"))

    def test_a_number_is_refused_and_each_remedy_gives_its_meaning(self, train, tokens, tmp_path):
        path, task = tiny.write_rows(tmp_path / "labels.jsonl", self.ROWS), dict(self.TASK)
        printed = train("sft", status=2, dataset_name=path, columns="system=", **task)
        assert f"{path}, line 1" in printed
        words = shlex.split(printed.replace(". ", " "))
        verdict, a_class = (words[place + 1] for place, word in enumerate(words) if word == "--columns")
        assert (verdict, a_class) == ("system=,label=label", "system=,label=")
        assert len(tokens(path, columns=verdict, **task)) == 30
        assert len(tokens(path, columns=a_class, **task)) == 60

    def test_evaluate_and_audit_ask_too_and_generate_has_no_need(self, cli, models, tmp_path):
        data = {"dataset_name": tiny.write_rows(tmp_path / "labels.jsonl", self.ROWS), **dict(self.TASK)}
        for command in (["evaluate", models()], ["audit"]):
            assert "--columns label=label" in cli(*command, **data, output_dir=tmp_path / "out", status=2)
        found = evaluate.run(models(), **data, columns={"label": ""}, output_dir=tmp_path / "out")
        assert len(found["rows"]) == 60
        cli("generate", models(), **data, max_new_tokens=1)

    @pytest.mark.parametrize(
        ("column", "values", "kept"),
        [("label", (True, False), 10), ("label", ("TRUE", "false"), 10), ("kto_tag", (1, 0), 10), ("label", "ab", 20)],
    )
    def test_booleans_and_kto_tag_are_verdicts(self, column, values, kept, tokens):
        rows = [{"question": f"why {n}", "answer": f"{n % 2}", column: values[n % 2]} for n in range(20)]
        assert len(tokens(rows)) == kept

    def test_kto_settles_it_also_for_an_audit_of_its_config(self, tokens, tmp_path):
        rows = [{"prompt": "why", "completion": "cat", "label": label} for label in (1, 0)]
        assert [record["label"] for record in tokens(rows, "kto")] == [True, False]
        (tmp_path / "kto.yaml").write_text(f"recipe: kto\ndataset_name: {tmp_path / 'rows.jsonl'}\n")
        assert audit.run(config=tmp_path / "kto.yaml", output_dir=tmp_path)["counts"] == {"contradicting answers": 2}
