"""FSDP2 and DeepSpeed from the shipped launcher configs, really sharding over two CPU processes."""

import math
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch

from support import tiny
from support.printed_lines import has_line
from support.processes import spawn
from support.sharding import launcher
from support.stand_in_hub import WRITE_TOKEN
from support.stock import load

SHARDS = {"fsdp2": "weights", "fsdp2_qlora": "weights", "zero2": "optimizer", "zero3": "weights"}
QLORA = {"use_peft": True, "load_in_4bit": True, "bnb_4bit_quant_storage": "float32"}
# Adam's usual epsilon would blow rounding up. The steps reach into a second epoch, through an uneven last batch.
EXACT = {"adam_epsilon": 1e-2, "learning_rate": 1e-2, "max_steps": 7, "save_steps": 3}
SAMPLE = [("fsdp2", "dpo", True), ("zero3", "kto", True)]
MATRIX = [
    pytest.param(name, recipe, lora, marks=() if (name, recipe, lora) in SAMPLE else pytest.mark.slow)
    for name in SHARDS
    for recipe in tiny.RECIPES
    for lora in ([True] if name == "fsdp2_qlora" else [False, True])
]


def only_in_the_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def sharded(settings, tmp_path):
    def run(name, recipe, status=0, fault=None, precision="no", changes=None, **options):
        values = settings(
            recipe, **{"use_cpu": None, "per_device_train_batch_size": 2, "bf16": precision == "bf16"} | options
        )
        folder, environment = Path(values["output_dir"]), launcher(name, tmp_path, precision, **changes or {})
        with tempfile.TemporaryDirectory() as backup:
            if folder.exists():
                shutil.copytree(folder, backup, symlinks=True, dirs_exist_ok=True)
            statuses, printed = spawn(recipe, values, 2, fault, environment)
            if {-signal.SIGABRT, -signal.SIGSEGV} & set(statuses):  # torch's collectives over gloo, rarely, under load
                shutil.rmtree(folder, ignore_errors=True)
                shutil.copytree(backup, folder, symlinks=True)
                statuses, printed = spawn(recipe, values, 2, fault, environment)
        assert statuses == [status] * 2, printed
        return printed

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe", "lora"), MATRIX)
def test_a_sharded_run_resumes_exactly_reloads_and_equals_one_process(
    name, recipe, lora, sharded, train, settings, tmp_path
):
    options = EXACT | (QLORA if name == "fsdp2_qlora" else {"use_peft": lora})
    if recipe == "kto":  # its KL term is estimated within each process's batch
        options["loss_type"] = "apo_zero_unpaired"
    if recipe in tiny.REWARDED:  # with a reference, and a stop inside a generation batch
        options |= {"beta": 0.1, "steps_per_generation": 3}
    printed = sharded(name, recipe, output_dir=tmp_path / "whole", **options)
    assert printed.count(f"sharded: {SHARDS[name]}") == 2
    assert not has_line(printed, "note", "fast path") and not has_line(printed, "note", "forward")  # no fallback
    if name == "fsdp2" and recipe in ("dpo", "kto", *tiny.REWARDED) and not lora:
        assert "reference layers sharded: 2" in printed
    sharded(name, recipe, 128 + signal.SIGTERM, ("step", 4, [signal.SIGTERM]), **options)
    assert has_line(sharded(name, recipe, **options), "Resuming", tmp_path / "run/checkpoint-4")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")

    if recipe in tiny.SAMPLING:  # each process samples with a seed of its own, so the same two, unsharded
        plain = settings(recipe, output_dir=tmp_path / "one", per_device_train_batch_size=2, **options)
        assert spawn(recipe, plain, 2)[0] == [0, 0]
    else:
        train(recipe, output_dir=tmp_path / "one", **options)
    ids = torch.tensor([[5, 40, 300, 7]])
    torch.testing.assert_close(*(load(recipe, tmp_path / run)(ids).logits for run in ("one", "run")), rtol=0, atol=1e-3)
    tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 2e-5)
    one, two = (tiny.read_json(tmp_path, run, "eval_results.json") for run in ("one", "run"))
    names = one.keys() & {"eval_perplexity", "eval_margin", "eval_rewards/margins", "eval_reward", "eval_divergence"}
    assert names and {key: two[key] for key in names} == pytest.approx({key: one[key] for key in names}, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, only_in_the_matrix(False)])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("fsdp2", {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}),
        only_in_the_matrix("zero3", {"zero3_save_16bit_model": False}),
    ],
)
def test_a_launcher_config_that_gathers_nothing_still_gives_whole_weights(
    name, changes, lora, sharded, train, hub, tmp_path
):
    options = EXACT | {"use_peft": lora}
    weights = "adapter_model.safetensors" if lora else "model.safetensors"
    hub.repos["me/run"] = {"main": {weights: b"an earlier run's"}}
    push = {"push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_strategy": "every_save"}
    sharded(name, "sft", 128 + signal.SIGTERM, ("step", 4, [signal.SIGTERM]), changes=changes, **options, **push)
    assert any(file.endswith("model.safetensors") for file in hub.repos["me/run"]["main"])
    assert "Resuming" in sharded(name, "sft", changes=changes, **options, **push)
    train("sft", output_dir=tmp_path / "one", **options)
    tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("fsdp2", "dpo", {"use_peft": True, "compact": "off"}),
        only_in_the_matrix("fsdp2", "kto", {"gradient_accumulation_steps": 2}),
        only_in_the_matrix("fsdp2", "reward", {"use_peft": True}),
        only_in_the_matrix(
            "fsdp2", "sft", {"generate_during_eval": True, "metrics": "exact_match", "max_new_tokens": 3}
        ),
        only_in_the_matrix("fsdp2_qlora", "dpo", QLORA | {"bnb_4bit_quant_storage": "bfloat16"}),
        only_in_the_matrix("zero2", "dpo", {"use_peft": True, "streaming": True}),
        only_in_the_matrix("zero3", "kto", {"activation_checkpointing": True}),
        only_in_the_matrix(
            "zero3", "sft", {"generate_during_eval": True, "metrics": "exact_match", "max_new_tokens": 3}
        ),
    ],
)
def test_bf16_as_shipped_learns(name, recipe, options, sharded, tmp_path):
    sharded(name, recipe, precision="bf16", learning_rate=5e-3, max_steps=8, **options)
    before, after = tiny.logged(tmp_path / "run", "eval_loss")
    assert after < before
    if name != "zero2" and name != "zero3":  # DeepSpeed saves its half-precision copy
        assert {weight.dtype for weight in tiny.weights(tmp_path / "run").values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", ["fsdp2", "zero2", "zero3"])
def test_a_templates_new_tokens(name, tied, lora, sharded, models, tokens, data, tmp_path):
    options = {
        "model_name_or_path": models(template=None, markers=(), tie_word_embeddings=tied),
        "chat_template": "chatml",
    }
    remedy = {}
    if lora and name != "zero2":
        assert "--lora_modules_to_save embed_tokens lm_head" in sharded(name, "sft", 2, use_peft=True, **options)
        remedy = {"lora_modules_to_save": ["embed_tokens", "lm_head"]}
    sharded(name, "sft", use_peft=lora, learning_rate=1e-2, **options, **remedy)
    expected = tiny.perplexity(load("sft", tmp_path / "run"), tokens(data["sft"] / "test.jsonl", **options))
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_perplexity"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_an_adapter_with_new_tokens_goes_on_in_full_or_merged(name, sharded, trained, models, tmp_path):
    base = models(template=None, markers=())
    first = trained("sft", "sft", model_name_or_path=base, chat_template="chatml", use_peft=True, merge_adapter=True)
    assert "recipes merge" in sharded(name, "dpo", 2, model_name_or_path=first, use_peft=True)
    sharded(name, "dpo", model_name_or_path=first / "merged", use_peft=True, output_dir=tmp_path / "lora")
    sharded(name, "dpo", model_name_or_path=first, use_peft=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero2", "zero3"])
def test_stages_chain_and_merge(name, sharded, train, tmp_path):
    sharded(name, "sft", use_peft=True, merge_adapter=True, learning_rate=1e-2, output_dir=tmp_path / "sft")
    ids = torch.tensor([[5, 40, 300, 7]])
    torch.testing.assert_close(
        *(load("sft", tmp_path / run)(ids).logits for run in ("sft", "sft/merged")), rtol=0, atol=1e-4
    )
    for lora in (False, True):
        options = EXACT | {"model_name_or_path": tmp_path / "sft", "use_peft": lora, "overwrite_output_dir": True}
        sharded(name, "dpo", **options)
        train("dpo", output_dir=tmp_path / "one", **options)
        tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero2", "zero3"])
def test_evaluation_alone(name, sharded, train, tmp_path):
    if name == "zero2":
        assert has_line(sharded(name, "sft", 2, do_train=False), "ddp.yaml", "zero3.yaml")
        return
    sharded(name, "sft", do_train=False)
    train("sft", do_train=False, output_dir=tmp_path / "one")
    one, two = (tiny.read_json(tmp_path, run, "eval_results.json")["eval_perplexity"] for run in ("one", "run"))
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.parametrize(("name", "bits"), [("zero3", 4), ("fsdp2_qlora", 8)])
@pytest.mark.slow
def test_quantized_weights_that_cant_be_sharded_are_refused(name, bits, sharded):
    printed = sharded(name, "sft", 2, use_peft=True, **{f"load_in_{bits}bit": True})
    assert has_line(printed, f"{bits}-bit", "fsdp2_qlora.yaml", "--load_in_4bit")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_a_head_that_is_trained_beside_lora_equals_one_process_through_three_stages(name, sharded, train, tmp_path):
    stages = [
        ("sft", {"use_peft": True, "lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        ("dpo", {"use_peft": True, "model_name_or_path": tmp_path / "one0"}),
        ("sft", {"model_name_or_path": tmp_path / "one0"}),
    ]
    for number, (recipe, options) in enumerate(stages):
        train(recipe, output_dir=tmp_path / f"one{number}", **EXACT, **options)
        sharded(name, recipe, output_dir=tmp_path / f"two{number}", **EXACT, **options)
        tiny.assert_same_weights(tmp_path / f"one{number}", tmp_path / f"two{number}", 5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"), [("fsdp2", {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}), ("zero2", {}), ("zero3", {})]
)
def test_the_best_model_is_the_one_that_is_saved(name, changes, sharded, train, tmp_path):
    options = EXACT | {"load_best_model_at_end": True, "eval_steps": 1, "save_steps": 1}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}  # an early step, then
    sharded(name, "sft", changes=changes, **options)
    train("sft", output_dir=tmp_path / "one", **options)
    assert tiny.read_json(tmp_path, "run/trainer_state.json")["best_global_step"] < 7
    tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 1e-4)


def say_dtype(trainer, *_):
    print(f"loaded in {trainer.model.dtype}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero2"])
def test_no_process_converts_a_whole_model_to_fp32(name, sharded, models, tmp_path):
    shutil.copytree(models(), stored := tmp_path / "half")
    load("sft", stored).bfloat16().save_pretrained(stored)
    printed = sharded(name, "sft", 0, ("train", 1, [say_dtype]), "bf16", model_name_or_path=stored)
    assert "loaded in torch.bfloat16" in printed
    assert name != "fsdp2" or {weight.dtype for weight in tiny.weights(tmp_path / "run").values()} == {torch.float32}


@pytest.mark.slow
def test_other_sharding_cant_resume(sharded):
    sharded("fsdp2", "sft", max_steps=2)
    assert has_line(sharded("zero3", "sft", 2), "sharding", "FSDP", "FULL_STATE_DICT", "ZeRO-3")


def dawdle(*_):
    time.sleep(6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_a_pushed_checkpoint_of_shards_holds_no_local_path_and_resumes(name, hub, sharded, tmp_path):
    options = {"push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_strategy": "checkpoint", "save_steps": 2}
    sharded(name, "sft", 128 + signal.SIGTERM, ("step", 2, [signal.SIGTERM]), **options)
    pushed = hub.repos["me/run"]["main"]
    assert not [file for file, content in pushed.items() if tmp_path.name.encode() in content]
    shutil.rmtree(tmp_path / "run")
    assert "checkpoint-2" in sharded(name, "sft", **options)


@pytest.mark.slow
def test_no_collective_times_out_on_one_processs_slow_work(hub, sharded):
    hub.commit_seconds = 13  # longer, too, than a dead process is waited for
    options = {"max_steps": 1, "ddp_timeout": 4, "push_to_hub": True, "hub_token": WRITE_TOKEN}
    sharded("fsdp2", "sft", fault=("tokenised", 1, [dawdle]), **options)
    assert hub.commits == [("me/run", "main")]
    # The same pause inside a step does run into that timeout.
    sharded("fsdp2", "sft", 1, ("step", 1, [dawdle]), overwrite_output_dir=True, **options)


def spoil_gradients(trainer, *_):
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: (
            output.register_hook(lambda grad: grad * math.nan) and None if output.requires_grad else None
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", only_in_the_matrix("no")])
@pytest.mark.parametrize("name", [only_in_the_matrix("fsdp2"), "zero2", only_in_the_matrix("zero3")])
def test_gradients_that_are_not_finite_stop_the_run(name, precision, sharded, tmp_path):
    printed = sharded(name, "sft", 1, ("step", 3, [spoil_gradients]), precision, save_steps=1)
    assert has_line(printed, "gradient", "step 3", "--learning_rate")
    assert not (tmp_path / "run/model.safetensors").exists() and not (tmp_path / "run/checkpoint-3").exists()


@pytest.mark.slow
def test_fsdps_own_activation_checkpointing_is_used_in_place_of_trainers(sharded):
    printed = sharded("fsdp2", "sft", changes={"fsdp_activation_checkpointing": True}, activation_checkpointing=True)
    assert has_line(printed, "memory", "checkpointing", "on") and has_line(printed, "device", "FSDP")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
@pytest.mark.parametrize("recipe", tiny.SAMPLING)
def test_each_process_has_a_whole_reward_model_or_teacher_in_bf16(
    recipe, name, sharded, train, trained, settings, tmp_path
):
    options = {"use_peft": True, "max_steps": 2, "top_k": 1, "max_completion_length": 1}
    if recipe in tiny.REWARDED:
        options["reward_funcs"] = trained("reward", "judge")
    sharded(name, recipe, precision="bf16", **options)
    train(recipe, output_dir=tmp_path / "one", **options)
    metric = "eval_reward" if recipe in tiny.REWARDED else "eval_divergence"
    assert tiny.logged(tmp_path / "run", metric)[0] == pytest.approx(tiny.logged(tmp_path / "one", metric)[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two processes", "fsdp2", "zero3"])
def test_answers_after_a_shared_system_prompt_are_those_of_one_process(name, sharded, settings, train, tmp_path):
    options = {"system_prompt": "cat " * 350, "max_length": 512, "metrics": "support.tiny.letters", "max_new_tokens": 4}
    options |= {"max_steps": 1}
    if name in SHARDS:
        sharded(name, "sft", **options)
    else:
        assert spawn("sft", settings("sft", **options), 2)[0] == [0, 0]
    train("sft", **options, per_device_eval_batch_size=1, output_dir=tmp_path / "one")
    before = [tiny.logged(tmp_path / folder, "eval_letters")[0] for folder in ("run", "one")]
    assert before[0] == pytest.approx(before[1]) and before[0] > 0
