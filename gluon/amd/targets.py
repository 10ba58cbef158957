"""The AMD chips that we compile for."""

import os
import re
from dataclasses import dataclass

from gluon.core.dtypes import DType
from gluon.core.target import Multiprocessor, Target


@dataclass(frozen=True)
class AmdTarget(Target):
    isa_version: int = 0  # as the device libraries number it
    native_fp8: tuple[str, ...] = ()  # the dtypes that its instructions call "fp8" and "bf8"
    copy_bytes: tuple[int, ...] = ()  # what a lane can move to LDS in one instruction, widest first
    max_waves_per_eu: int = 16
    max_registers: int = (
        256  # of a lane. An instruction names 256; CDNA has accumulators too, and gfx1250 a mode for more
    )

    @property
    def generation(self) -> int:
        """9 for gfx942, and 11 for gfx1151."""
        return self.isa_version // 1000

    def fp8_name(self, dtype: DType) -> str | None:
        """What the chip's instructions call the dtype, if they take it."""
        return dict(zip(self.native_fp8, ("fp8", "bf8"))).get(dtype.name)


_EVERY = frozenset({"amd", "fp8", "fp8_fnuz"})  # fp8 converts in software where it must
_CDNA1 = _EVERY | {"mfma", "async_copy", "buffer_to_lds"}
_CDNA2 = _CDNA1 | {"f32x2", "float_atomics", "l2_write_back"}
_CDNA3 = _CDNA2 | {"streaming_cache", "fp8_overflow_mode"}
_CDNA4 = _CDNA3 | {"mfma_scaled", "scaled_convert", "lds_transpose", "permlane_swap", "bf16_atomics", "bf16_convert"}
_CDNA4 |= {"scaled_downcast", "bitop3", "nan_minmax"}
_RDNA2 = _EVERY | {"rdna_buffers"}
_RDNA3 = _RDNA2 | {"wmma", "true16"}
_GFX12 = _EVERY | {"wmma", "architected_sgprs", "bf16_atomics", "nan_minmax"}
_RDNA4 = _GFX12 | {"rdna_buffers"}
_GFX1250 = _GFX12 | {"wmma_scaled", "async_copy", "descriptors", "tdm", "lds_transpose", "f32x2", "bf16_convert"}
_GFX1250 |= {"bitop3", "half_fp8_convert", "scaled_downcast", "warp_specialize", "gfx1250_errata"}
_CDNA = "a CDNA chip (gfx908, gfx90a, gfx942 or gfx950)"
_ELSEWHERE = {
    **dict.fromkeys(("mfma", "buffer_to_lds"), _CDNA),
    "mfma_scaled": "gfx950",
    "bf16_atomics": "gfx950, gfx1200, gfx1201 or gfx1250",
    "wmma": "a gfx11 or gfx12 chip, such as gfx1100, gfx1200 or gfx1250",
    "async_copy": f"{_CDNA} or gfx1250",
    **dict.fromkeys(("wmma_scaled", "tdm"), "gfx1250"),
    "scaled_downcast": "gfx950 or gfx1250",
    "descriptors": "gfx1250, or an NVIDIA GPU from sm_90 on",
    "warp_specialize": "gfx1250 or an NVIDIA GPU; on CDNA, gl.amd.warp_pipeline_stage overlaps memory and products",
}
_OCP, _FNUZ = ("fp8e4nv", "fp8e5"), ("fp8e4b8", "fp8e5b16")

_CDNA_UNIT = Multiprocessor(32, 32, 64 << 10)
_CDNA1_UNIT = Multiprocessor(40, 40, 64 << 10, registers=256, register_step=4)  # and as many accumulator registers
_RDNA_UNIT = Multiprocessor(32, 16, 64 << 10, schedulers=2, registers=1536, register_step=24)
_SMALL_RDNA_UNIT = _RDNA_UNIT._replace(registers=1024, register_step=16)
_GFX1250_UNIT = Multiprocessor(64, 32, 320 << 10, registers=1024, register_step=16)

# name, compute unit, banks, features, matrix version, ISA version, native fp8, bytes of a copy to LDS
_ROWS = (
    ("gfx908", _CDNA1_UNIT, 32, _CDNA1, 1, 9008, (), (4,)),
    ("gfx90a", _CDNA_UNIT, 32, _CDNA2, 2, 9010, (), (4,)),
    ("gfx942", _CDNA_UNIT, 32, _CDNA3, 3, 9402, _FNUZ, (4,)),
    ("gfx950", _CDNA_UNIT._replace(shared=160 << 10), 64, _CDNA4, 4, 9500, _OCP, (16, 4)),
    ("gfx1030", _SMALL_RDNA_UNIT, 32, _RDNA2, 0, 10300, (), ()),
    ("gfx1100", _RDNA_UNIT, 32, _RDNA3, 1, 11000, (), ()),
    ("gfx1101", _RDNA_UNIT, 32, _RDNA3, 1, 11001, (), ()),
    ("gfx1102", _SMALL_RDNA_UNIT, 32, _RDNA3, 1, 11002, (), ()),
    ("gfx1150", _SMALL_RDNA_UNIT, 32, _RDNA3, 1, 11500, (), ()),
    ("gfx1151", _RDNA_UNIT, 32, _RDNA3, 1, 11501, (), ()),
    ("gfx1200", _RDNA_UNIT, 32, _RDNA4, 2, 12000, _OCP, ()),
    ("gfx1201", _RDNA_UNIT, 32, _RDNA4, 2, 12001, _OCP, ()),
    ("gfx1250", _GFX1250_UNIT, 64, _GFX1250, 3, 12500, _OCP, (16, 8, 4)),
)

TARGETS = {
    name: AmdTarget(
        name,
        "amd",
        64 if "mfma" in features else 32,
        unit.shared,
        features,
        banks,
        specializes_on_range=True,
        max_ctas=16 if "tdm" in features else 1,
        elsewhere=_ELSEWHERE,
        matrix_version=version,
        multiprocessor=unit,
        stages=2,
        isa_version=isa,
        native_fp8=fp8,
        copy_bytes=copies,
        max_waves_per_eu=unit.warps // unit.schedulers,
        max_registers=256 if "rdna_buffers" in features else unit.registers,
    )
    for name, unit, banks, features, version, isa, fp8, copies in _ROWS
}


def relative(name: str) -> Target | None:
    """The chip of the same generation whose name starts most alike."""
    if not re.fullmatch(r"gfx(9\w\w|1[0-2]\w\w)", name):
        return None
    family = [target for known, target in TARGETS.items() if known[:-2] == name[:-2]]
    return max(family, key=lambda target: len(os.path.commonprefix([target.name, name])), default=None)


def how_to_substitute(name: str) -> str:
    """Chips whose names differ only in the last digit run the same code. gfx90x are the exception."""
    known = relative(name)
    if not isinstance(known, AmdTarget) or known.name[:-1] != name[:-1] or name.startswith("gfx90"):
        return ""
    version = f"{known.generation}.{known.isa_version // 100 % 10}.{known.isa_version % 100}"
    return f'name {known.name} in its place: target="{known.name}", or HSA_OVERRIDE_GFX_VERSION={version} for the card'
