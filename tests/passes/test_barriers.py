"""Each test spells out where the barriers go, so that it fails for a missing one and for a needless one."""

import pytest

import gluon
import gluon.language as gl
from gluon.frontend import Described
from gluon.ir import ops
from gluon.language.nvidia.ampere import async_copy
from gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from support.planning import find, outline, planned

LINE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
OTHER = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
PLANE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
DESC = Described(gl.float16, [64, 64], TILE.value)


def plan(kernel, *args):
    return outline(planned(kernel, *args)[0])


@gluon.jit
def rows(N: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [N, 512], FLAT)


@gluon.jit
def tile():
    return gl.allocate_shared_memory(gl.float16, [64, 64], TILE)


@gluon.jit
def new_mbarrier():
    bar = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(bar, count=1)
    return bar


@gluon.jit
def use(x):
    gl.device_print("", x)


@gluon.jit
def two_stages(n, READ: gl.constexpr):
    ring = rows(2)
    ring.index(0).store(gl.arange(0, 512, LINE))
    use(ring.index(n if READ is None else READ).load(LINE))


@pytest.mark.parametrize("read, want", [(0, "write | read"), (1, "write read"), (None, "write | read")])
def test_constant_indices_narrow_a_hazard(read, want):
    assert plan(two_stages, "i32", read) == want + " print"


@gluon.jit
def halves(DIM: gl.constexpr, START: gl.constexpr):
    wide = gl.allocate_shared_memory(gl.float16, [128, 128], TILE)
    first = wide.slice(0, 64, DIM)
    first.store(gl.zeros(first.shape, gl.float16, PLANE))
    use(wide.slice(START, 32, DIM).load(PLANE))


@pytest.mark.parametrize("dim, start, barriers", [(1, 64, 0), (1, 96, 0), (1, 32, 1), (0, 32, 1)])
def test_slices_narrow_a_hazard(dim, start, barriers):
    assert plan(halves, dim, start).count("|") == barriers


def test_a_barrier_names_both_lines():
    module, _ = planned(two_stages, "i32", 0)
    (barrier,), (store,), (load,) = (find(module, kind) for kind in (ops.barrier, ops.local_store, ops.local_load))
    assert barrier.location == load.location
    assert all(f"line {op.location.line}" in barrier.tags["glx.reason"] for op in (store, load))


def test_reused_memory_and_reinterpreted_views_are_hazards():
    @gluon.jit
    def kernel():
        first = rows(2)
        first.index(1).store(gl.arange(0, 512, LINE))
        use(first._reinterpret(gl.int32, [1024], FLAT).load(LINE))
        rows(1).index(0).store(gl.arange(0, 512, LINE))

    assert plan(kernel) == "write | read print | write"


def test_hazards_between_trips_stay_inside_and_those_from_before_go_outside():
    @gluon.jit
    def kernel(n):
        a, b = rows(1).index(0), rows(1).index(0)
        a.store(gl.arange(0, 512, LINE))
        for _ in range(n):
            for _ in range(n):
                use(a.load(LINE))
        while n > 0:
            b.store(a.load(LINE))
            use(b.load(LINE))
            n -= 1

    assert plan(kernel, "i32") == "write | [[read print]] [] [read | write | read print]"


def test_a_barrier_in_one_branch_or_in_a_loop_covers_no_other_path():
    @gluon.jit
    def kernel(n):
        a = rows(1).index(0)
        a.store(gl.arange(0, 512, LINE))
        if n > 0:
            gl.thread_barrier()
        for _ in range(n):
            gl.thread_barrier()
        use(a.load(LINE))

    assert plan(kernel, "i32") == "write [|] [] [|] | read print"


def test_the_main_loop_of_a_consumer_has_no_barrier():
    @gluon.jit
    def kernel(n):
        a, b, full, empty = tile(), tile(), new_mbarrier(), new_mbarrier()
        acc = gl.zeros([64, 64], gl.float32, MMA)
        for i in range(n):
            mbarrier.wait(full, i & 1)
            acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(a, b, acc, is_async=True)])
            mbarrier.arrive_per_warp(empty)

    assert plan(kernel, "i32") == "init init | [wait mma mma_wait arrive_per_warp]"


