"""Each check on a kernel with the bug and, where there is one, on its mended twin."""

import numpy as np
import pytest

from gluon_runtime import KernelFault, emulator
from gluon_runtime.program import Buffer, DebugTable, Frame, Site
from support.ptx import run, store, wait


@pytest.fixture(autouse=True, params=[None, 1, 2], ids=["lockstep", "shuffled", "reshuffled"])
def schedule(request):
    with emulator.settings(shuffle=request.param):
        yield


def fault(kinds, body, *arrays, **options):
    with pytest.raises(KernelFault) as caught:
        run(body, *arrays, **options)
    assert caught.value.kind in kinds.split(), caught.value
    return str(caught.value)


def words(count=128):
    return np.arange(count, dtype="u4")


OTHER = "xor.b32 %r9, %t, 32; mad.lo.u32 %r9, %r9, 4, %smem;"  # the word of a thread in another warp
SYNC = "bar.sync 0;"
INIT = f"@%first mbarrier.init.shared.b64 [smem+2048], 1; {SYNC}"
LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%a0], 512, [smem+2048];"
FETCH = f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 512; @%first {LOAD}"
WRITE, READ = "st.shared.b32 [%own], %t;", f"{OTHER} ld.shared.b32 %r1, [%r9];"
BULK_STORE = "@%first cp.async.bulk.global.shared::cta.bulk_group [%a0], [smem], 512; cp.async.bulk.commit_group;"
STORE_WAIT, FENCE = "cp.async.bulk.wait_group.read 0;", "fence.proxy.async;"
COPY = "mad.wide.u32 %d1, %t, 4, %a0; cp.async.ca.shared.global [%own], [%d1], 4; cp.async.commit_group;"
FILL = f"mad.lo.u32 %r8, %t, 16, %smem; st.shared.v4.b32 [%r8], {{0, 0, 0, 0}}; {FENCE} {SYNC}"
DESCRIPTOR = "shr.u32 %r7, %smem, 4; cvt.u64.u32 %d2, %r7; or.b64 %d2, %d2, 0xC000001000000000;"
WGMMA = f"""{DESCRIPTOR}
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r1, %r2, %r3, %r4}}, %d2, %d2, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
ALLOCATE = f"""setp.eq.u32 %p8, %warp, 0; @%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+3000], 32;
    {SYNC} ld.shared.b32 %r20, [smem+3000]; mad.lo.u32 %r21, %warp, 0x200000, %r20;"""
FREE = "@%p8 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r20, 32;"
TMEM_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r21]; tcgen05.wait::ld.sync.aligned;"
TMEM_STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r21], {%t};"
MMA = f"""{DESCRIPTOR} @%first tcgen05.mma.cta_group::1.kind::f16 [%r20], %d2, %d2, 0x04020010, 0;
    @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [smem+2048];"""
BLACKWELL = INIT + FILL + ALLOCATE
FULL = wait("smem+2048", 0)

# What comes before, the instruction whose absence is the bug, what comes after, and a part of the report.
NEEDED = {
    "read after write": (WRITE, SYNC, READ, "nothing orders two accesses"),
    "write after read": (READ, SYNC, WRITE, "nothing orders two accesses"),
    "write after write": (WRITE, SYNC, f"{OTHER} st.shared.b32 [%r9], %t;", "then written"),
    "read after atomics": (
        f"{WRITE} {SYNC} red.shared.add.u32 [smem], 1;",
        SYNC,
        "ld.shared.b32 %r1, [smem];",
        "atomic",
    ),
    "cp.async wait": (COPY, "cp.async.wait_group 0;", SYNC + READ, "an asynchronous copy"),
    "barrier after cp.async": (COPY + "cp.async.wait_all;", SYNC, READ, "an asynchronous copy"),
    "TMA wait": (INIT + FETCH, FULL, READ, "a TMA load"),
    "refill": (INIT + FETCH + FULL + SYNC + READ, SYNC, FETCH + wait("smem+2048", 1), "a TMA load"),
    "barrier after init": ("@%first mbarrier.init.shared.b64 [smem+2048], 1;", SYNC, FETCH + FULL, "initializ"),
    "barrier before inval": (INIT + FETCH + FULL, SYNC, "@%first mbarrier.inval.shared.b64 [smem+2048];", "mbarrier"),
    "phase runs ahead": (INIT + FETCH + FULL, SYNC, FETCH + wait("smem+2048", 1), "phase"),
    "proxy fence": (WRITE, FENCE, SYNC + BULK_STORE + STORE_WAIT, "fence_async_shared"),
    "store wait": (WRITE + FENCE + SYNC + BULK_STORE, STORE_WAIT, SYNC + WRITE + STORE_WAIT, "tma.store_wait"),
    "store wait at the end": (WRITE + FENCE + SYNC + BULK_STORE, STORE_WAIT, "", "ends while a TMA store"),
    "operand in flight": (FILL + WGMMA, WGMMA_WAIT, SYNC + WRITE + WGMMA_WAIT, "a warpgroup MMA"),
    "result in flight": (FILL + WGMMA + "mov.b32 %r5, %r1;", WGMMA_WAIT, "add.f32 %r6, %r5, %r5;", "still be running"),
    "commit barrier": (BLACKWELL + MMA, FULL, TMEM_LOAD + FULL + SYNC + FREE, "tensor memory"),
    "tcgen05.wait::st": (
        BLACKWELL + TMEM_STORE,
        "tcgen05.wait::st.sync.aligned;",
        SYNC + MMA + FULL + FREE,
        "wait::st",
    ),
    "barrier before dealloc": (BLACKWELL + TMEM_LOAD, SYNC, FREE, "tensor memory"),
    "dealloc": (BLACKWELL, FREE, "", "without freeing"),
}


@pytest.mark.parametrize("before, needed, after, clue", NEEDED.values(), ids=NEEDED)
def test_missing_synchronization(before, needed, after, clue):
    run(before + needed + after, words())
    assert clue in fault("race uninitialized deadlock assert out-of-bounds", before + after, words())


def test_checks_can_be_turned_off():
    with emulator.settings(checks=False):
        out = words()
        run(WRITE + READ + "ld.shared.b32 %r1, [%own+1024];" + store("%r1"), out)
    assert (out == 0xFFFFFFFF).all()


def test_replicated_warps_may_store_equal_values_and_read_their_own():
    body = "and.b32 %r1, %t, 31; mad.lo.u32 %r2, %r1, 4, %smem; st.shared.b32 [%r2], {}; ld.shared.b32 %r3, [%r2];"
    out = words()
    run(body.format("%r1") + store("%r3"), out)
    assert (out == np.arange(128) % 32).all()
    fault("race", body.format("%t"))


def test_a_wait_cannot_skip_a_phase():
    arrive = "@%first mbarrier.arrive.shared.b64 _, [smem+2048];"
    late = "setp.eq.u32 %p1, %warp, 0; @%p1 bra done;" + wait("smem+2048", 1) + "done:"
    assert "phase" in fault("race", INIT + arrive + arrive + late)


UNWRITTEN = "ld.shared.b32 %r1, [%own]; setp.lt.u32 %p1, %t, 200;"
HALF = "st.shared.b16 [%own], 7; ld.shared.b32 %r1, [%own];"


@pytest.mark.parametrize(
    "body",
    [
        UNWRITTEN + "add.f32 %r1, %r1, %r1; selp.b32 %r1, 7, %r1, %p1;",
        UNWRITTEN + "@%p1 mov.b32 %r1, 7;",
        UNWRITTEN + "and.b32 %r1, %r1, 0; or.b32 %r1, %r1, 7;",
        UNWRITTEN + "setp.eq.u32 %p2, %r1, 0; or.pred %p2, %p2, %p1; selp.b32 %r1, 7, 0, %p2;",
        HALF + "shl.b32 %r1, %r1, 16; shr.u32 %r1, %r1, 16;",
        HALF + "add.f16x2 %r1, %r1, 0; prmt.b32 %r1, %r1, 0, 0x4410;",
        HALF + "st.shared.b32 [%own+512], %r1; ld.shared.u16 %r1, [%own+512];",
        "@%first st.shared.b32 [%own], 7; bar.sync 0; ld.shared.b32 %r1, [%own]; shfl.sync.idx.b32 %r1, %r1, 0, 31, -1;"
        "setp.eq.u32 %p1, %warp, 0; selp.b32 %r1, %r1, 7, %p1;",
    ],
)
def test_never_written_values_may_be_discarded(body):
    out = words()
    run(body + store("%r1"), out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "body, sink",
    [
        (UNWRITTEN + "max.f32 %r1, %r1, 0f00000000;" + store("%r1"), "global memory"),
        (UNWRITTEN + "ld.shared.b32 %r2, [%own+512]; xor.b32 %r1, %r1, %r2;" + store("%r1"), "global memory"),
        (HALF + "st.shared.b32 [%own+512], %r1; ld.shared.u16 %r1, [%own+514];" + store("%r1"), "global memory"),
        (UNWRITTEN + "and.b32 %r1, %r1, 4; add.u32 %r1, %r1, %smem; ld.shared.b32 %r1, [%r1];", "an address"),
        (UNWRITTEN + "setp.eq.u32 %p1, %r1, 0; @%p1 bra done; bar.sync 0; done:", "a branch"),
        (UNWRITTEN + "setp.eq.u32 %p1, %r1, 0; @%p1 st.global.b32 [%a0], 1;", "a mask"),
        (BULK_STORE + STORE_WAIT, "global memory"),
        (WGMMA + WGMMA_WAIT + store("%r1"), "global memory"),
        (BLACKWELL + TMEM_LOAD + store("%r1"), "global memory"),
    ],
)
def test_never_written_values_that_matter(body, sink):
    assert f"reaches {sink}" in fault("uninitialized", body, words())


@pytest.mark.parametrize(
    "kind, body, clue",
    [
        ("out-of-bounds", "ld.global.b32 %r1, [%a0+512];", "offset 512 of `a0`, whose allocation has 512 bytes"),
        ("out-of-bounds", "st.global.b8 [%a1+-1], %r1;", "offset -1 of `a1`"),
        ("out-of-bounds", "mad.wide.s32 %d1, 0x80000000, 4, %a0; ld.global.b32 %r1, [%d1];", "wrapped around 32 bits"),
        ("out-of-bounds", "ld.shared.b32 %r1, [smem+4096];", "outside the 4096 bytes"),
        ("out-of-bounds", "bar.sync 16;", "no barrier 16"),
        ("misaligned", "ld.global.v2.b32 {%r1, %r2}, [%a0+4];", "byte 4 of `a0`"),
        ("misaligned", "st.shared.b64 [%own], %d1;", "not aligned to 8"),
        ("uninitialized", FULL, "is not initialized"),
        ("uninitialized", f"{INIT} st.shared.b64 [smem+2048], 0; {SYNC} {FULL}", "has been overwritten"),
        ("deadlock", INIT + FULL, "lacks 1 of 1 arrival"),
        ("deadlock", INIT + FETCH.replace("512; @", "600; @") + FULL, "lacks 88 of the 600 bytes"),
        ("deadlock", INIT + FETCH.replace("512; @", "256; @") + FULL, "received 512 bytes, but expects 256"),
        ("deadlock", "bar.sync 1, 160;", "at barrier 1, where 4 of 5 warps have arrived"),
        ("deadlock", "spin: ld.volatile.global.b32 %r1, [%a0]; setp.eq.u32 %p1, %r1, 0; @%p1 bra spin;", "spinning"),
        ("assert", "trap;", "traps"),
    ],
)
def test_bad_kernels(kind, body, clue):
    assert clue in fault(kind, body, words(), words())


def test_an_index_that_lands_in_the_next_argument_is_still_outside():
    first, second = words(), words()
    assert "`a0`" in fault(
        "out-of-bounds", f"ld.global.b32 %r1, [%a0+{second.ctypes.data - first.ctypes.data}];", first, second
    )


def test_pointer_tables_need_their_arrays_named():
    hidden = words()
    body, table = "ld.global.u64 %d1, [%a0]; st.global.b32 [%d1], 9;", np.array([hidden.ctypes.data], "u8")
    fault("out-of-bounds", body, table)
    with emulator.reachable(hidden):
        run(body, table)
    assert hidden[0] == 9


def test_stores_of_different_ctas():
    run("st.global.b32 [%a0], 5;", words(), grid=3)
    assert "byte 0 of `a0`" in fault("race", "st.global.b32 [%a0], %cta;", words(), grid=3)
    overlapping = "mad.wide.u32 %d1, %cta, 8, %a0; st.global.b64 [%d1], 0; st.global.b8 [%d1+9], 1;"
    fault("race", overlapping, words(), grid=3)


def test_a_register_budget_that_blocks_forever():
    body = (
        "setp.lt.u32 %p1, %warp, 4; @%p1 setmaxnreg.inc.sync.aligned.u32 {}; @!%p1 setmaxnreg.dec.sync.aligned.u32 40;"
    )
    run(body.format(216), warps=8, directives=".maxnreg 128")
    assert "224 registers" in fault("deadlock", body.format(224), warps=8, directives=".maxnreg 128")


CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
PEER = "mov.u32 %r2, %cluster_ctarank; xor.b32 %r2, %r2, 1; mapa.shared::cluster.u32 %r3, %own, %r2;"


def test_a_cta_has_to_outlive_the_reads_of_its_peers():
    exchange = f"st.shared.b32 [%own], %cta; {CLUSTER_SYNC} {PEER} ld.shared::cluster.b32 %r1, [%r3];"
    exchange += "mad.wide.u32 %d1, %cta, 4, %a0; st.global.b32 [%d1], %r1;"
    out = words(4)
    run(exchange + CLUSTER_SYNC, out, grid=4, cluster=2)
    assert out.tolist() == [1, 0, 3, 2]
    assert "may end while" in fault("race", exchange, out, grid=4, cluster=2)
    fault("race uninitialized", exchange.replace(CLUSTER_SYNC, SYNC) + CLUSTER_SYNC, out, grid=4, cluster=2)


def test_multicast_and_remote_arrivals():
    multicast = LOAD.replace("bytes", "bytes.multicast::cluster").replace(";", ", 3;")
    start = "@%first mbarrier.init.shared.b64 [smem+2048], 1; @%first mbarrier.init.shared.b64 [smem+2056], 2;"
    rest = f"""
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 512;
        mapa.shared::cluster.u32 %r3, %smem, 0; @%first mbarrier.arrive.shared::cluster.b64 _, [%r3+2056];
        setp.eq.u32 %p1, %cta, 1; @%p1 bra receive; {wait("smem+2056", 0)} @%first {multicast}
        receive: {FULL} ld.shared.b32 %r1, [%own]; mad.lo.u32 %t, %cta, 128, %t; {store("%r1", 1)}"""
    out = words(256)
    run(start + CLUSTER_SYNC + rest, words(), out, grid=2, cluster=2)
    assert (out == np.arange(256) % 128).all()
    assert "initializ" in fault("race uninitialized", start + SYNC + rest, words(), out, grid=2, cluster=2)


def frames(*sources):
    return tuple(Frame("kernel.py", 10 + depth, f"level{depth}", source) for depth, source in enumerate(sources))


TABLE = DebugTable(
    (Buffer("old", 0, 512, *frames("old = allocate()")), Buffer("new", 0, 1024, *frames("new = allocate()"))),
    (
        Site(frames("old.store(x)", "produce()"), "producer", (("data", (0,)),)),
        Site(frames("old.load()", "consume()"), "consumer", (("data", (0,)),)),
        Site(frames("new.load()"), "", (("data", (1,)),)),
    ),
)


def at(site, code):
    return f"\n.loc 1 10 {site + 1}\n{code}"


def test_reports_use_the_debug_table():
    options = {"debug": TABLE, "top": '.file 1 "kernel.py"'}
    report = fault("race", at(0, WRITE) + at(1, READ), **options)
    for part in (
        "old.store(x)",
        "produce()",
        "consume()",
        "partition producer",
        "partition consumer",
        "`old`",
        "CTA (0",
    ):
        assert part in report
    assert "old = allocate()" in fault("out-of-bounds", at(0, "st.shared.b32 [%own+4], %t;"), **options)
    run(at(0, WRITE + SYNC) + at(1, READ + store("%r1")), words(), **options)
    assert "`new`" in fault("uninitialized", at(0, WRITE + SYNC) + at(2, READ + store("%r1")), words(), **options)
