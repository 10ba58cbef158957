"""The launch options of NVIDIA GPUs."""

from __future__ import annotations

from dataclasses import dataclass

from gluon.core.errors import CompilationError
from gluon.ir.backend import Options, Target
from gluon.layouts import gf2


@dataclass(frozen=True)
class NvidiaOptions(Options):
    cluster_size: int = 1  # neighbouring programs along the grid's x that run as one cluster

    def check(self, target: Target) -> None:
        if self.num_ctas != 1 or self.cluster_size != 1:
            target.require("clusters", "a cluster of several CTAs (num_ctas or cluster_size)")
        super().check(target)
        size = self.cluster_size
        if not isinstance(size, int) or not 1 <= size * self.num_ctas <= target.max_ctas:
            raise CompilationError(
                f"cluster_size must be a positive number, with at most {target.max_ctas} CTAs in all, not {size!r}"
            )
        if self.num_ctas > 1 and not gf2.is_power_of_two(size):
            raise CompilationError(f"with num_ctas of 2 or more, cluster_size must be a power of two, not {size}")
        if self.maxnreg is not None and (not isinstance(self.maxnreg, int) or not 16 <= self.maxnreg <= 256):
            raise CompilationError(f"maxnreg must be a number of registers from 16 to 256, not {self.maxnreg!r}")
        if self.launch_pdl:
            target.require("pdl", "launch_pdl")
