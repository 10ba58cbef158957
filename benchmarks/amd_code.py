"""Compares our AMDGCN with Triton's from identical source. It needs Triton, and no GPU.

python benchmarks/amd_code.py [--targets gfx942,gfx950] [--dump FOLDER] [WORD ...]

A case passes if our code has no scratch, the same matrix instructions, accesses to memory that are as wide, and at most
1.05 times Triton's vector registers and its instructions in the main loop. The exit status is 1 if any case fails.
"""

import argparse
import importlib
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
from shared_source import for_triton

import gluon
import gluon.language as gl
from gluon.amd.targets import TARGETS
from gluon.layouts import Layout

HERE = Path(__file__).parent
SOURCES = [HERE / "amd_kernels.py", *sorted((HERE.parent / "examples").glob("amd_*.py"))]
BOUND = 1.05
SIZE = 8192
_ACCESS = re.compile(r"(?:buffer|global|flat)_(load|store)_|ds_(read|load|write|store)")
_SPLIT = re.compile(r"ds_\w+(2|2st64|2addr|2addr_stride64)_b")  # two accesses in one instruction


class Launch(NamedTuple):
    module: str
    kernel: str
    args: tuple[Any, ...]
    options: dict[str, Any]


# The cases


def array(dtype: Any, *shape: int) -> np.ndarray:
    """Aligned, and never touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 16, np.uint8)
    return raw[-raw.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


def own(kernel: str, *args: Any) -> Launch:
    return Launch("amd_kernels", kernel, args, {})


def example(name: str, kernel: str, *args: Any, **options: Any) -> Launch:
    """The launch that an example makes for these arguments."""
    module = importlib.import_module(name)
    with mock.patch.object(module, kernel, mock.MagicMock()) as recorder:
        module.launch(*args)
    call = recorder.__getitem__.return_value.call_args
    return Launch(name, kernel, call.args, call.kwargs | options)


def portable_cases(wave: int, fp8: Any) -> Iterator[tuple[str, Launch]]:
    half, brain, single = (array(dtype, 16) for dtype in ("float16", "bfloat16", "float32"))
    yield "add", own("add", single, single, single, SIZE, wave)
    yield "fp32 to bf16", own("convert", single, brain, SIZE, wave)
    yield "fp16 to fp8", own("convert", half, array(fp8, 16), SIZE, wave)
    yield "fp8 to fp16", own("convert", array(fp8, 16), half, SIZE, wave)
    yield "softmax", own("softmax", single, single, SIZE, 4096, wave)
    yield "layer norm", own("layer_norm", brain, brain, brain, 4096, wave)
    yield "running sum", own("running_sum", single, single, SIZE, wave)
    yield "transpose", own("transpose", half, half, SIZE, SIZE, wave)
    yield "column sums", own("column_sums", single, single, SIZE, SIZE, wave)


def matrix_cases(target: str, wave: int, fp8: Any) -> Iterator[tuple[str, Launch]]:
    half, single = array("float16", 16), array("float32", 16)
    layout = gl.mma_layout_for([128, 128], gl.float16, target)
    k_width = max(gl.k_width_for(layout, gl.float16), 8)
    yield "plain matmul", own("plain_matmul", half, half, single, SIZE, SIZE, layout, k_width, wave)
    if TARGETS[target].native_fp8:
        x, narrow = array(fp8, 16), gl.mma_layout_for([128, 128], gl.int8, target)
        yield "plain fp8 matmul", own("plain_matmul", x, x, single, SIZE, SIZE, narrow, 16 if wave == 64 else 8, wave)
    if widths := TARGETS[target].copy_bytes:
        yield "ring matmul", own("ring_matmul", half, half, single, SIZE, SIZE, layout, widths[0] // 2, wave)
    if target == "gfx1250":
        yield "TDM matmul", own("tdm_matmul", half, half, single, SIZE, SIZE, SIZE, layout)


def example_cases(target: str) -> Iterator[tuple[str, Launch]]:
    x = array("float16", SIZE, SIZE)
    yield "amd_matmul", example("amd_matmul", "matmul_kernel", x, x, x)
    yield "amd_matmul, B transposed", example("amd_matmul", "matmul_kernel", x, x.T, x, True)
    for size, causal in ((64, False), (128, True)):
        q = array("float16", 2, 16, SIZE, size)
        name = f"amd_attention, {size}" + ", causal" * causal
        yield name, example("amd_attention", "attention_kernel", q, q, q, q, None, causal, 0.1)
    if target in ("gfx950", "gfx1250"):
        side = array("uint8", SIZE, SIZE // 2), array("uint8", SIZE, SIZE // 32)
        yield "amd_mxfp4_matmul", example("amd_mxfp4_matmul", "mxfp4_kernel", *side, *side, x)


def cases(target: str) -> list[tuple[str, Launch]]:
    wave, fp8 = TARGETS[target].warp_size, ml_dtypes.float8_e4m3fnuz if target == "gfx942" else ml_dtypes.float8_e4m3fn
    return [*portable_cases(wave, fp8), *matrix_cases(target, wave, fp8), *example_cases(target)]


# The compilers


def compile_ours(launch: Launch, target: str) -> str:
    kernel = getattr(importlib.import_module(launch.module), launch.kernel)
    return kernel.warmup(*launch.args, **launch.options).asm["amdgcn"]


class Peer:
    """Triton, with the kernels' files rewritten for it. It stands in for Triton's driver, which wants a GPU."""

    def __init__(self, folder: Path) -> None:
        os.environ["AMDGCN_USE_BUFFER_OPS"] = "0"  # or it imports torch; Gluon's code does not depend on it
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder))
        import triton
        from triton.experimental.gluon import language

        for path in SOURCES:
            source = for_triton(path.read_text()).replace("from amd_matmul ", "from peer_amd_matmul ")
            (folder / f"peer_{path.name}").write_text(source)
        sys.path.append(str(folder))
        self.triton, self.names, self.target = triton, vars(language) | vars(language.amd), ""
        triton.runtime.driver.set_active(self)

    def get_current_target(self) -> Any:
        return self.triton.backends.compiler.GPUTarget("hip", self.target, TARGETS[self.target].warp_size)

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0

    def translated(self, value: Any) -> Any:
        if isinstance(value, Layout):
            return eval(repr(value), self.names)
        if isinstance(value, np.ndarray):
            return self.triton.MockTensor(value.dtype.name)
        if isinstance(value, tuple):
            return tuple(map(self.translated, value))
        if is_dataclass(value):
            return type(value)(*map(self.translated, vars(value).values()))
        return value

    def compile(self, launch: Launch, target: str) -> str:
        self.target, kernel = target, getattr(importlib.import_module(f"peer_{launch.module}"), launch.kernel)
        return kernel.warmup(*self.translated(launch.args), grid=(1,), **launch.options).asm["amdgcn"]


# Reading assembly


def main_loop(assembly: str) -> list[str]:
    """The opcodes of the outermost loop with the most matrix instructions, or of all the code if there is no loop.

    Of several such loops the shortest counts, since the others handle the edges.
    """
    loops: dict[str, list[str]] = {}
    everything, loop = [], None
    for line in assembly.partition(".Lfunc_end")[0].splitlines():
        if start := re.match(r"\.L(BB\w+):|; %bb\.(\d+):", line):
            block, loop = start[1], None
        if found := re.search(r"; +(?:in Loop: Header=(\w+) Depth=1|Parent Loop (\w+) Depth=1|=>This .*Header)", line):
            loop = found[1] or found[2] or block
        if opcode := re.match(r"\s+([a-z]\w+)", line):
            everything.append(opcode[1])
            if loop:
                loops.setdefault(loop, []).append(opcode[1])
    if any(map(matrix_instructions, loops.values())):
        return min(loops.values(), key=lambda code: (-matrix_instructions(code).total(), len(code)))
    longest = max(loops.values(), key=len, default=[])
    return longest if any(map(_ACCESS.match, longest)) else everything


def matrix_instructions(opcodes: list[str]) -> Counter[str]:
    return Counter(opcode for opcode in opcodes if opcode.startswith(("v_mfma", "v_wmma")))


@dataclass(frozen=True)
class Code:
    registers: int
    scratch: int
    instructions: int
    matrix: Counter[str]
    accesses: Counter[str]  # by direction and memory. Both move the same bytes, so fewer means wider

    @staticmethod
    def of(assembly: str) -> "Code":
        fields = "vgpr_count", "private_segment_fixed_size"
        registers, scratch = (int(re.findall(rf"\.{name}:\s*(\d+)", assembly)[0]) for name in fields)
        loop, accesses = main_loop(assembly), Counter()
        for opcode in loop:
            if found := _ACCESS.match(opcode):
                kind = f"global {found[1]}s" if found[1] else "LDS reads" if found[2][0] in "rl" else "LDS writes"
                accesses[kind] += 1
        return Code(registers, scratch, len(loop), matrix_instructions(loop), accesses)


def faults(ours: Code, theirs: Code) -> list[str]:
    checks = {
        f"{ours.scratch} bytes of scratch": not ours.scratch,
        "registers": ours.registers <= BOUND * theirs.registers,
        "instructions": ours.instructions <= BOUND * theirs.instructions,
        f"{dict(ours.matrix)} for {dict(theirs.matrix)}": ours.matrix == theirs.matrix,
    }
    for kind, count in ours.accesses.items():
        checks[f"{count} {kind} for {theirs.accesses[kind]}"] = count <= theirs.accesses[kind]
    return [fault for fault, holds in checks.items() if not holds]


def compare(name: str, target: str, launch: Launch, peer: Peer, dump: Path | None) -> tuple[Code, Code]:
    compilers: dict[str, Callable[[Launch, str], str]] = {"gluon": compile_ours, "triton": peer.compile}
    texts = {compiler: run(launch, target) for compiler, run in compilers.items()}
    for compiler, text in texts.items() if dump else ():
        (dump / ("-".join(re.findall(r"\w+", f"{target} {name} {compiler}")) + ".s")).write_text(text)
    ours, theirs = map(Code.of, texts.values())
    columns = (f"{getattr(ours, x):5} /{getattr(theirs, x):5}" for x in ("registers", "instructions", "scratch"))
    print(f"{target:9}{name:28}{'   '.join(columns)}   {'; '.join(faults(ours, theirs))}".rstrip(), flush=True)
    return ours, theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose name has one of these")
    parser.add_argument("--targets", default=",".join(TARGETS))
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="an existing folder for the assembly of both")
    args, results = parser.parse_args(), []
    sys.path.append(str(SOURCES[-1].parent))
    print(f"{'ours / Triton':37}{'VGPRs':>12}{'main loop':>15}{'scratch':>15}")
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(Path(folder))
        for target in args.targets.split(","):
            with gluon.device(f"emu:{target}"):
                chosen = [case for case in cases(target) if any(word in case[0] for word in args.words or [""])]
                results += [compare(name, target, launch, peer, args.dump) for name, launch in chosen]
    for measure in ("registers", "instructions"):
        ratios = [getattr(ours, measure) / getattr(theirs, measure) for ours, theirs in results]
        print(f"{measure}: geometric mean {np.exp(np.log(ratios).mean()):.2f} of Triton's, at most {max(ratios):.2f}")
    failed = sum(bool(faults(*pair)) for pair in results)
    print(f"{len(results) - failed} of {len(results)} cases are within the bounds")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
