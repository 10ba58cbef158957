"""Attention as torch's operators. Their arguments are flat: the fields of `Inputs` and `Options` follow one another."""

from __future__ import annotations

from typing import Any

from gluon.kernels.arrays import describe, empty, is_torch
from gluon.kernels.flash import calls
from gluon.kernels.flash.cache import Update
from gluon.kernels.flash.checks import Inputs, Options, check_ranks, out_dtype_of
from gluon.kernels.operators import is_watched, operator

_CALL = (
    "".join(f"Tensor? {name}, " for name in Inputs._fields)
    + "Tensor?[] mod_arrays, Scalar[] mod_numbers, str layout, float? scale, bool causal, SymInt left, SymInt right, "
    + "float softcap, int? score_mod, int? mask_mod, bool deterministic, SymInt? queries, SymInt? keys, int splits"
)
_INPUTS = len(Inputs._fields)


def _flat(inputs: Inputs, mod_args: tuple, options: Options) -> tuple:
    numbers = [x for x in mod_args if not is_torch(x)]
    return *inputs, [x if is_torch(x) else None for x in mod_args], numbers, *options


def _nested(flat: tuple) -> tuple[Inputs, tuple, Options]:
    arrays, numbers = flat[_INPUTS], iter(flat[_INPUTS + 1])
    mod_args = tuple(next(numbers) if x is None else x for x in arrays)
    return Inputs(*flat[:_INPUTS]), mod_args, Options(*flat[_INPUTS + 2 :])


@operator(f"attention(Tensor q, Tensor k, Tensor v, {_CALL}) -> (Tensor, Tensor)")
def _forward(q: Any, k: Any, v: Any, *flat: Any) -> tuple[Any, Any]:
    return calls.forward(q, k, v, *_nested(flat), True, None)


@_forward.fake
def _allocate(q: Any, k: Any, v: Any, *flat: Any) -> tuple[Any, Any]:
    inputs, _, options = _nested(flat)
    check_ranks(((*q.shape,), (*k.shape,), (*v.shape,)), options.layout, inputs.block_table is not None)
    o = empty(q, (*q.shape[:-1], v.shape[-1]), out_dtype_of(describe(q).dtype))
    return o, empty(q, calls.lse_shape(q.shape, options.layout), "fp32")


@operator(
    "attention_with_update(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? cos, "
    f"Tensor? sin, bool interleaved, bool queries_advance, {_CALL}) -> (Tensor, Tensor)",
    mutates=("k_cache", "v_cache"),
)
def _with_update(q: Any, k_cache: Any, v_cache: Any, *rest: Any) -> tuple[Any, Any]:
    count = len(Update._fields)
    return calls.forward(q, k_cache, v_cache, *_nested(rest[count:]), True, Update(*rest[:count]))


@_with_update.fake
def _(q: Any, k_cache: Any, v_cache: Any, *rest: Any) -> tuple[Any, Any]:
    return _allocate(q, k_cache, v_cache, *rest[len(Update._fields) :])


@operator(
    "attention_backward(Tensor do, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, "
    f"{_CALL}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _backward(do: Any, dlse: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, *flat: Any) -> tuple[Any, ...]:
    inputs, mod_args, options = _nested(flat)
    *gradients, dsinks = calls.backward(options, do, dlse, q, k, v, o, lse, *inputs, *mod_args)
    return *gradients, q.new_empty(0) if dsinks is None else dsinks


@_backward.fake
def _(do: Any, dlse: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, *flat: Any) -> tuple[Any, ...]:
    sinks = _nested(flat)[0].sinks
    return *(x.new_empty(x.shape) for x in (q, k, v)), q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    tensors, (mod_arrays, *ctx.rest) = inputs[: 3 + _INPUTS], inputs[3 + _INPUTS :]
    ctx.save_for_backward(*output, *tensors, *mod_arrays)
    ctx.set_materialize_grads(False)
    constants = {"alibi_slopes": tensors[3], **{f"mod_args[{i}]": x for i, x in enumerate(mod_arrays)}}
    ctx.refused = [name for name, x in constants.items() if x is not None and x.requires_grad]


@_forward.backward(_remember)
def _(ctx: Any, do: Any, dlse: Any) -> tuple[Any, ...]:
    if ctx.refused:
        raise NotImplementedError(f"attention has gradients for q, k, v and sinks, but not {ctx.refused[0]}; detach it")
    o, lse, q, k, v, *tensors = ctx.saved_tensors
    inputs, mod_arrays = Inputs(*tensors[:_INPUTS]), tensors[_INPUTS:]
    do = o.new_zeros(o.shape) if do is None else do
    *gradients, dsinks = _backward(do, dlse, q, k, v, o, lse, *inputs, mod_arrays, *ctx.rest)
    nothing = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad[3 + _INPUTS :]]
    return *gradients, *Inputs(sinks=None if inputs.sinks is None else dsinks), *nothing


def forward(
    q: Any,
    k: Any,
    v: Any,
    inputs: Inputs,
    mod_args: tuple,
    options: Options,
    wants_lse: bool,
    new: Update | None = None,
) -> tuple[Any, Any]:
    """`calls.forward`, through an operator if torch has to see the call."""
    others = mod_args if inputs.sinks is inputs.alibi_slopes is None else (inputs.sinks, inputs.alibi_slopes, *mod_args)
    if not is_watched((q, k, v, *others)):
        return calls.forward(q, k, v, inputs, mod_args, options, wants_lse, new)
    flat = _flat(inputs, mod_args, options)
    return _forward(q, k, v, *flat) if new is None else _with_update(q, k, v, *new, *flat)


def backward(arrays: tuple, inputs: Inputs, mod_args: tuple, options: Options) -> tuple[Any, ...]:
    """Likewise for `calls.backward`. The gradient of the sinks is there only if they are."""
    if is_watched(arrays):
        gradients = _backward(*arrays, *_flat(inputs, mod_args, options))
    else:
        gradients = calls.backward(options, *arrays, *inputs, *mod_args)
    return gradients[:3] if inputs.sinks is None else gradients
