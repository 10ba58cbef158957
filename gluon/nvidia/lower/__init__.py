"""NVIDIA's lowerings. Importing this fills the table `gluon.nvidia.emitter.nvidia_lowers`."""

import gluon.codegen.lower  # noqa: F401
from gluon.nvidia.lower import async_copy, mma, partitions, sync, tma, user_asm, wgmma  # noqa: F401
