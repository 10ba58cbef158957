"""Timelines as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from gluon_runtime.probes.recording import Launch, Timeline
from gluon_runtime.probes.table import STEPS, place


def chrome_trace(launches: Sequence[Launch]) -> str:
    """Each CTA is a process, and each partition a thread. Launches follow one another without their gaps."""
    events: list[dict[str, Any]] = []
    processes: dict[tuple[int, tuple[int, ...]], int] = {}
    now, threads = 0.0, 0
    for number, launch in enumerate(launches):
        scale = launch.nanoseconds / 1000 if launch.nanoseconds else 1  # a trace counts microseconds
        began, earliest = now, min((timeline.cta_start for timeline in launch.timelines), default=0)
        for timeline in launch.timelines:
            if (number, timeline.cta) not in processes:
                pid = processes[number, timeline.cta] = len(processes) + 1
                title = f"{launch.kernel}, launch {number}, CTA {timeline.cta}"
                title += " (the emulator's steps, shown as microseconds)" * (launch.unit == "steps")
                events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
            origin = began + ((timeline.cta_start - earliest) / 1000 if launch.nanoseconds else 0)
            ids = {"pid": processes[number, timeline.cta], "tid": (threads := threads + 1)}
            events += (event | ids for event in _thread(timeline, origin, scale))
            now = max(now, origin + timeline.end * scale)
    facts: dict[str, Any] = {"lost_events": sum(each.lost for launch in launches for each in launch.timelines)}
    if any(launch.unit == "steps" for launch in launches):
        facts["clock"] = STEPS
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": facts}, separators=(",", ":"))


def _thread(timeline: Timeline, origin: float, scale: float) -> Iterator[dict[str, Any]]:
    def interval(name: str, kind: str, start: int, end: int, **args: Any) -> dict[str, Any]:
        """Both ends are rounded to the viewers' nanoseconds, or an inner interval could outlast its scope."""
        first, last = (round(origin + time * scale, 3) for time in (start, end))
        return {"ph": "X", "name": name, "cat": kind, "ts": first, "dur": round(last - first, 3), "args": args}

    yield {"ph": "M", "name": "thread_name", "args": {"name": timeline.partition}}
    yield interval(timeline.partition, "partition", timeline.start, timeline.end, lost_events=timeline.lost)
    for probe, start, end in timeline.events():
        peers = {"waits_for": ", ".join(probe.peers)} if probe.peers else {}
        yield interval(probe.name, probe.kind, start, end, line=place(probe), source=probe.frames[0].source, **peers)
