"""The host's side of Blackwell's TMA, which is Hopper's."""

from gluon.nvidia.hopper import TensorDescriptor

__all__ = ["TensorDescriptor"]
