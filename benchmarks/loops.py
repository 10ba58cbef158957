"""Finding the loops in machine code."""

from collections import defaultdict


def find_loops(successors: list[list[int]]) -> list[set[int]]:
    """The instructions of each loop, given those that can follow each one. A loop need not be contiguous."""
    predecessors = defaultdict(list)
    for at, after in enumerate(successors):
        for target in after:
            predecessors[target].append(at)
    latches, seen, path, stack = defaultdict(list), {0}, {0}, [(0, iter(successors[0]))]
    while stack:
        at, rest = stack[-1]
        if (target := next(rest, None)) is None:
            path.remove(stack.pop()[0])
        elif target in path:
            latches[target].append(at)
        elif target not in seen:
            seen.add(target), path.add(target), stack.append((target, iter(successors[target])))
    found = []
    for header, waiting in latches.items():
        found.append(body := {header})
        while waiting:
            if (at := waiting.pop()) not in body:
                body.add(at)
                waiting += predecessors[at]
    return found
