"""Small kernels for the tests of launching, caching and tuning."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def indices(BLOCK: gl.constexpr, LANES: gl.constexpr = 32):
    return gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, gl.BlockedLayout([1], [LANES], [gl.num_warps()], [0]))


@gluon.jit
def axpy(x, y, out, n, a=1.0, BLOCK: gl.constexpr = 128, LANES: gl.constexpr = 32):
    i = indices(BLOCK, LANES)
    gl.store(out + i, a * gl.load(x + i, i < n) + gl.load(y + i, i < n), i < n)


@gluon.jit
def put(out, value):
    gl.store(out, value)


@gluon.jit
def double_tiles(source, destination):
    corner = [gl.program_id(0) * source.block_type.shape[0], gl.program_id(1) * source.block_type.shape[1]]
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, count=1)
    mbarrier.expect(loaded, source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, corner, loaded, tile)
    mbarrier.wait(loaded, 0)
    mbarrier.invalidate(loaded)
    values = tile.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    tile.store(values + values)
    fence_async_shared()
    tma.async_copy_shared_to_global(destination, corner, tile)
    tma.store_wait(0)


def describe(array, block=(32, 64), **keywords):
    layout = gl.NVMMASharedLayout.get_default_for(list(block), gluon.dtype_of(array))
    return TensorDescriptor.from_tensor(array, list(block), layout, **keywords)


def fresh(kernel, **options):
    """The same kernel, with nothing compiled yet."""
    return gluon.jit(kernel.fn, **options)


def double_in_worker(kernel):
    x = np.ones(128, "float32")
    kernel[(1,)](x, x, x, 128)
    return gluon.device_of(x).name, x.tolist()


class OnlyDLPack:
    """Hides all of an array but the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
