"""The host's side of gfx1250's tensor data mover (TDM)."""

import gluon_runtime
from gluon.layouts import PaddedSharedLayout, SwizzledSharedLayout
from gluon_runtime.descriptor import DescriptorView

__all__ = ["TensorDescriptor"]


class TensorDescriptor(gluon_runtime.TensorDescriptor):
    """An array that a kernel copies by TDM, in blocks of `block_shape` that have `layout` in LDS.

    The last stride is 1. Elements outside `shape` load as zero and are not stored.
    """

    def view(self) -> DescriptorView:
        if not isinstance(self.layout, PaddedSharedLayout | SwizzledSharedLayout):
            raise gluon_runtime.LaunchError(
                f"a TDM descriptor's layout must be a PaddedSharedLayout or a SwizzledSharedLayout, not {self.layout!r}"
            )
        if self.padding != "zero":
            raise gluon_runtime.LaunchError(f'a TDM descriptor\'s padding must be "zero", not {self.padding!r}')
        return super().view()
