"""`triton.testing`, for the benchmarks that stand at the end of many kernels' files."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gluon
from gluon.testing.timing import do_bench, summarize

__all__ = ["Benchmark", "do_bench", "do_bench_cudagraph", "perf_report"]

_REPLAYS = 10


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `do_bench`, but from replays of a graph of about `rep` ms, so without the host's share and with a warm L2."""
    if gluon.device_of().kind == "emu":
        return do_bench(fn, 0, rep, grad_to_none, quantiles, return_mode)
    import torch

    count, graph = max(round(rep / max(do_bench(fn, 1, 1, grad_to_none), 1e-2)), 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            for tensor in grad_to_none or ():
                tensor.grad = None
            fn()
    times = do_bench(graph.replay, 0, rep * _REPLAYS, return_mode="all")
    return summarize([time / count for time in times], quantiles, return_mode)


@dataclass
class Benchmark:
    """A table with a row for each of `x_vals` and a column for each of `line_vals`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Any = None

    def table(self, fn: Callable[..., Any]) -> Iterator[list[Any]]:
        yield [*self.x_names, *self.line_names]
        for x in self.x_vals:
            values = x if isinstance(x, list | tuple) else [x] * len(self.x_names)
            given = dict(zip(self.x_names, values, strict=True)) | self.args
            results = [fn(**given, **{self.line_arg: line}) for line in self.line_vals]
            yield [*values, *(result[0] if isinstance(result, list | tuple) else result for result in results)]


@dataclass
class _Report:
    fn: Callable[..., Any]
    benchmarks: Sequence[Benchmark]

    def run(self, show_plots: bool = False, print_data: bool = False, save_path: str = "", **kwargs: Any) -> None:
        """Prints each table, and saves it as CSV under `save_path`. It draws no plots."""
        from rich.console import Console
        from rich.table import Table

        for benchmark in self.benchmarks:
            header, *rows = benchmark.table(lambda **given: self.fn(**given, **kwargs))
            if print_data or show_plots:
                table = Table(*header, title=benchmark.plot_name, caption=benchmark.ylabel, box=None)
                for row in rows:
                    table.add_row(*(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in row))
                Console(markup=False).print(table)
            if save_path:
                Path(save_path).mkdir(parents=True, exist_ok=True)
                with Path(save_path, f"{benchmark.plot_name}.csv").open("w", newline="") as file:
                    csv.writer(file).writerows([header, *rows])


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], _Report]:
    return lambda fn: _Report(fn, [benchmarks] if isinstance(benchmarks, Benchmark) else benchmarks)
