"""`gluon.profile()`: the timelines of the launches inside a `with` block."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from gluon_runtime import dispatch
from gluon_runtime.errors import LaunchError

if TYPE_CHECKING:
    from gluon_runtime.kernel import Kernel
    from gluon_runtime.probes.recording import Launch, Recording
    from gluon_runtime.probes.table import Row

K = TypeVar("K", bound="Kernel")
# Not a context variable: frameworks launch from threads of their own, as torch does in a backward pass.
active: list[Profile] = []
_MOST_UNREAD_BYTES = 1 << 28  # of timelines on the GPU, beyond which a launch waits, reads and frees them


class Profile:
    """What `gluon.profile()` has recorded. `print` shows who waits for whom.

    `events`, `ctas` and `launches` are the limits that `gluon.profile` takes. The attribute `skipped` counts the
    launches that were not recorded, by kernel and reason.
    """

    def __init__(self, events: int = 4096, ctas: int = 32, launches: int = 16) -> None:
        for name, value in (("events", events), ("ctas", ctas), ("launches", launches)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        self.most_events, self.most_ctas, self.most_launches = events, ctas, launches
        self._recordings: list[Recording] = []
        self._counts: Counter[str] = Counter()
        self._unread_bytes = 0
        self.skipped: Counter[tuple[str, str]] = Counter()

    def __enter__(self) -> Self:
        if self in active:
            raise RuntimeError("this profile is recording already")
        active.append(self)
        dispatch.forget_all()  # The fast path asks nothing about profiles, so launches must leave it.
        return self

    def __exit__(self, *exception: object) -> None:
        active.remove(self)

    def _wants(self, kernel: str) -> bool:
        return self._counts[kernel] < self.most_launches

    def _add(self, recording: Recording) -> None:
        self._recordings.append(recording)
        self._counts[recording.name] += 1
        self._unread_bytes += recording.size
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._read()

    def _read(self) -> list[Launch]:
        self._unread_bytes = 0
        for recording in tuple(self._recordings):
            try:
                recording.launch()
            except LaunchError:  # After a kernel has crashed, the driver refuses every copy.
                self._recordings.remove(recording)
                self.skipped[recording.name, "a kernel crashed before the timelines were read"] += 1
        return [recording.launch() for recording in self._recordings]

    @property
    def launches(self) -> list[Launch]:
        """The recorded launches with their timelines. Like the table and the files, this waits for their kernels."""
        return self._read()

    @property
    def lost(self) -> int:
        """The events of recorded CTAs for which the buffers were too small."""
        return sum(timeline.lost for launch in self.launches for timeline in launch.timelines)

    def rows(self) -> list[Row]:
        """The table as data: a row for each wait and scope, by kernel, partition and line."""
        from gluon_runtime.probes.table import rows

        return rows(self.launches)

    def __str__(self) -> str:
        from gluon_runtime.probes.table import text

        return text(self)

    def __repr__(self) -> str:
        return f"<profile of {len(self._recordings)} launches>"

    def save(self, path: str | os.PathLike[str], launch: int = -1, cta: tuple[int, ...] | None = None) -> None:
        """Writes to `path` a Chrome trace of all launches (.json), or a picture of one CTA against time (.svg).

        The picture is of the launch with the index `launch`, and of the CTA with the ids `cta`. By default, those
        are the last launch and the first CTA that was recorded.
        """
        from gluon_runtime.probes import pictures, trace

        writers: dict[str, Callable[[], str]] = {
            ".json": lambda: trace.chrome_trace(self.launches),
            ".svg": lambda: pictures.svg(self.launches, launch, cta),
        }
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise ValueError(f"a profile is saved as .json or .svg, not as {os.fspath(path)!r}")
        Path(path).write_text(writers[suffix](), encoding="utf-8")


def profile(events: int = 4096, ctas: int = 32, launches: int = 16) -> Profile:
    """`with gluon.profile() as profile:` records where the kernels launched inside wait, in all threads.

    For each partition it times every wait, and every `gl.scope`. What exceeds a limit is counted, and not recorded.

    Args:
        events: The waits and scopes to keep for each partition of a CTA.
        ctas: The most CTAs to record in each launch. They are whole clusters, spread evenly over the grid.
        launches: How many launches of each kernel to record.

    Targets: all. The emulator's clock counts steps.
    """
    return Profile(events, ctas, launches)


def to_launch(kernel: K) -> K:
    """The kernel to run in place of `kernel` while a profile is recording."""
    if not active[-1]._wants(kernel.name):
        reason = f"only the first {active[-1].most_launches} are kept"
    elif (timed := kernel._with_timeline())._has_timeline:
        return timed
    else:
        reason = "it was saved without profile=True"
    for each in active:
        each.skipped[kernel.name, reason] += 1
    return kernel
