"""The memory that an instrumented kernel shares with the host. Saved kernels depend on these layouts.

The kernel asks for what it needs by the names in `Probes.params`. Each is a parameter of 64 bits after the author's.
"""

import struct

# The parameters of a sanitized kernel. The last three are followed by the index of a `Param`.
REPORT = "<report>"  # the address of the memory below, which starts as zeros
LIMIT, GRACE = "limit", "grace"  # how long a wait may last, and how long copies get to land, in units of `TICK`
BEFORE, SIZE = "before ", "size "  # the bytes of an argument's allocation before its address, and in all
OVERHANGS = "overhangs "  # whether a descriptor's shape reaches outside its allocation
TICK = 1 << 10  # nanoseconds

# The first 32 bits are 0 until a check fails. Then they name the cluster, and tell all others to stop.
FAULT_AT = 16
FAULT = struct.Struct("<IIq4I")  # 1 + the probe; the thread; what the probe saw; the program's ids; the CTA's rank
PLACES_AT = 64  # where each warp of that cluster stopped, by rank and warp
PLACE = struct.Struct("<I4xq")  # 1 + the probe, or 0 if the warp had finished; what it waited for
MOST_CTAS, MOST_WARPS = 16, 32
MOST_INDEX = 63  # that a view can carry with it when it is out of range
WORDS_AT = PLACES_AT + MOST_CTAS * MOST_WARPS * PLACE.size  # then each CTA has `Probes.cta_bytes` for its barriers

# The parameters of a profiled kernel
TIMELINE = "<timeline>"  # the address of all headers, by CTA and partition, and then of their edges in that order
CAPACITY = "capacity"  # edges that each timeline keeps
STEP, CLUSTERS = "step", "clusters"  # the distance between recorded clusters, and their number

HEADER = struct.Struct("<5Q8x")  # cycles and nanoseconds at the start, the same at the end, and how many edges
# Each group of edges gets so many bytes for each edge. It fills the first with words of 32 bits: its index in
# `Probes.groups`, and then the low bits of the cycles.
EDGE_BYTES = 16
MOST_IN_GROUP = 16  # A group is stored if it starts within the capacity, so a timeline has space for so many more.
