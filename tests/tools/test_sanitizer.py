"""Planted bugs that `sanitize=True` must report, on a card too, and sound kernels about which it must be silent.

A fault must come from the compiled-in checks. It must also have no cause, which would be the emulator's objection to
the way in which the kernel wound down: a barrier that never opens, a race, or tensor memory that is not freed.
"""

import faulthandler
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon import kernels
from gluon.language.amd import gfx1250
from gluon.language.nvidia import blackwell
from gluon.language.nvidia.hopper import bulk, cluster, mbarrier, named_barrier, tma, warpgroup_mma
from gluon.nvidia import toolkit
from gluon.nvidia.hopper import TensorDescriptor
from gluon.pipeline import Channel
from gluon_runtime import emulator
from support.tiles import on

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BOTH = pytest.mark.parametrize("vendor", [on("sm_90", "nvidia", quick=True), on("gfx942", "amd", quick=True)])
hopper, slow = pytest.mark.target("sm_90"), pytest.mark.slow


@pytest.fixture(autouse=True)
def _time_limit(monkeypatch):
    """Nothing in a process can end a kernel that hangs on a card, so then the process ends."""
    monkeypatch.setenv("GLUON_SANITIZE_TIMEOUT", "0.5")
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@gluon.jit
def indices(COUNT: gl.constexpr, EACH: gl.constexpr = 1):
    return gl.arange(0, COUNT, gl.BlockedLayout([EACH], [gl.warp_size()], [gl.num_warps()], [0]))


@gluon.jit
def copy(x, out, loaded, stored, shift=0):
    i = gl.program_id(0) * 1024 + indices(1024, 4)
    gl.store(out + i, gl.load(x + i + shift, i < loaded, 0), i < stored)


def fault(kind, launch, *words, in_flight=False):
    """With `in_flight`, copies get a while to land, which the emulator's search for races does not count as a wait."""
    with pytest.raises(gluon.KernelFault) as caught, emulator.settings(checks=not in_flight):
        launch()
    found = caught.value
    assert found.compiled_in and found.__cause__ is None and found.kind == kind
    assert [word for word in words if word not in str(found)] == [], str(found)
    x, out = np.arange(1024, dtype="int32"), np.zeros(1024, "int32")
    copy[(1,)](x, out, 1024, 1024)  # the device is still of use
    assert (out == x).all()
    return str(found)


def line_of(mark):
    lines = Path(__file__).read_text().splitlines()
    return f"{Path(__file__).name}:{next(n for n, line in enumerate(lines, 1) if mark in line)},"


# Global memory


@BOTH
def test_a_store_past_its_array(vendor):
    x, out = np.ones(4096, "int32"), np.zeros(3008, "int32")
    words = "store", "byte 12032 (element 3008) of `out`", f"{out.ctypes.data + 12032:#x}", "CTA (2, 0, 0)"
    fault("out-of-bounds", lambda: copy[(3,)](x, out, 4096, 3024, sanitize=True), *words, line_of("i < stored)"))
    copy[(3,)](x, out, 3008, 3008, sanitize=True)
    assert out.all()


@pytest.mark.emulator
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_emulator_has_a_report_of_its_own_without_the_option(target):
    x = np.ones(3008, "int32")
    with gluon.device(f"emu:{target}"), pytest.raises(gluon.KernelFault) as caught:
        copy[(3,)](np.ones(4096, "int32"), x, 4096, 3024)
    assert not caught.value.compiled_in


@BOTH
def test_a_load_before_its_array_though_a_view_may_reach_all_of_its_allocation(vendor):
    whole, out = np.arange(2048, dtype="int32"), np.zeros(1024, "int32")
    copy[(1,)](whole[16:], out, 1024, 1024, -16, sanitize=True)
    assert (out == whole[:1024]).all()
    fault("out-of-bounds", lambda: copy[(1,)](whole[16:], out, 1024, 1024, -32, sanitize=True), "load", "element -32")


