"""Which products keep an A that their loop does not change, such as attention's queries, in registers.

That spares shared memory a quarter of its traffic in such a loop, and leaves the A's buffer to the rings.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.nodes import Function, Op, Value
from gluon.ir.products import Product, registers_for

_FEWEST, _MOST = 96, 208  # registers for tiles. With fewer, any more would leave a multiprocessor a CTA less


def _registers(dots: Sequence[Op], lefts: Iterable[Value], site: Site) -> int:
    results = {dot.result for dot in dots}
    return registers_for([*lefts, *(dot.result for dot in dots if dot["acc"] not in results)], site)


def held_operands(function: Function, products: Mapping[Op, Product], site: Site) -> set[Op]:
    found = set()
    for loop in (op for op in function.body.walk() if op.kind is ops.for_ and site.num_warps <= 8):
        body = loop.regions[0]
        dots = [op for op in body.ops if op in products and products[op].takes_rows]
        own = {*body.args, *(result for op in body.ops for result in op.results)}
        held = [dot for dot in dots if dot["a"] not in own]
        working = _registers(dots, (dot["a"] for dot in dots if dot not in held), site)
        if held and _FEWEST <= working <= _MOST - registers_for({dot["a"] for dot in held}, site):
            found.update(held)
    return found
