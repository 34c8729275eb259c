"""Runs that are trained once for all tests of `recipes serve`, and one server that has them all."""

import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from recipes import reward, sft

from support import templates, tiny, tools, vision
from support.http_serving import served_by_command, served_in_process, user

_CPU = {"bf16": False, "use_cpu": True, "per_device_train_batch_size": 4}
_LORA = {"use_peft": True, "learning_rate": 1e-2}
_TOOL = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"word": {"type": "string"}}}}}


class Run(NamedTuple):
    folder: Path
    rows_file: Path  # rows to ask it, with their right answers


def _classifier(folder, models, _):
    draw = random.Random(0)
    teams = {"cat": "pets", "river": "places", "three": "numbers"}
    rows = [
        {"Body": f"{word} {tiny.sentence(draw, 2, 3)} {word}", "Team": team}
        for _ in range(14)
        for word, team in teams.items()
    ]
    tiny.write_rows(folder / "rows.jsonl", rows[:6])
    task = {"prompt_template": "Ticket: {Body}\\nWhich team?", "label_column": "Team"}
    return models(tie_word_embeddings=False), rows[6:], _LORA | task | {"max_steps": 80}


def _chat(folder, models, _):
    rows = [{"prompt": user(row["question"]), "completion": row["answer"]} for row in tiny.rows("sft", 12)]
    tiny.write_rows(folder / "rows.jsonl", rows[:4])
    return models(), rows[4:], _LORA | {"system_prompt": "Answer as a red bird would, briefly.", "max_steps": 3}


def _tools(folder, models, _):
    """It learns these four answers by heart."""
    answers = {
        "cat": tools.calling(tools.call("look", word="cat")),
        "dog": tools.calling(tools.call("look", word="dög")) | {"content": "one two"},
        "why": tiny.turn("assistant", "é 世界 🙂 red END blue") | {"reasoning_content": "tree ñ house"},
        "how": tiny.turn("assistant", "green bird"),
    }
    rows = [{"messages": [*user(question), answer], "tools": [_TOOL]} for question, answer in answers.items()]
    tiny.write_rows(folder / "rows.jsonl", rows)
    size = {"hidden_size": 64, "max_position_embeddings": 2048, "initializer_range": 0.05}
    return models(**templates.shipped("qwen3"), **size), rows, {"learning_rate": 1e-2, "max_steps": 130}


def _images(folder, _, vision_models):
    rows = tiny.read_rows(vision.save_rows(folder, "sft"))
    tiny.write_rows(folder / "rows.jsonl", rows[:4])
    return vision_models("idefics3"), rows[4:], {"use_peft": True, "learning_rate": 1e-3, "max_steps": 2}


def _reward(folder, models, _):
    return models(), tiny.rows("dpo", 8), {"learning_rate": 1e-3, "max_steps": 2}


_RUNS = {"classifier": _classifier, "chat": _chat, "tools": _tools, "images": _images, "reward": _reward}


@pytest.fixture(scope="session")
def runs(models, vision_models, tmp_path_factory):
    """runs("classifier") is that run, which is trained at first use."""

    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(f"serve-{name}")
        base, rows, settings = _RUNS[name](folder, models, vision_models)
        data = tiny.write_rows(folder / "train.jsonl", rows)
        recipe = reward if name == "reward" else sft
        recipe.run(str(base), dataset_name=str(data), output_dir=str(folder / name), **_CPU | settings)
        return Run(folder / name, folder / "rows.jsonl")

    return run


@pytest.fixture(scope="session")
def server(runs):
    """The real command, with all the runs."""
    with served_by_command(*(runs(name).folder for name in _RUNS), max_new_tokens=96) as client:
        yield client


@pytest.fixture(scope="module")
def untrained(models):
    """A server in this process, whose one model is random. Requests need not name it."""
    limits = {"max_body_bytes": 20_000, "max_characters": 5_000, "max_rows": 4, "max_n": 3, "max_tokens_limit": 200}
    with served_in_process(models(), max_new_tokens=6, **limits) as client:
        [client.name] = client.models
        yield client
