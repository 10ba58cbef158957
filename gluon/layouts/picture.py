"""Pictures of layouts: what each element's cell says, and its colour."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import prod
from typing import Any

from gluon.core import dtypes
from gluon.core.errors import CompilationError
from gluon.layouts import arguments, gf2, views
from gluon.layouts.access import BANK_BYTES
from gluon.layouts.banks import bank_use
from gluon.layouts.base import DistributedLayout, Layout, SharedLayout, equivalent, padded_offset
from gluon.layouts.cost import conversion_cost
from gluon.layouts.hardware import bank_count
from gluon.layouts.linear import LinearLayout, Shape, flatten, unflatten
from gluon.layouts.render import Cell, Panel, Picture
from gluon.layouts.tensor_memory import BaseTensorMemoryLayout

MAX_ELEMENTS = 1 << 16
_LINE = 32  # elements in each row of the picture of a rank-1 tile
_GOLDEN = 0.381966  # this step around the colour wheel keeps any few neighbours far apart


def _sources(linear: LinearLayout) -> list[dict[str, int]]:
    """For each flat index, the lowest value of each input that selects it."""
    basis, sizes = gf2.Basis(linear.columns), [linear.size(name) for name in reversed(linear.names)]
    recipes = gf2.span(basis.solve(unit) or 0 for unit in gf2.units(gf2.log2(prod(linear.shape))))
    return [dict(zip(reversed(linear.names), unflatten(recipe, sizes))) for recipe in recipes]


def _copies(linear: LinearLayout) -> str:
    """Says which threads hold copies."""
    basis, nouns = gf2.Basis(linear["register"]), {"lane": "lanes", "warp": "warps", "block": "CTAs"}
    kinds = [noun for name, noun in nouns.items() if not all([basis.add(base) for base in linear[name]])]
    count = 1 << len(gf2.kernel(linear.columns))
    return f" Each element has {count} holders, in different {' and '.join(kinds)}; the first is shown." * bool(kinds)


def _cta(linear: LinearLayout, source: dict[str, int]) -> str:
    return f"CTA {source['block']}, " if linear["block"] else ""


def _register_cells(layout: DistributedLayout, shape: Shape) -> tuple[str, list[Cell]]:
    linear = layout.linear(shape)
    linear = linear.replace(register=gf2.independent(linear["register"]))
    order = {index: number for number, index in enumerate(layout.registers(shape))}
    numbers = [order.get(index) for index in gf2.span(linear["register"])]
    cells = []
    for at in _sources(linear):
        warp, lane, register = at["warp"], at["lane"], numbers[at["register"]]
        thread, team = warp * linear.size("lane") + lane, at["block"] * linear.size("warp") + warp
        detail = f"{_cta(linear, at)}warp {warp}, lane {lane}, register {register}"
        cells.append(Cell(f"T{thread}:{register}", detail, f"{team}.{lane}", team * _GOLDEN, lane * 3 % 8 / 7))
    key = "Cells show thread:register. Each warp has a hue, and its lanes have shades."
    return key + _copies(linear), cells


def _shared_cells(layout: SharedLayout, shape: Shape, bitwidth: int, banks: int) -> tuple[str, list[Cell]]:
    linear, padding, cells = layout.linear(shape), layout.padding(shape), []
    for offset, at in zip(gf2.span(layout.offsets(shape)), _sources(linear)):
        offset = padded_offset(offset, padding)
        byte = offset * max(bitwidth // 8, 1)
        bank = byte // BANK_BYTES % banks
        detail = f"{_cta(linear, at)}offset {offset}, byte {byte}, bank {bank}"
        cells.append(Cell(str(offset), detail, str(bank), bank // 4 * 4 / banks, bank % 4 / 3))
    return f"Cells show offsets, in elements of {bitwidth} bits. Colours show banks.", cells


def _tensor_memory_cells(layout: BaseTensorMemoryLayout, shape: Shape, bitwidth: int) -> tuple[str, list[Cell]]:
    layout.check_bitwidth(bitwidth)
    linear, cells = layout.linear(shape), []
    for at in _sources(linear):
        row, (column, byte) = at["row"], divmod(at["col"] * bitwidth // 8, 4)
        detail = (
            f"{_cta(linear, at)}tensor-memory lane {row}, column {column}, byte {byte}, reached by warp {row // 32}"
        )
        cells.append(Cell(f"{row}:{column}", detail, str(row), row // 32 * _GOLDEN, column * 3 % 8 / 7))
    return f"Cells show lane:column, for elements of {bitwidth} bits. Hues show which warp reaches them.", cells


def _other_cells(linear: LinearLayout) -> tuple[str, list[Cell]]:
    """For a plug-in's own kind of memory."""
    cells = []
    for at in _sources(linear):
        values = [at[name] for name in linear.names]
        detail = ", ".join(f"{name} {value}" for name, value in zip(linear.names, values))
        cells.append(Cell(":".join(map(str, values)), detail, str(values[0]), values[0] * _GOLDEN, 0))
    return f"Cells show {':'.join(linear.names)}.", cells


