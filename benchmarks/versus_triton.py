"""Kernels from identical source under this compiler and Triton 3.6's Gluon: how fast they run, and compile.

    python benchmarks/versus_triton.py [kernels] [compiles] [--only WORD ...]

Needs a Hopper GPU, torch and Triton. `launch.py` times a new process's import and first launch.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness import Row, duel, print_rows, require_gpu
from shared_cases import CASES, DeviceArrays, Launch
from shared_source import COMPILERS, load

PEER = "Triton 3.6's Gluon"


def _chosen(only: Sequence[str]) -> list[str]:
    return [name for name in CASES if not only or any(word in name for word in only)]


def _check(name: str, compiler: str, launch: Launch) -> None:
    launch()
    if not (error := launch.error()) <= launch.tolerance:
        raise AssertionError(f"{name} under {compiler} is off by {error:.2g}, more than {launch.tolerance}")


def _on_the_same_arrays(ours: Launch, theirs: Launch, describe) -> Launch:
    """Where an array lies in memory moves a kernel's time by more than the compilers differ."""
    args = tuple(describe(arg.base, list(arg.block_shape)) if hasattr(arg, "block_shape") else arg for arg in ours.args)
    return replace(theirs, args=args)


def kernel_rows(only: Sequence[str] = (), rounds: int = 12) -> Iterator[Row]:
    modules = [load(compiler) for compiler in COMPILERS]
    for name in _chosen(only):
        ours, theirs = launches = [CASES[name](module, DeviceArrays()) for module in modules]
        for compiler, launch in zip(COMPILERS, launches):
            _check(name, compiler, launch)
        theirs = _on_the_same_arrays(ours, theirs, modules[1].describe)
        yield duel("Kernels from identical source", name, ours, PEER, theirs, rounds=rounds)


def _empty_caches(folder: str) -> dict[str, str]:
    return {f"{compiler.upper()}_CACHE_DIR": os.path.join(folder, compiler) for compiler in COMPILERS}


def _cold_compile(compiler: str, name: str) -> float:
    launch, before = CASES[name](load(compiler), DeviceArrays()), dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(_empty_caches(folder))
        try:
            start = time.perf_counter()
            launch.compile()
            return time.perf_counter() - start
        finally:
            os.environ.clear()
            os.environ.update(before)


def compile_rows(only: Sequence[str] = ()) -> Iterator[Row]:
    """From Python source to a cubin with an empty disk cache, in a process that has compiled some other kernel.

    Each is compiled once, since a compiler may remember layouts and libraries. So run this before `kernel_rows`.
    """
    for compiler in COMPILERS:
        _cold_compile(compiler, "copy fp32")
    for name in _chosen(only):
        if name != "copy fp32":
            yield Row("Cold compile", name, PEER, *(_cold_compile(compiler, name) for compiler in COMPILERS))


def rows() -> list[Row]:
    compiles = list(compile_rows())
    return [*kernel_rows(), *compiles]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["compiles", "kernels"])
    parser.add_argument("--only", nargs="+", default=(), help="the kernels whose names have one of these words")
    parser.add_argument("--rounds", type=int, default=12)
    given = parser.parse_args()
    parts = {
        "compiles": compile_rows(given.only),
        "kernels": kernel_rows(given.only, given.rounds),
    }
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"choose among {', '.join(parts)}, not {', '.join(unknown)}")
    require_gpu()
    for name, part in parts.items():
        if name in given.parts:
            print_rows(part)


if __name__ == "__main__":
    main()
