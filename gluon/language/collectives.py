"""Reductions, scans and other operations that combine elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gluon.core.dtypes import DType, bfloat16, float32, int1, int32, integer
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.declare import OpKind, Trait
from gluon.ir.nodes import Block, Op
from gluon.ir.types import TensorType
from gluon.language import arithmetic, expect, math, shapes
from gluon.language.arithmetic import and_, compare, maximum, minimum, or_, where, xor
from gluon.language.casts import convert, to_tensor
from gluon.language.constants import Tuple
from gluon.language.context import builder, current, emit
from gluon.language.memory import fitted, mask_operand
from gluon.language.values import method, tensor
from gluon.layouts import BlockedLayout, gf2
from gluon.layouts.linear import THREAD_INPUTS

_MEETS_OTHERS = Trait.BARRIER | Trait.ALLOCATES | Trait.ELECTED | Trait.ISOLATED
_NOWHERE = 1 << 30  # past every position in a tile


def _stays_in_thread(op: Op) -> bool:
    """Threads run such a function on different values, even where a tile's layout says that they hold copies."""
    tiles = [x.type for x in (*op.operands, *op.results) if isinstance(x.type, TensorType)]
    if not tiles:
        return not op.kind.traits & _MEETS_OTHERS
    is_whole = all(
        type.layout.is_resolved and not any(base for name in THREAD_INPUTS for base in type.linear[name])
        for type in tiles
    )
    return is_whole and op.kind.pure and op.kind not in (ops.gather, ops.histogram)


def _scalar_region(fn: Any, dtypes: Sequence[DType], end: OpKind) -> tuple[Block, list[DType]]:
    """The body of `fn` on scalars, and the dtypes that it returns."""
    block = Block(dtype.signless for dtype in dtypes)
    with builder().inside(block):
        returned = current().call(fn, list(map(tensor, block.args, dtypes)))
        if returned is None:
            raise CompilationError(f"the function {fn.__name__} must return a value")
        results = [to_tensor(x) for x in (returned if isinstance(returned, tuple) else [returned])]
        emit(end, [x.handle for x in results])
    if not all(map(_stays_in_thread, block.walk())):
        from gluon.passes.cleanup.dead_code import sweep_dead

        sweep_dead(block)  # a common way to ask for the dtype of a scalar is to make a tile of it
    for op in block.walk():
        if not _stays_in_thread(op):
            raise CompilationError(
                f"{op.kind.called} is not allowed here: this function runs on scalars, in each thread by itself",
                "a tile may be used here only if each thread holds all of it, and only to compute with",
                location=op.location,
            )
    return block, [x.dtype for x in results]


def _inputs(input: Any, user: str) -> list[tensor]:
    values = input if isinstance(input, (list, tuple)) else [input]
    if not values:
        raise CompilationError(f"{user} needs at least one tensor")
    return [expect.tile(x, f"the input of {user}") for x in values]


def _combine(kind: OpKind, end: OpKind, inputs: list[tensor], fn: Any, **attrs: Any) -> list[tensor]:
    dtypes = [x.dtype for x in inputs]
    region, returned = _scalar_region(fn, dtypes * 2, end)
    if [dtype.signless for dtype in returned] != [dtype.signless for dtype in dtypes]:
        raise CompilationError(
            f"the combining function must return one value for each input, of the dtypes {dtypes}, not {returned}"
        )
    return list(map(tensor, emit(kind, [x.handle for x in inputs], regions=[region], **attrs), dtypes))


def _like(input: Any, results: list[tensor]) -> Any:
    return Tuple(results) if isinstance(input, (list, tuple)) else results[0]


