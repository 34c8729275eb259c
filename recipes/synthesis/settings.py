"""The flags of `recipes synthesize`."""

from dataclasses import dataclass
from typing import Literal

from recipes.toolkit import InferenceArguments, setting
from trainers import Refusal


@dataclass
class SynthesizeArguments:
    model_name_or_path: str = setting(
        "", "The model that writes the questions: a hub id, a folder, or the name of a model at --base_url."
    )
    output_dir: str = setting(
        "outputs/synthesized", "The folder for train.jsonl and test.jsonl (default: outputs/synthesized)."
    )
    passage_length: int = setting(1000, "The most characters in a passage (default: 1000).", "positive")
    questions_per_passage: int = setting(15, "The most questions about one passage (default: 15).", "positive")
    train_wordings: int = setting(6, "The wordings of each question for train.jsonl (default: 6).", "positive")
    test_wordings: int = setting(2, "The other wordings of each question for test.jsonl (default: 2).", "positive")
    dry_run: bool = setting(False, "Show the number of requests and a prompt, without asking the model anything.")


@dataclass
class DocumentArguments:
    """The settings that are passed on to `read_rows`."""

    dataset_name: str | None = setting(
        None, "The documents: a file, a folder, a glob pattern or a dataset id on the hub."
    )
    columns: dict | None = setting(None, "The column that has a table's documents, if it isn't `text`: text=body.")
    map: str | None = setting(
        None,
        'Your own function, as FILE.py:FUNCTION, that turns each row into {"text": ...}, a list of those, or None.',
    )
    encoding: str | None = setting(None, "The encoding of text files that aren't UTF-8, such as cp1251.")
    txt_rows: Literal["lines", "files"] = setting(
        "files", "Whether each whole .txt file is a document (files), or each of its lines is one (lines)."
    )
    skip_bad_rows: bool = setting(False, "Skip and count documents that can't be read, instead of stopping.")

    def __post_init__(self) -> None:
        if not self.dataset_name:
            raise Refusal("No documents were given. Name a file or a folder with --dataset_name.")


@dataclass
class WriterArguments(InferenceArguments):
    """The settings that are passed on to `recipes.load`."""

    max_new_tokens: int = setting(
        2048, "The most tokens in one reply, including any reasoning (default: 2048).", "positive"
    )
    seed: int = setting(42, "The random seed that chooses the wordings for test.jsonl (default: 42).")
    chat_template: str = setting("auto", "The chat template for a local model that has none, such as chatml.")
    chat_template_kwargs: dict | None = setting(
        None, 'Arguments for the chat template, such as {"enable_thinking": false}.'
    )
