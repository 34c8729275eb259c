"""Training on images, and using the result, beside each family's own processor and TRL's trainers."""

import base64
import io
import re
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText

from recipes import grpo

from support import tiny, vision
from support.processes import spawn
from support.stock import SHARED

MIXED = (1, 2, 0, 1)
LORA = {"use_peft": True, "optim": "sgd", "learning_rate": 0.05}


def stock_trainer(recipe, values, rows, **config):
    folder, name = values["model_name_or_path"], recipe.upper()
    transformers.set_seed(42)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=rf"{decoder}\..*_proj", task_type="CAUSAL_LM")
    shared = {name: values[name] for name in (*SHARED, "optim")} | {"output_dir": f"{values['output_dir']}-stock"}
    return getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(**shared | config, report_to="none"),
        train_dataset=Dataset.from_list(rows),
        processing_class=vision.processor(folder),
        peft_config=lora,
        **({"reward_funcs": vision.token_sums} if recipe in tiny.REWARDED else {}),
    )


def losses(trainer, name="loss"):
    trainer.train()
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def without_trailers(folder, destination):
    """TRL also trains the newline that a template writes after the last end token."""
    shutil.copytree(folder, destination)
    template = (destination / "chat_template.jinja").read_text()
    ends = r"(<\|im_end\|>|<end_of_utterance>|<end_of_turn>)(\n|\\n)"
    (destination / "chat_template.jinja").write_text(re.sub(ends, r"\1", template))
    return destination


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
def test_the_tokens_are_the_processors_and_only_answers_are_trained(kind, vision_models, tokens, tmp_path):
    folder, path = vision_models(kind), vision.save_rows(tmp_path, "sft", counts=MIXED)
    made = vision.processor(folder)
    records = tokens(path, model_name_or_path=folder, max_length=None)
    for record, row in zip(records, vision.opened(path), strict=True):
        whole = vision.inputs(made, row["prompt"] + row["completion"], row["images"])
        assert record["input_ids"] == whole["input_ids"][0].tolist()
        assert len(record.get("image_files", ())) == len(row["images"])
        [trained] = tiny.trained_texts(record, made.tokenizer)
        assert trained.strip() == row["completion"][0]["content"] + made.tokenizer.eos_token


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto"])
def test_the_losses_are_trls(recipe, kind, vision_models, settings, cli, tmp_path):
    path = vision.save_rows(tmp_path, recipe, 4, counts=(1, 2))
    folder = without_trailers(vision_models(kind), tmp_path / "base")
    # KTO's KL term depends on the order in the batch, and is compared below.
    loss = {"loss_type": "apo_zero_unpaired"} if recipe == "kto" else {}
    values = settings(recipe, model_name_or_path=folder, dataset_name=path, max_length=None, **LORA, **loss)
    cli(recipe, **values)
    ours, theirs = tiny.logged(tmp_path / "run"), losses(stock_trainer(recipe, values, vision.opened(path), **loss))
    assert ours == pytest.approx(theirs, abs=2e-5) and abs(ours[0] - ours[-1]) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3"])
def test_ktos_reference_sees_the_images(kind, vision_models, train, tmp_path):
    path = vision.save_rows(tmp_path, "kto", counts=MIXED)
    train("kto", model_name_or_path=vision_models(kind), dataset_name=path, max_steps=1, max_length=None, **LORA)
    for name, expected in (("kl", 0), ("rewards/chosen", 0), ("loss", 0.5)):
        assert tiny.logged(tmp_path / "run", name) == pytest.approx([expected], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
@pytest.mark.parametrize("recipe", tiny.REWARDED)
def test_sampling_recipes_take_trls_steps(recipe, kind, vision_models, settings, cli, tmp_path):
    path = vision.save_rows(tmp_path, recipe, 4)
    own = {"shuffle_dataset": False, "beta": 0.0, "num_generations": 2, "max_completion_length": 6}
    values = settings(recipe, model_name_or_path=vision_models(kind), dataset_name=path, max_length=None, **LORA, **own)
    cli(recipe, **values | {"reward_funcs": "support.vision.token_sums"})
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in vision.opened(path)]
    trainer = stock_trainer(recipe, values, rows, **own)
    assert tiny.logged(tmp_path / "run", "reward") == pytest.approx(losses(trainer, "reward"), abs=1e-5)
    trainer.save_model(tmp_path / "stock")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "stock", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
