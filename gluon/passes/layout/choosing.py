"""Gives a kernel without layouts those that `webs.py` decides on, and the conversions between them."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from math import prod

from gluon.core.errors import CompilationError, located
from gluon.ir import ops
from gluon.ir.backend import Backend, Options, Site
from gluon.ir.builder import Builder
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Function, Module, Op, Value, clone_op
from gluon.ir.products import Product
from gluon.ir.queries import CONTROL
from gluon.ir.rewrite import Rewriter, make
from gluon.ir.tags import CHOICE
from gluon.ir.types import SharedType, TensorType
from gluon.ir.verify import function_site, region_site, verify_op
from gluon.layouts import BlockedLayout, arguments
from gluon.layouts.base import DistributedLayout
from gluon.layouts.choose import coalesced_layout
from gluon.layouts.ragged import is_ragged
from gluon.passes.cleanup.dead_code import sweep_dead
from gluon.passes.cleanup.inline import inline_calls
from gluon.passes.cleanup.promises import apply_promises
from gluon.passes.layout import idioms, packs, revisits
from gluon.passes.layout.auto_layouts import is_open
from gluon.passes.layout.costs import is_access, plain_layout
from gluon.passes.layout.forwarding import permuted, permuted_type
from gluon.passes.layout.invariants import held_operands
from gluon.passes.layout.webs import COPIES, Webs, find_cheap, is_link, open_among, passed
from gluon.passes.stages.selection import Selection, is_scheduled, stages_of


def choose(module: Module, backend: Backend, options: Options) -> None:
    for function in module.functions.values():  # only the entry function has shared memory for conversions
        function.noinline &= not any(open_among(op.results) for op in function.body.walk())
    inline_calls(module, backend.target)
    apply_promises(module, backend.target)
    function, site = module.entry, function_site(module, module.entry, backend.target)
    if options.enable_fp_fusion:
        idioms.accumulate_in_products(function.body)
    idioms.carry_scalars(function.body)
    sweep_dead(function.body)
    cheap = find_cheap(function)
    _add_ports(function, cheap)
    webs = Webs(function, site, cheap, _staged_loads(function, site, options))
    webs.decide(partial(_product, backend, options))
    revisits.unify(function, webs)
    _Placer(webs, held_operands(function, webs.products, site)).run(function.body, site)
    packs.regroup(function, site, webs.open)


def _staged_loads(function: Function, site: Site, options: Options) -> set[Op]:
    """Those that will be started iterations ahead, so that their tiles can be read from shared memory."""
    loops = [op for op in function.body.walk() if op.kind is ops.for_ and stages_of(op, options, site.target) > 1]
    if not loops or is_scheduled(function):
        return set()
    selection = Selection(function)
    return {load for loop in loops for load in selection.loads(loop)[0]}


def _product(backend: Backend, options: Options, dot: Op, site: Site, chained: bool) -> Product:
    """A matrix instruction if one takes these shapes and dtypes, and otherwise multiply-adds."""
    if product := backend.product(dot, site, options, chained):
        with suppress(CompilationError):  # an extent that is not a power of two may not divide among the lanes
            product.acc.linear(dot.result.type.shape)
            return product
    *others, n = shape = dot.result.type.shape
    if not is_ragged(shape):  # a thread holds all of K for its rows and columns, so it should have few of each
        n = min(n, max(32, 4 * site.num_warps * site.target.warp_size // prod(others)))
    layout = coalesced_layout([*others, n], arguments.row_major(len(shape)), 4, site.target, site.num_warps)
    if not isinstance(layout, BlockedLayout):
        raise CompilationError(
            f"the threads cannot evenly divide a product of the shape {list(shape)}",
            "round M or N up to a power of two",
        )
    return Product("multiply-adds", layout)


def _add_ports(function: Function, cheap: set[Value]) -> None:
    """Puts a copy before each use that no result stands for. So the use has a web, and room for a conversion."""
    rewriter = Rewriter()
    for op in rewriter.walk(function.body):
        hands_on = op.kind in CONTROL or op.kind.traits & (Trait.TERMINATOR | Trait.FORWARDS)
        follows_result = op.kind.traits & Trait.SAME_RESULTS and op.results
        if follows_result or is_access(op) or op.kind in (ops.dot, *COPIES) or not cheap.isdisjoint(op.results):
            continue
        for index, operand in enumerate(op.operands):
            if is_open(operand) and (hands_on or operand in cheap):
                rewriter.insert(port := make(ops.convert_layout, [operand], operand.type, op.location))
                op.operands[index] = port.result


def _laid_out(type: TensorType, layout: DistributedLayout) -> TensorType:
    return TensorType(type.dtype, type.shape, layout)


class _Placer(Rewriter):
    """A tile's other versions are made in the block that defines it, just before their first use.

    So a conversion stays outside the loops that only read the tile, and loads that precede it overlap.
    """

    def __init__(self, webs: Webs, held: set[Op]) -> None:
        super().__init__()
        self.webs, self.held = webs, held
        self.homes: dict[Value, Block] = {}
        self.versions: dict[tuple[Value, DistributedLayout | SharedType], Value] = {}

    def run(self, block: Block, site: Site) -> None:
        self.homes.update(dict.fromkeys(block.args, block))
        self._settle(block.args)
        for op in self.over(block):
            self.homes.update(dict.fromkeys(op.results, block))
            if not self.webs.cheap.isdisjoint(op.results):
                self.replace(op)
                continue
            for index, region in enumerate(op.regions):
                self.run(region, region_site(op, index, site))
            with located(op.location):
                if op in self.webs.products:
                    self._multiply(op, self.webs.products[op], site)
                elif any(value in self.webs.open for value in (*op.operands, *op.results)):
                    self._place(op, site)
                    verify_op(op, site)

    def _settle(self, values: list[Value], layout: DistributedLayout | None = None) -> None:
        for value in open_among(values):
            value.type = _laid_out(value.type, layout or self.webs.layout(value))

    def _place(self, op: Op, site: Site) -> None:
        source = result = None
        if op in self.webs.accesses:
            source = result = self.webs.accesses[op]
            CHOICE[op] = f"{op.kind.called} in {source}"
        elif is_link(op):
            source, result = self._linked(op, site)
        elif op.kind in COPIES or (op.kind.traits & Trait.SAME_RESULTS and op.results):
            source = self.webs.layout(op.result) if is_open(op.result) else op.result.type.layout
            op.kind = ops.convert_layout if op.kind in COPIES else op.kind
        elif op.kind is ops.gather and op["indices"] in self.webs.open:
            result = self.webs.layout(op["indices"])
        op.operands = [
            self._version(value, source or self.webs.layout(value), op) if value in self.webs.open else value
            for value in op.operands
        ]
        self._settle(op.results, result)

    def _linked(self, op: Op, site: Site) -> tuple[DistributedLayout, DistributedLayout]:
        """The layouts on the two sides of a shape operation, which moves nothing between threads itself."""
        source, result = self.webs.layout(op.operands[0]), self.webs.layout(op.result)
        if given := passed(op, True, source, site):
            return source, given
        for layout in (result, plain_layout(op.result.type, site)):
            if (wanted := passed(op, False, layout, site)) and (given := passed(op, True, wanted, site)):
                return wanted, given
        return source, result

    def _version(self, value: Value, layout: DistributedLayout, user: Op) -> Value:
        if value in self.webs.cheap:
            self._recompute(value, layout, user)
        elif value.type.layout == layout:
            return value
        elif (value, layout) not in self.versions:
            self._add(value, layout, make(ops.convert_layout, [value], _laid_out(value.type, layout), user.location))
        return self.versions[value, layout]

    def _add(self, value: Value, key: DistributedLayout | SharedType, op: Op) -> None:
        op.result.name = value.name
        self.homes[op.result] = self.homes[value]
        self.homes[value].ops.append(op)
        self.versions[value, key] = op.result

    def _recompute(self, value: Value, layout: DistributedLayout, user: Op) -> None:
        """Without recursion, since unrolled loops make long chains."""
        pending = [(value, layout)]
        while pending:
            value, layout = wish = pending.pop()
            if wish in self.versions:
                continue
            needs = self.webs.needs(value, layout)
            if missing := [need for need in needs if need[0] in self.webs.cheap and need not in self.versions]:
                pending += [wish, *missing]
                continue
            assert value.op is not None
            copy = clone_op(value.op, {tile: self._version(tile, wanted, user) for tile, wanted in needs})
            copy.result.type = _laid_out(value.type, layout)
            self._add(value, layout, copy)

    def _operand(self, dot: Op, product: Product, index: int) -> Value:
        value = dot.operands[index]
        held = self.webs.layout(value) if value in self.webs.cheap else value.type.layout
        buffer = product.staging(index, _laid_out(value.type, held))
        if buffer is None or (index == 0 and dot in self.held):
            return self._version(value, product.operand(index), dot)
        return self._buffer(value, held, buffer, dot)

    def _buffer(self, value: Value, held: DistributedLayout, buffer: SharedType, user: Op) -> Value:
        """A tile and its transpose share one."""
        if (value, buffer) in self.versions:
            return self.versions[value, buffer]
        if (op := value.op) is not None and op.kind is ops.trans and value not in self.webs.cheap:
            source, order = op.operands[0], op.attrs["order"]
            whole = self._buffer(source, source.type.layout, permuted_type(buffer, order), user)
            view = permuted(Builder(Block(), self.webs.sites[value], op.location), whole, order).op
            assert view is not None
            self._add(value, buffer, view)
        else:
            tile = self._version(value, held, user)
            self._add(value, buffer, Op(ops.local_alloc, [tile], (1,), {}, [buffer], [], user.location))
        return self.versions[value, buffer]

    def _multiply(self, dot: Op, product: Product, site: Site) -> None:
        operands = [self._operand(dot, product, index) for index in range(2)]
        operands.append(self._version(dot["acc"], product.acc, dot))
        builder = Builder(self.block, site, dot.location)
        builder.tags = dot.tags
        made = product.build(builder, dot, operands).op
        assert made is not None
        places = ["shared memory" if isinstance(value.type, SharedType) else "registers" for value in operands]
        CHOICE[made] = f"{product.instruction} with A in {places[0]} and B in {places[1]}, into {product.acc}"
        self._settle(dot.results, product.acc)
        made.results, dot.result.op = dot.results, made
        self.replace(dot)
