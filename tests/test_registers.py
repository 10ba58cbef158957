"""What the report and the warnings say of registers, and the line tables that they and the profilers read."""

import inspect
import re
import shutil
import subprocess
import warnings

import pytest

import gluon
import gluon.language as gl
from gluon.amd import hazards, patcher
from gluon.codegen import dwarf, elf, pressure
from gluon.language.nvidia.blackwell import float2
from gluon.nvidia import toolkit
from gluon.nvidia.targets import TARGETS
from gluon_runtime.program import Metadata

SIGNATURE = ["*fp32:16", "i32"]


@gluon.jit
def churn(x, n, EACH: gl.constexpr, WIDTH: gl.constexpr = 32):
    size: gl.constexpr = EACH * WIDTH * gl.num_warps()
    at = x + gl.arange(0, size, gl.BlockedLayout([4], [WIDTH], [gl.num_warps()], [0]))
    first, second = gl.load(at), gl.load(at + size)
    for _ in range(n):
        first = first * second + 1.0
        second = second + first
    gl.store(at, first)
    gl.store(at + size, second)


@gluon.jit
def two_partitions(x, n):
    gl.warp_specialize([(churn, (x, n, 32)), (churn, (x + 65536, n, 8))], [4], [40])


def line_of(text):
    lines, first = inspect.getsourcelines(churn.fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


def spilling(target):
    options = {"maxnreg": 32} if target[0] == "s" else {"waves_per_eu": 8}
    with pytest.warns(gluon.CompilationWarning) as caught:
        constants = {"EACH": 64, "WIDTH": 32 if target[0] == "s" else 64}
        compiled = gluon.compile(gluon.jit(churn.fn), SIGNATURE, constants, target, **options)
    assert caught[0].filename == __file__
    return compiled, str(caught[0].message)


@pytest.mark.parametrize("target, budget", [("sm_80", 32), ("sm_120", 32), ("gfx942", 64)])
def test_a_kernel_that_spills_says_where_and_why(target, budget):
    compiled, warning = spilling(target)
    report = compiled.report()
    (kernel,) = report["partitions"]
    assert kernel["budget"] == budget and 128 <= kernel["peak"] <= 136
    assert {tile["name"]: tile["registers"] for tile in kernel["tiles"][:2]} == {"first": 64, "second": 64}
    assert f"spills {compiled.n_spills} registers" in warning and f"test_registers.py:{kernel['line']}," in warning
    in_loop = [row for row in report["spilling"] if line_of("for _") <= row["line"] < line_of("store(at, first")]
    assert sum(row["stores"] for row in in_loop) and sum(row["loads"] for row in in_loop)
    assert {row["file"] for row in report["spilling"]} == {__file__}
    assert re.search(r"spills: \d+ stores and \d+ loads", str(report)) and f"{kernel['peak']} of {budget}" in report


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_the_lines_that_spill_are_the_disassemblers(target, tmp_path):
    nvdisasm = next(toolkit._files("bin", "nvdisasm"), None) or pytest.skip("needs nvdisasm")
    compiled, _ = spilling(target)
    (tmp_path / "k.cubin").write_bytes(compiled.asm["cubin"])
    listing = subprocess.run([nvdisasm, "-g", "-c", tmp_path / "k.cubin"], capture_output=True, text=True).stdout
    parts = re.split(r'//## File "[^"]*", line (\d+)', listing)
    theirs = {}
    for line, code in zip(map(int, parts[1::2]), parts[2::2]):
        theirs[line] = theirs.get(line, 0) + len(re.findall(r" (?:STL|LDL)\b", code))
    ours = {row["line"]: row["stores"] + row["loads"] for row in compiled.report()["spilling"]}
    assert ours and ours == {line: count for line, count in theirs.items() if count}


def test_each_partition_has_its_own_budget_and_peak():
    with warnings.catch_warnings(action="error"):
        report = gluon.compile(two_partitions, SIGNATURE, target="sm_90", maxnreg=96).report()
    rows = report["partitions"]
    assert [row["budget"] for row in rows] == [168, 152, 40] and not report["spilling"]
    assert [row["tiles"][0]["registers"] for row in rows[1:]] == [32, 8]
    assert rows[0]["peak"] < 16 <= rows[2]["peak"] < 24 and 64 <= rows[1]["peak"] < 72


def test_aliases_and_indices_do_not_count_as_tiles_of_their_own():
    @gluon.jit
    def kernel(x, n):
        i = gl.arange(0, 8192, gl.BlockedLayout([64], [32], [4], [0]))
        values = gl.load(x + i)
        even, odd = float2.unpack2(float2.pack(values, axis=0).sum(axis=0))
        gl.store(x + i, gl.where((i ^ n) - n > 0, values, even + odd))

    (row,) = gluon.compile(kernel, SIGNATURE, target="sm_100").report()["partitions"]
    assert 64 <= row["peak"] < 76 and [tile["registers"] > 2 for tile in row["tiles"]].count(True) == 1


def test_a_huge_tile_is_warned_of_before_llvm_and_the_assembler_start(monkeypatch):
    monkeypatch.setattr("gluon.codegen.toolchain.run", lambda *_: pytest.fail("too late"))
    with warnings.catch_warnings(action="error"), pytest.raises(gluon.CompilationWarning, match="holds 4,096 elements"):
        gluon.compile(churn, SIGNATURE, {"EACH": 4096}, "sm_90")


def test_a_line_table_survives_writing_and_reading():
    rows = [dwarf.Row(0, 1, 7), dwarf.Row(4, 2, 70000), dwarf.Row(1 << 20, 2, 0), dwarf.Row(1 << 21, 1, 64)]
    table = dwarf.describe(rows, {1: "a.py", 2: "b.py"}, 0, 1 << 22)[".debug_line"]
    assert dwarf.read_rows([elf.Section(".debug_line", elf.PROGBITS, 0, bytearray(table))]) == rows


@pytest.mark.parametrize("is_patched", [False, True])
def test_amd_code_objects_map_addresses_to_python_lines(is_patched, tmp_path, monkeypatch):
    addr2line = shutil.which("llvm-addr2line") or shutil.which("addr2line") or pytest.skip("needs addr2line")
    monkeypatch.setenv("GLUON_CACHE_DIR", str(tmp_path))
    if is_patched:
        nop = patcher.Encoded("s_nop 0", (0xBF800000,))
        monkeypatch.setattr(hazards, "may_have_hazards", lambda *_: True)
        monkeypatch.setattr(hazards, "find_insertions", lambda code, *_: dict.fromkeys(range(9, 20), [nop] * 9))
    code = gluon.compile(gluon.jit(churn.fn), SIGNATURE, {"EACH": 4, "WIDTH": 64}, "gfx942").asm["hsaco"]
    (tmp_path / "k.hsaco").write_bytes(code)
    text = elf.named(elf.read_sections(code), ".text")
    stores = [at for at in range(0, len(text.data), 4) if text.data[at + 2 : at + 4] == b"\x7c\xdc"]  # of four words
    command = [addr2line, "-e", tmp_path / "k.hsaco", *(hex(text.address + at) for at in stores)]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert found == [f"{__file__}:{line_of(each)}" for each in ("store(at, first", "store(at + size")]


def test_spills_that_ptxas_chose_are_told_from_those_that_it_needed():
    peaks = [{"name": "", "peak": 120, "budget": 255, "file": "k.py", "line": 3, "tiles": []}]
    chosen, needed = (Metadata("k", "sm_90", (), 4, n_regs=count, n_spills=2) for count in (128, 255))
    assert "maxnreg=255" in pressure._warning(chosen, TARGETS["sm_90"], peaks)
    assert "smaller tiles" in pressure._warning(needed, TARGETS["sm_90"], peaks)
