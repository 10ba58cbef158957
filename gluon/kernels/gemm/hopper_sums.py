"""The loops along K on Hopper. In each, one warpgroup sums its rows of a tile, from TOP on."""

import gluon
import gluon.language as gl
from gluon.kernels.gemm import int4
from gluon.kernels.gemm.epilogues import SCALE_BLOCK
from gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait


@gluon.constexpr_function
def accumulator_layout(T, in_halves=False):
    """A second accumulator fits beside one of 256 columns only if an instruction takes half of them."""
    columns = 128 if (T.precise or in_halves) and T.n > 192 else T.n
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16 if T.int4_group else T.k // 4])


@gluon.jit
def operands(slot, T: gl.constexpr, TOP: gl.constexpr):
    a, b = [tile.permute([1, 0]) if flips else tile for tile, flips in zip(slot.buffers, T.by_columns)]
    return a.slice(TOP, T.rows), b


@gluon.jit
def multiply(ring, acc, T: gl.constexpr, TOP: gl.constexpr, FIRST: gl.constexpr = False):
    """Starts this step's MMA, and frees the operands of the one before."""
    before = ring.previous()
    slot, ring = ring.wait()
    a, b = operands(slot, T, TOP)
    if T.precise:  # the additions need the product, so nothing stays in flight
        acc = warpgroup_mma_init(warpgroup_mma(a, b, acc, use_acc=not FIRST, max_num_imprecise_acc=T.k))
        slot.release()
    else:
        acc = warpgroup_mma(a, b, acc, use_acc=not FIRST, is_async=True)
        if not FIRST:
            acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[acc]))
            before.release()
    return ring, acc


@gluon.jit
def finish(ring, acc, steps, T: gl.constexpr, TOP: gl.constexpr):
    """Takes `steps` more steps, and waits for the sum."""
    for _ in range(steps):
        ring, acc = multiply(ring, acc, T, TOP)
    total = warpgroup_mma_wait(0, deps=[acc])
    if not T.precise:
        ring.previous().release()
    return ring, total


@gluon.jit
def sum_plain(ring, steps, T: gl.constexpr, TOP: gl.constexpr):
    acc = warpgroup_mma_init(gl.zeros([T.rows, T.n], gl.float32, accumulator_layout(T)))
    ring, acc = multiply(ring, acc, T, TOP, True)
    return finish(ring, acc, steps - 1, T, TOP)


@gluon.jit
def factors_of(slot, T: gl.constexpr, AXIS: gl.constexpr, FIRST: gl.constexpr, COUNT: gl.constexpr):
    """Of some rows or columns of the tile. Those of one block share a factor."""
    SPAN: gl.constexpr = T.spans[AXIS]
    factors = slot.buffers[2 + AXIS].slice(FIRST // SPAN, max(COUNT // SPAN, 1))
    return gl.expand_dims(factors.load(gl.SliceLayout(1 - AXIS, accumulator_layout(T, True))), 1 - AXIS)


@gluon.jit
def sum_blocks(ring, steps, T: gl.constexpr, TOP: gl.constexpr):
    """Each step's product is scaled on its way into the sum."""
    WIDTH: gl.constexpr = min(T.n, SCALE_BLOCK)
    zeros = gl.zeros([T.rows, WIDTH], gl.float32, accumulator_layout(T, True))
    totals = [zeros] * (T.n // WIDTH)
    for _ in range(steps):
        slot, ring = ring.wait()
        (a, b), left = operands(slot, T, TOP), factors_of(slot, T, 0, TOP, T.rows)
        rights = [factors_of(slot, T, 1, first, WIDTH) for first in gl.static_range(0, T.n, WIDTH)]
        for i, right in enumerate(rights):
            part = warpgroup_mma(a, b.slice(i * WIDTH, WIDTH, dim=1), zeros, use_acc=False)
            if i == len(rights) - 1:
                slot.release()
            totals[i] += part * (left * right)
    return ring, gl.cat(totals, dim=1) if len(totals) > 1 else totals[0]


@gluon.jit
def sum_int4(ring, steps, T: gl.constexpr, TOP: gl.constexpr):
    """Weights are unpacked into registers as whole numbers. Their scales multiply the few sums, not the weights."""
    GROUP: gl.constexpr = T.int4_group
    layout = accumulator_layout(T)
    words_layout, weights_layout = gl.DotOperandLayout(0, layout, 1), gl.DotOperandLayout(0, layout, 2)
    total = gl.zeros([T.rows, T.n], gl.float32, layout)
    for _ in range(steps):
        slot, ring = ring.wait()
        words, x = operands(slot, T, TOP)
        for i in gl.static_range(T.k // GROUP):
            scales, *zeros = [table.index(i).slice(TOP, T.rows) for table in slot.buffers[2:]]
            zero = zeros[0].load(gl.SliceLayout(1, weights_layout))[:, None] if len(zeros) > 0 else int4.MIDDLE
            offset = (gl.to_tensor(zero).to(gl.float32) + int4.offset_of(x.dtype)).to(x.dtype)
            codes = int4.unpacked(words.slice(i * GROUP // 8, GROUP // 8, dim=1).load(words_layout), x.dtype)
            weights = gl.convert_layout(codes, weights_layout, assert_trivial=True) - offset
            scale = scales.load(gl.SliceLayout(1, layout))[:, None].to(gl.float32)
            total += warpgroup_mma(weights, x.slice(i * GROUP, GROUP), gl.zeros_like(total), use_acc=False) * scale
        slot.release()
    return ring, total
