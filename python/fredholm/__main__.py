"""python -m fredholm check | bench"""

import argparse
import sys

from . import _check
from .bench import run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fredholm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare every native op with its twin on each device")
    bench = commands.add_parser("bench", help="time the ops against plain torch and any peers")
    run.add_arguments(bench)
    args = parser.parse_args()
    if args.command == "check":
        return _check.main()
    try:
        return run.main(args)
    except ValueError as error:
        bench.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
