import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import trainers

from support import tiny

MADE = tiny.tokenizer()


def test_tokenising_aligns_the_mask_with_the_labels():
    why, red, cat = (MADE.encode(word)[0] for word in (" why", " red", " cat"))
    batch = trainers.tokenize_prompt_and_output([" why why", " why"], [" red cat", " cat"], MADE)
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[why, why, red], [why, cat, 2]],
        "labels": [[why, red, cat], [cat, 2, 2]],
        "response_mask": [[False, True, True], [True, False, False]],
    }


def test_entropy_is_stable_and_differentiable():
    logits = torch.tensor([[1000.0, 1000, -torch.inf], [5, 5, 5]], dtype=torch.bfloat16, requires_grad=True)
    entropy = trainers.compute_entropy(logits)
    entropy.sum().backward()
    assert entropy.tolist() == pytest.approx([math.log(2), math.log(3)]) and logits.grad.isfinite().all()


def test_masked_normalize_ignores_what_is_masked():
    values, mask = torch.tensor([[1.0, torch.nan], [2, 3]]), torch.tensor([[1, 0], [1, 1]])
    assert trainers.masked_normalize(values, mask, normalize_constant=2) == 3
    assert trainers.masked_normalize(values, mask, dim=1).tolist() == [1, 5]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_a_loop_of_ones_own_equals_the_recipe(packing, train, models, tmp_path):
    rows = [{"prompt": row["question"], "completion": " " + row["answer"]} for row in tiny.rows("sft", 4)]
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "packing": packing}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "normalize_constant": 7}
    train("sft", dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), **options)

    model, total, entropies = AutoModelForCausalLM.from_pretrained(models()), 0, []
    for half in (rows[:2], rows[2:]):
        batch = trainers.tokenize_prompt_and_output(
            [r["prompt"] for r in half], [r["completion"] + "</s>" for r in half], MADE
        )
        scored = trainers.get_response_log_probs(model, batch["input_ids"], batch["labels"], return_token_entropy=True)
        total += trainers.sft_microbatch_train_step(scored["log_probs"], batch["response_mask"], 2, 7)[0].item()
        entropies += scored["token_entropy"][batch["response_mask"]].tolist()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert tiny.logged(tmp_path / "run") == pytest.approx([total], rel=1e-5)
    assert tiny.logged(tmp_path / "run", "entropy") == pytest.approx([sum(entropies) / len(entropies)], rel=1e-2)
    for name, saved in tiny.weights(tmp_path / "run").items():
        torch.testing.assert_close(saved, model.state_dict()[name], rtol=0, atol=1e-5)
