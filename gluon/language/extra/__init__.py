"""Libraries of device functions: `libdevice`."""

from gluon.language.lazy import submodules

__getattr__ = submodules(__name__)
