"""One kernel from its finished TTGIR to a code object."""

from __future__ import annotations

import re
from functools import partial

from gluon.amd import binary
from gluon.amd.lower.emitter import AmdEmitter
from gluon.amd.lower.partitions import lower_kernel_body, task_word
from gluon.amd.options import AmdOptions
from gluon.amd.targets import AmdTarget
from gluon.codegen import kernel, pressure
from gluon.codegen.function import quoted
from gluon.codegen.unit import Unit
from gluon.codegen.values import GLOBAL, TRUE, Reg, Tile, i32
from gluon.core.errors import CompilationError, located
from gluon.ir.backend import Compiled, Observer
from gluon.ir.nodes import Module
from gluon.ir.types import DescriptorType
from gluon.passes import Plan
from gluon_runtime.program import Program, TileSpec

_OVERFLOW_MODE = 1473  # hwreg(MODE, 23, 1), which the manuals call FP16_OVFL

scratch_bytes = partial(kernel.scratch_bytes, AmdEmitter)


def _arguments(e: AmdEmitter) -> tuple[list[Reg], list[Tile]]:
    """A descriptor arrives as its base, and the arguments after it are its extents and strides."""
    values, declared, tiles = e.function.body.args, [], []
    tile: Tile
    for number, value in enumerate(values):
        if isinstance(value.type, DescriptorType):
            parameter, tile = Reg(GLOBAL, f"%arg{number}"), []
        else:
            parameter, tile = kernel.scalar_argument(e, value, number)
        declared.append(parameter)
        tiles.append(tile)
    for number, value in enumerate(values):
        if isinstance(value.type, DescriptorType):
            fields = tiles[number + 1 :][: 2 * value.type.rank]
            tiles[number] = [declared[number], *(tile[0] for tile in fields), TRUE]
    return declared, tiles


def _attributes(e: AmdEmitter, options: AmdOptions) -> str:
    attributes = {
        "amdgpu-flat-work-group-size": f"1,{e.total_warps * e.target.warp_size}",
        "denormal-fp-math-f32": "preserve-sign" if options.allow_flush_denorm else "ieee",
        "uniform-work-group-size": "true",
    }
    if waves := min(options.waves_per_eu, e.target.max_waves_per_eu):
        attributes["amdgpu-waves-per-eu"] = f"{waves},{waves}"
    if "memory-bound-attention" in options.schedule_hints:
        attributes["amdgpu-sched-strategy"] = "iterative-ilp"
    if e.site.num_ctas > 1:
        attributes["amdgpu-cluster-dims"] = f"{e.site.num_ctas},1,1"
    attributes.update(options.llvm_fn_attrs)
    return " ".join(
        f"{quoted(name)}={quoted(value)}" if value or not name.isalnum() else name for name, value in attributes.items()
    )


def _entry_emitter(unit: Unit) -> AmdEmitter:
    if not unit.options.sanitize:
        return AmdEmitter(unit, unit.module.entry)
    from gluon.amd.lower.sanitizer import AmdSanitizer  # few kernels need it

    return AmdSanitizer(unit, unit.module.entry)


def _define_entry(e: AmdEmitter, options: AmdOptions) -> str:
    if e.saturates_fp8:
        e.perform("s.setreg", i32(_OVERFLOW_MODE), i32(1))
    declared, tiles = _arguments(e)
    lower_kernel_body(e, tiles)
    e.leave()
    declared += e.unit.probes.parameters.values()
    # `inreg` preloads them into scalar registers. See workarounds.PRELOADING_FAILS.
    preloaded = "" if "gfx1250_errata" in e.target.features else " inreg"
    parameters = ", ".join(f"{each.type}{preloaded} {each.name}" for each in declared)
    head = f"define amdgpu_kernel void @{kernel.entry_name(e.function)}({parameters})"
    return f"{head} nounwind {_attributes(e, options)} !dbg {e.subprogram} {{\n{e.body_text()}\n}}"


def _count(assembly: str, field: str) -> int:
    found = re.search(rf"^\s*\.{field}:\s*(\d+)", assembly, re.MULTILINE)
    return int(found[1]) if found else 0


def _budget(target: AmdTarget, warps: int, options: AmdOptions) -> int:
    """The vector registers of a lane. All partitions have the same."""
    unit, is_rdna = target.multiprocessor, "rdna_buffers" in target.features
    if unit is None:
        return target.max_registers
    schedulers = unit.schedulers * (2 if is_rdna and options.wgp_cu_mode != "cu" else 1)
    waves = max(-(-warps // schedulers), min(options.waves_per_eu, target.max_waves_per_eu))
    share = unit.registers // waves // unit.register_step * unit.register_step
    return min(share, target.max_registers)


def compile_kernel(module: Module, plan: Plan, target: AmdTarget, options: AmdOptions, observe: Observer) -> Compiled:
    pressure.warn_of_huge_tiles(module)
    unit = Unit(module, plan, target, options)
    unit.flags["amdhsa_code_object_version"] = 500
    with located(module.entry.location):
        kernel.define_callees(AmdEmitter, unit)
        unit.definitions.append(_define_entry(e := _entry_emitter(unit), options))
        if unit.libraries:
            binary.define_library_settings(unit, target, options)
        built = binary.build(unit, kernel.entry_name(module.entry), target, options, observe)
        registers, scratch = (_count(built.assembly, name) for name in ("vgpr_count", "private_segment_fixed_size"))
        own = {"n_regs": registers, "n_spills": scratch // 4, "num_warps": e.total_warps}
        own["shared"] = max(task_word(plan.shared.size) + 4 if e.tasks else plan.shared.size, e.own_shared_bytes)
        if own["shared"] > target.shared_bytes:
            raise CompilationError("the buffers fill all of shared memory, but warp_specialize needs 4 bytes of it")
        metadata = kernel.metadata(unit, lambda type: TileSpec(type.shape, type.shape), **own)
    lines = binary.spilling_lines(built.assembly)
    spilled = pressure.report_registers(e, lambda _: _budget(target, e.total_warps, options), metadata, lines)
    asm = {"llir": built.llir, "amdgcn": built.assembly, "hsaco": built.code}
    return Compiled(
        Program(metadata, built.code, built.llir, unit.debug_table(), unit.probes.finished()), asm, unit.report, spilled
    )
