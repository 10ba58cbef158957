"""Takes each synchronizing call out of the examples and the library in turn, or lets a wait leave one more in flight.

The emulator must report every such change, except those that are listed here as harmless or repaired.
"""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gluon
import paged_decode
from gluon import kernels
from gluon.kernels.flash import hopper_gradients
from gluon.kernels.gemm import checks, hopper, routes
from gluon.kernels.gemm.hopper_tiles import Tiling
from gluon.kernels.gemm.problem import Problem
from support.launches import fresh_plans
from support.sources import load_source
from support.tiles import pretend_multiprocessors

pytestmark = [pytest.mark.slow, pytest.mark.emulator, pytest.mark.usefixtures("unaudited")]
EXAMPLES = Path(__file__).parents[2] / "examples"
LIBRARY = Path(kernels.__file__).parent
CALLS = (
    r"store_wait|fence_async_shared|release|commit|commit_group|wait_group|wait|arrive|barrier|tcgen05_commit|expect"
)
STATEMENT = re.compile(rf"(?m)^ +((?:[\w.()]+\.)?(?:{CALLS})\(.*\))(?:  #.*)?$")
COUNT = re.compile(r"(?:warpgroup_mma_wait|store_wait|wait_group)\((\d)")
HARMLESS = {
    # Nothing reads the last copies, and their buffers then live to the end.
    "flash/decode: async_copy.wait_group(0) #1",
    "flash/decode: wait_group(0+1 #1",
    "ampere_matmul: async_copy.wait_group(0) #1",
    "ampere_matmul: wait_group(0+1 #1",
    "gemm/amd: cdna4.async_copy.wait_group(0) #2",
    "gemm/amd: wait_group(0+1 #2",
    # Nothing is in flight. It only keeps arithmetic in its place.
    "flash/hopper_gradients: warpgroup_mma_wait(0+1 #3",
    "flash/hopper_gradients: warpgroup_mma_wait(0+1 #6",
    # On AMD, `wait_group(0)` also covers copies that are in no group.
    "gemm/amd: cdna4.async_copy.commit_group() #1",
    "gemm/amd: cdna4.async_copy.commit_group() #2",
}
# The compiler waits for the stores that are left at a kernel's end. It also inserts every missing proxy fence.
REPAIRED = {
    *(f"gemm/hopper: tma.store_wait(0) #{number}" for number in (1, 2, 3)),
    *(f"gemm/hopper: store_wait(0+1 #{number}" for number in (1, 2, 3)),
    "flash/hopper_forward: tma.store_wait(0) #2",
    "flash/hopper_forward: store_wait(0+1 #2",
    "split_matmul: tma.store_wait(0) #2",
    "split_matmul: store_wait(0+1 #2",
    "gemm/blackwell: tma.store_wait(0) #1",
    "gemm/blackwell: store_wait(0+1 #1",
    "flash/blackwell: tma.store_wait(0) #1",
    "flash/blackwell: store_wait(0+1 #1",
}


