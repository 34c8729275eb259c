"""vLLM can't run on a CPU. This is what can be checked without it, and its config check where it is installed."""

from pathlib import Path

import pytest
import torch
from trl.generation import vllm_generation

from recipes import grpo
from recipes.core.resolve import resolve_settings
from recipes.run.plan import plan_job
from recipes.run.vllm import loading_into_vllm

VLLM = {"use_vllm": True, "dry_run": True}


@pytest.fixture
def plan(settings):
    return lambda **options: plan_job(grpo.RECIPE, resolve_settings(grpo.RECIPE, settings("grpo", **VLLM | options)))


@pytest.mark.slow
def test_tokens_that_it_cannot_load_are_refused_with_the_way_out(train, trained, cli, models, tmp_path):
    options = {"model_name_or_path": models(template=None, markers=()), "chat_template": "chatml", "use_peft": True}
    assert "--merge_adapter" in train("grpo", 2, **options | VLLM)
    trained("sft", "sft", learning_rate=1e-2, **options)
    assert "recipes merge" in train("grpo", 2, model_name_or_path=tmp_path / "sft", **VLLM)
    cli("merge", tmp_path / "sft", output_dir=tmp_path / "merged")
    assert "Example 1" in train("grpo", model_name_or_path=tmp_path / "merged", use_peft=True, **VLLM)


def test_a_servers_address_selects_the_server(plan):
    assert plan().settings.training.vllm_mode == "colocate"
    assert plan(vllm_server_base_url="http://127.0.0.1:1").settings.training.vllm_mode == "server"


def test_it_has_its_share_of_the_memory_and_room_for_the_longest_row(plan, monkeypatch):
    monkeypatch.setattr("recipes.run.vllm.available_bytes", lambda _: 1e10)
    job = plan()
    assert job.memory.peak_bytes - plan(use_vllm=None).memory.peak_bytes == pytest.approx(3e9, rel=0.01)
    longest = max(len(record["prompt_ids"]) for split in (job.data.train, job.data.eval) for record in split.records())
    assert job.settings.training.vllm_max_model_length == longest + 6 + 1
    assert plan(vllm_max_model_length=99).settings.training.vllm_max_model_length == 99


def test_it_is_given_the_folder_of_the_revision_in_the_cache(plan, hub, models, tmp_path, monkeypatch):
    hub.repos["org/tiny"] = {"main": {path.name: path.read_bytes() for path in Path(models()).iterdir()}}
    monkeypatch.setattr(vllm_generation, "LLM", dict, raising=False)
    with loading_into_vllm(plan(model_name_or_path="org/tiny", cache_dir=tmp_path / "cache")):
        folder = Path(vllm_generation.LLM(model="org/tiny")["model"])
        del hub.repos["org/tiny"]
        assert vllm_generation.AutoConfig.from_pretrained("org/tiny").model_type == "llama"
    assert folder.is_relative_to(tmp_path / "cache") and (folder / "config.json").is_file()
    assert vllm_generation.LLM is dict


def test_its_config_check_takes_the_planned_length(plan, models):
    config = pytest.importorskip("vllm.config")
    length = plan().settings.training.vllm_max_model_length
    assert config.ModelConfig(models(), max_model_len=length, dtype="float32").max_model_len == length


@pytest.mark.slow
def test_continuous_batching_samples_the_same_on_the_compact_path(settings):
    def sampled(compact):
        options = {"use_transformers_continuous_batching": True, "attn_implementation": "eager", "compact": compact}
        trainer = grpo.build(settings("grpo", **options, top_k=1, max_steps=1, do_eval=False, save_strategy="no"))
        trainer.train()
        return trainer._buffered_inputs[0]["completion_ids"].sort(0).values

    torch.testing.assert_close(sampled("on"), sampled("off"))
