"""`accelerate` against the real PhysicsNeMo, which `.ci/release` installs."""

import copy

import pytest
import torch

import fredholm as fh
from oracles import assert_close

pytestmark = pytest.mark.release
attention = pytest.importorskip("physicsnemo.nn.module.physics_attention")
Transolver = pytest.importorskip("physicsnemo.models.transolver").Transolver

SIZES = {"functional_dim": 2, "out_dim": 3, "embedding_dim": 3, "n_layers": 2, "n_hidden": 24}


def transolver(**options):
    model = Transolver(**SIZES, n_head=3, slice_num=7, use_te=False, **options).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def results(model):
    torch.manual_seed(1)
    like = next(model.parameters())
    inputs = [torch.randn(2, 90, width).to(like).requires_grad_() for width in (2, 3)]
    out = model(*inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), [*inputs, *model.parameters()])]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_outputs_and_gradients_stay(dropout, dtype):
    model = transolver(dropout=dropout).to(dtype)
    faster = fh.interop.accelerate(copy.deepcopy(model))
    with fh.record_paths() as taken:
        found = results(faster)
    assert taken.count(("pool", "native")) == 2
    for pair in zip(found, results(model), strict=True):
        assert_close(*pair, 1e-3 if dtype == torch.float32 else 1e-10)


def test_checkpoints_pass_both_ways(tmp_path):
    faster, path = fh.interop.accelerate(transolver().float()), str(tmp_path / "model.mdlus")
    faster.save(path)
    plain = Transolver.from_checkpoint(path)
    assert type(plain.blocks[0].Attn) is attention.PhysicsAttentionIrregularMesh
    assert_close(results(plain)[0], results(faster)[0], 1e-4)
    faster.load_state_dict(plain.state_dict())


def test_half_precision_and_autocast():
    model = transolver().float()
    faster, expected = fh.interop.accelerate(copy.deepcopy(model)), results(model)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(results(faster)[0].float(), expected, 0.1)
    assert_close(results(faster.bfloat16())[0].float(), expected, 0.1)


def test_a_hook_on_a_projection_runs():
    model = transolver()
    model.blocks[0].Attn.in_project_fx.register_forward_hook(lambda module, args, out: 2 * out)
    assert_close(results(fh.interop.accelerate(copy.deepcopy(model)))[0], results(model)[0], 1e-10)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"plus": True}, "shares are random"), ({"structured_shape": (9, 10)}, "StructuredMesh2D")],
)
def test_other_kinds_are_left_alone(options, reason):
    with pytest.warns(UserWarning, match=reason):
        fh.interop.accelerate(transolver(**options))


def test_a_version_that_computes_something_else_is_left_alone(monkeypatch):
    original = attention.PhysicsAttentionBase.forward
    monkeypatch.setattr(
        attention.PhysicsAttentionBase, "forward", lambda self, x: original(self, 2 * x)
    )
    with pytest.warns(UserWarning, match="something else"):
        fh.interop.accelerate(transolver())
