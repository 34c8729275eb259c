"""The trainer's config of the clm recipe, which uses transformers' `Trainer` and so has no config of TRL's."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from recipes.config.values import setting


@dataclass
class CLMConfig(TrainingArguments):
    """`TrainingArguments`, with the settings that TRL's configs add, under the same names."""

    max_length: int | None = setting(1024, "The number of tokens in each block that the documents are cut into.")
    trust_remote_code: bool = setting(False, "Allow running the Python code that comes with the model.")
    model_init_kwargs: dict[str, Any] | str | None = setting(None, "Further arguments for `from_pretrained`, as JSON.")
    dataset_text_field: str = setting("text", "The column that contains the documents' text.")
    dataset_num_proc: int | None = setting(None, "The number of processes that tokenise the data.")
    shuffle_dataset: bool = setting(False, "Shuffle the blocks once before training, in addition to each epoch.")
    eos_token: str | None = setting(None, "The token that ends each document. The default is the tokenizer's.")
    pad_token: str | None = setting(None, "The padding token. The default is the tokenizer's.")
