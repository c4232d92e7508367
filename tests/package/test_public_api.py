"""The API reference lists the public names and signatures, so that a change to them shows."""

from pathlib import Path

import pytest

import public_api


def test_the_reference_is_current():
    written = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    assert public_api.page().splitlines() == written.splitlines()


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Solution", "value residual converged steps failure"),
        ("Certificate", "verdict lower upper reason witness surjective scope"),
    ],
)
def test_results_keep_their_fields(name, attributes):
    fields = public_api.public("fh")[name].__dataclass_fields__
    assert set(attributes.split()) <= fields.keys()
