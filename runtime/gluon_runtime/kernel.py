"""A compiled kernel with its Python signature: checked launches, saving and loading."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, Self

from gluon_runtime import archive
from gluon_runtime.arrays import ArrayView
from gluon_runtime.descriptor import DescriptorView
from gluon_runtime.devices import Device, Executable, choose_device
from gluon_runtime.dispatch import Call, Dispatcher, Leaf, Plan, bind
from gluon_runtime.elements import ITEMSIZE, integer_range, is_float
from gluon_runtime.errors import LaunchError
from gluon_runtime.operands import Operand, arrays_in, as_operand, checked_grid, unwrap
from gluon_runtime.probes import profiles, sanitizes
from gluon_runtime.probes.formats import REPORT, TIMELINE
from gluon_runtime.program import Metadata, Param, Program


@archive.storable
@dataclass(frozen=True)
class Fixed:
    """An argument that was compiled in."""

    text: str  # as `spell` gives it


@archive.storable
@dataclass(frozen=True)
class Passed:
    """An argument that is the program's next `Param`."""

    within_2gb: bool = False
    layout: str = ""  # of a descriptor, as `spell` gives it
    signless: bool = False  # whether signed and unsigned integers of the `Param`'s width are both welcome


Binding = Fixed | Passed | tuple["Binding", ...]


@archive.storable
@dataclass(frozen=True)
class Parameter:
    """A parameter of the kernel's Python function."""

    name: str
    binding: Binding
    optional: bool = False  # a constexpr, which a launch may leave out
    default: tuple[Any, ...] = ()  # one number or None, or nothing


def spell(value: Any) -> str:
    """A text for a constant that is the same in every process."""
    value = unwrap(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(spell, value))})"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


class Kernel:
    """Compiled code for one target. `kernel[grid](*args)` launches it, with or without the constexpr arguments.

    Args:
        program: The binary and its metadata.
        signature: What the arguments of a launch are checked against, or None.
    """

    def __init__(self, program: Program, signature: tuple[Parameter, ...] | None = None) -> None:
        self.program = program
        flat = (Parameter(param.name, Passed(signless=True)) for param in program.metadata.params)
        self.signature = tuple(flat) if signature is None else signature
        self._executables: dict[Device, Executable] = {}

    @property
    def metadata(self) -> Metadata:
        return self.program.metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def n_regs(self) -> int:
        return self.metadata.n_regs

    @property
    def n_spills(self) -> int:
        return self.metadata.n_spills

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(p.name for p in self.signature)}) for {self.metadata.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.program, self.signature)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `gluon_runtime.load` to `path`."""
        archive.write_atomically(path, archive.dumps({"program": self.program, "signature": self.signature}))

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return MethodType(self._dispatcher.entry, () if grid is None else grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise LaunchError(f"a launch needs a grid: write {self.name}[grid](...)")

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.name, self._check_and_run)

    def _loaded_on(self, device: Device) -> Executable:
        if device not in self._executables:
            self._executables[device] = device.load(self.program)
        return self._executables[device]

    @cached_property
    def _passed_values(self) -> Callable[[Any], list[Any]]:
        """From all the arguments, in order, to those of the program."""
        paths = _paths_to_passed((*(parameter.binding for parameter in self.signature),), "args")
        return eval(f"lambda args: [{', '.join(paths)}]")

    def run_bound(
        self,
        device: Device,
        grid: Any,
        call: Call,
        operands: list[Operand],
        dispatcher: Dispatcher,
        is_current: Callable[[], bool] | None = None,
    ) -> None:
        """Launches on operands that suit the program, and teaches `dispatcher` to repeat it."""
        extents = checked_grid(call.grid(grid), self.metadata)
        kernel = profiles.to_launch(self) if profiles.active else self
        (executable := kernel._loaded_on(device)).run(extents, operands, call.stream())
        if not (profiles.active or self.program.probes) and all(
            view.place == device.name for view in arrays_in(operands)
        ):
            dispatcher.remember(call, device, executable, self, is_current)

    @property
    def _has_timeline(self) -> bool:
        return self.program.probes is not None and TIMELINE in self.program.probes.params

    def _with_timeline(self) -> Self:
        """This kernel as `profile=True` would have compiled it, if there is a compiler to do that."""
        return self

    def _check_and_run(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        call = self._bind(args, kwargs)
        params, operands = iter(self.metadata.params), list[Operand]()
        for parameter in self.signature:
            if parameter.name in call.values:
                value = call.values[parameter.name]
                call.plans[parameter.name] = self._match(parameter.name, parameter.binding, value, params, operands)
        pairs = zip(self.metadata.params, operands)
        device = choose_device(((p.name, view) for p, o in pairs for view in arrays_in([o])), self.metadata.target)
        self.run_bound(device, grid, call, operands, self._dispatcher)
        return self

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Positional arguments skip the constexprs, unless there are more of them than other parameters."""
        everything = [parameter.name for parameter in self.signature]
        if unknown := [name for name in kwargs if name not in everything and name != "stream"]:
            raise LaunchError(f"{self.name} has no parameter '{unknown[0]}', and its options were fixed when compiling")
        required = [p.name for p in self.signature if not p.optional]
        if len(args) <= len([name for name in required if name not in kwargs]):
            names = required + [p.name for p in self.signature if p.optional and p.name in kwargs]
        else:
            given = {*everything[: len(args)], *required, *kwargs}
            names = [name for name in everything if name in given]
        return bind(self.name, names, {p.name: p.default[0] for p in self.signature if p.default}, args, kwargs)

    def _match(self, name: str, binding: Binding, value: Any, params: Iterator[Param], out: list[Operand]) -> Plan:
        if isinstance(binding, tuple):
            if not isinstance(value, tuple | list) or len(value) != len(binding):
                raise LaunchError(f"{self.name}: argument '{name}': expected a tuple of {len(binding)}")
            return [self._match(f"{name}[{i}]", *pair, params, out) for i, pair in enumerate(zip(binding, value))]
        try:
            if isinstance(binding, Fixed):
                if spell(value) != binding.text:
                    raise LaunchError(f"the kernel was compiled for {binding.text}, not {spell(value)[:80]}")
                return None
            param = next(params)
            out.append(_checked(param, binding, value))
            return Leaf(param.divisibility)
        except LaunchError as error:
            raise LaunchError(f"{self.name}: argument '{name}': {error}") from None


