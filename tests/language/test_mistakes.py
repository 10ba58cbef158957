"""Every mistake in mistakes/*.txt must raise a CompilationError that quotes its line and names its cause.

A case starts with `== name: words, that, must, appear`, and may end that line with `@target`. Its lines are the body
of the kernel in PRELUDE; those before a line `--` go at the top of the file. `# <-` marks the lines to be quoted.
"""

import re
import textwrap
from pathlib import Path

import pytest

import gluon
from support.sources import load_source

PRELUDE = """
import math
import numpy as np
import gluon
import gluon.language as gl
from gluon.language.extra import libdevice
from gluon.language.nvidia import hopper
from gluon.language.nvidia.ampere import async_copy, mma_v2
from gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

LINE, WIDE = gl.BlockedLayout([1], [32], [4], [0]), gl.BlockedLayout([4], [32], [4], [0])
PLANE = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
FLAT, PLAIN = gl.SwizzledSharedLayout(1, 1, 1, [0]), gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
TILED = gl.NVMMASharedLayout(128, 16)
MMA2, MMA3 = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8]), gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])

@gluon.jit
def tile(dtype=gl.float16, shape=(64, 64), layout=TILED):
    return gl.allocate_shared_memory(dtype, shape, layout)

@gluon.jit
def operand(index, dtype=gl.float16, shape=(64, 64), k_width=2, parent=MMA2):
    return gl.zeros(shape, dtype, gl.DotOperandLayout(index, parent, k_width))

@gluon.jit
def described(h, block=(64, 64), layout=TILED):
    return tma.make_tensor_descriptor(h, [256, 256], [256, 1], block, layout)

@gluon.jit
def keep(p, value):
    gl.store(p, gl.sum(value))

@gluon.jit
def idle(p):
    gl.store(p, 1)

{top}

@gluon.jit
def kernel(p, h, q, n):
    i = gl.arange(0, 512, LINE)
    x = gl.load(p + i)
    grid = gl.full([32, 32], n, gl.float32, PLANE)
{body}
"""
SIGNATURE = {"p": "*fp32:16", "h": "*fp16:16", "q": "*i32:16", "n": "i32"}


def cases():
    for path in sorted((Path(__file__).parent / "mistakes").glob("*.txt")):
        for case in re.split(r"^== ", path.read_text(), flags=re.M)[1:]:
            head, _, text = case.partition("\n")
            name, words, target = re.fullmatch(r"(\S+): (.*?)(?: @(\w+))?", head).groups()
            yield pytest.param(text, words.split(", "), target or "sm_90", id=f"{path.stem}-{name}")


@pytest.mark.parametrize("text, words, target", list(cases()))
def test_mistake_is_explained_at_its_line(tmp_path, capfd, text, words, target):
    top, _, body = text.rpartition("--\n")
    source = PRELUDE.format(top=top, body=textwrap.indent(body, "    "))
    with pytest.raises(gluon.CompilationError) as caught:
        gluon.compile(load_source(tmp_path, source).kernel, signature=SIGNATURE, target=target)
    error = caught.value
    marked = [line.strip() for line in text.splitlines() if line.endswith("# <-")]
    assert marked and all(line in str(error) for line in marked), str(error)
    assert error.location.file.startswith(str(tmp_path))
    prose = re.sub(r"line \d+: `.*?`", "", f"{error.cause} {error.mend}").lower()
    assert all(word.lower() in prose for word in words), str(error)
    assert not re.search(r"AttributeError|AssertionError|KeyError|\b(tt|ttg|ttng|arith|scf)\.", error.cause), str(error)
    assert capfd.readouterr().err == ""
