"""Tiny random vision-language models with their families' processors and templates, and rows of drawn images."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
import trl
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from trainers.models.images import _without_video

from support import tiny

_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 512, "initializer_range": 0.15, "head_dim": 16}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_QWEN_TEXT = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.15}
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
FAMILIES = {
    "idefics3": {
        "template": "smolvlm",
        "markers": ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "tokens": {"image_token_id": "<image>"},
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "scale_factor": 2},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        "processor": {"image_seq_len": 4},
    },
    "qwen2_5_vl": {
        "template": "qwen2_5_vl",
        "markers": tiny.MARKERS,
        "tokens": _QWEN_TOKENS,
        "config": {
            "text_config": _QWEN_TEXT,
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
        "images": _QWEN_IMAGES,
    },
    "qwen3_vl": {
        "template": "qwen3_vl",
        "markers": tiny.MARKERS,
        "tokens": _QWEN_TOKENS,
        "config": {
            "text_config": _QWEN_TEXT,
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
        "images": _QWEN_IMAGES,
    },
    "gemma3": {
        "template": "gemma3",
        "markers": ["<start_of_turn>", "<end_of_turn>"],
        "tokens": {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "named": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "config": {"text_config": _TEXT, "vision_config": _TOWER, "mm_tokens_per_image": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 4},
    },
}


def save_model(folder, kind, seed=0):
    family = FAMILIES[kind]
    template = Path(trl.__file__).with_name("chat_templates").joinpath(family["template"] + ".jinja").read_text()
    markers = [*family["markers"], *family["tokens"].values()]
    made = tiny.tokenizer("bytes", template, markers, pad_token="<unk>", extra_special_tokens=family.get("named", {}))
    made.add_bos_token = kind == "gemma3"
    made.eos_token = family["markers"][1]
    ids = {name: made.convert_tokens_to_ids(token) for name, token in family["tokens"].items()}
    text = family["config"]["text_config"] | {"vocab_size": len(made), "eos_token_id": made.eos_token_id}
    config = AutoConfig.for_model(kind, **family["config"] | ids | {"text_config": text, "initializer_range": 0.15})
    with tiny.own_seed(seed):
        model = AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():
            if "mm_input_projection" in name:  # it starts at zero, which would make all images alike
                torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    name = transformers.PROCESSOR_MAPPING[type(model.config)].__name__
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"] | {"processor_class": name}))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {}) | {"processor_class": name}))
    return folder


def token_sums(completion_ids, **_):
    """A reward function."""
    return [sum(ids) / 1000 for ids in completion_ids]


def processor(folder):
    """The family's own. Qwen's would need torchvision for videos."""
    kind = transformers.PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]
    made = _without_video(kind).from_pretrained(folder, padding_side="left")  # as TRL loads it
    made.text_kwargs = {"add_special_tokens": False}  # the templates write BOS
    return made


def draw(path, seed, size=None):
    generator = np.random.default_rng(seed)
    width, height = size or generator.integers(16, 41, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return path


def save_rows(folder, recipe, count=8, counts=(1,), size=None):
    """Only their images tell them apart. `counts` are the rows' numbers of images, in turn."""
    words, rows = random.Random(0), []
    for number in range(count):
        names = [f"img/{number}-{index}.png" for index in range(counts[number % len(counts)])]
        for index, name in enumerate(names):
            draw(folder / name, 10 * number + index, size)
        good, bad = ([tiny.turn("assistant", text)] for text in (tiny.sentence(words), "dog"))
        row = {"images": names, "prompt": [tiny.turn("user", "what" if names else f"why {number}")]}
        if recipe == "dpo":
            rows.append(row | {"chosen": [tiny.turn("assistant", "cat runs")], "rejected": bad})
        elif recipe == "kto":
            rows.append(row | {"completion": good if number % 2 else bad, "label": bool(number % 2)})
        else:
            rows.append(row | {"completion": good})
    return tiny.write_rows(folder / "rows.jsonl", rows)


def opened(path):
    """The rows as TRL takes them."""
    return [
        row | {"images": [Image.open(path.parent / name) for name in row["images"]]} for row in tiny.read_rows(path)
    ]


def inputs(made, turns, images, prompting=False):
    chat = trl.data_utils.prepare_multimodal_messages(turns, images)
    options = {"add_generation_prompt": prompting, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return made.apply_chat_template(chat, **options)
