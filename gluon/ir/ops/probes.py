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
def edge(*, opens: bool, category: str, name: str, reads: bool, is_last: bool) -> None:
    """Records the time at one end of a wait or a scope.

    Unless it `reads` the clock, it has the time of the edge before. The one that `is_last` in a group stores them all.
    """
