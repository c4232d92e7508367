"""Whole models of neuraloperator after `accelerate`."""

import copy
import warnings

import pytest
import torch
from neuralop.layers.channel_mlp import ChannelMLP
from neuralop.layers.fno_block import FNOBlocks
from neuralop.models import FNO, TFNO, UNO
from torch import nn
from torch.nn.utils import prune

import fredholm as fh
from fredholm.interop import accelerate
from oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*installed neuraloperator.*reproduces")


@pytest.fixture(autouse=True)
def _exact_convolutions():
    """On a card, those of the original would round to TF32."""
    setting = torch.backends.cudnn.conv
    previous, setting.fp32_precision = setting.fp32_precision, "ieee"
    yield
    setting.fp32_precision = previous


def stirred(model):
    """Gates start at 1, where they would hide a mix-up with the identity."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def fused_layers(ours, theirs, x, **options):
    """Also compares the outputs and all gradients."""
    x = x.clone().requires_grad_()
    with fh.record_paths() as taken:
        out = ours(x, **options)
    expected = theirs(x, **options)
    assert out.dtype == expected.dtype
    assert_close(out, expected)
    cotangent = torch.randn_like(out)
    found, wanted = (
        torch.autograd.grad(y, [x, *model.parameters()], cotangent, materialize_grads=True)
        for y, model in ((out, ours), (expected, theirs))
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, 2e-4)
    ops = [op for op, _ in taken]
    return ops.count("layer") + 2 * ops.count("block")  # a card runs a block as two layers


def pair(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return accelerate(copy.deepcopy(stirred(model))), model


def uno(axes):
    return UNO(
        2,
        1,
        4,
        lifting_channels=6,
        projection_channels=6,
        n_layers=3,
        uno_out_channels=[4, 6, 4],
        uno_n_modes=[[4] * axes] * 3,
        uno_scalings=[[scale] * axes for scale in (1, 0.5, 2)],
        channel_mlp_skip="linear",
    )


@pytest.mark.parametrize("grid", [(16,), (12, 16), (8, 12, 8)], ids=str)
@pytest.mark.parametrize("name", ["FNO", "TFNO", "UNO"])
def test_each_model_is_fused_throughout(name, grid, where):
    kind = {"FNO": FNO, "TFNO": TFNO}.get(name)
    model = uno(len(grid)) if kind is None else kind([4] * len(grid), 2, 1, 6, n_layers=3)
    ours, theirs = pair(model.to(where))
    x = torch.randn(2, 2, *grid, device=where)
    assert fused_layers(ours, theirs, x) == 6
    with fh.record_paths() as taken:
        ours(x)
    assert [op for op, _ in taken].count("mlp") == (2 if where == "cpu" else 5)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"preactivation": True}, 4),
        ({"use_channel_mlp": False}, 2),
        ({"use_channel_mlp": False, "preactivation": True}, 2),
        ({"fno_skip": "soft-gating", "channel_mlp_skip": "identity"}, 4),
        ({"non_linearity": nn.LeakyReLU(0.3)}, 4),
        ({"resolution_scaling_factor": [1.5, 0.5]}, 4),
        ({"domain_padding": 0.25}, 4),
        ({"separable": True, "factorization": "cp"}, 4),
        ({"channel_mlp_dropout": 0.5}, 4),
        ({"non_linearity": nn.functional.elu}, 0),
        ({"norm": "group_norm"}, 0),
        ({"stabilizer": "tanh"}, 0),
        ({"fno_skip": None}, 0),
        ({"channel_mlp_skip": None}, 0),
    ],
)
def test_options_keep_their_meaning(options, layers):
    ours, theirs = pair(FNO((4, 6), 2, 1, 6, n_layers=2, **options).eval())
    assert fused_layers(ours, theirs, torch.randn(2, 2, 9, 12)) == layers


def test_dropout_draws_as_before():
    outputs = []
    for model in pair(FNO((4, 4), 1, 1, 6, channel_mlp_dropout=0.5)):
        torch.manual_seed(1)
        outputs.append(model(torch.randn(1, 1, 8, 8)))
    assert_close(*outputs)


@pytest.mark.parametrize(
    "name", ["convs.0", "fno_skips.0", "fno_skips.0.conv", "channel_mlp.0.fcs.1", "channel_mlp.0"]
)
def test_a_hook_on_a_part_still_runs(name):
    models = pair(FNO((4, 4), 1, 1, 6, n_layers=2))
    for model in models:
        model.fno_blocks.get_submodule(name).register_forward_hook(lambda _, args, out: out.sin())
    assert fused_layers(*models, torch.randn(2, 1, 8, 8)) == 2


def test_a_pruned_part_is_called():
    models = pair(FNO((4, 4), 1, 1, 6, n_layers=2))
    for model in models:
        prune.l1_unstructured(model.fno_blocks.channel_mlp_skips[1], "weight", 0.5)
        prune.l1_unstructured(model.lifting.fcs[0], "weight", 0.5)
    assert fused_layers(*models, torch.randn(2, 1, 8, 8)) == 2


@pytest.mark.parametrize(
    ("kind", "method"), [(FNOBlocks, "forward_with_postactivation"), (ChannelMLP, "forward")]
)
def test_a_version_that_differs_runs_the_original(kind, method, monkeypatch):
    released = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *args: 2 * released(*args))
    models = pair(FNO((4, 4), 1, 1, 6, n_layers=2))
    with pytest.warns(UserWarning, match=f"{kind.__name__} differs"):
        assert fused_layers(*models, torch.randn(2, 1, 8, 8)) == 0


def test_a_wrong_input_gets_the_originals_error():
    layer = accelerate(FNO((4, 4), 1, 1, 6)).lifting
    for x in (torch.randn(1, 5, 4, 4), torch.randn(1, 3, 4, 4).double()):
        with pytest.raises(RuntimeError):
            layer(x)


def test_autocast_keeps_the_dtype_of_the_output():
    ours, theirs = pair(FNO((4, 4), 1, 1, 6))
    x = torch.randn(2, 6, 8, 8)
    with torch.autocast("cpu"):
        assert ours.projection(x).dtype == theirs.projection(x).dtype == torch.bfloat16
        out = ours(x[:, :1])
    assert_close(out.float(), theirs(x[:, :1]), 5e-2)


def test_backward_keeps_less_than_a_third():
    def saved(model):
        storages = {}

        def note(t):
            storages[t.untyped_storage().data_ptr()] = t
            return t

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            model(torch.randn(4, 1, 64, 64))
        return sum(t.untyped_storage().nbytes() for t in storages.values())

    ours, theirs = map(saved, pair(FNO((8, 8), 1, 1, 16)))
    assert ours < theirs / 3


@pytest.mark.slow
def test_an_accelerated_block_compiles_whole():
    torch.compiler.reset()
    ours, theirs = pair(FNOBlocks(4, 4, (4, 4), n_layers=2))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for grid in ((8, 10), (9, 12)):
        assert fused_layers(compiled, theirs, torch.randn(3, 4, *grid)) == 2
