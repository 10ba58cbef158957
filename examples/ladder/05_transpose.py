"""Data moves between threads only where you write `convert_layout`. `permute` merely renames the dimensions."""

import numpy as np

import gluon
import gluon.language as gl

ALONG_ROWS = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])


@gluon.jit
def tile_offsets(row, column, stride):
    rows = row + gl.arange(0, 32, gl.SliceLayout(1, ALONG_ROWS))
    columns = column + gl.arange(0, 32, gl.SliceLayout(0, ALONG_ROWS))
    return rows[:, None] * stride + columns[None, :]


@gluon.jit
def transpose_kernel(x, out, rows, columns):
    row, column = gl.program_id(0) * 32, gl.program_id(1) * 32
    turned = gl.load(x + tile_offsets(row, column, columns)).permute(1, 0)
    # Each thread now holds a piece of a column. A store is fast when it holds a piece of a row.
    gl.store(out + tile_offsets(column, row, rows), gl.convert_layout(turned, ALONG_ROWS))


def main():
    x, out = np.arange(64 * 96, dtype="float32").reshape(64, 96), np.zeros((96, 64), "float32")
    compiled = transpose_kernel[(2, 3)](x, out, 64, 96)
    np.testing.assert_array_equal(out, x.T)
    print("The conversion's path:", compiled.report()["conversions"][0]["path"])


if __name__ == "__main__":
    main()
