"""Planning a change of layout: rename registers, else shuffle within warps, else go through shared memory.

Layouts here need not cover their shape, as long as the source holds all that the destination wants.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gluon.layouts import gf2
from gluon.layouts.access import BANK_BYTES, VECTOR_BYTES, Access, Instruction, Placement, ranked_accesses
from gluon.layouts.linear import LinearLayout

ROUND_BYTES = 16 << 10  # larger rounds would cost occupancy, smaller ones barriers
MAX_SELECT_STAGES = 2  # each stage is one select for each register; beyond this, shared memory is quicker


@dataclass(frozen=True)
class Rename:
    """Every thread already has its elements."""

    path = "registers"
    scratch_elements = 0


@dataclass(frozen=True)
class Shuffle:
    """Shuffles in steps, one for each combination of `steps`, with exchanges of registers before and after.

    All vectors are flat indices of elements relative to a thread's first, and thread bits are the lane's and then the
    warp's. First each thread moves its register at index i ^ apply(before, thread) to i. In the step for the
    destination index t, it reads the register apply(step_registers, bits of t) from the lane
    apply(step_lanes, bits of t) ^ apply(source_lane, thread). That belongs at t ^ apply(after, lane).
    """

    packed: tuple[int, ...]  # registers that both sides hold together, and that share a 32-bit word
    steps: tuple[int, ...]
    step_registers: tuple[int, ...]
    step_lanes: tuple[int, ...]
    source_lane: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    path = "shuffles"
    scratch_elements = 0


@dataclass(frozen=True)
class Staged:
    """Through shared memory, in one round for each combination of `rounds`.

    `order` is the element that each bit of an offset selects. Where CTAs trade elements, `ctas` is what each bit of
    the writing CTA's rank selects.
    """

    order: tuple[int, ...]
    rounds: tuple[int, ...] = ()
    ctas: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return "distributed shared memory" if self.ctas else "shared memory"

    @property
    def scratch_elements(self) -> int:
        return 1 << len(self.order)

    @cached_property
    def _basis(self) -> gf2.Basis:
        return gf2.Basis(self.order + self.rounds + self.ctas)

    def locate(self, indices: Sequence[int]) -> list[tuple[int, int, int]]:
        """The offset, round and CTA of each flat index."""
        found = []
        for index in indices:
            rest, offset = divmod(self._basis.solve(index) or 0, self.scratch_elements)
            found.append((offset, rest & (1 << len(self.rounds)) - 1, rest >> len(self.rounds)))
        return found

    def offsets(self, indices: Sequence[int]) -> tuple[int, ...]:
        solve, size = self._basis.solve, self.scratch_elements
        return tuple([(solve(index) or 0) % size for index in indices])

    def placement(self, layout: LinearLayout, itemsize: int) -> Placement:
        registers = tuple(gf2.independent(self.offsets(layout["register"])))
        return Placement(registers, self.offsets(layout["lane"]), gf2.union(self.offsets(layout["warp"])), itemsize)


Conversion = Rename | Shuffle | Staged


@dataclass(frozen=True)
class SharedMemory:
    """What the target offers for elements of one size."""

    stores: tuple[Instruction, ...]
    loads: tuple[Instruction, ...]
    banks: int = 32


@lru_cache(maxsize=2048)
def plan_conversion(
    src: LinearLayout, dst: LinearLayout, itemsize: int, memory: SharedMemory, round_bytes: int = ROUND_BYTES
) -> Conversion:
    if is_rename(src, dst):
        return Rename()
    local = gf2.independent(src["register"] + src["lane"] + src["warp"])
    within_cta = gf2.Basis(local)
    same_blocks = src["block"] == dst["block"]
    if not same_blocks or not all(base in within_cta for name in ("register", "lane", "warp") for base in dst[name]):
        return Staged(tuple(local), ctas=src["block"])
    return _plan_shuffle(src, dst, itemsize) or _plan_staging(src, dst, local, itemsize, memory, round_bytes)


def is_rename(src: LinearLayout, dst: LinearLayout) -> bool:
    held = gf2.Basis(src["register"])
    return all(src[name] == dst[name] for name in ("lane", "warp", "block")) and all(b in held for b in dst["register"])


def _common_registers(src: LinearLayout, dst: LinearLayout) -> list[int]:
    held = gf2.Basis(src["register"])
    return [base for base in gf2.independent(dst["register"]) if base in held]


def _plan_shuffle(src: LinearLayout, dst: LinearLayout, itemsize: int) -> Shuffle | None:
    packed = _common_registers(src, dst)[: gf2.log2(max(4 // itemsize, 1))]
    held, steps = gf2.independent(src["register"]), gf2.independent(dst["register"], of=packed)
    within_warp = gf2.Basis(held + list(src["lane"]))

    def find(index: int) -> tuple[int, int] | None:
        """The source's register and lane."""
        recipe = within_warp.solve(index)
        return None if recipe is None else (gf2.apply(held, recipe), recipe >> len(held))

    wanted = [*steps, *dst["lane"], *(a ^ b for a, b in zip(src["warp"], dst["warp"]))]
    found = [place for place in map(find, wanted) if place is not None]
    if len(found) < len(wanted):
        return None
    lane_bits = len(dst["lane"])
    of_steps, of_lanes, of_warps = found[: len(steps)], found[len(steps) :][:lane_bits], found[len(steps) + lane_bits :]
    if (spread := _spread_requests(of_lanes, of_steps, steps)) is None:
        return None
    after, requests = spread

    # Lanes that read from one lane agree on its register, so that register is a linear function of the lane's index.
    asked = gf2.Basis([lane for _, lane in requests] + list(gf2.units(lane_bits)))
    by_lane = [
        gf2.apply([register for register, _ in requests], asked.solve(unit) or 0) for unit in gf2.units(lane_bits)
    ]
    before = by_lane + [register ^ gf2.apply(by_lane, lane) for register, lane in of_warps]
    stages = max(len(gf2.Basis(before)), len(gf2.Basis(after)))
    if (stages > MAX_SELECT_STAGES and len(steps) > 2) or any(base in gf2.Basis(packed) for base in before if base):
        return None
    return Shuffle(
        tuple(packed),
        tuple(steps),
        tuple(register ^ gf2.apply(by_lane, lane) for register, lane in of_steps),
        tuple(lane for _, lane in of_steps),
        tuple(lane for _, lane in requests + of_warps),
        tuple(before),
        tuple(after),
    )


