"""With this folder on PYTHONPATH, every Python process that imports torch has the stand-in."""

import importlib.machinery
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]


class AfterImport:
    """Calls `action(module)` once the module of that name has been imported."""

    def __init__(self, name, action):
        self.name, self.action = name, action

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                self.action(module)

            spec.loader.exec_module = exec_module
        return spec


def standin():
    if str(TESTS) not in sys.path:
        sys.path.append(str(TESTS))
    return importlib.import_module("standin")


sys.meta_path[:0] = [
    AfterImport("torch", lambda torch: standin().activate()),
    AfterImport("fredholm._C", lambda module: standin().native.route(module)),
    AfterImport(
        "fredholm.ops.formula.cuda", lambda module: standin().native.route_generated(module)
    ),
]
