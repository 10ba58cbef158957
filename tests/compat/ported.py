"""Written for Triton's Gluon, with the names from outside it that such files use."""

import multiprocessing
import sys

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._layouts import BlockedLayout
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import float32, target_info, where
from triton.language.core import _aggregate as aggregate
from triton.runtime import driver

LIMIT = tl.constexpr(40.0)


@triton.constexpr_function
def line(block):
    return BlockedLayout([triton.cdiv(block, 128)], [32], [4], [0])


@triton.jit
def leaky(x, SLOPE: tl.constexpr):
    return where(x > 0, x, x * SLOPE)


@aggregate
class Span:
    offsets: gl.tensor
    n: gl.tensor
    width: tl.constexpr

    @gluon.constexpr_function
    def __init__(self, offsets, n, width):
        self.offsets = offsets
        self.n = n
        self.width = tl.constexpr(width)

    @gluon.jit
    def load(self, pointer):
        return tl.load(pointer + self.offsets, mask=self.offsets < self.n, other=0.0)


@triton.autotune([triton.Config({"BLOCK": block}, num_warps=4, num_stages=2) for block in (128, 256)], key=["n"])
@triton.heuristics({"STEPS": lambda args: triton.next_power_of_2(args["n"]) // 128})
@gluon.jit
def kernel(x, out, n: tl.int32, kind, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    tl.static_assert(target_info.cuda_capability_geq(9) and triton.next_power_of_2(BLOCK) == BLOCK)
    layout: tl.constexpr = line(BLOCK)
    span = Span(tl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout), n, BLOCK)
    total = gl.zeros([BLOCK], float32, layout)
    for _ in tl.range(STEPS, num_stages=2):
        total += leaky(span.load(x).to(tl.float32), 0.5)
    total = tl.maximum(tl.clamp(total, -LIMIT, LIMIT), -30.0, propagate_nan=tl.PropagateNan.ALL)
    total += tl.math.exp2(total * 0) + tl.sum(total * 0, 0)
    tl.store(out + span.offsets, total.to(kind), mask=span.offsets < n)


def run():
    x = np.arange(-100, 100, dtype="float32")
    out = np.zeros(200, "float16")
    kernel[lambda meta: (triton.cdiv(200, meta["BLOCK"]),)](x, out, 200, tl.float16)
    assert (out == np.clip(np.where(x > 0, 2 * x, x), -30, 40) + 1).all()


if __name__ == "__main__":
    triton.set_allocator(lambda size, alignment, stream: None)
    target = triton.runtime.driver.active.get_current_target()
    assert (target.backend, target.arch, target.warp_size) == ("cuda", 90, 32)
    assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] > 0
    assert mbarrier.MBarrierLayout() and TensorDescriptor.from_tensor
    assert triton.testing.do_bench(run, warmup=0, rep=1) > 0
    if "--spawn" in sys.argv:
        worker = multiprocessing.get_context("spawn").Process(target=run)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    print("done", *sys.argv[1:])
