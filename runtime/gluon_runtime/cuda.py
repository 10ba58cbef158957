"""NVIDIA GPUs, through the driver's primary context.

cuda-python makes every call but the two that a launch may need. Those go straight to the driver with ctypes, on
arguments that are built once.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from gluon_runtime.descriptor import Geometry, Window
from gluon_runtime.elements import ITEMSIZE
from gluon_runtime.errors import LaunchError
from gluon_runtime.gpu import Gpu, GpuExecutable
from gluon_runtime.packing import ATTRIBUTES
from gluon_runtime.program import Metadata, Param, Program
from gluon_runtime.tma import check_tensor_map

_WITHOUT_GPU = "To run without a GPU, use gluon.device('emu:sm_90')"
_FOR_CUDA_12 = 'update the driver, or `pip install "gluon-dsl[cu12]"` and compile the kernel again'
_WRONG_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_HANDLE
_KERNEL_FAULTS = (700, 710, 714, 715, 716, 717, 718, 719, 721)  # the last: tensor memory was not freed
_PORTABLE_CLUSTER = 8

_ATTRIBUTE = struct.Struct("<I4x3I52x")  # CUlaunchAttribute
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6

_NOWHERE = 256  # an aligned address that is never mapped
MAP_SIZE = 128
_MAP_TYPES = {"u16": 1, "i16": 1, "u32": 2, "i32": 3, "u64": 4, "i64": 5, "fp16": 6, "fp32": 7, "fp64": 8, "bf16": 9}
_MAP_BYTES, _MAP_TF32, _MAP_PADDED_FP4 = 0, 11, 14
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_MAP_PROMOTE_128_BYTES = 2
SMALL_TENSOR, LARGE_TENSOR_BIT = 128 << 10, 64 + 21


class _Driver:
    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise LaunchError(f"no CUDA driver is installed ({error}). {_WITHOUT_GPU}") from None
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise LaunchError(f"launching on CUDA needs `pip install cuda-bindings` ({error})") from None
        self.binding = driver
        try:
            self.call("Init", 0)
        except (LaunchError, RuntimeError) as error:
            raise LaunchError(
                f"the CUDA driver cannot start: {error}. A process that was forked after its parent used CUDA "
                f"cannot use it; spawn it instead. {_WITHOUT_GPU}"
            ) from None
        self.version = self.call("DriverGetVersion")

    def call(self, name: str, *args: Any) -> Any:
        status, *outputs = getattr(self.binding, f"cu{name}")(*args)
        self.check(int(status), f"cu{name}")
        return outputs[0] if outputs else None

    def check(self, status: int, action: str) -> None:
        if not status:
            return
        name, text = ctypes.c_char_p(), ctypes.c_char_p()
        self.library.cuGetErrorName(status, ctypes.byref(name))
        self.library.cuGetErrorString(status, ctypes.byref(text))
        message = (
            f"{action} failed with {(name.value or b'error %d' % status).decode()}: {(text.value or b'').decode()}"
        )
        if status in _KERNEL_FAULTS:
            message += ". A kernel has faulted; the emulator (GLUON_DEVICE=emu:...) names the line"
        raise LaunchError(message)


@cache
def _driver() -> _Driver:
    return _Driver()


def newest_cuda() -> int:
    """Such as 12080 for a driver that supports CUDA 12.8, or 0 without a driver. This does not start the driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def driver_version() -> str:
    version = _driver().version
    return f"{version // 1000}.{version % 1000 // 10}"


