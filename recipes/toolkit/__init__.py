"""Parts for a command of your own. `sweep` and `audit` are written with only these and the other public names."""

from typing import TYPE_CHECKING

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.command import answer_without_imports, command
from recipes.config.commands import RECIPES
from recipes.config.flags import parse_flags
from recipes.config.given import given_settings
from recipes.core.recipe import Recipe
from recipes.storage.outputs import csv_lines
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import gist, notice, printable, say, table
from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from recipes.data.copies.copying import DataCopy
    from recipes.data.listing import ListedRow, read_rows
    from recipes.evaluation.paired_runs import paired_interval

__all__ = [
    "RECIPES",
    "DataArguments",
    "DataCopy",
    "ListedRow",
    "Recipe",
    "WrittenFiles",
    "answer_without_imports",
    "command",
    "csv_lines",
    "gist",
    "given_settings",
    "notice",
    "paired_interval",
    "parse_flags",
    "printable",
    "read_rows",
    "say",
    "size_to_hold_out",
    "table",
]

__getattr__ = import_on_first_use(
    {
        "DataCopy": "recipes.data.copies.copying:DataCopy",
        "ListedRow": "recipes.data.listing:ListedRow",
        "paired_interval": "recipes.evaluation.paired_runs:paired_interval",
        "read_rows": "recipes.data.listing:read_rows",
    }
)
