"""Write questions that ask for the sum of two two-digit numbers, with their answers, for trying grpo.

    python examples/make_sums.py FOLDER

The folder gets train.jsonl, validation.jsonl and test.jsonl, with rows such as
{"question": "What is 47 + 12?", "answer": "59"}.
"""

import itertools
import json
import random
import sys
from pathlib import Path

SPLIT_SIZES = {"test": 300, "validation": 64, "train": 1024}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)

    # Each pair of numbers occurs once, so that no split has another split's sum with the numbers swapped.
    pairs = list(itertools.combinations(range(10, 100), 2))
    rng.shuffle(pairs)
    unused_pairs = iter(pairs)

    for split, size in SPLIT_SIZES.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for pair in itertools.islice(unused_pairs, size):
                first, second = rng.sample(pair, 2)  # Otherwise the smaller number would always come first.
                row = {"question": f"What is {first} + {second}?", "answer": str(first + second)}
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
