"""The faults of LLVM, the assembler and the chips that the compiler works around. Each kernel is audited too."""

import re
import struct

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.amd import binary, hazards, linker, toolkit
from gluon.amd.patcher import Encoded, Listing
from gluon.amd.targets import TARGETS
from gluon.codegen import elf
from gluon_runtime import emulator
from gluon_runtime.program import Metadata, Program
from support.amd_faults import copy_rows, prefetching_product, publish
from support.tiles import some

pytestmark = pytest.mark.emulator
CDNA = ["gfx908", "gfx90a", "gfx942", "gfx950"]


def opcodes(compiled):
    return [each.opcode for each in Listing(compiled.asm["amdgcn"]).code]


def machine_code(hsaco):
    return bytes(next(each.data for each in elf.read_sections(hsaco) if each.name == ".text"))


def function_code(hsaco, name):
    sections = elf.read_sections(hsaco)
    symbols = elf.read_symbols(sections, next(each for each in sections if each.name == ".dynsym"))
    entry = next(each for each in symbols if each.name == name)
    assert entry.value % 256 == 0
    return bytes(entry.section.data[entry.value - entry.section.address :][: entry.size])


@gluon.jit
def line(N: gl.constexpr = 256):
    return gl.arange(0, N, gl.BlockedLayout([1], [gl.warp_size()], [4], [0]))


@pytest.mark.parametrize("target", some([*CDNA, "gfx1250"], "gfx90a"))
def test_no_direct_copy_has_an_offset(target):
    assembly = gluon.compile(copy_rows, ["*fp32:16", "*fp32:16", "i32:16"], target=target).asm["amdgcn"]
    copies = re.findall(r"global_load.*lds.*", assembly)
    assert len(copies) >= 16 and not any("offset:" in copy for copy in copies)


@pytest.mark.parametrize("target", some(CDNA[1:], "gfx942"))
def test_reads_of_lds_are_awaited_before_a_copy_from_pointers(target):
    a, c = np.random.default_rng(0).integers(-2, 3, (3, 32, 32)).astype("float16"), np.zeros((32, 32), "float32")
    layout = gl.amd.AMDMFMALayout(TARGETS[target].matrix_version, [16, 16, 16], True, [2, 2])
    with gluon.device(f"emu:{target}"):
        compiled = prefetching_product[(1,)](a, c, 3, layout)
    np.testing.assert_array_equal(c, (a @ a.swapaxes(1, 2)).sum(0))
    assert re.search(r"s_waitcnt lgkmcnt\(0\)\n\tglobal_load.*lds", compiled.asm["amdgcn"])
    assert struct.pack("<I", 0xBF8CC07F) in machine_code(compiled.asm["hsaco"])


@pytest.mark.parametrize("how", some(["scalar", "cas", "tile", "buffer"], "scalar", "buffer"))
@pytest.mark.parametrize("target, scope", [("gfx942", "gpu"), ("gfx90a", "sys")])
def test_a_release_awaits_its_write_back(target, scope, how):
    compiled = gluon.compile(publish, ["*i32:16"] * 2, {"SEM": "release", "SCOPE": scope, "HOW": how}, target=target)
    between = re.search(r"(?s)buffer_wbl2(.*?)\t\w+_atomic", compiled.asm["amdgcn"])[1]
    assert "s_waitcnt vmcnt(0)" in between


@pytest.mark.parametrize("target", some(TARGETS, "gfx1100", "gfx1200"))
def test_only_the_authors_barriers_invalidate_caches(target):
    @gluon.jit
    def exchange(x, OWN: gl.constexpr):
        tile = gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0]), gl.load(x + line()))
        wide: gl.constexpr = gl.BlockedLayout([2], [gl.warp_size()], [4], [0])
        values = gl.convert_layout(tile.load(wide), line().type.layout)
        values += gl.gather(values, line() ^ 128, 0) + gl.sum(values, 0)
        gl.store(x + line(), values)
        if OWN:
            gl.thread_barrier()
        gl.store(x + 256 + line(), gl.load(x + (line() ^ 128)))

    for own in False, True:
        code = opcodes(gluon.compile(exchange, ["*i32:16"], {"OWN": own}, target=target))
        assert sum(opcode in ("s_barrier", "s_barrier_wait") for opcode in code) > 3
        has_two_caches = target[:-1] not in ("gfx90", "gfx94", "gfx95", "gfx125")
        assert sum("inv" in opcode for opcode in code) == (own and has_two_caches)


