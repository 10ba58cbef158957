"""NVIDIA's lowerings. Importing this fills the table `gluon.nvidia.lower.emitter.nvidia_lowers`."""

import gluon.codegen.lower  # noqa: F401
from gluon.nvidia.lower import approximate, integers, mma, partitions, tensor_memory, wgmma  # noqa: F401
from gluon.nvidia.lower.emitter import nvidia_lowers

nvidia_lowers.defer(__name__, "sync", "tma", "async_copy", "cluster", "bulk", "gather", "tcgen05", "user_asm")
