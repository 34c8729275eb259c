"""A process keeps only the latest of oneDNN's kernels, so that its memory doesn't grow with each new shape."""

import os
import subprocess
import sys

import pytest

from trainers.compact import cpu_linear
from trainers.runtime.kernel_caches import limit_kernel_caches

pytestmark = pytest.mark.skipif(not cpu_linear._HAS_KERNELS, reason="needs a CPU with AVX-512")

IMPORT_RECIPES = "import torch, recipes"
# A trainer may multiply matrices as it is built, which is after the script's imports and before its call of `speed_up`.
IMPORT_SPEED_UP = "import torch; from trainers import speed_up"
# This multiplies by {shapes} different numbers of rows, and then again by the first, with oneDNN's log switched on.
REPEAT_THE_FIRST_SHAPE = """
torch.ones(64, 64, dtype=torch.bfloat16) @ torch.ones(64, 64, dtype=torch.bfloat16)  # This makes oneDNN read its limit.
from trainers.compact.cpu_linear import linear

weight = torch.ones(256, 256)
for rows in range(1, {shapes} + 1):
    linear(torch.ones(rows, 256), weight)
print("the first shape again", flush=True)
linear(torch.ones(1, 256), weight)
"""


def is_compiled_again(start, shapes, **variables):
    """Return whether oneDNN's own log says that it no longer had the first kernel, after so many shapes."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    environment |= {"ONEDNN_VERBOSE": "profile_create", **variables}
    code = start + REPEAT_THE_FIRST_SHAPE.format(shapes=shapes)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    before, after = result.stdout.split("the first shape again")
    assert before.count("create:cache_miss") >= shapes
    return "create:cache_miss" in after


@pytest.mark.parametrize("start", [IMPORT_RECIPES, IMPORT_SPEED_UP], ids=["recipes", "speed_up"])
def test_old_kernels_are_dropped(start):
    assert is_compiled_again(start, shapes=300)


def test_the_kernels_of_a_large_batch_are_kept():
    assert not is_compiled_again(IMPORT_RECIPES, shapes=100)  # A product in float32 takes two places in the cache.


@pytest.mark.parametrize("variable", ["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY"])
def test_a_users_own_capacity_applies(variable):
    assert not is_compiled_again(IMPORT_RECIPES, shapes=300, **{variable: "1000"})


@pytest.mark.parametrize(("given", "expected"), [({}, "256"), ({"LRU_CACHE_CAPACITY": "1000"}, "1000")])
def test_pytorchs_own_cache_is_limited_too(given, expected, monkeypatch):
    """PyTorch has no log of that cache, so only its documented variable can be checked."""
    monkeypatch.setattr(os, "environ", dict(given))
    limit_kernel_caches()
    assert os.environ["LRU_CACHE_CAPACITY"] == expected
