"""Runs a call: checks it once for each set of shapes, allocates its results and launches its kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import gluon
from gluon.kernels.arrays import Array, dense_copy, describe, empty, zeros
from gluon.kernels.flash import checks
from gluon.kernels.flash.cache import Update, append, count_new
from gluon.kernels.flash.checks import Inputs, Options, dense, is_aligned, is_dense, operand_of
from gluon.kernels.flash.edges import clear_padding, sink_gradient
from gluon.kernels.flash.families import launcher
from gluon.kernels.flash.indices import check_indices
from gluon.kernels.flash.problem import Arrays, Extras, Gradients, Problem, Table
from gluon.kernels.replays import Replayed

NO_INPUTS, NO_EXTRAS = Inputs(), Extras()
_INPUTS = len(Inputs._fields)


class Plan(NamedTuple):
    problem: Problem
    copies: tuple[bool, ...] | None  # which of q, k and v have to be copied first, if any
    o_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    launch: Callable | None  # None if there are no queries


def lse_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """For a q of this shape."""
    return (*shape[:3],) if layout == checks.HEADS_FIRST else (*shape[:-3], shape[-2], shape[-3])


@lru_cache(maxsize=4096)
def _plan(
    direction: str, qkv: tuple[Array, ...], inputs: Inputs, options: Options, appended: int, rotates: bool, device: Any
) -> Plan:
    """An operand that the fast kernels cannot read is copied, unless it is a cache."""
    is_cache = options.layout == checks.CACHED or inputs.block_table is not None
    checks.check_operands(*qkv, options.layout, inputs.block_table is not None)
    copied = [dense(x.shape, x.dtype) for x in qkv]
    copies = [not is_aligned(x) and is_aligned(copy) for x, copy in zip(qkv, copied)]
    copies = (copies[0] and not rotates, False, False) if is_cache else (*copies,)
    q, k, v = (copy if needed else x for x, copy, needed in zip(qkv, copied, copies))
    problem = checks.problem_of(copied[0] if rotates else q, k, v, inputs, options, appended)
    if direction == "backward" and (is_cache or q.dtype in checks.FP8):
        raise NotImplementedError("attention has no backward pass for caches or fp8; use fp16 or bf16 without a cache")
    launch = launcher(direction, problem, device) if problem.batches and problem.heads and problem.queries else None
    shapes = (*q.shape[:-1], v.shape[-1]), lse_shape(q.shape, options.layout)
    return Plan(problem, copies if any(copies) else None, *shapes, launch)


def _dense(array: Any, name: str = "an argument") -> Any:
    return array if array is None or is_dense(describe(array, name)) else dense_copy(array)


def _table(array: Any) -> Table | None:
    if array is None:
        return None
    shape, strides = describe(array)[:2]
    return Table(array, (0, 0, *(stride * (extent > 1) for extent, stride in zip(shape, strides)))[-2:])


def _extras(inputs: Inputs, appended: int, mod_args: tuple) -> Extras:
    return Extras(
        q_starts=_dense(inputs.cu_seqlens_q),
        k_starts=_dense(inputs.cu_seqlens_k),
        k_ends=_dense(inputs.cache_seqlens),
        appended=appended or None,
        k_pads=_dense(inputs.cache_leftpad),
        slots=_dense(inputs.cache_batch_idx),
        pages=_table(inputs.block_table),
        slopes=_table(inputs.alibi_slopes),
        sinks=_dense(inputs.sinks),
        q_descale=_table(inputs.q_descale),
        k_descale=_table(inputs.k_descale),
        v_descale=_table(inputs.v_descale),
        mod_args=tuple(x if isinstance(x, Real) else _dense(x, "each of mod_args") for x in mod_args),
    )


def _prepare(
    direction: str, qkv: tuple, inputs: Inputs, mod_args: tuple, options: Options, new: Update | None = None
) -> tuple[Plan, tuple, Extras]:
    """Checks a call. It gives q, k and v as the kernels take them."""
    appended, rotates = (0, False) if new is None else (count_new(new), new.cos is not None)
    described = Inputs._make([x if x is None else describe(x, name) for name, x in zip(Inputs._fields, inputs)])
    operands = tuple(map(describe, qkv, "qkv"))
    plan = _plan(direction, operands, described, options, appended, rotates, gluon.device_of(qkv[0]))
    checks.check_mods(plan.problem.score_mod, plan.problem.mask_mod, len(mod_args))
    if plan.copies:
        qkv = tuple(dense_copy(x) if needed else x for x, needed in zip(qkv, plan.copies))
    if described == NO_INPUTS and not mod_args:
        return plan, qkv, NO_EXTRAS
    check_indices(plan.problem, inputs, appended)
    return plan, qkv, _extras(inputs, appended, mod_args)


def _forward(
    q: Any, k: Any, v: Any, inputs: Inputs, mod_args: tuple, options: Options, wants_lse: bool, new: Update | None
) -> tuple[Any, Any]:
    plan, qkv, extras = _prepare("forward", (q, k, v), inputs, mod_args, options, new)
    problem = plan.problem
    o, lse = empty(q, plan.o_shape, problem.out_dtype), empty(q, plan.lse_shape, "fp32") if wants_lse else None
    arrays = Arrays(*qkv, o, lse, extras)
    if new is not None:
        arrays = append(problem, arrays, new)
    if problem.packed:
        clear_padding(o, problem.o, extras.q_starts, lse)
    if plan.launch:
        plan.launch(arrays)
    return o, lse


@Replayed
def _replayed(key: tuple[Options, bool, tuple], q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, Any]:
    (options, wants_lse, flags), inputs, rest = key, Inputs(*rest[:_INPUTS]), rest[_INPUTS:]
    new, mod_args = (Update(*rest[:4], *flags), rest[4:]) if flags else (None, rest)
    return _forward(q, k, v, inputs, mod_args, options, wants_lse, new)


def forward(
    q: Any, k: Any, v: Any, inputs: Inputs, mod_args: tuple, options: Options, wants_lse: bool, new: Update | None
) -> tuple[Any, Any]:
    """The result, and the LSE or None."""
    if new is None:
        return _replayed((options, bool(wants_lse), ()), q, k, v, *inputs, *mod_args)
    return _replayed((options, bool(wants_lse), new[4:]), q, k, v, *inputs, *new[:4], *mod_args)


def _result(name: str, array: Any, shape: tuple[int, ...], dtype: str, fits: Callable = is_dense) -> Any:
    """A result of the forward pass or its gradient. It is copied unless its strides fit."""
    described = describe(array, name)
    checks.check_array(name, described, (dtype,), shape)
    return array if described.aligned and fits(described) else dense_copy(array)


@Replayed
def backward(
    options: Options, do: Any, dlse: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, *rest: Any
) -> tuple[Any, Any, Any, Any]:
    """The gradients of q, k and v, and that of the sinks or None. `rest` is the `Inputs`, and then `mod_args`."""
    inputs, mod_args = Inputs(*rest[:_INPUTS]), rest[_INPUTS:]
    plan, (q, k, v), extras = _prepare("backward", (q, k, v), inputs, mod_args, options)
    problem = plan.problem
    o = _result("out", o, plan.o_shape, problem.dtype)
    do = _result("dout", do, plan.o_shape, problem.dtype, is_aligned)  # a model often transposes it
    lse = _result("softmax_lse", lse, plan.lse_shape, "fp32")
    dlse = None if dlse is None else _result("dlse", dlse, plan.lse_shape, "fp32")
    results = [(empty if plan.launch else zeros)(x, x.shape, problem.dtype) for x in (q, k, v)]
    operands = tuple(operand_of(dense((*x.shape,), problem.dtype), options.layout) for x in results)
    arrays = Arrays(q, k, v, o, lse, extras)
    gradients = Gradients(do, operand_of(describe(do), options.layout), dlse, *results, operands)
    if plan.launch:
        plan.launch(arrays, gradients)
    if problem.packed:
        for x, operand, starts in zip(results, operands, (extras.q_starts, extras.k_starts, extras.k_starts)):
            clear_padding(x, operand, starts)
    return *results, sink_gradient(problem, arrays, gradients) if problem.sinks else None
