"""A reward function gets from every command what it gets from TRL's unmodified trainers."""

import copy
import re
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from trl.chat_template_utils import add_response_schema

from recipes import evaluate, generate, grpo, rloo, sft
from recipes.config.code import load_callable
from recipes.data.questions import Question
from recipes.inference.answers import Answer
from recipes.run import run
from recipes.scoring.arguments import CompletionWriter

from support import templates, tiny, tools, vision
from support.scripted import script_answers
from support.stand_in_server import completion
from support.tiny import turn

LONGEST = 200
CALL = '<tool_call>\n{"name": "look", "arguments": {"word": "cat"}}\n</tool_call>'
# What the model writes, by a word in its prompt. The answer to "endless" is truncated.
SCRIPT = {
    "<tool_response>\nmeow": "It says meow.",
    "ponder": "<think>\nTry 7 or 8\n</think>\n\n 7 ",
    "finish": "Try 7\n</think>\n\n7",
    "endless": "<think>\n" + "7 " * LONGEST,
    "consult": "<think>\nLook\n</think>\n\n" + CALL,
    "boxed": r"\boxed{3}",
    "radical": r"\boxed{\sqrt{8}}",
}
WORDS = ["ponder", "finish", "endless", "consult"]
END_TOKENS = {
    "chatml": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_2": "<|eot_id|>",
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
BATCH = {"num_generations": 2, "per_device_train_batch_size": 8, "max_completion_length": LONGEST, "max_steps": 1}
PETS = '''
class Pets:
    def reset(self, **row):
        return " Look it up."

    def look(self, word: str) -> str:
        """Look up.

        Args:
            word: What.
        """
        return "meow"
'''


class Spy:
    """A reward function that keeps what it was last given for each row, by the row's `number`."""

    __name__ = "spy"

    def __init__(self):
        self.rows = {}

    def __call__(self, number, **arguments):
        lists = {name: values for name, values in arguments.items() if isinstance(values, list)}
        for index, key in enumerate(number):
            self.rows[key] = {name: values[index] for name, values in lists.items() if name != "environments"}
        return [float(index % 2) for index in range(len(number))]

    def assert_got_all_of(self, stock):
        assert len(stock.rows) == 4 and self.rows.keys() == stock.rows.keys()
        for key, expected in stock.rows.items():
            assert {name: self.rows[key][name] for name in expected} == expected


@pytest.fixture
def scripted(models, monkeypatch, tmp_path):
    """Return a function that makes a model of a family, which answers by SCRIPT in TRL and here alike."""

    def make(family, special_tags=False, parses=False):
        options = {"markers": tiny.MARKERS} if family == "chatml" else templates.shipped(family)
        tags = () if special_tags else ("<think>", "</think>", "<tool_call>", "</tool_call>")
        options["markers"] = tuple(marker for marker in options["markers"] if marker not in tags)
        folder = shutil.copytree(models(**options, max_position_embeddings=2048), tmp_path / "model")
        tokenizer = AutoTokenizer.from_pretrained(folder, eos_token=END_TOKENS[family], pad_token="<unk>")
        (add_response_schema(tokenizer) if parses else tokenizer).save_pretrained(folder)

        def reply(prompt):  # This is None for the made-up tokens on which the fast paths check themselves.
            return next((text for word, text in SCRIPT.items() if word in prompt), None)

        script_answers(monkeypatch, tokenizer, reply)
        return str(folder)

    return make


def make_rows(is_chat=True):
    return [
        {"prompt": [turn("user", word)] if is_chat else word, "answer": "7", "number": number, "tags": [word, "x"]}
        for number, word in enumerate(WORDS)
    ]


def in_stock_trainer(name, folder, rows, tmp_path, **arguments):
    spy = Spy()
    config = getattr(trl, f"{name}Config")(tmp_path / "stock", **BATCH, use_cpu=True, bf16=False, report_to="none")
    if "processing_class" in arguments:
        model = AutoModelForImageTextToText.from_pretrained(folder)
        config.max_completion_length = 3
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
        arguments["processing_class"] = AutoTokenizer.from_pretrained(folder)
    trainer = getattr(trl, f"{name}Trainer")(model, spy, config, Dataset.from_list(copy.deepcopy(rows)), **arguments)
    trainer.train()
    return spy


@pytest.fixture
def in_recipe(settings, tmp_path):
    def train(recipe, folder, rows, **options):
        spy = Spy()
        values = {"model_name_or_path": folder, "dataset_name": rows, "output_dir": tmp_path / recipe.RECIPE.name}
        run(recipe.RECIPE, settings(recipe.RECIPE.name, **values | BATCH | options, max_length=None, reward_funcs=spy))
        return spy

    return train


def in_evaluate(folder, rows, tmp_path, **options):
    spy = Spy()
    options = {"max_new_tokens": LONGEST, "output_dir": tmp_path / "evaluation"} | options
    evaluate.run(folder, dataset_name=rows, metrics=spy, **options)
    return spy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "is_chat"),
    [
        ("chatml", {}, True),
        ("chatml", {}, False),
        ("qwen3", {}, True),
        ("qwen3", {"special_tags": True}, True),
        ("qwen3", {"special_tags": True}, False),
        ("qwen3", {"parses": True}, True),
        ("deepseek_r1_distill", {}, True),
        ("llama3_2", {}, True),
        ("llama3_2", {"parses": True}, True),
    ],
)
def test_every_command_passes_what_trl_passes(family, options, is_chat, scripted, in_recipe, settings, tmp_path):
    folder, rows = scripted(family, **options), make_rows(is_chat)
    stock = in_stock_trainer("GRPO", folder, rows, tmp_path)
    ours = in_recipe(grpo, folder, rows)
    ours.assert_got_all_of(stock)
    in_recipe(rloo, folder, rows).assert_got_all_of(in_stock_trainer("RLOO", folder, rows, tmp_path))

    plain = {} if is_chat else {"chat_template": "none"}
    assert in_evaluate(folder, rows, tmp_path, **plain).rows == ours.rows
    best_of = Spy()
    generate.run(folder, dataset_name=rows, num_samples=2, reward_funcs=best_of, max_new_tokens=LONGEST, **plain)
    assert best_of.rows == ours.rows
    metric = Spy()
    values = {"model_name_or_path": folder, "dataset_name": rows, "eval_dataset_name": rows, "max_length": None}
    run(sft.RECIPE, settings("sft", **values, metrics=metric, max_new_tokens=LONGEST, max_steps=1))
    metric.assert_got_all_of(stock)


