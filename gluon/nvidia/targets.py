"""The NVIDIA chips that we compile for."""

from gluon.ir.backend import Target

_AMPERE = frozenset({"nvidia", "mma_v2", "async_copy", "mbarrier", "warp_specialize"})
_ADA = _AMPERE | {"fp8"}
_WITH_TMA = _ADA | {"tma", "descriptors", "mbarrier_tx", "stmatrix", "clusters", "pdl", "setmaxnreg"}
_HOPPER = _WITH_TMA | {"wgmma"}
_GEFORCE_BLACKWELL = _WITH_TMA | {"tma_gather", "f32x2"}
_BLACKWELL = _GEFORCE_BLACKWELL | {"tcgen05", "tma_scatter"}
_ELSEWHERE = {
    "fp8": "sm_89 or later",
    **dict.fromkeys(_WITH_TMA - _ADA, "sm_90 (Hopper) or later"),
    "fp8_fnuz": "an AMD GPU such as gfx942",
    "wgmma": "sm_90 (Hopper)",
    **dict.fromkeys(_GEFORCE_BLACKWELL - _WITH_TMA, "sm_100 (Blackwell) or later"),
    **dict.fromkeys(_BLACKWELL - _GEFORCE_BLACKWELL, "sm_100 or sm_103 (Blackwell)"),
    "tcgen05_int8": "sm_100",
}


def _target(number: int, shared_kib: int, features: frozenset[str]) -> Target:
    max_ctas = 16 if "clusters" in features else 1
    return Target(f"sm_{number}", "nvidia", 32, shared_kib << 10, features, max_ctas=max_ctas, elsewhere=_ELSEWHERE)


TARGETS = {
    target.name: target
    for target in (
        _target(80, 163, _AMPERE),
        _target(86, 99, _AMPERE),
        _target(87, 163, _AMPERE),
        _target(89, 99, _ADA),
        _target(90, 227, _HOPPER),
        _target(100, 227, _BLACKWELL | {"tcgen05_int8"}),
        _target(103, 227, _BLACKWELL),
        _target(120, 99, _GEFORCE_BLACKWELL),
        _target(121, 99, _GEFORCE_BLACKWELL),
    )
}


def architecture(target: Target) -> str:
    """The assembler's name for the chip. The "a" unlocks instructions that later chips need not keep."""
    return target.name + "a" * ("tma" in target.features)
