import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes import distill

from support import tiny
from support.processes import spawn
from support.stock import sampling_trainer, trained_weights

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "save_strategy": "no", "do_eval": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "teacher", "config"),
    [
        (True, "llama", {"beta": 1.0}),
        (False, "qwen3", {"beta": 0.5, "temperature": 0.7, "gradient_accumulation_steps": 2}),
        (False, "lfm2", {"beta": 0.0}),
    ],
)
def test_it_takes_the_stock_trainers_steps(lora, teacher, config, settings, models):
    config, teacher = config | {"max_completion_length": 6}, models(teacher, seed=1)
    values = settings("distill", **SGD | config, use_peft=lora, teacher_model_name_or_path=teacher, compact="on")
    ours = distill.build(values)
    stock = sampling_trainer("distill", values, lora, config, teacher_model=teacher)
    torch.testing.assert_close(*trained_weights(ours, stock), rtol=0, atol=5e-6)


def greedy_divergence(student, teacher, prompts, length):
    student, teacher = (AutoModelForCausalLM.from_pretrained(name) for name in (student, teacher))
    ends, values = tiny.tokenizer().convert_tokens_to_ids(["</s>", "<|im_end|>"]), []
    for prompt in prompts:
        ids = student.generate(torch.tensor([prompt]), max_new_tokens=length, eos_token_id=ends, do_sample=False)
        ours, theirs = (model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in (student, teacher))
        values += (theirs.exp() * (theirs - ours)).sum(1).tolist()
    return sum(values) / len(values)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_held_out_divergence_is_over_all_tokens_and_falls(processes, settings, tokens, models, data, tmp_path):
    values = settings("distill", top_k=1, per_device_eval_batch_size=3, learning_rate=1e-2, max_steps=8)
    statuses, printed = spawn("distill", values, processes)
    assert statuses == [0] * processes, printed
    prompts = [record["prompt_ids"] for record in tokens(data["distill"] / "test.jsonl", "distill")]
    expected = [greedy_divergence(student, models(seed=1), prompts, 6) for student in (models(), tmp_path / "run")]
    assert tiny.logged(tmp_path / "run", "eval_divergence") == pytest.approx(expected, rel=1e-4)
    assert expected[1] < 0.8 * expected[0]


def test_a_teacher_must_have_the_students_tokens(train, trained, models, tmp_path):
    def refusal(teacher):
        return train("distill", 2, teacher_model_name_or_path=teacher, dry_run=True)

    swapped = models(markers=tiny.MARKERS[::-1])  # as many tokens, under other ids
    first = min(tiny.tokenizer().convert_tokens_to_ids(list(tiny.MARKERS)))
    assert re.search(rf" 2 .* {first}\b.*'<\|im_end\|>'.*'<\|im_start\|>'", refusal(swapped))
    assert "itself" in refusal(models()) and "--teacher_model_name_or_path" in refusal(None)
    trained("reward")
    printed = refusal(tmp_path / "run")
    assert str(tmp_path / "run") in printed and "recipes grpo" in printed


@pytest.mark.slow
def test_a_teacher_may_be_an_adapter_or_have_more_padding_and_binds_the_run(train, models, tmp_path):
    train("sft", use_peft=True, learning_rate=2e-2, output_dir=tmp_path / "sft", merge_adapter=True)
    teachers = {"from_adapter": tmp_path / "sft", "from_merged": tmp_path / "sft/merged"}
    for name, teacher in teachers.items():
        train("distill", teacher_model_name_or_path=teacher, use_peft=True, output_dir=tmp_path / name)
    first, second = (tiny.logged(tmp_path / name, "eval_divergence") for name in teachers)
    assert first == pytest.approx(second, rel=1e-3) and first[0] > 0.01
    train("distill", teacher_model_name_or_path=models(seed=1, vocab_size=384), max_steps=1)
    assert "teacher model:" in train("distill", 2)


@pytest.mark.slow
def test_a_teachers_system_prompt_and_template_are_named_and_can_be_given(train, models, tmp_path, monkeypatch):
    train("sft", system_prompt="be a cat", max_steps=1, output_dir=tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    values = {"teacher_model_name_or_path": "teacher", "dry_run": True}
    assert re.search(r"/teacher\b.*--system_prompt", train("distill", **values))
    assert "--system_prompt" not in train("distill", system_prompt="be a cat", chat_template="teacher", **values)


@pytest.mark.slow
def test_a_base_student_is_asked_as_its_teacher_is_and_learns_to_stop(train, models, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": word, "answer": "cat"} for word in tiny.WORDS])
    options = {"dataset_name": rows, "learning_rate": 1e-2, "max_steps": 40, "save_strategy": "no"}
    train("sft", output_dir=tmp_path / "teacher", **options)
    options |= {"model_name_or_path": models(template=None), "teacher_model_name_or_path": tmp_path / "teacher"}
    train("distill", eval_dataset_name=rows, top_k=5, **options)
    assert (tmp_path / "run/chat_template.jinja").read_text() == tiny.CHATML
    before, after = tiny.logged(tmp_path / "run", "eval_completions/clipped_ratio")
    assert before > 0.8 and after < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_share_of_cut_answers_is_over_the_eval_prompts(processes, settings, trained, tokens, data, tmp_path):
    student = trained("sft", "sft", learning_rate=1e-2, max_steps=30)
    model, ends = (
        AutoModelForCausalLM.from_pretrained(student),
        tiny.tokenizer().convert_tokens_to_ids(["</s>", "<|im_end|>"]),
    )
    prompts = [record["prompt_ids"] for record in tokens(data["distill"] / "test.jsonl", "distill")]
    lengths = [
        model.generate(torch.tensor([prompt]), max_new_tokens=40, eos_token_id=ends, do_sample=False).shape[1]
        - len(prompt)
        for prompt in prompts
    ]
    assert min(lengths) < max(lengths)
    values = {"max_completion_length": min(lengths), "top_k": 1, "per_device_eval_batch_size": 3, "max_steps": 1}
    statuses, printed = spawn("distill", settings("distill", model_name_or_path=student, **values), processes)
    assert statuses == [0] * processes, printed
    expected = sum(length > min(lengths) for length in lengths) / len(lengths)
    assert tiny.logged(tmp_path / "run", "eval_completions/clipped_ratio")[0] == pytest.approx(expected)
