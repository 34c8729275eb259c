"""The flags that the commands which run a model share: how to load it, and how to reach a served one.

This module imports no heavy library, so that --help is quick.
"""

from dataclasses import dataclass
from typing import Literal

from recipes.config.extra_body import EXTRA_BODY_HELP, check_extra_body
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

MODEL_REVISION_HELP = "The model's branch, tag or commit on the Hugging Face Hub."
TRUST_REMOTE_CODE_HELP = "Allow the Python code that comes with the model to run."
TEMPERATURE_HELP = "Sample answers at this temperature. The default, 0, means greedy decoding."
_DEFAULT_FIXED_BATCH_SIZE = 8


@dataclass
class InferenceArguments:
    model_revision: str | None = setting(None, MODEL_REVISION_HELP)
    dtype: Literal["bfloat16", "float16", "float32"] | None = setting(
        None, "The precision to compute in. By default, it is chosen automatically to suit the device and its memory."
    )
    attn_implementation: str | None = setting(
        None, "The attention implementation that transformers uses, such as sdpa or eager."
    )
    trust_remote_code: bool = setting(False, TRUST_REMOTE_CODE_HELP)
    use_cpu: bool = setting(False, "Run the model on the CPU, even if there is a GPU.")
    max_length: int | None = setting(
        None,
        "The most tokens in a row, by default the model's context length. A longer prompt gets no answer, and a longer "
        "answer that is only scored is truncated. Documents are split into blocks of this length: by default 1024, or "
        "the training's --max_length if that is greater.",
        "positive",
    )
    max_new_tokens: int = setting(256, "The maximum number of tokens in a generated answer (default: 256).", "positive")
    per_device_eval_batch_size: int | None = setting(
        None,
        "The number of rows in a forward pass. By default, it is chosen automatically to fit the memory, or is 8 when "
        "answers are sampled.",
    )
    seed: int = setting(
        42, "The random seed for sampling answers, for confidence intervals and for --eval_fraction (default: 42)."
    )

    @property
    def fixed_batch_size(self) -> int:
        """The batch size for work where it must not depend on the free memory.

        In half precision, a sampled answer depends on the other rows in its batch, so it would not be reproducible.
        """
        return self.per_device_eval_batch_size or _DEFAULT_FIXED_BATCH_SIZE


@dataclass
class LabelArguments:
    choices: list[str] | None = setting(
        None,
        "Restrict each answer to these labels, and report its probability. Give two or more labels, a .txt file with "
        "one on each line, or the run folder of a classifier. By default, a classifier uses its own labels.",
    )
    min_probability: float | None = setting(
        None, "Leave a row unlabelled if its likeliest label has a lower probability than this, such as 0.8."
    )

    def __post_init__(self) -> None:
        if self.min_probability is not None and not 0 <= self.min_probability <= 1:
            raise Refusal(f"--min_probability must be between 0 and 1, such as 0.8, but is {self.min_probability:g}.")


@dataclass
class ServerArguments:
    base_url: str | None = setting(
        None, "The URL of an OpenAI-compatible server that hosts the model, such as http://127.0.0.1:8080/v1."
    )
    api_key_env: str | None = setting(None, "The name of the environment variable that holds the server's API key.")
    extra_body: dict | None = setting(None, EXTRA_BODY_HELP)
    max_concurrency: int = setting(
        8, "The maximum number of simultaneous requests to a served model or to a judge (default: 8).", "positive"
    )

    def __post_init__(self) -> None:
        if self.api_key_env and not self.base_url:
            raise Refusal("--api_key_env has no effect without --base_url. Add --base_url, or remove --api_key_env.")
        check_extra_body(self.extra_body)