def _checked(param: Param, binding: Passed, value: Any) -> Operand:
    operand = as_operand(value)
    if param.kind == "scalar":
        return checked_scalar(operand, value, param.dtype, param.divisibility, binding.signless)
    if param.kind == "pointer" and value is None:
        return None
    if param.kind == "pointer" and isinstance(operand, ArrayView):
        view = operand
    elif param.kind == "descriptor" and isinstance(operand, DescriptorView):
        view = operand.base
        if param.tile and operand.block_shape != param.tile.block_shape:
            raise LaunchError(f"expected the block shape {param.tile.block_shape}, not {operand.block_shape}")
        if binding.layout and operand.layout is not None and spell(operand.layout) != binding.layout:
            raise LaunchError(f"expected the layout {binding.layout}, not {spell(operand.layout)}")
    else:
        expected = "an array" if param.kind == "pointer" else "a TensorDescriptor"
        raise LaunchError(f"expected {expected} of {param.dtype}, not a {type(value).__name__}")
    if view.dtype != param.dtype and not (binding.signless and view.dtype.replace("u", "i") == param.dtype):
        raise LaunchError(f"expected the dtype {param.dtype}, not {view.dtype}")
    if view.address % param.divisibility:
        raise LaunchError(f"the kernel was compiled for an address that is aligned to {param.divisibility} bytes")
    if binding.within_2gb and not view.within_2gb():
        raise LaunchError("the kernel was compiled for an allocation of under 2 GiB")
    return operand


def checked_scalar(operand: Operand, value: Any, dtype: str, divisibility: int = 1, signless: bool = False) -> Operand:
    """`operand`, which came from `value`, as a number of type `dtype`."""
    if not isinstance(operand, int | float if is_float(dtype) else int):
        raise LaunchError(f"expected a number of dtype {dtype}, not a {type(value).__name__}")
    if is_float(dtype):
        return float(operand)
    number, valid = int(operand), integer_range(dtype)
    if signless and valid.stop <= number < valid.stop - valid.start:
        number -= valid.stop - valid.start
    if number not in valid:
        raise LaunchError(f"{operand} does not fit in {dtype}")
    if number % divisibility:
        raise LaunchError(f"the kernel was compiled for a multiple of {divisibility}, not {operand}")
    return bool(number) if dtype == "i1" else number


def load(path: str | os.PathLike[str]) -> Kernel:
    """Reads the kernel that `save` wrote to `path`. This needs no compiler, and runs no code from the file."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise LaunchError(f"cannot read the kernel {os.fspath(path)}: {error.strerror}") from None
    content = archive.loads(data, os.fspath(path))
    try:
        kernel = Kernel(content["program"], content["signature"])
        is_sound = _is_sound(kernel)
    except (TypeError, LookupError, AttributeError):
        is_sound = False
    if not is_sound:
        raise LaunchError(f"{os.fspath(path)} is damaged: it does not describe a kernel")
    if sanitizes() and not (kernel.program.probes and REPORT in kernel.program.probes.params):
        warnings.warn(
            f"GLUON_SANITIZE cannot check {os.fspath(path)}: it was saved without sanitize=True", stacklevel=2
        )
    return kernel


def _is_sound(kernel: Kernel) -> bool:
    """Launchers are generated from these fields, so a file may put nothing else into them."""
    metadata = kernel.metadata
    names = [metadata.name, metadata.target, *(parameter.name for parameter in kernel.signature)]
    counts = [metadata.num_warps, metadata.warp_size, metadata.num_ctas, metadata.cluster_size]
    counts += [param.divisibility for param in metadata.params]
    return (
        all(type(name) is str for name in names)
        and all(type(count) is int and count > 0 for count in counts)
        and all(param.dtype in ITEMSIZE for param in metadata.params)
        and sum(len(_paths_to_passed(parameter.binding, "")) for parameter in kernel.signature) == len(metadata.params)
    )


def _paths_to_passed(binding: Binding, path: str) -> list[str]:
    if isinstance(binding, tuple):
        return [found for i, item in enumerate(binding) for found in _paths_to_passed(item, f"{path}[{i}]")]
    return [path] * isinstance(binding, Passed)
