import pytest
import torch

from recipes import rloo

from support.stock import sampling_trainer, trained_weights

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "save_strategy": "no", "do_eval": False}


def by_ids(completion_ids, **_):
    return [sum(ids) % 7 / 6 for ids in completion_ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "config"),
    [
        (False, {}),
        (True, {"temperature": 1.4, "beta": 0.5}),
        (False, {"beta": 0.0, "normalize_advantages": True, "reward_clip_range": (0.1, 0.9)}),
        (True, {"gradient_accumulation_steps": 3}),
        (False, {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 4}),
        (False, {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}),
    ],
)
def test_it_takes_the_stock_trainers_steps(lora, config, settings):
    config = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6} | config
    values = settings("rloo", **SGD | config, use_peft=lora, reward_funcs=by_ids, compact="on")
    ours, stock = rloo.build(values), sampling_trainer("rloo", values, lora, config, reward_funcs=by_ids)
    torch.testing.assert_close(*trained_weights(ours, stock), rtol=0, atol=5e-6)
