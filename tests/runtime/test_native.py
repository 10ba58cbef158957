"""How the native launcher is compiled, cached and loaded. tests/runtime/on_standin has its launches."""

import ctypes
import platform
import struct
import sys
from collections import namedtuple

import pytest

import gluon
import gluon.compiler.function  # which supplies the launcher
from gluon.codegen import host
from gluon.compiler.launcher import machine_code
from gluon_runtime.native import launcher, shortcuts, structures

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

SOURCE = """
def entry(table, a, b):
    global imports
    imports = table
    pair: Pair = stack(sizeof(Pair))
    pair.first = pair.second = 0
    for i in range(a, b, 2):
        pair.second += i if i % 3 else -LIMIT
    while a < b and not a > LIMIT:
        a += 1
    return helper(pair[1], a) * 1000 + (a or 7) + ~b // 2


def helper(x, y):
    if x < 0:
        return c.labs(x) << 1 | y & 1
    elif x == y:
        return int32(1 << 32 | 5)
    return x >> 1
"""


def expected(a, b):
    x = sum(i if i % 3 else -9 for i in range(a, b, 2))
    a = min(b, 10) if a < min(b, 10) else a
    return (abs(x) << 1 | a & 1 if x < 0 else 5 if x == a else x >> 1) * 1000 + (a or 7) + int(~b / 2)


def test_compiled_code_computes_as_python_does():
    code = host.compile_module(SOURCE, {"LIMIT": 9, "Pair": namedtuple("Pair", "first second")})
    assert code.imports == ("labs",)
    address = ctypes.c_size_t.from_address(shortcuts._map(code) + 8).value
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(address)
    table = struct.pack("P", ctypes.cast(ctypes.pythonapi.labs, ctypes.c_void_p).value)
    cases = [(a, b) for a in range(-4, 12) for b in range(-3, 15)]
    assert [entry(table, *case) for case in cases] == [expected(*case) for case in cases]


def test_the_code_is_cached_and_a_damaged_entry_is_replaced(tmp_path, monkeypatch):
    with gluon.settings.using(cache_dir=tmp_path):
        code = machine_code(launcher)
        with monkeypatch.context() as patch:
            patch.setattr(host, "compile_module", None)
            assert machine_code(launcher) == code
        (path,) = tmp_path.glob("launcher/*/*.gluon")
        path.write_bytes(path.read_bytes().replace(code.text[:64], bytes(64)))
        assert machine_code(launcher) == code


def test_without_llvm_or_executable_memory_there_is_no_launcher(monkeypatch):
    load = shortcuts.load.__wrapped__
    assert load()
    with monkeypatch.context() as patch, gluon.settings.using(cache_dir=None):
        patch.setitem(sys.modules, "llvmlite.binding", None)
        patch.setattr(host.toolchain, "_llvm", host.toolchain._llvm.__wrapped__)
        assert load() is None
    monkeypatch.setattr(shortcuts.mmap, "PROT_EXEC", 1 << 20)  # which the system refuses
    assert load() is None


@pytest.mark.slow
def test_torch_tensors_have_equal_keys_exactly_if_they_are_alike():
    torch = pytest.importorskip("torch")
    whole = torch.zeros(64, 64)
    makers = [
        *(lambda x: x, lambda x: x.T, lambda x: x[:1], lambda x: x[:1].as_strided((1, 64), (128, 1))),
        *(lambda x: x[:, 1:], lambda x: x[:, 4:], lambda x: x[0, 0], lambda x: x[None], lambda x: x[:0]),
        *(lambda x: x.half(), lambda x: x.bfloat16(), lambda x: x.to(torch.float8_e4m3fn), torch.nn.Parameter),
        *(lambda x: x.to(torch.complex64).imag, lambda x: x.to(torch.complex64).conj().imag),
    ]
    shortcut, exact = shortcuts.Shortcut(shortcuts.load(), print, ()), struct.pack("q", structures.EXACT)
    keys, again = ([shortcut.key_of([make(x)], {}, exact) for make in makers] for x in (whole, whole.clone()))
    assert keys == again and None not in keys and len({*keys}) == len(makers)
    assert shortcut.key_of([whole.to_sparse()], {}, exact) is None
