"""Where `make servers` puts its programs, and tiny models that llama.cpp can convert."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3TextConfig,
    Idefics3Config,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from recipes.tools.export.programs import CONVERTER

from support import templates, tiny, vision

_SERVERS = Path(__file__).parents[2] / ".venv" / "servers"
TRANSFORMERS_4 = _SERVERS / "transformers4"
os.environ.setdefault("LLAMA_CPP", str(_SERVERS / "llama.cpp"))
os.environ["PATH"] += "".join(f"{os.pathsep}{_SERVERS / name / 'bin'}" for name in ("llama", "ollama"))


def needs(server):
    programs = all(map(shutil.which, (server, "llama-quantize")))
    is_there = programs and Path(os.environ["LLAMA_CPP"], CONVERTER).is_file()
    return pytest.mark.skipif(not is_there, reason=f"needs {server} and llama.cpp, which `make servers` installs")


def _servable_tokenizer(adds_bos):
    """The converter knows a byte-level tokenizer only by a hash, so this one is like SentencePiece's, of characters."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_prefix_space=False,
        add_bos_token=adds_bos,
    )  # fmt: skip


def save_servable(folder, family=None, added=(), **overrides):
    made = _servable_tokenizer(adds_bos=family != "qwen3")
    if family == "odd end":  # which no server knows by its name
        chat = {"template": tiny.CHATML.replace("<|im_end|>", "<fin>"), "markers": ("<|im_start|>", "<fin>")}
    else:
        chat = templates.shipped(family) if family else {"template": None, "markers": ()}
    made.add_tokens([*chat["markers"], *added], special_tokens=True)
    made.chat_template = chat["template"]
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2} | overrides
    config = LlamaConfig(**shape, vocab_size=len(made), rope_parameters={"rope_theta": 777.0}, initializer_range=0.1)
    with tiny.own_seed(0):
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    made.save_pretrained(folder)
    return folder


def save_servable_gemma3(folder):
    """Save a tiny Gemma 3, whose tokenizer the converter can read only from SentencePiece's own file."""
    import sentencepiece

    folder.mkdir()
    draw = random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(tiny.sentence(draw) for _ in range(200)), model_prefix=folder / "tokenizer",
        model_type="bpe", vocab_size=300, hard_vocab_limit=False, byte_fallback=True, add_dummy_prefix=False,
        normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, eos_piece="<eos>", bos_piece="<bos>",
        control_symbols=["<mask>", "<start_of_turn>", "<end_of_turn>"],
    )  # fmt: skip
    # llama-server crashes without a layer of full attention, which is every sixth.
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6, "head_dim": 32}
    config = Gemma3TextConfig(**shape, num_attention_heads=2, num_key_value_heads=1, vocab_size=320)
    with tiny.own_seed(0):
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    made = AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    made.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    made.chat_template = templates.shipped("gemma3")["template"]
    made.save_pretrained(folder)
    return folder


def save_servable_vlm(folder):
    """Save a tiny SmolVLM, which cuts an image into at most four tiles."""
    family = vision.FAMILIES["idefics3"]
    made = _servable_tokenizer(adds_bos=False)
    made.add_tokens([*family["markers"], "<image>"], special_tokens=True)
    made.add_tokens(["\n\n"])  # llama.cpp puts this after the tiles, and needs it to be a single token.
    made.chat_template = templates.source(family["template"])
    made.pad_token = "<unk>"

    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    text_config = shape | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"], "intermediate_size": 64}
    config = Idefics3Config(
        text_config=text_config | {"vocab_size": len(made), "pad_token_id": made.pad_token_id},
        vision_config=shape | {"intermediate_size": 96, "image_size": 16, "patch_size": 4},
        scale_factor=2,
        image_token_id=made.convert_tokens_to_ids("<image>"),
        pad_token_id=made.pad_token_id,
    )
    with tiny.own_seed(0):
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    made.save_pretrained(folder)

    named = {"processor_class": "Idefics3Processor"}
    normalisation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"] | normalisation | named))
    (folder / "processor_config.json").write_text(json.dumps(family["processor"] | named))
    return folder
