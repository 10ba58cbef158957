"""`matmul` and `grouped_matmul`, as users call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gluon.kernels.arrays import dtype_name
from gluon.kernels.gemm import operators
from gluon.kernels.gemm.int4 import Int4Weights
from gluon.kernels.handles import handle_of
from gluon.kernels.operators import is_watched, run_while_tracing


@run_while_tracing
def _name_of(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except Exception:
        raise TypeError(f"out_dtype must be fp16, bf16 or fp32, not {dtype!r}") from None


def _checked_options(
    b: Any, a_scale: Any, b_scale: Any, epilogue: Any, args: Any, out: Any, out_dtype: Any, precise: Any, splits: Any
) -> tuple[str | None, bool, int | None, bool]:
    """The first four fields of `checks.Options`."""
    is_int4 = isinstance(b, Int4Weights)
    if is_int4 and (a_scale is not None or b_scale is not None):
        raise TypeError("int4 weights bring their own scales, and take neither a_scale nor b_scale")
    if not isinstance(args, (tuple, list)) or (epilogue is None and len(args) > 0):
        raise TypeError("epilogue_args must be a tuple of arguments for the function that is given as `epilogue`")
    if splits is not None and (type(splits) is not int or splits not in (1, 2, 4, 8)):
        raise ValueError(f"splits must be None, 1, 2, 4 or 8, not {splits!r}")
    if out_dtype is None and out is not None:
        out_dtype = getattr(out, "dtype", None)
    return None if out_dtype is None else _name_of(out_dtype), bool(precise), splits, is_int4


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    a_scale: Any = None,
    b_scale: Any = None,
    out_dtype: Any = None,
    precise: bool = True,
    splits: int | None = None,
    out: Any = None,
) -> Any:
    """`epilogue((a * a_scale) @ (b * b_scale) + bias)`, summed in float32, as a new row-major array. Any target.

    `a` is [M, K] and `b` is [K, N], of any sizes and strides: both fp16, both bf16 or both fp8. `b` may also be
    `Int4Weights`. The result has `out_dtype` (fp16, bf16 or fp32): by default that of `a`, or bf16 for fp8.

    `bias` is [N]. `epilogue` is a `@gluon.jit` function `(acc, rows, columns, *epilogue_args)` that maps a float32 tile
    element by element; `rows` is [height, 1] and `columns` [1, width], and both lie within the result. `epilogue_args`
    are arrays and numbers.

    `a_scale` and `b_scale` are float32, for fp8. Along each axis of its operand a scale has one factor, one for every
    128 elements or, except along K, one for each. Without `precise`, Hopper keeps sums of fp8 products in fewer bits
    than a float32 has, and is faster. `splits` is 1, 2, 4 or 8 parts of K, and by default a rule chooses it.

    `out` is an array of [M, N], with any strides, that gets the result. It must not overlap the other arguments.
    Where torch traces or differentiates the call, that takes a copy.
    """
    plain = _checked_options(b, a_scale, b_scale, epilogue, epilogue_args, out, out_dtype, precise, splits)
    b, b_scale, zeros = b if isinstance(b, Int4Weights) else (b, b_scale, None)
    arrays = a, b, bias, a_scale, b_scale, zeros
    handle = None if epilogue is None else handle_of(epilogue, "epilogue")
    if is_watched((*arrays, out, *epilogue_args)):
        result = operators.matmul(*arrays, *operators.sorted_out(epilogue_args), *plain, handle, False)
        return result if out is None else operators.copied(result, out)
    if out is not None:
        operators.prepare_to_write(out, (*arrays, *epilogue_args))
    return operators.replayed_dense((*plain, epilogue), *arrays, out, *epilogue_args)


def grouped_matmul(
    a: Any,
    b: Any,
    ends: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    out_dtype: Any = None,
    precise: bool = True,
) -> Any:
    """One product for each of G groups, as `torch._grouped_mm(a, b, offs=ends)` gives them. Any target.

    `ends` is int32 of [G], on the device. It cuts one axis into groups, which may be empty and need no alignment:

        a [M, K],    b [G, K, N]: groups of rows, into [M, N]
        a [G, M, K], b [K, N]:    groups of columns, into [M, N]
        a [M, K],    b [K, N]:    groups along K, into [G, M, N]
        a [G, M, K], b [G, K, N]: no `ends`, into [G, M, N]

    Rows or columns past the last end are zero. The other arguments are those of `matmul`, but groups along K take no
    scales, and along the axis that `ends` cuts, a scale has one factor or one for each element.
    """
    plain = None if out_dtype is None else _name_of(out_dtype), bool(precise)
    return operators.grouped_matmul(a, b, ends, a_scale, b_scale, *plain)
