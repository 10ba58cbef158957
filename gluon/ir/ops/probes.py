"""What the passes for `profile` and `sanitize` put into a kernel."""

from gluon.ir.declare import Trait, op
from gluon.ir.tags import Tag

SCOPES = Tag[tuple[str, ...]]("glx.scopes", tuple[str, ...])  # a note in JSON for each `gl.scope` around
PEERS = Tag[tuple[str, ...]]("glx.peers", tuple[str, ...])  # who ends the wait
ARRAYS = Tag[tuple[int, ...]]("glx.arrays", tuple[int, ...])  # the arguments that the address may lie in, if known
TRAVELS = Tag[bool]("glx.travels", bool)  # the view gets to a use that cannot see how it was made


@op("glx.timeline", Trait.ORDERED | Trait.IN_THREAD)
def timeline(*, partition: str, opens: bool) -> None:
    """Stands at each end of a partition. The edges between the two go to its timeline."""


@op("glx.edge", Trait.ORDERED | Trait.IN_THREAD)
def edge(*, opens: bool, category: str, name: str, place: int, group: int, reads: bool) -> None:
    """Records the time at one end of a wait or a scope. It has this `place` among a `group` of so many edges.

    Unless it `reads` the clock, it has the time of the edge before.
    """
