"""How much a kernel may unroll and nest. All are far above real kernels, and turn a runaway into a quick error."""

MAX_UNROLL = 1 << 14  # iterations of nested unrolled loops, multiplied
MAX_NESTING = 128  # run-time loops and branches inside one another; an early return opens one too
MAX_CALL_DEPTH = 128
MAX_WORK = 1 << 17  # statements and operations, after unrolling and inlining
PYTHON_FRAMES = 10_000  # what the deepest nesting of calls and regions takes
