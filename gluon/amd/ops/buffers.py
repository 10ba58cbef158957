"""Buffer instructions: one scalar base for a tile, and a 32-bit offset for each element."""

from gluon.core.dtypes import DType, int32
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.declare import ReadsAsync, Trait, WritesAsync, op
from gluon.ir.ops.memory import ATOMICS, pointee
from gluon.ir.ops.rules import check_choice, check_dtype, check_mask, check_transfer
from gluon.ir.ops.spellings import CACHE, SCOPE, SEMANTIC
from gluon.ir.syntax import Enum, Syntax
from gluon.ir.tags import Tag
from gluon.ir.types import TOKEN, SharedType, TensorType, Type, like

RELAXED = Tag[bool]("ttg.amdg.syncedViaAsyncWait", bool)  # a load from LDS that no copy in flight can reach
CENTRED = Tag[bool]("glx.centred", bool)  # the offsets of this buffer load may be negative
_POLICY = "[[cacheModifier = $cache]] [[stride = $stride]] attr-dict"


def _check_access(user: str, ptr: DType, offsets: TensorType, mask: TensorType | None) -> DType:
    check_dtype(f"the offsets of {user}", offsets, int32)
    check_mask(mask)
    return pointee(ptr, user)


@op(
    "amdg.buffer_load",
    Trait.ELEMENTWISE | Trait.READS_GLOBAL,
    needs="amd",
    syntax=Syntax(
        f"$ptr[$offsets][[, $mask]][[, $other]] {_POLICY} : type(result)", ignores=["contiguity"], cache=CACHE
    ),
)
def buffer_load(
    ptr: DType,
    offsets: TensorType,
    stride: DType | None = None,
    mask: TensorType | None = None,
    other: TensorType | None = None,
    *,
    cache: str = "",
) -> Type:
    """Offsets count elements. `stride` is a hint that only Triton's optimizer writes."""
    dtype = _check_access("buffer_load", ptr, offsets, mask)
    check_dtype("`other`", other, dtype)
    check_choice("the cache modifier of a load", cache, ops.LOAD_CACHE)
    return like(offsets, dtype)


@op(
    "amdg.buffer_store",
    Trait.ELEMENTWISE | Trait.WRITES_GLOBAL,
    needs="amd",
    syntax=Syntax(f"$value, $ptr[$offsets][[, $mask]] {_POLICY} : type($value)", ignores=["contiguity"], cache=CACHE),
)
def buffer_store(
    value: TensorType,
    ptr: DType,
    offsets: TensorType,
    stride: DType | None = None,
    mask: TensorType | None = None,
    *,
    cache: str = "",
) -> None:
    check_dtype("the stored value", value, _check_access("buffer_store", ptr, offsets, mask))
    check_choice("the cache modifier of a store", cache, ops.STORE_CACHE)


@op(
    "amdg.buffer_atomic_rmw",
    Trait.ELEMENTWISE | Trait.READS_GLOBAL | Trait.WRITES_GLOBAL,
    needs="amd",
    called="a buffer atomic",
    syntax=Syntax(
        "$kind, $sem, $scope, $value, $ptr[$offsets][[, $mask]] [[stride = $stride]] attr-dict : type(result)",
        kind=Enum("atomic_rmw_op", " ".join(ATOMICS), first=1),
        sem=SEMANTIC,
        scope=SCOPE,
    ),
)
def buffer_atomic_rmw(
    value: TensorType,
    ptr: DType,
    offsets: TensorType,
    stride: DType | None = None,
    mask: TensorType | None = None,
    *,
    kind: str,
    sem: str = "acq_rel",
    scope: str = "gpu",
) -> Type:
    _check_access("a buffer atomic", ptr, offsets, mask)
    return ops.atomic_rmw.rule(like(offsets, ptr), value, mask, kind=kind, sem=sem, scope=scope)


@op(
    "amdg.buffer_atomic_cas",
    Trait.ELEMENTWISE | Trait.READS_GLOBAL | Trait.WRITES_GLOBAL,
    needs="amd",
    called="a buffer atomic",
    syntax=Syntax(
        "$sem, $scope, $expected, $value, $ptr[$offsets] [[stride = $stride]] attr-dict : type(result)",
        sem=SEMANTIC,
        scope=SCOPE,
    ),
)
def buffer_atomic_cas(
    ptr: DType,
    offsets: TensorType,
    expected: TensorType,
    value: TensorType,
    stride: DType | None = None,
    *,
    sem: str = "acq_rel",
    scope: str = "gpu",
) -> Type:
    _check_access("a buffer atomic", ptr, offsets, None)
    return ops.atomic_cas.rule(like(offsets, ptr), expected, value, sem=sem, scope=scope)


@op(
    "amdg.buffer_load_to_local",
    Trait.SAME_OPERANDS | Trait.READS_GLOBAL | Trait.ORDERED,
    needs="buffer_to_lds",
    queue="async_copy",
    syntax=Syntax(
        "$ptr[$offsets] [[mask = $mask]] [[other = $other]] [[stride = $stride]] [[cacheModifier = $cache]] into $dst"
        " attr-dict : type($ptr)[type($offsets)] [[type($other)]] -> type($dst)",
        ignores=["contiguity"],
        cache=CACHE,
    ),
)
def buffer_load_to_shared(
    dst: WritesAsync[SharedType],
    ptr: DType,
    offsets: TensorType,
    mask: TensorType | None = None,
    other: TensorType | None = None,
    stride: DType | None = None,
    *,
    cache: str = "",
) -> Type:
    """Masked elements become `other`, or zero."""
    check_transfer(offsets, _check_access("buffer_load_to_shared", ptr, offsets, mask), dst)
    check_dtype("`other`", other, dst.dtype)
    check_choice("the cache modifier of a load", cache, ops.LOAD_CACHE)
    if other and not mask:
        raise CompilationError("`other` needs a `mask`: it is the value of the elements that are masked off")
    return TOKEN


@op(
    "glx.copy_to_global",
    Trait.SAME_OPERANDS | Trait.WRITES_GLOBAL | Trait.ORDERED,
    needs="tdm",
    queue="async_copy",
    called="async_copy.shared_to_global",
)
def copy_to_global(
    ptr: TensorType, src: ReadsAsync[SharedType], mask: TensorType | None = None, *, cache: str = ""
) -> None:
    check_transfer(ptr, pointee(ptr, "an asynchronous copy"), src)
    check_mask(mask)
    check_choice("the cache modifier of a store", cache, ops.STORE_CACHE)


COPIES = (ops.async_copy_global_to_shared, buffer_load_to_shared, copy_to_global)
