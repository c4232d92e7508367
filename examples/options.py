"""The command line that the examples share."""

import argparse
from pathlib import Path

import torch


def parse(parser: argparse.ArgumentParser, picture: str | None = None) -> argparse.Namespace:
    """Adds --device, and --picture with that default."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    if picture is not None:
        parser.add_argument("--picture", type=Path, default=Path(picture))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU. Run `python -m fredholm check`.")
    if picture is not None and (
        not args.picture.parent.is_dir() or args.picture.suffix not in (".png", ".svg", ".pdf")
    ):
        parser.error(
            f"--picture is {args.picture}. Name a png, svg or pdf in a folder that exists."
        )
    return args


def count(text: str) -> int:
    """The type of an option that must be at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}; use at least 1.")
    return int(text)
