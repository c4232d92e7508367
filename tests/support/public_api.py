"""Writes the API reference: python tests/support/public_api.py > docs/api.md"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

import fredholm as fh

MODULES = {
    "fh": (fh, "Domains, ops and solvers"),
    "fh.bases": (fh.bases, "Bases"),
    "fh.kernels": (fh.kernels, "Kernels"),
    "fh.nn": (fh.nn, "Layers and models"),
    "fh.interop": (fh.interop, "Other libraries"),
}
OPENING = """# API reference

The names on this page are public, and later versions keep them. All others may change. The page is
[made from the docstrings](testing.md#the-manual), so `help(fh.solve)` shows the same text."""


def public(prefix: str) -> dict[str, Any]:
    """The functions and classes of one module, with its base class first."""
    module, _ = MODULES[prefix]
    names = sorted(module.__all__, key=lambda name: (name not in ("Basis", "Kernel"), name.lower()))
    things = {name: getattr(module, name) for name in names}
    return {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}


def members(thing: Any) -> Iterator[tuple[str, Any]]:
    """The methods and properties of a class, except those of torch."""
    owners = [k for k in getattr(thing, "__mro__", ()) if k.__module__.startswith("fredholm")]
    names = {name for kind in owners for name in vars(kind) if name[0] != "_"}
    for name in sorted(names - {"extra_repr"}):
        if callable(value := getattr(thing, name)) or isinstance(value, property):
            yield name, value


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


def paragraphs(thing: Any) -> Iterator[str]:
    """Its docstring in Markdown. One that torch gives every `forward` is left out."""
    text = inspect.getdoc(thing) or ""
    if text == inspect.getdoc(torch.nn.Module.forward):
        return
    for block in filter(None, text.split("\n\n")):
        title, _, rest = block.partition("\n")
        if block.startswith(">>> "):
            yield f"```pycon\n{block}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=    \S)", rest))
            yield "\n".join(f"- `{names.strip()}`: {prose(about)}" for names, about in entries)
        elif block.startswith("- "):
            yield "\n".join(map(prose, re.split(r"\n(?=- )", block)))
        elif block.startswith("    "):
            yield f"```\n{textwrap.dedent(block)}\n```"
        else:
            yield prose(block)


def prose(text: str) -> str:
    """On one line, with the signs that Markdown would read escaped outside code."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = (re.sub(r"[*\[]", r"\\\g<0>", part).replace("<", "&lt;") for part in parts[::2])
    return "`".join(parts)


def page() -> str:
    blocks, described = [OPENING], {}
    for prefix, (_, title) in MODULES.items():
        blocks.append(f"## {title}")
        for name, thing in public(prefix).items():
            blocks += [f"### {name}", f"`{call(f'{prefix}.{name}', thing)}`", *paragraphs(thing)]
            shared: dict[str, list[str]] = {}
            for member, value in members(thing):
                first, *rest = [*paragraphs(value)] or [""]
                entry = (f"**`.{call(member, value)}`** {first}".rstrip(), *rest)
                if first and (owner := described.setdefault(entry, name)) != name:
                    shared.setdefault(owner, []).append(f"`{member}`")
                else:
                    blocks += entry
            for owner, names in shared.items():
                blocks.append(f"As in [{owner}](#{owner.lower()}): {', '.join(names)}.")
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(page())
