"""Warp specialization: the default warps run the kernel, and call on the idle workers for tasks.

A task is a region, or an operation that every thread of the CTA must run. If all tasks stand at the kernel's top level,
the workers simply run them in order. Otherwise they loop, and read the next task's number from shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gluon.codegen.lower.control import with_known_origin
from gluon.codegen.values import TRUE, Reg, Tile, i32
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.nodes import Op, Value
from gluon.ir.ops.probes import edge, timeline
from gluon.ir.tags import PARTITIONS
from gluon.ir.types import TensorType
from gluon.nvidia import ops as nv
from gluon.nvidia.lower.asm import Asm
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers
from gluon.nvidia.passes.captures import STORED
from gluon.nvidia.plans.copies import copies_of_default
from gluon.nvidia.plans.warps import FEWEST_REGISTERS, GROUP, WHOLE_CTA

_SLOT = 8  # bytes for any capture
_EXIT = -1


def _stored(op: Op) -> list[Value]:
    numbers = STORED.get(op)
    return op.operands if numbers is None else [op.operands[number] for number in numbers]


def task_word(shared_bytes: int) -> int:
    """Where the next task's number lies: after all buffers."""
    return -(-shared_bytes // 4) * 4


def _set_registers(e: NvidiaEmitter, old: int | None, new: int | None) -> None:
    if old and new and old != new:
        Asm(e).run(f"setmaxnreg.{'inc' if new > old else 'dec'}.sync.aligned.u32 {new}")


def _announce(e: NvidiaEmitter, number: int) -> None:
    """The task word lies in no buffer, so its store must not have the site of an operation that names some."""
    saved, e.debug = e.debug, e.unit.line_info(e.function.body.terminator, e.subprogram, "")
    e.store(i32(number), e.shared_pointer(i32(task_word(e.plan.shared.size))))
    e.debug = saved


def _ends_kernel(e: NvidiaEmitter, op: Op) -> bool:
    """Then nobody needs to wait for the others, or for registers."""
    body = e.function.body.ops
    if e.warps.dispatches:
        return False
    return all(later.kind in (*WHOLE_CTA, ops.local_dealloc, edge, timeline) for later in body[body.index(op) + 1 : -1])


def lower_kernel_body(e: NvidiaEmitter, args: list[Tile]) -> None:
    if not e.warps.regions:
        e.lower_block(e.function.body, args)
        return
    arguments = dict(zip(e.function.body.args, args))
    if copies := _copies(e):
        _run_sharing(e, arguments, copies)
        return

    def default() -> None:
        _set_registers(e, e.warps.launch_registers, e.warps.idle_registers)
        e.lower_block(e.function.body, args)
        if e.warps.dispatches:
            _announce(e, _EXIT)
            e.cta_barrier()

    def workers() -> None:
        _set_registers(e, e.warps.launch_registers, e.warps.idle_registers and FEWEST_REGISTERS)
        with e.idle():
            (_dispatch if e.warps.dispatches else _run_in_order)(e, arguments)

    e.choose(e.compare("ult", e.warp_in_cta(), e.warps.default), default, workers)


def _copies(e: NvidiaEmitter) -> list[int]:
    """The workers that can share their code with the default partition, in a kernel that only sets up its partitions.

    Probes and scratch memory belong to one partition, so code that has them is not shared.
    """
    op, body = e.warps.tasks[0], e.function.body.ops
    if len(e.warps.tasks) > 1 or e.warps.dispatches or e.unit.options.sanitize:
        return []
    before, after = body[: body.index(op)], body[body.index(op) + 1 : -1]
    has_tiles = any(isinstance(result.type, TensorType) for earlier in before for result in earlier.results)
    if has_tiles or any(later.kind is not ops.local_dealloc for later in after):
        return []
    region, counts = e.warps.regions[op], op.attrs["worker_warps"]
    return [
        worker
        for worker in (copies_of_default(op) if e.warps.default in counts else ())
        if counts[worker] == e.warps.default >= GROUP
        and region.group_registers.get(region.first_warps[worker]) == region.group_registers.get(0)
        and not any(inner in e.plan.shared.of for inner in op.regions[worker + 1].walk())
    ]


def _run_sharing(e: NvidiaEmitter, arguments: dict[Value, Tile], copies: list[int]) -> None:
    """The default warps set up, and then run the first copy's code. Budgets change only once the roles have parted."""
    op, body = e.warps.tasks[0], e.function.body
    region, warp, count = e.warps.regions[op], e.warp_in_cta(), e.warps.default
    is_default = e.compare("ult", warp, count)

    def set_up() -> None:
        e.tiles = e.tiles_in[body] = dict(arguments)
        for earlier in body.ops[: body.ops.index(op)]:
            e.lower_op(earlier)
        _store_captures(e, op)

    e.when(is_default, set_up)
    e.debug = e.unit.line_info(op, e.subprogram, "")
    e.cta_barrier()
    shares, barrier = is_default, i32(0)
    for worker in copies:
        is_copy = e.compare("ult", e.sub(warp, region.first_warps[worker]), count)
        shares, barrier = e.binary("or", shares, is_copy), e.select(is_copy, i32(region.barriers[worker]), barrier)
    run = partial(_run_worker, e, op, arguments, e.warps.launch_registers)

    def run_shared() -> None:
        e.varying_barrier_id = barrier
        run(region.first_warps[copies[0]], copies[0])
        e.varying_barrier_id = None

    others = [(test, partial(run, first, worker)) for test, first, worker in _roles(e, op) if worker not in copies]
    _first_of(e, [(shares, run_shared), *others])


def _run_in_order(e: NvidiaEmitter, arguments: dict[Value, Tile]) -> None:
    for op in e.warps.tasks:
        if op in e.warps.regions:
            e.debug = e.unit.line_info(op, e.subprogram, "")
            e.cta_barrier()
        _run_task(e, op, arguments)


def _dispatch(e: NvidiaEmitter, arguments: dict[Value, Tile]) -> None:
    def next_task(_: Tile) -> tuple[Reg, Tile]:
        e.cta_barrier()
        number = e.load("i32", e.shared_pointer(i32(task_word(e.plan.shared.size))))
        return e.compare("ne", number, _EXIT), [number]

    def run(values: Tile) -> Tile:
        cases = [
            (e.compare("eq", values[0], n), partial(_run_task, e, op, arguments)) for n, op in enumerate(e.warps.tasks)
        ]
        _first_of(e, cases)
        return []

    e.loop([], next_task, run)


def _first_of(e: NvidiaEmitter, cases: Sequence[tuple[Reg, Callable[[], None]]]) -> None:
    """The last case is taken if no other is."""
    (condition, body), *rest = cases
    e.choose(condition if rest else TRUE, body, lambda: _first_of(e, rest))


def _run_task(e: NvidiaEmitter, op: Op, arguments: dict[Value, Tile]) -> None:
    e.debug = e.unit.line_info(op, e.subprogram, "")
    if op.kind in WHOLE_CTA:
        _cluster_barrier(e, op)
        return
    run = partial(_run_worker, e, op, arguments, FEWEST_REGISTERS)
    _first_of(e, [(test, partial(run, first, worker)) for test, first, worker in _roles(e, op)])


def _roles(e: NvidiaEmitter, op: Op) -> Iterator[tuple[Reg, int, int | None]]:
    """For the warps beyond the default ones: whether this one has the role, its first warp, and its worker."""
    region, warp, busy = e.warps.regions[op], e.warp_in_cta(), set[int]()
    for worker, (first, count) in enumerate(zip(region.first_warps, op.attrs["worker_warps"])):
        yield e.compare("ult", e.sub(warp, first), count), first, worker
        busy.update(range(first, first + count))
    # Idle warps take their group's budget, since setmaxnreg needs all four.
    for group in sorted({index & -GROUP for index in range(e.warps.default, e.warps.total) if index not in busy}):
        yield e.compare("eq", e.and_(warp, -GROUP), group), group, None


def _run_worker(
    e: NvidiaEmitter, op: Op, arguments: dict[Value, Tile], held: int | None, first: int, worker: int | None
) -> None:
    """`held` is the budget that the warp comes with."""
    region = e.warps.regions[op]
    e.debug = e.unit.line_info(op, e.subprogram, "")
    registers = region.group_registers.get(first & -GROUP)
    _set_registers(e, held, registers)
    if worker is not None:
        e.tiles = dict(arguments)
        for value, slots in _slots(e, op):
            parts = [e.load(type, slot) for type, slot in zip(e.part_types(value.type), slots)]
            e.tiles[value] = with_known_origin(e, value.type, parts)
        _recompute(e, op.operands)
        with _partition(e, op, worker + 1, op.attrs["worker_warps"][worker], first, region.barriers[worker]):
            e.lower_block(op.regions[worker + 1], [e.tiles[value] for value in op.operands])
    if not _ends_kernel(e, op):
        e.cta_barrier()
        _set_registers(e, registers, FEWEST_REGISTERS)


def _recompute(e: NvidiaEmitter, values: list[Value]) -> None:
    needed, pending = set(), list(values)
    while pending:
        op = (value := pending.pop()).op
        if op is not None and value not in e.tiles and op not in needed:
            needed.add(op)
            pending += [] if op.kind is ops.local_alloc else op.operands
    debug = e.debug
    for op in filter(needed.__contains__, e.function.body.walk()):
        if op.kind is ops.local_alloc:
            e.tiles[op.result] = [i32(e.plan.shared.of[op].offset), i32(0)]
        else:
            e.lower_op(op)
    e.debug = debug


def _slots(e: NvidiaEmitter, op: Op) -> Iterator[tuple[Value, list[Reg]]]:
    for number, value in enumerate(_stored(op)):
        start = e.plan.shared.of[op].offset + number * _SLOT
        yield value, [e.shared_pointer(i32(start + 4 * part)) for part in range(len(e.part_types(value.type)))]


@contextmanager
def _partition(e: NvidiaEmitter, op: Op, index: int, warps: int, first: int, barrier: int) -> Iterator[None]:
    names = PARTITIONS.get(op)
    saved = e.partition, e.num_warps, e.first_warp, e.barrier_id
    e.partition = names[index] if names else f"partition {index}"
    e.num_warps, e.first_warp, e.barrier_id = warps, first, barrier
    yield
    e.partition, e.num_warps, e.first_warp, e.barrier_id = saved


def _store_captures(e: NvidiaEmitter, op: Op) -> None:
    stores = [(part, slot) for value, slots in _slots(e, op) for part, slot in zip(e.tiles[value], slots)]
    if stores:
        e.store_when(e.compare("eq", e.thread, 0), stores)


@nvidia_lowers(ops.warp_specialize, scratch=lambda op, site, machine: _SLOT * len(_stored(op)))
def _warp_specialize(e: NvidiaEmitter, op: Op, captures: list[Tile]) -> list[Tile]:
    _store_captures(e, op)
    if e.warps.dispatches:
        _announce(e, e.warps.tasks.index(op))
    e.cta_barrier()
    registers = e.warps.regions[op].group_registers.get(0)
    _set_registers(e, e.warps.idle_registers, registers)
    with _partition(e, op, 0, e.num_warps, 0, 0):
        results = e.lower_block(op.regions[0])
    if not _ends_kernel(e, op):
        e.cta_barrier()
        _set_registers(e, registers, e.warps.idle_registers)
    return results


def _cluster_barrier(e: NvidiaEmitter, op: Op) -> None:
    if op.kind is nv.cluster_wait:
        e.cluster_wait()
    else:
        e.cluster_arrive(op.attrs["relaxed"])
    if e.warps.dispatches:
        e.cta_barrier()


@nvidia_lowers(*WHOLE_CTA)
def _whole_cta(e: NvidiaEmitter, op: Op) -> None:
    if e.partition:
        raise CompilationError(
            "a cluster barrier takes every warp of the CTA, so a partition cannot arrive and wait separately",
            "use cluster.barrier(), or signal other CTAs with mbarrier.arrive(..., cta=rank)",
        )
    if e.warps.dispatches:
        _announce(e, e.warps.tasks.index(op))
        e.cta_barrier()
    _cluster_barrier(e, op)