@pytest.mark.parametrize("target", some(TARGETS, "gfx90a", "gfx1030", "gfx1100", "gfx1250"))
def test_a_barrier_waits_for_the_last_iteration(target):
    @gluon.jit
    def loop(x, n):
        tile = gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        for i in range(n):
            gl.thread_barrier()
            tile.store(line() + i)
            gl.store(x + line(), line() + i)

    compiled = gluon.compile(loop, ["*i32:16", "i32"], target=target)
    waits = re.search(r"(?s)Loop Header(.*?)s_barrier", compiled.asm["amdgcn"])[1]
    assert re.search(r"lgkmcnt\(0\)|dscnt", waits) and (target < "gfx9") == bool(re.search("vscnt|storecnt", waits))
    if "vscnt" in waits:
        assert struct.pack("<I", 0xBBFD0000 if target == "gfx1030" else 0xBC7C0000) in compiled.asm["hsaco"]


@pytest.mark.parametrize("short", [1, 2048])
def test_an_access_reaches_the_last_byte_of_2_gib(short):
    @gluon.jit
    def increment(x, SIZE: gl.constexpr):
        at = x + (line() + (SIZE - 256))
        gl.store(at, gl.load(at) + 1)

    x = np.zeros((1 << 31) - short, "int8")
    with gluon.device("emu:gfx942"), emulator.settings(checks=False):
        assert ("buffer_load" in increment[(1,)](x, len(x)).asm["amdgcn"]) == (short == 2048)
    assert (x[-256:] == 1).all() and x[-257] == 0


@pytest.mark.parametrize("grid", [(1, 65536, 1), (1, 1, 65536)])
def test_the_emulator_refuses_grids_past_the_ids_of_gfx12(grid):
    with pytest.raises(gluon.LaunchError, match="from 0 to 65535 on gfx1201"):
        emulator.launch(Program(Metadata("k", "gfx1201", (), 4), b"", ""), grid, [])


@gluon.jit
def difference(a, b):
    return b - a


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_dpp_is_folded_only_into_commutative_steps(target):
    @gluon.jit
    def combine(x):
        values = gl.load(x + line())
        gl.store(x, gl.reduce(values, 0, difference))
        gl.store(x + 1, gl.sum(values, 0))

    folded = {opcode for opcode in opcodes(gluon.compile(combine, ["*i32:16"], target=target)) if "_dpp" in opcode}
    assert "v_mov_b32_dpp" in folded and all(opcode.startswith(("v_mov", "v_add")) for opcode in folded)
    assert any(opcode.startswith("v_add") for opcode in folded)


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_no_bitop3(target):
    @gluon.jit
    def mix(x):
        a, b, c = gl.load(x + line()), gl.load(x + 256 + line()), gl.load(x + 512 + line())
        gl.store(x + line(), (b | c) & (a ^ b) ^ ~(a ^ b))

    assert not [opcode for opcode in opcodes(gluon.compile(mix, ["*i32:16"], target=target)) if "bitop" in opcode]


