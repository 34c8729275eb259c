"""Store what a release writes, for `test_released.py`. Run it once for each format version, with that release's code:

    PYTHONPATH=RELEASE_CHECKOUT:tests python tests/released/record.py tests/released/version1.tar.xz

For version 1, take `tests` from the commit that added the archive. Models and data are
 named by relative paths or on the stand-in hub, so the files need no editing to work elsewhere.
"""

import json
import os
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

import transformers  # noqa: E402

from recipes.__main__ import COMMANDS, main  # noqa: E402

from support import tiny  # noqa: E402
from support.flags import flags_of  # noqa: E402

SETTINGS = {
    "model_name_or_path": "me/base", "max_length": 48, "per_device_train_batch_size": 4, "max_steps": 8,
    "learning_rate": 1e-2, "adam_epsilon": 1e-3,  # a small epsilon would blow up the rounding of another CPU
    "save_total_limit": 1, "report_to": "none", "bf16": False, "use_cpu": True,
}  # fmt: skip
VARIANTS = {"full": {}, "lora": {"use_peft": True, "lora_r": 2}, "streamed": {"use_peft": True, "streaming": True}}
TRAINING_STEP = transformers.Trainer.training_step


def signalled_at_step_3(trainer, *args, **kwargs):
    if trainer.state.global_step == 2:
        signal.raise_signal(signal.SIGTERM)
    return TRAINING_STEP(trainer, *args, **kwargs)


def record_run(recipe, variant):
    name = f"{recipe}-{variant}"
    values = SETTINGS | VARIANTS[variant] | {"dataset_name": f"data/{recipe}"}
    if variant == "full" and recipe != "dpo":  # a local reference or base would be recorded by its absolute path
        values["model_name_or_path"] = "base"
    main([recipe, *tiny.flags(values | {"output_dir": f"finished/{name}"})])
    with patch.object(transformers.Trainer, "training_step", signalled_at_step_3), suppress(SystemExit):
        main([recipe, *tiny.flags(values | {"output_dir": f"stopped/{name}"})])
    measuring = {"dataset_name": f"data/{recipe}", "max_length": 48, "output_dir": f"evaluated/{name}", "use_cpu": True}
    main(["evaluate", "--model_name_or_path", f"finished/{name}", *tiny.flags(measuring)])
    return name, tiny.flags(values)


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tiny.save_model("base", hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
        HUB.repos["me/base"] = {"main": {path.name: path.read_bytes() for path in sorted(Path("base").iterdir())}}
        recipes = list(COMMANDS)[: list(COMMANDS).index("evaluate")]
        for recipe in recipes:
            Path("data", recipe).mkdir(parents=True)
            tiny.save_data(Path("data", recipe), recipe)
        runs = dict(record_run(recipe, variant) for recipe in recipes for variant in VARIANTS)
        flags = {command: sorted(flags_of(command)) for command in COMMANDS}
        Path("index.json").write_text(json.dumps({"runs": runs, "flags": flags}))
        for path in Path().glob("*/*/runs"):
            shutil.rmtree(path)
        for path in Path().rglob("*"):
            assert path.is_dir() or tempfile.gettempdir().encode() + b"/" not in path.read_bytes(), path
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
