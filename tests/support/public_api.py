"""Lists the public names: python tests/support/public_api.py > tests/public_api.txt"""

import inspect
from collections.abc import Iterator
from typing import Any

import fredholm as fh

MODULES = {
    "fh": fh,
    "fh.bases": fh.bases,
    "fh.kernels": fh.kernels,
    "fh.nn": fh.nn,
    "fh.interop": fh.interop,
}


def public() -> Iterator[tuple[str, Any]]:
    """Every public function and class, each class followed by its methods and properties."""
    for prefix, module in MODULES.items():
        for name in module.__all__:
            if inspect.ismodule(thing := getattr(module, name)):
                continue
            yield f"{prefix}.{name}", thing
            owners = [
                kind
                for kind in getattr(thing, "__mro__", ())
                if kind.__module__.startswith("fredholm")
            ]
            members = {member for kind in owners for member in vars(kind) if member[0] != "_"}
            for member in sorted(members - {"extra_repr"}):
                if callable(value := getattr(thing, member)) or isinstance(value, property):
                    yield f"{prefix}.{name}.{member}", value


def parameters(thing: Any) -> list[inspect.Parameter] | None:
    """None for a property, and for a class that users do not build."""
    if thing in (fh.Certificate, fh.Neighbors, fh.Solution):
        return None
    if inspect.isclass(thing):
        thing = thing.__init__
        if not inspect.isfunction(thing) or thing.__module__.startswith("torch"):
            return None
    if isinstance(thing, property):
        return None
    found = inspect.signature(thing).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name != "self"]


def call(name: str, thing: Any) -> str:
    found = parameters(thing)
    return name if found is None else f"{name}{inspect.Signature(found)}"


def signatures() -> list[str]:
    return [call(name, thing) for name, thing in public()]


if __name__ == "__main__":
    print(*signatures(), sep="\n")