@pytest.mark.parametrize("dtype", some(["u32", "i32", "u64", "i64"], "u32"))
def test_narrow_operands_get_the_exact_division(dtype):
    @gluon.jit
    def divide(x):
        shift: gl.constexpr = x.dtype.element_ty.primitive_bitwidth - 24
        a, b = gl.load(x + line()) >> shift, gl.load(x + 256 + line()) >> shift
        gl.store(x + line(), a // b)
        gl.store(x + 256 + line(), (a ^ 1) % b)

    code = opcodes(gluon.compile(divide, [f"*{dtype}:16"], target="gfx942"))
    assert "v_mul_hi_u32" in code and not any(opcode.startswith("v_cmp_ge_f32") for opcode in code)


@pytest.mark.parametrize("dtype", some(["i64", "i32"], "i64"))
def test_a_uniform_dividend_may_live_in_vector_registers(dtype):
    @gluon.jit
    def divide(x, y, d):
        old = gl.atomic_xchg(x + line(), 1)  # so that y is not read through the scalar cache
        gl.store(x + line(), old * (gl.load(y) // d))

    assert "global_load" in gluon.compile(divide, [f"*{dtype}", f"*{dtype}", dtype], target="gfx1200").asm["amdgcn"]


# Patching the final code


@gluon.jit(noinline=True)
def put(x, value):
    gl.store(x, value)


@gluon.jit
def branchy(x, n):
    for i in range(n):
        if i % 3 == 0:
            put(x + i, i)
        gl.store(x + n + line(), gl.load(x + line(), line() < i, 0))


def test_gfx1250_has_its_entry_sequence_and_no_preloading():
    compiled = gluon.compile(branchy, ["*i32:16", "i32"], target="gfx1250")
    listing = Listing(compiled.asm["amdgcn"])
    start = [each.opcode for each in listing.code[listing.labels["branchy"] + 1 :][:4]]
    assert start == ["s_setreg_imm32_b32", "s_mov_b64", "v_nop", "global_prefetch_b8"]
    words = struct.unpack_from("<7I", function_code(compiled.asm["hsaco"], "branchy"), 4)
    assert words == (0xB9800641, 1, 0xBEC00180, 0x7E000000, 0xEE174040, 0x40000, 0)
    assert ".amdhsa_user_sgpr_kernarg_preload_length 0" in compiled.asm["amdgcn"]


def pad_everywhere(monkeypatch, tmp_path):
    """An idle instruction before every vector one, and before every access."""

    def everywhere(listing, entry, target):
        places = (at for at, each in enumerate(listing.code) if not each.opcode.startswith("s_"))
        return {at: [Encoded("s_nop 5", (0xBF800005,))] for at in places}

    monkeypatch.setenv("GLUON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hazards, "may_have_hazards", lambda llir, target: True)
    monkeypatch.setattr(hazards, "find_insertions", everywhere)


def test_patched_branches_and_calls_keep_their_targets(monkeypatch, tmp_path):
    def follow(compiled):
        """The code without the padding, and the eight bytes that each branch and each call arrives at."""
        code = machine_code(compiled.asm["hsaco"])
        words = [word for (word,) in struct.iter_unpack("<I", code)]

        def arrival(at):
            return [word for word in words[at:] if word != 0xBF800005][:1]

        signed = struct.unpack(f"<{len(code) // 2}h", code)[::2]
        branches = [arrival(at + 1 + signed[at]) for at, word in enumerate(words) if 0xBF82 <= word >> 16 <= 0xBF89]
        getpc = [at for at, word in enumerate(words) if word & 0xFF80FF00 == 0xBE801C00]
        calls = [arrival(at + 1 + struct.unpack_from("<i", code, 4 * at + 8)[0] // 4) for at in getpc]
        return [[word >> 16 for word in each] for each in branches + calls], len(calls), words.count(0xBF800005)

    plain = follow(gluon.compile(branchy, ["*i32:16", "i32"], target="gfx90a"))
    pad_everywhere(monkeypatch, tmp_path)
    padded = follow(gluon.compile(gluon.jit(branchy.fn), ["*i32:16", "i32"], target="gfx90a"))
    assert padded[:2] == plain[:2] and len(plain[0]) > 3 and plain[1] == 1 and padded[2] > 10


def clang_for(target):
    if not toolkit.assembler():
        pytest.skip("needs clang")
    try:
        binary.assemble("s_endpgm\n", TARGETS[target])
    except gluon.CompilationError:
        pytest.skip(f"needs a clang that knows {target}")


@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_the_patched_object_is_the_patched_assembly(target, monkeypatch, tmp_path):
    clang_for(target)
    pad_everywhere(monkeypatch, tmp_path)
    compiled = gluon.compile(gluon.jit(branchy.fn), ["*i32:16", "i32"], target=target)
    assembled = linker.link(binary.assemble(compiled.asm["amdgcn"], TARGETS[target]))
    ours, theirs = function_code(compiled.asm["hsaco"], "branchy"), function_code(assembled, "branchy")
    assert len(ours) == len(theirs) and sum(a != b for a, b in zip(ours, theirs)) <= 2  # the distance to `put`


def insertions(target, *lines):
    body = "".join(f"{line}\n" if line[0] == "." else f"\t{line}\n" for line in lines)
    listing = Listing(f"k:\n{body}.Lfunc_end0:")
    found = hazards.find_insertions(listing, "k", TARGETS[target])
    return {at: [each.text for each in new] for at, new in found.items() if at or target != "gfx1250"}


SCALED = "v_mfma_scale_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], v[0:15], v32, v33 op_sel_hi:[0,0,0]"


def test_the_slowest_mfma_gets_its_twentieth_wait_state():
    use = "v_add_f32_e32 v40, v3, v3"
    assert insertions("gfx950", SCALED, "s_nop 15", "s_nop 2", use) == {3: ["s_nop 0"]}
    assert not insertions("gfx950", SCALED, "s_nop 15", "s_nop 3", use)
    assert not insertions("gfx950", SCALED + " cbsz:4 blgp:4", "s_nop 15", "s_nop 2", use)
    assert not insertions("gfx950", SCALED, "s_nop 15", "s_nop 2", SCALED)


def test_another_kind_of_mfma_waits_for_its_accumulator():
    first, second = (f"v_mfma_f32_16x16x{k}_f16 v[0:3], v[4:7], v[8:11], v[0:3]" for k in (32, 16))
    assert insertions("gfx950", first, first, "s_mov_b32 s0, 0", second) == {3: ["s_nop 7", "s_nop 0"]}


def test_a_dual_instruction_keeps_clear_of_a_running_wmma():
    wmma = "v_wmma_f32_16x16x32_f16 v[0:7], v[8:15] /*v[264:271]*/, v[16:23], v[0:7]"
    write = "v_dual_mov_b32 v40, 0 :: v_dual_mov_b32 v9 /*v265*/, 0"
    loop = "s_mov_b32 s0, 0", ".LBB0_1:", write, wmma, "v_mov_b32_e32 v50, 0", "s_cbranch_scc1 .LBB0_1", "s_endpgm"
    assert insertions("gfx1250", *loop) == {1: ["v_nop"] * 3}
    assert not insertions("gfx1250", wmma, write.replace(" /*v265*/", ""))


# Assemblers and libraries


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_clang_assembles_code_with_half_floats(target):
    @gluon.jit
    def square(x):
        gl.store(x + line(), gl.load(x + line()) * gl.load(x + 1))

    clang_for(target)
    compiled = gluon.compile(square, ["*fp16"], target=target)
    assembled = linker.link(binary.assemble(compiled.asm["amdgcn"], TARGETS[target]))
    assert len(function_code(assembled, "square")) == len(function_code(compiled.asm["hsaco"], "square"))


def test_what_clang_is_given(tmp_path, monkeypatch):
    (clang := tmp_path / "clang-20").write_text('#!/bin/sh\necho "$@"\nwhile read -r line; do echo "$line"; done\n')
    clang.chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    given = binary.assemble("s_endpgm\n.amdhsa_inst_pref_size 4\n", TARGETS["gfx1100"]).decode()
    assert "s_endpgm" in given and "inst_pref_size" not in given and "-real-true16" in given


@gluon.jit(debug=True)
def checked(x, n):
    gl.device_assert(n > 0, "n is 100% positive")
    values = gl.load(x + line())
    gl.device_assert(values >= 0, "no value is negative")
    gl.store(x + line().to(gl.int64) * n, values)


OCKL = """
@sink = internal addrspace(1) global i64 0
define i64 @__ockl_fprintf_stderr_begin() { ret i64 2 }
define i64 @__ockl_printf_append_string_n(i64 %m, ptr %text, i64 %size, i32 %last) {
  store volatile ptr %text, ptr addrspace(1) @sink
  ret i64 %m
}
define i64 @__ockl_printf_append_args(i64 %m, i32 %n, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g, i32 %z) {
  ret i64 %m
}
"""


@pytest.mark.parametrize("target", some(["gfx908", "gfx942", "gfx1030", "gfx1100", "gfx1250"], "gfx942"))
def test_a_failed_assertion_prints_its_message(target, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    (library := tmp_path / "ockl.ll").write_text(OCKL)
    for libraries in {}, {"ockl": str(library)}:
        compiled = gluon.compile(checked, ["*i32:16", "i32"], target=target, extern_libs=libraries)
        message = b"checked: block: [%u,%u,%u], thread: [%u,0,0] Assertion `n is 100%% positive` failed.\n"
        assert (message in compiled.asm["hsaco"]) == bool(libraries) and "s_trap" in opcodes(compiled)
        with gluon.device(f"emu:{target}"), pytest.raises(gluon.KernelFault, match="no value is negative"):
            checked[(1,)](np.full(256, -1, "int32"), 2, extern_libs=libraries)


@pytest.mark.parametrize("target", some(["gfx1100", "gfx1102", "gfx1151"], "gfx1100"))
def test_an_assertion_on_a_scalar_compiles(target):
    @gluon.jit(debug=True)
    def kernel(x, n):
        gl.device_assert(n > 0)
        gl.store(x + line().to(gl.int64) * n, gl.load(x + line().to(gl.int64) * (n + 3)) + 1)

    assert "s_trap" in opcodes(gluon.compile(kernel, ["*fp64", "i32"], target=target))


# The overflow mode


@pytest.mark.parametrize("source", some(["float16", "bfloat16", "float32"], "float16"))
@pytest.mark.parametrize("target", some(["gfx942", "gfx950", "gfx1201", "gfx1250"], "gfx950", "gfx1250"))
def test_fp8_saturates_with_the_overflow_mode_and_without(target, source):
    @gluon.jit
    def narrow(x, out, halves, ALONE: gl.constexpr):
        i = gl.arange(0, 1024, gl.BlockedLayout([4], [gl.warp_size()], [4], [0]))
        small = gl.load(x + i).to(out.dtype.element_ty)
        gl.store(out + i, small)
        if not ALONE:
            gl.store(halves + i, small.to(gl.float16) * 512.0)

    fp8 = ml_dtypes.float8_e4m3fnuz if target == "gfx942" else ml_dtypes.float8_e4m3fn
    x = np.resize([np.inf, -np.inf, np.nan, 1000, -449, 0.3, 1e-3, -17, 241], 1024).astype(source)
    top = float(ml_dtypes.finfo(fp8).max)
    want = x.astype("float32").clip(-top, top).astype(fp8).astype("float32")
    for alone in True, False:
        out, halves = np.zeros(1024, fp8), np.zeros(1024, "float16")
        with gluon.device(f"emu:{target}"):
            compiled = narrow[(1,)](x, out, halves, alone)
        np.testing.assert_array_equal(out.astype("float32"), want)
        assert ("MODE, 23, 1" in compiled.asm["amdgcn"]) == (alone and target.startswith("gfx9"))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves, (want * 512).astype("float16"))
