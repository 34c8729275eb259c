"""Exports of vision-language models, against llama.cpp's own converter, the real llama-server and the real Ollama."""

import base64
import os
import re
from pathlib import Path

import pytest
import torch
from openai import OpenAI
from PIL import Image
from safetensors.torch import load_file

from recipes.tools.export import conversion, programs, servers
from recipes.tools.export.files import ExportedFiles

from support import tiny, vision
from support.serving import needs, save_servable_vlm

FORMATS = [pytest.param("gguf", marks=needs("llama-server")), pytest.param("ollama", marks=needs("ollama"))]
ANSWER_BY_COLOUR = {"red": "cat", "blue": "dog"}
# This stands in for llama.cpp's converter. It writes an empty file for a language model, and knows no projector.
CONVERTER_WITHOUT_PROJECTORS = """
import sys
if "--mmproj" in sys.argv:
    raise SystemExit("Model Tiny is not supported")
open(sys.argv[sys.argv.index("--outfile") + 1], "w").close()
"""


@pytest.fixture
def taught(train, tmp_path):
    """Return a function that trains a tiny SmolVLM to tell a red image from a blue one, and returns the run."""

    def run(**options):
        rows = []
        for colour, answer in ANSWER_BY_COLOUR.items():
            Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
            # Text comes first, because before a leading image, llama.cpp has a space that SmolVLM's template hasn't.
            rows.append({"image": f"{colour}.png", "question": "what<image>", "answer": answer})
        options = {"max_steps": 1, "save_strategy": "no", "max_length": 400} | options
        base = save_servable_vlm(tmp_path / "base")
        train("sft", model_name_or_path=base, dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), **options)
        return tmp_path / "run"

    return run


@pytest.fixture
def without_projectors(tmp_path):
    """Return the options for an export with a converter that can't make a projector."""
    (tmp_path / programs.CONVERTER).write_text(CONVERTER_WITHOUT_PROJECTORS)
    return {"llama_cpp": tmp_path, "check": False, "output_dir": tmp_path / "out"}


def answer_about(image, base_url):
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    content = [{"type": "text", "text": "what"}, {"type": "image_url", "image_url": {"url": url}}]
    completion = OpenAI(base_url=base_url, api_key="none").chat.completions.create(
        model="run", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=8
    )
    return completion.choices[0].message.content.strip()


def image_tokens_in_check(printed):
    return [int(count) for count in re.findall(r"(?m)^  image\D*(\d+)", printed)]


@pytest.mark.slow
@needs("llama-server")
def test_llama_server_tells_images_apart_as_the_run_was_taught(taught, cli, tmp_path, monkeypatch):
    run = taught(max_steps=80, learning_rate=3e-3, freeze_vision_tower=False, system_prompt="Be brief.")
    monkeypatch.chdir(tmp_path)
    printed = cli("export", run, quantization="q8_0", max_new_tokens=2, output_dir="out")
    files = ExportedFiles(Path("out/run-q8_0.gguf"), projector=Path("out/mmproj-run-f16.gguf"))
    assert f"llama-server --model {files.gguf} --mmproj {files.projector}" in printed
    assert set(os.listdir("out")) == {files.gguf.name, files.projector.name, "recipe.json", ".recipes"}

    with servers.llama_server_url("llama-server", files, log_folder=run) as base_url:
        answers = {colour: answer_about(tmp_path / f"{colour}.png", base_url) for colour in ANSWER_BY_COLOUR}
    assert answers == ANSWER_BY_COLOUR


@pytest.mark.slow
@needs("llama-server")
def test_a_lora_on_the_tower_and_the_connector_reaches_the_projector(taught, cli, tmp_path, monkeypatch):
    run = taught(use_peft=True, freeze_vision_tower=False, max_steps=3, learning_rate=0.05, merge_adapter=True)
    cli("export", run, check=False, output_dir=tmp_path / "out")

    monkeypatch.syspath_prepend(Path(os.environ["LLAMA_CPP"], "gguf-py"))
    from gguf import GGUFReader

    exported = {tensor.name: tensor.data for tensor in GGUFReader(tmp_path / "out/mmproj-run-f16.gguf").tensors}
    base = load_file(tmp_path / "base/model.safetensors")
    merged = load_file(run / "merged/model.safetensors")
    for gguf_name, name in (
        ("v.blk.0.attn_q.weight", "model.vision_model.encoder.layers.0.self_attn.q_proj.weight"),
        ("mm.model.fc.weight", "model.connector.modality_projection.proj.weight"),
    ):
        assert not torch.allclose(merged[name], base[name], atol=1e-2)
        torch.testing.assert_close(torch.tensor(exported[gguf_name]), merged[name].half())


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_the_server_takes_an_image_in_fewer_tiles_if_training_did_not_split(format, taught, cli, tmp_path):
    run = taught(processor_kwargs={"do_image_splitting": False})
    options = {"format": format, "max_new_tokens": 2, "output_dir": tmp_path / "out"}
    [unsplit_tokens] = image_tokens_in_check(cli("export", run, **options))
    [split_tokens] = image_tokens_in_check(cli("export", tmp_path / "base", **options))
    assert 0 < unsplit_tokens < split_tokens


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_projector_that_the_server_cannot_run_fails_the_export(format, cli, tmp_path, monkeypatch):
    def run_and_rename_projector_type(command, folder, **environment):
        programs.run_program(command, folder, **environment)
        if "--mmproj" in command:
            [projector] = folder.glob("mmproj-*.gguf")
            projector.write_bytes(projector.read_bytes().replace(b"idefics3", b"unknown3"))

    monkeypatch.setattr(conversion, "run_program", run_and_rename_projector_type)
    base = save_servable_vlm(tmp_path / "base")
    printed = cli("export", base, format=format, max_new_tokens=2, output_dir=tmp_path / "out", status=1)
    assert "--text_only" in printed and ("--format gguf" in printed) == (format == "ollama")
    assert os.listdir(tmp_path / "out") == [".recipes"]


def test_a_model_trained_on_images_is_never_exported_blind(vision_models, without_projectors, train, cli, tmp_path):
    rows = vision.save_rows(tmp_path, "sft")
    train("sft", model_name_or_path=vision_models("qwen3_vl"), dataset_name=rows, max_steps=1)
    train("sft", model_name_or_path=tmp_path / "run", output_dir=tmp_path / "later", max_steps=1)
    for run in ("run", "later"):
        printed = cli("export", tmp_path / run, status=2, **without_projectors)
        assert "Model Tiny is not supported" in printed and "recipes merge" in printed
        assert os.listdir(tmp_path / "out") == [".recipes"]
    assert "--text_only" in cli("export", tmp_path / "run", text_only=True, status=2, **without_projectors)


@pytest.mark.parametrize("text_only", [False, True])
def test_another_model_may_be_exported_without_a_projector(text_only, without_projectors, cli, tmp_path):
    printed = cli("export", save_servable_vlm(tmp_path / "base"), text_only=text_only, **without_projectors)
    assert ("Model Tiny is not supported" in printed) != text_only
    assert "--mmproj" not in printed
    assert set(os.listdir(tmp_path / "out")) == {"base-f16.gguf", "recipe.json", ".recipes"}
