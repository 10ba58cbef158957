"""A missing wait often gives the right answer on a GPU. The emulator reports it every time, with your lines."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.ampere import async_copy


@gluon.jit
def increment_kernel(x, WAIT_FIRST: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    pointers = x + gl.arange(0, 512, layout)
    buffer = gl.allocate_shared_memory(gl.float32, [512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    async_copy.async_load(buffer, pointers)
    async_copy.commit_group()
    if WAIT_FIRST:
        async_copy.wait_group(0)
    values = buffer.load(layout)
    async_copy.wait_group(0)
    gl.store(pointers, values + 1)


def main():
    x = np.zeros(512, "float32")
    with gluon.device("emu:sm_80"):  # or set GLUON_DEVICE, and leave the program as it is
        increment_kernel[(1,)](x, WAIT_FIRST=True)
        assert (x == 1).all()
        try:
            increment_kernel[(1,)](x, WAIT_FIRST=False)
        except gluon.KernelFault as fault:
            assert fault.kind == "race"
            print(fault)
        else:
            raise AssertionError("the race went unnoticed")


if __name__ == "__main__":
    main()