def test_a_producer_meets_once_for_all_its_copies():
    @gluon.jit
    def kernel(desc, n):
        a, b, full, empty = tile(), tile(), new_mbarrier(), new_mbarrier()
        for i in range(n):
            mbarrier.wait(empty, i & 1)
            mbarrier.expect(full, 2 * 8192)
            tma.async_copy_global_to_shared(desc, [0, i], full, a)
            tma.async_copy_global_to_shared(desc, [i, 0], full, b)

    assert plan(kernel, DESC, "i32") == "init init | [wait | expect tma tma]"


def test_a_refill_by_tma_is_fenced_and_its_data_needs_no_barrier():
    @gluon.jit
    def kernel(desc, n):
        a, full = tile(), new_mbarrier()
        for i in range(n):
            mbarrier.expect(full, 8192)
            tma.async_copy_global_to_shared(desc, [0, i], full, a)
            mbarrier.wait(full, i & 1)
            use(a.load(PLANE))
        mbarrier.invalidate(full)

    assert plan(kernel, DESC, "i32") == "init [fence | expect tma wait read print] | inval"


def test_a_barrier_before_the_wait_is_no_substitute():
    @gluon.jit
    def kernel():
        a, b = tile(), tile()
        pending = warpgroup_mma(a, b, gl.zeros([64, 64], gl.float32, MMA), is_async=True)
        gl.thread_barrier()
        warpgroup_mma_wait(0, deps=[pending])
        use(a.load(PLANE))
        b.store(gl.zeros([64, 64], gl.float16, PLANE))

    assert plan(kernel) == "mma | mma_wait read print | write"


def test_the_barrier_goes_after_the_fence():
    @gluon.jit
    def kernel(desc):
        a = tile()
        a.store(gl.zeros([64, 64], gl.float16, PLANE))
        gl.thread_barrier()
        fence_async_shared()
        warpgroup_mma_wait(0, deps=[warpgroup_mma(a, a, gl.zeros([64, 64], gl.float32, MMA), is_async=True)])
        tma.async_copy_shared_to_global(desc, [0, 0], a)
        tma.store_wait(0)
        a.store(gl.zeros([64, 64], gl.float16, PLANE))

    assert plan(kernel, DESC) == "write | fence | mma mma_wait | tma_store store_wait | write"


def test_copies_are_published_after_their_wait():
    @gluon.jit
    def kernel(x, n):
        ring, ptrs = rows(2), x + gl.arange(0, 512, LINE)
        for i in range(n):
            async_copy.async_copy_global_to_shared(ring.index(i % 2), ptrs)
            async_copy.commit_group()
            async_copy.wait_group(1)
            use(ring.index(1 - i % 2).load(LINE))
        async_copy.wait_group(0)
        gl.store(ptrs, 0)

    assert plan(kernel, "*i32:16", "i32") == "[| copy commit copy_wait | read print] copy_wait | store"


def test_an_arrival_waits_for_the_stores_of_all_threads():
    @gluon.jit
    def kernel(x):
        bar = new_mbarrier()
        mbarrier.arrive(bar)
        gl.store(x + gl.arange(0, 512, LINE), 0)
        mbarrier.arrive(bar)
        mbarrier.arrive(bar)

    assert plan(kernel, "*i32") == "init arrive store | arrive arrive"


def test_scratch_is_guarded_and_small_areas_take_turns():
    @gluon.jit
    def kernel():
        x = gl.arange(0, 512, LINE)
        x += gl.sum(x, 0)
        x += gl.max(x, 0)
        use(gl.convert_layout(gl.convert_layout(x, OTHER) + 1, LINE))

    assert plan(kernel).startswith("reduce reduce")
    assert plan(kernel).endswith("convert_layout | convert_layout print")


def test_manual_barriers_opt_out():
    @gluon.jit
    def kernel():
        a = rows(1).index(0)
        a.store(gl.arange(0, 512, LINE))
        with gl.manual_barriers():
            use(a.load(LINE))
        use(a.load(LINE))

    assert plan(kernel) == "write read print | read print"


@gluon.jit
def echo(a):
    a.store(a.load(LINE))


def test_each_partition_is_planned_on_its_own():
    @gluon.jit
    def kernel():
        ring = rows(2)
        ring.index(0).store(gl.arange(0, 512, LINE))
        gl.warp_specialize([(echo, (ring.index(0),)), (echo, (ring.index(1),))], [4], [80])
        use(ring.index(1).load(LINE))

    assert plan(kernel) == "write [read | write] [read | write] read print"
