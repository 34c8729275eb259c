"""Command lines and configs written for transformers 4, early TRL, alignment-handbook and AutoTrain."""

import json
import re
import signal

import numpy as np
import pytest
import yaml

from recipes import clm, reward
from recipes.data.splits.windowed import WindowedSplit
from recipes.run import run

from support import tiny
from support.processes import spawn


def test_sft_yaml_with_model_path_and_dataset_path(cli, models, data, tmp_path):
    values = {
        "model_path": models(),
        "dataset_path": str(data["sft"]),
        "max_steps": 1,
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(values))
    assert "--model_name_or_path" in cli("sft", config=tmp_path / "c.yaml")
    assert tiny.logged(tmp_path / "run", "entropy")[0] > 0


def test_an_early_dpo_command_line_and_samples_that_change_nothing(cli, settings, tmp_path):
    older = (
        "--max_prompt_length 64 --max_target_length 32 --torch_dtype float32 --evaluation_strategy steps "
        "--eval_steps 2 --warmup_ratio 0.5 --gradient_checkpointing --gradient_checkpointing_use_reentrant False "
        "--dataset_eval_split test --sanity_check --ignore_bias_buffers --generate_during_eval --max_new_tokens 3"
    )
    lora = {"use_peft": True, "lora_dropout": 0.3, "disable_dropout": False}
    printed = cli("dpo", *older.split(), **settings("dpo", **lora))
    assert "max_target_length" in printed and "Sample at step 2" in printed
    assert [sample["step"] for sample in tiny.read_rows(tmp_path / "run/samples.jsonl")] == [0] * 3 + [2] * 3 + [4] * 3
    assert b"samples/1" in next(tmp_path.glob("run/runs/*/events*")).read_bytes()
    cli("dpo", **settings("dpo", warmup_steps=2, do_eval=False, output_dir=tmp_path / "plain", **lora))
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "plain")


def test_pretraining_trains_alone_then_evaluates_a_checkpoint_at_its_step(train, models, data, tmp_path):
    corpus = {"dataset_name": data["clm"] / "train.jsonl", "eval_dataset_name": data["clm"] / "test.jsonl"}
    options = {
        "streaming": True,
        "max_train_samples": 20,
        "shuffle": True,
        "min_train_seq_length": 45,
    }
    train(
        "clm",
        do_train=True,
        model_name_or_path=None,
        config_name=models(),
        preprocessing_num_workers=2,
        **corpus,
        **options,
    )
    report = tiny.read_json(tmp_path, "run/data_report.json")["train"]
    assert report["dropped"]["too short"]["count"] > 0 and not (tmp_path / "run/eval_results.json").exists()
    fresh, pretrained = (tiny.weights(folder)["model.embed_tokens.weight"] for folder in (tmp_path / "run", models()))
    assert (fresh - pretrained).abs().mean() > 0.1

    evaluating = {
        "do_eval": True,
        "load_states_in_eval_from_model_path": True,
        "min_eval_seq_length": 2,
        "log_level": "error",
    }
    train("clm", model_name_or_path=tmp_path / "run/checkpoint-4", output_dir=tmp_path / "eval", **corpus, **evaluating)
    results = tiny.read_json(tmp_path, "eval/eval_results.json")
    assert results["eval_samples"] > 0 and 0 <= results["eval_accuracy"] <= 1
    assert tiny.read_json(tmp_path, "eval/trainer_state.json")["log_history"][-1]["step"] == 4
    assert not (tmp_path / "eval/model.safetensors").exists()


