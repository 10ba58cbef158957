"""What `compiled.report()` shows."""

from __future__ import annotations

import io
import json
import linecache
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gluon.compiler.occupancy import occupancy
from gluon.core.target import Target
from gluon_runtime.program import Metadata

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


class Report:
    """Prints as tables. `data` holds the same as plain dicts and lists, and `report[key]` reads it."""

    def __init__(self, metadata: Metadata, target: Target, found: dict[str, Any], warnings: list[str]) -> None:
        self.data: dict[str, Any] = {
            "name": metadata.name,
            "target": metadata.target,
            "num_warps": metadata.num_warps,
            "registers": metadata.n_regs,
            "spills": metadata.n_spills,
            "shared_bytes": metadata.shared,
            "tmem_columns": metadata.tmem_columns,
            "occupancy": occupancy(metadata, target.multiprocessor)._asdict() if target.multiprocessor else None,
            **dict.fromkeys(("shared", "tmem", "barriers", "conversions", "accesses", "choices"), ()),
            **dict.fromkeys(("partitions", "spilling"), ()),
            **found,
            "warnings": warnings,
        }

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __contains__(self, text: str) -> bool:
        return text in self.data or text in str(self)

    def json(self) -> str:
        return json.dumps(self.data, indent=2)

    def print(self) -> None:
        """Writes to the terminal, in colour."""
        from rich.console import Console

        Console().print(self)

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        from rich.text import Text

        yield Text(f"{self['name']} for {self['target']}", "bold")
        yield _table(self._summary())
        if self["partitions"]:
            yield Text("\nLive registers (estimated)", "bold")
            yield _table(map(_partition_row, self["partitions"]))
        for key, title, unit in (("shared", "Shared memory", "bytes"), ("tmem", "Tensor memory", "columns")):
            if self[key]:
                yield Text(f"\n{title}", "bold")
                yield _table(_memory_row(buffer, unit) for buffer in sorted(self[key], key=lambda b: b["offset"]))
        if notes := self._notes():
            yield Text("\nBy source line", "bold")
        for (file, line), counts in sorted(notes.items()):
            yield Text.assemble((f"  {_place(file, line)}  ", "cyan"), linecache.getline(file, line).strip())
            yield from (Text(f"      {note}" + f" (x{count})" * (count > 1)) for note, count in counts.items())
        yield from (Text(f"\nWarning: {warning}", "yellow") for warning in self["warnings"])

    def _summary(self) -> Iterator[tuple[str, ...]]:
        fit = self["occupancy"]
        yield "Warps", str(self["num_warps"])
        yield "Registers", f"{self['registers']} per thread"
        yield "Spills", str(self["spills"])
        yield "Shared memory", f"{self['shared_bytes']:,} bytes"
        if self["tmem_columns"]:
            yield "Tensor memory", f"{self['tmem_columns']} columns"
        if fit is None:
            return
        warps = f"{fit['warps']} of {fit['most_warps']} warps"
        ctas = "1 CTA" if fit["ctas"] == 1 else f"{fit['ctas']} CTAs"
        yield "Occupancy", f"{ctas} per multiprocessor, {warps}, limited by {fit['limit']}"

    def _notes(self) -> dict[tuple[str, int], Counter[str]]:
        wordings = {
            "choices": "chosen: {choice}",
            "accesses": "{op}: vectors of {bits} bits",
            "conversions": "{op}: {path}",
            "barriers": "barrier: {reason}",
            "spilling": "spills: {stores} stores and {loads} loads",
        }
        notes: dict[tuple[str, int], Counter[str]] = {}
        for key, wording in wordings.items():
            for entry in self[key]:
                hope = f", or of {entry['hoped_bits']} where they prove aligned" if "hoped_bits" in entry else ""
                notes.setdefault((entry["file"], entry["line"]), Counter())[wording.format(**entry) + hope] += 1
        return notes


def _place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def _partition_row(row: dict[str, Any]) -> tuple[str, ...]:
    tiles = ", ".join("{name} ({type}): {registers}".format(**tile) for tile in row["tiles"])
    return row["name"] or "kernel", f"{row['peak']} of {row['budget']}", _place(row["file"], row["line"]), tiles


def _memory_row(buffer: dict[str, Any], unit: str) -> tuple[str, ...]:
    start, size = buffer["offset"], buffer["size"]
    return f"{start:,} to {start + size:,}", f"{size:,} {unit}", buffer["name"], _place(buffer["file"], buffer["line"])


def _table(rows: Iterator[tuple[str, ...]]) -> RenderableType:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that brackets in users' names are not read as markup
    return table
