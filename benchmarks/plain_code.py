"""Compares our code for kernels without layouts with Triton's, and the CPU time to compile it. Needs torch and no GPU.

python benchmarks/plain_code.py [--targets sm_90,sm_100,gfx942,gfx950] [--dump FOLDER] [--others] [WORD ...]

A case passes if it has Triton's kinds of matrix instructions, and no spills where Triton has none. The exit status is
1 if any case fails. The counts of instructions and barriers are those of the main loop, or of a kernel without one.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import amd_code
import ml_dtypes  # noqa: F401  (gives NumPy the names of its dtypes)
import sass
from code_harness import Peer, array
from plain_cases import Array, Case, cases, load, warm_up

import gluon
from gluon_runtime import TensorDescriptor

TARGETS = "sm_90,sm_100,gfx942,gfx950"
REFUSED = {("gfx942", "mxfp4"), ("sm_100", "attention gradient 128")}  # Triton fails, or makes a kernel that traps
_MATRIX = r"\b(?:[HQI]G?MMA|DMMA|UTC\w*MMA)\b"


class Code(NamedTuple):
    text: str
    registers: int
    spills: int  # bytes
    instructions: int
    barriers: int
    matrix: frozenset[str]


def read_sass(cubin: bytes) -> Code:
    code = sass.instructions(cubin)
    loops = sass.innermost(code, _MATRIX) or sass.innermost(code, r"\bLDG")
    main = [code[at] for at in max(loops, key=len)] if loops else [text for text in code if text != "NOP"]
    barriers = sum("BAR.SYNC" in text for text in main)
    text = "".join(f"{16 * at:05x} {line}\n" for at, line in enumerate(code))
    return Code(text, *sass.resources(cubin), len(main), barriers, frozenset(re.findall(_MATRIX, text)))


def read(asm: Any) -> Code:
    if "cubin" in asm:
        return read_sass(asm["cubin"])
    code, barriers = amd_code.read(asm), amd_code.main_loop(asm["amdgcn"]).count("s_barrier")
    return Code(code.text, code.registers, code.scratch, code.instructions, barriers, frozenset(code.matrix))


def argument(value: Any, compiler: str) -> Any:
    if not isinstance(value, Array):
        return value
    if compiler == "gluon":
        base, describe = array(value.dtype, 16), TensorDescriptor
    else:
        import torch
        from triton.tools.tensor_descriptor import TensorDescriptor as describe

        base = torch.empty(16, dtype=getattr(torch, value.dtype))
    return describe(base, value.shape, (value.shape[1], 1), list(value.block)) if value.block else base


def compile_timed(module: Any, compiler: str, case: Case, target: str) -> tuple[Any, float]:
    """With the CPU time of the assemblers. AMD's shared memory takes fewer stages."""
    args = [argument(value, compiler) for value in case.args]
    options = {"num_stages": 3 if target.startswith("sm_") else 2} | case.options
    start = sum(os.times()[:4])
    compiled = getattr(module, case.kernel).warmup(*args, grid=case.grid, **options)
    return compiled, sum(os.times()[:4]) - start


def is_refused(target: str, name: str) -> bool:
    return (target, name) in REFUSED or (target.startswith("gfx") and "tf32x3" in name)


def faults(ours: Code, theirs: Code) -> list[str]:
    checks = {
        "spills": not ours.spills or theirs.spills,
        f"{sorted(ours.matrix)} for {sorted(theirs.matrix)}": ours.matrix == theirs.matrix,
    }
    return [fault for fault, holds in checks.items() if not holds]


def compare(name: str, case: Case, target: str, modules: dict[str, Any], dump: Path | None) -> tuple[bool, float]:
    kernels, times = zip(*(compile_timed(module, compiler, case, target) for compiler, module in modules.items()))
    ours, theirs = codes = [read(kernel.asm) for kernel in kernels]
    for compiler, kernel, code in zip(modules, kernels, codes) if dump else ():
        stem = "-".join(re.findall(r"\w+", f"{target} {name} {compiler}"))
        (dump / f"{stem}.s").write_text(code.text)
        (dump / f"{stem}.ttgir").write_text(kernel.asm["ttgir"])
    pairs = [*zip(ours[1:5], theirs[1:5]), [each.metadata.shared >> 10 for each in kernels]]
    columns = "".join(f"{a:7} /{b:5}" for a, b in [*pairs, [round(1e3 * seconds) for seconds in times]])
    print(f"{target:7}{name:40}{columns}   {'; '.join(faults(ours, theirs))}".rstrip(), flush=True)
    return not faults(ours, theirs), times[1] / times[0]


def compare_all(target: str, args: argparse.Namespace) -> list[tuple[bool, float]]:
    with tempfile.TemporaryDirectory() as folder, gluon.device(f"emu:{target}"):
        os.environ.update(GLUON_CACHE_DIR=f"{folder}/gluon", TRITON_CACHE_DIR=f"{folder}/triton")
        Peer(Path(folder), [])
        del os.environ["AMDGCN_USE_BUFFER_OPS"]
        modules = {compiler: load(compiler, args.others) for compiler in ("gluon", "triton")}
        for compiler, module in modules.items():
            compile_timed(module, compiler, warm_up(target), target)
        every = cases(target, args.words, args.others)
        chosen = {name: case for name, case in every.items() if not is_refused(target, name)}
        return [compare(name, case, target, modules, args.dump) for name, case in chosen.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose name has one of these")
    parser.add_argument("--others", action="store_true", help="the kernels of plain_others.py")
    parser.add_argument("--targets", default=TARGETS)
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="an existing folder for the code of both")
    args, failed = parser.parse_args(), 0
    titles = "registers", "spills", "main loop", "barriers", "shared KiB", "compile ms"
    print(f"{'ours / Triton':47}{''.join(f'{title:>14}' for title in titles)}", flush=True)
    for target in args.targets.split(","):
        with ProcessPoolExecutor(1) as worker:  # Triton keeps state from one target to the next
            passed, ratios = zip(*worker.submit(compare_all, target, args).result())
        mean = statistics.geometric_mean(ratios)
        print(f"{target}: {sum(passed)} of {len(passed)} pass, and compile {mean:.2f} times as fast", flush=True)
        failed += not all(passed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
