"""Tool use from logs to scores and chats. TRL's loop is in test_tool_loop.py, and the servers in test_export.py."""

import io
import json
import sys

import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import is_chat_template_prefix_preserving, supports_tool_calling

import recipes
from recipes import evaluate, generate
from recipes.data.render.tools import template_supports_tools, with_tool_support

from support import templates, tiny, tools
from support.scripted import script_answers
from support.stand_in_server import completion
from support.tools import call, calling, log

RESULT = tiny.turn("tool", "meow")
LOOK, ADD = call("look", word="cat"), call("add", a=1, b=2)


def written(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(one['function'])}\n</tool_call>" for one in calls)


@pytest.fixture
def model(models):
    return models(max_position_embeddings=2048)


@pytest.fixture
def functions(tmp_path):
    (path := tmp_path / "mine.py").write_text(tools.SOURCE)
    return path


@pytest.fixture
def says(monkeypatch, model):
    """Has each local model answer with `reply(prompt)`. Returns the prompts that it gets."""
    return lambda reply: script_answers(monkeypatch, AutoTokenizer.from_pretrained(model), reply)


@pytest.fixture
def measure(model, tmp_path):
    def run(rows, name=model, metrics="tool_call_match", **options):
        path = tiny.write_rows(tmp_path / "logs.jsonl", rows)
        found = evaluate.run(name, dataset_name=path, metrics=metrics, output_dir=tmp_path / "out", **options)
        [entry] = found["models"].values()
        return {name: one["value"] for name, one in entry["metrics"].items()} | entry, found["rows"]

    return run


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "llama3", "deepseek_r1_distill", "phi4"])
def test_a_template_gets_a_place_for_tools_and_its_other_chats_stay(name):
    own = tiny.tokenizer(**templates.shipped(name))
    fitted = with_tool_support(own)
    chat = [tiny.turn("user", "why"), tiny.turn("assistant", "cat"), tiny.turn("user", "how")]
    for messages in (chat, [tiny.turn("system", "Be brief."), *chat]):
        texts = [one.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) for one in (own, fitted)]
        assert texts[0] == texts[1]
    text = fitted.apply_chat_template([chat[0], calling(LOOK, ADD), RESULT, RESULT], tools.SCHEMAS, tokenize=False)
    assert text.count("meow") == 2 and "Look up." in text and '"word": "cat"' in text
    assert supports_tool_calling(fitted) and fitted.response_template
    assert with_tool_support(fitted).chat_template == fitted.chat_template


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gptoss", "glm4moe"])
def test_a_template_with_a_place_is_left_alone_and_is_read_when_edited(name):
    own = tiny.tokenizer(**templates.shipped(name))
    assert template_supports_tools(own) and with_tool_support(own).chat_template == own.chat_template
    own.chat_template += "{# edited #}"
    assert with_tool_support(own).response_template


def test_the_saved_template_gives_the_trained_tokens_and_transformers_reads_the_call(train, tokens, model, tmp_path):
    row, options = log("why", calling(LOOK, ADD), RESULT, RESULT, "It meows."), {"max_length": None}
    [record] = tokens([row], model_name_or_path=model, **options)
    train("sft", model_name_or_path=model, dataset_name=tmp_path / "rows.jsonl", max_steps=1, **options)
    saved = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert saved.apply_chat_template(row["messages"], row["tools"])["input_ids"] == record["input_ids"]
    assert tiny.trained_texts(record, saved) == [written(LOOK, ADD) + "<|im_end|>", "It meows.<|im_end|>"]
    prompt = saved.apply_chat_template(row["messages"][:1], row["tools"], add_generation_prompt=True, tokenize=False)
    assert saved.parse_response(written(LOOK, ADD) + "<|im_end|>", prefix=prompt)["tool_calls"] == [LOOK, ADD]
    assert is_chat_template_prefix_preserving(saved) and tiny.read_json(tmp_path, "run/recipe.json")["uses_tools"]
    train("sft", max_steps=1, output_dir=tmp_path / "plain")
    assert AutoTokenizer.from_pretrained(tmp_path / "plain").chat_template == tiny.CHATML


