"""From Hopper on, one thread starts the copy of a whole block, and an mbarrier counts its bytes as they land."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def negate_kernel(x):
    corner = [gl.program_id(0) * x.block_shape[0], gl.program_id(1) * x.block_shape[1]]
    buffer = gl.allocate_shared_memory(x.dtype, x.block_shape, x.layout)
    landed = mbarrier.allocate_mbarrier()
    mbarrier.init(landed, count=1)

    mbarrier.expect(landed, x.block_type.nbytes)
    tma.async_load(x, corner, landed, buffer)  # no mask: TMA clips at the array's edges
    mbarrier.wait(landed, phase=0)
    mbarrier.invalidate(landed)

    buffer.store(-buffer.load(gl.blocked_layout_for(x.block_shape, x.dtype)))
    fence_async_shared()  # TMA does not see the threads' stores without it
    tma.async_store(x, corner, buffer)
    tma.store_wait(0)


def main():
    x = np.arange(50 * 100, dtype="float32").reshape(50, 100)
    expected, block = -x, [32, 64]
    descriptor = TensorDescriptor.from_tensor(x, block, gl.NVMMASharedLayout.get_default_for(block, gl.float32))
    negate_kernel[(2, 2)](descriptor)
    np.testing.assert_array_equal(x, expected)
    print(f"Negated a {x.shape} array in blocks of {block}")


if __name__ == "__main__":
    main()