@pytest.mark.parametrize("switch", ["environment", "settings"])
def test_it_can_be_switched_on_from_outside(switch, monkeypatch):
    kernel, x = gluon.jit(copy.fn), np.ones(1008, "int32")
    if switch == "environment":
        monkeypatch.setenv("GLUON_SANITIZE", "1")
    with gluon.settings.using(**({"sanitize": True} if switch == "settings" else {})):
        fault("out-of-bounds", lambda: kernel[(1,)](x, x.copy(), 1024, 1008), "`x`")
        assert kernel[(1,)](x, x.copy(), 1008, 1008, sanitize=False).program.probes is None


def test_a_parameter_may_have_the_name_of_the_option():
    @gluon.jit
    def kernel(profile, sanitize: gl.constexpr):
        gl.store(profile, sanitize)

    out = np.zeros(1, "int32")
    assert kernel[(1,)](out, sanitize=7).program.probes is None and out[0] == 7


@gluon.jit
def walk(a, b, out, table, steps):
    """The pointer goes through a choice, an integer and a loop. The one from the table may lie anywhere."""
    pointer = (gl.where(gl.program_id(0) == 0, a, b).to(gl.int64) + 4).to(a.dtype)
    total = gl.load(gl.load(table).to(a.dtype)) if table is not None else 0
    for _ in range(steps):
        total += gl.load(pointer)
        pointer += 1
    gl.atomic_add(out, total)


@pytest.mark.parametrize("vendor", [on("sm_90", "nvidia", quick=True), on("gfx1100", "amd")])
def test_a_pointer_is_followed_to_its_arrays(vendor):
    a, b, out = np.ones(9, "int32"), np.ones(5, "int32"), np.zeros(1, "int32")
    walk[(2,)](a, b, out, None, 4, sanitize=True)
    assert out[0] == 8
    fault("out-of-bounds", lambda: walk[(2,)](a, b, out, None, 5, sanitize=True), "`a`", "`b`", "CTA (1, 0, 0)")


@slow
def test_a_pointer_from_memory_may_lie_anywhere_but_at_null():
    a, out, elsewhere = np.ones(9, "int32"), np.zeros(1, "int32"), gluon.device_of().array(np.full(1, 7, "int32"))
    table = np.array([gluon.array_info(elsewhere).address])
    with emulator.reachable(*[elsewhere] * isinstance(elsewhere, np.ndarray)):
        walk[(1,)](a, a, out, table, 2, sanitize=True)
    assert out[0] == 9
    fault("out-of-bounds", lambda: walk[(1,)](a, a, out, table * 0, 2, sanitize=True), "null pointer")


@slow
@BOTH
def test_a_false_promise_of_alignment(vendor):
    @gluon.jit
    def kernel(x, start):
        gl.store(x + gl.multiple_of(start + 0, 4) + indices(1024, 4), 1)
        gl.store((x.to(gl.pointer_type(gl.int8)) + start).to(x.dtype), 2)

    fault("misaligned", lambda: kernel[(1,)](np.zeros(2048, "int32"), 2, sanitize=True), "alignment")


@gluon.jit(noinline=True)
def look_up(table, index):
    return gl.load(table + index)


@slow
@BOTH
@pytest.mark.parametrize("mapped", [False, True], ids=["called", "mapped"])
def test_an_access_in_a_function_that_is_called_or_mapped(vendor, mapped):
    @gluon.jit
    def kernel(table, out, last, MAPPED: gl.constexpr):
        i = indices(256)
        found = gl.map_elementwise(look_up, table, i % last) if MAPPED else look_up(table, last - 1) + 0 * i
        gl.store(out + i, found + gl.sum(found))

    table, out = np.ones(100, "int32"), np.zeros(256, "int32")
    kernel[(1,)](table, out, 100, mapped, sanitize=True)
    assert (out == 257).all()
    launch = lambda: kernel[(1,)](table, out, 101, mapped, sanitize=True)  # noqa: E731
    fault("out-of-bounds", launch, "element 100", "in look_up", in_flight=vendor == "amd")


