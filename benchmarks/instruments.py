"""What `gluon.profile()` and `sanitize=True` cost the library's matmul and attention.

    python benchmarks/instruments.py          # times; needs a Hopper GPU and torch
    python benchmarks/instruments.py --code   # registers, spills and the assembler's notes; needs no GPU

An instrumented launch also does more on the host, and a sanitized one waits for its kernel. So there are two figures:
the kernel's own time, and that of the whole call.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np

import gluon
from gluon import kernels

TARGETS = {"profile": 1.05, "sanitize": 2.0}  # the most that each may slow a kernel down
MODES = {"plain": nullcontext, "profile": gluon.profile, "sanitize": partial(gluon.settings.using, sanitize=True)}
ROUNDS, CALLS = 7, 15


def cases(new: Callable[..., object]) -> Iterator[tuple[str, Callable[[], object]]]:
    """`new(*shape)` makes an array of 16-bit floats."""
    for size in 4096, 8192:
        yield f"matmul {size}", partial(kernels.matmul, new(size, size), new(size, size))
    for size, causal in (64, False), (128, False), (128, True):
        arrays = [new(4, 2048 // size, 4096, size) for _ in range(3)]
        yield f"attention, head {size}{', causal' * causal}", partial(kernels.attention, *arrays, causal=causal)


def kernel_seconds(call: Callable[[], object]) -> dict[str, float]:
    """By mode, as the driver's tracing reports them. The calls take turns, and each starts on an idle GPU."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _, mode in product(range(ROUNDS), MODES):
            with MODES[mode]():
                call()
            torch.cuda.synchronize()
    on_gpu = (event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    spans = sorted((e.time_range.start, e.time_range.elapsed_us()) for e in on_gpu if not e.name.startswith("Mem"))
    seconds = np.array(spans)[:, 1].reshape(ROUNDS, len(MODES), -1).sum(2) / 1e6
    return dict(zip(MODES, np.median(seconds, 0)))


def call_seconds(call: Callable[[], object]) -> dict[str, float]:
    """By mode, on the host's clock, in a run of calls that are all recorded. Reading the profile does not count."""
    import torch

    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    for _, mode in product(range(ROUNDS), MODES):
        with MODES[mode]():
            call()
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()
            times[mode].append((time.perf_counter() - began) / CALLS)
    return {mode: statistics.median(each) for mode, each in times.items()}


def print_times() -> bool:
    import torch
    from harness import require_gpu

    require_gpu()
    print(f"On {torch.cuda.get_device_name()}, medians of {ROUNDS} rounds")
    calls, is_met = dict(cases(partial(torch.randn, device="cuda", dtype=torch.bfloat16))), True
    wholes = {name: call_seconds(call) for name, call in calls.items()}  # first, since tracing slows later launches
    for name, call in calls.items():
        kernel, whole = kernel_seconds(call), wholes[name]
        print(f"{name:28}{kernel['plain'] * 1e6:8.0f} us", end="")
        for mode, most in TARGETS.items():
            is_met &= (ratio := kernel[mode] / kernel["plain"]) <= most
            print(f"   {mode} {ratio:.3f}x (the call {whole[mode] / whole['plain']:.2f}x)", end="")
        print(flush=True)
    return is_met


def compiled_by(call: Callable[[], object], mode: str) -> list[gluon.CompiledKernel]:
    """The kernels that `call` would launch on an H100."""
    found = []
    with (
        gluon.device("emu:sm_90"),
        patch("gluon_runtime.emulator.MULTIPROCESSORS", 132),
        patch.object(gluon.CompiledKernel, "run_bound", lambda kernel, *_: found.append(kernel)),
        MODES[mode](),
        warnings.catch_warnings(action="ignore"),
    ):
        call()
        return [kernel._with_timeline() if mode == "profile" else kernel for kernel in found]


def print_code() -> bool:
    is_met = True
    for name, call in cases(lambda *shape: np.empty(shape, "float16")):
        for mode in MODES:
            for kernel in compiled_by(call, mode):
                notes = sorted({text[1:6] for text in kernel.warnings if text.startswith("(C")})
                is_met &= not notes
                print(f"{name:28}{mode:10}{kernel.n_regs:4} registers{kernel.n_spills:4} spills", *notes, flush=True)
    return is_met


if __name__ == "__main__":
    sys.exit(not (print_code() if "--code" in sys.argv else print_times()))
