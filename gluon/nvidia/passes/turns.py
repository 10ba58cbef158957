"""Ping-pong: in a loop like attention's, two warpgroups take turns at the tensor cores.

    for ...:
        start the first products; wait for the last iteration's, and for the next one's copies; pass the turn
        refill the slot of two iterations ago; softmax
        wait for the turn; start the other products

So passing the turn also tells the other warpgroup all that a barrier would, and the loop needs none.
"""

from __future__ import annotations

from gluon.ir import ops
from gluon.ir.backend import Backend, Options
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Module, Op
from gluon.ir.queries import effects, users_in
from gluon.ir.rewrite import Rewriter, erase
from gluon.ir.tags import CHOICE, MANUAL, TAKES_TURNS
from gluon.ir.verify import function_site
from gluon.nvidia import ops as nv
from gluon.passes.memory.allocation import SharedMemory, allocate_shared
from gluon.passes.stages.rings import noted

_MEETS_MEMORY = (ops.async_copy_global_to_shared, ops.local_load, nv.warpgroup_mma, nv.warpgroup_mma_wait)


def take_turns(module: Module, backend: Backend, options: Options) -> None:
    """The probes of an instrumented kernel know only the usual barriers."""
    if options.sanitize or options.profile or not any(map(TAKES_TURNS.get, module.entry.body.walk())):
        return
    rewriter, site = Rewriter(), function_site(module, module.entry, backend.target)
    shared = allocate_shared(module, backend)
    for loop in rewriter.walk(module.entry.body):
        if TAKES_TURNS.get(loop) and (first := _first_products(loop.regions[0], shared)):
            b = Builder(rewriter.block, site, loop.location)
            _alternate(b, loop.regions[0], first)
            with b.inside(Block()) as after:
                b(nv.pass_turn, only=0)
            rewriter.insert_after(*after.ops)


def _first_products(body: Block, shared: SharedMemory) -> list[Op]:
    """Those before the refill. None if the loop has another form, or needs a barrier of its own."""
    if any(op in shared.of or (any(effects(op)) and op.kind not in _MEETS_MEMORY) for op in body.walk()):
        return []
    kinds = [op.kind for op in body.ops]
    if ops.async_copy_global_to_shared not in kinds or kinds.count(nv.fence_async_shared) != 1:
        return []
    refill = kinds.index(ops.async_copy_global_to_shared)
    if nv.warpgroup_mma_wait in kinds[:refill] or nv.warpgroup_mma not in kinds[refill:]:
        return []
    return [op for op in body.ops[:refill] if op.kind is nv.warpgroup_mma]


def _alternate(b: Builder, body: Block, first: list[Op]) -> None:
    """The first warpgroup has the first turn."""
    wait, fence = (next(op for op in body.ops if op.kind is kind) for kind in (ops.wait_group, nv.fence_async_shared))
    erase(body, (wait, fence))
    b.block.ops += [wait, fence]
    b(ops.barrier)
    b(nv.await_turn, only=1)
    with b.inside(Block()) as passing:
        b(ops.wait_group, [], num=wait.attrs["num"] - 1)
        b(nv.fence_async_shared)
        b(nv.warpgroup_mma_wait, [], pendings=0 if _reads_carried_result(body) else len(first))
        b(nv.pass_turn)
    with b.inside(Block()) as waiting:
        b(nv.await_turn)
    following = next(op for op in body.ops if op.kind is nv.warpgroup_mma and op not in first)
    for at, added in (body.ops.index(following), waiting), (body.ops.index(first[-1]) + 1, passing):
        body.ops[at:at] = added.ops
    for op in body.walk():
        if op.kind in _MEETS_MEMORY:
            MANUAL[op] = True
    CHOICE[following] = noted(following, "in turns with the other warpgroup")


def _reads_carried_result(body: Block) -> bool:
    """Then ptxas would serialize all wgmmas, if a wait with others pending had finished that one."""
    users = users_in(body)
    waits = (op for op in body.ops if op.kind is nv.warpgroup_mma_wait)
    carried = (new for op in waits for old, new in zip(op.operands, op.results) if old in body.args)
    return any(user.kind is not nv.warpgroup_mma for tile in carried for user in users[tile])