class CudaDevice(Gpu):
    kind = "cuda"
    warp_size = 32

    @staticmethod
    def count() -> int:
        return _driver().call("DeviceGetCount")

    def __init__(self, index: int) -> None:
        super().__init__()
        self.driver = _driver()
        if index >= self.count():
            raise LaunchError(f"there is no device cuda:{index}: the driver sees {self.count()} GPUs")
        self.name, self.index = f"cuda:{index}", index
        self._handle = self.driver.call("DeviceGet", index)
        self._context: int | None = None
        self.model = self.driver.call("DeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        self._capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.target = "sm_{}{}".format(*self._capability)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.max_shared = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.binding.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.driver.call("DeviceGetAttribute", attribute, self._handle)

    def can_run(self, target: str) -> bool:
        """Ampere's code runs on later chips of its family. From Hopper on, code is specific to one chip."""
        # See workarounds.SM87_STANDS_ALONE.
        is_family = self._capability[0] == 8 and "sm_87" not in (target, self.target)
        return target == self.target or (is_family and "sm_80" <= target < self.target)

    @contextmanager
    def activated(self) -> Iterator[None]:
        """A thread without a context keeps that of the first GPU, which CUDA's own runtime would give it."""
        if self._context is None:
            self._context = int(self.driver.call("DevicePrimaryCtxRetain", self._handle))
        previous = int(self.driver.call("CtxGetCurrent"))
        if previous != self._context:
            self.driver.call("CtxSetCurrent", self._context)
        try:
            yield
        finally:
            if previous != self._context and (previous or self.index):
                self.driver.call("CtxSetCurrent", previous)

    def call(self, name: str, *args: Any) -> Any:
        with self.activated():
            return self.driver.call(name, *args)

    def _load(self, program: Program) -> GpuExecutable:
        try:
            return CudaExecutable(self, program)
        except LaunchError as error:
            found = re.search(rb"release (\d+)\.\d+", program.binary)  # ptxas signs its work from CUDA 13 on
            if found and (needed := int(found[1])) > (major := self.driver.version // 1000):
                raise LaunchError(
                    f"{error}. {program.metadata.name} was assembled for CUDA {needed}, but the driver supports only "
                    f"CUDA {driver_version()}: {_FOR_CUDA_12 if major == 12 else 'update the driver'}"
                ) from None
            raise


class CudaExecutable(GpuExecutable):
    gpu: CudaDevice
    handle_size = MAP_SIZE

    def __init__(self, gpu: CudaDevice, program: Program) -> None:
        super().__init__(gpu, program)
        self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", self.metadata.shared)
        if self.metadata.num_ctas * self.metadata.cluster_size > _PORTABLE_CLUSTER:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        attributes = _launch_attributes(self.metadata)
        self._attribute_list = ctypes.create_string_buffer(b"".join(attributes))
        self.attributes = ATTRIBUTES.pack(ctypes.addressof(self._attribute_list) if attributes else 0, len(attributes))
        self.submit = gpu.driver.library.cuLaunchKernelEx
        self._encoders: dict[Param, _TensorMapEncoder] = {}  # recipes of the native launcher point into these

    def _allow(self, name: str, value: int) -> None:
        attribute = getattr(self.gpu.driver.binding.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        self.gpu.call("FuncSetAttribute", self.function, attribute, value)

    def submit_arguments(self, config: int, pointers: int) -> tuple[Any, ...]:
        return *map(ctypes.c_void_p.from_param, (config, self.function, pointers)), None

    def recover(self, status: int, arguments: tuple[Any, ...]) -> None:
        """Launches do not ask for the thread's context first: the driver refuses a function of another context."""
        if status in _WRONG_CONTEXT:
            with self.gpu.activated():
                status = self.submit(*arguments)
        self.gpu.driver.check(status, f"launching {self.metadata.name}")

    def descriptor_encoder(self, param: Param) -> _TensorMapEncoder:
        return self._encoders.get(param) or self._encoders.setdefault(param, _TensorMapEncoder(self.gpu, param))


def _launch_attributes(metadata: Metadata) -> list[bytes]:
    cluster = metadata.num_ctas * metadata.cluster_size
    wanted = [
        (cluster > 1, (_CLUSTER_DIMENSION, cluster, 1, 1)),
        (metadata.launch_cooperative_grid, (_COOPERATIVE, 1, 0, 0)),
        (metadata.launch_pdl, (_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)),
    ]
    return [_ATTRIBUTE.pack(*fields) for is_wanted, fields in wanted if is_wanted]


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


class _TensorMapEncoder:
    """Encodes the tensor maps of one parameter. The driver lists dimensions innermost first."""

    def __init__(self, gpu: CudaDevice, param: Param) -> None:
        assert param.tile is not None
        self.gpu, self.param, self.tile = gpu, param, param.tile
        self.rank = self.tile.rank
        box = self.tile.box[::-1]
        if self.tile.fp4_padded:  # the driver counts 4-bit elements, and takes only rows of 128
            box = (128, *box[1:])
        self.type = _MAP_PADDED_FP4 if self.tile.fp4_padded else _MAP_TYPES.get(param.dtype, _MAP_BYTES)
        self.box = box
        self.tiled = _words(box), _words([1] * self.rank)
        self.pack = struct.Struct(f"<{self.rank}Q").pack

    def type_for(self, rounds_to_tf32: bool) -> int:
        return _MAP_TF32 if rounds_to_tf32 else self.type

    def last_arguments(self, padding: str) -> tuple[int, ...]:
        """No interleaving, the swizzle, the promotion to L2, and the fill."""
        return 0, _MAP_SWIZZLES[self.tile.swizzle], _MAP_PROMOTE_128_BYTES, int(padding == "nan")

    def _traversal(self, window: Window | None) -> tuple[Any, ...]:
        """The arguments that say which elements a copy takes."""
        if window is None:
            return self.tiled
        return _words(window.lower[::-1]), _words(window.upper[::-1]), *self.box, _words(window.steps[::-1])

    def __call__(self, geometry: Geometry) -> bytes:
        name, dtype, padded = self.param.name, self.param.dtype, self.tile.fp4_padded
        check_tensor_map(geometry, self.param)
        address, shape, strides, padding, rounds_to_tf32, window = geometry
        if 0 in shape:  # a map cannot be empty, so a copy through this one faults
            address, shape = _NOWHERE, tuple(extent or MAP_SIZE for extent in shape)
        memory = ctypes.create_string_buffer(2 * MAP_SIZE)
        skip = -ctypes.addressof(memory) % MAP_SIZE
        arguments = (
            ctypes.byref(memory, skip),
            self.type_for(rounds_to_tf32),
            self.rank,
            ctypes.c_void_p(address),
            self.pack(shape[-1] << padded, *shape[-2::-1]),
            self.pack(*[stride * ITEMSIZE[dtype] for stride in strides[-2::-1]], 0),
            *self._traversal(window),
            *self.last_arguments(padding),
        )
        library = self.gpu.driver.library
        encode = library.cuTensorMapEncodeIm2col if window else library.cuTensorMapEncodeTiled
        if encode(*arguments):  # perhaps the thread has no context
            with self.gpu.activated():
                action = f"encoding the descriptor '{name}' (shape {shape}, strides {strides}, box {self.tile.box})"
                self.gpu.driver.check(encode(*arguments), action)
        encoded = bytearray(memory.raw[skip : skip + MAP_SIZE])
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
        if span * ITEMSIZE[dtype] < SMALL_TENSOR:  # See workarounds.SMALL_TENSOR_MAPS_FAULT.
            encoded[LARGE_TENSOR_BIT // 8] &= ~(1 << LARGE_TENSOR_BIT % 8)
        return bytes(encoded)
