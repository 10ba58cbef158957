"""Lists the blocks that a user's mask leaves, so that attention skips the others and masks only those that are cut.

Each tile gets a record: the number of entries, how many of them need the mask, and the entries, with those first. A
record has a fixed limit, so memory grows only linearly: past it, an entry stands for several neighbouring blocks.
"""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import empty
from gluon.kernels.flash.problem import Problem
from gluon.kernels.flash.rules import Rules
from gluon.kernels.flash.sequence import Sequence

MOST_ENTRIES = gl.constexpr(256)
SEEN, HIDDEN = gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def survey(sequence, head, row, column, M: gl.constexpr, N: gl.constexpr, BY_KEYS: gl.constexpr):
    """SEEN if the block has a visible key, plus HIDDEN if it has a hidden one. The tile's own padding is neither."""
    rows = row + gl.arange(0, gluon.next_power_of_2(M))[:, None]
    columns = column + gl.arange(0, gluon.next_power_of_2(N))[None, :]
    seen = sequence.visible(head, rows, columns) & (rows < sequence.queries)
    counted = (rows < row + M) & (columns < column + N)
    counted &= columns < sequence.keys if BY_KEYS else rows < sequence.queries
    return gl.reduce_or(gl.where(counted, gl.where(seen, SEEN, HIDDEN), 0), None)


@gluon.jit(choose_layouts=True, do_not_specialize=["rules", "heads", "tiles", "length", "grain"])
def listing_kernel(lists, rules, heads, tiles, length, grain, M: gl.constexpr, N: gl.constexpr, BY_KEYS: gl.constexpr):
    number = gl.program_id(0)
    tile, head = number % tiles, number // tiles % heads
    sequence = Sequence.find(rules, number // tiles // heads, 0)
    band = sequence.query_blocks(head, tile * N, M, N) if BY_KEYS else sequence.key_blocks(head, tile * M, M, N)

    entries = gl.arange(0, MOST_ENTRIES)
    found = gl.zeros_like(entries)
    for block in range((band.end - band.count) // grain * grain, gl.cdiv(band.end, grain) * grain):
        row, column = (block * M, tile * N) if BY_KEYS else (tile * M, block * N)
        found |= gl.where(entries == block // grain, survey(sequence, head, row, column, M, N, BY_KEYS), 0)

    cut, whole = found == SEEN + HIDDEN, found == SEEN
    record, masked = lists + number.to(gl.int64) * length, gl.sum(cut.to(gl.int32))
    places = gl.where(cut, gl.cumsum(cut.to(gl.int32), 0), masked + gl.cumsum(whole.to(gl.int32), 0)) + 1
    gl.store(record, masked + gl.sum(whole.to(gl.int32)))
    gl.store(record + 1, masked)
    gl.store(record + places, entries, (cut | whole) & (places < length))


@lru_cache(maxsize=256)
def reads(function: Any, position: int) -> bool:
    """Whether the function may use its parameter at `position`."""
    parameters = [*function.tree.args.posonlyargs, *function.tree.args.args]
    names = {node.id for node in ast.walk(function.tree) if isinstance(node, ast.Name)}
    return position >= len(parameters) or parameters[position].arg in names


def with_listing(rules: Rules, problem: Problem, like: Any, M: int, N: int, by_keys: bool = False) -> Rules:
    """`rules`, with the lists for `key_blocks` or, `by_keys`, for `query_blocks`. A block has M queries and N keys.

    Sequences and heads that the mask cannot tell apart share their lists.
    """
    if problem.mask_mod is None:
        return rules
    counts = gluon.cdiv(problem.queries, M), gluon.cdiv(problem.keys, N)
    tiles, blocks = counts[::-1] if by_keys else counts
    batches = problem.batches if problem.packed or problem.cached or reads(problem.mask_mod, 0) else 1
    heads = problem.heads if reads(problem.mask_mod, 1) else 1
    grain = gluon.cdiv(blocks, MOST_ENTRIES.value) or 1
    length = 2 + gluon.cdiv(blocks, grain)
    lists = empty(like, (batches, heads, tiles, length), "i32")
    args = lists, rules, heads, tiles, length, grain, M, N, by_keys
    replays.launch(listing_kernel, (batches * heads * tiles,), *args, num_warps=8)
    strides = heads * tiles * length * (batches > 1), tiles * length * (heads > 1), length
    return rules._replace(listing=(lists, strides, grain))
