"""What happens to a tile's sums before they are stored: scales, a bias and the user's function."""

from __future__ import annotations

from typing import Any, NamedTuple

import gluon
import gluon.language as gl

SCALE_BLOCK = gl.constexpr(128)


class Scale(NamedTuple):
    """The factors of one operand. Its lines are the rows of A, or the columns of B."""

    base: Any
    strides: tuple[int, int, int]  # between groups, spans of lines and blocks along K; 0 where one factor serves all
    last_line: int
    last_block: int
    span: gl.constexpr  # the lines that share a factor: 1 or SCALE_BLOCK


class Epilogue(NamedTuple):
    last_row: int
    last_column: int
    scales: tuple[Scale | None, Scale | None]
    bias: tuple[Any, int] | None  # with its stride
    function: Any
    args: tuple[Any, ...]
    gives_slopes: gl.constexpr  # whether to store the derivative of `function`, for the backward pass


@gluon.jit
def factor_addresses(scale, group, lines, block=0):
    """Lines and blocks past the end get the last factor: what it multiplies there is zero, or is not stored."""
    spans = gl.minimum(lines, scale.last_line) // scale.span
    first = scale.base + group * scale.strides[0] + gl.minimum(block, scale.last_block) * scale.strides[2]
    return first + spans * scale.strides[1]


@gluon.jit
def factors(scale, group, lines, block=0):
    return gl.load(factor_addresses(scale, group, lines, block))


@gluon.jit
def apply(epilogue, acc, rows, columns, group=0):
    """`rows` is [M, 1] and `columns` is [1, N]. They are clamped to the result, so that no load needs a mask."""
    if epilogue is not None:
        rows, columns = gl.minimum(rows, epilogue.last_row), gl.minimum(columns, epilogue.last_column)
        for scale, lines in zip(epilogue.scales, (rows, columns)):
            if scale is not None:
                acc *= factors(scale, group, lines)
        if epilogue.bias is not None:
            acc += gl.load(epilogue.bias[0] + columns * epilogue.bias[1]).to(gl.float32)
        if epilogue.gives_slopes:
            acc = gl.value_and_derivative(epilogue.function, acc, rows, columns, *epilogue.args)[1]
        elif epilogue.function is not None:
            result = epilogue.function(acc, rows, columns, *epilogue.args)
            gl.static_assert(isinstance(result, gl.tensor), "an epilogue must return a tile")
            gl.static_assert(result.shape == acc.shape, "an epilogue must return a tile of the shape that it gets")
            acc = result
    return acc


@gluon.jit
def coordinates(row, column, SHAPE: gl.constexpr, layout: gl.constexpr):
    """The rows and columns of the tile with this corner."""
    rows = row + gl.arange(0, SHAPE[0], gl.SliceLayout(1, layout))[:, None]
    return rows, column + gl.arange(0, SHAPE[1], gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def apply_at(epilogue, acc, row, column, group=0):
    """`apply` for a tile that has a layout."""
    return apply(epilogue, acc, *coordinates(row, column, acc.shape, acc.type.layout), group)