def test_tools_in_a_file_are_for_rows_without_their_own(tokens, model, functions, tmp_path):
    row, options = log("why", LOOK), {"model_name_or_path": model, "max_length": None}
    (tmp_path / "t.json").write_text(json.dumps(tools.SCHEMAS), "utf-16")
    expected = tokens([row], **options)
    for given in (functions, [f"{functions}:look", f"{functions}:add"], tmp_path / "t.json"):
        assert tokens([{"messages": row["messages"]}], tools=given, **options) == expected
    assert tokens([row], tools=f"{functions}:add", **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "fact"),
    [
        ("a.py", "def f(x): ...", "docstring"),
        ("a.py", "from os import remove", "a.py:NAME"),
        ("a.py", "def (", "SyntaxError"),
        ("a.json", "[{]", "JSONDecodeError"),
        ("a.json", '[{"description": "?"}]', "parameters"),
        ("a.yaml", "", "FILE.py"),
    ],
)
def test_unusable_tools_are_refused(name, content, fact, train, tmp_path):
    (tmp_path / name).write_text(content)
    assert fact in train("sft", 2, tools=tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "answer", "error"),
    [
        (calling(LOOK, ADD), written(call("add", b=2.0, a=1), LOOK), None),
        ("No.", "I can't.", None),
        (calling(LOOK), "It meows.", "no_call"),
        (calling(LOOK, ADD), written(ADD), "no_call"),
        ("No.", written(LOOK), "needless_call"),
        (calling(LOOK), written(LOOK, LOOK), "needless_call"),
        (calling(LOOK), written(ADD), "wrong_tool"),
        (calling(LOOK), written(call("look", word="Cat")), "wrong_arguments"),
        (calling(ADD), written(call("add", a=True, b=2)), "wrong_arguments"),
        (calling(ADD), written(call("add", a=[1], b=2)), "wrong_arguments"),
        (calling(LOOK), '<tool_call>{"name": "look", "arguments": {"word": }}</tool_call>', "unreadable"),
        (calling(LOOK), '<tool_call>{"name": "look", "arguments": "cat"}</tool_call>', "unreadable"),
        ("No.", "<tool_call>[1]</tool_call>", "unreadable"),
        ("No.", "<think>Maybe", "unreadable"),
    ],
)
def test_a_call_is_scored_by_its_values_and_each_error_has_its_kind(right, answer, error, says, measure):
    says(lambda _: answer)
    metrics, _ = measure([log("why", right)])
    found = [name for name, value in metrics.items() if name.startswith("tool_call_match") and value]
    assert found == [f"tool_call_match/{error}" if error else "tool_call_match"]


def test_an_argument_that_is_left_out_has_its_default(says, measure):
    says(lambda _: written(call("add", a=1)))
    schema = {"name": "add", "parameters": {"properties": {"b": {"default": 2}}}}
    assert measure([log("why", ADD) | {"tools": [schema]}])[0]["tool_call_match"] == 1


CHAIN = log("why", LOOK, RESULT, ADD, tiny.turn("tool", "3"), "It is 3.", tiny.turn("user", "thanks"), "Welcome.")


def test_a_log_is_scored_at_each_call_and_each_reply_to_the_user(says, measure):
    asked = says(lambda _: written(LOOK))
    metrics, rows = measure([CHAIN])
    scores = {row["row"].rpartition(", ")[2]: row["tool_call_match"] for row in rows}
    assert scores == {"line 1": False, "reply 1": True, "reply 2": False} and len(asked) == 3
    assert metrics["tool_call_match/wrong_tool"] == metrics["never_calling"] == pytest.approx(1 / 3)
    assert all("Look up." in prompt for prompt in asked) and "perplexity" in metrics


def test_a_served_model_is_scored_at_the_same_turns(serve, measure):
    def reply(body):
        arguments = '{"word": "cat"}' if len(body["messages"]) == 1 else '{"a": '
        calls = [{"id": "a", "type": "function", "function": {"name": "look", "arguments": arguments}}]
        return "Bye." if len(body["messages"]) > 3 else completion(None, "tool_calls", tool_calls=calls)

    server = serve(reply)
    metrics, _ = measure([CHAIN], "big", base_url=server.url)
    assert (metrics["tool_call_match"], metrics["tool_call_match/unreadable"]) == pytest.approx((2 / 3, 1 / 3))
    assert all(body["tools"] == tools.SCHEMAS for body in server.bodies)


def test_training_reports_it_too(says, train, model, tmp_path):
    says(lambda _: written(LOOK))
    rows = tiny.write_rows(tmp_path / "logs.jsonl", [CHAIN])
    options = {"dataset_name": rows, "eval_dataset_name": rows, "max_length": None, "max_steps": 1}
    train("sft", model_name_or_path=model, metrics="tool_call_match", **options)
    assert tiny.logged(tmp_path / "run", "eval_tool_call_match")[-1] == pytest.approx(1 / 3)


def test_other_scorers_get_a_last_call_and_say_that_they_pass_over_earlier_ones(says, measure, capsys):
    def sees(reference, parsed_completions):
        return [json.loads(reference[0]) == [parsed_completions[0][0]["tool_calls"][0]["function"]]]

    says(lambda _: written(LOOK))
    metrics, _ = measure([log("why", LOOK)], metrics=["exact_match", sees])
    assert metrics["exact_match"] == metrics["sees"] == 1 and "tool_call_match" not in capsys.readouterr().err
    assert measure([log("why", ADD)], metrics="exact_match")[0]["exact_match"] == 0
    measure([log("why", ADD, RESULT, "It meows.")], metrics="exact_match")
    assert "tool_call_match" in capsys.readouterr().err