@pytest.mark.slow
def test_with_tools_it_gets_all_turns_as_from_trl(scripted, in_recipe, tmp_path):
    folder, rows = scripted("qwen3"), make_rows()
    (tmp_path / "mine.py").write_text(tools.SOURCE)
    look = load_callable(str(tmp_path / "mine.py"), "look")
    stock = in_stock_trainer("GRPO", folder, rows, tmp_path, tools=[look])
    assert [message["role"] for message in stock.rows[3]["completions"]] == ["assistant", "tool", "assistant"]
    in_recipe(grpo, folder, rows, tools=look).assert_got_all_of(stock)
    in_evaluate(folder, rows, tmp_path, tools=look, max_tool_calling_iterations=2).assert_got_all_of(stock)


def test_tool_rounds_are_tokenised_for_a_template_that_takes_arguments_as_text():
    tokenizer = tiny.tokenizer(**templates.shipped("deepseekv3"))
    question = Question("row", [turn("user", "why")], [], "", {}, tools.SCHEMAS)
    turns = [tools.calling(tools.call("look", word="cat")), turn("tool", "meow")]
    answer = Answer("red", "red", ids=tokenizer.encode("red"), turns=turns)
    text = tokenizer.decode(CompletionWriter(tokenizer).completion_ids(question, answer))
    assert "why" not in text and text.index('{"word": "cat"}') < text.index("meow") < text.index("red")


