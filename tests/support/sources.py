"""Kernels whose source a test writes."""

import importlib.util
import itertools
import textwrap

_numbers = itertools.count()


def load_source(folder, source):
    """Imports text, or bytes as they are, as a new module."""
    path = folder / f"written_{next(_numbers)}.py"
    path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
