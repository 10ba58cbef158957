"""The host's cost of a launch, and of a new process's import and first launch, as ratios to Triton's Gluon.

Needs a Hopper GPU, torch and triton==3.6.0. Both run the same source, in turn, after their results are checked.

    python benchmarks/launch.py
"""

import argparse
import compileall
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import Row, print_rows, require_gpu

PACKAGES = {"gluon": "gluon", "triton": "triton.experimental.gluon"}
BATCH = 200  # launches between waits: too few to fill the driver's queue, which would time the GPU instead

KERNELS = """
import PACKAGE as gluon
import PACKAGE.language as gl
from PACKAGE.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from PACKAGE.nvidia.hopper import TensorDescriptor


@gluon.jit
def add(x, y, out, n):
    i = gl.program_id(0) * 512 + gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    gl.store(out + i, gl.load(x + i, i < n) + gl.load(y + i, i < n), i < n)


@gluon.jit
def add_tiles(x, y, out):
    a = gl.allocate_shared_memory(x.dtype, x.block_type.shape, x.layout)
    b = gl.allocate_shared_memory(y.dtype, y.block_type.shape, y.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, count=1)
    mbarrier.expect(loaded, 2 * x.block_type.nbytes)
    tma.async_copy_global_to_shared(x, [0, 0], loaded, a)
    tma.async_copy_global_to_shared(y, [0, 0], loaded, b)
    mbarrier.wait(loaded, 0)
    mbarrier.invalidate(loaded)
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    a.store(a.load(layout) + b.load(layout))
    fence_async_shared()
    tma.async_copy_shared_to_global(out, [0, 0], a)
    tma.store_wait(0)
"""

START_UP = """
import time
import torch

x, out = torch.ones(512, device="cuda"), torch.zeros(512, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
import {module} as kernels

kernels.add[(1,)](x, x, out, 512)
torch.cuda.synchronize()
seconds = time.perf_counter() - start
assert (out == 2).all()
print(seconds)
"""


def import_kernels(folder, name):
    path = folder / f"kernels_{name}.py"
    path.write_text(KERNELS.replace("PACKAGE", PACKAGES[name]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def make_cases(kernels):
    x, y, out = (torch.randn(16, 32, device="cuda") for _ in range(3))
    layout = kernels.gl.NVMMASharedLayout.get_default_for([16, 32], kernels.gl.float32)
    describe, add, add_tiles = kernels.TensorDescriptor.from_tensor, kernels.add, kernels.add_tiles
    a, b, c = (describe(tensor, [16, 32], layout) for tensor in (x, y, out))

    def tensors(count):
        for _ in range(count):
            add[(1,)](x, y, out, 512)

    def descriptors(count):
        for _ in range(count):
            add_tiles[(1,)](a, b, c)

    def new_descriptors(count):
        for _ in range(count):
            add_tiles[(1,)](
                describe(x, [16, 32], layout), describe(y, [16, 32], layout), describe(out, [16, 32], layout)
            )

    cases = {"3 tensors and an int": tensors, "3 descriptors": descriptors, "3 descriptors made anew": new_descriptors}
    for case in cases.values():
        for _ in range(2):  # a first launch and a repeated one take different paths
            out.zero_()
            case(1)
            assert torch.equal(out, x + y)
    return cases


def launch_seconds(case):
    torch.cuda.synchronize()
    start = time.perf_counter()
    case(BATCH)
    return (time.perf_counter() - start) / BATCH


def start_up_seconds(folder, name):
    """From before the import to the end of the first launch, with an empty cache, once torch is up."""
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join([str(folder), *sys.path])
        environment = {**os.environ, "GLUON_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "PYTHONPATH": path}
        command = [sys.executable, "-c", START_UP.format(module=f"kernels_{name}")]
        return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def in_turn(group, what, measure, rounds):
    """The medians of `measure(package)`. The noise is between the halves of Triton's rounds."""
    times = {name: [] for name in PACKAGES}
    for number in range(rounds):
        for name in list(PACKAGES)[:: 1 if number % 2 else -1]:
            times[name].append(measure(name))
    ours, theirs = map(statistics.median, times.values())
    halves = [statistics.median(times["triton"][start::2] or [theirs]) for start in (0, 1)]
    return Row(group, what, "Triton's Gluon", ours, theirs, abs(halves[0] - halves[1]) / theirs)


def rows(rounds=100, start_ups=3):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cases = {name: make_cases(import_kernels(folder, name)) for name in PACKAGES}
        for what in cases["gluon"]:
            yield in_turn("Launch", what, lambda name, what=what: launch_seconds(cases[name][what]), rounds)
        if start_ups:
            for package in ("gluon", "gluon_runtime", "triton"):  # as pip does on installing; a checkout may lack it
                compileall.compile_dir(Path(sys.modules[package].__file__).parent, quiet=2)
            yield in_turn("Start-up", "import and first launch", partial(start_up_seconds, folder), start_ups)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100, help="batches of launches for each contender")
    parser.add_argument("--start-ups", type=int, default=3, help="new processes for each contender")
    arguments = parser.parse_args()
    require_gpu()
    print_rows(rows(arguments.rounds, arguments.start_ups))


if __name__ == "__main__":
    main()
