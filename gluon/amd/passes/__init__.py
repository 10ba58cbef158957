"""What happens to a module for AMD GPUs alone, after the portable clean-up."""

from gluon.amd.passes.buffers import use_buffers
from gluon.amd.passes.copies import plan_copies
from gluon.amd.passes.schedule import hint_attention
from gluon.amd.passes.waits import count_waits

__all__ = ["count_waits", "hint_attention", "plan_copies", "use_buffers"]
