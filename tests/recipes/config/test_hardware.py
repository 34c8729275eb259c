"""The precision that each kind of device gets."""

import pytest
import torch

from recipes import dpo
from recipes.config import hardware
from recipes.config.arguments import DataArguments
from recipes.inference import local

from support import tiny


@pytest.mark.parametrize(
    ("device", "has_bf16", "lora", "expected"),
    [
        ("cuda", True, True, (True, False, "bfloat16")),
        ("cuda", False, True, (False, True, "float16")),
        ("cuda", False, False, (False, True, "float32")),
        ("mps", True, True, (True, False, "bfloat16")),
        ("mps", False, True, (False, True, "float16")),
        ("mps", True, False, (False, False, "float32")),
        ("cpu", False, True, (False, False, "float32")),
    ],
)
def test_frozen_weights_are_in_half_precision_and_trained_ones_are_not(device, has_bf16, lora, expected, monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: has_bf16)
    assert tuple(hardware.pick_precision({"use_peft": lora}, device, {}).values()) == expected


def test_a_run_in_progress_keeps_its_precision_on_another_machine(train, tmp_path, monkeypatch):
    options = {"bf16": None, "use_peft": True}
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: False)
    train("sft", max_steps=2, **options)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: True)
    printed = train("sft", **options)
    assert "Resuming" in printed and "float32 weights" in printed
    assert "bfloat16 weights" in train("sft", overwrite_output_dir=True, dry_run=True, **options)
    train("sft", bf16=None, output_dir=tmp_path / "full", max_steps=1)
    assert "--bf16: was True" in train("sft", status=2, bf16=None, dtype="float32", output_dir=tmp_path / "full")


def test_qlora_adapters_are_fp32_and_carry_over_unrounded(train, settings, tmp_path):
    options = {"use_peft": True, "load_in_4bit": True, "bf16": True}
    train("sft", output_dir=tmp_path / "sft", max_steps=2, **options)
    saved = tiny.weights(tmp_path / "sft")
    assert all(not torch.equal(weight, weight.bfloat16().float()) for weight in saved.values())
    model = dpo.build(settings("dpo", model_name_or_path=tmp_path / "sft", **options)).model
    for adapter in ("default", "ref"):
        held = {name.replace(f".{adapter}", ""): p.data for name, p in model.named_parameters() if adapter in name}
        torch.testing.assert_close(held, saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("wants_exact", "free", "given", "expected"),
    [
        (True, 1e9, None, "float32"),
        (True, 1e4, None, "float16"),
        (False, 1e9, None, "float16"),
        (True, 1e4, "float32", "float32"),
    ],
)
def test_a_saved_model_gets_a_precision_that_fits_the_gpu(wants_exact, free, given, expected, models, monkeypatch):
    monkeypatch.setattr(local, "device_type", lambda _: "cuda")
    monkeypatch.setattr(local, "available_bytes", lambda _: free)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: False)
    model = local.LocalModel.open(models(), local.InferenceArguments(dtype=given), DataArguments(dataset_name="rows"))
    model.pick_dtype(wants_exact)
    assert model.options.dtype == expected
