"""python -m fredholm check | bench"""

import argparse
import sys

from . import _check
from .bench import run

_COMMANDS = {
    "check": (_check, "compare every op with its twin on each device"),
    "bench": (run, "time the ops against plain torch and any peers"),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fredholm")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, purpose) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=purpose))
    args = parser.parse_args()
    try:
        return _COMMANDS[args.command][0].main(args)
    except ValueError as error:
        commands.choices[args.command].error(str(error))


if __name__ == "__main__":
    sys.exit(main())
