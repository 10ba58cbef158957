"""What happens to a module for NVIDIA GPUs alone."""

from gluon.ir.backend import Pass, Phase
from gluon.nvidia.passes.captures import mark_stored_captures
from gluon.nvidia.passes.clusters import leave_together, order_ctas
from gluon.nvidia.passes.columns import allocate_columns
from gluon.nvidia.passes.exponentials import mark_flushing_exponentials
from gluon.nvidia.passes.meetings import synchronize_pairs, synchronize_partitions
from gluon.nvidia.passes.stores import wait_for_stores
from gluon.nvidia.passes.sums import settle_sums
from gluon.nvidia.passes.tensor_maps import protect_descriptors
from gluon.nvidia.passes.wgmma import make_asynchronous
from gluon.passes.stages import when_asked

PASSES = {
    Phase.CLEAN_UP: [when_asked("load-stages", "gluon.nvidia.passes.stages")],
    Phase.MACHINE: [
        when_asked("early-loads", "gluon.nvidia.passes.streams", "start_loads_early"),
        when_asked("ping-pong", "gluon.nvidia.passes.turns", "take_turns"),
        Pass("flushing-exponentials", mark_flushing_exponentials),
        Pass("async-wgmma", make_asynchronous),
        Pass("settled-sums", settle_sums),
        Pass("final-store-wait", wait_for_stores),
        Pass("held-descriptors", protect_descriptors),
        Pass("cluster-order", order_ctas),
        Pass("pair-sync", synchronize_pairs),
        Pass("partition-sync", synchronize_partitions),
        Pass("cluster-exit", leave_together),
        Pass("tensor-memory", allocate_columns),
        Pass("captures", mark_stored_captures),
    ],
}
