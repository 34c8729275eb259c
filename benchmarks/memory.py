"""Print sft's memory estimate for three sizes of model under each launcher config. No weights are loaded.

python benchmarks/memory.py
"""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel
from trl import ModelConfig

from trainers.runtime.memory import estimate_peak_bytes
from trainers.runtime.sharding import Sharding


class Shape(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    vocab_size: int


GPUS = 8
TOKENS_PER_BATCH = 4096
SHAPES = {
    "1B": Shape(width=2048, mlp_width=8192, layers=16, heads=32, vocab_size=128256),
    "7B": Shape(width=4096, mlp_width=14336, layers=32, heads=32, vocab_size=32000),
    "70B": Shape(width=8192, mlp_width=28672, layers=80, heads=64, vocab_size=128256),
}
FULL = ModelConfig(dtype="float32")
LORA = ModelConfig(dtype="bfloat16", use_peft=True)
QLORA = ModelConfig(dtype="bfloat16", use_peft=True, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")
LAUNCHERS = {
    "`single_gpu.yaml`, `ddp.yaml`": Sharding(),
    "`zero2.yaml`": Sharding("DeepSpeed", stage=2, processes=GPUS),
    "`zero3.yaml`": Sharding("DeepSpeed", stage=3, processes=GPUS),
    "`fsdp2.yaml`, `fsdp2_qlora.yaml`": Sharding("FSDP", stage=3, processes=GPUS),
}


def llama_without_weights(shape: Shape) -> PreTrainedModel:
    """Return a Llama of this shape on the meta device. Only a small one has tied embeddings."""
    config = LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=8,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.width < 4096,
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def format_gigabytes(model: PreTrainedModel, options: ModelConfig, sharding: Sharding) -> str:
    """Return the estimated peak GB on each GPU, or "-" for QLoRA under ZeRO-3, which can't be combined."""
    if options.load_in_4bit and sharding.name == "DeepSpeed ZeRO-3":
        return "-"
    peak_bytes = estimate_peak_bytes(
        model, options, sharding, is_mixed_precision=True, tokens=TOKENS_PER_BATCH, model_copies=1, checkpointing=True
    )
    return f"{peak_bytes / 1e9:.0f}"


def table() -> str:
    """Return the Markdown table that docs/guides/several-gpus.md shows."""
    models = [llama_without_weights(shape) for shape in SHAPES.values()]
    header = ["GB a GPU: full, LoRA, QLoRA", *SHAPES]
    rows = [header, ["---"] * len(header)]
    for launcher, sharding in LAUNCHERS.items():
        row = [launcher]
        for model in models:
            row.append(", ".join(format_gigabytes(model, options, sharding) for options in (FULL, LORA, QLORA)))
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
