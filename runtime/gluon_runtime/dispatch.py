"""The fast path of `kernel[grid](...)`: generated code that remembers what the general path decided.

The general path binds, checks and specializes the arguments, and launches. Then it tells `Dispatcher.remember`, which
adds to the entry function a block for calls of that shape: the same keywords, and arguments of the same Python types.
The block reads just what the decision could depend on, looks the launcher up by that, and calls it:

    while len(args) == 2 and len(kwargs) == 0:
        try:
            x, n = args
            if type(x) is not Tensor or type(n) is not int: break
            address = x.data_ptr()
            launch, stream = table[choice of device, x.dtype, x.get_device(), not address & 15, kind of integer n]
        except Exception: break
        launch(grid, stream(), address, n)
        return

Whatever is new or wrong finds no entry and goes down the general path, which alone words the errors.

Where there is a `native` launcher, that is taught first and stands in front. Blocks are then made only for the calls
that it passes on.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gluon_runtime import native
from gluon_runtime.arrays import NEAR_BYTES, Library, library_of
from gluon_runtime.descriptor import TensorDescriptor
from gluon_runtime.devices import Device, Executable, chosen_device, environment_choice
from gluon_runtime.elements import integer_type
from gluon_runtime.errors import LaunchError
from gluon_runtime.locks import Lock
from gluon_runtime.operands import SIMPLE_TYPES, as_operand, freeze, stream_handle

if TYPE_CHECKING:
    from gluon_runtime.native.shortcuts import Shortcut

_SIGNATURE = "grid, /, *args, **kwargs"
_MAX_BLOCKS = 32
_MAX_ENTRIES = 4096  # in one block's table


class Leaf(NamedTuple):
    """An argument that is not a constant."""

    divisibility: int  # the compiled code depends on whether the value or address is a multiple of this power of two
    passed: bool = True  # False for an integer that was specialized away


class Unpacked(NamedTuple):
    """An argument that is passed as the tuple that `unpack` makes of it."""

    unpack: Callable[[Any], tuple[Any, ...]]
    plan: list[Plan]


Plan = Leaf | Unpacked | list["Plan"] | None  # None for a constant, a list for a tuple


@dataclass
class Call:
    """A call, bound to parameters."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with launch options
    positional: Sequence[str]  # the parameters that `args` went to
    values: dict[str, Any]  # by parameter, in order, with defaults
    plans: dict[str, Plan] = field(default_factory=dict)

    def grid(self, grid: Any) -> Any:
        return grid({**self.values, **self.kwargs}) if callable(grid) else grid

    def stream(self) -> int | None:
        stream = None if "stream" in self.values else self.kwargs.get("stream")
        return None if stream is None else stream_handle(stream)


class _Unsupported(Exception):
    """Calls of this shape always take the general path."""


