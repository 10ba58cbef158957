"""Where a kernel needs the most registers, and what to tell its author when it spills.

The counts are of the values that the program holds. The assembler adds temporaries and recomputes cheap values, so they
are estimates.
"""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

from gluon.codegen.emitter import Emitter
from gluon.codegen.values import Reg, Tile, bit_width
from gluon.core.errors import CompilationWarning
from gluon.core.target import Target
from gluon.ir import ops
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Module, Op, Value
from gluon.ir.queries import LOOPS
from gluon.ir.tags import PARTITIONS
from gluon.ir.types import TensorType
from gluon_runtime.program import Metadata

_TILES_SHOWN = 4
_HUGE_TILE = 1024  # elements of one thread
_INDEXING = (ops.make_range, ops.splat, ops.constant, ops.addi, ops.subi, ops.andi, ops.ori, ops.xori)
_REGROUPS = re.compile(r"mov\.b64 [${}, \d]+;")  # packs or unpacks a pair of registers, which then stay where they are

Storage = dict[Value, Tile]  # the registers that hold each value
Partition = tuple[Op, int] | None  # a warp_specialize and the index of its region, or the code outside any


class _Live:
    """A set of values, and the registers of a thread that they take. A register that several share counts once."""

    def __init__(self, storage: Storage, like: _Live | None = None) -> None:
        self.storage = storage
        self.values: dict[Value, Tile] = dict(like.values) if like else {}
        self._users: Counter[Reg] = Counter(like._users if like else ())
        self.bits: int = like.bits if like else 0

    def add(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.values:
                self.values[value] = regs = self.storage.get(value, [])
                if regs:
                    before = len(self._users)
                    self._users.update(regs)
                    self.bits += (len(self._users) - before) * bit_width(regs[0].type)

    def remove(self, values: Iterable[Value]) -> None:
        for value in values:
            if regs := self.values.pop(value, None):
                before, users = len(self._users), self._users
                for reg in regs:
                    if count := users.pop(reg) - 1:
                        users[reg] = count
                self.bits -= (before - len(users)) * bit_width(regs[0].type)


class _Point(NamedTuple):
    partition: Partition
    op: Op
    live: _Live  # valid until the next point is drawn


def _held(tile: Tile) -> Tile:
    """Constants and predicates take no register, and elements that differ by a constant share one."""
    if not tile or tile[0].type == "i1":
        return []
    return [*{reg.base: None for reg in tile if reg.const is None and (reg.base.live or reg.origin)}]


def _is_index(op: Op, indices: set[Value]) -> bool:
    """Whether it makes a tile from aranges and scalars without a product, which is recomputed from one register."""
    is_cheap = op.kind in _INDEXING or op.kind.traits & Trait.MOVES
    return bool(is_cheap) and all(each in indices or not isinstance(each.type, TensorType) for each in op.operands)


def _storage(e: Emitter) -> Storage:
    storage: Storage = {}
    indices: set[Value] = set()

    def visit(block: Block) -> None:
        tiles = e.tiles_in.get(block, {})
        storage.update((arg, _held(tiles.get(arg, []))) for arg in block.args)
        for op in block.ops:
            for region in () if op.kind.traits & Trait.ISOLATED else op.regions:
                visit(region)
            for result in op.results:
                storage[result] = _held(tiles.get(result, []))
                if op.kind is ops.inline_asm and _REGROUPS.fullmatch(op.attrs["asm"]):
                    storage[result] = [*{reg for each in op.operands for reg in storage[each]}]
                elif isinstance(result.type, TensorType) and _is_index(op, indices):
                    indices.add(result)
                    del storage[result][1:]

    visit(e.function.body)
    return storage


def _registers(bits: int) -> int:
    return -(-bits // 32)


def _used_from_outside(loop: Op) -> list[Value]:
    inside = [op for region in loop.regions for op in region.walk()]
    defined = {value for op in inside for value in op.results}
    defined.update(value for op in (loop, *inside) for region in op.regions for value in region.args)
    return [value for op in inside for value in op.operands if value not in defined]


def _points(block: Block, live: _Live, partition: Partition) -> Iterator[_Point]:
    """Backwards, what is live before each operation. `live` starts as what is live after the block."""
    for op in reversed(block.ops):
        live.remove(op.results)
        if op.kind in LOOPS:  # the next iteration needs these again
            live.add(_used_from_outside(op))
        needed: list[Value] = []
        for index, region in enumerate(() if op.kind.traits & Trait.ISOLATED else op.regions):
            is_partition = op.kind is ops.warp_specialize
            inner = _Live(live.storage, None if is_partition and index else live)
            yield from _points(region, inner, (op, index) if is_partition else partition)
            inner.remove(region.args)
            needed += inner.values
        live.add([*op.operands, *needed])
        if op is not block.terminator:
            yield _Point(partition, op, live)


def _name(partition: Partition) -> str:
    if partition is None:
        return ""
    op, index = partition
    return names[index] if (names := PARTITIONS.get(op)) else f"partition {index}"


def _describe(type: TensorType) -> str:
    return f"{' x '.join(map(str, type.shape))} {type.dtype}"


def _largest_tiles(values: Iterable[Value], storage: Storage) -> list[dict[str, Any]]:
    """Of tiles that share registers, the one with a name is shown."""
    tiles = [value for value in values if isinstance(value.type, TensorType)]
    sizes = {value: sum(bit_width(reg.type) for reg in storage.get(value, ())) for value in tiles}
    rows, shown = [], _Live(storage)
    for value in sorted(tiles, key=lambda value: (-sizes[value], not value.name)):
        before = shown.bits
        shown.add([value])
        if size := _registers(shown.bits - before):
            rows.append({"name": value.name or "a temporary", "type": _describe(value.type), "registers": size})
    return rows[:_TILES_SHOWN]


def _peaks(e: Emitter, budget: Callable[[Partition], int]) -> list[dict[str, Any]]:
    """A row of the report for each partition. The first pass finds the peak, and the second what is live there."""
    body, storage = e.function.body, _storage(e)
    most: dict[Partition, tuple[int, Op]] = {}
    for partition, op, live in _points(body, _Live(storage), None):
        if partition not in most or live.bits > most[partition][0]:
            most[partition] = live.bits, op
    rows = {}
    for partition, op, live in _points(body, _Live({}), None):
        if op is most[partition][1]:
            place = {"file": op.location.file, "line": op.location.line}
            counts = {"budget": budget(partition), "peak": _registers(most[partition][0])}
            rows[partition] = {
                "name": _name(partition),
                **counts,
                **place,
                "tiles": _largest_tiles(live.values, storage),
            }
    return [rows[key] for key in sorted(rows, key=lambda key: (key[0].location.line, key[1]) if key else (0, 0))]


def _spill_rows(found: Iterable[tuple[str, int, bool]]) -> list[dict[str, Any]]:
    counts = Counter(found)
    return [
        {"file": file, "line": line, "stores": counts[file, line, True], "loads": counts[file, line, False]}
        for file, line in sorted({key[:2] for key in counts})
    ]


def _warning(metadata: Metadata, target: Target, peaks: list[dict[str, Any]]) -> str:
    text = f"{metadata.name} spills {metadata.n_spills} registers of each thread to memory."
    advice = "Use smaller tiles or more warps."
    # Left to itself, ptxas takes a few spills where they let another CTA fit.
    if target.vendor == "nvidia" and len(peaks) == 1 and metadata.n_regs < peaks[0]["budget"] - 8:
        advice = f"ptxas stopped at {metadata.n_regs} registers; maxnreg={peaks[0]['budget']} lets it take more."
    if worst := max(peaks, key=lambda row: row["peak"] - row["budget"], default=None):
        inside = f" in {worst['name']}" if worst["name"] else ""
        text += f" About {worst['peak']} are live{inside} at {os.path.basename(worst['file'])}:{worst['line']}"
        text += f", and the budget is {worst['budget']}."
        if worst["tiles"]:
            text += " The largest tile there is {name} ({type}), which takes {registers}.".format(**worst["tiles"][0])
    return f"{text} {advice} compiled.report() lists the lines that spill."


def report_registers(
    e: Emitter, budget: Callable[[Partition], int], metadata: Metadata, lines: Iterable[tuple[str, int, bool]]
) -> list[str]:
    """Adds to the report, once `e` has written its function, and gives the warnings.

    `lines` has the file and line of each instruction that spills (True) or reloads. It is read only if there are any.
    """
    e.unit.report["partitions"] = peaks = _peaks(e, budget)
    e.unit.report["spilling"] = _spill_rows(lines) if metadata.n_spills else []
    is_instrumented = e.unit.options.sanitize or e.unit.options.profile  # Then spills are not the author's to fix.
    warns = metadata.n_spills and not is_instrumented
    return [_warning(metadata, e.target, peaks)] if warns else []


def warn_of_huge_tiles(module: Module) -> None:
    """Before the wait, not after it: the assembler's time grows with the square of the registers that it must spill."""
    for op in module.walk():
        for type in (result.type for result in op.results if isinstance(result.type, TensorType)):
            if prod(type.shape) >= _HUGE_TILE and (count := len(type.layout.registers(type.shape))) >= _HUGE_TILE:
                text = (
                    f"each thread holds {count:,} elements of this {type}, far more than fit in its registers, so "
                    "compiling may take minutes. Use more warps, or loop over smaller tiles."
                )
                return warnings.warn_explicit(text, CompilationWarning, op.location.file, op.location.line)
