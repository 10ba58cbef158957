"""Builtins that were written for Triton: Python functions that get `_semantic` and pass it on to other builtins.

Ours need no such argument. So the function is compiled again with each call that passes it sent through `_call`.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import gluon
import gluon.language as gl
from gluon.compat.redefining import definition_of, redefine
from gluon.language import context
from gluon.language.constants import unwrap
from gluon.layouts import Layout

_PASSED_ON = ("_semantic", "_generator", "_builder")
_REWRITE = "write it with the functions of gluon.language, or as an operation of your own (docs/extending.md)"

_unwrap_if_constexpr = unwrap


def builtin(fn: Any) -> Any:
    fn.__triton_builtin__ = True
    return fn


def is_builtin(fn: Any) -> bool:
    return bool(getattr(fn, "__triton_builtin__", False))


def _unwrap_shape(shape: Any) -> list[Any]:
    return list(unwrap(shape))


def _check(cond: bool, msg_fn: Callable[[], str], category: type[Exception] = ValueError) -> None:
    if not cond:
        raise category(msg_fn())


class _Partial(SimpleNamespace):
    """The part of an object of Triton's compiler that we have."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise gluon.CompilationError(f"`{self.title}.{name}` is a part of Triton's own compiler", _REWRITE)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(owner, name)(*args)


def _on_tensors(name: str) -> Callable[..., Any]:
    return lambda first, *others: getattr(operator, name)(gl.to_tensor(first), *others)


_AS_IN_THE_LANGUAGE = """add arange assume atomic_add atomic_and atomic_cas atomic_max atomic_min atomic_or atomic_xchg
atomic_xor cast clamp convert_layout device_assert expand_dims fdiv fp4_to_fp full gather histogram join max_constancy
max_contiguous maximum minimum mul multiple_of num_ctas num_programs permute program_id set_auto_layout split sub
where"""
_OPERATORS = """and_ or_ xor_=xor truediv floordiv mod shl=lshift invert minus=neg equal=eq not_equal=ne less_than=lt
less_equal=le greater_than=gt greater_equal=ge"""
_METHODS = """shared_load=load shared_store=store memdesc_index=index memdesc_slice=slice memdesc_trans=permute
memdesc_reshape=reshape memdesc_reinterpret=_reinterpret"""


def _pairs(table: str) -> list[tuple[str, str]]:
    return [(entry.partition("=")[0], entry.rpartition("=")[2]) for entry in table.split()]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(gl, name) for name in _AS_IN_THE_LANGUAGE.split()},
    **{theirs: _on_tensors(ours) for theirs, ours in _pairs(_OPERATORS)},
    **{theirs: _method(ours) for theirs, ours in _pairs(_METHODS)},
    "to_tensor": lambda x, check_type=True: gl.to_tensor(x),
    "bitcast": lambda input, dst_ty: gl.cast(input, dst_ty, bitcast=True),
    "reshape": lambda input, dst_shape, can_reorder=False: gl.reshape(input, dst_shape),
    "splat": lambda value, shape, layout: gl.full(shape, value, value.dtype, layout),
    "scalar_constant": lambda value, dtype: gl.cast(value, dtype),
    "allocate_shared": gl.allocate_shared_memory,
    "broadcast_impl_shape": gl.broadcast_to,
    "broadcast_impl_value": gl.broadcast,
    "debug_barrier": gl.barrier,
    "num_warps": lambda generator=None: gl.num_warps(),
}


class GluonSemantic(_Partial):
    """What a builtin gets as `_semantic`."""

    def __init__(self) -> None:
        target, ours = gl.target(), vars(context.current().options)
        is_cuda = target.vendor == "nvidia"
        chip = {"arch": target.name.replace("_", ""), "backend_name": "cuda" if is_cuda else "hip"}
        options = _Partial(title="options", **ours, **chip, warp_size=target.warp_size)
        operations = {name: functools.partial(_call, function) for name, function in _OPERATIONS.items()}
        super().__init__(title="_semantic", builder=_Partial(title="_semantic.builder", options=options), **operations)


def _call_function(fn: Any, args: Any, kwargs: Any = None, caller_context: Any = None) -> Any:
    return _call(fn, *args, **(kwargs or {}))


def _call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls anything with `_semantic=`: one of our builtins or methods, or a helper of the user's that takes it."""
    fn = unwrap(fn)
    if isinstance(fn, MethodType) and isinstance(fn.__func__, FunctionType):
        fn, args = fn.__func__, (fn.__self__, *args)
    if isinstance(fn, FunctionType) and not hasattr(fn, "__gluon_builtin__") and _wanted(fn):
        return _rerouted(fn)(*args, **kwargs)
    args = tuple(unwrap(arg) for arg in args if not isinstance(arg, _Partial))
    return fn(*args, **{name: unwrap(value) for name, value in kwargs.items() if name not in _PASSED_ON})


def _wanted(fn: Any) -> list[str]:
    return [name for name in _PASSED_ON if name in inspect.signature(fn).parameters]


class _Rerouter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        named = [keyword.arg for keyword in node.keywords] + [getattr(arg, "id", "") for arg in node.args]
        if None in named or set(named) & set(_PASSED_ON):  # None stands for **kwargs
            node.func, node.args = ast.Name("_gluon_call", ast.Load()), [node.func, *node.args]
        return node


@functools.cache
def _rerouted(fn: Any) -> Any:
    fn = inspect.unwrap(fn)
    if (definition := definition_of(fn)) is None:
        return fn
    return redefine(fn, _Rerouter().visit(definition), fn.__code__.co_filename, _gluon_call=_call)


def _marked(value: Any) -> Any:
    """Triton's builtins get their constants as constexprs, and may read `.value`."""
    return gl.constexpr(value) if isinstance(value, int | float | str | Layout) else value


@functools.cache
def adapted(fn: Any) -> Any:
    """A function that is marked `__triton_builtin__`, as one of our builtins."""
    wanted, signature = _wanted(fn), inspect.signature(fn)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        wanted = wanted or ["_semantic"]

    @context.builtin
    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if context.active.get() is None:
            return fn(*args, **kwargs)
        context.current().watch(inspect.unwrap(fn))
        semantic = GluonSemantic()
        generator = _Partial(title="_generator", semantic=semantic, call_JitFunction=_call_function)
        given = {"_semantic": semantic, "_generator": generator, "_builder": semantic.builder}
        if not fn.__name__.startswith("__"):  # Python itself calls __getattr__ and its like, with plain values
            args, kwargs = (*map(_marked, args),), {name: _marked(value) for name, value in kwargs.items()}
        return _rerouted(fn)(*args, **kwargs, **{name: given[name] for name in wanted})

    return function
