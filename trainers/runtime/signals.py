"""The signals that ask a command to stop: Ctrl-C, `kill`, and the warning that Slurm sends before a time limit."""

import signal

# Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
