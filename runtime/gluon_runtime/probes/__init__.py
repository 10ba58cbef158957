"""The host's side of kernels that were compiled with `profile` or `sanitize`."""

from gluon_runtime.environment import is_on


def sanitizes() -> bool:
    return is_on("GLUON_SANITIZE")
