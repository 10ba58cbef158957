"""LLVM's portable instructions, against what LLVM itself compiles for this machine."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from support.amd_ir import run

THREADS, SLOT = 64, 32


def on_host(body, inputs):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    text = f"define void @f(ptr %x, ptr %out, i32 %t) {{\n{body.replace(' addrspace(1)', '')}\nret void\n}}"
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine) as engine:
        engine.finalize_object()
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        call, out = function(engine.get_function_address("f")), np.zeros((body.count("store"), THREADS, SLOT), "u1")
        for thread in range(THREADS):
            call(inputs.ctypes.data, out.ctypes.data, thread)
    return out


def check(type, inputs, cases, setup="", floats=None):
    """Each case is an expression over `%a`, `%b` and `%c` of the type `T`, after the type of its result."""
    lines = [f"%own = getelementptr [{3 * SLOT} x i8], ptr addrspace(1) %x, i32 %t"]
    for number, name in enumerate("abc"):
        lines.append(f"%at_{name} = getelementptr i8, ptr addrspace(1) %own, i32 {number * SLOT}")
        lines.append(f"%{name} = load T, ptr addrspace(1) %at_{name}, align 1")
    lines += setup.strip().splitlines()
    for number, (result, expression) in enumerate(cases):
        lines.append(f"%r{number} = {expression}")
        slot = f"[{THREADS} x [{SLOT} x i8]], ptr addrspace(1) %out, i32 {number}, i32 %t"
        lines.append(f"%to{number} = getelementptr {slot}")
        lines.append(f"store {result} %r{number}, ptr addrspace(1) %to{number}, align 1")
    body = re.sub(r"\bT\b", type, "\n".join(lines))
    want = on_host(body, inputs)
    _, got = run(body, x=inputs, out=np.zeros_like(want))
    for (result, expression), ours, theirs in zip(cases, got, want):
        if floats and result == "T":
            ours, theirs = (np.where(np.isnan(x), np.nan, x) for x in (ours.view(floats), theirs.view(floats)))
        assert ours.tobytes() == theirs.tobytes(), expression


def random_bytes():
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (THREADS, 3, SLOT), np.uint8)
    data[:16] = rng.choice([0, 0xFF, 0x80, 1], (16, 3, 1))
    return data


@pytest.mark.parametrize("bits", [8, 16, 24, 32, 48, 64, 128])
def test_integers(bits):
    setup = f"""
        %n = urem T %c, {bits}
        %even = and T %b, -4
        %d = or T %even, 2
    """
    cases = [("T", f"{op} T %a, %b") for op in ("add", "sub", "mul", "and", "or", "xor")]
    cases += [("T", f"{op} T %a, %n") for op in ("shl", "lshr", "ashr")]
    cases += [("T", f"{op} T %a, %d") for op in ("udiv", "sdiv", "urem", "srem")]
    cases += [("i1", f"icmp {op} T %a, %b") for op in ("eq", "ne", "slt", "sge", "ugt", "ule")]
    cases += [("i192", f"{op} T %a to i192") for op in ("sext", "zext")] + [("i1", "trunc T %a to i1")]
    pairs = ("smax", "umin", "sadd.sat", "ssub.sat", "uadd.sat", "usub.sat")
    cases += [("T", f"call T @llvm.{name}.i{bits}(T %a, T %b)") for name in pairs]
    cases += [("T", f"call T @llvm.{name}.i{bits}(T %a, T %b, T %c)") for name in ("fshl", "fshr")]
    cases += [("T", f"call T @llvm.{name}.i{bits}(T %a, i1 false)") for name in ("abs", "ctlz", "cttz")]
    cases += [
        ("T", f"call T @llvm.{name}.i{bits}(T %a)") for name in ("ctpop", "bitreverse", "bswap")[: 3 - bits % 16 // 8]
    ]
    cases += [("i8", f"call i8 @llvm.{sign}cmp.i8.i{bits}(T %a, T %b)") for sign in "su"]
    for name in ("sadd", "usub", "smul", "umul"):
        setup += f"%{name} = call {{ T, i1 }} @llvm.{name}.with.overflow.i{bits}(T %a, T %b)\n"
        cases += [("T", f"extractvalue {{ T, i1 }} %{name}, 0"), ("i1", f"extractvalue {{ T, i1 }} %{name}, 1")]
    # The host has no routine for dividing integers of 128 bits.
    if bits == 128:
        setup = setup.replace("urem T %c, 128", "and T %c, 127")
        cases = [case for case in cases if not re.match("[su](div|rem)", case[1])]
    check(f"i{bits}", random_bytes(), cases, setup)


@pytest.mark.parametrize("type, dtype", [("float", "f4"), ("double", "f8")])
def test_floats(type, dtype):
    rng, suffix = np.random.default_rng(1), f"f{8 * int(dtype[1])}"
    values = (rng.standard_normal((THREADS, 3, SLOT // int(dtype[1]))) * 100).astype(dtype)
    special = [0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, np.finfo(dtype).smallest_subnormal, 1e30]
    values[:32] = rng.choice(special, (32, 3, 1))
    values[32:40, 2] = -values[32:40, 0] * values[32:40, 1]
    cases = [("T", f"{op} T %a, %b") for op in ("fadd", "fsub", "fmul", "fdiv", "frem")] + [("T", "fneg T %a")]
    predicates = ["oeq", "one", "olt", "oge", "ord", "uno", "ueq", "une", "ult", "ule", "ugt", "uge"]
    cases += [("i1", f"fcmp {each} T %a, %b") for each in predicates]
    single = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "round")
    cases += [("T", f"call T @llvm.{name}.{suffix}(T %a)") for name in single]
    pairs = ("copysign", "maxnum", "minnum", "maximum", "minimum")
    cases += [("T", f"call T @llvm.{name}.{suffix}(T %a, T %b)") for name in pairs]
    cases += [("T", f"call T @llvm.fma.{suffix}(T %a, T %b, T %c)"), ("T", "fadd T %a, 0x3FB99999A0000000")]
    cases += [("i1", f"call i1 @llvm.is.fpclass.{suffix}(T %a, i32 {1 << bit})") for bit in range(10)]
    cases += [(f"i{n}", f"call i{n} @llvm.fpto{s}i.sat.i{n}.{suffix}(T %a)") for s in "su" for n in (8, 32, 64)]
    cases += [("T", f"{op} i{n} %i{n} to T") for op in ("sitofp", "uitofp") for n in (1, 32, 64)]
    cases += [("T", f"call T @llvm.ldexp.{suffix}.i32(T %a, i32 -7)")]
    setup = "\n".join(f"%i{n} = load i{n}, ptr addrspace(1) %at_b, align 1" for n in (32, 64))
    check(type, values.view("u1"), cases, setup + "\n%i1 = trunc i32 %i32 to i1", dtype)


def test_vectors():
    setup = """
        %less = icmp slt T %a, %b
        %index = and i32 %t, 7
        %nibbles = bitcast T %a to <32 x i4>
        %pair = insertvalue { i8, [2 x T] } poison, T %b, 1, 1
    """
    cases = [
        ("i8", "bitcast <8 x i1> %less to i8"),
        ("T", "sext <8 x i1> %less to T"),
        ("T", "select <8 x i1> %less, T %a, T splat (i16 -3)"),
        ("<3 x i16>", "shufflevector T %a, T %b, <3 x i32> <i32 9, i32 0, i32 15>"),
        ("i16", "extractelement T %a, i32 %index"),
        ("T", "insertelement T %a, i16 7, i32 %index"),
        ("<2 x i64>", "bitcast T %a to <2 x i64>"),
        ("i128", "bitcast T %a to i128"),
        ("<32 x i8>", "sext <32 x i4> %nibbles to <32 x i8>"),
        ("T", "lshr T %a, <i16 0, i16 1, i16 2, i16 3, i16 4, i16 5, i16 6, i16 15>"),
        ("T", "extractvalue { i8, [2 x T] } %pair, 1, 1"),
        ("T", "freeze T %c"),
        *(("i16", f"call i16 @llvm.vector.reduce.{name}.v8i16(T %a)") for name in ("add", "xor", "smax", "umin")),
        ("i1", "call i1 @llvm.vector.reduce.or.v8i1(<8 x i1> %less)"),
    ]
    check("<8 x i16>", random_bytes(), cases, setup)
