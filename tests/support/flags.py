"""The flags that a command really accepts, hidden ones too."""

import argparse
from contextlib import suppress
from unittest.mock import patch

from recipes.__main__ import main


def flags_of(command):
    """Return the flags of the last parser that sees the command line. An earlier one looks only for data files."""
    parsers = []
    parse = argparse.ArgumentParser.parse_known_args

    def note_parser(parser, *args, **kwargs):
        parsers.append(parser)
        return parse(parser, *args, **kwargs)

    with patch.object(argparse.ArgumentParser, "parse_known_args", note_parser), suppress(SystemExit):
        main([command, "--anything"])
    return {flag for action in parsers[-1]._actions for flag in action.option_strings} - {"-h", "--help"}