@slow
@pytest.mark.parametrize("vendor", [on("sm_90", "nvidia"), on("gfx942", "amd")])
def test_a_pipelined_kernel_without_layouts(vendor):
    @gluon.jit(choose_layouts=True)
    def kernel(a, c, k):
        i, acc = gl.arange(0, 64), gl.zeros([64, 64], gl.float32)
        for start in range(0, k, 64):
            tile = gl.load(a + (start + i[:, None]) * 64 + i[None, :])
            acc = gl.dot(tile, gl.load(a + i[:, None] * 64 + i[None, :]), acc)
        gl.store(c + i[:, None] * 64 + i[None, :], acc)

    a, c = np.ones((256, 64), "float16"), np.zeros((64, 64), "float32")
    kernel[(1,)](a, c, 256, sanitize=True)
    assert (c == 256).all()
    fault("out-of-bounds", lambda: kernel[(1,)](a, c, 320, sanitize=True), "`a`", line_of("tile = gl.load(a + (start"))


@gluon.jit
def fetch(desc, row):
    tile, landed = gl.allocate_shared_memory(desc.dtype, desc.block_shape, desc.layout), mbarrier.allocate_mbarrier()
    mbarrier.init(landed, 1)
    mbarrier.expect(landed, desc.block_type.nbytes)
    tma.async_load(desc, [row, 0], landed, tile)
    mbarrier.wait(landed, 0)


@slow
@hopper
@pytest.mark.parametrize("made", ["on the host", "in the kernel", "for a worker"])
def test_a_descriptor_that_is_larger_than_its_array_matters_only_where_it_is_used(made):
    @gluon.jit
    def describe_and_fetch(x, rows, row, LAYOUT: gl.constexpr, WORKER: gl.constexpr):
        desc = tma.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 64], LAYOUT)
        gl.warp_specialize([(indices, (128,)), (fetch, (desc, row))], [1]) if WORKER else fetch(desc, row)

    def launch(rows, row):
        if made != "on the host":
            return describe_and_fetch[(1,)](x, rows, row, layout, made == "for a worker", sanitize=True)
        return fetch[(1,)](TensorDescriptor(x, [rows, 64], [64, 1], [16, 64], layout), row, sanitize=True)

    x, layout = np.ones((40, 64), "float16"), gl.NVMMASharedLayout(128, 16)
    launch(40, 32)
    launch(64, 16)
    fault("out-of-bounds", lambda: launch(64, 32), "a TMA load", f"element {48 * 64 - 1}")


@slow
@pytest.mark.target("gfx1250")
def test_a_tdm_descriptor_may_keep_its_whole_shape_when_its_base_moves():
    @gluon.jit
    def kernel(x, first, row):
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        desc = gfx1250.tdm.make_tensor_descriptor(x + first * 64, [40, 64], [64, 1], [16, 64], layout)
        gfx1250.tdm.async_load(desc, [row, 0], gl.allocate_shared_memory(gl.float16, [16, 64], layout))
        gfx1250.tdm.async_wait(0)

    kernel[(1,)](x := np.ones((40, 64), "float16"), 16, 0, sanitize=True)
    fault("out-of-bounds", lambda: kernel[(1,)](x, 16, 16, sanitize=True), "tdm.async_load", f"element {48 * 64 - 1}")


@slow
@hopper
def test_a_bulk_copy():
    @gluon.jit
    def kernel(x, start):
        buffer, landed = gl.allocate_shared_memory(gl.int32, [256], PLAIN), mbarrier.allocate_mbarrier()
        mbarrier.init(landed, 1)
        mbarrier.expect(landed, 1024)
        bulk.async_load(x + start, landed, buffer)
        mbarrier.wait(landed, 0)

    x = np.ones(512, "int32")
    kernel[(1,)](x, 256, sanitize=True)
    fault("out-of-bounds", lambda: kernel[(1,)](x, 272, sanitize=True), "a bulk load", "element 524")


