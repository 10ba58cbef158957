"""Layouts: where each element of a tile lives, in registers, shared memory or tensor memory."""

from gluon.layouts.base import DistributedLayout, Layout, SharedLayout, equivalent
from gluon.layouts.distributed import (
    AutoLayout,
    BlockedLayout,
    CoalescedLayout,
    DistributedLinearLayout,
    DotOperandLayout,
    SliceLayout,
    to_linear_layout,
)
from gluon.layouts.linear import LinearLayout
from gluon.layouts.nvidia import NVMMADistributedLayout, NVMMASharedLayout
from gluon.layouts.shared import (
    MBarrierLayout,
    PaddedSharedLayout,
    SharedLinearLayout,
    SharedViewLayout,
    SwizzledSharedLayout,
)

__all__ = [
    "AutoLayout",
    "BlockedLayout",
    "CoalescedLayout",
    "DistributedLayout",
    "DistributedLinearLayout",
    "DotOperandLayout",
    "Layout",
    "LinearLayout",
    "MBarrierLayout",
    "NVMMADistributedLayout",
    "NVMMASharedLayout",
    "PaddedSharedLayout",
    "SharedLayout",
    "SharedLinearLayout",
    "SharedViewLayout",
    "SliceLayout",
    "SwizzledSharedLayout",
    "equivalent",
    "to_linear_layout",
]