@method
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Combines the elements along an axis with a function of your own.

    Args:
        input: A tile, or a tuple of tiles with one shape and layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        combine_fn: A `@gluon.jit` function on scalars, called as `combine_fn(a0, a1, ..., b0, b1, ...)`. It returns one
            value for each input, and must be associative and commutative.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Returns:
        A tile in `SliceLayout(axis, layout)`, or a scalar if no dimension is left. A tuple of tiles gives a tuple.

    Targets: all.

    Example, in a kernel:
        >>> @gluon.jit
        ... def multiply(a, b):
        ...     return a * b
        >>> gl.reduce(gl.arange(1, 5, layout), 0, multiply)
        24
    """
    inputs = _inputs(input, "a reduction")
    type = inputs[0].handle.type
    if axis is not None:
        axes = [expect.axis(axis, type.rank)]
    elif type.layout.is_resolved and all(map(gf2.is_power_of_two, type.shape)):
        inputs, axes = [shapes.ravel(x) for x in inputs], [0]
    else:
        axes = list(range(type.rank))
    for dim in reversed(axes):
        inputs = _combine(ops.reduce, ops.reduce_return, inputs, combine_fn, axis=dim)
    if expect.flag(keep_dims, "`keep_dims`"):
        inputs = [
            shapes.expand_dims(x, axes) if x.shape else shapes.full([1] * type.rank, x, x.dtype, type.layout)
            for x in inputs
        ]
    return _like(input, inputs)


@method
def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    """Computes the inclusive scan along an axis with a function of your own. The shape and layout stay.

    Args:
        input: A tile, or a tuple of tiles with one shape and layout.
        axis: The dimension to scan.
        combine_fn: A `@gluon.jit` function on scalars, called as `combine_fn(a0, a1, ..., b0, b1, ...)`. It must be
            associative.
        reverse: Whether the scan starts at the last element.

    Targets: all.

    Example, in a kernel:
        >>> @gluon.jit
        ... def larger(a, b):
        ...     return gl.maximum(a, b)
        >>> gl.associative_scan(gl.arange(0, 8, layout) % 3, 0, larger)
        [0, 1, 2, 2, 2, 2, 2, 2]
    """
    inputs = _inputs(input, "a scan")
    axis, reverse = expect.axis(axis, len(inputs[0].shape)), expect.flag(reverse, "`reverse`")
    return _like(input, _combine(ops.scan, ops.scan_return, inputs, combine_fn, axis=axis, reverse=reverse))


def _add(a: tensor, b: tensor) -> tensor:
    return arithmetic.add(a, b, sanitize_overflow=False)


def _mul(a: tensor, b: tensor) -> tensor:
    return arithmetic.mul(a, b, sanitize_overflow=False)


def _summand(input: Any, dtype: Any, user: str) -> tensor:
    x = expect.tile(input, f"the input of {user}")
    if dtype is not None:
        return convert(x, expect.dtype(dtype))
    narrow = x.dtype.is_int() and x.dtype.primitive_bitwidth < 32
    return convert(x, integer(32, x.dtype.is_int_signed())) if narrow else x


def _without_bfloat(input: Any, user: str) -> tensor:
    x = expect.tile(input, f"the input of {user}")
    return convert(x, float32) if x.dtype is bfloat16 else x


@method
def sum(input: tensor, axis: int | None = None, keep_dims: bool = False, dtype: DType | None = None) -> tensor:
    """Adds up the elements along an axis.

    Args:
        input: A tile in any register layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.
        dtype: The dtype in which to add. By default integers are widened to 32 bits, and floats keep their dtype.

    Returns:
        A tile in `SliceLayout(axis, layout)`, or a scalar if no dimension is left.

    Targets: all.

    Example, in a kernel:
        >>> x = gl.arange(0, 8, layout).reshape(2, 4)
        >>> gl.sum(x, 1)
        [6, 22]
        >>> x - gl.sum(x, 1)[:, None]
        [[-6, -5, -4, -3], [-18, -17, -16, -15]]
    """
    return reduce(_summand(input, dtype, "sum"), axis, _add, keep_dims)


@method
def cumsum(input: tensor, axis: int = 0, reverse: bool = False, dtype: DType | None = None) -> tensor:
    """Computes the running sums along an axis. The shape and layout stay.

    Args:
        input: A tile in any register layout.
        axis: The dimension to scan.
        reverse: Whether the scan starts at the last element.
        dtype: The dtype in which to add. By default bfloat16 and narrow integers are widened to 32 bits.

    Targets: all.

    Example, in a kernel:
        >>> gl.cumsum(gl.arange(0, 4, layout), reverse=True)
        [6, 6, 5, 3]
    """
    return associative_scan(_summand(_without_bfloat(input, "cumsum"), dtype, "cumsum"), axis, _add, reverse)


@method
def cumprod(input: tensor, axis: int = 0, reverse: bool = False, dtype: DType | None = None) -> tensor:
    """Computes the running products along an axis. The shape and layout stay.

    Args:
        input: A tile in any register layout.
        axis: The dimension to scan.
        reverse: Whether the scan starts at the last element.
        dtype: The dtype in which to multiply. By default it is that of `input`, or float32 for bfloat16.

    Targets: all.
    """
    x = _without_bfloat(input, "cumprod")
    return associative_scan(x if dtype is None else convert(x, expect.dtype(dtype)), axis, _mul, reverse)


@method
def xor_sum(input: tensor, axis: int | None = None, keep_dims: bool = False) -> tensor:
    """Combines integers along an axis by exclusive or. The result has the layout that `sum` gives.

    Args:
        input: A tile in any register layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Targets: all.
    """
    return reduce(input, axis, xor, keep_dims)


@method
def reduce_or(input: tensor, axis: int | None, keep_dims: bool = False) -> tensor:
    """Combines integers or booleans along an axis by bitwise or. The result has the layout that `sum` gives.

    Args:
        input: A tile in any register layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Targets: all.
    """
    return reduce(input, axis, or_, keep_dims)


def _with_index(input: tensor, axis: int | None, pick: Callable[..., tensor], keep_dims: bool) -> Tuple:
    """The best value and its first position. NaN loses to any number, as it does without indices.

    Two plain reductions take half the instructions of one over pairs, and can use the hardware's across lanes.
    """
    x = _without_bfloat(input, "a reduction")
    dims = range(len(x.shape)) if axis is None else [expect.axis(axis, len(x.shape))]
    index = shapes.positions(x, dims[0])
    for dim in dims[1:]:
        index = _add(arithmetic.mul(index, x.shape[dim]), shapes.positions(x, dim))
    best = _extremum(x, axis, False, keep_dims, pick)
    beside = best if keep_dims or not best.shape else shapes.expand_dims(best, dims[0])
    is_best = compare("eq", convert(x, best.dtype), beside)
    first = reduce(where(is_best, index, _NOWHERE), axis, minimum, keep_dims)
    return Tuple([convert(best, x.dtype), and_(first, _NOWHERE - 1)])  # 0 if all are NaN


def _extremum(input: Any, axis: Any, indices: bool, keep_dims: bool, pick: Callable[..., tensor]) -> Any:
    if isinstance(axis, tensor) and axis.shape:
        name = pick.__name__
        raise CompilationError(f"the second argument of gl.{name[:3]} is an axis", f"for two tensors, use gl.{name}")
    if expect.flag(indices, "`return_indices`"):
        return _with_index(input, axis, pick, keep_dims)
    x = expect.tile(input, "the input of a reduction")
    if x.dtype.primitive_bitwidth < 32:
        x = convert(x, float32 if x.dtype.is_floating() else int32)
    return reduce(x, axis, pick, keep_dims)


@method
def max(
    input: tensor,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """Finds the largest element along an axis, and skips NaN. To compare two tensors, use `maximum`.

    Args:
        input: A tile in any register layout. Without indices, dtypes narrower than 32 bits are widened first.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        return_indices: Whether to return the pair of the values and their int32 positions.
        return_indices_tie_break_left: Has no effect, since a tie always goes to the lowest position.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Returns:
        A tile in `SliceLayout(axis, layout)`, or a scalar if no dimension is left.

    Targets: all.

    Example, in a kernel:
        >>> gl.max(gl.arange(0, 8, layout) % 3, 0, return_indices=True)
        (2, 2)
    """
    return _extremum(input, axis, return_indices, keep_dims, maximum)


@method
def min(
    input: tensor,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """Finds the smallest element along an axis, and skips NaN. To compare two tensors, use `minimum`.

    Args:
        input: A tile in any register layout. Without indices, dtypes narrower than 32 bits are widened first.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        return_indices: Whether to return the pair of the values and their int32 positions.
        return_indices_tie_break_left: Has no effect, since a tie always goes to the lowest position.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Returns:
        A tile in `SliceLayout(axis, layout)`, or a scalar if no dimension is left.

    Targets: all.
    """
    return _extremum(input, axis, return_indices, keep_dims, minimum)


@method
def argmax(input: tensor, axis: int | None = None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    """Finds the int32 position of the largest element along an axis. Without an axis, positions are row-major.

    Args:
        input: A tile in any register layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        tie_break_left: Has no effect, since a tie always goes to the lowest position.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Targets: all.

    Example, in a kernel:
        >>> gl.argmax(gl.arange(0, 8, layout).reshape(2, 4) % 3, 1)
        [2, 1]
    """
    return _with_index(input, axis, maximum, keep_dims)[1]


@method
def argmin(input: tensor, axis: int | None = None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    """Finds the int32 position of the smallest element along an axis. Without an axis, positions are row-major.

    Args:
        input: A tile in any register layout.
        axis: The dimension to reduce, or None for all of them. A negative one counts from the end.
        tie_break_left: Has no effect, since a tie always goes to the lowest position.
        keep_dims: Whether the reduced dimensions stay, with the extent 1 and the layout of `input`.

    Targets: all.
    """
    return _with_index(input, axis, minimum, keep_dims)[1]


@method
def softmax(x: tensor, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """Computes the softmax along one dimension, after subtracting the maximum. The shape and layout stay.

    Args:
        x: A tile of floats.
        dim: The dimension. The default is 0, not the last.
        keep_dims: Has no effect.
        ieee_rounding: Whether the division is correctly rounded.

    Targets: all.

    Example, in a kernel:
        >>> gl.softmax(gl.zeros([2, 4], gl.float32, layout2d), 1)
        [[0.25, 0.25, 0.25, 0.25], [0.25, 0.25, 0.25, 0.25]]
    """
    dim = 0 if dim is None else dim
    weights = math.exp(arithmetic.sub(x, max(x, dim, keep_dims=True)))
    return math.fdiv(weights, sum(weights, dim, keep_dims=True), ieee_rounding)


@method
def gather(src: tensor, index: tensor, axis: int) -> tensor:
    """Picks elements of a tile by their positions along one axis.

    For two dimensions and axis 1, `result[i, j] = src[i, index[i, j]]`.

    Args:
        src: A tile in any register layout.
        index: A tile of integers in range, with the extents of `src` along the other axes.
        axis: The dimension along which `index` counts.

    Returns:
        A tile with the shape and layout of `index`.

    Targets: all.

    Example, in a kernel:
        >>> i = gl.arange(0, 4, layout)
        >>> gl.gather(i * 10, (i + 1) % 4, 0)
        [10, 20, 30, 0]
    """
    src, index = expect.tile(src, "the source of gather"), expect.tile(index, "the index of gather")
    if index.dtype.is_int() and index.dtype.primitive_bitwidth < 32:
        index = convert(index, int32)
    return tensor(emit(ops.gather, src.handle, index.handle, axis=expect.axis(axis, len(src.shape))), src.dtype)


@method
def flip(x: tensor, dim: int | None = None) -> tensor:
    """Reverses the order of the elements along one dimension. The layout stays.

    Args:
        x: A tile in any register layout.
        dim: The dimension, by default the last.

    Targets: all.

    Example, in a kernel:
        >>> gl.flip(gl.arange(0, 4, layout).reshape(2, 2))
        [[1, 0], [3, 2]]
    """
    dim = expect.axis(-1 if dim is None else dim, len(expect.tile(x, "the input of flip").shape))
    return gather(x, arithmetic.sub(x.shape[dim] - 1, shapes.positions(x, dim)), dim)


@method
def histogram(input: tensor, num_bins: int, mask: Any = None, layout: Any = None) -> tensor:
    """Counts how often each of the values from 0 to `num_bins - 1` occurs.

    Args:
        input: A one-dimensional tile of integers.
        num_bins: The constant number of bins.
        mask: A boolean tile that says which elements count, or None for all.
        layout: The register layout of the int32 result. With None, it takes the layout that its uses ask for.

    Targets: all.

    Example, in a kernel:
        >>> gl.histogram(gl.arange(0, 8, layout) % 3, 4, layout=layout)
        [3, 3, 2, 0]
    """
    x, mask = expect.tile(input, "the input of histogram"), mask_operand(mask)
    if x.dtype.is_int() and x.dtype.primitive_bitwidth < 32:
        x = convert(x, int32)
    result = TensorType(int32, (expect.integer(num_bins, "`num_bins`"),), expect.register_layout(layout))
    counted = fitted(mask, int1, shapes.common_tile((x, mask)))
    return tensor(emit(ops.histogram, x.handle, counted, result=result), int32)


def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Calls a function on the scalars of some tiles, so that it can branch on their values.

    Args:
        scalar_fn: A `@gluon.jit` function. It gets `pack` elements of each argument, and returns as many of each
            result.
        *args: Tensors that broadcast to one shape and layout, which the results have too.
        pack: A power of two.

    Targets: all.

    Example, in a kernel:
        >>> @gluon.jit
        ... def collatz(n):
        ...     if n % 2 == 0:
        ...         return n // 2
        ...     return 3 * n + 1
        >>> gl.map_elementwise(collatz, gl.arange(1, 5, layout))
        [4, 1, 10, 2]
    """
    pack = expect.integer(pack, "`pack`")
    if not args or not gf2.is_power_of_two(pack):
        raise CompilationError("map_elementwise needs at least one tensor, and a `pack` that is a power of two")
    inputs = shapes.aligned(args)
    region, dtypes = _scalar_region(scalar_fn, [x.dtype for x in inputs for _ in range(pack)], ops.map_return)
    handles = emit(ops.map_elementwise, [x.handle for x in inputs], pack=pack, regions=[region])
    results = Tuple(map(tensor, handles, dtypes[::pack]))
    return results[0] if len(results) == 1 else results


