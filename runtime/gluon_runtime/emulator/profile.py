"""What each source line asked of the memory system."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass

from gluon_runtime.program import Frame


@dataclass
class LineCounts:
    """A request is one instruction of one warp."""

    shared_requests: int = 0
    bank_conflicts: int = 0  # passes through the banks, beyond those that the width of the access needs
    global_requests: int = 0
    sectors: int = 0  # of 32 bytes, summed over the requests
    barriers: int = 0  # once for each warp


class Profile:
    """Counts by source line, summed over the launches made under `settings(profile=...)`. `print` gives a table."""

    def __init__(self) -> None:
        self.lines: defaultdict[Frame, LineCounts] = defaultdict(LineCounts)

    def __str__(self) -> str:
        rows = [("line", "shared requests", "bank conflicts", "global requests", "sectors/request", "barriers")]
        sources = [""]
        for frame, counts in sorted(self.lines.items(), key=lambda item: (item[0].file, item[0].line)):
            spread = f"{counts.sectors / counts.global_requests:.1f}" if counts.global_requests else "-"
            shared = (str(counts.shared_requests), str(counts.bank_conflicts)) if counts.shared_requests else ("-", "-")
            place = f"{os.path.basename(frame.file)}:{frame.line}"
            rows.append((place, *shared, str(counts.global_requests or "-"), spread, str(counts.barriers or "-")))
            sources.append(frame.source.strip())
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        return "\n".join(f"{cells}  {source}".rstrip() for cells, source in zip(table, sources))