def half(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float16")


def matmul(module, **options):
    module.launch(half(300, 400), half(400, 328), half(300, 328), **options)


def family(module, m=300, n=328, k=400):
    module.launch(Problem.of(half(m, k), half(k, n), half(m, n)), gluon.device_of())


def hopper_matmul(module):
    """A tile that is stored during the next one, a tile that is split, and groups that end within a tile."""
    device, a = gluon.device_of(), half(300, 400)
    module.launch(Problem.of(a[:100], half(400, 200), half(100, 200)), device, Tiling(64, 192, 64, cluster=2))
    module.launch(Problem.of(a[:9], a[:64].T, half(9, 64)), device, Tiling(64, 16, 64, splits=2, swapped=True))
    ends, weights = np.array([130, 140], "int32"), half(2, 64, 64)
    problem = checks.grouped_problem(checks.Options("fp32"), a[:140, :64], weights, ends, None, None)
    module.launch(problem, device, Tiling(64, 64, 64))


def hopper_with(module, **parts):
    """A new copy of the kernel, since one that is compiled takes the library's globals to be constant."""
    copy = load_source(Path(module.__file__).parent, Path(hopper.__file__).read_text())
    vars(copy).update(parts)
    return copy


def hopper_part(names, module):
    hopper_matmul(hopper_with(module, **{name: getattr(module, name) for name in names}))


def hopper_sums(module):
    """Each loop goes round its ring more than once, and so does a CTA's second tile."""
    copy, a, one = hopper_with(module, sums=module), half(64, 2560), np.ones((1, 20), "float32")
    narrow, weights = a.astype("float8_e4m3fn"), half(256, 640).T
    copy.launch(Problem.of(a[:, :640], weights, half(64, 256)), gluon.device_of(), Tiling(64, 64, 64))
    with mock.patch.object(routes, "family_of", lambda target: copy):
        kernels.matmul(narrow, narrow.T, splits=1)
        kernels.matmul(narrow, narrow.T, a_scale=one, b_scale=one.T, splits=1)
        kernels.matmul(a[:1], kernels.quantize_int4(a.T), splits=1)


def with_kernel(family, module, name):
    return mock.patch(f"gluon.kernels.flash.{family}.{name}", getattr(module, name))


def forward(family, module):
    q, k = half(1, 3, 300, 128), half(1, 1, 400, 128)
    with with_kernel(family, module, "forward_kernel"):
        for causal in False, True:
            kernels.attention(q, k, k, causal, 0.5)


def hopper_forward(module):
    """The first call puts a group of heads into one tile."""
    with with_kernel("hopper", module, "forward_kernel"):
        kernels.attention(half(2, 3, 5, 64), half(2, 1, 100, 64), half(2, 1, 100, 64))
    forward("hopper", module)


def backward(module):
    """Only the variant that has the change. Programs take several tiles, and each ring goes round."""

    def is_changed(*names):
        return any(getattr(module, name).src != getattr(hopper_gradients, name).src for name in names)

    is_wide = is_changed("differentiate_changed", "wide_step", "compute_wide")
    size = 256 if is_wide else 64 if is_changed("help_with_dq") else 128
    q, lse = half(1, 3, 256, size), np.full((1, 3, 256), 30, "float32")
    with with_kernel("hopper_backward", module, "backward_kernel"):
        kernels.attention_backward(q, q, q, q, q, lse, softcap=5 * is_wide)


def decode(module):
    with with_kernel("decode", module, "span_kernel"):
        paged_decode.main()


def main(module):
    module.main()


RUNS = {
    "gemm/hopper": ("sm_90", hopper_matmul),
    "gemm/hopper_loads": ("sm_90", partial(hopper_part, ["load"])),
    "gemm/hopper_stores": ("sm_90", partial(hopper_part, ["Inbox", "Outlet"])),
    "gemm/hopper_sums": ("sm_90", hopper_sums),
    "flash/hopper_forward": ("sm_90", hopper_forward),
    "flash/hopper_gradients": ("sm_90", backward),
    "split_matmul": ("sm_90", main),
    "flash/decode": ("sm_80", decode),
    "ampere_matmul": ("sm_80", matmul),
    "gemm/blackwell": ("sm_100", family),
    "flash/blackwell": ("sm_100", partial(forward, "blackwell")),
    "gemm/amd": ("gfx950", lambda module: family(module, 64, 64, 320)),
}


def changes():
    for name in RUNS:
        text, seen = ((LIBRARY if "/" in name else EXAMPLES) / f"{name}.py").read_text(), []
        found = [(call, "pass", call[1]) for call in STATEMENT.finditer(text)]
        found += [(wait, str(int(wait[1]) + 1), f"{wait[0]}+1") for wait in COUNT.finditer(text)]
        for match, new, what in found:
            seen.append(what)
            changed = text[: match.start(1)] + new + text[match.end(1) :]
            label = f"{name}: {what} #{seen.count(what)}"
            yield pytest.param(name, changed, label, id=label)


@pytest.mark.filterwarnings("ignore::gluon.CompilationWarning")
@pytest.mark.parametrize("name, source, label", list(changes()))
def test_the_emulator_notices(name, source, label, tmp_path, monkeypatch):
    (target, run), module = RUNS[name], load_source(tmp_path, source)
    with gluon.device(f"emu:{target}"), fresh_plans():
        pretend_multiprocessors(monkeypatch, 2)
        if label in HARMLESS | REPAIRED or "fence_async_shared" in label:
            run(module)
        else:
            with pytest.raises(gluon.KernelFault):
                run(module)
