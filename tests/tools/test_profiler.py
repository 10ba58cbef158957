"""`gluon.profile()`, `gl.scope` and `gluon profile`. The tests that are not marked `emulator` also run on a card."""

import json
import linecache
import pickle
import runpy
import sys
import threading
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import gluon
import gluon.language as gl
from gluon.language.amd import gfx1250
from gluon.language.nvidia.hopper import cluster, mbarrier, warpgroup_mma
from gluon.nvidia.hopper import TensorDescriptor
from gluon.pipeline import Channel
from gluon.tools.cli import main
from support.tiles import on

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
HOSTILE = '</text><script>alert("&")</script>\x00\né'
hopper, slow = pytest.mark.target("sm_90"), pytest.mark.slow


@gluon.jit
def indices(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [gl.warp_size()], [gl.num_warps()], [0]))


@gluon.jit
def sums(x, out, steps, NAME: gl.constexpr = "step"):
    total = 0
    with gl.scope("all"):
        for step in range(steps):
            with gl.scope(NAME):
                total += gl.sum(gl.load(x + step * 256 + indices(256)))
    gl.store(out + gl.program_id(0), total)


def run_sums(steps=3, programs=2, kernel=sums, **options):
    out = np.zeros(programs, "int32")
    compiled = kernel[(programs,)](np.ones(256 * steps, "int32"), out, steps, **options)
    assert (out == 256 * steps).all()
    return compiled


def counts(profile, kind="scope"):
    found = Counter()
    for row in profile.rows():
        found[row.name] += row.events * (row.kind == kind)
    return +found


@gluon.jit
def produce(ring, desc, steps):
    for step in range(steps):
        ring = ring.load(desc, [step * 64, 0])


