"""grpo with tools, in TRL's own loop. A tiny model calls none by itself, so its first turn is written for it."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoTokenizer
from trl import GRPOTrainer

from recipes import grpo
from recipes.data.render.tools import with_tool_support
from recipes.data.tools import load_tools, wrap_tool_function
from recipes.run import run

from support import templates, tiny, tools
from support.stock import sampling_trainer, trained_weights
from support.tools import call, calling, log

SHAPE = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 150}
ENVIRONMENT = '''
class Pets:
    def reset(self, reference, **row):
        self.words = []
        return " Look it up."

    def look(self, word: str) -> list:
        """Look up.

        Args:
            word: What.
        """
        self.words.append(word)
        return self.words

    def get_reward(self):
        return float(self.words == ["cat"])
'''


def by_result(completions, **_):
    return [len(turns[1]["content"]) + len(turns[-1]["content"]) / 100 for turns in completions]


@pytest.fixture
def first_turns(monkeypatch):
    """Each answer opens with a call for a word that is drawn, and goes on for three tokens. Returns all prompts."""

    def script(words=("cat", "dog", "list", "exit")):
        def generate(trainer, prompts, *args, **kwargs):
            tokenizer = trainer.processing_class
            seen.extend(prompts)
            if kwargs.get("num_generations") == 1:
                return [[*torch.randint(100, 120, [3]).tolist(), end] for _ in prompts], None, None
            return [written(tokenizer, words[torch.randint(len(words), ())]) for _ in prompts], None, None

        def written(tokenizer, word):
            nonlocal end
            chat = [tiny.turn("user", "?"), calling(call("look", word=word))]
            asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
            ids = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False)[len(asked) :].rstrip())
            end = ids[-1]
            return ids

        seen, end = [], None
        monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", generate)
        return seen

    return script


@pytest.fixture
def options(models, tmp_path):
    (tmp_path / "mine.py").write_text(tools.SOURCE)
    model = models(max_position_embeddings=2048)
    return SHAPE | {"model_name_or_path": model, "tools": tmp_path / "mine.py", "max_length": None, "max_steps": 2}


def test_it_takes_the_stock_trainers_steps(first_turns, options, settings, tmp_path):
    first_turns()
    model = shutil.copytree(options["model_name_or_path"], tmp_path / "with a place")
    with_tool_support(AutoTokenizer.from_pretrained(model)).save_pretrained(model)
    sgd = {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "no", "do_eval": False, "reward_funcs": by_result}
    ours = grpo.build(settings("grpo", **options | sgd))
    functions = list(map(wrap_tool_function, load_tools([str(options["tools"])]).functions))
    values = settings("grpo", **options | sgd | {"model_name_or_path": str(model)})
    stock = sampling_trainer("grpo", values, False, SHAPE, reward_funcs=by_result, tools=functions)
    torch.testing.assert_close(*trained_weights(ours, stock), rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3", "llama3_2", "deepseekv3"])
def test_the_dry_runs_prompt_is_sampled_from_and_no_result_is_trained(
    family, first_turns, options, settings, tokens, models, data
):
    if family:
        options["model_name_or_path"] = models(**templates.shipped(family), max_position_embeddings=2048)
    prompts = [record["prompt_ids"] for record in tokens(data["grpo"], "grpo", **options)]
    seen = first_turns(["cat"])
    trainer = grpo.build(settings("grpo", **options | {"max_completion_length": 250}, reward_funcs=by_result))
    trainer.model.train()
    batch = trainer._generate_and_score_completions([trainer.train_dataset[0]] * 4)
    assert seen[0] in prompts and "Look up." in trainer.processing_class.decode(seen[0])
    ids, mask = batch["completion_ids"][0], batch["tool_mask"][0].bool()
    trained, masked = map(trainer.processing_class.decode, (ids[mask], ids[~mask]))
    assert "meow" in masked and "meow" not in trained and '"word": "cat"' in trained


def test_a_marker_in_a_result_stays_text(first_turns, options, settings):
    seen = first_turns(["marker"])
    trainer = grpo.build(settings("grpo", **options, reward_funcs=by_result))
    trainer._generate_and_score_completions([trainer.train_dataset[0]] * 4)
    tokenizer = trainer.processing_class
    assert tokenizer.decode(seen[-1]).count("<|im_end|>") == 5
    assert seen[-1].count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("uses_environment", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(uses_environment, first_turns, options, settings, train, tmp_path):
    first_turns()
    (tmp_path / "pets.py").write_text(ENVIRONMENT)
    options |= {"reward_funcs": "support.tiny.letters", "max_steps": 3, "save_steps": 1, "steps_per_generation": 2}
    options |= {"max_eval_samples": 2, "save_total_limit": 5}
    if uses_environment:
        options |= {"tools": None, "environment": f"{tmp_path}/pets.py:Pets", "reward_funcs": None}
    printed = train("grpo", **options)
    assert "tools/call_frequency 1" in printed and ("Look it up." in printed) == uses_environment
    again = tmp_path / "again"
    train("grpo", **options, output_dir=again, resume_from_checkpoint=tmp_path / "run/checkpoint-1")
    tiny.assert_same_weights(tmp_path / "run", again)
    assert AutoTokenizer.from_pretrained(again).response_template
    assert "sanitize_control_tokens" not in tiny.read_json(again, "tokenizer_config.json")
    for name in ("mine.py", "pets.py"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\nCHANGED = 1\n")
    assert re.search(r"^\W*tools\b", train("grpo", 2, **options | {"max_steps": 4}), re.MULTILINE)


def test_built_in_scorers_get_the_last_answer_and_the_first_call(first_turns, options, settings, tmp_path):
    first_turns(["cat"])
    rows = [log("why", call("look", word="cat")), log("how", call("look", word="dog"), tiny.turn("tool", "?"), "cat")]
    path = tiny.write_rows(tmp_path / "logs.jsonl", rows)
    values = settings("grpo", **options, dataset_name=None, eval_dataset_name=path, reward_funcs="tool_call_match")
    assert run(grpo.RECIPE, values, do_train=False)["eval_reward"] == 0.5
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "why", "answer": "meow"}])
    values |= {"eval_dataset_name": path, "reward_funcs": "exact_match", "output_dir": tmp_path / "other"}
    assert run(grpo.RECIPE, values, do_train=False)["eval_reward"] == 0  # a result is not the model's answer


def test_what_cannot_run_tools_is_refused_in_the_dry_run(options, train, models, tmp_path):
    options["dry_run"] = True
    assert "--tools" in train("rloo", 2, **options)
    (tmp_path / "t.json").write_text(json.dumps(tools.SCHEMAS))
    assert "Look up." in train("rloo", **options | {"tools": tmp_path / "t.json"})
    for family, problem in (("phi3", "rewrites"), ("mistral_medium_3_5", "parser")):
        model = models(**templates.shipped(family), max_position_embeddings=2048)
        assert problem in train("grpo", 2, **options | {"model_name_or_path": model})
    (tmp_path / "pets.py").write_text(ENVIRONMENT.replace(", **row", ""))
    assert "reset(self, **row)" in train("grpo", 2, **options | {"tools": None}, environment=f"{tmp_path}/pets.py:Pets")
    assert "look" in train("grpo", 2, **options, environment=f"{tmp_path}/pets.py:Pets")  # It is in both.


@pytest.mark.parametrize(
    ("right", "wrong", "status", "fact"),
    [
        ('return float(self.words == ["cat"])', "raise SystemExit(0)", 1, "get_reward"),
        ('float(self.words == ["cat"])', '"good"', 1, "get_reward"),
        ('" Look it up."', '"x" * 3000', 2, "--max_length"),
    ],
)
def test_a_faulty_environment_gets_a_message(right, wrong, status, fact, first_turns, options, train, tmp_path):
    first_turns()
    (tmp_path / "pets.py").write_text(ENVIRONMENT.replace(right, wrong))
    printed = train("grpo", status, **options | {"tools": None}, environment=f"{tmp_path}/pets.py:Pets")
    assert [line for line in printed.splitlines() if fact in line and ".jsonl, line" in line]


def test_a_result_without_room_is_reported(first_turns, options, train):
    first_turns(["cat"])
    printed = train("grpo", **options | {"max_completion_length": 80, "max_steps": 1}, do_eval=False)
    assert [line for line in printed.splitlines() if "--max_completion_length" in line and "result" in line]
