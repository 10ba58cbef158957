"""AMD's builtins, by generation: `cdna3`, `cdna4`, `rdna3`, `rdna4` and `gfx1250`; and scheduling hints."""

from gluon.language.amd._schedule import sched_barrier, sched_group_barrier, set_priority
from gluon.language.lazy import submodules
from gluon.layouts import AMDMFMALayout, AMDWMMALayout

__all__ = ["AMDMFMALayout", "AMDWMMALayout", "sched_barrier", "sched_group_barrier", "set_priority"]

__getattr__ = submodules(__name__)
