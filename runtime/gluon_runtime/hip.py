"""AMD GPUs, through hip-python."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gluon_runtime.descriptor import Geometry
from gluon_runtime.errors import LaunchError
from gluon_runtime.gpu import Gpu, GpuExecutable
from gluon_runtime.operands import checked_grid
from gluon_runtime.packing import CONFIG
from gluon_runtime.program import Param, Program

_WITHOUT_GPU = "To run without a GPU, use gluon.device('emu:gfx942')"
_RENAMED = {
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "MemAllocAsync": "MallocAsync",
    "MemFreeAsync": "FreeAsync",
    "MemsetD8Async": "MemsetAsync",
    "CtxSynchronize": "DeviceSynchronize",
    "StreamCreate": "StreamCreateWithFlags",
    "EventCreate": "EventCreateWithFlags",
}


@cache
def _binding() -> Any:
    try:
        from rocm.bindings import hip
    except ImportError:
        raise LaunchError(
            f"launching on HIP needs ROCm's driver and `pip install rocm-bindings-hip`. {_WITHOUT_GPU}"
        ) from None
    if not hip.has_symbol("hipInit"):
        where = os.environ.get("ROCM_PATH", "ROCm's default folder")
        raise LaunchError(f"no ROCm driver is installed (libamdhip64.so is not in {where}). {_WITHOUT_GPU}")
    _check(hip.hipInit(0)[0], "starting the ROCm driver")
    return hip


def _check(status: Any, action: str) -> None:
    if status:
        raise LaunchError(f"{action} failed with {getattr(status, 'name', status)}")


def _call(name: str, *args: Any) -> Any:
    status, *outputs = getattr(_binding(), f"hip{name}")(*args)
    _check(status, f"hip{name}")
    return outputs[0] if outputs else None


def driver_version() -> str:
    version = _call("RuntimeGetVersion")
    return f"{version // 10**7}.{version // 10**5 % 100}"


class HipDevice(Gpu):
    kind = "hip"

    @staticmethod
    def count() -> int:
        return _call("GetDeviceCount")

    def __init__(self, index: int) -> None:
        super().__init__()
        if index >= self.count():
            raise LaunchError(f"there is no device hip:{index}: the driver sees {self.count()} GPUs")
        properties = _call("GetDeviceProperties", index)
        self.name, self.index, self.model = f"hip:{index}", index, str(properties.name)
        self.target = str(properties.gcnArchName).partition(":")[0]  # without features such as ":xnack-"
        self.warp_size, self.multiprocessors = properties.warpSize, properties.multiProcessorCount
        self.max_shared = properties.sharedMemPerBlock

    @contextmanager
    def activated(self) -> Iterator[None]:
        previous = _call("GetDevice")
        if previous != self.index:
            _call("SetDevice", self.index)
        try:
            yield
        finally:
            if previous != self.index:
                _call("SetDevice", previous)

    def call(self, name: str, *args: Any) -> Any:
        if name == "MemcpyAsync":
            args = (*args[:3], _binding().hipMemcpyKind.hipMemcpyDefault, args[3])
        with self.activated():
            return _call(_RENAMED.get(name, name), *args)

    def _load(self, program: Program) -> GpuExecutable:
        return _HipExecutable(self, program)


class _HipExecutable(GpuExecutable):
    handle_size = 8

    def __init__(self, gpu: HipDevice, program: Program) -> None:
        super().__init__(gpu, program)
        self._binary = program.binary  # HIP may read the code object as late as the first launch
        self.submit = self._submit if gpu.count() == 1 else self._submit_on_own_device

    def submit_arguments(self, config: int, pointers: int) -> tuple[Any, ...]:
        return (ctypes.c_char * CONFIG.size).from_address(config), pointers

    def _submit(self, config: Any, pointers: int) -> int:
        *dimensions, stream = CONFIG.unpack(config)
        if dimensions[0] * dimensions[3] >> 32 or (dimensions[1] | dimensions[2]) >> 31:  # HIP would wrap around
            checked_grid(dimensions[:3], self.metadata)
        if self.metadata.launch_cooperative_grid:
            return _binding().hipModuleLaunchCooperativeKernel(self.function, *dimensions, stream, pointers)[0]
        return _binding().hipModuleLaunchKernel(self.function, *dimensions, stream, pointers, None)[0]

    def _submit_on_own_device(self, config: Any, pointers: int) -> int:
        with self.gpu.activated():
            return self._submit(config, pointers)

    def recover(self, status: int, arguments: tuple[Any, ...]) -> None:
        _check(status, f"launching {self.metadata.name}")

    def descriptor_encoder(self, param: Param) -> Callable[[Geometry], bytes]:
        rank = len(param.tile.block_shape) if param.tile else 0

        def encode(geometry: Geometry) -> bytes:
            geometry.check(param.dtype, rank, 1)
            return geometry.address.to_bytes(8, "little")

        return encode