def test_reward_training_from_an_autotrain_dict(models, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        (folder / f"{split}.csv").write_text("q,good,bad\n" + "".join(f"{split} {n}, red, blue\n" for n in range(6)))
    settings = {
        "model": models(), "data_path": folder, "project_name": tmp_path / "run", "train_split": "train",
        "valid_split": "valid", "text_column": "good", "rejected_text_column": "bad", "prompt_text_column": "q",
        "block_size": -1, "peft": True, "quantization": "int4", "target_modules": "q_proj,v_proj", "lr": 1e-2,
        "epochs": 2, "batch_size": 2, "gradient_accumulation": 2, "mixed_precision": None, "logging_steps": -1,
        "use_flash_attention_2": False, "disable_gradient_checkpointing": True, "merge_adapter": True,
    }  # fmt: skip
    assert run(reward.RECIPE, settings)["eval_samples"] == 6
    resolved = yaml.safe_load((tmp_path / "run/run.yaml").read_text())
    assert (resolved["max_length"], resolved["load_in_4bit"], resolved["logging_steps"]) == (512, True, 1)
    assert sorted(tiny.read_json(tmp_path, "run/adapter_config.json")["target_modules"]) == ["q_proj", "v_proj"]
    assert "score.weight" in tiny.weights(tmp_path / "run/merged")


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for number in range(8):
        ids = np.arange(5, 15 if number == 0 else 300, dtype=np.uint16)
        np.save(folder / f"{number}.npy", np.insert(ids, 3, [60000, 60001]))
    (folder / "Train.csv").write_text("file\n" + "".join(f"{number}.npy\n" for number in range(6)))
    (folder / "Eval.csv").write_text("6.npy\n7.npy\n")
    return folder


def test_a_corpus_gives_new_windows_each_epoch_and_fixed_ones_for_evaluation(corpus, settings, monkeypatch):
    trainer = clm.build(settings("clm", dataset_name=corpus, max_length=16, eval_strategy="epoch"))
    seen, read = {"Train.csv": set(), "Eval.csv": set()}, WindowedSplit.__getitem__

    def watched(self, index):
        record = read(self, index)
        seen[self.listing.name].add((index, tuple(record["input_ids"])))
        return record

    monkeypatch.setattr(WindowedSplit, "__getitem__", watched)
    trainer.train()
    assert (len(seen["Train.csv"]), len(seen["Eval.csv"])) == (1 + 5 * 2, 2)
    assert all(ids == tuple(range(ids[0], ids[0] + (16 if index else 10))) for index, ids in seen["Train.csv"])


@pytest.mark.slow
def test_a_corpus_resumes_exactly_on_two_processes(corpus, settings, models, tmp_path):
    older = {
        "model_path": models(),
        "Dataset_path": corpus,
        "is_lora": True,
        "peft_mode": "lora",
        "lora_rank": 4,
        "cache_dir": tmp_path / "c",
    }
    values = settings(
        "clm",
        model_name_or_path=None,
        dataset_name=None,
        per_device_train_batch_size=1,
        max_steps=8,
        save_steps=2,
        **older,
    )
    statuses, printed = spawn("clm", values | {"output_dir": tmp_path / "whole"}, processes=2)
    assert statuses == [0, 0] and re.search(r"\b12 .*vocabulary", printed)
    spawn("clm", values, processes=2, fault=("step", 6, [signal.SIGKILL]))
    assert "checkpoint-4" in spawn("clm", values, processes=2)[1]
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_corpus_is_never_unpickled(corpus, train):
    np.save(corpus / "1.npy", np.array([{"a": 1}], dtype=object))
    assert "1.npy" in train("clm", status=2, dataset_name=corpus)


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_a_gpu_jobs_handbook_yaml_passes_a_dry_run_and_trains_without_its_gpu_settings(
    recipe, cli, models, data, tmp_path
):
    shared = {
        "model_name_or_path": models(), "model_revision": "main", "torch_dtype": "bfloat16", "bf16": True,
        "do_eval": True,
        "chat_template": tiny.CHATML.replace("\n", " "), "dataset_mixer": {str(data[recipe]): 0.5},
        "dataset_splits": ["train", "test"], "preprocessing_num_workers": 1, "evaluation_strategy": "epoch",
        "gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "max_seq_length": 128,
        "log_level": "error", "max_steps": -1, "num_train_epochs": 1, "output_dir": str(tmp_path / "run"),
        "eval_steps": 100,
        "overwrite_output_dir": True, "report_to": ["tensorboard"], "save_strategy": "no", "save_total_limit": None,
        "warmup_ratio": 0.1, "logging_dir": "logs", "save_safetensors": True, "no_cuda": False,
    }  # fmt: skip
    gpu = {
        "use_flash_attention_2": True, "tf32": True, "fsdp": "full_shard auto_wrap", "push_to_hub": True,
        "fsdp_transformer_layer_cls_to_wrap": "LlamaDecoderLayer", "hub_model_id": "x", "hub_model_revision": "v1",
    }  # fmt: skip
    (tmp_path / "gpu.yaml").write_text(yaml.safe_dump(shared | gpu))
    (tmp_path / "cpu.yaml").write_text(yaml.safe_dump(shared))
    assert "11 read" in cli(recipe, tmp_path / "gpu.yaml", "--dry_run")
    cli(recipe, tmp_path / "cpu.yaml")
    assert len(tiny.logged(tmp_path / "run", "eval_perplexity")) == 2


def test_a_handbook_config_loads_and_a_flag_replaces_its_data(train, data, tmp_path):
    mixture = {"datasets": [{"id": "me/not-there", "split": "train_prefs"}], "test_split_size": 5}
    shared = {"dataset_mixture": mixture, "dataset_splits": ["train_prefs"], "hub_model_id": "me/x", "do_eval": True}
    for recipe, own in (("sft", {"packing": True, "packing_strategy": "ffd"}), ("dpo", {"padding_free": True})):
        (config := tmp_path / "config.yaml").write_text(json.dumps(shared | own | {"hub_strategy": "every_save"}))
        printed = train(recipe, config=config, dataset_name=data[recipe] / "train.jsonl", output_dir=tmp_path / recipe)
        assert "dataset_mixture" in printed and "5 read" in printed


def test_a_replaced_mixture_takes_its_held_out_size_along_unless_the_run_evaluates(train, data, tmp_path):
    mixture = {"datasets": [{"id": "me/not-there"}], "test_split_size": 100}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"dataset_mixture": mixture}))
    options = {"config": config, "dataset_name": data["dpo"] / "train.jsonl", "dry_run": True}
    assert "22 read, 22 kept" in train("dpo", **options)
    assert "test_split_size" in train("dpo", status=2, do_eval=True, **options)
