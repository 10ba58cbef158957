"""Stand-in drivers that the real bindings can call: two GPUs whose memory is host memory.

A stand-in makes its process believe that it has GPUs, so tests that use one run in a process of their own.
"""

import ctypes
import itertools
import os
import struct
import subprocess
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path

_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE, INVALID_CLUSTER_SIZE = 1, 2, 201, 400, 912


@dataclass
class Launch:
    name: str
    device: int
    grid: tuple
    block: tuple
    shared: int
    stream: int
    params: list  # bytes, of the sizes in `Driver.sizes`
    attributes: dict = field(default_factory=dict)


def put(address, code, value):
    ctypes.memmove(address, struct.pack(code, value), struct.calcsize(code))


def get(address, code):
    return struct.unpack(code, ctypes.string_at(address, struct.calcsize(code)))


def low(word):
    return word & 0xFFFFFFFF


class Driver:
    """What the vendors share. Methods named with `prefix` are entry points, which return an error or nothing."""

    def __init__(self, folder):
        self.launches, self.calls, self.memory, self.functions = [], [], {}, {}
        self.sizes = {}  # of each kernel's parameters, by its name or handle, which a real driver reads from the binary
        self.on_launch, self.is_capturing = None, False
        self.failures = {}
        self.local = threading.local()
        self.handles = itertools.count(0x1000, 16)
        self.library = ctypes.CDLL(str(self._build(Path(folder))), ctypes.RTLD_GLOBAL)
        self._handler = _HANDLER(self._handle)
        self.connect(True)

    def _build(self, folder):
        (folder / "lib").mkdir(parents=True, exist_ok=True)
        names = [name for name in dir(self) if name.startswith(self.prefix) and name[len(self.prefix)].isupper()]
        (folder / "entries.h").write_text("".join(f"ENTRY({name})\n" for name in names))
        path, source = folder / "lib" / self.soname, Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic-functions", f"-Wl,-soname,{self.soname}", f"-I{folder}"]
        subprocess.run(["gcc", *flags, str(source), "-o", str(path), "-ldl"], check=True)
        return path

    def connect(self, connected):
        address = ctypes.cast(self._handler, ctypes.c_void_p).value if connected else None
        ctypes.c_void_p.in_dll(self.library, "standin_handler").value = address

    def _handle(self, name, arguments):
        name = name.decode()
        method = getattr(self, name)
        arguments = arguments[: method.__code__.co_argcount - 1]
        self.calls.append((name, *arguments))
        try:
            return self.failures.get(name) or method(*arguments) or 0
        except Exception:
            traceback.print_exc()
            return 999

    def called(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _succeed(self, a, b):
        return 0

    def _new_handle(self, out):
        put(out, "Q", next(self.handles))

    def _allocate(self, out, size):
        if size > 1 << 30:
            return OUT_OF_MEMORY
        memory = ctypes.create_string_buffer(size + 256)
        address = ctypes.addressof(memory) + -ctypes.addressof(memory) % 256
        self.memory[address] = memory
        put(out, "Q", address)

    def _free(self, address):
        del self.memory[address]

    def _copy(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    def _fill(self, destination, value, size):
        ctypes.memset(destination, value & 255, size)

    def _capturing(self, stream, out):
        put(out, "i", self.is_capturing)

    def _elapsed(self, out):
        put(out, "f", 0.25)

    def _get_function(self, out, module, name):
        handle = next(self.handles)
        self.functions[handle] = ctypes.string_at(name).decode(), self.current
        put(out, "Q", handle)

    def _count(self, out):
        put(out, "i", 2)

    def _launch(self, function, grid, block, shared, stream, pointers, attributes):
        name, device = self.functions[function]
        if device != self.current:
            return INVALID_CONTEXT if self.current is None else INVALID_HANDLE
        if 0 in grid or grid[0] >> 31 or max(grid[1:]) > self.most_blocks:
            return INVALID_VALUE
        if grid[0] % attributes.get("CLUSTER_DIMENSION", [1])[0]:
            return INVALID_CLUSTER_SIZE
        # Kernels of one name may have fewer parameters than `sizes` says, and the runtime ends its list with a null.
        addresses = itertools.takewhile(bool, (get(pointers + 8 * i, "Q")[0] for i in itertools.count()))
        sizes = self.sizes.get(name) or self.sizes.get(function, ())
        params = [ctypes.string_at(address, size) for size, address in zip(sizes, addresses)]
        launch = Launch(name, device, grid, block, shared, stream, params, attributes)
        self.launches.append(launch)
        if self.on_launch:
            self.on_launch(launch)


class Cuda(Driver):
    prefix, soname, most_blocks = "cu", "libcuda.so.1", 65535
    version, capability = 13000, (9, 0)
    _texts = {
        "name": ctypes.create_string_buffer(b"CUDA_ERROR_STANDIN"),
        "text": ctypes.create_string_buffer(b"it failed"),
    }

    def __init__(self, folder):
        self.maps = {}  # the fields of each tensor map, by a hash that stands in its first word
        super().__init__(folder)

    @property
    def current(self):
        context = getattr(self.local, "context", 0)
        return context - 0x100 if context else None

    cuInit = cuCtxSynchronize = cuStreamSynchronize = cuStreamDestroy = cuStreamWaitEvent = Driver._succeed
    cuEventRecord = cuEventSynchronize = cuEventDestroy = Driver._succeed
    cuStreamCreate = cuEventCreate = cuModuleLoadData = Driver._new_handle
    cuMemAlloc = cuMemAllocAsync = Driver._allocate
    cuMemFree = cuMemFreeAsync = Driver._free
    cuStreamIsCapturing = Driver._capturing
    cuMemcpyAsync, cuMemsetD8Async, cuEventElapsedTime = Driver._copy, Driver._fill, Driver._elapsed
    cuModuleGetFunction, cuDeviceGetCount = Driver._get_function, Driver._count

    def cuDriverGetVersion(self, out):
        put(out, "i", self.version)

    def cuDeviceGet(self, out, index):
        put(out, "i", low(index))

    def cuDeviceGetName(self, out):
        put(out, "9s", b"Stand-in")

    def cuDeviceGetAttribute(self, out, attribute):
        put(out, "i", {16: 132, 75: self.capability[0], 76: self.capability[1], 97: 232448}[low(attribute)])

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, "Q", 0x100 + low(device))

    def cuCtxGetCurrent(self, out):
        put(out, "Q", getattr(self.local, "context", 0))

    def cuCtxSetCurrent(self, context):
        self.local.context = context

    def cuFuncSetAttribute(self, function, attribute, value):
        return 0

    def cuGetErrorName(self, status, out):
        put(out, "Q", ctypes.addressof(self._texts["name"]))

    def cuGetErrorString(self, status, out):
        put(out, "Q", ctypes.addressof(self._texts["text"]))

    def cuLaunchKernelEx(self, address, function, pointers):
        from cuda.bindings import driver

        config = driver.CUlaunchConfig(_ptr=address)  # the binding knows the structure independently of the runtime
        attributes = {}
        for position in range(config.numAttrs):
            entry = driver.CUlaunchAttribute(_ptr=get(address + 40, "Q")[0] + 72 * position)
            dim = entry.value.clusterDim
            attributes[entry.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_")] = dim.x, dim.y, dim.z
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        return self._launch(function, grid, block, config.sharedMemBytes, int(config.hStream), pointers, attributes)

    def cuTensorMapEncodeTiled(self, out, type, rank, address, shape, strides, box, steps, inter, swizzle, l2, fill):
        from cuda.bindings import driver

        rank = low(rank)
        if self.current is None:
            return INVALID_CONTEXT
        if out % 64 or address % 16 or get(steps, f"{rank}I") != (1,) * rank or low(inter):
            return INVALID_VALUE
        fields = {
            "type": driver.CUtensorMapDataType(low(type)).name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_"),
            "address": address,
            "shape": get(shape, f"{rank}Q"),
            "strides": get(strides, f"{rank - 1}Q"),
            "box": get(box, f"{rank}I"),
            "swizzle": driver.CUtensorMapSwizzle(low(swizzle)).name.removeprefix("CU_TENSOR_MAP_SWIZZLE_"),
            "nan": bool(low(fill)),
        }
        self._put_map(out, fields)

    def _put_map(self, out, fields):
        self.maps[number := hash((*fields.items(),))] = fields
        put(out, "128s", struct.pack("qq", number, -1))

    def cuTensorMapEncodeIm2col(
        self, out, type, rank, address, shape, strides, lower, upper, channels, pixels, steps, inter, swizzle, l2, fill
    ):
        count = low(rank)
        if not 3 <= count <= 5 or low(channels) > 256 or low(pixels) > 1024:
            return INVALID_VALUE
        ones = (ctypes.c_uint32 * count)(*[1] * count)
        box = unit = ctypes.addressof(ones)
        if status := self.cuTensorMapEncodeTiled(
            out, type, rank, address, shape, strides, box, unit, inter, swizzle, l2, fill
        ):
            return status
        corners = get(lower, f"{count - 2}i"), get(upper, f"{count - 2}i")
        window = {"box": (low(channels), low(pixels)), "corners": corners, "steps": get(steps, f"{count}I")}
        self._put_map(out, self.maps[get(out, "q")[0]] | window)

    def map_of(self, param):
        return self.maps[struct.unpack_from("q", param)[0]]


class Hip(Driver):
    prefix, soname, most_blocks = "hip", "libamdhip64.so", (1 << 31) - 1

    def __init__(self, folder):
        os.environ["ROCM_PATH"] = str(folder)
        super().__init__(folder)

    @property
    def current(self):
        return getattr(self.local, "device", 0)

    hipInit = hipDeviceSynchronize = hipStreamSynchronize = hipStreamDestroy = hipStreamWaitEvent = Driver._succeed
    hipEventRecord = hipEventSynchronize = hipEventDestroy = Driver._succeed
    hipStreamCreateWithFlags = hipEventCreateWithFlags = hipModuleLoadData = Driver._new_handle
    hipMalloc = hipMallocAsync = Driver._allocate
    hipFree = hipFreeAsync = Driver._free
    hipStreamIsCapturing = Driver._capturing
    hipMemcpyAsync, hipMemsetAsync, hipEventElapsedTime = Driver._copy, Driver._fill, Driver._elapsed
    hipModuleGetFunction, hipGetDeviceCount = Driver._get_function, Driver._count

    def hipRuntimeGetVersion(self, out):
        put(out, "i", 70200000)

    def hipGetDevice(self, out):
        put(out, "i", self.current)

    def hipSetDevice(self, index):
        self.local.device = low(index)

    def hipGetDevicePropertiesR0600(self, out):
        ctypes.memset(out, 0, 1472)
        put(out, "9s", b"Stand-in")
        put(out + 296, "Q", 65536)
        put(out + 308, "i", 64)
        put(out + 388, "i", 304)
        put(out + 1160, "32s", b"gfx942:sramecc+:xnack-")

    def hipModuleLaunchKernel(self, function, x, y, z, width, height, depth, shared, stream, pointers, attributes=()):
        grid, block = tuple(map(low, (x, y, z))), tuple(map(low, (width, height, depth)))
        return self._launch(function, grid, block, low(shared), stream, pointers, attributes or {})

    def hipModuleLaunchCooperativeKernel(self, function, x, y, z, width, height, depth, shared, stream, pointers):
        rest = shared, stream, pointers, {"COOPERATIVE": (1, 0, 0)}
        return self.hipModuleLaunchKernel(function, x, y, z, width, height, depth, *rest)

    def hipDrvLaunchKernelEx(self, address, function, pointers):
        from rocm.bindings import hip

        config, attributes = hip.HIP_LAUNCH_CONFIG.fromObj(address), {}  # the binding knows the structures
        for position in range(config.numAttrs):
            entry = int(config.attrs) + position * hip.hipLaunchAttribute().c_sizeof()
            name = hip.hipLaunchAttribute.fromObj(entry).id.name.removeprefix("hipLaunchAttribute")
            attributes[name] = get(entry + 8, "3I")
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        return self._launch(
            function, grid, block, config.sharedMemBytes, get(address + 32, "Q")[0], pointers, attributes
        )
