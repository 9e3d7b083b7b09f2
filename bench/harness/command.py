"""How every command starts and ends."""

import argparse
from collections.abc import Callable, Sequence

from chunked_attn._cli.output import tolerant_output

from . import interrupts, processes
from .results import Refused

INTERRUPTED = 130


def run_command(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None = None,
    interrupted: str = "Interrupted.",
) -> int:
    """The exit status of `action` on the parsed arguments. However it ends, no worker is left."""
    try:
        with tolerant_output(), interrupts.raised():
            try:
                return action(parser.parse_args(argv))
            finally:
                processes.end_workers()
    except KeyboardInterrupt:
        parser.exit(INTERRUPTED, f"{interrupted}\n")
    except (Refused, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
