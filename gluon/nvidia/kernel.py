"""One kernel from its finished TTGIR to a cubin."""

from __future__ import annotations

from functools import partial

import gluon.nvidia.lower  # noqa: F401
from gluon.codegen import kernel, pressure, toolchain
from gluon.codegen.unit import Unit
from gluon.codegen.values import TRUE, Reg, Tile
from gluon.core.errors import CompilationError, located
from gluon.ir.backend import Compiled, Observer, Target
from gluon.ir.declare import Trait
from gluon.ir.nodes import Module, Op
from gluon.ir.queries import LOOPS
from gluon.ir.types import DescriptorType, TensorType
from gluon.nvidia import binary, errata, toolkit
from gluon.nvidia.lower import partitions, tensor_memory
from gluon.nvidia.lower.asm import Asm
from gluon.nvidia.lower.emitter import NvidiaEmitter
from gluon.nvidia.ops.tensor_maps import TENSOR_MAP_BYTES
from gluon.nvidia.options import NvidiaOptions
from gluon.nvidia.plans.tma import tile_spec
from gluon.nvidia.plans.warps import WarpPlan, plan_warps
from gluon.nvidia.targets import architecture
from gluon.passes import Plan
from gluon_runtime.program import Program

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX_VERSION = "+ptx88"
_FLAGS = ("-nvptx-short-ptr=true",)  # shared addresses take 32 bits
_GLOBAL = Trait.READS_GLOBAL | Trait.WRITES_GLOBAL
_USUAL_NAMES = "ceil cos erf exp exp2 floor log log1p log2 pow rint round rsqrt sin sqrt tanh"
_USUAL_FUNCTIONS = frozenset(f"__nv_{name}f" for name in _USUAL_NAMES.split())  # of libdevice
_MANY_POINTERS = 32  # of one thread, in one loop

scratch_bytes = partial(kernel.scratch_bytes, NvidiaEmitter)


def _arguments(e: NvidiaEmitter) -> tuple[list[str], list[Tile]]:
    declared, tiles = [], []
    for number, value in enumerate(e.function.body.args):
        if isinstance(value.type, DescriptorType):
            parameter = Reg("ptr", f"%arg{number}")
            declared.append(f'ptr byval([{TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant" {parameter.name}')
            tiles.append([parameter])
            asm = Asm(e)
            asm.run_elected(TRUE, f"prefetch.tensormap [{asm(parameter)}]")
        else:
            parameter, tile = kernel.scalar_argument(e, value, number)
            declared.append(str(parameter))
            tiles.append(tile)
    return declared, tiles


def _entry_emitter(unit: Unit, warps: WarpPlan) -> NvidiaEmitter:
    if not unit.options.sanitize:
        return NvidiaEmitter(unit, unit.module.entry, warps)
    from gluon.nvidia.lower.sanitizer import NvidiaSanitizer  # few kernels need it

    return NvidiaSanitizer(unit, unit.module.entry, warps)


def _define_entry(e: NvidiaEmitter) -> str:
    declared, tiles = _arguments(e)
    tensor_memory.reserve(e)
    partitions.lower_kernel_body(e, tiles)
    e.leave()
    declared += map(str, e.unit.probes.parameters.values())
    if e.unit.global_scratch:
        declared.append(str(e.global_scratch))
    attributes = f'convergent nounwind "nvvm.reqntid"="{e.warps.total * 32}"'
    if e.warps.launch_registers:
        attributes += f' "nvvm.maxnreg"="{min(e.warps.launch_registers, 255)}"'
    head = f"define ptx_kernel void @{kernel.entry_name(e.function)}({', '.join(declared)})"
    return f"{head} {attributes} !dbg {e.subprogram} {{\n{e.body_text()}\n}}"


def _libdevice() -> str:
    if path := toolkit.libdevice():
        return path
    raise CompilationError("this kernel needs NVIDIA's libdevice, which is not installed", "pip install nvidia-nvvm")


