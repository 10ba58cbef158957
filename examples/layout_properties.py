"""Tests a kernel over all layouts. Hypothesis draws them, and shrinks a failure to the plainest layout that shows it.

The kernel adds to each element its right-hand neighbour. Its first version takes that from the next lane, which is
right for the layout that its author had in mind, and for few others. Needs `pip install hypothesis`.
"""

import numpy as np
from hypothesis import find, given, settings
from hypothesis import strategies as st

import gluon
import gluon.language as gl
from gluon import layouts, testing

ROWS, COLUMNS = SHAPE = gl.constexpr((8, 32))
PLAIN = layouts.SwizzledSharedLayout(1, 1, 1, [1, 0])
X = np.arange(ROWS * COLUMNS, dtype="int32").reshape(ROWS, COLUMNS) ** 2
QUICK = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@gluon.jit
def from_next_lane(x, column):
    shuffle: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(shuffle, "=r,r,r", [x, column + 1], gl.int32, False, 1)


@gluon.jit
def from_next_column(x, column):
    return gl.gather(x, (column + 1) % x.shape[1], 1)


@gluon.jit
def add_neighbour(x, out, NEIGHBOUR: gl.constexpr, HELD: gl.constexpr, SHARED: gl.constexpr):
    rows, columns = gl.arange(0, SHAPE[0], gl.SliceLayout(1, HELD)), gl.arange(0, SHAPE[1], gl.SliceLayout(0, HELD))
    row, column = gl.broadcast(rows[:, None], columns[None, :])
    staged = gl.allocate_shared_memory(gl.int32, SHAPE, SHARED, gl.load(x + row * SHAPE[1] + column))
    tile = staged.load(HELD)
    gl.store(out + row * SHAPE[1] + column, tile + NEIGHBOUR(tile, column))


def is_right(neighbour, held, shared=PLAIN):
    out = np.zeros_like(X)
    add_neighbour[(1,)](X, out, neighbour, held, shared)
    return np.array_equal(out, X + np.roll(X, -1, 1))


@QUICK
@given(testing.distributed_layouts(X.shape), testing.shared_layouts(X.shape, gl.int32))
def test_every_layout(held, shared):
    assert is_right(from_next_column, held, shared)


@QUICK
@given(st.data(), testing.distributed_layouts(X.shape))
def test_a_tailored_buffer_has_no_bank_conflicts(data, written):
    """A property of layouts alone needs no kernel."""
    read = data.draw(testing.blocked_layouts(X.shape))
    shared = layouts.shared_layout_for(X.shape, gl.int32, "sm_90", accessed_by=[written, read])
    assert [layouts.bank_conflicts(each, shared, X.shape, gl.int32) for each in (written, read)] == [0, 0]


def main():
    assert is_right(from_next_lane, layouts.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    wrong = find(testing.distributed_layouts(X.shape), lambda held: not is_right(from_next_lane, held), settings=QUICK)
    print("The version with a shuffle fails for", wrong)
    print("There, the last column of row 0 is with", *wrong.holders(X.shape, (0, COLUMNS - 1)))
    test_every_layout()
    print("The version with gl.gather is right for every layout that was drawn")
    test_a_tailored_buffer_has_no_bank_conflicts()


if __name__ == "__main__":
    main()
