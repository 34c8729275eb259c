"""Parts for a command of your own. `audit`, `sweep` and `synthesize` use only these and the other public names."""

from typing import TYPE_CHECKING

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.command import Command, answer_without_imports, command
from recipes.config.commands import RECIPES
from recipes.config.flags import parse_flags
from recipes.config.given import given_settings
from recipes.config.values import setting
from recipes.core.recipe import Recipe
from recipes.inference.json_data import as_json_data
from recipes.inference.settings import InferenceArguments, ServerArguments
from recipes.storage.journal import Journal, open_journal
from recipes.storage.outputs import csv_lines
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import gist, notice, printable, say, table
from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from recipes.data.copies.copying import DataCopy
    from recipes.data.listing import ListedRow, read_rows, unread_documents
    from recipes.data.prompt_identity import comparable_text
    from recipes.evaluation.paired_runs import paired_interval
    from recipes.inference.model import Model
    from recipes.task.run_map import with_map_flag

__all__ = [
    "RECIPES",
    "Command",
    "DataArguments",
    "DataCopy",
    "InferenceArguments",
    "Journal",
    "ListedRow",
    "Model",
    "Recipe",
    "ServerArguments",
    "WrittenFiles",
    "answer_without_imports",
    "as_json_data",
    "command",
    "comparable_text",
    "csv_lines",
    "gist",
    "given_settings",
    "notice",
    "open_journal",
    "paired_interval",
    "parse_flags",
    "printable",
    "read_rows",
    "say",
    "setting",
    "size_to_hold_out",
    "table",
    "unread_documents",
    "with_map_flag",
]

__getattr__ = import_on_first_use(
    {
        "DataCopy": "recipes.data.copies.copying:DataCopy",
        "ListedRow": "recipes.data.listing:ListedRow",
        "Model": "recipes.inference.model:Model",
        "comparable_text": "recipes.data.prompt_identity:comparable_text",
        "paired_interval": "recipes.evaluation.paired_runs:paired_interval",
        "read_rows": "recipes.data.listing:read_rows",
        "unread_documents": "recipes.data.listing:unread_documents",
        "with_map_flag": "recipes.task.run_map:with_map_flag",
    }
)