def test_generate_returns_calls_in_openais_form_and_runs_nothing(says, model, functions):
    asked = says(lambda _: "Wait.\n" + written(LOOK))
    [result] = generate.run(model, prompt="why", tools=functions)
    function = {"name": "look", "arguments": '{"word": "cat"}'}
    assert result["tool_calls"] == [{"id": "call00000", "type": "function", "function": function}]
    assert result["answer"] == "Wait." and len(asked) == 1 and "Look up." in asked[0]


def test_best_of_n_keeps_the_right_calls_of_a_log(says, model, tmp_path):
    says(lambda _: written(ADD))
    rows = tiny.write_rows(tmp_path / "logs.jsonl", [CHAIN])
    [row] = generate.run(model, dataset_name=rows, reward_funcs="tool_call_match", keep="best", min_score=1)
    assert row["prompt"] == CHAIN["messages"][:3] and row["completion"] == [calling(ADD)]


@pytest.fixture
def chat(cli, says, model, functions, monkeypatch):
    def run(first, tools=functions, **options):
        asked = says(lambda prompt: "Done." if asked and "forever" not in first else first)
        monkeypatch.setattr(sys, "stdin", io.StringIO("why\n"))
        return cli("chat", model, tools=tools, **options), asked

    return run


@pytest.mark.parametrize(
    ("first", "told"),
    [
        (written(LOOK, ADD), "<tool_response>\nmeow\n</tool_response>\n<tool_response>\n3\n"),
        (written(call("look", word="list")), "['a']"),
        (written(call("look", word="dog")), "{'error': \"'dog'\"}"),
        (written(call("look", word="exit")), "sys.exit(0)"),
        (written(call("look", other=1)), "unexpected keyword argument"),
        (written(call("remove", path="a")), "Tool remove not found."),
        (written(call("_hidden")), "Tool _hidden not found."),
        ("<tool_call>{look}</tool_call>", "{'error':"),
    ],
)
def test_chat_runs_the_named_functions_and_tells_the_model_of_errors(first, told, chat):
    _, asked = chat(first)
    assert len(asked) == 2 and told in asked[1]


def test_chat_shows_calls_runs_no_unnamed_function_and_has_a_cap(chat, functions):
    assert "look(word='cat') -> meow" in chat(written(LOOK))[0]
    assert "Tool look not found." in chat(written(LOOK), tools=f"{functions}:add")[0]
    printed, asked = chat(written(call("look", word="forever")), max_tool_calling_iterations=2)
    assert len(asked) == 3 and "--max_tool_calling_iterations" in printed


def test_evaluate_runs_tools_only_when_asked_to(says, measure, functions, capsys):
    says(lambda prompt: "meow" if "<tool_response>\nmeow" in prompt else written(LOOK))
    rows, options = [{"question": "why", "answer": "meow"}], {"metrics": "exact_match", "tools": functions}
    assert measure(rows, **options)[0]["exact_match"] == 0
    assert "--max_tool_calling_iterations" in capsys.readouterr().err
    metrics, [row] = measure(rows, max_tool_calling_iterations=2, **options)
    assert metrics["exact_match"] == 1 and [turn["role"] for turn in row["turns"]] == ["assistant", "tool"]


def test_a_broken_call_is_no_answer_and_stays_broken_after_its_error(says, measure, functions, model):
    says(lambda prompt: "No." if "{'error':" in prompt else '<tool_call>{"name": "add", "arguments": {"a": 3}')
    assert measure([{"question": "why", "answer": "3"}], metrics="exact_match", tools=functions)[0]["exact_match"] == 0
    metrics, _ = measure([log("why", "No.")], tools=functions, max_tool_calling_iterations=1)
    assert metrics["tool_call_match/unreadable"] == 1
    says(lambda _: written(call("look", word="\ud83d")))
    assert generate.run(model, prompt="why", tools=functions)[0]["unreadable_call"]


def test_a_tool_cannot_change_its_call(says, measure):
    def first(numbers: list[int]):
        """The least.

        Args:
            numbers: Any.
        """
        numbers.sort()
        return numbers[0], "\udcff"

    def is_unchanged(completions):
        return [turns[0]["tool_calls"] == [call("first", numbers=[3, 1])] for turns in completions]

    says(lambda prompt: "1" if "<tool_response>" in prompt else written(call("first", numbers=[3, 1])))
    options = {"tools": first, "max_tool_calling_iterations": 1, "metrics": ["tool_call_match", is_unchanged]}
    metrics, _ = measure([log("why", call("first", numbers=[3, 1]))], **options)
    assert metrics["tool_call_match"] == metrics["is_unchanged"] == 1


def test_merge_from_python_writes_the_commands_weights(trained, cli, tmp_path):
    run = trained("sft", use_peft=True)
    cli("merge", run, output_dir=tmp_path / "from_shell")
    recipes.merge.run(run, output_dir=tmp_path / "from_python")
    tiny.assert_same_weights(tmp_path / "from_python", tmp_path / "from_shell")
