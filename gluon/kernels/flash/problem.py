"""What the public functions hand to a kernel, once they have checked it.

A `Problem` holds no array, so the choice of a kernel and its tiles is made once for it. `Arrays` holds the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Operand(NamedTuple):
    """An array as [outer, heads, rows, head size], whatever the order of its own dimensions.

    The outer index is the sequence, the slot of a cache or the page. Packed sequences have one, and share its rows.
    """

    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]  # in elements


class Problem(NamedTuple):
    """There is at least one query and one key, though a single sequence may have none."""

    dtype: str  # of q, k and v: fp16, bf16, fp8e4nv or fp8e5
    out_dtype: str  # fp16 or bf16
    q: Operand
    k: Operand
    v: Operand
    o: Operand
    # Whether each operand has a last stride of 1, and an address and other strides that are positive multiples of
    # 16 bytes. Only the portable kernels take any others.
    aligned: bool
    batches: int
    queries: int  # of the longest sequence; for packed ones it is only the caller's word
    keys: int  # likewise; for a cache, its capacity
    scale: float
    # Query i is at position i, or with `from_end` at i + keys - queries. It sees the keys from `left` before its
    # position to `right` after it. None is no limit, and causal attention has a `right` of 0.
    left: int | None = None
    right: int | None = None
    from_end: bool = False
    softcap: float | None = None
    score_mod: Callable | None = None
    mask_mod: Callable | None = None
    packed: bool = False
    cached: bool = False  # the rows of k and v past a sequence's end may hold anything, NaN too
    paged: bool = False  # a page has k.shape[2] rows
    padded: bool = False  # sequences may start at any row of their cache or first page
    alibi: bool = False
    sinks: bool = False
    splits: int = 0  # parts of the keys that the caller asks for; 0 leaves it to the kernel
    deterministic: bool = False  # whether the gradients must be the same on every run

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def group(self) -> int:
        """How many neighbouring query heads share one head of k and v."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def head_size(self) -> int:
        return self.q.shape[3]

    @property
    def value_size(self) -> int:
        return self.v.shape[3]

    @property
    def changes_scores(self) -> bool:
        """Whether a score is more than a positive multiple of its product."""
        return bool(self.softcap or self.alibi or self.score_mod) or not 1e-20 < self.scale < 1e6

    @property
    def is_plain(self) -> bool:
        """Whether all sequences are alike, and nothing but a causal mask from the first key applies."""
        shifted = self.from_end and self.queries != self.keys
        masked = self.left is not None or self.right not in (None, 0) or (self.right == 0 and shifted)
        return not (masked or self.packed or self.cached or self.changes_scores or self.mask_mod or self.sinks)


class Table(NamedTuple):
    """A small matrix with a row for each sequence. A stride of 0 repeats it."""

    array: Any
    strides: tuple[int, int]


class Extras(NamedTuple):
    """The optional inputs. Vectors are contiguous, indices are int32, and the rest is float32."""

    q_starts: Any = None  # [batches + 1], for packed sequences
    k_starts: Any = None
    k_ends: Any = None  # [batches]: the rows of the cache that were in use, with the left padding
    appended: int | None = None  # rows that have been added to each sequence since
    k_pads: Any = None  # [batches]
    slots: Any = None  # [batches]: where in the cache each sequence is
    pages: Table | None = None  # [batches, pages]
    slopes: Table | None = None  # [batches, heads]
    sinks: Any = None  # [heads], of any float dtype
    q_descale: Table | None = None  # [batches, heads of k]
    k_descale: Table | None = None
    v_descale: Table | None = None
    mod_args: tuple = ()  # for the user's functions


class Arrays(NamedTuple):
    """The inputs and outputs of the forward pass."""

    q: Any
    k: Any
    v: Any
    o: Any
    lse: Any  # None, or contiguous float32 of q.shape[:3]: natural logarithms, and -inf for a row that sees nothing
    extras: Extras


class Gradients(NamedTuple):
    """dq, dk and dv are uninitialized outputs."""

    do: Any
    of_do: Operand  # which is aligned
    dlse: Any  # None, or laid out as lse
    dq: Any
    dk: Any
    dv: Any
    operands: tuple[Operand, Operand, Operand]  # of dq, dk and dv, which are aligned if the problem is
