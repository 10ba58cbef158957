"""Functions that are `torch.library` operators where torch needs one, and plain calls everywhere else.

    @operator("scale(Tensor x, float factor) -> Tensor")
    def scale(x, factor): ...                  # checks, allocates and launches, for arrays of any library

    @scale.fake
    def _(x, factor): ...                      # checks and allocates

    @scale.backward(remember)                  # remember(context, inputs, output), as torch's `setup_context`
    def _(context, gradient): ...              # calls operators, so that it can be traced too

Nothing here imports torch: an operator is registered when torch is there and it is first needed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

Function = Callable[..., Any]

_operators: dict[str, Operator] = {}
_registered: set[str] = set()
_registering = threading.Lock()


class Operator:
    """`torch.ops.gluon.<name>`. It takes its arguments by position, and the first is an array."""

    def __init__(self, schema: str, run: Function, mutates: tuple[str, ...]) -> None:
        self.name, bracket, rest = schema.partition("(")
        self.signature, self.run, self.mutates = bracket + rest, run, mutates
        parameters = rest.partition(") ->")[0].split(", ")
        self._lists = [position for position, parameter in enumerate(parameters) if "[]" in parameter]
        self._fake: Function | None = None
        self._backward: tuple[Function, Function] | None = None
        _operators[self.name] = self

    def fake(self, function: Function) -> Function:
        self._fake = function
        return function

    def backward(self, remember: Function) -> Callable[[Function], Function]:
        def record(function: Function) -> Function:
            self._backward = function, remember
            return function

        return record

    def __call__(self, *args: Any) -> Any:
        """The dispatcher costs several times the launch, so a call goes through it only if it must."""
        listed = [x for position in self._lists for x in args[position] if x is not None]
        if not is_watched((*args, *listed)):
            return self.run(*args)
        if self._backward and _is_for_autograd_alone(args, listed):
            return self._differentiable(*args)
        _register(self.name)
        return getattr(sys.modules["torch"].ops.gluon, self.name)(*args)

    @cached_property
    def _differentiable(self) -> Function:
        """The operator as a `torch.autograd.Function`, which does not look into lists."""
        assert self._backward
        differentiate, remember = self._backward

        def forward(context: Any, *args: Any) -> Any:
            remember(context, args, output := self.run(*args))
            return output

        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            results = [*differentiate(context, *gradients)]
            for position in self._lists:
                results[position] = None
            return (*results,)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"gluon_{self.name}", (sys.modules["torch"].autograd.Function,), methods)
        return function.apply

    def _define(self, torch: Any) -> None:
        name, schema = f"gluon::{self.name}", self.signature
        defined = torch.library.custom_op(name, self.run, mutates_args=self.mutates, schema=schema)
        defined.register_fake(self._fake)
        if self._backward:
            defined.register_autograd(self._backward[0], setup_context=self._backward[1])


def operator(schema: str, mutates: tuple[str, ...] = ()) -> Callable[[Function], Operator]:
    """Declares an operator by its schema in torch's syntax. `mutates` names the arguments that it writes."""
    return partial(Operator, schema, mutates=mutates)


def is_watched(args: tuple[Any, ...]) -> bool:
    """Whether torch has to see this call: to differentiate it, to trace it, or on behalf of a subclass or a mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(args[0], torch.Tensor):
        return False
    if torch.compiler.is_compiling() or args[0].is_meta or _is_transforming(torch):
        return True
    tensor, wants_gradients = torch.Tensor, torch.is_grad_enabled()
    for arg in args:
        if arg is not None and isinstance(arg, tensor):
            if (wants_gradients and arg.requires_grad) or type(arg) not in (tensor, torch.nn.Parameter):
                return True
    return False


def _is_for_autograd_alone(args: tuple[Any, ...], listed: list[Any]) -> bool:
    """For a call that is watched. `listed` holds the elements of its lists."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or args[0].is_meta or _is_transforming(torch):
        return False
    tensor = torch.Tensor
    kinds = {type(x) for x in (*args, *listed)} - {tensor, torch.nn.Parameter, type(None), int, float, bool, str, list}
    return not kinds and not any(isinstance(x, tensor) and x.requires_grad for x in listed)


def _is_transforming(torch: Any) -> bool:
    state = torch._C
    return state._len_torch_dispatch_stack() or state._are_functorch_transforms_active() or state._is_tracing()


def _register(name: str) -> bool:
    if name not in _registered:
        with _registering:
            if name not in _registered:
                _operators[name]._define(sys.modules["torch"])
                _registered.add(name)
    return True


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without torch: torch.compile calls `function` and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


run_while_tracing(_register)