def test_the_prompt_holds_what_an_environment_added(scripted, in_recipe, tmp_path):
    folder, rows = scripted("qwen3"), make_rows()
    (tmp_path / "pets.py").write_text(PETS)
    pets = load_callable(str(tmp_path / "pets.py"), "Pets")
    stock = in_stock_trainer("GRPO", folder, rows, tmp_path, environment_factory=pets)
    assert stock.rows[0]["prompts"] == [turn("user", "ponder Look it up.")]
    in_recipe(grpo, folder, rows, environment=f"{tmp_path}/pets.py:Pets").assert_got_all_of(stock)


def test_images_arrive_decoded_in_the_prompts_and_their_column(vision_models, in_recipe, tmp_path):
    def pixels(spy):
        found = {}
        for key, row in spy.rows.items():
            [message] = row["prompts"]
            parts = [part.get("text") or part["image"].tobytes() for part in message["content"]]
            found[key] = parts, [image.tobytes() for image in row["images"]]
        return found

    folder = vision_models("gemma3")
    rows = [row | {"number": n} for n, row in enumerate(vision.opened(vision.save_rows(tmp_path, "grpo", 4, (1, 2))))]
    stock = pixels(in_stock_trainer("GRPO", folder, rows, tmp_path, processing_class=vision.processor(folder)))
    Dataset.from_list([row | {"images": [image.copy() for image in row["images"]]} for row in rows]).to_parquet(
        path := tmp_path / "rows.parquet"
    )
    assert pixels(in_recipe(grpo, folder, path, max_completion_length=3)) == stock
    assert pixels(in_evaluate(folder, path, tmp_path, max_new_tokens=3)) == stock


def builds_its_tag(completions, **_):
    tag = "think"
    return [f"<{tag}>" in messages[0]["content"] for messages in completions]


def length(completions, **_):
    return [len(messages[0]["content"]) for messages in completions]


def length_with_a_dead_line(completions, **_):
    unused = "<think>"  # noqa: F841
    return [len(messages[0]["content"]) for messages in completions]


def test_a_functions_code_does_not_change_what_it_gets(scripted, tmp_path):
    metrics = [builds_its_tag, length, length_with_a_dead_line]
    [row] = evaluate.run(scripted("qwen3"), dataset_name=make_rows()[:1], metrics=metrics, output_dir=tmp_path)["rows"]
    assert [row[metric.__name__] for metric in metrics] == [1, len(SCRIPT["ponder"]), len(SCRIPT["ponder"])]


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill"])
def test_parsed_completions_and_built_in_scorers_leave_unfinished_reasoning_out(family, scripted, settings, tmp_path):
    spy = Spy()
    values = {"model_name_or_path": scripted(family), "dataset_name": [make_rows()[2]] * 4, "max_length": None}
    run(grpo.RECIPE, settings("grpo", **values | BATCH, reward_funcs=["exact_match", spy]))
    [parsed], [written] = spy.rows[2]["parsed_completions"], spy.rows[2]["completions"]
    assert parsed["content"] == "" and parsed["reasoning_content"].startswith("7 7") and "7 7" in written["content"]
    assert tiny.logged(tmp_path / "run", "rewards/exact_match/mean") == [0]


def test_a_column_that_a_batch_lacks_is_none_and_a_date_is_the_same_everywhere(in_recipe, models, settings, tmp_path):
    seen = []

    def level(level):
        seen.extend(level)
        return [one or 0 for one in level]

    rows = [{"question": "why"}, {"question": "how", "level": 2}]
    run(grpo.RECIPE, settings("grpo", dataset_name=rows, reward_funcs=level, per_device_train_batch_size=2))
    assert set(seen) == {None, 2}

    pq.write_table(
        pa.Table.from_pylist([row | {"day": date(2024, 1, 2)} for row in make_rows()]), tmp_path / "a.parquet"
    )
    trained = in_recipe(grpo, models(), tmp_path / "a.parquet", max_completion_length=2)
    evaluated = in_evaluate(models(), tmp_path / "a.parquet", tmp_path, max_new_tokens=2)
    assert trained.rows[0]["day"] == evaluated.rows[0]["day"] == "2024-01-02"


