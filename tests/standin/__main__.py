"""Runs Python, or any command after --exec, in an environment that has the stand-in device."""

import os
import sys
from pathlib import Path

arguments = sys.argv[1:]
if arguments in ([], ["--exec"], ["-h"], ["--help"]):
    sys.exit("usage: python tests/standin (SCRIPT | -m MODULE | -c CODE | --exec COMMAND) [ARGS]")
command = arguments[1:] if arguments[0] == "--exec" else [sys.executable, *arguments]
folders = [str(Path(__file__).resolve().parent / "site"), os.environ.get("PYTHONPATH")]
os.execvpe(
    command[0], command, {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
)