# Views


@gluon.jit
def rotate(out, steps, CARRIED: gl.constexpr):
    i = indices(256)
    ring = gl.allocate_shared_memory(gl.int32, [3, 256], PLAIN)
    view = ring.index(0)
    for step in range(steps):
        (view if CARRIED else ring.index(step)).store(i)
        view = ring.index(step + 1)  # the last is out of range, and never used
    gl.store(out + i, ring.index(0).load(i.type.layout))


@pytest.mark.parametrize(
    "carried", [on("sm_90", False, quick=True), on("sm_90", True), on("gfx942", True, quick=True), on("gfx1200", False)]
)
def test_a_view_past_its_buffer(carried):
    out = np.zeros(256, "int32")
    rotate[(1,)](out, 3, carried, sanitize=True)
    assert (out == np.arange(256)).all()
    words = "index 3 is past `ring`", line_of("ring.index(step)).store"), "CTA (0, 0, 0)"
    fault("out-of-bounds", lambda: rotate[(1,)](out, 5, carried, sanitize=True), *words)


@slow
@BOTH
def test_a_gather_past_its_buffer(vendor):
    @gluon.jit
    def kernel(out, shift):
        i = indices(256)
        table = gl.allocate_shared_memory(gl.int32, [256], PLAIN, i)
        gl.store(out + i, table.gather(i + shift, 0))

    kernel[(1,)](out := np.zeros(256, "int32"), 0, sanitize=True)
    fault("out-of-bounds", lambda: kernel[(1,)](out, 16, sanitize=True), "index 256 is past `table`")


# Assertions


@BOTH
def test_a_failed_assertion_ends_the_kernel_and_a_sum_may_still_wrap(vendor):
    @gluon.jit
    def kernel(x, out):
        values = gl.load(x + indices(256))
        gl.device_assert(values + 1 != 0, "a value is <-1>")
        while gl.max(values) == -1:
            gl.store(out + 1, 1)
        gl.store(out, gl.max(values))

    x, out = np.full(256, 2**31 - 1, "int32"), np.zeros(2, "int32")
    kernel[(1,)](x, out, sanitize=True)
    assert out[0] == 2**31 - 1
    x[:], out[:] = -1, 0
    fault("assert", lambda: kernel[(1,)](x, out, sanitize=True), "a value is <-1>", line_of("gl.device_assert(values"))
    assert not out.any()


@gluon.jit
def spin(flag, culprit, POLLS: gl.constexpr):
    if gl.program_id(0) == 2:
        assert culprit != 2
        gl.atomic_xchg(flag, 1)
    elif POLLS:
        gl.atomic_poll(flag, 1)
    else:
        while gl.atomic_add(flag, 0) == 0:
            pass


@slow
@BOTH
@pytest.mark.parametrize("polls", [False, True])
def test_programs_that_spin_on_the_culprit_end_too(vendor, polls):
    spin[(3,)](np.zeros(1, "int32"), 7, polls, sanitize=True)
    launch = lambda: spin[(3,)](np.zeros(1, "int32"), 2, polls, sanitize=True)  # noqa: E731
    fault("assert", launch, "culprit != 2", "CTA (2, 0, 0)")


@slow
@hopper
def test_a_warp_reconverges_between_one_threads_atomic_and_the_next_vote(tmp_path):
    nvdisasm = next(toolkit._files("bin", "nvdisasm"), None) or pytest.skip("needs nvdisasm")
    (tmp_path / "k.cubin").write_bytes(spin.warmup(np.zeros(1, "int32"), 7, False, sanitize=True).asm["cubin"])
    listing = subprocess.run([nvdisasm, "-c", tmp_path / "k.cubin"], capture_output=True, text=True, check=True).stdout
    assert re.search(r"(?s)ATOMG\.E\.EXCH.*?(BSYNC|WARPSYNC|BAR\.RED)", listing)[1] != "BAR.RED"