def matmul_operands(user: str, a: Any, b: Any, acc: Any) -> tuple[tensor, tensor, tensor]:
    """The three tiles of a product in registers."""
    a, b, acc = (expect.tile(x, f"{name} of {user}") for name, x in (("A", a), ("B", b), ("the accumulator", acc)))
    check_signed(user, a, b)
    return a, b, acc


def check_signed(user: str, *operands: Any) -> None:
    for x in operands:
        if x.dtype.is_int_unsigned():
            raise CompilationError(f"{user} does not support the dtype {x.dtype}: its integers are signed")


def dot_fma(a: tensor, b: tensor, acc: tensor) -> tensor:
    """Computes `a @ b + acc` with plain multiply-adds, without tensor cores.

    Args:
        a: A tile [M, K] in `DotOperandLayout(0, parent, 0)`, where `parent` is the layout of `acc`.
        b: A tile [K, N] in `DotOperandLayout(1, parent, 0)`.
        acc: A tile [M, N] in a `BlockedLayout`. The result has its dtype and layout.

    Targets: all.

    Example, in a kernel:
        >>> a = gl.full([2, 8], 2, gl.float32, gl.DotOperandLayout(0, layout2d, 0))
        >>> b = gl.full([8, 2], 3, gl.float32, gl.DotOperandLayout(1, layout2d, 0))
        >>> gl.dot_fma(a, b, gl.zeros([2, 2], gl.float32, layout2d))
        [[48.0, 48.0], [48.0, 48.0]]
    """
    a, b, acc = matmul_operands("dot_fma", a, b, acc)
    if not isinstance(acc.handle.type.layout, BlockedLayout):
        raise CompilationError(f"the accumulator of dot_fma needs a BlockedLayout, not {acc.handle.type.layout}")
    return tensor(emit(ops.dot, a.handle, b.handle, acc.handle), acc.dtype)
