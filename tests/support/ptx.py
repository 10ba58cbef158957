"""Kernels written in PTX, for tests of the emulator that owe nothing to the compiler."""

import numpy as np

from gluon_runtime import Kernel, device
from gluon_runtime.program import Metadata, Param, Program

# A body finds its arrays in %a0, %a1, ..., and these as well. %own is the shared word of the thread.
_PRELUDE = """
    .reg .pred %p<9>, %first; .reg .b16 %h<9>; .reg .b32 %r<40>, %t, %warp, %cta, %smem, %own; .reg .b64 %d<9>, %a<9>;
    mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; mov.u32 %cta, %ctaid.x; setp.eq.u32 %first, %t, 0;
    mov.u32 %smem, smem; mad.lo.u32 %own, %t, 4, %smem;
"""


def program(body, arrays, *, warps=4, shared=4096, cluster=1, top="", directives="", debug=None, target="sm_90"):
    params = ", ".join(f".param .u64 p{i}" for i in range(arrays))
    loads = " ".join(f"ld.param.u64 %a{i}, [p{i}];" for i in range(arrays))
    code = (
        f".version 8.7\n.target {target}a\n.address_size 64\n.extern .shared .align 1024 .b8 smem[];\n{top}\n"
        f".visible .entry test({params}) {directives}\n{{{_PRELUDE}{loads}\n{body}\nret;\n}}\n"
    )
    pointers = tuple(Param(f"a{i}", "pointer", "u8") for i in range(arrays))
    metadata = Metadata("test", target, pointers, warps, cluster_size=cluster, shared=shared)
    return Program(metadata, code.encode() + b"\0", code, debug)  # the driver also takes PTX for a binary


def run(body, *arrays, grid=1, on=None, **options):
    built = program(body, len(arrays), **options)
    with device(on or f"emu:{built.metadata.target}"):
        Kernel(built)[(grid,)](*(array.reshape(-1).view(np.uint8) for array in arrays))


def store(register, array=0, kind="b32"):
    """Code that stores a register to the thread's element of an array."""
    return f"mad.wide.u32 %d8, %t, {int(kind[1:]) // 8}, %a{array}; st.global.{kind} [%d8], {register};"


def wait(barrier, parity):
    attempt = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; again: {attempt} @!done bra again; }}"


def elementwise(text, result, *operands, on=None):
    """Run `text` on whole warps of values. In it, $0 is the result, of dtype `result`, and $1, $2, ... the operands."""
    out = np.zeros(len(operands[0]), result)
    arrays, names = (out, *operands), []
    for index, array in enumerate(arrays):
        names.append("%p" if array.dtype == bool else {1: "%h", 2: "%h", 4: "%r", 8: "%d"}[array.itemsize])
        names[-1] += str(index)
        text = text.replace(f"${index}", names[-1])
    lines = ["mad.lo.u32 %t, %cta, 32, %t;"]
    for index, array in list(enumerate(arrays))[1:]:
        target = "%h8" if array.dtype == bool else names[index]
        lines.append(
            f"mad.wide.u32 %d8, %t, {array.itemsize}, %a{index}; ld.global.b{8 * array.itemsize} {target}, [%d8];"
        )
        lines.append(f"setp.ne.b16 {names[index]}, %h8, 0;" * (array.dtype == bool))
    lines.append(text + ";" + "selp.b16 %h0, 1, 0, %p0;" * (out.dtype == bool))
    lines.append(store(names[0].replace("%p", "%h"), 0, f"b{8 * out.itemsize}"))
    run("\n".join(lines), *arrays, grid=len(out) // 32, warps=1, on=on)
    return out
