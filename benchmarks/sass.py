"""Reading the machine code in a cubin, with the disassembler that comes with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path

from loops import find_loops

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;")


def _cuobjdump(cubin: bytes, option: str) -> str:
    import triton

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        environment = {"PATH": str(tool.parent)}  # it runs nvdisasm
        return subprocess.run([tool, option, path], check=True, capture_output=True, text=True, env=environment).stdout


def resources(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes of stack."""
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump(cubin, "-res-usage")).groups()
    return int(registers), int(stack)


def instructions(cubin: bytes) -> list[str]:
    """Each takes 16 bytes."""
    return [text for _, text in _INSTRUCTION.findall(_cuobjdump(cubin, "-sass"))]


def _successors(code: list[str]) -> list[list[int]]:
    """The targets of an indirect branch are taken to be the instructions that no earlier one leads to."""
    found = []
    for at, text in enumerate(code):
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text)
        stops = re.match(r"(BRA(\.U)? 0x|EXIT|BRXU? |BPT|RET)", text) or at == len(code) - 1
        found.append([int(jump[1], 16) // 16] if jump else [])
        found[-1] += [] if stops else [at + 1]
    orphans = sorted(set(range(1, len(code))) - {to for at, after in enumerate(found) for to in after if to > at})
    return [after + orphans * bool(re.search(r"\bBRXU?\b", text)) for after, text in zip(found, code)]


def innermost(code: list[str], pattern: str) -> list[set[int]]:
    """The loops that have an instruction like `pattern`, and no inner loop that has one."""
    marked = {at for at, text in enumerate(code) if re.search(pattern, text)}
    chosen = [loop for loop in find_loops(_successors(code)) if loop & marked]
    return [loop for loop in chosen if not any(other < loop for other in chosen)]
