"""Record the files that a release writes in an archive, which `test_released.py` reads with the current code.

Run this script once for each release, with that release's code:

    PYTHONPATH=RELEASE:tests python tests/released/record.py tests/released/COMMIT.tar.xz

Without an option, it stores each recipe's runs, finished and stopped. Each option stores another set instead:

    --tables     runs from tables and chats, which the first archive of 318cec4 lacks
    --defaults   runs whose defaults have changed since 8998574
    --features   runs with held-out rows, labels, tools and images, and a sweep, an audit and a served evaluation
                 that were stopped halfway
    --labels     runs with held-out rows and a `label` column of 0 or 1, which the release read either as
                 "good or bad answer" or as a class

Models and data are named by relative paths or on the stand-in hub, so the files need no editing to work elsewhere.
"""

import csv
import json
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from support.stand_in_hub import Hub

HUB, HOME = Hub(), tempfile.TemporaryDirectory()
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=HOME.name, HF_HUB_DISABLE_XET="1")
os.environ.pop("HF_HUB_CACHE", None)

import numpy as np  # noqa: E402
import openpyxl  # noqa: E402
import transformers  # noqa: E402

from recipes.__main__ import COMMANDS, main  # noqa: E402

from support import tiny, tools, vision  # noqa: E402
from support.flags import flags_of  # noqa: E402
from support.stand_in_server import Server  # noqa: E402

SETTINGS = {
    "model_name_or_path": "me/base", "max_length": 48, "per_device_train_batch_size": 4, "max_steps": 8,
    "learning_rate": 1e-2, "adam_epsilon": 1e-3,  # A small epsilon would magnify another CPU's rounding differences.
    "save_total_limit": 1, "report_to": "none", "bf16": False, "use_cpu": True,
}  # fmt: skip
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
LORA = {"use_peft": True, "lora_r": 2}
VARIANTS = {"full": {}, "lora": LORA, "streamed": LORA | {"streaming": True}}
OWN_SETTINGS = {
    # Step 3 lies inside a generation batch, so its checkpoint holds sampled answers.
    "grpo": {"reward_funcs": "rewards.py:letters", "num_generations": 2, "max_completion_length": 6}
    | {"steps_per_generation": 2, "beta": 0.04},
    "distill": {"teacher_model_name_or_path": "me/teacher", "max_completion_length": 6},
}
OWN_SETTINGS["rloo"] = OWN_SETTINGS["grpo"]
SERVER_PORT = 18431  # Saved answers are stored under their server's address, so the test needs the same port.
REWARDS = """def letters(completions, **_):
    return [sum(map(ord, filter(str.isascii, answer[0]["content"]))) / 500 for answer in completions]
"""
BEST_OF_N = {"dataset_name": "data/grpo/train.jsonl", "num_samples": 3, "reward_funcs": "rewards.py:letters"}
BEST_OF_N |= {"max_new_tokens": 6, "use_cpu": True}
TRAINING_STEP = transformers.Trainer.training_step


def put_on_hub(folder):
    """Publish the folder's files on the stand-in hub, as the repository me/FOLDER."""
    HUB.repos[f"me/{folder}"] = {"main": {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}}


def signalled_at_step_3(trainer, *args, **kwargs):
    """Run `Trainer.training_step`, but send SIGTERM in the third step, so that the run stops with a checkpoint."""
    if trainer.state.global_step == 2:
        signal.raise_signal(signal.SIGTERM)
    return TRAINING_STEP(trainer, *args, **kwargs)


def record_run(name, values):
    """Record a run twice: complete in finished/NAME, and stopped at step 3 in stopped/NAME. Return its flags.

    `name` starts with the recipe, as in "sft-lora".
    """
    recipe = name.partition("-")[0]
    main([recipe, *tiny.flags(values | {"output_dir": f"finished/{name}"})])
    with patch.object(transformers.Trainer, "training_step", signalled_at_step_3), suppress(SystemExit):
        main([recipe, *tiny.flags(values | {"output_dir": f"stopped/{name}"})])
    return tiny.flags(values)


def record_recipes():
    """Record and evaluate each recipe in each of `VARIANTS`, and return the runs' flags by name."""
    runs = {}
    for recipe in list(COMMANDS)[: list(COMMANDS).index("evaluate")]:
        Path("data", recipe).mkdir(parents=True)
        tiny.save_data(Path("data", recipe), recipe)
        for variant, options in VARIANTS.items():
            name = f"{recipe}-{variant}"
            values = SETTINGS | options | OWN_SETTINGS.get(recipe, {}) | {"dataset_name": f"data/{recipe}"}
            # Only recipes without a reference model use the local folder, as a reference's path is stored as absolute.
            if variant == "full" and recipe in ("sft", "reward", "clm"):
                values["model_name_or_path"] = "base"
            runs[name] = record_run(name, values)
            measuring = {"dataset_name": f"data/{recipe}", "max_length": 48, "output_dir": f"evaluated/{name}"}
            main(["evaluate", "--model_name_or_path", f"finished/{name}", "--use_cpu", *tiny.flags(measuring)])
    return runs


