"""oneDNN's float32 products equal PyTorch's usual ones. Most tiny models' layers are too small to use them."""

import pytest
import torch

from recipes import dpo, sft
from trainers.compact import cpu_linear

from support import tiny
from support.gradients import assert_close, compare

pytestmark = pytest.mark.skipif(not cpu_linear._HAS_KERNELS, reason="needs a CPU with AVX-512")


@pytest.fixture
def products(monkeypatch):
    """Send even the smallest products to oneDNN, and list the calls."""
    calls = []
    product = cpu_linear._product
    monkeypatch.setattr(cpu_linear, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(cpu_linear, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(cpu_linear, "_product", lambda *args: calls.append(1) or product(*args))
    return calls


@pytest.mark.parametrize("shape", [(), (3,), (2, 37)])
@pytest.mark.parametrize(("has_bias", "is_trained"), [(True, True), (False, True), (True, False)])
def test_a_layer_has_the_same_outputs_and_gradients(shape, has_bias, is_trained, products):
    layer = torch.nn.Linear(256, 300, bias=has_bias).requires_grad_(is_trained)
    inputs = torch.randn(*shape, 512)[..., ::2].requires_grad_()
    output_grad = torch.randn(*shape, 300)

    def results():
        outputs = layer(inputs)
        trained = [weight for weight in layer.parameters() if is_trained]
        return [outputs, *torch.autograd.grad(outputs, [inputs, *trained], output_grad)]

    with cpu_linear.faster_linear_layers(layer):
        faster = results()
    assert products and "forward" not in vars(layer)
    for actual, expected in zip(faster, results(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("module", "kind", "options"),
    [(sft, "qwen2", {}), (sft, "llama", {"use_peft": True, "activation_checkpointing": True}), (dpo, "mistral", {})],
)
def test_a_step_equals_the_stock_paths(module, kind, options, products, settings, models, tmp_path):
    compare(module, settings, tmp_path, model_name_or_path=models(kind), **options)
    assert products


def test_generate_gives_the_same_answers(products, cli, models, data, tmp_path, monkeypatch):
    def answers(name):
        rows = data["sft"] / "test.jsonl"
        cli("generate", models(), dataset_name=rows, max_new_tokens=6, output_file=tmp_path / name)
        return tiny.read_rows(tmp_path / name)

    faster = answers("faster.jsonl")
    assert products
    monkeypatch.setattr(cpu_linear, "_HAS_KERNELS", False)
    assert faster == answers("usual.jsonl")
