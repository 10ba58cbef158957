"""What happens to a module for AMD GPUs alone."""

from gluon.amd.passes.buffers import use_buffers
from gluon.amd.passes.copies import plan_copies
from gluon.amd.passes.schedule import hint_attention
from gluon.amd.passes.stages import stagger_stages
from gluon.amd.passes.waits import count_waits
from gluon.ir.backend import Pass, Phase
from gluon.passes.stages import when_asked

PASSES = {
    Phase.CLEAN_UP: [when_asked("load-stages", "gluon.amd.passes.loads")],
    Phase.MACHINE: [
        when_asked("ping-pong", "gluon.amd.passes.turns", "take_turns"),
        Pass("buffers", use_buffers),
        Pass("direct-copies", plan_copies),
        Pass("schedule-hints", hint_attention),
    ],
    Phase.MEMORY: [Pass("warp-pipelines", stagger_stages), Pass("wait-counts", count_waits)],
}
