"""The flags that a command really accepts, hidden ones too."""

import argparse
from contextlib import suppress
from unittest.mock import patch

from recipes.__main__ import main


def flags_of(command):
    found = set()

    def note_flags(parser, *_, **__):
        found.update(flag for action in parser._actions for flag in action.option_strings)
        raise SystemExit(0)

    with patch.object(argparse.ArgumentParser, "parse_known_args", note_flags), suppress(SystemExit):
        main([command, "--anything"])
    return found - {"-h", "--help"}
