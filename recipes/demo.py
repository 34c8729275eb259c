"""Fine-tune a small model on the bundled sample, which teaches it a fixed way to answer sums. It takes sft's flags."""

import sys
from pathlib import Path

from recipes import sft

SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset_name": Path(__file__).parent / "data" / "sample",
    "output_dir": "outputs/demo",
    "overwrite_output_dir": True,
    "use_peft": True,
    "learning_rate": 1e-3,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 6,
    "logging_steps": 2,
    "generate_during_eval": True,
    "max_new_tokens": 40,
}


def main(argv: list[str] | None = None) -> None:
    """Run `recipes sft` with the demo's settings, which the flags in `argv` override."""
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    sft.main([*flags, *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    main()