@pytest.mark.parametrize("sent", [{"content": "<think>a</think>7"}, {"content": "7", "reasoning_content": "a"}])
def test_a_served_answer_arrives_as_the_server_sent_it(sent, serve, tmp_path):
    spy = in_evaluate("big", make_rows(), tmp_path, base_url=serve(lambda _: completion(**sent)).url)
    assert spy.rows[0]["completions"] == [{"role": "assistant"} | sent]
    assert spy.rows[0]["parsed_completions"] == [turn("assistant", "7") | {"reasoning_content": "a"}]


WORKED = [
    {"problem": "boxed: 1 + 2?", "solution": "Count on from $1$. That makes three, one more than $2$.", "answer": "3"},
    {"problem": "boxed: 4 - 1?", "solution": r"So $\boxed{3}$.", "answer": "3"},
    {"problem": "radical: a diagonal?", "solution": "Both sides are $2$.", "answer": r"2\sqrt{2}"},
    {"problem": "boxed: the change?", "solution": "It is $5$ less $2$.", "answer": "Pay $5, get $2.\n#### 3"},
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "column", "expected"),
    [
        ({}, "answer", [1, 1, 1, 1]),
        ({"chat_template": "none"}, "answer", [1, 1, 1, 1]),
        ({"answer_columns": "solution"}, "solution", [0, 1, 0, 0]),
    ],
)
def test_trls_rewards_judge_by_the_shown_reference(options, column, expected, scripted, settings, cli, tmp_path):
    folder = scripted("chatml")
    path = tiny.write_rows(tmp_path / "a.jsonl", [row | {"number": n} for n, row in enumerate(WORKED)])
    cli("evaluate", folder, dataset_name=path, metrics="accuracy_reward", output_dir=tmp_path / "out", **options)
    rows = tiny.read_rows(tmp_path / "out/evaluation_rows.jsonl")
    assert [row["reference"] for row in rows] == [row[column] for row in WORKED]
    assert [row["accuracy_reward"] for row in rows] == expected

    spy = Spy()
    values = {"model_name_or_path": folder, "dataset_name": path, "max_length": None} | BATCH | options
    run(grpo.RECIPE, settings("grpo", **values, reward_funcs=["accuracy_reward", spy]))
    assert tiny.logged(tmp_path / "run", "rewards/accuracy_reward/mean") == [sum(expected) / 4]
    assert [spy.rows[n]["solution"] for n in range(4)] == [row["solution"] for row in WORKED]
    assert [spy.rows[n]["reference"] for n in range(4)] == [row[column] for row in WORKED]


def test_a_row_without_a_worked_solution_is_judged_by_its_answer_in_training(scripted, train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [WORKED[0] | {"solution": ""}, *WORKED[:2]])
    data = {"dataset_name": path, "eval_dataset_name": path, "max_length": None}
    train("grpo", model_name_or_path=scripted("chatml"), metrics="accuracy_reward", max_steps=1, **data)
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_accuracy_reward"] == 1


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("B", "B", "C"),
        ("east", "East", "seat"),
        ("ab+2", "2+ab", "2"),
        ("25percent", "25", "52"),
        (r"It takes \frac{3}{4} of an hour", "0.75", "3"),
        (r"2\sqrt{3} units", r"\sqrt{12}", "2"),
        ("18 dollars", "18", "19"),
        ("She has 84 left.", "84", "48"),
        (r"It is $2\sqrt{3}$ long.", r"2\sqrt{3}", "2"),
    ],
)
def test_accuracy_reward_reads_a_reference_however_it_is_written(reference, right, wrong, serve, cli, tmp_path):
    server = serve(lambda body: f"\\boxed{{{body['messages'][-1]['content']}}}")
    rows = [{"problem": answer, "solution": "Think.", "answer": reference} for answer in (right, wrong)]
    options = {"dataset_name": tiny.write_rows(tmp_path / "a.jsonl", rows), "output_dir": tmp_path / "out"}
    printed = cli("evaluate", "big", base_url=server.url, metrics="accuracy_reward", **options)
    assert [row["accuracy_reward"] for row in tiny.read_rows(tmp_path / "out/evaluation_rows.jsonl")] == [1, 0]
    assert re.search(r"column \W?answer", printed)
