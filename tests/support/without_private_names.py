"""Imports fredholm without each of torch's names in its arguments, and prints those that pass.

Each runs in a process of its own. torch needs its names itself, so they return after the import.
"""

import contextlib
import multiprocessing
import pkgutil
import sys
import warnings
from unittest import mock

import scipy.spatial  # noqa: F401  (once, for all processes)
import torch
import torch._dynamo

FEW = ["neural_operator", "mlp_kernel", "mesh_transformer", "equation", "invertible_chain"]


class Absent:
    def __get__(self, *_):
        raise AttributeError

    def __set__(self, *_):
        pass


@contextlib.contextmanager
def hidden(name):
    path, _, attribute = name.rpartition(".")
    classes = {"Module()": torch.nn.Module, "Tensor()": torch.Tensor, "torch.Tensor": torch.Tensor}
    if path in classes:
        with mock.patch.object(classes[path], attribute, Absent(), create=True):
            yield
        return
    owner = pkgutil.resolve_name(path)
    value = getattr(owner, attribute)
    delattr(owner, attribute)
    yield
    setattr(owner, attribute, value)


def results(names):
    import fredholm as fh
    import models

    found = {}
    for name in names or models.MODELS:
        torch.manual_seed(0)
        found[name] = models.with_gradients(models.trained(name), models.inputs())
    model, u = models.trained("neural_operator"), models.inputs(domain=models.MESH)
    model.layers[0].register_forward_hook(lambda module, args, out: 2 * out)
    formula = fh.kernels.Linear(lambda x, y: (x - y).square().sum(-1).neg().exp())

    def call(v):
        out = fh.gradient(model(v, models.MESH), models.MESH)[:, :, 0]
        return fh.kernel_integral(formula, out, models.MESH, tol=1e-3)

    found["transforms"] = {
        "jvp": torch.func.jvp(call, (u,), (u.cos(),))[1],
        "vmap": torch.func.vmap(torch.func.grad(lambda v: call(v[None]).square().sum()))(u),
    }
    return {name: {k: t.detach() for k, t in own.items()} for name, own in found.items()}


def compare(name, names, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with hidden(name):
            import fredholm  # noqa: F401
        found = results(names)
    import models

    (ours,) = [str(w.message) for w in caught if "which fredholm uses" in str(w.message)]
    assert name in ours
    for key, own in found.items():
        models.assert_same(own, {k: torch.tensor(a) for k, a in expected[key].items()}, 1e-3)
    print(name, flush=True)


def as_arrays(names):
    return {name: {k: t.numpy() for k, t in own.items()} for name, own in results(names).items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    forks = multiprocessing.get_context("fork")
    for index, name in enumerate(sys.argv[1:]):
        if index < 2:  # the first runs every model, on the twins
            names = FEW if index else []
            with forks.Pool(1) as pool:
                expected = pool.apply(as_arrays, [names])
        process = forks.Process(target=compare, args=(name, names, expected))
        process.start()
        process.join()
