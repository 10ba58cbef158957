"""Every speed target as a ratio from one run, and the plot in the README.

    python benchmarks/targets.py [--plot docs/speed.svg]

Needs a Hopper GPU and the `bench` extra. It takes a few minutes, and fails if a result is wrong.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import attention_models
import bandwidth
import host_time
import launch
import matmul_models
import plain_speed
import plot
import torch
import versus_triton
from harness import Row, by_group, print_rows, require_gpu

import attention
import matmul


class Target(NamedTuple):
    mean: float = 0
    least: float = 0


BENCHMARKS = (
    versus_triton,
    plain_speed,
    launch,
    matmul,
    matmul_models,
    attention,
    attention_models,
    host_time,
    bandwidth,
)
TARGETS = {
    "Matmul": Target(1.05, 0.98),
    "Matmul in fp8": Target(least=0.95),
    "Linear layers": Target(1.03, 0.90),
    "Grouped matmul": Target(1.05, 0.95),
    "Block-scaled fp8": Target(1.00, 0.95),
    "int4 weights": Target(2.8),
    "Host time of matmul()": Target(1.0),
    "Attention forward": Target(1.00, 0.90),
    "Attention backward": Target(1.10, 1.00),
    "Attention in models": Target(1.15, 0.95),
    "Packed sequences": Target(1.8),
    "Attention variants": Target(1.5, 1.3),
    "Attention in fp8": Target(1.3),
    "Host time of attention()": Target(1.0),
    "Host time of repeated calls": Target(1.0),
    "Host time in a loop": Target(1.0),
    "Vector add": Target(least=0.97),
    "Matmul split by the compiler": Target(least=0.90),
    "Kernels from identical source": Target(1.09, 0.97),
    "Kernels without layouts": Target(1.05, 0.90),
    "Cold compile without layouts": Target(1.5),
    "Launch": Target(2.7),
    "Cold compile": Target(1.3),
    "Start-up": Target(least=2),
}


def print_verdicts(groups: dict[str, list[Row]]) -> None:
    print(f"\n{'':32}{'mean':>7}{'target':>8}{'least':>8}{'target':>8}{'noise':>8}")
    for name, target in TARGETS.items():
        ratios = [row.ratio for row in groups[name]]
        found = statistics.geometric_mean(ratios), min(ratios)
        columns = "".join(f"{value:8.3f}{f'{goal:.2f}' if goal else '':>8}" for value, goal in zip(found, target))
        noises = [row.noise for row in groups[name] if row.noise is not None]
        verdict = "met" if all(value >= goal for value, goal in zip(found, target)) else "MISSED"
        print(f"{name:31}{columns}{f'{max(noises):.1%}' if noises else '':>8}  {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent.parent / "docs" / "speed.svg")
    path = parser.parse_args().plot
    require_gpu()
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    rows = []
    for benchmark in BENCHMARKS:
        print_rows(found := list(benchmark.rows()))
        rows += found
        torch.cuda.empty_cache()
    groups = by_group(rows)
    print_verdicts(groups)
    path.write_text(plot.draw({name: groups[name] for name in TARGETS}, card), encoding="utf-8")
    print(f"\nThe plot is in {path}")


if __name__ == "__main__":
    main()