@pytest.mark.parametrize("counts", [MIXED, (0, 1, 0, 0), (1, 2, 3, 1)])
def test_grpo_scores_each_answer_with_its_own_images(counts, kind, vision_models, settings, tmp_path):
    folder, path = vision_models(kind), vision.save_rows(tmp_path, "grpo", 4, counts)
    sampled, scored = {}, {}

    def reward(completion_ids, prompts, **_):
        sampled.update(zip(map(tuple, completion_ids), prompts, strict=True))
        return vision.token_sums(completion_ids)

    def keep(_, __, inputs, output):
        for labels, log_probs in zip(inputs["labels"], output.log_probs, strict=True):
            scored[tuple(labels[labels != -100].tolist())] = log_probs.sum().item()

    options = {"gradient_accumulation_steps": 2, "max_steps": 1, "use_peft": True, "max_length": None}
    trainer = grpo.build(
        **settings("grpo", model_name_or_path=folder, dataset_name=path, reward_funcs=[reward], **options)
    )
    sampled.clear()  # of the answer that the function was tried on
    trainer.model.register_forward_hook(keep, with_kwargs=True)
    trainer.train()
    model, made = AutoModelForImageTextToText.from_pretrained(folder), vision.processor(folder)
    assert len(sampled) == len(scored) == 8
    for ids, [turn] in sampled.items():
        parts = turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]
        images = [part["image"] for part in parts if "image" in part]
        inputs = vision.inputs(made, [tiny.turn("user", parts[-1]["text"])], images, prompting=True)
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            more = ids if name == "input_ids" else [int(name == "attention_mask")] * len(ids)
            inputs[name] = torch.cat([inputs[name], torch.tensor([more])], 1)
        log_probs = model(**inputs).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
        assert scored[ids] == pytest.approx(log_probs[range(len(ids)), ids].sum().item(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dpo", "kto", "grpo"])
def test_a_frozen_tower_encodes_each_image_once(recipe, vision_models, train, tmp_path):
    seen = []

    def count(module, _, output):
        if type(module).__name__ == "SiglipVisionModel":
            seen.append(len(output.last_hidden_state))

    with torch.nn.modules.module.register_module_forward_hook(count):
        train(
            recipe, model_name_or_path=vision_models("gemma3"), dataset_name=vision.save_rows(tmp_path, recipe), **LORA
        )
    assert sum(seen) == 8


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_tower_is_trained_only_if_asked(is_frozen, lora, vision_models, train, tmp_path):
    base, path = vision_models("idefics3"), vision.save_rows(tmp_path, "sft", counts=MIXED)
    options = {"use_peft": lora, "merge_adapter": lora or None, "freeze_vision_tower": is_frozen and None}
    train("sft", model_name_or_path=base, dataset_name=path, max_length=None, **options)
    before, after = tiny.weights(base), tiny.weights(tmp_path / ("run/merged" if lora else "run"))
    for part in ("vision_model", "connector"):
        assert all(torch.equal(before[name], after[name]) for name in before if part in name) == is_frozen
    if lora:
        later = {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "later", "max_length": None}
        printed = train("sft", 0 if is_frozen else 2, dataset_name=path, use_peft=True, dry_run=True, **later)
        assert ("--freeze_vision_tower" in printed) != is_frozen


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe, options, processes",
    [
        ("dpo", {}, 1),
        ("sft", {"streaming": True}, 1),
        ("kto", {"streaming": True}, 1),
        ("grpo", {"steps_per_generation": 2}, 1),
        ("sft", {"freeze_vision_tower": False}, 2),
        ("dpo", {}, 2),
    ],
)
def test_a_killed_run_gives_the_same_weights(recipe, options, processes, vision_models, settings, tmp_path):
    path = vision.save_rows(tmp_path / "data", recipe, 12, counts=(1,) if recipe == "grpo" else MIXED)
    values = settings(recipe, model_name_or_path=vision_models("qwen2_5_vl"), dataset_name=path, use_peft=True)
    values |= {"max_steps": 6, "save_steps": 1, "lora_dropout": 0.1, "per_device_train_batch_size": 2, **options}
    statuses, log = spawn(recipe, values | {"output_dir": tmp_path / "whole"}, processes)
    assert statuses == [0] * processes, log
    assert -signal.SIGKILL in spawn(recipe, values, processes, fault=("step", 4, [signal.SIGKILL]))[0]
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    statuses, log = spawn(recipe, values | {"dataset_name": moved / path.name}, processes)
    assert statuses == [0] * processes and "Resuming" in log, log
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_changed_image_is_changed_data(streaming, vision_models, train, tmp_path):
    options = {"model_name_or_path": vision_models("gemma3"), "dataset_name": vision.save_rows(tmp_path, "sft")}
    train("sft", max_steps=2, streaming=streaming, **options)
    assert "--processor_kwargs" in train("sft", 2, streaming=streaming, processor_kwargs={"resample": 0}, **options)
    vision.draw(tmp_path / "img/3-0.png", 99)
    assert "train data:" in train("sft", 2, streaming=streaming, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
def test_evaluate_generate_and_the_runs_metrics_see_the_images(kind, vision_models, train, cli, tmp_path):
    path, run = vision.save_rows(tmp_path, "sft", counts=MIXED), tmp_path / "run"
    options = {"metrics": "support.tiny.letters", "max_new_tokens": 5, "max_length": 256}
    train("sft", model_name_or_path=vision_models(kind), dataset_name=path, eval_dataset_name=path, **options)
    cli("evaluate", run, dataset_name=path, keep_train_rows=True, output_dir=tmp_path / "evaluation", **options)
    cli("generate", run, dataset_name=path, max_new_tokens=5, output_file=tmp_path / "answers.jsonl")
    model, made = AutoModelForImageTextToText.from_pretrained(run), vision.processor(vision_models(kind))
    evaluated, generated = map(
        tiny.read_rows, (tmp_path / "evaluation/evaluation_rows.jsonl", tmp_path / "answers.jsonl")
    )
    for row, scored, answered in zip(vision.opened(path), evaluated, generated, strict=True):
        asked = vision.inputs(made, row["prompt"], row["images"], prompting=True)
        whole, start = vision.inputs(made, row["prompt"] + row["completion"], row["images"]), len(asked.input_ids[0])
        with torch.no_grad():
            log_probs = model(**whole).logits[0, start - 1 : -2].log_softmax(-1)
        expected = log_probs.gather(1, whole.input_ids[0, start:-1, None]).sum().item()
        assert scored["log_prob"] == pytest.approx(expected, abs=1e-3)
        ids = model.generate(**asked, max_new_tokens=5, do_sample=False)[0, start:].tolist()
        text = made.tokenizer.decode(ids).partition(made.tokenizer.eos_token)[0]
        assert scored["answer"] == answered["answer"] and answered["answer"].strip() == text.strip()
    assert len({row["answer"] for row in generated}) > 3
    [metrics] = (one["metrics"] for one in tiny.read_json(tmp_path, "evaluation/evaluation.json")["models"].values())
    for name in ("perplexity", "letters"):
        assert tiny.read_json(run, "eval_results.json")[f"eval_{name}"] == pytest.approx(
            metrics[name]["value"], rel=1e-3
        )


@pytest.mark.slow
def test_rows_with_other_images_are_other_prompts(vision_models, train, cli, tmp_path):
    path = vision.save_rows(tmp_path, "sft")
    train("sft", model_name_or_path=vision_models("gemma3"), dataset_name=path, eval_fraction=0.25)
    assert tiny.read_json(tmp_path, "run/data_report.json")["eval"]["rows_kept"] == 2
    printed = cli("evaluate", tmp_path / "run", dataset_name=path, output_dir=tmp_path / "e")
    assert re.search(r" 6 .* 8 ", printed)  # The model was trained on the other six of the eight rows.


@pytest.mark.slow
def test_the_result_keeps_its_processor_through_a_merge(vision_models, train, cli, tmp_path, monkeypatch):
    base, path, run = vision_models("idefics3"), vision.save_rows(tmp_path, "sft"), tmp_path / "run"
    train("sft", model_name_or_path=base, dataset_name=path, processor_kwargs="do_image_splitting=false", **LORA)
    images = tiny.read_json(run, "data_report.json")["train"]["images"]
    assert (images["count"], images["rows"], images["tokens"]) == (8, 8, 8 * 4)
    cli("merge", run, output_dir=tmp_path / "merged")
    image = shutil.copy(tmp_path / "img/0-0.png", tmp_path / "image.png")
    monkeypatch.chdir(tmp_path)
    card = (run / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], snippet := {})
    assert snippet["inputs"]["pixel_values"].shape[:2] == (1, 1) and "image-text-to-text" in card
    made, start = snippet["tokenizer"], snippet["inputs"]["input_ids"].shape[1]
    expected = made.decode(snippet["output"][0, start : start + 6]).partition(made.eos_token)[0].strip()
    for folder in (run, tmp_path / "merged"):
        assert not transformers.AutoProcessor.from_pretrained(folder).image_processor.do_image_splitting
        cli("generate", folder, prompt="What is this?", image=image, max_new_tokens=6, output_file="answer.jsonl")
        assert tiny.read_rows("answer.jsonl")[0]["answer"].strip() == expected


def test_chat_shows_an_image_with_the_next_line(vision_models, cli, tmp_path, monkeypatch):
    folder, answers = vision_models("qwen2_5_vl"), []
    for seed in (0, 1):
        image = vision.draw(tmp_path / f"my {seed}.png", seed)
        answers.append(cli("generate", folder, prompt="what", image=image, max_new_tokens=6).strip().splitlines()[-1])
        monkeypatch.setattr("sys.stdin", io.StringIO(f"/image nothing.png\n/image {image}\nwhat\nwhy\n"))
        printed = cli("chat", folder, max_new_tokens=6)
        assert answers[-1] in printed and "nothing.png" in printed
    assert answers[0] != answers[1]


def test_choices_and_best_of_n_see_the_images(vision_models, cli, tokens, tmp_path):
    folder, path = vision_models("qwen2_5_vl"), vision.save_rows(tmp_path / "data", "sft", 3)
    cli("generate", folder, dataset_name=path, choices=["cat", "dog"], output_file=tmp_path / "chosen.jsonl")
    model, made = AutoModelForImageTextToText.from_pretrained(folder), vision.processor(folder)
    for row, result in zip(vision.opened(path), tiny.read_rows(tmp_path / "chosen.jsonl"), strict=True):
        start, sums = len(vision.inputs(made, row["prompt"], row["images"], prompting=True).input_ids[0]), []
        for choice in ("cat", "dog"):
            whole = vision.inputs(made, [*row["prompt"], tiny.turn("assistant", choice)], row["images"])
            log_probs = model(**whole).logits[0, start - 1 : -2].log_softmax(-1)
            sums.append(log_probs.gather(1, whole.input_ids[0, start:-1, None]).sum().item())
        assert result["probability"] == pytest.approx(torch.tensor(sums).softmax(0).max().item(), abs=1e-4)
    best = {"num_samples": 3, "reward_funcs": "support.tiny.letters", "max_new_tokens": 4}
    cli("generate", folder, dataset_name=path, output_file=tmp_path / "all.jsonl", **best)
    again = [{"prompt": row["prompt"], "completion": "cat"} for row in tiny.read_rows(tmp_path / "all.jsonl")]
    paths = [record["image_files"][0]["path"] for record in tokens(again, model_name_or_path=folder)]
    assert paths == [str(path.parent / f"img/{number}-0.png") for number in range(3) for _ in range(3)]


def test_a_served_model_and_a_judge_get_the_pixels_and_no_path(serve, cli, tmp_path):
    path = vision.save_rows(tmp_path, "sft", 2)
    model, judge = serve(lambda _: "cat"), serve(lambda _: '{"reason": "", "grade": 1}')
    judging = {"judge_model": "judge", "judge_base_url": judge.url, "judge_rubric": "Is it right?"}
    cli("evaluate", "big", base_url=model.url, dataset_name=path, metrics="judge", output_dir=tmp_path / "e", **judging)
    expected = {np.asarray(row["images"][0]).tobytes() for row in vision.opened(path)}
    for server in (model, judge):
        urls = [body["messages"][-1]["content"][0]["image_url"]["url"] for body in server.bodies[-2:]]
        sent = (Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)
        assert {np.asarray(image).tobytes() for image in sent} == expected
        assert ".png" not in repr(server.bodies)