def _advances_many_pointers(unit: Unit) -> bool:
    """Then loop strength reduction costs an addition for each, where a wide multiply-add would form the address."""

    def addresses(op: Op) -> int:
        tiles = (each for each in op.operands if isinstance(each.type, TensorType) and each.type.dtype.is_ptr())
        return sum((1 << len(each.type.linear["register"])) // unit.plan.vector_width(each) for each in tiles)

    loops = (op.regions[-1].ops for op in unit.module.walk() if op.kind in LOOPS)
    return any(sum(addresses(op) for op in body if op.kind.traits & _GLOBAL) >= _MANY_POINTERS for body in loops)


def _lives_by_occupancy(unit: Unit) -> bool:
    """Strength reduction may spend a register on each element of a tile, and no author has counted them here."""
    return unit.options.schedules and not any(op.kind.queue in ("wgmma", "tcgen05") for op in unit.module.walk())


def _generate_ptx(unit: Unit, text: str, is_ours: bool) -> toolchain.Product:
    given = dict(unit.options.extern_libs) if unit.libraries else {}
    is_ours = is_ours and not given
    if any(symbol.startswith("__nv_") for symbol in unit.libraries) and "libdevice" not in given:
        given["libdevice"] = _libdevice()
    name, cpu = kernel.entry_name(unit.module.entry), architecture(unit.target)
    libraries, needs = tuple(given.values()), tuple(sorted(unit.libraries))
    reduces = not (_advances_many_pointers(unit) or _lives_by_occupancy(unit))
    usual = _USUAL_FUNCTIONS if is_ours else frozenset()
    job = toolchain.Job(text, name, _TRIPLE, cpu, _PTX_VERSION, _FLAGS, libraries, needs, reduces, usual=usual)
    return (toolchain.run if is_ours else toolchain.run_apart)(job)


def _without_needless_spills(unit: Unit, warps: WarpPlan, ptx: str, cubin: binary.Cubin) -> tuple[str, binary.Cubin]:
    """Without a limit, ptxas may spill a few registers to reach a round number. An author would give it `maxnreg`."""
    if not (unit.options.schedules and cubin.spills and cubin.registers < warps.budget(None)) or ".maxnreg" in ptx:
        return ptx, cubin
    # On the same line, since the debug table counts lines.
    roomy = ptx.replace("\n.reqntid", f"\n.maxnreg {warps.budget(None)} .reqntid", 1)
    with binary.start_assembler(architecture(unit.target), unit.options.enable_fp_fusion) as assembler:
        return roomy, binary.assemble(assembler, roomy, unit.debug_table())


def compile_kernel(module: Module, plan: Plan, target: Target, options: NvidiaOptions, observe: Observer) -> Compiled:
    pressure.warn_of_huge_tiles(module)
    unit, warps = Unit(module, plan, target, options), plan_warps(module, target, options)
    unit.flags["nvvm-reflect-ftz"] = 1
    shared = partitions.task_word(plan.shared.size) + 4 if warps.dispatches else plan.shared.size
    starting = binary.start_assembler(architecture(target), options.enable_fp_fusion)
    with located(module.entry.location), starting as assembler:
        if shared > target.shared_bytes:
            raise CompilationError(
                "warp_specialize inside control flow needs 4 more bytes of shared memory than are left"
            )
        kernel.define_callees(NvidiaEmitter, unit)
        unit.definitions.append(_define_entry(e := _entry_emitter(unit, warps)))
        text, shared = unit.text(_TRIPLE), max(shared, e.own_shared_bytes)
        edited = observe("llir", text)
        product = _generate_ptx(unit, edited or text, is_ours=edited is None)
        ptx = errata.for_assembly(product.assembly)
        ptx = errata.without_wide_products(ptx) if options.schedules else ptx
        ptx, debug = observe("ptx", ptx) or ptx, unit.debug_table()
        ptx, cubin = _without_needless_spills(unit, warps, ptx, binary.assemble(assembler, ptx, debug))
        own = {"num_warps": warps.total, "cluster_size": options.cluster_size, "shared": shared}
        if reserved := e.tensor_memory.columns:
            own |= {"tmem_columns": reserved, "shared": max(shared, tensor_memory.ADDRESS_BYTES)}
        metadata = kernel.metadata(unit, tile_spec, n_regs=cubin.registers, n_spills=cubin.spills, **own)
    lines = binary.spilling_lines(cubin.code, ptx)
    spilled = pressure.report_registers(e, warps.budget, metadata, lines)
    asm = {"llir": product.llir, "ptx": ptx, "cubin": cubin.code}
    return Compiled(
        Program(metadata, cubin.code, ptx, debug, unit.probes.finished()), asm, unit.report, cubin.notes + spilled
    )
