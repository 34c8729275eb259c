"""Tiny tokenizers, models and data, and independent computations to compare with."""

import json
import random
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from recipes.config import commands

needs_markitdown = pytest.mark.skipif(sys.version_info >= (3, 15), reason="markitdown needs Python 3.14 or older")
RECIPES = tuple(commands.RECIPES)
REWARDED = ("grpo", "rloo")
SAMPLING = (*REWARDED, "distill")  # the recipes that train on their own answers
WORDS = "red green blue cat dog bird runs sleeps eats one two three house tree river why what how".split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ("<|im_start|>", "<|im_end|>")
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "max_position_embeddings": 512}
ARCHITECTURES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 8},
    "phi3": _GROUPED | {"sliding_window": 9, "original_max_position_embeddings": 512},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma3_text": _GROUPED
    | {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": _GROUPED | {"head_dim": 8},
    "gpt_neo": {"hidden_size": 32, "num_layers": 1, "num_heads": 4, "attention_types": [[["global"], 1]]},
    "gpt_neox": _SHAPE,
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 4},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _GROUPED
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 8}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
    "qwen3_moe": _GROUPED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
}


def sentence(draw, low=2, high=9):
    return " ".join(draw.choices(WORDS, k=draw.randint(low, high)))


@cache
def _trained(style):
    text = [sentence(random.Random(seed)) + " user assistant system" for seed in range(50)]
    if style == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # like SentencePiece: spaces become a mark, and BOS is added
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    special = ["<unk>", "<s>", "</s>"]
    backend.train_from_iterator(
        text, trainers.BpeTrainer(vocab_size=340, special_tokens=special, initial_alphabet=alphabet)
    )
    return backend.to_str()


def tokenizer(style="bytes", template=CHATML, markers=MARKERS, **special):
    """It has no pad token, so EOS pads."""
    made = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(style)), bos_token="<s>", eos_token="</s>", **special
    )
    made.add_tokens(list(markers), special_tokens=True)
    made.chat_template = template
    return made


@contextmanager
def own_seed(seed):
    """Draw from that seed, and then restore the caller's random state.

    A model is built for the first test that asks for it. That test must draw the same numbers as any later one.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def save_model(folder, kind="llama", style="bytes", template=CHATML, markers=MARKERS, seed=0, **overrides):
    made = tokenizer(style, template, markers)
    ids = {"vocab_size": len(made), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **ARCHITECTURES[kind] | ids | {"initializer_range": 0.15} | overrides)
    with own_seed(seed):
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def turn(role, content):
    return {"role": role, "content": content}


def rows(recipe, count, seed=0):
    draw = random.Random(seed)
    if recipe == "clm":
        return [{"text": sentence(draw, 20, 70)} for _ in range(count)]
    if recipe in ("sft", *SAMPLING):
        return [{"question": sentence(draw, 4), "answer": sentence(draw, 1, 14)} for _ in range(count)]
    if recipe == "kto":
        return [
            {
                "prompt": row["prompt"],
                "completion": row["chosen" if number % 2 else "rejected"],
                "label": number % 2 == 1,
            }
            for number, row in enumerate(rows("dpo", count, seed))
        ]
    return [
        {
            "prompt": [turn("user", sentence(draw, 4))],
            "chosen": [turn("assistant", "cat " + sentence(draw))],
            "rejected": [turn("assistant", "dog " + sentence(draw))],
        }
        for _ in range(count)
    ]


def letters(completions, **_):
    """A reward function that few answers tie on."""
    texts = [answer if isinstance(answer, str) else answer[0]["content"] for answer in completions]
    return [sum(ord(letter) for letter in text if letter.isascii() and letter.isalpha()) / 500 for text in texts]


def save_data(folder, recipe):
    write_rows(folder / "train.jsonl", rows(recipe, 22))
    write_rows(folder / "test.jsonl", rows(recipe, 7, seed=1))
    return folder


def write_rows(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def flags(values):
    def words(value):
        if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
            return [json.dumps(value, default=str)]
        return [str(item) for item in value] if isinstance(value, list) else [str(value)]

    return [word for name, value in values.items() for word in (f"--{name}", *words(value))]


def weights(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def logged(folder, name="loss"):
    return [entry[name] for entry in read_json(folder, "trainer_state.json")["log_history"] if name in entry]


def trained_texts(record, made):
    """The text of each unbroken run of labels."""
    runs = [[]]
    for label in record["labels"]:
        runs[-1].append(label) if label != -100 else runs.append([])
    return [made.decode(run) for run in runs if run]


def log_prob(model, ids, labels):
    """The summed log-probability of one unpadded row's labels, and their number."""
    with torch.no_grad():
        log_probs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    picked = [log_probs[index, label].item() for index, label in enumerate(labels[1:]) if label != -100]
    return sum(picked), len(picked)


def labelled(record, side="chosen_ids"):
    if "labels" in record:
        return record["input_ids"], record["labels"]
    answer = record.get("completion_ids") or record[side]
    return record["prompt_ids"] + answer, [-100] * len(record["prompt_ids"]) + answer


def perplexity(model, records):
    sums, counts = zip(*(log_prob(model.eval(), *labelled(record)) for record in records), strict=True)
    return torch.tensor(-sum(sums) / sum(counts), dtype=torch.float64).exp().item()
