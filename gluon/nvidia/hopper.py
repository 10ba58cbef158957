"""The host's side of Hopper's tensor memory accelerator (TMA)."""

import gluon_runtime
from gluon.layouts import NVMMASharedLayout
from gluon_runtime.descriptor import TMA_ALIGNMENT, DescriptorView

__all__ = ["TensorDescriptor"]


class TensorDescriptor(gluon_runtime.TensorDescriptor):
    """An array that a kernel copies by TMA, in blocks of `block_shape` that have `layout` in shared memory.

    The base and every stride but the last are multiples of 16 bytes, and the last stride is 1. Elements outside
    `shape` load as `padding` ("zero" or "nan") and are not stored.
    """

    alignment = TMA_ALIGNMENT

    def view(self) -> DescriptorView:
        if not isinstance(self.layout, NVMMASharedLayout):
            raise gluon_runtime.LaunchError(
                f"a TMA descriptor's layout must be an NVMMASharedLayout, not {self.layout!r}. "
                "NVMMASharedLayout.get_default_for(block_shape, dtype) gives one"
            )
        return super().view()