class _Block:
    """The source for one shape of call."""

    def __init__(self, call: Call, device: Device, name_of: Callable[[Any], str]) -> None:
        self.name_of = name_of
        self.on_range = device.kind == "hip"
        self.on_gpu = device.kind in ("cuda", "hip")
        self.libraries: set[Library] = set()
        self.conditions = [f"len(args) == {len(call.args)}", f"len(kwargs) == {len(call.kwargs)}"]
        self.conditions += [f"{keyword!r} in kwargs" for keyword in call.kwargs]
        self.steps: list[str] = []  # assignments, and guards that start with "if"
        self.key = ["chosen_device()", "environment_choice()", "context()"]
        self.values: list[str] = []
        self.passed: list[bool] = []
        self.stream = "stream()"

        self.variables = {name: f"a{i}" for i, name in enumerate([*call.positional, *call.kwargs])}
        if call.args:
            self.steps.append(f"{''.join(self.variables[name] + ', ' for name in call.positional)}= args")
        self.steps += [f"{self.variables[keyword]} = kwargs[{keyword!r}]" for keyword in call.kwargs]
        for position, (name, value) in enumerate(call.values.items()):
            if name not in self.variables:
                self.variables[name] = f"d{position}"
                self.steps.append(f"d{position} = {name_of(value)}")
                if call.plans[name] is None and type(value) in SIMPLE_TYPES:
                    continue
            self._add(self.variables[name], value, call.plans[name])
        for keyword in (keyword for keyword in call.kwargs if keyword not in call.values):
            self._add_option(keyword, call.kwargs[keyword])
        if len(self.libraries) != 1:
            raise _Unsupported

    def _add_option(self, keyword: str, value: Any) -> None:
        variable = self.variables[keyword]
        if keyword == "stream" and value is not None:
            self.steps.append(f"if {variable} is None: break")
            self.stream = f"stream_handle({variable})"
        else:
            self._add(variable, value, None)

    def _guard_type(self, variable: str, value: Any) -> None:
        self.steps.append(f"if type({variable}) is not {self.name_of(type(value))}: break")

    def _add(self, variable: str, value: Any, plan: Plan) -> None:
        self._guard_type(variable, value)
        if plan is None:
            self.key.append(variable if type(value) in SIMPLE_TYPES else f"freeze({variable})")
        elif isinstance(plan, Unpacked):
            self.steps.append(f"{variable}_parts = {self.name_of(plan.unpack)}({variable})")
            self._add(f"{variable}_parts", plan.unpack(value), plan.plan)
        elif isinstance(plan, list):
            self.steps.append(f"[{', '.join(f'{variable}_{i}' for i in range(len(plan)))}] = {variable}")
            for i, (item, item_plan) in enumerate(zip(value, plan)):
                self._add(f"{variable}_{i}", item, item_plan)
        else:
            self.values.append(self._add_leaf(variable, value, plan.divisibility - 1))
            self.passed.append(plan.passed)

    def _add_leaf(self, variable: str, value: Any, mask: int) -> str:
        """Extends the key, and gives the source of the launcher's value."""
        if value is None:  # a null pointer
            return "0"
        if type(value) not in (int, float, bool) and type(number := as_operand(value)) in (int, float, bool):
            self.steps.append(f"{variable}_plain = {type(number).__name__}({variable})")  # a NumPy scalar, say
            variable, value = f"{variable}_plain", number
        if type(value) in (float, bool):
            return variable
        if type(value) is int:
            self.key.append(
                f"(({variable} == 1 or (2 if {variable} & {mask} else 3)) if -0x80000000 <= {variable} < 0x80000000 "
                f"else (integer_type({variable}), not {variable} & {mask}))"
            )
            return variable
        if isinstance(value, TensorDescriptor):
            base = f"{variable}_base"
            self.steps.append(f"{base} = {variable}.base")
            self._guard_type(base, value.base)
            address = self._add_array(base, value.base)
            fields = f"(*{variable}.shape,), (*{variable}.strides,), {variable}.padding"
            self.steps.append(f"{variable}_at = {address}, {fields}, {value.modes_source.format(variable)}")
            self.key.append(f"(*{variable}.block_shape,), {variable}.layout")
            if value.mode == "im2col":  # its block does not tell the tensor's rank
                self.key.append(f"len({variable}.shape)")
            return f"{variable}_at"
        address = self._add_array(variable, value)
        self.key.append(f"not {address} & {mask}")
        return address

    def _add_array(self, variable: str, value: Any) -> str:
        library = library_of(value)
        if library is None or not library.address_source:
            raise _Unsupported
        self.libraries.add(library)
        self.key.append(library.identity_source.format(variable))
        if self.on_range:
            self.key.append(f"{library.storage_source.format(variable)} <= {NEAR_BYTES}")
        self.steps.append(f"{variable}_at = {library.address_source.format(variable)}")
        if negated := library.negated_source.format(variable):
            # Asking is slow, and such a view is the imaginary part of complex numbers, so it is never aligned.
            self.key.append(f"({variable}_at & 15 and {negated})" if self.on_gpu else negated)
        return f"{variable}_at"

    def key_source(self) -> str:
        """The body of a function for the key of a call of this shape."""
        return _indented(
            [*(step for step in self.steps if not step.startswith("if ")), f"return {', '.join(self.key)}"]
        )

    def source(self, table: str) -> str:
        arguments = ", ".join(f"{name!r}: {variable}" for name, variable in self.variables.items())
        return _indented(
            [
                f"while {' and '.join(self.conditions)}:",
                " try:",
                *(f"  {step}" for step in self.steps),
                f"  launch, stream, is_current, result = {table}[{', '.join(self.key)}]",
                " except Exception: break",
                " if is_current and not is_current(): break",
                f" launch(grid({{{arguments}}}) if callable(grid) else grid, {self.stream}, {', '.join(self.values)})",
                " return result",
            ]
        )


