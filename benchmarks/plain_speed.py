"""Kernels in Triton's own language, under this compiler and Triton 3.6: how fast they run, and compile.

    python benchmarks/plain_speed.py [--others] [WORD ...]

Needs a Hopper GPU, torch and Triton. `plain_code.py` compares their code and compile times without a GPU.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from harness import Row, duel, print_rows, require_gpu
from plain_cases import Array, Case, cases, load, warm_up

from gluon.compat import translation

PEER = "Triton 3.6"
TOLERANCE = 0.02  # of the largest element, between the two compilers' results


def made(value: Any, device: str) -> Any:
    if not isinstance(value, Array):
        return value
    dtype = getattr(torch, value.dtype)
    if isinstance(value.fill, range):
        return torch.randint(value.fill.start, value.fill.stop, value.shape, device=device).to(dtype)
    if value.fill == "shuffled":
        return torch.randperm(value.shape[0], device=device).to(dtype)
    return (torch.zeros if value.fill == "zeros" else torch.randn)(value.shape, device=device).to(dtype)


def launches(case: Case, modules: Sequence[Any], device: str = "cuda") -> tuple[list[Any], list[torch.Tensor]]:
    """One for each compiler, on the same arrays, and the arrays that they write."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    arrays = [made(value, device) for value in case.args]
    blocks = [getattr(value, "block", ()) for value in case.args]
    args = [TensorDescriptor.from_tensor(x, list(block)) if block else x for x, block in zip(arrays, blocks)]
    results = [x for x, value in zip(arrays, case.args) if isinstance(value, Array) and value.fill == "zeros"]
    options = {"num_stages": 3} | case.options
    return [partial(getattr(module, case.kernel)[case.grid], *args, **options) for module in modules], results


def written(launch: Any, results: list[torch.Tensor]) -> list[torch.Tensor]:
    for x in results:
        x.zero_()
    launch()
    return [x.float().clone() for x in results]


def compile_time(launch: Any, kernel: Any) -> float:
    start = time.perf_counter()
    kernel.warmup(*launch.args, grid=(1,), **launch.keywords)
    return time.perf_counter() - start


def compared(name: str, case: Case, modules: Sequence[Any]) -> Iterator[Row]:
    (ours, theirs), results = launches(case, modules)
    times = [compile_time(launch, getattr(module, case.kernel)) for launch, module in zip((ours, theirs), modules)]
    for got, wanted in zip(written(ours, results), written(theirs, results)):
        if not (got - wanted).abs().max() <= TOLERANCE * wanted.abs().max():
            raise AssertionError(f"{name} gives other results than under Triton")
    yield Row("Cold compile without layouts", name, PEER, *times)
    yield duel("Kernels without layouts", name, ours, PEER, theirs)


def rows(words: Sequence[str] = (), others: bool = False) -> list[Row]:
    """The disk caches are empty, and each compiler has compiled one other kernel."""
    import triton

    translation.enable()  # so that our launches take Triton's descriptors
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    modules = [load("gluon", others), load("triton", others)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.update(GLUON_CACHE_DIR=f"{folder}/gluon", TRITON_CACHE_DIR=f"{folder}/triton")
        for launch in launches(warm_up("sm_90"), modules)[0]:
            launch()
        chosen = cases("sm_90", words, others)
        return [row for name, case in chosen.items() for row in compared(name, case, modules)]


if __name__ == "__main__":
    require_gpu()
    print_rows(rows([word for word in sys.argv[1:] if word != "--others"], "--others" in sys.argv))
