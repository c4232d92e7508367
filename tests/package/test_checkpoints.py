"""Checkpoints of every model, which each later version must load to the same outputs.

Never rewrite a file in checkpoints/. Add one, which holds the new models and any that you name
because their format has changed:

    PYTHONPATH=tests/support python tests/package/test_checkpoints.py FILE [MODEL ...]
"""

import inspect
import sys
from pathlib import Path

import pytest
import torch

import fredholm as fh
from models import ELSEWHERE, FINER, MODELS, call, constructed, inputs, trained

FOLDER = Path(__file__).parents[1] / "checkpoints"
SAVED = {
    f"{path.stem}-{name}": (name, entry)
    for path in sorted(FOLDER.glob("*.pt"))
    for name, entry in torch.load(path, weights_only=True).items()
}


def run(name, model, u):
    if name in ELSEWHERE:
        domain = ELSEWHERE[name][0]
        return model(u, domain.to(u.device) if isinstance(domain, fh.Points) else domain)
    return model.inverse(u, FINER) if name == "atlas" else call(model, u)


@pytest.mark.parametrize("key", SAVED)
def test_a_checkpoint_gives_its_outputs(key, where):
    name, entry = SAVED[key]
    model = constructed(name)
    model.load_state_dict(entry["state"])
    out = run(name, model.to(where), entry["input"].to(where)).cpu()
    tolerance = 1e-2 if name == "shared_basis" else 1e-4  # it interpolates between stored points
    assert (out - entry["output"]).norm() < tolerance * entry["output"].norm()


@pytest.mark.parametrize("key", [key for key in SAVED if key.startswith("0.1-")])
def test_a_mean_of_two_checkpoints_of_the_first_format_loads(key):
    name, entry = SAVED[key]
    model = constructed(name)
    model.load_state_dict({key: (t + t) / 2 for key, t in entry["state"].items()})
    out = run(name, model, entry["input"])
    assert (out - entry["output"]).norm() < 1e-4 * entry["output"].norm()


def test_every_model_has_a_checkpoint_with_its_present_keys():
    saved = {(name, *sorted(entry["state"])) for name, entry in SAVED.values()}
    assert [
        n for n in MODELS | ELSEWHERE if (n, *sorted(trained(n).state_dict())) not in saved
    ] == []


def test_the_list_of_models_has_every_public_class():
    kinds = {type(part) for name in MODELS for part in constructed(name).modules()}
    public = {kind for _, kind in inspect.getmembers(fh.nn, inspect.isclass)}
    assert public - kinds == {fh.nn.Posterior}  # a result, which has no state_dict


if __name__ == "__main__":
    entries = {}
    for name in sorted(
        {*MODELS, *ELSEWHERE} - {name for name, _ in SAVED.values()} | {*sys.argv[2:]}
    ):
        torch.manual_seed(1)
        model = trained(name)
        u = torch.randn(2, 2, *ELSEWHERE[name][0].shape) if name in ELSEWHERE else inputs(2)
        with torch.no_grad():
            entries[name] = {"state": model.state_dict(), "input": u, "output": run(name, model, u)}
    with (FOLDER / f"{sys.argv[1]}.pt").open("xb") as file:
        torch.save(entries, file)
