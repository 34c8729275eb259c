"""Exports against llama.cpp's own converter, the real llama-server and the real Ollama."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from recipes import sft
from recipes.config.arguments import DataArguments
from recipes.inference.local import LocalModel
from recipes.inference.settings import InferenceArguments
from recipes.tools.export import conversion, model_folder, programs, servers
from recipes.tools.export.templates import jinja_template

from support import tiny, tools
from support.serving import TRANSFORMERS_4, needs, save_servable, save_servable_gemma3

SYSTEM = 'Say "{{ 7*7 }}" or {% raw %} é,\nthen """stop""" \\n'
SERVERS = {"gguf": "llama-server", "ollama": "ollama"}
FORMATS = [pytest.param(name, marks=needs(server)) for name, server in SERVERS.items()]
TAUGHT = {"why": "cat", "how": "dog"}


def counts_in_check(printed, topic):
    """Return the first number of each line of the check's table that is about `topic`, such as "prompt"."""
    return [int(count) for count in re.findall(rf"(?im)^  {topic}\D*(\d+)", printed)]


def saw_the_stop(printed):
    """Return whether the check's table says that the server stopped at the token that the model was trained to."""
    return bool(re.search(r"(?im)^  stop.*trained", printed))


@pytest.fixture
def taught(train, tmp_path):
    def run(family, columns=("question", "answer"), **options):
        rows = tiny.write_rows(tmp_path / "a.jsonl", [dict(zip(columns, row, strict=True)) for row in TAUGHT.items()])
        options = {"max_steps": 30, "learning_rate": 1e-2, "save_strategy": "no", "max_length": 400} | options
        base = save_servable(tmp_path / "base", family, max_position_embeddings=16384)
        train("sft", model_name_or_path=base, dataset_name=rows, **options)
        return tmp_path / "run"

    return run


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (None, {"chat_template": "chatml", "use_peft": True, "system_prompt": SYSTEM, "max_steps": 60}),
        (None, {"system_prompt": "Be brief."}),
        ("qwen2_5", {"system_prompt": "Un mot\u00a0:\u3000oui"}),
        ("qwen3", {"system_prompt": "Be brief."}),
        ("llama3_2", {"template_date": "2020-02-03"}),
        ("deepseek_r1_distill", {}),
        ("gemma", {"system_prompt": "Be brief."}),
    ],
)
def test_a_server_gives_the_trained_prompt_and_answer_and_stops(format, family, options, taught, cli, tmp_path):
    run = taught(family, **options)
    printed = cli("export", run, format=format, prompt=list(TAUGHT), quantization="q8_0", output_dir=tmp_path / "out")
    assert counts_in_check(printed, "prompt") == [6, 6] and saw_the_stop(printed), printed
    assert "'why'" not in printed and "'how'" not in printed  # The check quotes each prompt whose answer differs.
    files = {"run-q8_0.gguf", "recipe.json", ".recipes", *(["Modelfile"] if format == "ollama" else [])}
    assert set(os.listdir(tmp_path / "out")) == files
    assert not [child for child in psutil.Process().children() if child.name() in SERVERS.values()]


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["prompt", "stop"])
def test_a_wrong_prompt_or_stop_fails_the_export(format, fault, taught, cli, tmp_path, monkeypatch):
    run, modelfile = taught("odd end", system_prompt="Be brief."), conversion.modelfile
    if fault == "prompt":
        monkeypatch.setattr(conversion, "jinja_template", lambda model, _: model.tokenizer.chat_template)
        monkeypatch.setattr(conversion, "modelfile", lambda *args: modelfile(*args).replace("brief", "grief"))
    else:
        monkeypatch.setattr(model_folder, "stop_tokens", lambda _: ["</s>"])
        monkeypatch.setattr(
            conversion, "modelfile", lambda *args: modelfile(*args).replace('stop "<fin>"', 'stop "</s>"')
        )
    printed = cli("export", run, format=format, prompt="why", output_dir=tmp_path / "out", status=1)
    error = printed.partition("error:")[2].lower()
    assert fault in error and "--check" in error
    assert os.listdir(tmp_path / "out") == [".recipes"]
    monkeypatch.undo()
    (tmp_path / "out/Modelfile").write_text("mine")
    assert saw_the_stop(cli("export", run, format=format, prompt="why", output_dir=tmp_path / "out"))
    assert (tmp_path / ("out/kept-1" if format == "ollama" else "out") / "Modelfile").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_long_system_prompt_gets_a_context_that_holds_it(format, taught, cli, tmp_path):
    run = taught("qwen2_5", system_prompt="red cat " * 625, max_length=None, max_steps=12)
    printed = cli("export", run, format=format, max_new_tokens=2, output_dir=tmp_path / "out")
    assert counts_in_check(printed, "prompt") == [4]
    if format == "ollama":
        assert int(re.search(r"num_ctx (\d+)", (tmp_path / "out/Modelfile").read_text())[1]) > 6000


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_an_added_special_token_is_in_the_servers_answer(format, train, cli, tmp_path):
    base = save_servable(tmp_path / "base", "qwen2_5", added=["<cite>"])
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "why", "answer": "a<cite>b"}])
    train("sft", model_name_or_path=base, dataset_name=rows, max_steps=30, learning_rate=1e-2, max_length=400)
    assert cli("generate", tmp_path / "run", prompt="why") == "a<cite>b\n"
    printed = cli("export", tmp_path / "run", format=format, prompt="why", output_dir=tmp_path / "out")
    assert "'why'" not in printed and saw_the_stop(printed)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "qwen3", "llama3_2", "gemma3", "deepseek_r1_distill"])
