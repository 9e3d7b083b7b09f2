"""The `chunked-attn` command."""

import argparse
from collections.abc import Callable, Sequence

from .. import __version__, _limits
from . import check, explain
from .output import tolerant_output


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text}")
        return int(text)

    return integer


@tolerant_output()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="chunked-attn", description="Chunk-parallel linear and log-linear attention."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    checker = commands.add_parser("check", help="compare every operator on this machine with the reference")
    checker.add_argument(
        "--backend", choices=("torch", "triton"), help="check only this back end, and fail if it cannot run"
    )

    explainer = commands.add_parser("explain", help="show a worked example, its cost and the Fenwick levels")
    explainer.add_argument("--chunk-size", type=_integer(1, 2**30), default=2, help="default: 2")
    explainer.add_argument(
        "--position",
        type=_integer(0, 2**62),
        help="show this token's Fenwick buckets and the level mask instead",
    )
    explainer.add_argument(
        "--levels",
        type=_integer(1, _limits.MAX_LEVELS),
        default=_limits.MAX_LEVELS,
        help="the number of levels, for --position (default: %(default)s)",
    )

    args = parser.parse_args(argv)
    if args.command == "check":
        return check.run(args.backend)
    if args.position is None:
        explain.worked_example(args.chunk_size)
    else:
        explain.buckets(args.position, args.levels)
    return 0
