"""Which path a job takes, and the memory that it is expected to need."""

import pytest
import torch
from trl import ModelConfig

from recipes import dpo, sft
from recipes.core.resolve import resolve_settings
from recipes.run import capacity
from recipes.run.plan import plan_job
from trainers.compact import rule
from trainers.models.heads import LM_HEAD
from trainers.models.source import find_model
from trainers.runtime import memory
from trainers.runtime.cgroups import memory_limits
from trainers.runtime.memory import estimate_peak_bytes
from trainers.runtime.sharding import Sharding

from support import tiny
from support.printed_lines import has_line

EVEN_ROWS = [{"text": f"{word} " + "cat " * 40} for word in tiny.WORDS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "options", "reason"),
    [
        (9, {"system_prompt": "cat " * 60}, None),
        (9, {}, "50%"),
        (9, {"pad_to_multiple_of": 128}, None),
        (9, {"packing": True}, "50%"),
        (7, {}, "Ampere"),
        (9, {"bf16": False}, "precision"),
        (9, {"attn_implementation": "eager"}, "attn_implementation"),
        (9, {"model_init_kwargs": {"attn_implementation": "eager"}}, "attn_implementation"),
        (9, {"rows": EVEN_ROWS}, "padding"),
        (9, {"model": {"attention_dropout": 0.1}}, "dropout"),
        (7, {"rows": EVEN_ROWS, "compact": "on"}, None),
    ],
)
def test_a_gpu_takes_the_compact_path_only_where_it_pays(
    capability, options, reason, settings, models, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    options = {"bf16": True} | options
    options["model_name_or_path"] = models(**options.pop("model", {}))
    if rows := options.pop("rows", None):
        options["dataset_name"] = tiny.write_rows(tmp_path / "even.jsonl", rows)
    job = plan_job(sft.RECIPE, resolve_settings(sft.RECIPE, settings("sft", **options)))
    skeleton = job.models.source.skeleton(LM_HEAD)
    monkeypatch.setattr(type(job.settings.training), "device", torch.device("cuda"))
    monkeypatch.setattr(rule, "kernel_mismatch_reason", lambda *_: None)  # It would need a real GPU.
    found = capacity.why_run_has_no_fast_path(job.settings, skeleton, job.data.train)
    assert found is None if reason is None else reason in found


def test_a_chosen_attention_is_kept_and_the_header_says_so(settings, train):
    trainer = sft.build(settings("sft", attn_implementation="eager"))
    assert trainer.compact is None and trainer.model.config._attn_implementation == "eager"
    assert has_line(train("sft", attn_implementation="eager", dry_run=True), "fast path", "off", "attn_implementation")


def test_a_prefix_that_rows_share_is_counted_once(settings, tmp_path):
    system = tiny.turn("system", "cat dog " * 30)
    rows = [row | {"prompt": [system, *row["prompt"]]} for row in tiny.rows("dpo", 4)]
    values = settings("dpo", dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), max_length=256)
    job = plan_job(dpo.RECIPE, resolve_settings(dpo.RECIPE, values))
    split = job.data.train
    sequences = [row["prompt_ids"] + row[side] for row in split.dataset for side in ("chosen_ids", "rejected_ids")]
    batches = capacity.sample_positions(job.settings, job.models.source.skeleton(LM_HEAD), split)
    distinct, padded = zip(*batches, strict=True)
    assert set(distinct) == {len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})}
    assert set(padded) == {8 * max(map(len, sequences))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharding", "bytes_a_weight"),
    [
        (Sharding(), 4 + 4 + 8 + 2),  # the last is autocast's copy
        (Sharding("DeepSpeed", 1, 8), 2 + 2 + 12 / 8),
        (Sharding("DeepSpeed", 2, 8), 2 + (2 + 12) / 8),
        (Sharding("DeepSpeed", 2, 8, offloads_optimizer=True), 2 + 2 / 8),
        (Sharding("DeepSpeed", 3, 8), 16 / 8),
        (Sharding("FSDP", 3, 8), 16 / 8),
        (Sharding("FSDP", 3, 8, keeps_gathered=True), 16 / 8 + 2),
    ],
)
def test_the_estimate_follows_zeros_accounting(sharding, bytes_a_weight, models):
    source = find_model(models())
    source.config.update({"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 300})
    model = source.skeleton(LM_HEAD)
    batch = {"is_mixed_precision": True, "tokens": 0, "model_copies": 1, "checkpointing": True}
    peak = estimate_peak_bytes(model, ModelConfig(dtype="float32"), sharding, **batch)
    assert peak / model.num_parameters() == pytest.approx(bytes_a_weight, abs=0.05)


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 4000, "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": 4000}),
        ("0::/seen/from/the/host", {"memory.max": 4000}),
    ],
    ids=["slurm", "slurm-cgroup-v1", "container"],
)
def test_a_jobs_or_containers_limit_is_shared_among_its_processes(listing, limits, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "memory_limits", lambda: memory_limits(tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.available_bytes(torch.device("cpu")) == 2000