def _panel(layout: Layout, shape: Shape, dtype: Any, target: Any) -> Panel:
    if isinstance(layout, DistributedLayout):
        key, cells = _register_cells(layout, shape)
    elif isinstance(layout, SharedLayout):
        key, cells = _shared_cells(layout, shape, arguments.bitwidth(dtype), bank_count(target))
    elif isinstance(layout, BaseTensorMemoryLayout):
        key, cells = _tensor_memory_cells(layout, shape, arguments.bitwidth(dtype))
    else:
        key, cells = _other_cells(layout.linear(shape))
    elements = [(at, cells[flatten(at, shape)]) for at in itertools.product(*map(range, shape))]
    width = shape[-1] if len(shape) > 1 else min(prod(shape), _LINE)
    rows = [elements[start : start + width] for start in range(0, len(elements), width)]
    return Panel(repr(layout), key, rows)


def _usual_dtype(layouts: Sequence[Layout]) -> Any:
    """The dtype that the layouts are made for, where they tell."""
    for layout in layouts:
        if isinstance(layout, SharedLayout) and (bits := getattr(layout, "element_bitwidth", None)):
            return dtypes.integer(bits) if bits == 8 else dtypes.DType(f"fp{bits}")
        if isinstance(layout, BaseTensorMemoryLayout):
            return {1: dtypes.float32, 2: dtypes.float16}.get(getattr(layout, "col_stride", 4), dtypes.int8)
    return dtypes.float32


def _relation(a: Layout, b: Layout, shape: Shape, dtype: Any, target: Any) -> str:
    if isinstance(a, DistributedLayout) and isinstance(b, DistributedLayout):
        return f"Converting {dtype}: {conversion_cost(a, b, shape, dtype, target)}."
    for registers, shared in ((a, b), (b, a)):
        if isinstance(registers, DistributedLayout) and isinstance(shared, SharedLayout):
            return f"Moving {dtype} has {bank_use(registers, shared, shape, dtype, target)}."
    return f"The layouts {'are' if equivalent(a, b, shape) else 'are not'} the same map."


def draw(layout: Layout, shape: Sequence[int], other: Layout | None, dtype: Any, target: Any, title: Any) -> Picture:
    layouts = [layout] if other is None else [layout, arguments.unwrap(other)]
    if not isinstance(layouts[-1], Layout):
        raise CompilationError(f"a layout can be compared with another layout, not with {other!r}")
    shape = tuple(arguments.integers(shape, "the shape"))
    if all(isinstance(each, (SharedLayout, BaseTensorMemoryLayout)) for each in layouts):
        shape = views.tile(layout, shape)  # all stages look alike
    for each in layouts:
        each.linear(shape)
    if prod(shape) > MAX_ELEMENTS:
        raise CompilationError(
            f"the shape {list(shape)} has too many elements to draw (the limit is {MAX_ELEMENTS})",
            "draw a smaller shape: the pattern repeats",
        )
    dtype = _usual_dtype(layouts) if dtype is None else arguments.unwrap(dtype)
    heading = " x ".join(map(str, shape)) + " tile" if title is None else str(title)
    verdict = _relation(layouts[0], layouts[1], shape, dtype, target) if other is not None else ""
    return Picture(heading, verdict, [_panel(each, shape, dtype, target) for each in layouts])