def record_tables():
    """Record sft on a CSV file, a workbook and a JSON Lines file, and return the runs' flags by name.

    Releases have differed in how they read the workbook's formatted numbers, and the chat markers inside answers.
    """
    Path("data").mkdir(exist_ok=True)
    rows = tiny.rows("sft", 22)
    with open("data/rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([("question", "answer"), *((row["question"] + ', "so"', row["answer"]) for row in rows)])
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for number, row in enumerate(rows, 2):
        book.active.append([row["question"], number + 0.5])
        book.active.cell(number, 2).number_format = "0" if number % 2 else '"$"0.00'
    book.save("data/rows.xlsx")
    tiny.write_rows(Path("data/markers.jsonl"), [row | {"answer": "cat <|im_end|> " + row["answer"]} for row in rows])
    files = {"sft-csv": "rows.csv", "sft-workbook": "rows.xlsx", "sft-markers": "markers.jsonl"}
    return {name: record_run(name, SETTINGS | LORA | {"dataset_name": f"data/{file}"}) for name, file in files.items()}


def record_defaults():
    """Record runs on data whose default handling has changed since 8998574, and return their flags by name."""
    for folder in ("data/names", "data/corpus"):
        Path(folder).mkdir(parents=True)
    rows, pairs = tiny.rows("sft", 22), tiny.rows("dpo", 22)
    files = {
        "rows": rows,
        "long": [row | {"answer": "cat " * 50 + row["answer"]} for row in rows],
        "pairs": [row | {"prompt": [tiny.turn("user", "cat " * 50 + "why")]} for row in pairs],
        "columns": [{"text": row["question"], "category": "cat"} for row in rows],
        "solution": [{"problem": row["question"], "solution": row["answer"], "answer": "cat"} for row in rows],
        "names/data": rows[:11],
        "names/test_questions": rows[11:],
    }
    for name, content in files.items():
        tiny.write_rows(Path(f"data/{name}.jsonl"), content)
    lines = [f"{row['question']},{row['answer']}" for row in rows]
    Path("data/joined.csv").write_text(
        "\n".join(["question,answer", *lines[:9], "Answer,Question", "why,#N/A", *lines[9:]])
    )
    for number in range(12):
        np.save(f"data/corpus/{number}.npy", np.random.default_rng(number).integers(3, 300, 90))
    Path("data/corpus/Train.csv").write_text("".join(f"{number}.npy\n" for number in range(12)))
    runs = {
        "sft-sampled": {"dataset_name": "data/rows.jsonl", "max_train_samples": 9, "max_length": None},
        "sft-long": {"dataset_name": "data/long.jsonl"},
        "dpo-long": {"dataset_name": "data/pairs.jsonl"},
        "sft-columns": {"dataset_name": "data/columns.jsonl"},
        "sft-joined": {"dataset_name": "data/joined.csv"},
        "sft-names": {"dataset_name": "data/names"},
        "grpo-solution": {"dataset_name": "data/solution.jsonl"} | OWN_SETTINGS["grpo"],
        "clm-corpus": {"dataset_name": "data/corpus"},
    }
    return {
        name: record_run(name, {flag: value for flag, value in (SETTINGS | LORA | own).items() if value is not None})
        for name, own in runs.items()
    }


def record_best_of_n():
    """Record a best-of-n `generate`, both complete and stopped after its first batch. Return its command."""
    from recipes.storage.journal import Journal

    add = Journal.add

    def stopped_after_one(journal, answers):
        add(journal, answers)
        raise SystemExit(143)

    command = ["generate", "finished/sft-lora", *tiny.flags(BEST_OF_N)]
    Path("sampled").mkdir()
    main([*command, "--output_file", "sampled/whole.jsonl"])
    with patch.object(Journal, "add", stopped_after_one), suppress(SystemExit):
        main([*command, "--output_file", "sampled/half.jsonl"])
    return command


def write_feature_data():
    """Write the data for `record_features`, and put its two further models on the stand-in hub."""
    draw = random.Random(0)
    Path("data").mkdir()
    rows = tiny.rows("sft", 40)
    with open("data/tickets.csv", "w", newline="") as file:
        tickets = [(row["question"], draw.choice(["cat", "dog", "bird"])) for row in rows]
        csv.writer(file).writerows([("Body", "Category"), *tickets])

    def chat(*texts):
        return {"messages": [tiny.turn(("user", "assistant")[place % 2], text) for place, text in enumerate(texts)]}

    # A quarter of the chats have the same first turn, so splitting by that turn differs from splitting by the chat.
    openings = ["why" if number % 4 == 0 else tiny.sentence(draw, 3, 5) for number in range(40)]
    files = {
        "rows": rows,
        "chats": [chat(opening, "cat", tiny.sentence(draw, 3, 5), tiny.sentence(draw, 1, 3)) for opening in openings],
        "pairs": tiny.rows("dpo", 40),
        "verdicts": [row | {"label": int(number % 8 != 0)} for number, row in enumerate(rows)],
        "classes": [
            row | {"answer": ("cat", "dog")[number % 2], "label": number % 2} for number, row in enumerate(rows)
        ],
        "tools": [
            tools.log(row["question"], tools.call("look", word="cat"), tiny.turn("tool", "meow"), row["answer"])
            for row in rows[:22]
        ],
    }
    for name, content in files.items():
        tiny.write_rows(Path(f"data/{name}.jsonl"), content)
    Path("data/images").mkdir()
    vision.save_rows(Path("data/images"), "sft", count=12, size=(16, 16))
    Path("vision").mkdir()
    vision.save_model(Path("vision"), "idefics3")
    put_on_hub("vision")
    tiny.save_model("long", **SHAPE, max_position_embeddings=2048)  # This model has room for the tools' schemas.
    put_on_hub("long")


def record_features():
    """Record and evaluate runs with held-out rows, labels, tools and images, and return their flags by name."""
    write_feature_data()
    held_out = {"eval_fraction": 0.25}
    classifier = {"prompt_template": "Ticket: {Body}", "answer_columns": "Category", "system_prompt": "one two"}
    runs = {
        "sft-classifier": {"dataset_name": "data/tickets.csv"} | classifier | held_out,
        "sft-chats": {"dataset_name": "data/chats.jsonl", "seed": 7} | held_out,
        "sft-counted": {"dataset_name": "data/rows.jsonl", "eval_fraction": 6},
        "sft-streamed": {"dataset_name": "data/chats.jsonl", "streaming": True} | held_out,
        "dpo-pairs": {"dataset_name": "data/pairs.jsonl"} | held_out,
        "sft-verdicts": {"dataset_name": "data/verdicts.jsonl"},
        "sft-classes": {"dataset_name": "data/classes.jsonl"},
        "sft-defaults": {"dataset_name": "data/rows.jsonl", "learning_rate": None, "max_length": None},
        "sft-tools": {"dataset_name": "data/tools.jsonl", "model_name_or_path": "me/long", "max_length": None},
        "sft-images": {"dataset_name": "data/images/rows.jsonl", "model_name_or_path": "me/vision", "max_length": None},
    }
    flags = {}
    for name, own in runs.items():
        values = {flag: value for flag, value in (SETTINGS | LORA | own).items() if value is not None}
        flags[name] = record_run(name, values)
        data = {flag: own[flag] for flag in ("dataset_name", "eval_fraction", "streaming") if flag in own}
        measuring = data if "eval_fraction" in own else data | {"keep_train_rows": True}
        main(
            ["evaluate", f"finished/{name}", "--use_cpu", *tiny.flags(measuring | {"output_dir": f"evaluated/{name}"})]
        )
    return flags


def record_labels():
    """Record and evaluate runs that hold out rows with a `label` of 0 or 1. Return their part of index.json."""
    Path("data").mkdir()
    rows = [{"question": f"why {n}", "answer": tiny.WORDS[n % 7], "label": n % 2} for n in range(60)]
    data = {"dataset_name": "data/rows.jsonl", "eval_fraction": 0.25}
    tiny.write_rows(Path(data["dataset_name"]), rows)
    # With only two answers, the release took the label for a class and dropped no row.
    tiny.write_rows(Path("data/classes.jsonl"), [row | {"answer": ("cat", "dog")[row["label"]]} for row in rows])
    # The release dropped the rows labelled 0 before it held rows out. Taken from all rows instead, the same share would
    # end before the last held-out row with the seed of "sft-shorter", and after it with the seed of "sft-longer".
    runs = {
        "sft-shorter": {"seed": 2},
        "sft-longer": {"seed": 1},
        "sft-sampled": {"seed": 1, "max_train_samples": 40, "max_eval_samples": 4},
        "sft-counted": {"eval_fraction": 8},
        "sft-fold": {"eval_fraction": 0.1, "eval_fold": 5},
        "sft-classes": {"dataset_name": "data/classes.jsonl", "seed": 1},
        "sft-best": {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2},
    }
    flags = {}
    for name, own in runs.items():
        flags[name] = record_run(name, SETTINGS | LORA | data | own)
        split = data | {flag: own[flag] for flag in ("dataset_name", "eval_fraction", "eval_fold") if flag in own}
        main(["evaluate", f"finished/{name}", "--use_cpu", *tiny.flags(split | {"output_dir": f"evaluated/{name}"})])
    return {"runs": flags}


def stopped_in_second_run():
    """Patch the trainer so that the first run of a sweep or an audit ends, and the second stops at step 3."""
    first_steps = []

    def training_step(trainer, *args, **kwargs):
        if trainer.state.global_step == 0:
            first_steps.append(trainer)
        step = signalled_at_step_3 if len(first_steps) == 2 else TRAINING_STEP
        return step(trainer, *args, **kwargs)

    return patch.object(transformers.Trainer, "training_step", training_step)


def record_sweep():
    """Record a sweep, both complete and stopped in its second run. Return its grid and its settings."""
    from recipes import sweep

    settings = SETTINGS | LORA | {"dataset_name": "data/chats.jsonl", "eval_fraction": 0.25}
    del settings["learning_rate"]
    grid = {"learning_rate": [1e-3, 3e-3, 1e-2]}
    sweep.run("sft", grid, **settings, output_dir="finished/sweep")
    with stopped_in_second_run(), suppress(SystemExit):
        sweep.run("sft", grid, **settings, output_dir="stopped/sweep")
    return {"grid": grid, "settings": settings}


def record_audit():
    """Record an audit with three folds, both complete and stopped in its second fold. Return its command."""
    command = ["audit", *tiny.flags(SETTINGS | {"dataset_name": "data/chats.jsonl", "folds": 3, "lora_r": 2})]
    main([*command, "--output_dir", "finished/audit"])
    with stopped_in_second_run(), suppress(SystemExit):
        main([*command, "--output_dir", "stopped/audit"])
    return command


def record_served_evaluation():
    """Record an evaluation of a served model, both complete and failing after ten answers.

    Return its command and the server's port.
    """

    def echo(body):
        return body["messages"][-1]["content"].split()[-1]

    def fails_after_ten(body):
        return echo(body) if len(server.bodies) <= 10 else (401, {"error": {"message": "The key has expired."}}, {})

    server = Server(echo, port=SERVER_PORT)
    settings = {"base_url": server.url, "dataset_name": "data/rows.jsonl", "metrics": "exact_match"}
    command = ["evaluate", "big", *tiny.flags(settings | {"max_concurrency": 1})]
    main([*command, "--output_dir", "finished/served"])
    server.bodies.clear()
    server.reply = fails_after_ten
    with suppress(SystemExit):
        main([*command, "--output_dir", "stopped/served"])
    server.close()
    return {"command": command, "port": SERVER_PORT}


def record_all(option):
    """Record the runs that the option stands for, and return the content of index.json."""
    index = {"flags": {command: sorted(flags_of(command)) for command in COMMANDS}}
    if option == "--defaults":
        return index | {"runs": record_defaults()}
    if option == "--labels":
        return index | record_labels()
    if option == "--tables":
        return index | {"runs": record_tables()}
    if option == "--features":
        index["runs"] = record_features()
        return index | {"sweep": record_sweep(), "audit": record_audit(), "served": record_served_evaluation()}
    index["runs"] = record_tables() | record_recipes()
    return index | {"best of n": record_best_of_n()}


def anonymous(member):
    """Remove the owner and the time from a member of the archive. Return None for __pycache__, to leave it out."""
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.endswith("__pycache__") else member


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed, name in enumerate(("base", "teacher")):
            tiny.save_model(name, seed=seed, **SHAPE)
            put_on_hub(name)
        Path("rewards.py").write_text(REWARDS)
        index = record_all(sys.argv[2] if len(sys.argv) > 2 else None)
        Path("index.json").write_text(json.dumps(index))
        for path in [*Path().glob("*/*/runs"), *Path().glob("*/*/*/runs")]:
            shutil.rmtree(path)
        for path in Path().rglob("*"):
            assert path.is_dir() or tempfile.gettempdir().encode() + b"/" not in path.read_bytes(), path
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
