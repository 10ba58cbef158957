"""Choosing the instruction that moves a tile between registers and shared memory.

An instruction is a small layout. It applies when it divides the access, after permuting registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gluon.layouts import gf2

Source = tuple[str, int]  # one bit of "register" or of "lane"
BANK_BYTES = 4
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Instruction:
    """Each lane gives the address of a chunk of neighbouring elements, and the instruction deals them out.

    `chunk` says which register or lane bit tells the elements of a chunk apart, for each bit of a position in it.
    `address` says the same of the chunks, for each bit of the lane that gives the address.
    """

    name: str
    chunk: tuple[Source, ...]
    address: tuple[Source, ...]

    @cached_property
    def register_bits(self) -> int:
        return sum(name == "register" for name, _ in self.chunk + self.address)


def registers(count: int, first: int = 0) -> tuple[Source, ...]:
    return tuple(("register", bit) for bit in range(first, first + count))


def lanes(count: int, first: int = 0) -> tuple[Source, ...]:
    return tuple(("lane", bit) for bit in range(first, first + count))


@lru_cache(maxsize=64)
def vector_instructions(itemsize: int, warp_size: int) -> tuple[Instruction, ...]:
    """The plain loads or stores that every target has, widest first."""
    widths = range(gf2.log2(VECTOR_BYTES // itemsize), -1, -1)
    return tuple(Instruction("vector", registers(bits), lanes(gf2.log2(warp_size))) for bits in widths)


@dataclass(frozen=True)
class Placement:
    """Where a distributed tile lies in memory: the offset, in elements, that each bit of an index selects."""

    register: tuple[int, ...]
    lane: tuple[int, ...]
    others: int  # the bits that warps, CTAs and a view's origin may flip
    itemsize: int
    padding: tuple[tuple[int, int], ...] = ()
    max_run: int = VECTOR_BYTES  # bytes to which the tile's start is known to be aligned

    def padded(self, offset: int) -> int:
        return offset + sum(offset // interval * amount for interval, amount in self.padding)

    def keeps_together(self, width: int) -> bool:
        """Whether a thread's first `width` elements are neighbours in memory too, and aligned."""
        bits = gf2.log2(width)
        others = gf2.union([*self.register[bits:], *self.lane, self.others])
        padding_fits = all(interval >= width and amount % width == 0 for interval, amount in self.padding)
        return self.register[:bits] == gf2.units(bits) and not others % width and padding_fits


@dataclass(frozen=True)
class Access:
    """One instruction, repeated."""

    instruction: Instruction
    moved: tuple[int, ...]  # the offset that each of the instruction's register bits selects
    address: tuple[int, ...]  # the offset that each lane bit adds to the address
    count: int
    conflicts: int  # how many times longer each takes than its bytes need; 1 is free of conflicts
    wavefronts: int  # passes through the banks, for each instruction

    @property
    def cost(self) -> int:
        return self.count * (2 * self.wavefronts + 1)

    def groups(self, offsets: Sequence[int]) -> list[tuple[int, list[int]]] | None:
        """For registers at `offsets`: each instruction's offset and registers. None if one would be incomplete."""
        index = {offset: position for position, offset in enumerate(offsets)}
        within, inside_chunk = gf2.span(self.moved), (1 << len(self.instruction.chunk)) - 1
        groups, done = [], set()
        for offset in offsets:
            if offset not in done and not offset & inside_chunk:
                members = [offset ^ step for step in within]
                if not all(member in index for member in members):
                    return None
                done.update(members)
                groups.append((offset, [index[member] for member in members]))
        return groups if len(done) == len(index) else None


def _divide(place: Placement, held: gf2.Basis, instruction: Instruction) -> tuple[list[int], list[int]] | None:
    """The offsets of the instruction's register bits and address bits, if it applies. `held` spans the registers."""
    size = 1 << len(instruction.chunk)
    if size > 1 and size * place.itemsize > place.max_run:
        return None
    if place.others & size - 1 or any(interval < size or amount % size for interval, amount in place.padding):
        return None
    offsets: dict[Source, int] = {("lane", bit): offset for bit, offset in enumerate(place.lane)}
    for bit, source in enumerate(instruction.chunk):
        if offsets.setdefault(source, 1 << bit) != 1 << bit or (source[0] == "register" and 1 << bit not in held):
            return None
    in_chunk = sum(offsets[source] for source in instruction.chunk if source[0] == "register")
    spare = gf2.independent(offset & ~in_chunk for offset in place.register)
    wanted = sorted(source for source in instruction.address if source[0] == "register")
    if len(spare) < len(wanted):
        return None
    offsets.update(zip(wanted, spare))
    address = [offsets[source] for source in instruction.address]
    if gf2.union(address + spare) & size - 1:
        return None
    return [offsets[source] for source in registers(instruction.register_bits)], address


def _passes(place: Placement, address: Sequence[int], chunk_bytes: int, banks: int) -> tuple[int, int]:
    """The hardware serves as many lanes at a time as would fill its banks: (such phases, passes for each)."""
    width = max(chunk_bytes, BANK_BYTES)
    slots = banks * BANK_BYTES // width
    together = address[: gf2.log2(slots)]
    cells = {place.padded(offset) * place.itemsize // width for offset in gf2.span(together)}
    return 1 << len(address) - len(together), max(Counter(cell % slots for cell in cells).values())


def accesses(place: Placement, instructions: Sequence[Instruction], banks: int = 32) -> Iterator[Access]:
    """Each instruction that applies."""
    held = gf2.Basis(place.register)
    for instruction in instructions:
        if found := _divide(place, held, instruction):
            phases, conflicts = _passes(place, found[1], place.itemsize << len(instruction.chunk), banks)
            count = 1 << len(held) - instruction.register_bits
            yield Access(instruction, tuple(found[0]), tuple(found[1]), count, conflicts, phases * conflicts)


@lru_cache(maxsize=4096)
def ranked_accesses(place: Placement, instructions: tuple[Instruction, ...], banks: int = 32) -> list[Access]:
    """Cheapest first. An access of single elements always applies."""
    return sorted(accesses(place, instructions, banks), key=lambda access: access.cost)
