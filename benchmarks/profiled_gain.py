"""The gain that docs/profiling.md shows: a matmul of 333 tokens, under an earlier tiling and the present one.

    python benchmarks/profiled_gain.py [before.svg]

Needs a Hopper GPU and torch.
"""

import sys
from functools import partial

import torch
from harness import captured, compare, example, require_gpu

import gluon


def main() -> None:
    require_gpu()
    matmul = example("hopper_matmul")
    x, weights = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((333, 4096), (4096, 4096)))
    out, exact = x.new_empty(333, 4096), x.float() @ weights.float().T
    tilings = {"before": matmul.Tiling(128, 96, 64, swapped=True), "after": None}  # None is the library's choice
    calls = {name: partial(matmul.launch, x, weights.T, out, tiling=tiling) for name, tiling in tilings.items()}
    seconds = compare({name: captured(call) for name, call in calls.items()})
    for name, call in calls.items():
        out.zero_()
        with gluon.profile():
            call()  # compiles
        torch.empty(256 << 20, dtype=torch.uint8, device="cuda").zero_()  # empties L2, as `compare` does
        with gluon.profile() as profile:
            call()
        torch.testing.assert_close(out.float(), exact, rtol=1e-2, atol=1e-2)
        print(f"{name}: {seconds[name] * 1e6:.1f} us\n\n{profile}\n")
        if name == "before" and sys.argv[1:]:
            profile.save(sys.argv[1])


if __name__ == "__main__":
    main()
