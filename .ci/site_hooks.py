"""For MkDocs: the README as the first page, and formulas without scripts."""

import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

README = Path(__file__).parents[1] / "README.md"


def on_files(files: Files, config: Any) -> None:
    text = README.read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    def rendered(block: re.Match[str]) -> str:
        return f"<div>{convert(block[1], display='block')}</div>"

    return re.sub(r"```math\n(.*?)\n```", rendered, markdown, flags=re.DOTALL)
