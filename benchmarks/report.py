"""Time `recipes report` and `recipes runs`, and how long the page takes to open in headless Chromium.

    python benchmarks/report.py --rows 1000 10000 100000
    python benchmarks/report.py --run outputs/sft      # also times `recipes runs` on copies of this run's small files

The evaluations are seeded and synthetic, with two models each. Every range covers three tries.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from recipes.evaluation.metrics import Result, estimate, paired_difference
from recipes.evaluation.result_folder import ResultFolder
from trainers.runtime.console import table

from ranges import span

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.pages import launch_chromium

LABELS = [f"intent_number_{number}" for number in range(77)]
ACCURACY_BY_MODEL = {"base": 0.3, "run": 0.85}
RUN_COUNTS = (10, 200)
TRIES = 3
AFTER_THE_NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def text(draw: random.Random, word_count: int) -> str:
    return " ".join(f"word{draw.randrange(5000)}"[draw.randrange(4) :] for _ in range(word_count))


def result_of_row(kind: str, model: str, number: int) -> Result:
    """Return a model's result: a label for a prompt of 12 words, or an answer of 50 words to a prompt of 40."""
    of_row = random.Random(number)
    of_model = random.Random(f"{model} {number}")
    is_right = of_model.random() < ACCURACY_BY_MODEL[model]
    prompt = [{"role": "user", "content": text(of_row, 12 if kind == "labels" else 40)}]
    result = {"row": f"test.jsonl, line {number + 1}", "prompt_key": number, "prompt": prompt, "accuracy": is_right}
    if kind == "texts":
        return result | {"reference": text(of_row, 50), "answer": text(of_model, 50)}
    label = of_row.randrange(len(LABELS))
    answer = LABELS[label if is_right else label - of_model.randint(1, 9)]
    return result | {"reference": LABELS[label], "answer": answer, "probability": of_model.random()}


def write_evaluation(folder: Path, kind: str, row_count: int) -> None:
    results = {model: [result_of_row(kind, model, row) for row in range(row_count)] for model in ACCURACY_BY_MODEL}
    entries = {}
    for model, own_results in results.items():
        metrics = {"accuracy": estimate("accuracy", own_results, seed=0).to_json()}
        entries[model] = {"metrics": metrics, "prompts": row_count, "data": {"source": "test.jsonl"}}
        if kind == "labels":
            entries[model] |= {"labels": {"answer": {}}, "known_labels": LABELS}
    difference = paired_difference("accuracy", results["run"], results["base"], seed=0)
    entries["run"]["difference_from_first"] = {"accuracy": difference.to_json()}

    rows = [
        result | {"model": model, "prompt_key": f"{result['prompt_key']:016x}"}
        for model, own_results in results.items()
        for result in own_results
    ]
    ResultFolder(str(folder), data_files=[]).save({"models": entries}, rows)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command_seconds(*words: object) -> str:
    command = [sys.executable, "-m", "recipes", *map(str, words)]
    tries = [seconds(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(TRIES)]
    return f"{span(tries, 2)} s"


def open_and_search(browser: Browser, path: Path) -> tuple[float, float]:
    """Return the seconds until a new tab has drawn the page, and until it has drawn the result of a first search."""
    page = browser.new_page()
    opening = seconds(lambda: (page.goto(path.as_uri()), page.evaluate(AFTER_THE_NEXT_FRAME)))
    searching = seconds(lambda: (page.fill("#search", "d123"), page.evaluate(AFTER_THE_NEXT_FRAME)))
    assert page.locator(".row mark").count(), "the search found nothing"
    page.close()
    return opening, searching


def time_reports(folder: Path, row_counts: list[int]) -> None:
    lines = [["rows", "recipes report", "page", "opens in", "first search"]]
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        if browser is None:
            raise SystemExit("This benchmark needs Chromium on the PATH.")
        for kind in ("labels", "texts"):
            for row_count in row_counts:
                evaluation = folder / f"{kind}-{row_count}"
                write_evaluation(evaluation, kind, row_count)
                page = evaluation / "report.html"
                writing = command_seconds("report", evaluation, "--output_file", page)
                tries = [open_and_search(browser, page) for _ in range(TRIES)]
                in_browser = [f"{span(values, 2)} s" for values in zip(*tries, strict=True)]
                lines.append([f"{row_count:,} {kind}", writing, f"{page.stat().st_size / 1e6:.1f} MB", *in_browser])
    print(table(lines))


def time_runs(folder: Path, run: Path) -> None:
    lines = [["runs", "recipes runs", "recipes report"]]
    large_files = shutil.ignore_patterns("*.safetensors", "tokenizer*", "*.pt")
    for count in RUN_COUNTS:
        outputs = folder / f"outputs-{count}"
        for number in range(count):
            shutil.copytree(run, outputs / f"run-{number}", ignore=large_files)
        reporting = command_seconds("report", outputs, "--output_file", folder / "runs.html")
        lines.append([str(count), command_seconds("runs", outputs), reporting])
    print(table(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--run", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_reports(Path(folder), args.rows)
        if args.run:
            time_runs(Path(folder), args.run)


if __name__ == "__main__":
    main()
