"""The package beside a torch that lacks one of the private names that it uses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import without_private_names
from fredholm import _torch_private

SOURCE = Path(__file__).parents[2] / "python" / "fredholm"
PRIVATE = re.compile(
    r"\b(torch|forward_ad|Tensor)[\w.]*\._[A-Za-z]|from torch[\w.]* import _|\._orig_mod"
    r"|(?<!self)\._(parameters|buffers|modules|version|\w+_hooks)\b"
)


def test_this_torch_has_them_all():
    assert _torch_private.missing == [] and _torch_private.HAS_FUSED_OPS


def test_no_other_file_uses_one():
    files = [path for path in SOURCE.rglob("*.py") if PRIVATE.search(path.read_text("utf-8"))]
    assert files == [SOURCE / "_torch_private.py"]


@pytest.mark.slow
def test_without_each_there_is_one_warning_and_results_stay_right():
    command = [sys.executable, without_private_names.__file__, *_torch_private.names]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == _torch_private.names, result.stderr