def _indented(lines: list[str]) -> str:
    return "".join(f" {line}\n" for line in lines)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides `function` from torch.compile, which would trace the whole compiler. Its graph breaks there instead."""

    def call(*args: Any) -> Any:
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        return (disable(function) if disable else function)(*args)

    return call


_remembering: weakref.WeakSet[Any] = weakref.WeakSet()
_listing = Lock()


def enlist(memory: Any) -> None:
    """Makes `forget_all` call `memory.forget()`."""
    with _listing:
        _remembering.add(memory)


def forget_all() -> None:
    """Sends the next launch of every kernel down the general path."""
    with _listing:
        known = list(_remembering)
    for memory in known:
        memory.forget()


class Dispatcher:
    """Owns `entry(grid, *args, **kwargs)`, which falls back on `general(grid, args, kwargs)`.

    What was remembered under one value of `context()` is not used under another.
    """

    def __init__(self, name: str, general: Callable[..., Any], context: Callable[[], Any] = tuple) -> None:
        self._name = name
        self._lock = Lock()
        self._blocks: dict[str, tuple[dict[Any, Any], Callable[..., Any], str]] = {}
        self._namespace: dict[str, Any] = {
            "general": untraced(general),
            "context": context,
            "chosen_device": chosen_device,
            "environment_choice": environment_choice,
            "freeze": freeze,
            "integer_type": integer_type,
            "stream_handle": stream_handle,
        }
        self._shortcut: Shortcut | None = None
        self.entry = self._in_python = self._define_entry()

    def _name_of(self, value: Any) -> str:
        self._namespace[f"object_{id(value):x}"] = value
        return f"object_{id(value):x}"

    def _define(self, signature: str, body: str) -> Any:
        scope: dict[str, Any] = {}
        exec(compile(f"def launch({signature}):\n{body}", f"<launch of {self._name}>", "exec"), self._namespace, scope)
        return scope["launch"]

    def _define_entry(self) -> Any:
        blocks = "".join(source for _, _, source in self._blocks.values())
        return self._define(_SIGNATURE, f"{blocks} return general(grid, args, kwargs)\n")

    def remember(
        self, call: Call, device: Device, executable: Executable, result: Any, is_current: Callable[[], bool] | None
    ) -> None:
        """Makes calls like this one launch `executable` and return `result`, as long as `is_current()`.

        The call's arrays must all be on `device`.
        """
        enlist(self)
        if device.kind == "cuda" and native.is_enabled():
            if native.is_put_off(executable) or self._teach_native(call, device, executable, result, is_current):
                return
        with self._lock:
            try:
                block = _Block(call, device, self._name_of)
            except _Unsupported:
                return
            launch = executable.launcher(tuple(block.passed))
            shape = block.source("table")
            if launch is None or (shape not in self._blocks and len(self._blocks) == _MAX_BLOCKS):
                return
            if shape not in self._blocks:
                table: dict[Any, Any] = {}
                key_of = self._define("args, kwargs", block.key_source())
                self._blocks[shape] = table, key_of, block.source(self._name_of(table))
                self._in_python.__code__ = self._define_entry().__code__  # in place, since callers may hold it
            table, key_of, _ = self._blocks[shape]
            if len(table) == _MAX_ENTRIES:
                table.clear()
            stream = block.libraries.pop().stream_getter(device.index)
            table[key_of(call.args, call.kwargs)] = launch, stream, is_current, result

    def _teach_native(self, call: Call, device: Device, *launch: Any) -> bool:
        from gluon_runtime.native import launches, shortcuts

        if not (loaded := shortcuts.load()):
            return False
        with self._lock:
            if not self._shortcut:
                held, self._in_python = self._in_python, self._define_entry()
                contexts = [self._namespace[name] for name in ("chosen_device", "environment_choice", "context")]
                self._shortcut = shortcuts.Shortcut(loaded, self._in_python, contexts)
                # torch.compile warns of a builtin that it does not know, but breaks its graph quietly at this wrapper.
                self.entry = self._namespace["entry"] = staticmethod(self._shortcut.entry)
                held.__code__ = self._define(_SIGNATURE, " return entry(grid, *args, **kwargs)\n").__code__
        return launches.teach(self._shortcut, call, device.index, *launch)

    def forget(self) -> None:
        if self._shortcut:
            self._shortcut.forget()
        with self._lock:
            for table, _, _ in self._blocks.values():
                table.clear()


def bind(
    kernel: str, names: Sequence[str], defaults: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    """Binds a call to the parameters `names`. Keywords that name no parameter are left for the caller to judge."""
    if len(args) > len(names):
        raise LaunchError(f"{kernel} takes {len(names)} arguments ({', '.join(names)}), but {len(args)} were given")
    given = dict(zip(names, args))
    if twice := [name for name in kwargs if name in given]:
        raise LaunchError(f"{kernel} got the argument '{twice[0]}' twice, by position and by keyword")
    given = {**defaults, **given, **kwargs}
    if missing := [name for name in names if name not in given]:
        raise LaunchError(
            f"{kernel} is missing the argument{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}; "
            f"it takes ({', '.join(names)})"
        )
    return Call(args, kwargs, names[: len(args)], {name: given[name] for name in names})
