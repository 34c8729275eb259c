"""For a command of your own. `sweep` and `audit` use these names and the other public ones, and nothing else."""

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.command import command
from recipes.config.commands import RECIPES
from recipes.config.flags import parse_flags
from recipes.config.given import given_settings
from recipes.data.listing import ListedRow, read_rows
from recipes.evaluation.paired_runs import paired_interval
from recipes.storage.outputs import csv_lines
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import gist, notice, printable, say, table

__all__ = [
    "RECIPES",
    "DataArguments",
    "ListedRow",
    "WrittenFiles",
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
