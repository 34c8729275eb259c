"""Each public callback alone, on a stock trainer."""

import math
import re
import shutil
import signal

import pytest
import torch
from transformers import TrainerCallback

from callbacks import (
    DivergenceGuard,
    PerplexityCallback,
    SamplesCallback,
    StopOnSignal,
    VerifiedCheckpoints,
    last_verified_checkpoint,
)
from trainers import Diverged, RunFailure

from support import tiny
from support.stock import stock_trainer


@pytest.fixture
def trainer(settings, tokens, data):
    return stock_trainer("clm", settings("clm"), tokens(data["clm"], "clm"), False, save_steps=3)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "clm"])
def test_perplexity(recipe, settings, tokens, data):
    records = tokens(data[recipe] / "test.jsonl", recipe)
    trainer = stock_trainer(recipe, settings(recipe), records, False, per_device_eval_batch_size=3)
    trainer.add_callback(PerplexityCallback())
    assert trainer.evaluate()["eval_perplexity"] == pytest.approx(tiny.perplexity(trainer.model, records), rel=1e-4)

    trainer.train()
    passes = []
    trainer.model.register_forward_hook(lambda *_: passes.append(1))
    measured = trainer.evaluate()["eval_perplexity"]
    assert len(passes) == math.ceil(len(records) / 3)
    assert measured == pytest.approx(tiny.perplexity(trainer.model, records), rel=1e-4)


def test_samples_are_the_models_greedy_answers(settings, tokens, data):
    trainer = stock_trainer("sft", settings("sft"), tokens(data["sft"]), False)
    made, prompts = trainer.processing_class, ["red cat", "why one two three"]
    trainer.add_callback(SamplesCallback(prompts, max_new_tokens=5))
    trainer.evaluate()
    for prompt, sample in zip(prompts, tiny.read_rows(f"{trainer.args.output_dir}/samples.jsonl"), strict=True):
        ids = made.encode(prompt)
        for _ in range(5):
            ids.append(int(trainer.model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert sample["prompt"] + sample["answer"] == made.decode(ids)


def test_a_signal_saves_stops_and_leaves_the_handlers_as_they_were(trainer, tmp_path):
    class Signal(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                signal.raise_signal(signal.SIGUSR1)

    handler = signal.getsignal(signal.SIGUSR1)
    trainer.add_callback(stopper := StopOnSignal())
    trainer.add_callback(Signal())
    assert trainer.train().global_step == 2 and stopper.received == signal.SIGUSR1
    assert (tmp_path / "run-stock/checkpoint-2/optimizer.pt").exists() and signal.getsignal(signal.SIGUSR1) == handler


@pytest.mark.parametrize(("factor", "kind", "step"), [(math.nan, Diverged, 1), (0, RunFailure, 4)])
def test_the_guard_stops_a_run_that_cannot_learn(factor, kind, step, trainer):
    for parameter in trainer.model.parameters():
        parameter.register_hook(lambda grad: grad * factor)
    trainer.add_callback(DivergenceGuard())
    with pytest.raises(RunFailure, match=rf"gradient.*step {step}\b") as raised:
        trainer.train()
    assert raised.type is kind
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_the_guard_lets_a_sound_run_finish(trainer):
    trainer.add_callback(DivergenceGuard())
    assert trainer.train().global_step == 4


def test_verified_checkpoints_rotate_and_the_last_whole_one_resumes(settings, tokens, data, tmp_path, capsys):
    def build():
        options = {"save_steps": 1, "save_total_limit": 3}
        trainer = stock_trainer("sft", settings("sft"), tokens(data["sft"]), True, **options)
        trainer.add_callback(VerifiedCheckpoints())
        return trainer

    folder = tmp_path / "run-stock"
    assert last_verified_checkpoint(folder) is None
    build().train()
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in (2, 3, 4)]
    assert last_verified_checkpoint(folder) == str(folder / "checkpoint-4")
    whole = shutil.copytree(folder / "checkpoint-4", tmp_path / "whole")
    (folder / "checkpoint-4/checkpoint.json").unlink()
    content = (damaged := folder / "checkpoint-3/optimizer.pt").read_bytes()
    damaged.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    checkpoint = last_verified_checkpoint(folder)
    assert checkpoint == str(folder / "checkpoint-2")
    assert re.search("checkpoint-3.*optimizer.pt", capsys.readouterr().err)
    build().train(resume_from_checkpoint=checkpoint)
    tiny.assert_same_weights(whole, last_verified_checkpoint(folder))


def test_a_damaged_best_checkpoint_is_not_loaded_at_the_end(settings, tokens, data, tmp_path, capsys):
    def build():
        options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        worst = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 4}
        trainer = stock_trainer("sft", settings("sft"), tokens(data["sft"]), False, **options, **worst)
        trainer.add_callback(VerifiedCheckpoints())
        return trainer

    folder = tmp_path / "run-stock"
    build().train()
    shutil.rmtree(folder / "checkpoint-4")
    weights = folder / "checkpoint-1/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    trainer = build()
    trainer.train(resume_from_checkpoint=last_verified_checkpoint(folder))
    assert re.search("checkpoint-1.*model.safetensors", capsys.readouterr().err)
    assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-4") and trainer.args.save_total_limit == 4
