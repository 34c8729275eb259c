"""Teach a small model a fixed way to answer sums, on the sample that ships with the package. Takes sft's flags."""

import sys
from pathlib import Path

from recipes import sft

_SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset_name": str(Path(__file__).parent / "data" / "sample"),
    "output_dir": "outputs/demo",
    "overwrite_output_dir": "true",
    "use_peft": "true",
    "learning_rate": "1e-3",
    "num_train_epochs": "1",
    "per_device_train_batch_size": "6",
    "logging_steps": "2",
    "generate_during_eval": "true",
    "max_new_tokens": "40",
}


def main(argv: list[str] | None = None) -> None:
    flags = [word for name, value in _SETTINGS.items() for word in (f"--{name}", value)]
    sft.main([*flags, *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    main()
