"""python -m fredholm check | bench"""

import argparse
import sys

from . import _check
from .bench import run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fredholm")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="compare every op with its twin on each device")
    check.add_argument("--quick", action="store_true", help="hold a card's trials at tiny sizes")
    bench = commands.add_parser("bench", help="time the ops against plain torch and any peers")
    run.add_arguments(bench)
    args = parser.parse_args()
    if args.command == "check":
        return _check.main(is_quick=args.quick)
    try:
        return run.main(args)
    except ValueError as error:
        bench.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
