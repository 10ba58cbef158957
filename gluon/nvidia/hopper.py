"""The host's side of Hopper's tensor memory accelerator (TMA)."""

import gluon_runtime
from gluon.layouts import NVMMASharedLayout
from gluon_runtime.descriptor import TMA_ALIGNMENT

__all__ = ["TensorDescriptor"]


class TensorDescriptor(gluon_runtime.TensorDescriptor):
    """An array that a kernel copies by TMA, in blocks of `block_shape` that have `layout` in shared memory.

    The base and every stride but the last are multiples of 16 bytes, and the last stride is 1. Elements outside
    `shape` load as `padding` ("zero" or "nan") and are not stored.
    """

    alignment = TMA_ALIGNMENT
    layout_kinds = (NVMMASharedLayout,)
