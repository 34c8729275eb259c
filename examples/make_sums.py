"""Write sums of two two-digit numbers, with their results, for trying grpo: python examples/make_sums.py FOLDER"""

import itertools
import json
import random
import sys
from pathlib import Path

pairs = list(itertools.combinations(range(10, 100), 2))  # each once, so no split has another's sum the other way round
draw, folder = random.Random(0), Path(sys.argv[1])
draw.shuffle(pairs)
folder.mkdir(parents=True, exist_ok=True)
for split, part in {"test": pairs[:300], "validation": pairs[300:364], "train": pairs[364:1388]}.items():
    rows = [{"question": "What is {} + {}?".format(*draw.sample(pair, 2)), "answer": str(sum(pair))} for pair in part]
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
