import dataclasses
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from transformers import HfArgumentParser, T5Config, TrainingArguments
from trl import GRPOConfig, ModelConfig

from recipes import clm, dpo, grpo, reward, sft
from recipes.config.arguments import DEFAULT_SEED
from recipes.config.flags import parse_flags
from recipes.core.resolve import resolve_settings

from support import tiny

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("sft", {"learning_rat": 1}, "--learning_rate"),
        ("sft", {"lora_r": 8}, "--lora_r --use_peft"),
        ("sft", {"hub_model_id": "me/x"}, "--hub_model_id --push_to_hub"),
        ("sft", {"load_in_4bit": True}, "--use_peft"),
        ("sft", {"max_length": 513}, "--max_length 513 512"),
        ("sft", {"max_steps": "many"}, "--max_steps many"),
        ("sft", {"lr_scheduler_type": "cosin"}, "--lr_scheduler_type linear"),
        ("sft", {"fsdp": True}, "FSDP --dry_run"),
        ("sft", {"beta": 0.1}, "--beta --help-all"),
        ("sft", {"model_name_or_path": "me/absent"}, "me/absent"),
        ("sft", {"metric_for_best_model": "bleu"}, "--metric_for_best_model bleu"),
        ("sft", {"use_peft": True, "lora_target_modules": "q_proj,v_prj"}, "v_prj v_proj"),
        ("sft", {"lr_scheduler_type": "cosine_with_min_lr"}, "--lr_scheduler_kwargs"),
        ("sft", {"report_to": "clearml"}, "--report_to clearml"),
        ("sft", {"do_train": False, "push_to_hub": True}, "push merge"),
        ("clm", {"metric_for_best_model": "entropy"}, "--metric_for_best_model entropy"),
        ("sft", {"lr": 0.5}, "--lr --learning_rate"),
        ("dpo", {"loss_type": "sigmod"}, "--loss_type sigmod"),
        ("dpo", {"loss_type": "exo_pair"}, "smoothing"),
        ("clm", {"streaming": True, "max_steps": None}, "--max_steps --max_train_samples"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(recipe, options, expected, train, tmp_path):
    printed = train(recipe, status=2, **options)
    assert [fact for fact in expected.split() if fact not in printed.partition("error:")[2]] == []
    assert not (tmp_path / "run").exists()


def test_a_prompt_length_beyond_a_picked_max_length_is_taken(train):
    assert "max_length 512" in train("dpo", max_length=None, max_prompt_length=600, dry_run=True)


def test_an_encoder_decoder_model_is_refused(train, tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    assert "encoder-decoder" in train("sft", status=2, model_name_or_path=tmp_path / "t5")


def test_a_models_own_code_is_not_run_unasked(train, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    assert "--trust_remote_code" in train("sft", status=2, model_name_or_path=tmp_path)


def test_evaluation_without_eval_data_is_refused(train, data):
    assert "--eval_steps" in train("sft", status=2, dataset_name=data["sft"] / "train.jsonl", eval_steps=2)


def test_yaml_is_read_as_people_write_it_and_flags_win(settings, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("weight_decay: 2e-5\neval_strategy: no\ncompact: off\nseed: 1\nlearning_rate: 9\n")
    resolved = resolve_settings(sft.RECIPE, settings("sft", config=config))
    args = resolved.training
    assert (args.weight_decay, args.eval_strategy, resolved.run.compact, args.seed) == (2e-5, "no", "off", 1)
    assert args.learning_rate == 1e-3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seeed: 1", "c.yaml: seeed"),
        ("seed: 1\nseed: 2", "line 2"),
        ("a: [", "c.yaml, line 1"),
        ("format_version: 9", "newer"),
    ],
)
def test_bad_yaml_is_refused(text, expected, train, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    assert expected in train("sft", status=2, config=tmp_path / "c.yaml")


@pytest.mark.parametrize("module", [sft, dpo, reward, clm])
def test_help_is_short_and_help_all_has_every_field(module, cli):
    short, whole = cli(module.RECIPE.name, "--help"), cli(module.RECIPE.name, "--help-all")
    assert "Example" in short and len(short.splitlines()) < 80
    names = {
        field.name
        for cls in (module.RECIPE.config_class, ModelConfig)
        for field in dataclasses.fields(cls)
        if field.init
    }
    assert names - set(re.findall(r"--(\w+)", whole)) <= {
        "gradient_checkpointing",
        "gradient_checkpointing_kwargs",
        "dataset_kwargs",
    }


@pytest.mark.parametrize("module", [sft, dpo, grpo])
def test_each_flag_of_hf_argument_parser_is_accepted(module):
    classes = module.RECIPE.dataclasses
    actions = HfArgumentParser(classes, conflict_handler="resolve", add_help=False)._actions
    for spelling in (0, -1):  # with underscores, and with hyphens
        argv = [
            word for action in actions for word in [action.option_strings[spelling], "x"][: 1 + (action.nargs != 0)]
        ]
        assert parse_flags(classes, argv, "").keys() == {action.dest for action in actions}


def test_what_is_copied_from_the_libraries_to_start_quickly_is_still_true():
    assert TrainingArguments.seed == DEFAULT_SEED
    needing_vllm = {name for group in grpo.RECIPE.dependents if group.switch == "use_vllm" for name in group.names}
    assert {field.name for field in dataclasses.fields(GRPOConfig) if field.name.startswith("vllm_")} <= needing_vllm


@pytest.mark.parametrize("config", ["dataset_name: absent.jsonl", "train_file: absent.jsonl"])
def test_a_configs_missing_data_file_is_refused_unless_a_flag_replaces_it(config, train, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    assert "absent.jsonl" in train("sft", status=2, config=tmp_path / "c.yaml", dataset_name=None)
    assert "22 read" in train("sft", config=tmp_path / "c.yaml", dry_run=True)


def test_a_config_from_a_pipe_is_used(train):
    reader, writer = os.pipe()
    os.write(writer, b"use_peft: true\nlora_r: 5\n")
    os.close(writer)
    assert "rank 5" in train("sft", config=f"/dev/fd/{reader}", dry_run=True)
    os.close(reader)


@pytest.mark.slow
def test_a_wheel_runs_in_any_folder_and_survives_a_users_own_callbacks_file(settings, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert (site / "recipes/data/sample/train.jsonl").exists() and (site / "recipes/launch_files/slurm.sh").exists()
    assert (site / "recipes/run/card_template.md").exists()
    (home := tmp_path / "home").mkdir()
    (home / "callbacks.py").write_text("raise SystemExit('the wrong file')")

    def run(*words):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (home, site)))}
        return subprocess.run(words, cwd=home, env=environment, capture_output=True, text=True)

    shadowed = run(sys.executable, "-m", "recipes.sft", "--help")
    assert shadowed.returncode == 2 and str(home / "callbacks.py") in shadowed.stderr
    trained = run(Path(sys.executable).with_name("recipes"), "sft", *tiny.flags(settings("sft")))
    assert trained.returncode == 0, trained.stderr
    assert "warn" not in trained.stderr.lower() and (tmp_path / "run/model.safetensors").exists()
