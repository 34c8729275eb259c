"""Print the memory estimate of sft for three sizes of model under each launcher config. No weights are loaded."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from trl import ModelConfig

from trainers.runtime.memory import estimate_peak_bytes
from trainers.runtime.sharding import Sharding

GPUS, TOKENS = 8, 4096
# Width, the MLP's width, layers, heads and vocabulary.
SIZES = {"1B": (2048, 8192, 16, 32, 128256), "7B": (4096, 14336, 32, 32, 32000), "70B": (8192, 28672, 80, 64, 128256)}
FULL, LORA = ModelConfig(dtype="float32"), ModelConfig(dtype="bfloat16", use_peft=True)
QLORA = ModelConfig(dtype="bfloat16", use_peft=True, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")
LAUNCHERS = {
    "`single_gpu.yaml`, `ddp.yaml`": Sharding(),
    "`zero2.yaml`": Sharding("DeepSpeed", 2, GPUS),
    "`zero3.yaml`": Sharding("DeepSpeed", 3, GPUS),
    "`fsdp2.yaml`, `fsdp2_qlora.yaml`": Sharding("FSDP", 3, GPUS),
}


def skeleton(width, inner, layers, heads, vocab_size):
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocab_size}
    config = LlamaConfig(**shape, num_attention_heads=heads, num_key_value_heads=8, tie_word_embeddings=width < 4096)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def gigabytes(model, options, sharding):
    if options.load_in_4bit and sharding.name == "DeepSpeed ZeRO-3":
        return "-"
    batch = {"is_mixed_precision": True, "tokens": TOKENS, "model_copies": 1, "checkpointing": True}
    return f"{estimate_peak_bytes(model, options, sharding, **batch) / 1e9:.0f}"


def table():
    models = [skeleton(*shape) for shape in SIZES.values()]
    rows = [["GB a GPU: full, LoRA, QLoRA", *SIZES], ["---"] * (len(SIZES) + 1)]
    for name, sharding in LAUNCHERS.items():
        rows.append([name])
        for model in models:
            rows[-1].append(", ".join(gigabytes(model, options, sharding) for options in (FULL, LORA, QLORA)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
