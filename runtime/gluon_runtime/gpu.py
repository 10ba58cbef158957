"""What CUDA and HIP have in common: memory, streams, events, and launches on arrays of any library."""

from __future__ import annotations

import copy
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from gluon_runtime.arrays import (
    CUPY,
    HOST,
    LIBRARIES,
    TORCH,
    ArrayView,
    Library,
    array_info,
    checked_shape,
    dense_strides,
)
from gluon_runtime.descriptor import DescriptorView, Geometry
from gluon_runtime.devices import Device, Executable
from gluon_runtime.elements import ITEMSIZE, element_type, numpy_dtype
from gluon_runtime.errors import LaunchError
from gluon_runtime.locks import Lock
from gluon_runtime.operands import Grid, Operand, arrays_in, stream_handle
from gluon_runtime.packing import layout_of, make_launcher
from gluon_runtime.program import Param, Program
from gluon_runtime.scratch import Scratch

_NON_BLOCKING = 1
_NO_TIMING = 2


class Gpu(Device):
    """A device behind a driver. Calls go by CUDA's names without their prefix, and handles are integers."""

    max_shared: int  # bytes for one CTA

    def __init__(self) -> None:
        self._loaded: dict[tuple[Any, bytes], GpuExecutable] = {}
        self._loading = Lock()
        self.scratch = Scratch(self)

    def call(self, name: str, *args: Any) -> Any:
        """Calls the driver on this device, and gives the output if there is one."""
        raise NotImplementedError

    def activated(self) -> AbstractContextManager[None]:
        """Makes this the driver's current device for a while."""
        raise NotImplementedError

    def _load(self, program: Program) -> GpuExecutable:
        raise NotImplementedError

    def load(self, program: Program) -> Executable:
        """Code is never unloaded, since a captured graph may hold it, and so it is loaded only once."""
        if program.probes:
            from gluon_runtime.probes.launching import Instrumented, with_all_parameters

            return Instrumented(self, program, self.load(with_all_parameters(program)).run)
        metadata = program.metadata
        if metadata.shared > self.max_shared:
            raise LaunchError(
                f"{metadata.name} needs {metadata.shared} bytes of shared memory, "
                f"but {self.name} ({self.model}) has {self.max_shared}"
            )
        with self._loading:
            if (metadata, program.binary) not in self._loaded:
                self._loaded[metadata, program.binary] = self._load(program)
            return self._loaded[metadata, program.binary]

    def allocate(self, size: int) -> int:
        return int(self.call("MemAlloc", max(size, 1)))

    def release(self, handle: int, how: str = "MemFree") -> None:
        with suppress(LaunchError):  # after a kernel's fault every call fails, and the first error says it all
            self.call(how, handle)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        if size:
            self.call("MemcpyAsync", destination, source, size, stream)

    def wait_for(self, stream: int) -> None:
        self.call("StreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        """Whether work on the stream is being recorded into a graph, and so cannot be waited for."""
        return bool(int(self.call("StreamIsCapturing", stream)))

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for the present work on `first`."""
        event = int(self.call("EventCreate", _NO_TIMING))
        try:
            self.call("EventRecord", event, first)
            self.call("StreamWaitEvent", then, event, 0)
        finally:
            self.release(event, "EventDestroy")

    def current_stream(self) -> int:
        """The current stream of torch or CuPy if one of them has left the default stream, which is 0."""
        torch = sys.modules.get("torch")
        in_use = [TORCH] * bool(torch and torch.cuda.is_initialized()) + [CUPY] * ("cupy" in sys.modules)
        return next((stream for library in in_use if (stream := library.stream_getter(self.index)())), 0)

    def synchronize(self) -> None:
        self.call("CtxSynchronize")

    def empty(self, shape: int | Sequence[int], dtype: Any) -> DeviceArray:
        return DeviceArray(self, checked_shape(shape), element_type(dtype))

    def array(self, source: Any) -> DeviceArray:
        import numpy as np

        view = array_info(np.asarray(source, order="C"))
        result = DeviceArray(self, view.shape, view.dtype)
        self.copy(result.address, view.address, result.nbytes, 0)
        self.wait_for(0)
        return result

    def stream(self) -> Stream:
        return Stream(self)

    def event(self) -> Event:
        return Event(self)


def _release_with(owner: object, gpu: Gpu, handle: int, how: str) -> int:
    weakref.finalize(owner, gpu.release, handle, how).atexit = False
    return handle


class Stream:
    """A queue of work that runs independently of the default stream."""

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.ptr = _release_with(self, device, int(device.call("StreamCreate", _NON_BLOCKING)), "StreamDestroy")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def synchronize(self) -> None:
        self.device.wait_for(self.ptr)

    def wait_event(self, event: Event) -> None:
        self.device.call("StreamWaitEvent", self.ptr, event.handle, 0)


class Event:
    """A point in a stream's work."""

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.handle = _release_with(self, device, int(device.call("EventCreate", 0)), "EventDestroy")

    def record(self, stream: Any = None) -> None:
        handle = self.device.current_stream() if stream is None else stream_handle(stream)
        self.device.call("EventRecord", self.handle, handle)

    def synchronize(self) -> None:
        self.device.call("EventSynchronize", self.handle)

    def elapsed_time(self, end: Event) -> float:
        """Milliseconds from this event to `end`, for which it waits."""
        end.synchronize()
        return self.device.call("EventElapsedTime", self.handle, end.handle)


class DeviceArray:
    """A row-major array in a GPU's memory, for programs that use no array library. It uses the default stream."""

    def __init__(self, device: Gpu, shape: tuple[int, ...], dtype: str) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * ITEMSIZE[dtype]
        self.address = _release_with(self, device, device.allocate(self.nbytes), "MemFree")
        self._base: DeviceArray | None = None  # keeps a view's memory alive

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self.device.name})"

    def reshape(self, shape: Sequence[int]) -> DeviceArray:
        """The same memory as an array of `shape`."""
        if math.prod(shape := checked_shape(shape)) != self.size:
            raise LaunchError(f"an array of the shape {self.shape} cannot take the shape {shape}")
        view = copy.copy(self)
        view.shape, view._base = shape, self
        return view

    def zero_(self, stream: Any = 0) -> DeviceArray:
        self.device.call("MemsetD8Async", self.address, 0, self.nbytes, stream_handle(stream))
        return self

    def numpy(self) -> Any:
        """A copy on the host, made after all work on the device has finished."""
        import numpy as np

        result = np.empty(self.shape, numpy_dtype(self.dtype))
        self.device.synchronize()
        self.device.copy(result.ctypes.data, self.address, self.nbytes, 0)
        self.device.wait_for(0)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)


