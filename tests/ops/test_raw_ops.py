"""The ops in torch.ops.fredholm pass torch's own checks, and refuse tensors that do not fit."""

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch.registration import REVISION
from fredholm.ops.spectral.sampling import grid_spec
from fredholm.ops.spectral.sphere import sphere_spec

BASIS, GRID = fh.bases.Fourier((2, 3)), fh.Grid((5, 4), rule="left")
SPHERE = fh.Sphere((3, 5), rule="gauss")
SPEC = grid_spec(BASIS._key, GRID, GRID._box, "evaluate")
SPECS = (grid_spec(BASIS._key, GRID, GRID._box, "measure"), SPEC, "float32")
GRAPH = fh.find_neighbors(fh.Grid(3, rule="left"), 0.3, query=fh.Grid(2, rule="left"))
ON_GRAPH = [None, None, GRAPH.offsets, GRAPH.indices]
MATRICES = (1, 2, 3, 3)
MIX_SHAPES = [(2, 3, 2, 2), (3, 2, 2, 2)]
LAYER_SHAPES = [(1, 1, 5, 4), (2, 1), (2,), (1, 2, 3, 3)]
FNO_BLOCK_SHAPES = [*LAYER_SHAPES, (1, 2), (1,), (2, 1), (2,), (2, 1)]
BLOCK_OPTIONS = [SPEC, "gelu tanh identity", [0.0] * 3]
WHOLE_SHAPES = [(2, 1, 5, 4), MATRICES, (2, 1), (2,)]
MLP_SHAPES = [(2, 2, 3), (3, 2), (3,), (2, 3), (2,)]
SLICE_SHAPES = [(2, 2, 1, 5), (2, 4, 2)]
BLOCK_SHAPES = [(2, 3, 4), (1, 4), (3, 2, 2), (5, 3, 3), (4, 3), (3, 1)]
RADIAL_SHAPES = [(1, 2, 2), (1, 3, 2), (2,), (1, 3, 4)]
NETWORK_SHAPES = [(2, 2, 4), (2, 3, 4), (2, 3, 5, 2), (10,)]
STAGES = [None, [4, 2], "gelu identity", [0.0, 0.0]]
BOTH = [True, True]
OPS = {
    "radial": (RADIAL_SHAPES, [*ON_GRAPH, "gaussian", False]),
    "radial_moments": ([(1, 2, 4), *RADIAL_SHAPES], [*[None] * 4, "cauchy", False]),
    "network": (NETWORK_SHAPES, [*[None] * 5, *STAGES, "float32", ""]),
    "network_backward": (
        [(2, 2, 5, 2), *NETWORK_SHAPES],
        [None, *ON_GRAPH, *STAGES, "float32", "", True, False],
    ),
    "attention": ([(2, 2, 2, 3), (2, 3, 2, 3), (2, 3, 2, 1), (2, 3)], [*ON_GRAPH, None, "float32"]),
    "gap_sum": ([(2, 3, 2), (2, 4, 2), (1, 2), (2, 4, 2, 3)], ["cauchy|G|T", 1e-3, 1]),
    "pool": ([*SLICE_SHAPES, (2, 2, 3, 5), (1, 5)], ["float32"]),
    "spread": ([*SLICE_SHAPES, (2, 2, 4, 3)], ["float32"]),
    "slices_backward": ([*SLICE_SHAPES, (2, 2, 3, 5), (2, 5), (2, 2, 4, 4)], [True, "float32"]),
    "slice_block": ([*BLOCK_SHAPES, (2, 2, 3)], []),
    "slice_block_backward": ([(2, 3, 4), (2, 3, 2, 2), *BLOCK_SHAPES, (2, 2, 3)], []),
    "lengths": ([(2, 3, 4), (1, 1, 4)], [2]),
    "normalised": ([(2, 3, 4)], []),
    "normalised_backward": ([(2, 3, 4), (2, 3, 4)], []),
    "mapped": ([(2, 3, 4), (5, 3)], ["float32"]),
    "distances": ([(2, 4), (3, 4), (4,)], [2.0]),
    "distances_backward": ([(2, 3), (2, 3), (2, 4), (3, 4), (4,)], [1.0, True, False]),
    "distance_labels": ([(2, 4), (3, 4), (4,), (2, 3)], []),
    "hats": ([(2, 30), (30,)], []),
    "hats_backward": ([(2, 30), (2, 30), (30,)], []),
    "blend": ([(2, 3), (1, 3, 4)], []),
    "blend_dots": ([(2, 4), (2, 3), (2, 3, 4)], []),
    "project": ([(2, 3, 5, 4)], [SPEC]),
    "expand": ([(2, 3, 3, 3)], [SPEC, [5, 4]]),
    "project_points": ([(2, 3, 7), (2, 7, 2)], [BASIS._key, [0, 1]]),
    "expand_points": ([(2, 3, 3, 3), (2, 7, 2)], [BASIS._key, [0, 0]]),
    "project_sphere": ([(2, 3, 3, 5)], [sphere_spec(3, SPHERE, "measure")]),
    "expand_sphere": ([(2, 3, 9)], [sphere_spec(3, SPHERE, "evaluate"), [3, 5]]),
    "mix": (MIX_SHAPES, [True, False, True, "float32"]),
    "layer": (LAYER_SHAPES, [SPEC, "gelu", 0.0, "float32"]),
    "layer_backward": ([(1, 2, 5, 4), *LAYER_SHAPES], [SPEC, "gelu", 0.0, "float32", True]),
    "block": (FNO_BLOCK_SHAPES, BLOCK_OPTIONS),
    "block_backward": ([(1, 2, 5, 4), *FNO_BLOCK_SHAPES], BLOCK_OPTIONS),
    "finite_rank": ([(2, 1, 5, 4), MATRICES], [[3, 6], *SPECS]),
    "finite_rank_backward": ([(2, 2, 3, 6), (2, 1, 3, 3), MATRICES], [[5, 4], BOTH, *SPECS]),
    "operator_layer": (WHOLE_SHAPES, ["gelu", 0.0, *SPECS]),
    "operator_layer_backward": (
        [(2, 2, 5, 4), (2, 1, 3, 3), (2, 2, 3, 3), *WHOLE_SHAPES],
        ["gelu", 0.0, *SPECS, BOTH],
    ),
    "mlp": (MLP_SHAPES, ["silu", 0.0, "float32", False]),
    "mlp_backward": ([(2, 2, 3), *MLP_SHAPES], ["silu", 0.0, "float32", False, True]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    shapes, options = OPS[name]
    tensors = [torch.rand(shape, requires_grad=True) for shape in shapes]
    report = torch.library.opcheck(
        getattr(torch.ops.fredholm, name).default, (*tensors, *options, REVISION)
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
def test_raw_ops_refuse_mismatched_tensors(name):
    shapes, options = OPS[name]
    op = getattr(torch.ops.fredholm, name)
    for i in range(len(shapes)):
        tensors = [torch.rand(shape) for shape in shapes]
        with pytest.raises(ValueError, match="shape"):
            op(*tensors[:i], tensors[i][None, None], *tensors[i + 1 :], *options, REVISION)
        with pytest.raises(TypeError, match="float32"):
            op(*tensors[:i], tensors[i].half(), *tensors[i + 1 :], *options, REVISION)


def test_opcheck_of_a_search_with_a_count_and_a_radius():
    x, present = torch.rand(2, 5, 2), torch.ones(2, 5, dtype=torch.bool)
    torch.library.opcheck(torch.ops.fredholm.nearest, (x, x, present, present, 3, 0.4))
