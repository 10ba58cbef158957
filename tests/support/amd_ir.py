"""Runs a few lines of LLVM IR on the emulator."""

import numpy as np

from gluon_runtime import emulator
from gluon_runtime.emulator.arguments import Pointer
from gluon_runtime.emulator.core.global_memory import aligned_bytes
from gluon_runtime.program import Metadata, Param, Program


def run(body, target="gfx942", waves=1, ctas=1, shared=0, after="", debug=None, **arrays):
    """`body` sees each array as a pointer, the thread's id as `%t` and LDS as `@lds`. Returns copies of the arrays."""
    lines = "\n".join(line if line.endswith(":") else f"  {line}" for line in map(str.strip, body.strip().splitlines()))
    after = "\n".join(line.removeprefix("    ") for line in after.splitlines())
    code = f"""@lds = external addrspace(3) global [0 x i8], align 16
define amdgpu_kernel void @kernel({", ".join(f"ptr addrspace(1) inreg %{name}" for name in arrays)}) {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
{lines}
  ret void
}}
{after}
"""
    storages = [aligned_bytes(array.nbytes) for array in arrays.values()]
    for storage, array in zip(storages, arrays.values()):
        storage[:] = array.ravel().view(np.uint8)
    params = tuple(Param(name, "pointer", "u8") for name in arrays)
    metadata = Metadata("kernel", target, params, waves, 64 if target.startswith("gfx9") else 32, shared=shared)
    args = [Pointer(storage.ctypes.data, storage) for storage in storages]
    emulator.launch(Program(metadata, b"", code, debug), (ctas, 1, 1), args)
    return [storage.view(array.dtype).reshape(array.shape) for storage, array in zip(storages, arrays.values())]


def each_thread(body, type="i32", dtype="int32", threads=64, **options):
    """What `body` leaves in `%r`, for each thread."""
    store = f"\n%at = getelementptr {type}, ptr addrspace(1) %out, i32 %t\nstore {type} %r, ptr addrspace(1) %at"
    return run(body.strip() + store, out=np.zeros(threads, dtype), **options)[0]
