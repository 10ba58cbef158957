"""Switches in the environment, which the runtime and the compiler must read alike."""

import os


def is_on(variable: str, default: bool = False) -> bool:
    text = os.environ.get(variable)
    return text.lower() not in ("0", "false", "no", "off") if text else default
