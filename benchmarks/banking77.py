"""Draw a small sample of Banking77, and score two baselines on it: TF-IDF of words or characters, each with a logistic
regression.

    pip install scikit-learn
    python benchmarks/banking77.py data/banking77 data/banking77_small

These files are written to the second folder:

    train.csv, test.csv   ten and five rows for each label
    tuning.csv            16 other train rows for each label, to compare settings without looking at the test rows
    system_prompt.txt     lists the labels, for benchmarks/serving.py
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from recipes.evaluation.intervals import mean
from recipes.evaluation.labels import macro_f1


def write_sample(rows: pd.DataFrame, sample_file: Path, rows_per_label: int, seed: int = 0) -> pd.DataFrame:
    """Write a seeded sample that has the same number of rows for each label, and return it."""
    sample = rows.groupby("category").sample(rows_per_label, random_state=seed)
    sample.to_csv(sample_file, index=False)
    return sample


def score_baseline(name: str, vectorizer: TfidfVectorizer, train: pd.DataFrame, test: pd.DataFrame) -> None:
    """Fit a logistic regression on the vectorizer's features, and print its test scores with 95% intervals."""
    model = make_pipeline(vectorizer, LogisticRegression(C=10, max_iter=1000))
    model.fit(train.text, train.category)
    predicted = model.predict(test.text)

    prompts = range(len(test))  # Each row counts as a prompt of its own.
    scores = {
        "accuracy": mean(list(predicted == test.category), prompts, seed=0),
        "macro-F1": macro_f1(list(zip(test.category, predicted, strict=True)), prompts),
    }
    for metric, estimate in scores.items():
        print(f"{name}: {metric} {estimate.value:.3f} [{estimate.low:.3f}, {estimate.high:.3f}]")


def main() -> None:
    source = Path(sys.argv[1])
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    all_train_rows = pd.read_csv(source / "train.csv")
    train = write_sample(all_train_rows, folder / "train.csv", rows_per_label=10)
    test = write_sample(pd.read_csv(source / "test.csv"), folder / "test.csv", rows_per_label=5)
    unused_rows = all_train_rows[~all_train_rows.text.isin(train.text)]
    write_sample(unused_rows, folder / "tuning.csv", rows_per_label=16, seed=5)

    labels = ", ".join(sorted(set(train.category)))
    system_prompt = f"Classify the customer's question. Answer with one of these labels: {labels}."
    (folder / "system_prompt.txt").write_text(system_prompt, encoding="utf-8")

    word_features = TfidfVectorizer(sublinear_tf=True)
    character_features = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 5))
    score_baseline("words", word_features, train, test)
    score_baseline("characters", character_features, train, test)


if __name__ == "__main__":
    main()
