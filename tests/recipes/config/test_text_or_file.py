"""--system_prompt and --judge_rubric are always text, and their _file flags always files."""

from pathlib import Path

import pytest
import yaml

from recipes import generate
from recipes.data.encode import json_digest

from support import tiny

FLAGS = ["system_prompt", "judge_rubric"]


@pytest.fixture
def asking(serve, tmp_path, monkeypatch):
    """Return a server that is both the model and the judge, and a function that gives the settings to ask it."""
    monkeypatch.chdir(tmp_path)
    Path("my text").write_text("From the file.\n")
    server = serve(lambda _: '{"grade": 1}')

    def settings(flag):
        judging = {"reward_funcs": "judge", "judge_model": "big", "judge_base_url": server.url}
        return {"base_url": server.url, "prompt": "why"} | (judging if flag == "judge_rubric" else {})

    return server, settings


def system_message(server):
    return server.bodies[-1]["messages"][0]["content"]


@pytest.mark.parametrize("flag", FLAGS)
def test_text_is_sent_as_it_is_and_a_file_is_read(flag, asking):
    server, settings = asking
    for text in ("correct/incorrect", "Answer yes/no.", "Be brief.\nSee notes.md"):
        generate.run("big", **settings(flag), **{flag: text})
        assert text in system_message(server)
    generate.run("big", **settings(flag), **{f"{flag}_file": "my text"})
    assert "From the file." in system_message(server)


@pytest.mark.parametrize("flag", FLAGS)
def test_a_files_name_is_never_sent_as_the_text(flag, asking, cli):
    server, settings = asking
    names = [{flag: name} for name in ("my text", "my rubric.txt", "rubric.yaml", "RUBRIC.JSON", "my/a.prompt")]
    for given in (*names, {f"{flag}_file": "gone"}, {flag: "Be brief.", f"{flag}_file": "my text"}):
        assert f"--{flag}_file" in cli("generate", "big", status=2, **settings(flag), **given)
    assert not server.bodies


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_for_one_replaces_the_configs_other(flag, asking):
    server, settings = asking
    text, file = {flag: "As text."}, {f"{flag}_file": "my text"}
    for in_config, given, expected in ((text, file, "From the file."), (file, text, "As text.")):
        Path("config.yaml").write_text(yaml.safe_dump(in_config))
        generate.run("big", config="config.yaml", **settings(flag), **given)
        assert expected in system_message(server)


def test_a_run_is_bound_by_the_texts_and_not_by_how_they_are_given(asking, train, tmp_path):
    server, _ = asking
    judging = {"reward_funcs": "judge", "judge_model": "big", "judge_base_url": server.url}
    train("grpo", max_steps=1, judge_rubric_file="my text", system_prompt_file="my text", **judging)
    identity = tiny.read_json(tmp_path, "run/run_state.json")["identity"]
    assert identity["reward functions"] == f"judge ({json_digest(['big', 'From the file.'])[:12]})"
    card = (tmp_path / "run/README.md").read_text()
    assert "--system_prompt_file system_prompt.txt" in card and "--system_prompt " not in card
    train("grpo", max_steps=2, judge_rubric="From the file.", system_prompt="From the file.", **judging)
    Path("my text").write_text("Changed.")
    assert "reward functions" in train(
        "grpo", 2, judge_rubric_file="my text", system_prompt="From the file.", **judging
    )