# Hangs


@gluon.jit
def produce(ring, desc, steps):
    for step in range(steps):
        ring = ring.load(desc, [step * 64, 0])


@gluon.jit
def consume(ring, out, steps, ME: gl.constexpr, BUG: gl.constexpr):
    """Two of these take turns on the tensor cores."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    acc = gl.zeros([64, 64], gl.float32, layout)
    if ME == 1:
        named_barrier.arrive(0, 8)
    for step in range(steps):
        slot, ring = ring.wait()
        named_barrier.sync(ME, 8)
        if BUG == "store" and ME == 1:  # in the last warp alone, while the others go on to the MMA
            gl.store(out + (1 << 20) + indices(128), 0.0, (indices(128) == 127) & (step == 1))
        acc = warpgroup_mma(slot.buffer, slot.buffer, acc)
        if not (BUG == "turn" and ME == 1) and (ME == 0 or step + 1 < steps):
            named_barrier.arrive(1 - ME, 8)
        if not (BUG == "release" and ME == 1):
            slot.release()
    gl.store(out + gl.program_id(0) * 128 + ME * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.max(acc, 1))


@gluon.jit
def ping_pong(desc, out, steps, BUG: gl.constexpr, FILL: gl.constexpr):
    filler = gl.allocate_shared_memory(gl.int8, [FILL, 16], PLAIN)
    ring = Channel.allocate(2, [desc], consumer_warps=8)
    gl.warp_specialize(
        [*[(consume, (ring, out, steps, me, BUG)) for me in gl.static_range(2)], (produce, (ring, desc, steps))],
        [4, 1],
        [232, 24],
    )
    filler._keep_alive()


def play(bug, programs=1, fill=1):
    out = np.zeros(128 * programs, "float32")
    desc = TensorDescriptor.from_tensor(np.ones((320, 64), "float16"), [64, 64], gl.NVMMASharedLayout(128, 16))
    return out, ping_pong[(programs,)](desc, out, 5, bug, fill, sanitize=True)


@hopper
def test_a_hang_tells_what_each_partition_waits_for():
    producer = (
        "warp 8 of CTA (0, 0, 0) (partition produce), waiting for the phase of parity 0 of the mbarrier `ring.empty[0]`"
    )
    consumer = "(partition consume), waiting for the phase of parity 1 of the mbarrier `ring.full[0]`"
    peers = "signalled by consume #0", "signalled by produce (a TMA load)"
    lines = line_of("ring = ring.load(desc"), line_of("slot, ring = ring.wait()")
    fault("deadlock", lambda: play("release"), "over 0.5 s", producer, consumer, *peers, *lines)


@slow
@hopper
@pytest.mark.parametrize("fill", [1, (227 * 1024 - 16384 - 32) // 16], ids=["roomy", "full"])
def test_named_barriers_work_and_end(fill):
    out, compiled = play("", 2, fill)
    assert (out == 320).all() and not compiled.warnings
    assert ("atom.acq_rel.cta.global" in compiled.asm["ptx"]) == (fill > 1)
    fault("deadlock", lambda: play("turn", 1, fill), "waiting at named barrier 0 for consume #1", in_flight=True)


@slow
@hopper
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_one_warp_takes_all_partitions_and_programs_with_it(seed):
    with emulator.settings(shuffle=seed):
        fault("out-of-bounds", lambda: play("store", 3), "in thread 255", "(partition consume)", in_flight=True)


@slow
@pytest.mark.parametrize("vendor", [on("sm_80", "nvidia"), on("gfx1250", "amd")])
def test_a_missing_arrival_in_a_kernel_whose_workers_run_many_times(vendor):
    @gluon.jit
    def signal(out, ready, turn, last, MBARRIER: gl.constexpr):
        gl.store(out + turn, gl.sum(indices(64)))
        if turn != last:
            MBARRIER.arrive(ready)

    @gluon.jit
    def receive(ready, turn, MBARRIER: gl.constexpr):
        MBARRIER.wait(ready, turn % 2)

    @gluon.jit
    def kernel(out, last, MBARRIER: gl.constexpr, COUNT: gl.constexpr):
        ready = gl.allocate_shared_memory(gl.int64, [1], MBARRIER.MBarrierLayout())
        MBARRIER.init(ready, COUNT)
        for turn in range(3):
            gl.warp_specialize([(receive, (ready, turn, MBARRIER)), (signal, (out, ready, turn, last, MBARRIER))], [2])

    out, own = np.zeros(3, "int32"), (gfx1250.mbarrier, 64) if vendor == "amd" else (mbarrier, 1)
    kernel[(1,)](out, 9, *own, sanitize=True)
    assert (out == 2016).all()
    words = "(partition receive), waiting for the phase of parity 0 of the mbarrier `ready`", "signalled by signal"
    fault("deadlock", lambda: kernel[(1,)](out, 2, *own, sanitize=True), *words)


@slow
@hopper
@pytest.mark.parametrize("bug", ["assert", "hang", "rank"])
def test_the_ctas_of_a_cluster_leave_together(bug):
    @gluon.jit
    def kernel(out, BUG: gl.constexpr):
        ready = mbarrier.allocate_mbarrier()
        mbarrier.init(ready, 1)
        cluster.barrier()
        for turn in range(3):
            is_odd = (gl.program_id(0) == 3) & (turn == 1)
            gl.device_assert(~is_odd if BUG == "assert" else True, "the odd one")
            mbarrier.arrive(ready, cta=(cluster.rank() ^ 1) + (BUG == "rank"), pred=~is_odd if BUG == "hang" else True)
            mbarrier.wait(ready, turn % 2)
            cluster.barrier()
        gl.store(out + gl.program_id(0), 1)

    kernel[(4,)](out := np.zeros(4, "int32"), "", cluster_size=2, sanitize=True)
    assert out.all()
    expected = {
        "assert": ("assert", "the odd one", "CTA (3, 0, 0)"),
        "hang": ("deadlock", "CTA (2, 0, 0), waiting for the phase", "CTA (3, 0, 0), waiting for the other CTAs"),
        "rank": ("out-of-bounds", "index 2 is past the cluster's CTAs"),
    }[bug]
    fault(expected[0], lambda: kernel[(4,)](out, bug, cluster_size=2, sanitize=True), *expected[1:])


@slow
@pytest.mark.target("gfx1250")
def test_a_cluster_of_workgroups_ends():
    @gluon.jit
    def kernel(out, stop):
        i = gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0], [[1]]))
        for turn in range(2):
            gl.store(out + i, turn, i < stop)
            gfx1250.cluster.arrive()
            gfx1250.cluster.wait()

    kernel[(1,)](out := np.zeros(160, "int32"), 160, num_ctas=2, sanitize=True)
    assert out.all()
    fault("out-of-bounds", lambda: kernel[(1,)](out, 176, num_ctas=2, sanitize=True), "CTA (1, 0, 0)", "element 160")


@slow
@pytest.mark.target("sm_100")
def test_tensor_memory_is_checked_and_freed():
    @gluon.jit
    def kernel(out, stage):
        ring = blackwell.allocate_tensor_memory(gl.float32, [2, 128, 32], blackwell.TensorMemoryLayout([128, 32], 1))
        layout: gl.constexpr = gl.BlockedLayout([1, 32], [32, 1], [4, 1], [0, 1])
        ring.index(stage).store(gl.full([128, 32], 3, gl.float32, layout))
        gl.store(out, gl.max(gl.max(ring.index(stage).load(layout), 1), 0))

    kernel[(1,)](out := np.zeros(1, "float32"), 0, sanitize=True)
    assert out[0] == 3
    fault("out-of-bounds", lambda: kernel[(1,)](out, 16, sanitize=True), "index 16 is past `ring`")


@slow
@pytest.mark.target("sm_100")
def test_a_pair_of_ctas_that_share_an_mma_ends_after_a_hang():
    @gluon.jit
    def kernel(out, phase, LAYOUT: gl.constexpr):
        rows: gl.constexpr = gl.NVMMASharedLayout(32, 16, cga_layout=[[1, 0]])
        columns: gl.constexpr = gl.NVMMASharedLayout(32, 16, cga_layout=[[0, 1]])
        a, b = (
            gl.allocate_shared_memory(gl.float16, [256, 16], rows),
            gl.allocate_shared_memory(gl.float16, [16, 32], columns),
        )
        a.store(gl.full([256, 16], 1, gl.float16, gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0], [[1, 0]])))
        b.store(gl.full([16, 32], 1, gl.float16, gl.BlockedLayout([1, 2], [4, 8], [4, 1], [1, 0], [[0, 1]])))
        acc, done = blackwell.allocate_tensor_memory(gl.float32, [256, 32], LAYOUT), mbarrier.allocate_mbarrier()
        mbarrier.init(done, 1)
        blackwell.tcgen05_mma(a, b, acc, use_acc=False)
        blackwell.tcgen05_commit(done)
        mbarrier.wait(done, 0)
        mbarrier.wait(done, phase, cluster.rank() == 1)
        gl.store(out, gl.max(gl.max(acc.load(), 1), 0))

    out, layout = np.zeros(1, "float32"), blackwell.TensorMemoryLayout((128, 32), 1, [[1, 0]], True)
    kernel[(1,)](out, 0, layout, num_ctas=2, sanitize=True)
    assert out[0] == 16
    words = "CTA (1, 0, 0), waiting for the phase of parity 1 of the mbarrier `done`", "tcgen05_commit"
    fault("deadlock", lambda: kernel[(1,)](out, 1, layout, num_ctas=2, sanitize=True), *words)


# Sound kernels


@slow
@pytest.mark.parametrize("_", [on("sm_90", ""), on("gfx950", "")])
def test_the_library_raises_no_alarm_and_gives_the_same_results(_):
    rng = np.random.default_rng(0)
    a, b, q = (rng.standard_normal(shape).astype("float16") for shape in ((136, 200), (200, 72), (1, 1, 150, 64)))
    want = kernels.matmul(a, b), kernels.attention(q, q, q, causal=True)
    with gluon.settings.using(sanitize=True), warnings.catch_warnings(action="error"):
        got = kernels.matmul(a, b), kernels.attention(q, q, q, causal=True)
    assert all((x == y).all() for x, y in zip(got, want))


# The host's side


def test_a_saved_kernel_keeps_its_checks(tmp_path, monkeypatch):
    x = np.ones(1008, "int32")
    for name, sanitize in ("checked", True), ("plain", False):
        copy.warmup(x, x, 1024, 1008, sanitize=sanitize).save(tmp_path / name)
    fault("out-of-bounds", lambda: gluon.load(tmp_path / "checked")[(1,)](x, x.copy(), 1024, 1008), "element 1008")
    monkeypatch.setenv("GLUON_SANITIZE", "1")
    with pytest.warns(UserWarning, match="saved without sanitize=True"):
        gluon.load(tmp_path / "plain")


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "1e9"])
def test_a_bad_time_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("GLUON_SANITIZE_TIMEOUT", text)
    with pytest.raises(gluon.LaunchError, match="GLUON_SANITIZE_TIMEOUT must be seconds"):
        copy[(1,)](x := np.ones(1024, "int32"), x, 1024, 1024, sanitize=True)
