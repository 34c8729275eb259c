"""Every private name of the libraries' trainers that the source uses. A rename would leave our override dead."""

import ast
import inspect
from pathlib import Path

import pytest
from transformers import Trainer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer

ROOT = Path(__file__).parents[2]
REWARDED = (GRPOTrainer, RLOOTrainer)
SAMPLING = (*REWARDED, DistillationTrainer)
ALL = (Trainer, SFTTrainer, DPOTrainer, KTOTrainer, RewardTrainer, *SAMPLING)

# Each with its trainers, and the first parameters, which we pass or take by position.
METHODS = [
    # The right tokens.
    ("_prepare_dataset", (DPOTrainer, KTOTrainer, RewardTrainer), ["dataset"]),
    ("_tokenize_prompts", SAMPLING, ["prompts"]),
    ("_generate_and_score_completions", SAMPLING, ["inputs"]),
    # Shared prefixes.
    ("_get_train_sampler", (Trainer,), ["train_dataset"]),
    ("_get_eval_sampler", (Trainer,), ["eval_dataset"]),
    ("_get_dataloader", (Trainer,), ["dataset", "description", "batch_size", "sampler_fn"]),
    ("_get_collator_with_removed_columns", (Trainer,), ["data_collator"]),
    ("_precompute_ref_logps", (DPOTrainer, KTOTrainer), ["dataset"]),
    ("_generate_single_turn", SAMPLING, []),
    ("_prepare_inputs", SAMPLING, ["generation_batch"]),
    ("_compute_loss", SAMPLING, []),
    # Exact resuming, metrics and saving.
    ("_get_train_sampler", SAMPLING, ["dataset"]),
    ("_calculate_rewards", REWARDED, ["inputs", "prompts", "completions", "completion_ids_list"]),
    ("_save_checkpoint", (Trainer,), ["model", "trial"]),
    ("_load_from_checkpoint", (Trainer,), ["resume_from_checkpoint", "model"]),
    ("_load_best_model", (Trainer,), []),
    ("_load_optimizer_and_scheduler", (Trainer,), ["checkpoint"]),
    ("_save", (Trainer,), ["output_dir", "state_dict"]),
]
ATTRIBUTES = [
    ("_metrics", (DPOTrainer, KTOTrainer, RewardTrainer, *SAMPLING)),
    ("_precompute_model_hash", (DPOTrainer, KTOTrainer)),
    ("_total_train_tokens", (SFTTrainer, DPOTrainer, KTOTrainer, RewardTrainer)),
    ("_train_batch_size", (Trainer,)),
    ("_is_vlm", SAMPLING),
    ("_step", REWARDED),
    ("_buffered_inputs", REWARDED),
    ("_logs", REWARDED),
]


def private_members(trainer):
    """Its methods, and the attributes that it sets."""
    nodes = ast.walk(ast.parse(inspect.getsource(trainer)))
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return {name for name in (*vars(trainer), *stored) if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize(("name", "trainers", "parameters"), METHODS)
def test_a_method_has_the_signature_that_we_rely_on(name, trainers, parameters):
    for trainer in trainers:
        assert list(inspect.signature(getattr(trainer, name)).parameters)[1:][: len(parameters)] == parameters


@pytest.mark.slow
def test_the_attributes_are_set_and_the_source_uses_no_unlisted_name():
    members = {trainer: private_members(trainer) for trainer in ALL}
    assert [
        (name, trainer) for name, trainers in ATTRIBUTES for trainer in trainers if name not in members[trainer]
    ] == []
    used = set()
    for path in (path for package in ("recipes", "trainers", "callbacks") for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.FunctionDef) and node.col_offset:
                used.add(node.name)
    used.remove("_n_gpu")  # of the arguments, not of a trainer
    assert used & set().union(*members.values()) == {name for name, *_ in (*METHODS, *ATTRIBUTES)}