def test_a_server_takes_tools_and_returns_the_trained_call(format, family, train, cli, tmp_path):
    base = save_servable(tmp_path / "base", family, max_position_embeddings=4096)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [tools.log("why", tools.call("look", word="cat"))])
    options = {"max_steps": 70, "learning_rate": 6e-3, "max_length": None, "save_strategy": "no"}
    train("sft", model_name_or_path=base, dataset_name=rows, **options)
    (tmp_path / "tools.json").write_text(json.dumps(tools.SCHEMAS))
    options = {"format": format, "prompt": "why", "tools": tmp_path / "tools.json", "max_new_tokens": 2}
    printed = cli("export", tmp_path / "run", output_dir=tmp_path / "out", **options)
    assert "3 of 3" in printed and counts_in_check(printed, "tool call") in ([1], [2], [3])


@pytest.mark.slow
@needs("ollama")
def test_in_ollama_a_chat_may_start_with_an_answer(taught, cli, tmp_path):
    run = taught("qwen2_5", system_prompt="Be brief.", max_steps=1)
    cli("export", run, format="ollama", check=False, output_dir=tmp_path / "out")
    chat = [tiny.turn("assistant", "cat"), tiny.turn("user", "why")]
    with servers.ollama("ollama", tmp_path / "out/Modelfile", []) as client:
        served = client.ask(chat, 1).prompt_ids
    trained = [tiny.turn("system", "Be brief."), *chat]
    assert (
        served
        == AutoTokenizer.from_pretrained(run).apply_chat_template(trained, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.slow
@needs("llama-server")
def test_a_fully_fine_tuned_gemma_3_gets_the_sentencepiece_file_of_its_first_base(train, cli, tmp_path):
    base = save_servable_gemma3(tmp_path / "base")
    train("sft", model_name_or_path=base, output_dir=tmp_path / "first", max_steps=1, max_length=400)
    train("sft", model_name_or_path=tmp_path / "first", max_steps=1, max_length=400)
    printed = cli("export", tmp_path / "run", max_new_tokens=2, score=False, output_dir=tmp_path / "out")
    assert counts_in_check(printed, "prompt") == [4]


def test_what_is_missing_is_named_with_the_way_to_get_it(cli, models, tmp_path, monkeypatch):
    assert "git clone" in cli("export", models(), llama_cpp=tmp_path, status=2)
    (tmp_path / programs.CONVERTER).write_text("raise SystemExit('Model Tiny is not supported')")
    monkeypatch.setenv("PATH", "")
    options = {"llama_cpp": tmp_path, "output_dir": tmp_path / "out"}
    assert "llama-quantize" in cli("export", models(), quantization="q4_k_m", status=2, **options)
    printed = cli("export", models(), status=1, **options)
    assert "llama-server" in printed and "Model Tiny is not supported" in printed


def test_the_next_export_ends_what_a_killed_one_started(tmp_path):
    left, other = (psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) for _ in range(2))
    for process, started in ((left, left.create_time()), (other, 1.0)):  # the second has only the same id
        (tmp_path / f"{process.pid}.running.pid").write_text(json.dumps([process.pid, started]))
    programs.end_leftovers(tmp_path)
    assert not left.is_running() and other.is_running()
    other.kill()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "llama3_2", "deepseek_r1_distill", "gemma", "gptoss"])