def _spread_requests(
    of_lanes: list[tuple[int, int]], of_steps: list[tuple[int, int]], steps: list[int]
) -> tuple[list[int], list[tuple[int, int]]] | None:
    """A lane can send one register in a step. So lanes that want different ones from it take them in different steps.

    Gives, for each lane bit, the step that it adds and the (register, lane) that it then asks for.
    """
    after, requests = [0] * len(of_lanes), list(of_lanes)
    accepted: list[tuple[int, int]] = []

    def accept(register: int, lane: int) -> bool:
        recipe = gf2.Basis(lane for _, lane in accepted).solve(lane)
        if recipe is None:
            accepted.append((register, lane))
        return recipe is None or gf2.apply([register for register, _ in accepted], recipe) == register

    for bit in [bit for bit, request in enumerate(of_lanes) if not accept(*request)]:
        for step, (register, lane) in zip(steps, of_steps):
            requests[bit] = of_lanes[bit][0] ^ register, of_lanes[bit][1] ^ lane
            if accept(*requests[bit]):
                after[bit] = step
                break
        else:
            return None
    return after, requests


def _plan_staging(
    src: LinearLayout, dst: LinearLayout, local: list[int], itemsize: int, memory: SharedMemory, round_bytes: int
) -> Staged:
    common = _common_registers(src, dst)
    excess = len(local) - gf2.log2(max(round_bytes // itemsize, 1))
    spare = common[gf2.log2(VECTOR_BYTES // itemsize) :]
    rounds = tuple(spare[max(len(spare) - excess, 0) :]) if excess > 0 else ()
    # A thread's first element must be in the first round, so the threads' bases have to span the rest.
    threads = [base for layout in (src, dst) for name in ("lane", "warp") for base in layout[name]]
    rounds = tuple(gf2.independent(rounds, of=threads))
    space = gf2.independent([*threads, *common, *src["register"], *dst["register"]], of=rounds)
    inside = gf2.Basis(space)
    sides = [side.replace(register=[base for base in side["register"] if base in inside]) for side in (src, dst)]

    def best(plan: Staged) -> list[Access]:
        return [
            ranked_accesses(plan.placement(side, itemsize), instructions, memory.banks)[0]
            for side, instructions in zip(sides, (memory.stores, memory.loads))
        ]

    def swizzle(chunk: tuple[int, ...]) -> Staged:
        plain = Staged((*chunk, *gf2.independent(space, of=chunk)), rounds)
        phases = [[gf2.apply(plain.order, offset) for offset in access.address] for access in best(plain)]
        return Staged(
            _swizzled(
                plain.order, max(len(chunk), gf2.log2(BANK_BYTES // itemsize or 1)), phases, itemsize, memory.banks
            ),
            rounds,
        )

    def cost(plan: Staged) -> int:
        return sum(access.cost + _moves(plan, side, access, itemsize) for side, access in zip(sides, best(plan)))

    return min(map(swizzle, dict.fromkeys(_chunks(sides[0], sides[1], itemsize, memory))), key=cost)


def _moves(plan: Staged, layout: LinearLayout, access: Access, itemsize: int) -> int:
    """An instruction takes neighbouring registers. Others than the layout's first must be gathered, word by word."""
    own = plan.offsets(gf2.independent(layout["register"]))
    in_word = gf2.log2(max(BANK_BYTES // itemsize, 1))
    if access.moved == own[: len(access.moved)]:
        return 0
    words = max(access.count * itemsize << len(access.moved), BANK_BYTES) // BANK_BYTES
    return words if access.moved[:in_word] == own[:in_word] else words * max(in_word, 1) * 2


def _chunks(src: LinearLayout, dst: LinearLayout, itemsize: int, memory: SharedMemory) -> Iterator[tuple[int, ...]]:
    """Which elements might best be neighbours: those that some instruction of one side moves together."""
    common = _common_registers(src, dst)
    if len(common) >= (bits := gf2.log2(VECTOR_BYTES // itemsize)):
        yield tuple(common[:bits])
        if src["register"][:bits] == dst["register"][:bits]:
            return
    for side, other, instructions in ((src, dst, memory.stores), (dst, src, memory.loads)):
        # What the other side has in registers or lanes comes first, since it can then use the same chunk.
        in_lanes = [base for base in other["lane"] if base in side["register"]]
        bases = {"register": gf2.independent([*common, *in_lanes, *side["register"]]), "lane": side["lane"]}
        for instruction in instructions:
            if all(bit < len(bases[name]) for name, bit in instruction.chunk):
                chunk = [bases[name][bit] for name, bit in instruction.chunk]
                if chunk == gf2.independent(chunk):
                    yield tuple(chunk)


def _swizzled(order: tuple[int, ...], low: int, phases: list[list[int]], itemsize: int, banks: int) -> tuple[int, ...]:
    """Keeps the `low` bits, and reorders the rest so that the lanes that are served together use different banks.

    That holds when no combination of their bases lies in the span of the bits above the banks'. Bases of neither side
    are safe there, and so is the sum of one that only the writers have and one that only the readers have.
    """
    chunk, rest = order[:low], order[low:]
    bank_bits = gf2.log2(banks * BANK_BYTES // itemsize) - low
    if len(rest) <= bank_bits:
        return order
    writers, readers = (gf2.independent(phase, of=chunk)[:bank_bits] for phase in phases)
    only_writers, only_readers = (
        gf2.independent(writers, of=(*chunk, *readers)),
        gf2.independent(readers, of=(*chunk, *writers)),
    )
    safe = [a ^ b for a, b in zip(only_writers, only_readers)] + gf2.independent(rest, of=(*chunk, *writers, *readers))
    high = gf2.independent([*safe, *rest], of=chunk)[: len(rest) - bank_bits]
    return (*chunk, *gf2.independent([*writers, *readers, *rest], of=(*chunk, *high)), *high)


def plain(layout: LinearLayout, fixed: int = 0) -> LinearLayout:
    """A similar layout in which each basis is zero or one bit of its own, as those of the named layouts are.

    The bits `fixed` are bases of their own already, and stay where they are.
    """
    bases = [base for _, columns in layout.inputs for base in columns]
    if all(base & base - 1 == 0 for base in bases) and sum(bases) == gf2.union(bases):
        return layout
    seen, free = gf2.Basis(), gf2.union(bases)
    simple: dict[str, list[int]] = {name: [] for name, _ in layout.inputs}
    for name, columns in layout.inputs:
        for base in columns:
            choices = (base & free or free & ~fixed) if seen.add(base) else 0
            simple[name].append(choices & -choices)
            free ^= choices & -choices
    return layout.replace(**simple)
