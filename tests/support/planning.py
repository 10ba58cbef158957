"""Runs the passes on a kernel without lowering it."""

from gluon import frontend
from gluon.core.dtypes import parse_dtype
from gluon.ir import ops
from gluon.ir.backend import Backend
from gluon.ir.verify import verify
from gluon.nvidia import ops as nv
from gluon.nvidia.targets import TARGETS
from gluon.passes import CLEANUP, plan_module


class PlainBackend(Backend):
    """Scratch sizes that tests can count on: 4 bytes a warp for a reduction, and the tile for a conversion."""

    async_fence = nv.fence_async_shared
    fingerprint = lower = None

    def scratch_bytes(self, op, site):
        if op.kind is ops.convert_layout:
            return op.result.type.shape[0] * op.result.type.dtype.itemsize
        return {ops.reduce: 4 * site.num_warps, ops.warp_specialize: 8 * len(op.operands)}.get(op.kind, 0)


BACKEND = PlainBackend(TARGETS["sm_90"])


def _spec(given):
    if isinstance(given, str) and given.startswith(("*", "i32", "i64")):
        dtype, _, divisibility = given.partition(":")
        return frontend.Runtime(parse_dtype(dtype), int(divisibility or 1))
    return given if isinstance(given, frontend.Described) else frontend.Constant(given)


def generated(kernel, *args, **options):
    """Arguments are spelled as in a signature, or are descriptors' specs, or constants."""
    specs = dict(zip(kernel.arg_names, map(_spec, args), strict=True))
    return frontend.generate(kernel, specs, BACKEND.target, BACKEND.options(**options)).module


def cleaned(kernel, *args, **options):
    module = generated(kernel, *args, **options)
    for _, run in CLEANUP:
        run(module, BACKEND.target)
    verify(module, BACKEND.target)
    return module


def planned(kernel, *args, **options):
    module = cleaned(kernel, *args, **options)
    plan = plan_module(module, BACKEND)
    verify(module, BACKEND.target)
    return module, plan


def find(module, kind):
    return [op for op in module.walk() if op.kind is kind]


def outline(block):
    """The operations that have effects, by their last word, with each region in brackets. A barrier is `|`."""
    words = []
    for op in getattr(getattr(block, "entry", None), "body", block).ops[:-1]:
        if op.kind in (ops.if_, ops.for_, ops.while_, ops.warp_specialize):
            words += [f"[{outline(region)}]" for region in op.regions]
        elif op.kind is ops.barrier:
            words.append("|")
        elif op.kind in (ops.reduce, ops.convert_layout) or not (op.kind.pure or op.kind is ops.local_alloc):
            words.append(_WORDS.get(op.kind, op.kind.name.rpartition(".")[2]))
    return " ".join(words)


_WORDS = {
    ops.local_load: "read",
    ops.local_store: "write",
    ops.async_copy_global_to_shared: "copy",
    ops.commit_group: "commit",
    ops.wait_group: "copy_wait",
    nv.init_barrier: "init",
    nv.inval_barrier: "inval",
    nv.barrier_expect: "expect",
    nv.wait_barrier: "wait",
    nv.arrive_barrier: "arrive",
    nv.fence_async_shared: "fence",
    nv.tma_load: "tma",
    nv.tma_store: "tma_store",
    nv.tma_store_wait: "store_wait",
    nv.warpgroup_mma: "mma",
    nv.warpgroup_mma_wait: "mma_wait",
}
