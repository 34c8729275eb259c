"""Compare `recipes serve` with `transformers serve` on a classifier, and measure what its exact probabilities cost.

    python benchmarks/serving.py requests outputs/banking77 data/banking77/test.csv --dtype bfloat16
    python benchmarks/serving.py labels outputs/banking77 data/banking77/test.csv --dtype float32

`requests` sends the same chats to each server in turn, from 16 clients. `recipes serve` gets the adapter, and
`transformers serve` the merged model, once with each of its ways to batch.
"""

import argparse
import itertools
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import pandas as pd

import recipes
from recipes.task.record import Task
from trainers.runtime.console import table

from peers import use_default_kernel_caches

CLIENTS = 16
MAX_TOKENS = 24  # This is more than the longest label has.
SECONDS_TO_START = 300
# The flags of each way in which `transformers serve` is run. These sizes were the fastest of ten tried on a CPU.
PEER_SETTINGS = {
    "plain": [],
    "continuous": "--continuous-batching --cb-block-size 16 --cb-num-blocks 1024 --cb-max-batch-tokens 16".split(),
}


@contextmanager
def running(command: list[str]) -> Iterator[str]:
    """Start a server on a free port of loopback, and yield its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + SECONDS_TO_START
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} didn't start:\n{log.read()}")
                time.sleep(0.5)
            yield url
        finally:
            process.kill()
            process.wait()


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


def ask_all(url: str, model: str, chats: list[list[dict]]) -> tuple[list[str], float]:
    """Return the answers and the requests a second. The first `CLIENTS` chats only warm the server up."""
    with httpx.Client(timeout=600) as client, ThreadPoolExecutor(CLIENTS) as pool:

        def ask(messages: list[dict]) -> str:
            body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
            reply = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
            return reply.json()["choices"][0]["message"]["content"]

        list(pool.map(ask, chats[:CLIENTS]))
        start = time.perf_counter()
        answers = list(pool.map(ask, chats[CLIENTS:]))
        return answers, len(answers) / (time.perf_counter() - start)


def compare_servers(options: argparse.Namespace, rows: pd.DataFrame) -> None:
    """Print each server's requests a second, its accuracy, and how many of its answers are no label."""
    task = Task.from_file(Path(options.run, "recipe.json"))
    system_turns = [{"role": "system", "content": task.system_prompt}] if task.system_prompt else []
    chats = [[*system_turns, {"role": "user", "content": text}] for text in rows.text]
    right_labels = list(rows.category[CLIENTS:])

    def measure(name: str, command: list[str], model: str) -> None:
        with running([*command, model, "--dtype", options.dtype]) as url:
            answers, rate = ask_all(url, model, chats)
        accuracy = sum(answer == label for answer, label in zip(answers, right_labels, strict=True)) / len(answers)
        no_label = sum(answer not in (task.labels or ()) for answer in answers)
        print(f"{name}: {rate:.2f} requests a second, accuracy {accuracy:.3f}, {no_label} answers that are no label")

    measure("recipes serve", [sys.executable, "-m", "recipes.serve"], options.run)
    measure("recipes serve, free text", [sys.executable, "-m", "recipes.serve", "--label_column="], options.run)
    with tempfile.TemporaryDirectory() as folder:
        merged = str(Path(folder, "merged"))
        subprocess.run([sys.executable, "-m", "recipes.merge", options.run, "--output_dir", merged], check=True)
        use_default_kernel_caches()
        peer = [str(Path(sys.executable).with_name("transformers")), "serve"]
        for setting in options.peer_settings:
            flags = [*PEER_SETTINGS[setting], *options.peer_flags.split()]
            measure(f"transformers serve, {setting}", [*peer, *flags], merged)


def with_made_up_labels(labels: list[str], count: int) -> list[str]:
    """Return `count` labels: the real ones, and others that join the start of one real label to the end of another."""
    words = [label.split("_") for label in labels]
    joined = {"_".join([*first[:2], *second[-2:]]) for first, second in itertools.permutations(words, 2)}
    return labels + random.Random(0).sample(sorted(joined - set(labels)), count - len(labels))


def measure_labels(options: argparse.Namespace, rows: pd.DataFrame) -> None:
    """Print the tokens and the time for a row, with and without skipping, and how far the probabilities differ."""
    model = recipes.load(options.run, dtype=options.dtype)
    own_labels = list(model.labels)
    texts = list(rows.text)
    tokens = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))

    def predict(some_texts: list[str]) -> tuple[list[dict], list[str]]:
        tokens.clear()
        start = time.perf_counter()
        results = model.predict(some_texts)
        milliseconds = 1000 * (time.perf_counter() - start) / len(some_texts)
        return results, [f"{sum(tokens) / len(some_texts):,.0f}", f"{milliseconds:,.0f}"]

    lines = [["labels", "tokens", "ms", "tokens, all scored", "ms, all scored", "largest difference"]]
    for count in (len(own_labels), 2000):
        model.given_labels = tuple(with_made_up_labels(own_labels, count))
        model.predict(texts[:1])  # This tokenises the labels, and runs the system prompt.
        results, cost = predict(texts)
        no_tolerance = {"_TOLERANCE_IN_FLOAT32": 0.0, "_TOLERANCE_IN_HALF_PRECISION": 0.0}
        with patch.multiple("trainers.choosing.batches", **no_tolerance):
            full_results, full_cost = predict(texts[: options.rows_fully_scored])
        pairs = zip(results, full_results, strict=False)
        difference = max(abs(result["probability"] - full["probability"]) for result, full in pairs)
        lines.append([f"{count:,}", *cost, *full_cost, f"{difference:.1e}"])
    print(table(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["requests", "labels"])
    parser.add_argument("run", help="the folder of a classifier")
    parser.add_argument("data", help="a CSV file with the columns text and category")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=128, help="the number of rows that are timed")
    parser.add_argument("--rows_fully_scored", type=int, default=4)
    parser.add_argument("--peer_settings", nargs="*", choices=PEER_SETTINGS, default=list(PEER_SETTINGS))
    parser.add_argument("--peer_flags", default="", help="further flags for transformers serve")
    options = parser.parse_args()

    data = pd.read_csv(options.data)
    if options.what == "requests":
        compare_servers(options, data.sample(CLIENTS + options.rows, random_state=0))
    else:
        measure_labels(options, data.sample(options.rows, random_state=0))


if __name__ == "__main__":
    main()
