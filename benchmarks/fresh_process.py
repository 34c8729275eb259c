"""Run a part of a benchmark in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *args: object) -> T:
    """Call `function` in a fresh process, so that it and the other measurements don't affect each other's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
