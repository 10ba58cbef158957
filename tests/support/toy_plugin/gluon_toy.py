"""A back end for an imaginary chip with warps of 8 threads. Its one stage lists what one thread holds of each tile."""

from dataclasses import dataclass

from gluon import layouts
from gluon.core.errors import CompilationError
from gluon.ir.backend import Backend, Compiled, Options, Target
from gluon.ir.declare import Trait, op
from gluon.ir.text import register_spelling
from gluon.ir.types import TensorType, Type
from gluon_runtime.program import Metadata, Program


@layouts.register_layout
@dataclass(frozen=True, eq=False, repr=False)
class StripedLayout(layouts.DistributedLayout):
    """Each thread of one warp has `width` neighbours, again and again."""

    width: int
    rank = 1

    def __post_init__(self):
        if self.width not in (1, 2, 4):
            raise CompilationError(f"a stripe is 1, 2 or 4 wide, not {self.width}")

    def _linear(self, shape):
        stripes = layouts.LinearLayout.steps(1, ("register", self.width, 0), ("lane", 8, 0))
        return stripes.resize(shape, "register", [0])


register_spelling(StripedLayout, "toy.striped", alias="striped")


@op("toy.rotate", Trait.ELEMENTWISE, needs="toy", syntax="$x by $bits attr-dict : type(result)")
def rotate(x: TensorType, *, bits: int) -> Type:
    if not x.dtype.is_int():
        raise CompilationError(f"rotate takes integers, not {x.dtype}")
    return x


@dataclass(frozen=True)
class ToyOptions(Options):
    thread: int = 1


class ToyBackend(Backend):
    targets = {"toy1": Target("toy1", "toy", warp_size=8, shared_bytes=4096, features=frozenset({"toy"}))}
    options_class = ToyOptions

    def fingerprint(self, options):
        return "1.0"

    def scratch_bytes(self, op, site):
        return 0

    def lower(self, module, plan, options, observe):
        lines = []
        for operation in module.walk():
            for tile in (value.type for value in operation.results if isinstance(value.type, TensorType)):
                held = [tile.linear(register=r, lane=options.thread)[0] for r in range(tile.linear.size("register"))]
                lines.append(f"{operation.kind.name} {held}")
        listing = "\n".join(lines)
        listing = observe("listing", listing) or listing
        metadata = Metadata(module.entry.name, self.target.name, (), module.num_warps, self.target.warp_size)
        return Compiled(Program(metadata, listing.encode(), listing), {"listing": listing}, {}, [])
