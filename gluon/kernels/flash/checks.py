"""From the arguments of a call to a `Problem`, or to an error that says what is wrong with them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from gluon.kernels.arrays import ALIGNMENT, Array
from gluon.kernels.flash.problem import Operand, Problem
from gluon.kernels.handles import function_of
from gluon_runtime.arrays import dense_strides
from gluon_runtime.elements import ITEMSIZE

FP8 = ("fp8e4nv", "fp8e5")
LONGEST = 1 << 29  # so that sums of positions and windows fit in int32

HEADS_FIRST, ROWS_FIRST, PACKED, CACHED = "heads first", "rows first", "packed", "cached"
DIMENSIONS = {
    HEADS_FIRST: "[batch, heads, length, head size]",
    ROWS_FIRST: "[batch, length, heads, head size]",
    PACKED: "[tokens, heads, head size]",
    CACHED: "[batch, length, heads, head size]",
}


class Options(NamedTuple):
    """The arguments that are no arrays, in types that a torch operator can take."""

    layout: str
    scale: float | None
    causal: bool
    left: int  # negative for no limit
    right: int
    softcap: float
    score_mod: int | None  # a handle
    mask_mod: int | None
    deterministic: bool = False
    queries: int | None = None  # of the longest packed sequence
    keys: int | None = None  # likewise, or those in the cache if they are the same for all sequences
    splits: int = 0


class Inputs(NamedTuple):
    """The optional arrays, under their public names."""

    alibi_slopes: Any = None
    sinks: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    block_table: Any = None
    cache_seqlens: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None


@lru_cache(maxsize=256)  # a new length is asked about many times over
def operand_of(array: Array, layout: str) -> Operand:
    order = (0, 1, 2, 3) if layout == HEADS_FIRST else (0, 2, 1, 3)
    shape, strides = ((1, *each)[-4:] for each in (array.shape, array.strides))
    # The stride of a single element means nothing, and libraries fill it in as they like. TMA wants a valid one.
    whole = max((extent * stride for extent, stride in zip(shape, strides) if extent > 1), default=0)
    strides = [stride if extent > 1 else whole for extent, stride in zip(shape, strides)]
    return Operand(tuple(shape[i] for i in order), tuple(strides[i] for i in order))


def dense(shape: tuple[int, ...], dtype: str) -> Array:
    return Array(shape, dense_strides(shape), dtype, True)


def is_dense(array: Array) -> bool:
    wanted = dense(array.shape, array.dtype).strides
    return all(extent == 1 or a == b for extent, a, b in zip(array.shape, array.strides, wanted))


@lru_cache(maxsize=256)
def is_aligned(array: Array) -> bool:
    """As `Problem.aligned` means it."""
    *outer, inner = operand_of(array, HEADS_FIRST).strides
    unit = ALIGNMENT // ITEMSIZE[array.dtype]
    fits = all(stride > 0 and stride % unit == 0 for stride in (*outer, array.shape[-1]))
    return array.aligned and inner == 1 and fits and 0 not in array.shape


def out_dtype_of(dtype: str) -> str:
    return "bf16" if dtype in FP8 else dtype


def check_ranks(shapes: tuple[tuple[int, ...], ...], layout: str, paged: bool) -> None:
    rank = 3 if layout == PACKED else 4
    if [*map(len, shapes)] != [rank, *[4 if paged else rank] * 2]:
        pages = ", and k and v [pages, page size, heads, head size]" if paged else ""
        names = "q" if paged else "q, k and v"
        raise ValueError(f"{names} must be {DIMENSIONS[layout]}{pages}, but their shapes are {shapes}")


def check_operands(q: Array, k: Array, v: Array, layout: str, paged: bool) -> None:
    shapes = q.shape, k.shape, v.shape
    check_ranks(shapes, layout, paged)
    if not q.dtype == k.dtype == v.dtype or q.dtype not in ("fp16", "bf16", *FP8):
        raise TypeError(f"q, k and v must have one dtype of fp16, bf16 or fp8, not {q.dtype}, {k.dtype} and {v.dtype}")
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"q, k and v must be {DIMENSIONS[layout]} and match, but they are {shapes}. "
            "Only the head size of v may differ from that of k"
        )
    if layout == HEADS_FIRST and not k.shape[2]:
        raise ValueError(f"there must be keys, but the shapes are {shapes}")
    heads, kv_heads = (operand_of(x, layout).shape[1] for x in (q, k))
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"the heads of k and v must divide the query heads, but {kv_heads} do not divide {heads}")
    for size in q.shape[-1], v.shape[-1]:
        if size % 8 or not 0 < size <= 256:
            raise ValueError(f"the head size must be a multiple of 8 from 8 to 256, not {size}")


def check_array(name: str, array: Array | None, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if array is not None and array.dtype not in dtypes:
        wanted = " or ".join({"i32": "int32", "fp32": "float32"}.get(dtype, dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have the dtype {wanted}, not {array.dtype}")
    if array is not None and array.shape not in shapes:
        raise ValueError(f"{name} must have the shape {' or '.join(map(str, shapes))}, not {array.shape}")


@lru_cache(maxsize=256)
def check_mods(score_mod: Any, mask_mod: Any, count: int) -> None:
    """`count` is the length of `mod_args`."""
    coordinates = ["batch", "head", "position", "key", *(f"mod_args[{i}]" for i in range(count))]
    for name, function, given in ("score_mod", score_mod, ["score", *coordinates]), ("mask_mod", mask_mod, coordinates):
        try:
            if function is not None:
                function.signature.bind(*given)
        except TypeError:
            call = f"{name}({', '.join(given)})"
            raise TypeError(f"attention calls {call}, but {function.name} takes {function.signature}") from None


def count_sequences(q: Operand, k: Operand, inputs: Inputs, layout: str) -> int:
    if layout == PACKED:
        shape = inputs.cu_seqlens_q.shape
        if len(shape) != 1 or not shape[0]:
            raise ValueError(f"cu_seqlens_q must have the shape (batch + 1,), not {shape}")
        return shape[0] - 1
    batches, slots = q.shape[0], k.shape[0]
    if inputs.block_table is None and inputs.cache_batch_idx is None:
        if slots < batches or (slots > batches and layout != CACHED):
            raise ValueError(
                f"q, k and v must be {DIMENSIONS[layout]} and match, but have {batches} and {slots} batches"
            )
    return batches


def check_inputs(inputs: Inputs, batches: int, heads: int, kv_heads: int, dtype: str) -> None:
    check_array("alibi_slopes", inputs.alibi_slopes, ("fp32",), (heads,), (batches, heads))
    check_array("sinks", inputs.sinks, ("fp32", "bf16", "fp16"), (heads,))
    for name in "q_descale", "k_descale", "v_descale":
        if getattr(inputs, name) is not None and dtype not in FP8:
            raise TypeError(f"{name} is for q, k and v in fp8, not in {dtype}")
        check_array(name, getattr(inputs, name), ("fp32",), (batches, kv_heads), (kv_heads,), (1,), ())
    for name in "cu_seqlens_q", "cu_seqlens_k":
        check_array(name, getattr(inputs, name), ("i32",), (batches + 1,))
    for name in "cache_seqlens", "cache_batch_idx", "cache_leftpad":
        check_array(name, getattr(inputs, name), ("i32",), (batches,))
    if table := inputs.block_table:
        check_array("block_table", table, ("i32",), (batches, table.shape[-1] if table.shape else 1))
        if inputs.cache_batch_idx is not None:
            raise ValueError("cache_batch_idx does not go with block_table; select the rows of the table instead")


def lengths_of(q: Operand, k: Operand, inputs: Inputs, options: Options, appended: int) -> tuple[int, int]:
    """The most queries and keys that a sequence can have."""
    queries, keys = (
        q.shape[2],
        k.shape[2] * (inputs.block_table.shape[1] if inputs.block_table else 1) * bool(k.shape[0]),
    )
    if options.layout == PACKED:
        queries, keys = min(queries, options.queries or 0), min(keys, options.keys or 0)
        if min(queries, keys) < 0:
            raise ValueError(f"max_seqlen_q and max_seqlen_k cannot be negative: {options.queries}, {options.keys}")
    elif options.keys is not None:
        if not 0 <= options.keys <= keys - appended:
            raise ValueError(f"cache_seqlens of {options.keys} and {appended} new keys do not fit a cache of {keys}")
        keys = options.keys + appended
    if max(queries, keys) > LONGEST:
        raise ValueError(f"a sequence can have at most {LONGEST} queries and keys, not {queries} and {keys}")
    return queries, keys


def variant_of(options: Options, queries: int, keys: int, head_size: int) -> dict[str, Any]:
    scale = head_size**-0.5 if options.scale is None else options.scale
    from_end = options.layout != HEADS_FIRST
    if not (-1e38 if from_end else 0) < scale < 1e38:
        raise ValueError(f"the scale must be {'finite' if from_end else 'positive and finite'}, not {scale}")
    if not 0 <= options.softcap < 1e38:
        raise ValueError(f"softcap must be positive and finite, or 0 for none, not {options.softcap}")
    right = -1 if from_end and queries == 1 else 0 if options.causal else options.right  # the last query sees all
    left, right = (None if limit < 0 else min(limit, queries + keys) for limit in (options.left, right))
    mods = {name: function_of(getattr(options, name)) for name in ("score_mod", "mask_mod")}
    return dict(scale=scale, left=left, right=right, from_end=from_end, softcap=options.softcap or None, **mods)


def problem_of(q: Array, k: Array, v: Array, inputs: Inputs, options: Options, appended: int = 0) -> Problem:
    """`inputs` holds the descriptions of its arrays. q, k and v have passed `check_operands`."""
    layout, o = options.layout, dense((*q.shape[:-1], v.shape[-1]), out_dtype_of(q.dtype))
    operands = [operand_of(x, layout) for x in (q, k, v, o)]
    batches = count_sequences(*operands[:2], inputs, layout)
    check_inputs(inputs, batches, operands[0].shape[1], operands[1].shape[1], q.dtype)
    queries, keys = lengths_of(*operands[:2], inputs, options, appended)
    if options.splits < 0:
        raise ValueError(f"num_splits must be positive, or 0 to leave it open, not {options.splits}")
    return Problem(
        q.dtype,
        o.dtype,
        *operands,
        aligned=all(map(is_aligned, (q, k, v))) and keys > 0,
        batches=batches,
        queries=queries,
        keys=keys,
        **variant_of(options, queries, keys, q.shape[-1]),
        packed=layout == PACKED,
        cached=layout == CACHED or inputs.block_table is not None,
        paged=inputs.block_table is not None,
        padded=inputs.cache_leftpad is not None,
        alibi=inputs.alibi_slopes is not None,
        sinks=inputs.sinks is not None,
        splits=options.splits,
        deterministic=options.deterministic,
    )
