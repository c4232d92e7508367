"""The two commands and the examples, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scipy.io import netcdf_file

import fredholm as fh
from fredholm.bench.run import GROUPS

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    # Threads that spin while another test has their core make small steps many times slower.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)


@pytest.fixture
def darcy_files(tmp_path):
    for name, count, n in (("train_16", 40, 16), ("test_16", 4, 16), ("test_32", 4, 32)):
        a = torch.rand(count, n, n) > 0.5
        torch.save({"x": a, "y": 1 + a.float()}, tmp_path / f"darcy_{name}.pt")
    return tmp_path


def test_bench_writes_a_table_json_and_a_plot(darcy_files):
    table, plot = darcy_files / "rows.json", darcy_files / "ratios.png"
    options = ["--rounds", 2, "--data", darcy_files, "--json", table, "--plot", plot]
    options += ["--chart", darcy_files / "chart.png"]
    result = run("-m", "fredholm", "bench", "--quick", *options)
    assert result.returncode == 0, result.stderr
    rows = json.loads(table.read_text())["rows"]
    assert {row["group"] for row in rows} == {*GROUPS, "darcy"} - {"families"}
    for row in rows:
        assert row["spread"][0] <= row["ratio"] <= row["spread"][1]
        assert f"{row['ratio']:.2f}" in result.stdout
    # Only what measures `accelerate` against the original, or our memory alone, lacks plain torch.
    lacking = {row["case"] for row in rows} - {row["case"] for row in rows if row["best"]}
    # So do the searches among many points, where it is quadratic. One among few points has it.
    searches = {row["case"] for row in rows if row["group"] == "search"}
    assert searches - lacking == {"nearest, 100 points"}
    # The rows for meshes compare two of our own calls.
    ours = ("growth", "rims", "sobolev", "batches", "conditioning")
    lacking -= searches | {row["case"] for row in rows if row["group"] in ours}
    lacking -= {"300 points"}  # the mesh transformer's largest size, where plain torch has no room
    # Fast sums and non-uniform transforms have peers, and our own exact sums.
    with_peers = ("accelerated", "nonuniform", "multipole", "summation", "latent")
    with_peers += ("processes", "convolutions", "sweep")
    lacking -= {row["case"] for row in rows if row["group"] in with_peers}
    assert lacking == {"64 points, after accelerate", "6 points"}
    for picture in (plot, darcy_files / "chart.png"):
        assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--json", "missing/rows.json"], "--json is missing"), (["--data", "."], "darcy_train_16")],
)
def test_bench_refuses_bad_paths_before_it_starts(options, message, tmp_path):
    result = run("-m", "fredholm", "bench", *options, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert not result.stdout


def errors_in(output):
    return [float(value) for value in re.findall(r"test error.*: ([\d.]+)", output)]


def test_darcy_example_learns_from_generated_data(tmp_path):
    result = run(EXAMPLES / "darcy.py", "--samples", 64, "--epochs", 25, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    coarse, fine = errors_in(result.stdout)
    assert coarse < 0.25 and fine < 0.25  # the best constant has 0.6
    assert (tmp_path / "darcy.png").read_bytes().startswith(b"\x89PNG")


def test_darcy_example_reads_files(darcy_files):
    result = run(EXAMPLES / "darcy.py", "--data", ".", "--epochs", 1, cwd=darcy_files)
    assert result.returncode == 0, result.stderr
    assert "at 16x16" in result.stdout and "at 32x32" in result.stdout


def test_urysohn_example_keeps_its_error_on_other_nodes():
    result = run(EXAMPLES / "urysohn.py", "--steps", 300)
    assert result.returncode == 0, result.stderr
    trained, clustered, unweighted = errors_in(result.stdout)
    assert clustered < 1.5 * trained < 0.2 < unweighted


@pytest.mark.release
def test_messages_example_learns_on_a_mesh_file():
    result = run(EXAMPLES / "messages.py", "--steps", 200)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 0.15


@pytest.mark.release
def test_neural_field_example_recovers_the_kernel(tmp_path):
    result = run(EXAMPLES / "neural_field.py", "--steps", 300, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    kernel, states = errors_in(result.stdout)
    assert kernel < 0.1 and states < 0.02
    assert (tmp_path / "neural_field.png").read_bytes().startswith(b"\x89PNG")


def test_boundary_example_finds_the_harmonic_function_and_its_shape_gradient(tmp_path):
    result = run(EXAMPLES / "boundary.py", "--triangles", 4000, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    solution, gradient = map(float, re.findall(r"relative error (\S+)", result.stdout))
    assert solution < 5e-3 and gradient < 1e-2
    assert (tmp_path / "boundary.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_plates_example_learns_from_generated_data(tmp_path):
    result = run(EXAMPLES / "plates.py", "--samples", 60, "--epochs", 8, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.fullmatch(r"test error (\S+)", result.stdout.splitlines()[-1])[1]) < 0.2
    assert (tmp_path / "plates.png").read_bytes().startswith(b"\x89PNG")


def test_plates_example_reads_a_file_and_names_what_is_wrong_with_one(tmp_path):
    points = torch.rand(12, 50, 2, dtype=torch.float64)
    data = {"points": points, "weights": torch.full((12, 50), 0.02), "stress": 1 + points[..., 0]}
    options = ["--data", "plates.pt", "--model", "slices", "--epochs", 1]
    torch.save(data, tmp_path / "plates.pt")
    assert "test error" in run(EXAMPLES / "plates.py", *options, cwd=tmp_path).stdout
    torch.save(data | {"points": points.mT}, tmp_path / "plates.pt")
    assert "(12, 2, 50)" in run(EXAMPLES / "plates.py", *options, cwd=tmp_path).stderr


@pytest.mark.release
def test_climate_example_fills_in_generated_fields(tmp_path):
    result = run(EXAMPLES / "climate.py", "--steps", 100, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 0.7  # the mean has 1
    assert (tmp_path / "climate.png").read_bytes().startswith(b"\x89PNG")


def test_climate_example_reads_a_file_from_south_to_north(tmp_path):
    sphere = fh.Sphere((8, 16), rule="gauss")
    fields = 3 * sphere.points[:, 2].view(8, 16) ** 2 + torch.arange(10).view(-1, 1, 1)
    with netcdf_file(tmp_path / "run.nc", "w") as file:
        for name, size in zip(("time", "lat", "lon"), fields.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("lat", "f", ["lat"])[:] = -sphere.latitudes.numpy()
        file.createVariable("lon", "f", ["lon"])[:] = sphere.longitudes.numpy()
        file.createVariable("T", "f", ["time", "lat", "lon"])[:] = fields.numpy()
    options = ["--data", ".", "--steps", 10]
    result = run(EXAMPLES / "climate.py", *options, "--variable", "T", cwd=tmp_path)
    assert "south to north); the first has the global mean 1.0000" in result.stdout
    assert "no variable TREFHT" in run(EXAMPLES / "climate.py", *options, cwd=tmp_path).stderr


@pytest.mark.release
def test_physics_example_learns_from_the_residual_alone(tmp_path):
    result = run(EXAMPLES / "physics.py", "--steps", 250, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 0.08
    assert (tmp_path / "physics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_inversion_example_recovers_the_states_within_its_bound(tmp_path):
    result = run(EXAMPLES / "inversion.py", "--steps", 200, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert max(errors_in(result.stdout)[2:]) < 0.1  # the states have norms near 1
    assert "within that error: 64 of 64" in result.stdout
    assert (tmp_path / "inversion.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_posterior_example_covers_the_truth(tmp_path):
    result = run(EXAMPLES / "posterior.py", "--samples", 2000, "--steps", 30, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert 0.85 < float(re.search(r"cover (\S+)", result.stdout)[1]) < 0.95
    assert (tmp_path / "posterior.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "options", "bound"),
    [("cars", ["--cars", 12, "--steps", 120], 0.4), ("rollout", ["--steps", 400], 0.2)],
)
def test_example_generalises(name, options, bound, tmp_path):
    result = run(EXAMPLES / f"{name}.py", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert max(map(float, re.findall(r"test error (\S+)", result.stdout))) < bound
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
@pytest.mark.parametrize("loss", ["l2", "sobolev"])
def test_comparison_example_beats_the_linear_map(loss, tmp_path):
    x = torch.arange(8) / 8
    for name in ("train", "test"):
        height, shift = torch.rand(2, 200, 1, dtype=torch.float64)
        first = (1 + height) * torch.sin(2 * torch.pi * (x - shift))
        data = {"x": first, "y": torch.stack([first, first**2], 1)}
        torch.save(data, tmp_path / f"burgers_{name}_16.pt")
    problem = "burgers" if loss == "sobolev" else "urysohn"
    options = ["--only", problem, "--data", tmp_path, "--loss", loss, "--steps", 150]
    result = run(EXAMPLES / "comparison.py", *options)
    assert result.returncode == 0, result.stderr
    linear, *others = [float(line[30:40]) for line in result.stdout.splitlines()[2:]]
    assert len(others) >= 8 and max(others) < linear


def test_gaps_example_covers_the_field(tmp_path):
    result = run(EXAMPLES / "gaps.py", "--sensors", 1500, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert 0.9 < float(result.stdout.split("cover ")[1].split()[0]) < 0.99
    assert (tmp_path / "gaps.png").read_bytes().startswith(b"\x89PNG")
