"""Loop ranges, `with` scopes and warp specialization."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.nodes import Block
from gluon.ir.ops.control import check_partitions
from gluon.ir.tags import AGENT, MANUAL, PARTITIONS
from gluon.language import expect
from gluon.language.context import Scope, Tagged, builder, current, emit
from gluon.language.source import SourceFunction
from gluon.language.values import describe, handles, rebuild


def _bounds(arg1: Any, arg2: Any, step: Any) -> tuple[Any, Any, Any]:
    step = 1 if step is None else step
    if isinstance(step, int) and step == 0:
        raise CompilationError("the step of a loop cannot be zero")
    return (0, arg1, step) if arg2 is None else (arg1, arg2, step)


def static_range(arg1: int, arg2: int | None = None, step: int | None = None) -> builtins.range:
    """Like `range`, but a loop over it is unrolled and its counter is a constant.

    Args:
        arg1: The end, or the start if `arg2` is given. All bounds are constants.
        arg2: The end.
        step: The step, 1 by default. Nested unrolled loops may have 16,384 iterations in all.

    Targets: all.

    Example, in a kernel:
        >>> items, total = (1, 2.5, 4), 0.0
        >>> for k in gl.static_range(3):
        ...     total += items[k]
        >>> total
        7.5
    """
    return builtins.range(*(expect.integer(bound, "a bound of static_range") for bound in _bounds(arg1, arg2, step)))


class range:
    """The bounds of a run-time loop.

    With `num_stages`, the loop's loads start iterations ahead, in any kernel that has no copies or partitions of its
    own. The other options of `triton.language.range` are only hints, without effect.

    Args:
        arg1: The end, or the start if `arg2` is given. The bounds are integer scalars or constants.
        arg2: The end.
        step: The step, 1 by default. It may be negative.
        num_stages: The number of stages in which the loop's loads are pipelined.
        flatten: For a loop over tiles. The staged loads of the loop inside it start for the next tile before this one's
            results are stored. It takes effect where they are asynchronous copies.
        loop_unroll_factor, disallow_acc_multi_buffer, warp_specialize, disable_licm: Triton's hints.

    Targets: all.
    """

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        self.start, self.stop, self.step = _bounds(arg1, arg2, step)
        self.num_stages, self.flatten = num_stages, flatten

    def __iter__(self) -> Any:
        return iter(static_range(self.start, self.stop, self.step))


def manual_barriers() -> Scope:
    """Inside `with gl.manual_barriers():` the compiler inserts no barrier, proxy fence or final wait for TMA stores.

    That holds in the functions that are called there too. A reduction or a conversion keeps the barrier that protects
    its scratch memory. The emulator reports the barriers that you leave out.

    Targets: all.

    Example, in a kernel:
        >>> buffer = gl.allocate_shared_memory(gl.int32, [4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        >>> with gl.manual_barriers():
        ...     buffer.store(gl.arange(0, 4, layout))
        ...     gl.barrier()
        ...     loaded = buffer.load(layout)
        >>> loaded
        [0, 1, 2, 3]
    """
    return Tagged(MANUAL(True))


def agent(name: str) -> Scope:
    """Inside `with gl.agent(name):` the statements belong to the agent with that name. See `pipeline` for an example.

    Without a call of `gl.pipeline` the mark has no effect, and the kernel runs in order.

    Args:
        name: A constant string. Blocks with one name run in the same partition.

    Targets: all.
    """
    return Tagged(AGENT(expect.string(name, "the agent's name")))


def _partition(entry: Any) -> tuple[Any, Sequence[Any]]:
    if not isinstance(entry, tuple) or len(entry) != 2:
        raise CompilationError(f"each partition must be a pair (function, arguments), not {describe(entry)}")
    fn, args = entry
    expect.instance(getattr(fn, "__func__", fn), SourceFunction, "a partition", "a function with @gluon.jit")
    args = expect.instance(args, tuple, "a partition's arguments", "a tuple", "write one argument as `(x,)`")
    return (fn.__func__, (fn.__self__, *args)) if hasattr(fn, "__func__") else (fn, args)


def warp_specialize(
    functions_and_args: Sequence[Any], worker_num_warps: Sequence[int], worker_num_regs: Sequence[int] | None = None
) -> Any:
    """Runs several functions at once, each on warps of its own, and returns when all have ended.

    Each function is a partition. Barriers do not reach across partitions, so they signal one another with mbarriers or
    a `gluon.pipeline.Channel`. Calls cannot be nested.

    Args:
        functions_and_args: A list of pairs (`@gluon.jit` function, tuple of arguments). The first runs on the kernel's
            own warps. The others are the workers, which take scalars, buffers, descriptors and aggregates of them, but
            no tiles.
        worker_num_warps: For each worker, a power of two. A CTA has at most 1,024 threads in all.
        worker_num_regs: For each worker, its registers for each thread. They take effect from sm_90 on.

    Returns:
        What the first function returns.

    Targets: NVIDIA's, and gfx1250.

    Example, in a kernel:
        >>> @gluon.jit
        ... def write(pointer, value):
        ...     gl.store(pointer, value)
        >>> gl.warp_specialize([(write, (out, 1.0)), (write, (out + 1, 2.0))], [1], [24])
        >>> gl.load(out + gl.arange(0, 2, layout))
        [1.0, 2.0]
    """
    context, b = current(), builder()
    partitions = [_partition(entry) for entry in expect.sequence(functions_and_args, "the list of partitions")]
    warps = expect.integers(worker_num_warps, "worker_num_warps")
    regs = None if worker_num_regs is None else expect.integers(worker_num_regs, "worker_num_regs")
    if not partitions:
        raise CompilationError("warp_specialize needs at least one partition")
    if context.in_partition:
        raise CompilationError("warp_specialize cannot be nested inside a partition")
    (default, default_args), *workers = partitions
    captures = list(dict.fromkeys(handle for _, args in workers for handle in handles(args)))
    b.site.target.require("warp_specialize", "warp_specialize")
    check_partitions([capture.type for capture in captures], len(workers), warps, regs, b.site)

    context.in_partition = True
    with b.inside(Block()) as first:
        result = context.call(default, default_args)
        emit(ops.warp_yield, handles(result))
    regions = [first]
    for (fn, args), count in zip(workers, warps):
        with b.inside(Block(capture.type for capture in captures), replace(b.site, num_warps=count)) as block:
            own = dict(zip(captures, block.args))
            for capture, arg in own.items():
                arg.name = capture.name
            context.call(fn, rebuild(args, (own[handle] for handle in handles(args))))
            emit(ops.warp_return)
        regions.append(block)
    context.in_partition = False

    op = b.create(ops.warp_specialize, captures, worker_warps=warps, worker_regs=regs, regions=regions)
    PARTITIONS[op] = tuple(fn.name for fn, _ in partitions)
    return rebuild(result, iter(op.results))