class _DeviceArrays(Library):
    address_source = "{0}.address"
    identity_source = "{0}.dtype, {0}.device"
    storage_source = "{0}.nbytes"

    def view(self, array: DeviceArray) -> ArrayView:
        strides = dense_strides(array.shape)
        return ArrayView(array.address, array.dtype, array.shape, strides, array.device.name, self, array)

    def stream_getter(self, index: int) -> Callable[[], int]:
        return lambda: 0

    def allocator(self, view: ArrayView) -> Callable[..., DeviceArray]:
        device, dtype = view.owner.device, view.dtype
        return lambda shape, strides: device.empty(shape, dtype)


LIBRARIES[DeviceArray] = _DeviceArrays()


class GpuExecutable:
    """A loaded kernel. Each vendor adds the rest of `packing.Submitter`."""

    handle_size: int  # bytes that stand for a descriptor's base
    attributes = b""
    submit: Callable[..., int]

    def __init__(self, gpu: Gpu, program: Program) -> None:
        self.gpu, self.metadata = gpu, program.metadata
        module = gpu.call("ModuleLoadData", program.binary)
        self.function = int(gpu.call("ModuleGetFunction", module, self.metadata.name.encode()))
        self._params = self.metadata.params + (Param("scratch", "pointer", "u8"),) * bool(self.metadata.global_scratch)
        self.layout = layout_of(self._params, self.handle_size)
        self._launchers: dict[tuple[bool, ...], Callable[..., None]] = {}

    def submit_arguments(self, config: int, pointers: int) -> tuple[Any, ...]:
        raise NotImplementedError

    def descriptor_encoder(self, param: Param) -> Callable[[Geometry], bytes]:
        raise NotImplementedError

    def recover(self, status: int, arguments: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def launcher(self, passed: tuple[bool, ...]) -> Callable[..., None]:
        if passed not in self._launchers:
            if self.metadata.global_scratch:
                launch = make_launcher(self, self._params, (*passed, True))
                self._launchers[passed] = self.gpu.scratch.supply(self.metadata, launch)
            else:
                self._launchers[passed] = make_launcher(self, self._params, passed)
        return self._launchers[passed]

    def run(self, grid: Grid, operands: Sequence[Operand], stream: int | None) -> None:
        if 0 in grid:
            return
        gpu, views = self.gpu, list(arrays_in(operands))
        getters = [view.library.stream_getter(gpu.index) for view in views if view.place != HOST]
        streams = [getter() for getter in getters if getter]
        if stream is None:
            stream = streams[0] if streams else gpu.current_stream()
            others = set(streams) - {stream}
        else:
            others = set()
        untold = None in getters  # such arrays are ready on the default stream, and may be used next on any stream
        with gpu.activated(), ExitStack() as stack:
            for other in others | ({0} - {stream} if untold else set()):
                gpu.order(other, stream)
            shifts: dict[ArrayView, int] = {}
            if travelling := [view for view in views if view.place == HOST and not view.library.is_pinned(view)]:
                from gluon_runtime import staging

                shifts = stack.enter_context(staging.on_gpu(gpu, travelling, stream))
            values = [_raw_value(operand, shifts) for operand in operands]
            self.launcher((True,) * len(values))(grid, stream, *values)
            for other in others:
                gpu.order(stream, other)
            is_pinned = any(view.place == HOST for view in views) and not travelling
            if untold or (is_pinned and not gpu.is_capturing(stream)):
                gpu.wait_for(stream)


def _raw_value(operand: Operand, shifts: dict[ArrayView, int]) -> Any:
    if isinstance(operand, DescriptorView):
        return _raw_value(operand.base, shifts), *operand.geometry[1:]
    if isinstance(operand, ArrayView):
        return operand.address + shifts.get(operand, 0)
    return 0 if operand is None else operand