def test_the_exported_template_writes_the_trained_prompt_without_being_told(family, settings, tmp_path):
    base = save_servable(tmp_path / "base", family)
    sft.build(settings("sft", model_name_or_path=base, system_prompt=SYSTEM, max_length=512)).save_model()
    model = LocalModel.open(str(tmp_path / "run"), InferenceArguments(), DataArguments(dataset_name="-"))
    for chat in ([tiny.turn("user", "why")], [tiny.turn("system", "Mine."), tiny.turn("user", "why")]):
        served = model.tokenizer.apply_chat_template(
            chat, chat_template=jinja_template(model), add_generation_prompt=True
        )
        assert served["input_ids"] == model.prompt_ids(chat)
        assert (SYSTEM in model.tokenizer.decode(served["input_ids"])) == (len(chat) == 1)


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "rope_theta": 777.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4, "rope_theta": 777.0}
LAYERED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 777.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 33.0},
}
ROPES = {"llama": LLAMA3, "qwen2": YARN, "qwen3": {"rope_theta": 777.0}, "phi3": LONG, "gemma3_text": LAYERED}
IN_VERSION_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "red cat " * 9}], return_tensors="pt")
    torch.save([ids, transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits], folder + "/version4.pt")
"""


@pytest.fixture
def saved_with_ropes(models, settings, tmp_path):
    for kind, rope in ROPES.items():
        base = models(kind, template=None, markers=(), rope_parameters=rope)
        sft.build(settings("sft", model_name_or_path=base, chat_template="chatml")).save_model(tmp_path / kind)
        before = AutoConfig.from_pretrained(base).rope_parameters
        assert {name: AutoConfig.from_pretrained(tmp_path / kind).rope_parameters.get(name) for name in rope} == {
            name: before[name] for name in rope
        }
    return [tmp_path / kind for kind in ROPES]


def test_saved_configs_have_the_older_names_and_the_trained_end(saved_with_ropes):
    for folder in saved_with_ropes:
        config, tokenizer = tiny.read_json(folder, "config.json"), tiny.read_json(folder, "tokenizer_config.json")
        end = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
        assert config["rope_theta"] == 777 and config["eos_token_id"][0] == end
        assert "<|im_start|>" in tokenizer["chat_template"]


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.is_dir(), reason="needs transformers 4, which `make servers` installs")
def test_transformers_4_gives_the_same_tokens_and_logits(saved_with_ropes, trained):
    adapter = trained("sft", "adapter", use_peft=True, merge_adapter=True)
    folders = [*saved_with_ropes, adapter / "merged"]
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    done = subprocess.run(
        [sys.executable, "-c", IN_VERSION_4, *folders], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for folder in folders:
        ids, logits = torch.load(folder / "version4.pt")
        chat = [tiny.turn("user", "red cat " * 9)]
        assert ids[0].tolist() == AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]
        torch.testing.assert_close(logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits)
