"""Measure `recipes audit`: how many wrong labels it finds, and how its time and memory grow with the data.

python benchmarks/audit.py labels data/banking77/train.csv outputs/audit_labels
python benchmarks/audit.py scale data/gsm8k/train.jsonl 10000 100000
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

import recipes.audits.auditing  # noqa: F401 (`audit.run` would otherwise import it while it is being timed.)
from recipes import audit
from recipes.evaluation.intervals import mean

from speed import peak_resident_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_LABEL = 20


def write_with_wrong_labels(banking77_file: str, path: Path) -> tuple[int, set[int]]:
    """Write a sample of Banking77 in which 5% of the rows have another label, chosen at random.

    Return the number of rows, and the indices of those with a wrong label.
    """
    rng = random.Random(0)
    rows = pd.read_csv(banking77_file).groupby("category").sample(ROWS_PER_LABEL, random_state=0).to_dict("records")
    labels = sorted({row["category"] for row in rows})
    changed = set(rng.sample(range(len(rows)), len(rows) // 20))
    for index in sorted(changed):
        row = rows[index]
        row["category"] = rng.choice([label for label in labels if label != row["category"]])

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return len(rows), changed


def measure_recall(banking77_file: str, folder: str) -> None:
    """Plant wrong labels, audit the rows with cross-validation, and print how many of those labels the audit lists."""
    path = Path(folder, "rows.jsonl")
    row_count, changed = write_with_wrong_labels(banking77_file, path)
    result = audit.run(
        MODEL,
        dataset_name=path,
        prompt_template="{text}",
        answer_columns=["category"],
        folds=3,
        learning_rate=1e-3,
        num_train_epochs=2,
        output_dir=folder,
    )

    # These are the indices of the listed rows, the most serious first. A row may have several findings.
    listed = list(dict.fromkeys(finding["line"] - 1 for finding in result["findings"]))
    selections = {"the top 10% of rows": listed[: row_count // 10], f"all {len(listed)} listed": listed}
    for name, selected in selections.items():
        is_found = [index in selected for index in changed]
        recall = mean(is_found, prompts=range(len(changed)), seed=0)
        print(f"{name}: {sum(is_found)} of {len(changed)} changed rows [{recall.low:.2f}, {recall.high:.2f}]")


def shuffled_rows(source_rows: list[dict[str, str]], count: int, rng: random.Random) -> list[dict[str, str]]:
    """Return `count` rows, each made by shuffling the words in the question and the answer of a random source row.

    The last 1% of the rows are near duplicates: they repeat the first rows, without the first word of the question.
    """

    def shuffle_words(text: str) -> str:
        words = text.split()
        return " ".join(rng.sample(words, len(words)))

    rows = []
    for _ in range(count):
        question, answer = rng.choice(source_rows).values()
        rows.append({"question": shuffle_words(question), "answer": shuffle_words(answer)})

    near_duplicates = [row | {"question": row["question"].partition(" ")[2]} for row in rows[: count // 100]]
    rows[-count // 100 :] = near_duplicates
    return rows


def measure_scaling(source_file: str, *row_counts: str) -> None:
    """Print the time and memory of an audit without a model for each number of rows, each in its own process."""
    rng = random.Random(0)
    source_rows = [json.loads(line) for line in Path(source_file).read_text().splitlines()]
    for count in row_counts:
        rows = shuffled_rows(source_rows, int(count), rng)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            path.write_text("\n".join(json.dumps(row) for row in rows))
            subprocess.run([sys.executable, __file__, "timed", path, folder], check=True)


def time_one_audit(path: str, folder: str) -> None:
    """Audit a file in this process, and print the CPU time and peak memory that this takes beyond the imports."""
    start = time.process_time()
    imports_gb = peak_resident_bytes() / 1e9
    audit.run(dataset_name=path, output_dir=folder)
    seconds = time.process_time() - start
    added_gb = peak_resident_bytes() / 1e9 - imports_gb
    print(f"{seconds:.1f} s, and {added_gb:.2f} GB more than the imports' {imports_gb:.2f} GB")


COMMANDS: dict[str, Callable[..., None]] = {"labels": measure_recall, "scale": measure_scaling, "timed": time_one_audit}

if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    COMMANDS[command](*arguments)
