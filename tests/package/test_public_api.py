"""public_api.txt lists the public names and signatures, so that a change to them shows."""

from pathlib import Path

import pytest

import public_api

PINNED = (Path(__file__).parents[1] / "public_api.txt").read_text("utf-8").splitlines()


def test_names_and_signatures_are_the_pinned_ones():
    assert public_api.signatures() == PINNED


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Solution", "value residual converged steps failure"),
        ("Certificate", "verdict lower upper reason witness surjective scope"),
    ],
)
def test_results_keep_their_fields(name, attributes):
    fields = dict(public_api.public())[f"fh.{name}"].__dataclass_fields__
    assert set(attributes.split()) <= fields.keys()