@gluon.jit
def consume(ring, out, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    acc = gl.zeros([64, 64], gl.float32, layout)
    for _ in range(steps):
        slot, ring = ring.wait()
        with gl.scope("multiply"):
            acc = warpgroup_mma(slot.buffer, slot.buffer, acc)
        slot.release()
    gl.store(out + gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.max(acc, 1))


@gluon.jit
def pipelined(desc, out, steps):
    filler = gl.allocate_shared_memory(gl.int8, [(227 * 1024 - 16384 - 32) // 16, 16], PLAIN)
    ring = Channel.allocate(2, [desc], consumer_warps=4)
    gl.warp_specialize([(consume, (ring, out, steps)), (produce, (ring, desc, steps))], [1], [24])
    filler._keep_alive()


@hopper
def test_it_shows_who_waits_for_whom_in_a_kernel_that_fills_shared_memory():
    out = np.zeros(64, "float32")
    desc = TensorDescriptor.from_tensor(np.ones((320, 64), "float16"), [64, 64], gl.NVMMASharedLayout(128, 16))
    with gluon.profile() as profile:
        assert pipelined[(1,)](desc, out, 5).metadata.shared == 227 * 1024
    assert (out == 320).all() and not profile.lost
    rows = {(row.partition, row.kind): row for row in profile.rows()}
    full, empty, mma = rows["consume", "mbarrier"], rows["produce", "mbarrier"], rows["consume", "mma"]
    assert (full.events, full.waits_for, full.source) == (5, ("produce (a TMA load)",), "slot, ring = ring.wait()")
    assert (empty.events, empty.waits_for, empty.name) == (5, ("consume",), "mbarrier.wait on ring.empty")
    issued = next(row for row in profile.rows() if row.name == "warpgroup_mma")
    assert (issued.events, issued.waits_for) == (5, ("the tensor cores",))
    assert mma.events == 5 and 0 < mma.time <= rows["consume", "scope"].time
    assert 0 < sum(row.share for row in profile.rows() if row.partition == "consume" and row.kind != "scope") <= 1
    assert "for produce (a TMA load)" in str(profile) and f"test_profiler.py:{full.line}" in str(profile)


@pytest.mark.parametrize(
    "_",
    [on("sm_90", "", quick=True), on("gfx942", "", quick=True), *(on(t, "") for t in ("sm_80", "gfx1100", "gfx1200"))],
)
def test_scopes_nest_and_are_counted(_):
    with gluon.profile() as profile:
        run_sums()
    assert counts(profile) == {"all": 2, "step": 6} and counts(profile, "exchange") == {"reduce": 6}
    for timeline in profile.launches[0].timelines:
        whole, *steps = (event for event in timeline.events() if event.probe.kind == "scope")
        times = [timeline.start, whole.start, *(time for step in steps for time in step[1:]), whole.end, timeline.end]
        assert times == sorted(times) and whole.start < whole.end
    assert ("clock counts steps" in str(profile)) == (gluon.device_of().kind == "emu")


@slow
def test_scopes_in_calls_unrolled_loops_and_around_a_return():
    @gluon.jit(noinline=True)
    def bump(out):
        with gl.scope("bump"):
            gl.store(out, gl.load(out) + 1)

    @gluon.jit
    def kernel(out, early):
        for _ in gl.static_range(3):
            bump(out)
        for i in gl.static_range(2):
            with gl.scope("unrolled"), gl.scope(f"number {i}"):
                gl.store(out + 1, i)
        with gl.scope("maybe"):
            gl.store(out + 2, 1)
            if early:
                return
        gl.atomic_add(out + 3, 1)

    for early in False, True:
        with gluon.profile() as profile:
            kernel[(1,)](out := np.zeros(4, "int32"), early, num_warps=1)
        assert out.tolist() == [3, 1, 1, 1 - early]
        assert counts(profile) == {"bump": 3, "unrolled": 2, "number 0": 1, "number 1": 1, "maybe": 1}


SOURCE = """
import gluon
import gluon.language as gl

@gluon.jit(choose_layouts=True)
def kernel(a, c, k):
    i, acc = gl.arange(0, 64), gl.zeros([64, 64], gl.float32)
    for start in range(0, k, 64):
        LOAD
            left = gl.load(a + (start + i[:, None]) * 64 + i[None, :])
            right = gl.load(a + (start + i[:, None]) * 64 + i[None, :] + 4096)
        DOT
            acc = gl.dot(left, right, acc)
    gl.store(c + i[:, None] * 64 + i[None, :], acc)
"""


@pytest.mark.parametrize("_", [on("sm_90", "", quick=True), on("gfx942", "")])
def test_a_scope_changes_neither_the_binary_nor_the_schedule(_, tmp_path):
    kernels, a, c = [], np.ones((384, 64), "float16"), np.zeros((64, 64), "float32")
    for load, dot in ("if True:", "if True:"), ('with gl.scope("load"):', 'with gl.scope("dot"):'):
        (path := tmp_path / "kernel.py").write_text(SOURCE.replace("LOAD", load).replace("DOT", dot))
        linecache.checkcache(str(path))
        with gluon.profile() as profile:
            kernels.append(runpy.run_path(str(path))["kernel"][(1,)](a, c, 320))
        assert (c == 320).all()
    plain, scoped = kernels
    assert plain.program.binary == scoped.program.binary and scoped.program.probes is None
    assert scoped._with_timeline().asm["ttgir"] == plain.asm["ttgir"]
    assert counts(profile).keys() == {"load", "dot"}


@slow
@hopper
def test_a_scope_follows_its_operations_into_the_agents_of_a_split_kernel():
    @gluon.jit
    def kernel(a, out):
        gl.pipeline(2)
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
        acc = gl.zeros([64, 64], gl.float32, layout)
        for k in range(0, a.shape[0], 64):
            with gl.agent("load"), gl.scope("fetch"):
                tile = gl.fetch(a, [k, 0])
            acc = warpgroup_mma(tile, tile, acc)
        gl.store(out + gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.max(acc, 1))

    desc = TensorDescriptor.from_tensor(np.ones((256, 64), "float16"), [64, 64], gl.NVMMASharedLayout(128, 16))
    with gluon.profile() as profile:
        kernel[(1,)](desc, out := np.zeros(64, "float32"))
    assert (out == 256).all()
    assert ("load", "fetch", 4) in [(row.partition, row.name, row.events) for row in profile.rows()]


@slow
@pytest.mark.parametrize("vendor", [on("sm_80", "nvidia"), on("gfx1250", "amd")])
def test_a_worker_that_runs_many_times_has_one_timeline(vendor):
    @gluon.jit
    def signal(ready, MBARRIER: gl.constexpr):
        with gl.scope("signal"):
            MBARRIER.arrive(ready)

    @gluon.jit
    def receive(ready, turn, MBARRIER: gl.constexpr):
        MBARRIER.wait(ready, turn % 2)

    @gluon.jit
    def kernel(turns, MBARRIER: gl.constexpr, COUNT: gl.constexpr):
        ready = gl.allocate_shared_memory(gl.int64, [1], MBARRIER.MBarrierLayout())
        MBARRIER.init(ready, COUNT)
        for turn in range(turns):
            gl.warp_specialize([(receive, (ready, turn, MBARRIER)), (signal, (ready, MBARRIER))], [2])

    with gluon.profile() as profile:
        kernel[(2,)](3, *((gfx1250.mbarrier, 64) if vendor == "amd" else (mbarrier, 1)), sanitize=True)
    assert counts(profile) == {"signal": 6} and counts(profile, "mbarrier") == {"mbarrier.wait on ready": 6}
    assert counts(profile, "barrier")["the end of warp_specialize"] == 6


@slow
@hopper
def test_whole_clusters_are_recorded():
    @gluon.jit
    def kernel():
        for _ in range(gl.program_id(0) // 2 + 4 * gl.program_id(1) + 1):
            cluster.barrier()

    with gluon.profile(ctas=6) as profile:
        kernel[(8, 2)](cluster_size=2)
    waits = {timeline.cta: len(timeline.intervals) for timeline in profile.launches[0].timelines}
    assert waits == {(0, 0, 0): 1, (1, 0, 0): 1, (6, 0, 0): 4, (7, 0, 0): 4, (4, 1, 0): 7, (5, 1, 0): 7}
    assert profile.rows()[0].waits_for == ("the other CTAs",)


def test_what_exceeds_a_limit_is_counted():
    with gluon.profile() as whole, gluon.profile(events=5, ctas=2, launches=2) as bounded:
        for _ in range(3):
            run_sums(steps=9, programs=6)
    with gluon.profile(ctas=1) as one:
        run_sums(steps=9)
    timelines = [timeline for launch in bounded.launches for timeline in launch.timelines]
    assert [timeline.cta[0] for timeline in timelines] == [0, 3, 0, 3] and whole.launches == bounded.launches
    for timeline in timelines:
        assert 0 < len(timeline.intervals) <= 5
        assert len(timeline.intervals) + timeline.lost == len(one.launches[0].timelines[0].intervals)
    text = str(bounded)
    assert f"{bounded.lost} events lost" in text and "4 of 12 CTAs" in text and "1 launch of sums not recorded" in text


def test_names_stay_text(tmp_path):
    with gluon.profile() as profile:
        run_sums(NAME=HOSTILE)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["name"] == HOSTILE]
    assert len(slices) == 6 and len({event["pid"] for event in slices}) == 2
    assert all(event["dur"] >= 0 and event["ts"] >= 0 and "tid" in event for event in slices)
    profile.save(tmp_path / "cta.svg", cta=(1,))
    picture = ElementTree.parse(tmp_path / "cta.svg").getroot()
    assert {element.tag.partition("}")[2] for element in picture.iter()} == {"svg", "rect", "text", "title"}
    assert '</text><script>alert("&")</script>' in (text := "".join(picture.itertext())) and "CTA (1, 0, 0)" in text
    assert "\x00" not in str(profile)


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(ValueError, match="events must be a positive integer"):
        gluon.profile(events=0)
    with gluon.profile() as profile:
        assert str(profile) == "No launch was recorded."
        with pytest.raises(ValueError, match="no launch"):
            profile.save(tmp_path / "empty.svg")
        run_sums()
    with pytest.raises(ValueError, match=r"\.json or \.svg"):
        profile.save(tmp_path / "trace.png")
    with pytest.raises(ValueError, match=r"CTA \(9, 0, 0\) was not recorded"):
        profile.save(tmp_path / "trace.svg", cta=(9,))
    with pytest.raises(gluon.LaunchError, match="fewer events"), gluon.profile(events=1 << 30):
        run_sums()
    with pytest.raises(gluon.CompilationError, match="the scope's name"):
        run_sums(NAME=3)


def test_compiled_and_saved_kernels_and_other_threads_are_seen(tmp_path):
    compiled, device = run_sums(), gluon.device_of()
    compiled.save(tmp_path / "plain")
    run_sums(profile=True).save(tmp_path / "timed")  # outside a profile, it records nothing

    def elsewhere():
        with device:
            run_sums()

    with gluon.profile() as profile:
        for kernel in compiled, gluon.load(tmp_path / "timed"), gluon.load(tmp_path / "plain"):
            run_sums(kernel=kernel)
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    run_sums()
    assert counts(profile)["all"] == 6 and "it was saved without profile=True" in str(profile)


@slow
def test_a_kernel_that_has_only_its_ttgir_shows_its_waits():
    compiled = pickle.loads(pickle.dumps(run_sums()))
    with gluon.profile() as profile:
        run_sums(kernel=compiled)
    assert counts(profile, "exchange") == {"reduce": 6}


@pytest.mark.parametrize("ending, code", [("", 0), ("raise SystemExit(3)", 3)])
def test_the_command(ending, code, tmp_path, monkeypatch):
    monkeypatch.setattr("gluon.compat.install", lambda *_: None)  # it would outlast the test
    monkeypatch.setattr("gluon.compat.script._install_everywhere", lambda: None)
    monkeypatch.setitem(sys.modules, "under_profile", sys.modules[__name__])
    for name in "path", "argv":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    (script := tmp_path / "script.py").write_text(
        f"import sys, under_profile\nunder_profile.run_sums(int(sys.argv[2]))\n{ending}"
    )
    files = [f"--output={tmp_path / name}" for name in ("a.json", "a.svg")]
    done = CliRunner().invoke(main, ["profile", *files, "--ctas", "1", str(script), "--steps", "3"])
    assert done.exit_code == code and "1 of 2 CTAs" in done.output and 'scope "step"' in done.output
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"] and (tmp_path / "a.svg").stat().st_size
    assert "must end in .json or .svg" in CliRunner().invoke(main, ["profile", "-o", "a.txt", str(script)]).output
