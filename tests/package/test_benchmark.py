"""The benchmark's mechanism, on planted cases."""

import argparse
import json
import time

import pytest
import torch

import fredholm as fh
from fredholm.bench import baselines, chart, families, report, run
from fredholm.bench.case import Baseline, Case, Loop, Mode, Options, Source, both_ways, forward_only
from fredholm.bench.precision import FLOAT32
from fredholm.ops.dispatch import trial
from oracles import assert_close


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs builders of cases as one group, and returns the exit status and the saved results."""
    for name in run._STEADY_ALLOCATOR:  # or the command would replace this process
        monkeypatch.setenv(name, "0")

    def command(*options, group="planted", device="cpu", **builders):
        monkeypatch.setattr(run, "GROUPS", {group: lambda options: iter(builders.items())})
        run.add_arguments(parser := argparse.ArgumentParser())
        common = ["--quick", "--rounds=2", f"--device={device}", f"--json={tmp_path}/rows.json"]
        status = run.main(parser.parse_args([*common, *options]))
        return status, json.loads((tmp_path / "rows.json").read_text())

    return command


def one():
    return torch.ones(3)


def slow():
    time.sleep(0.05)
    return one()


def out_of_memory():
    raise torch.OutOfMemoryError("planted")


def against(*baselines, ours=one):
    return lambda: Case(ours, forward_only, list(baselines))


@pytest.mark.slow
def test_a_failure_costs_only_its_own_row_and_fails_the_status(bench):
    calls = iter(range(4))  # enough for the check, the warm-up and one round

    def late():
        return one() if next(calls, None) is not None else out_of_memory()

    good = Baseline("good", one)
    others = [Baseline("memory", out_of_memory), Baseline("wrong", lambda: 1.001 * one())]
    status, saved = bench(
        unbuilt=out_of_memory,
        broken=against(good, ours=out_of_memory),
        mixed=against(*others, Baseline("late", late), good),
    )
    assert status == 1
    assert [(entry["case"], entry.get("baseline")) for entry in saved["failures"]] == [
        ("unbuilt", None),
        ("broken", None),
        *(("mixed", name) for name in ("memory", "wrong", "late")),
    ]
    row, best = saved["rows"]
    assert row["baseline"] == best["best"] == "good"
    assert best["details"] == {"plain baselines that failed": 3}


def test_rows_are_saved_before_the_next_case_starts(bench, tmp_path):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench(first=against(Baseline("plain", one)), second=interrupted)
    assert {row["case"] for row in json.loads((tmp_path / "rows.json").read_text())["rows"]} == {
        "first"
    }


def test_the_best_is_the_fastest_plain_torch_and_never_a_peer(bench):
    def slower():
        return slow() * slow() * slow() * slow()

    peer = Baseline("peer", one, source=Source.PEER)
    status, saved = bench(case=against(Baseline("slower", slower), Baseline("slow", slow), peer))
    assert status == 0
    assert [row["best"] for row in saved["rows"]] == [None, None, None, "slow"]


def test_the_chart_leads_with_the_strongest_baseline_that_is_not_ours(bench):
    def slower():
        return slow() * slow()

    others = [
        Baseline("ours again", one, source=Source.FREDHOLM),
        Baseline("tables", slow),
        Baseline("ducc0", slower, source=Source.PEER),
    ]
    _, saved = bench(group="sphere", case=against(*others))
    found = chart.bars([report.Row(**row) for row in saved["rows"]])
    assert [(label.split(" | ")[1], leads) for label, (_, leads) in found.items()] == [
        ("tables", True),
        ("ducc0", False),
    ]


def test_append_replaces_only_the_groups_that_run(bench, tmp_path):
    plain = against(Baseline("plain", one))
    bench(group="kept", old=plain)
    bench("--append", old=plain, failed=out_of_memory)
    status, saved = bench("--append", new=plain)
    assert status == 0 and not saved["failures"]
    assert {(r["group"], r["case"]) for r in saved["rows"]} == {("kept", "old"), ("planted", "new")}
    (tmp_path / "rows.json").write_text(json.dumps(saved | {"device": "another card"}))
    with pytest.raises(ValueError, match="device another card"):
        bench("--append", new=plain)


def test_only_the_body_of_a_loop_is_compiled(bench, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda f, **options: compiled.append(f) or f)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    loop = Baseline("loop", Loop(lambda body: body(), one))
    _, saved = bench("--compile", case=against(loop, Baseline("eager", slow, modes=Mode.EAGER)))
    assert compiled == [one]
    assert [row["baseline"] for row in saved["rows"][:3]] == ["loop", "loop, compiled", "eager"]


def test_ours_is_checked_at_a_lower_precision_even_without_a_baseline_to_compare(bench):
    def ours():
        return one() * (2 if torch.is_autocast_enabled("cpu") else 1)

    case = against(Baseline("another map", one, compared=False), ours=ours)
    status, saved = bench("--precisions", "float32", "bfloat16", case=case)
    assert status == 1 and [entry["precision"] for entry in saved["failures"]] == ["bfloat16"]
    with pytest.raises(ValueError, match="tf32"):
        bench("--precisions", "tf32", case=case)


def test_rows_hold_the_paths_taken(bench):
    u, basis = torch.ones(1, 1, 8), fh.bases.Fourier(4)
    case = against(Baseline("other", one, compared=False), ours=lambda: fh.analyze(u, basis))
    with fh.force_path("reference"):
        _, saved = bench(case=case)
    assert saved["rows"][0]["paths"] == ["project: reference"]


@pytest.mark.gpu
def test_on_a_card_both_sides_run_at_each_precision(bench):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has only float32")
    x, seen = torch.randn(16, 16, device="cuda", requires_grad=True), {"ours": [], "plain": []}

    def product(name):
        def forward():
            out = x @ x
            switches = (torch.backends.cuda.matmul, torch.backends.cudnn)
            seen[name].append((*[switch.allow_tf32 for switch in switches], out.dtype))
            return out

        return forward

    others = [
        Baseline("plain", product("plain")),
        Baseline("exact", x.square, precisions=[FLOAT32], compared=False),
    ]
    status, saved = bench(
        device="cuda", case=lambda: Case(product("ours"), both_ways([x], x.detach()), others)
    )
    assert status == 0
    for settings in seen.values():
        exact = [(False, False), (False, True), (True, True)]
        expected = [*[(*pair, torch.float32) for pair in exact], (True, True, torch.bfloat16)]
        assert list(dict.fromkeys(settings)) == expected
    best = [row["precision"] for row in saved["rows"] if row["best"]]
    assert best == ["float32", "default", "tf32", "bfloat16"]
    assert [row["precision"] for row in saved["rows"] if row["baseline"] == "exact"] == ["float32"]
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.gpu
@pytest.mark.parametrize("winner", ["native", "matmul"])
def test_on_a_card_each_family_shows_its_kernels_whoever_won(bench, monkeypatch, winner):
    import neuralop  # noqa: F401

    monkeypatch.setattr(trial, "outcomes", {})
    monkeypatch.setattr(trial._Trial, "_seconds", lambda _, path, __: 1 + (path != winner))
    options = Options(torch.device("cuda"), has_neuralop=True, compiled=False, quick=True)
    status, saved = bench("--precisions=default", device="cuda", **dict(families.families(options)))
    assert status == 0 and len([row for row in saved["rows"] if row["best"]]) == 3
    assert {"FNO", "IntegralTransform"} <= {row["baseline"] for row in saved["rows"]}
    for row in saved["rows"]:
        assert row["native_ms"] > 0
        assert (row["native_ms"] == row["ours_ms"]) == (winner == "native")


@pytest.mark.gpu
@pytest.mark.parametrize("nodes", [(128,), (10, 64), (6, 8, 64)])
@pytest.mark.parametrize("transform", [baselines.whole_fft, baselines.full_fft])
def test_the_fft_baselines_give_the_same_on_a_card(transform, nodes):
    layer, u = (
        fh.nn.FiniteRank(2, 3, fh.bases.Fourier((4,) * len(nodes))),
        torch.randn(2, 2, *nodes),
    )
    weight = layer.weight.detach().cuda().requires_grad_()
    out = transform(nodes, weight.shape[2:-1], torch.device("cuda"))(u.cuda(), weight)
    expected = layer(u)
    torch.testing.assert_close(out.cpu(), expected)
    found, wanted = (
        torch.autograd.grad(y.sin().sum(), w)[0]
        for y, w in ((out, weight), (expected, layer.weight))
    )
    assert_close(found, wanted)
