"""Ampere's and Hopper's builtins, and warp specialization."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia import ampere, hopper
from gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
from gluon.nvidia.hopper import TensorDescriptor
from support.tiles import FP8, LINE, assert_same, check, load_tile, offsets, poison, random, some, store_tile


def small(dtype, shape, seed=0):
    """Whole numbers whose products and sums are exact in every dtype."""
    return (random("int8", shape, seed) >> 5).astype(dtype)


def matmul_case(dtype, m, n, k):
    a, b, c = small(dtype, (m, k)), small(dtype, (k, n), 1), small("int32" if dtype == "int8" else "float32", (m, n), 2)
    return a, b, c, (a.astype(float) @ b.astype(float) + c).astype(c.dtype)


def described(array, block):
    return TensorDescriptor.from_tensor(
        array, block, gl.NVMMASharedLayout.get_default_for(block, gluon.dtype_of(array))
    )


@gluon.jit
def ready_barrier(count=1):
    bar = mbarrier.allocate_mbarrier()
    mbarrier.init(bar, count)
    return bar


@gluon.jit
def ampere_product(a, b, c):
    layout = gl.mma_layout_for(c.shape, a.dtype, warpgroup=False)
    a = gl.convert_layout(a, gl.operand_layout_for(0, layout, a.dtype))
    b = gl.convert_layout(b, gl.operand_layout_for(1, layout, b.dtype))
    return (ampere.mma_v2(a, b, gl.convert_layout(c, layout)),)


MMA_DTYPES = ["float16", "bfloat16", "float32", "int8", *FP8]


@pytest.mark.parametrize("dtype", some(MMA_DTYPES, "bfloat16", "int8"))
def test_mma_v2(dtype):
    *inputs, want = matmul_case(dtype, 32, 32, 32)
    check(ampere_product, inputs, [want])


@gluon.jit
def staged(x):
    return gl.allocate_shared_memory(x.dtype, x.shape, gl.NVMMASharedLayout.get_default_for(x.shape, x.dtype), x)


@gluon.jit
def hopper_product(a, bt, c):
    layout = gl.mma_layout_for(c.shape, a.dtype)
    c, a_shared, b = gl.convert_layout(c, layout), staged(a), staged(bt).permute([1, 0])
    hopper.fence_async_shared()
    from_shared = warpgroup_mma(a_shared, b, c)
    a = gl.convert_layout(a, gl.operand_layout_for(0, layout, a.dtype))
    pending = warpgroup_mma(a, b, c, use_acc=gl.program_id(0) > 0, is_async=True)
    return from_shared, warpgroup_mma_wait(0, [pending, b])[0] + c


@pytest.mark.parametrize("dtype", some(MMA_DTYPES, "float16", "float8_e4m3fn"))
def test_wgmma_with_a_in_shared_memory_and_in_registers(dtype):
    a, b, c, want = matmul_case(dtype, 64, 32, 32)
    check(hopper_product, [a, b.T.copy(), c], [want, want])


@gluon.jit
def ragged_product(a, bt, out, N: gl.constexpr):
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    a_tile, b_tile = fetch(a, [0, 0]), fetch(bt, [0, 0])
    product = warpgroup_mma(a_tile, b_tile.permute([1, 0]), gl.full([64, N], 1, gl.float32, layout))
    store_tile(out, product - gl.max(product, 1)[:, None])


@pytest.mark.parametrize("n", some([176, 192], 176))
def test_extents_that_are_no_power_of_two(n):
    a, bt, out = small("float16", (64, 64)), small("float16", (n, 64), 1), poison((64, n), "float32")
    ragged = TensorDescriptor.from_tensor(bt, [n, 64], gl.NVMMASharedLayout(128, 16, ragged=True))
    ragged_product[(1,)](described(a, [64, 64]), ragged, out, n)
    product = a.astype(float) @ bt.T
    assert_same(out, product - product.max(1, keepdims=True))


@gluon.jit
def refill(a, b, out, steps):
    plane = gl.BlockedLayout([1, 8], [8, 4], [8, 1], [1, 0])
    a_tile = staged(load_tile(a, [128, 32], plane))
    b_tile = gl.allocate_shared_memory(gl.float16, [32, 32], gl.NVMMASharedLayout(64, 16))
    acc = gl.zeros([128, 32], gl.float32, gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 32, 16]))
    for step in range(steps):
        ampere.async_copy.async_load(b_tile, b + step * 1024 + offsets([32, 32], plane))
        ampere.async_copy.commit_group()
        ampere.async_copy.wait_group(0)
        hopper.fence_async_shared()
        pending = warpgroup_mma(a_tile, b_tile, acc, is_async=True)
        gl.barrier()
        acc = warpgroup_mma_wait(0, [pending])
    store_tile(out, acc)


def test_a_tile_is_refilled_only_after_both_warpgroups_have_read_it():
    a, b, out = small("float16", (128, 32)), small("float16", (3, 32, 32), 1), poison((128, 32), "float32")
    refill[(1,)](a, b, out, 3, num_warps=8)
    assert_same(out, a.astype(float) @ b.sum(0))


@gluon.jit
def copy_with_mbarrier(src, dst, n):
    i = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    buffer = gl.allocate_shared_memory(src.dtype.element_ty, [512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    bar = ready_barrier(128)
    ampere.async_copy.async_copy_global_to_shared(buffer, src + i, i < n)
    ampere.async_copy.mbarrier_arrive(bar, increment_count=False)
    ampere.mbarrier.wait(bar, 0)
    store_tile(dst, buffer.load(LINE))


@pytest.mark.target("sm_80")
@pytest.mark.parametrize("dtype", some(["int8", "float16", "float32", "int64"], "int8", "float32"))
def test_async_copy_fills_masked_elements_with_zero(dtype):
    x, out = random(dtype, 400), poison(512, dtype)
    copy_with_mbarrier[(1,)](x, out, 400)
    assert_same(out, np.pad(x, (0, 112)))


@gluon.jit
def fetch(desc, at):
    tile, bar = gl.allocate_shared_memory(desc.dtype, desc.block_shape, desc.layout), ready_barrier()
    tma.prefetch(desc, at)
    mbarrier.expect(bar, bytes_per_cta=desc.nbytes_per_cta)
    tma.async_load(desc, at, bar, tile)
    mbarrier.wait(bar, 0)
    mbarrier.invalidate(bar)
    return tile


@gluon.jit
def move_block(src, dst):
    rank: gl.constexpr = len(src.block_shape)
    dst = tma.make_tensor_descriptor(dst, src.shape, [*src.strides[:-1], 1], src.block_shape, src.layout)
    tma.async_store(dst, [0] * rank, fetch(src, [1] * (rank - 1) + [16]))
    tma.store_wait(0)


@pytest.mark.parametrize("rank, dtype", [(1, "float32"), (2, "uint8"), (3, "bfloat16"), (4, "int64"), (5, "float16")])
def test_tma_of_every_rank_with_descriptors_from_host_and_kernel(rank, dtype):
    shape, block = (3, 3, 3, 8, 48)[-rank:], [2, 2, 2, 8, 64][-rank:]
    x, out = random(dtype, shape), poison(shape, dtype)
    loaded = np.pad(x, [(0, extent) for extent in block])[(*[slice(1, None)] * (rank - 1), slice(16, None))]
    want, inside = out.copy(), tuple(map(slice, np.minimum(shape, block)))
    want[inside] = loaded[inside]
    move_block[(1,)](described(x, block), out)
    assert_same(out, want)


@gluon.jit
def combine_blocks(src, dst, OPS: gl.constexpr):
    tile = fetch(src, [0, 0])
    for k, op in enumerate(OPS):
        op(dst, [8 * k, 0], tile)
    tma.store_wait(0)


@pytest.mark.parametrize("dtype", some(["int32", "uint32", "float16"], "uint32"))
def test_tma_reductions(dtype):
    pairs = {"add": np.add, "min": np.minimum, "max": np.maximum}
    pairs |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor} if "int" in dtype else {}
    x, table = random(dtype, (8, 32)), random(dtype, (8 * len(pairs), 32), seed=1)
    want = np.concatenate([ufunc(x, part) for ufunc, part in zip(pairs.values(), np.split(table, len(pairs)))])
    ops = tuple(getattr(tma, f"async_atomic_{name}") for name in pairs)
    combine_blocks[(1,)](described(x, [8, 32]), described(table, [8, 32]), ops)
    assert_same(table, want)


@gluon.aggregate
class Ring:
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    stages: gl.constexpr = 2

    @gluon.jit
    def produce(self, a, b, steps):
        for step in range(steps):
            slot = step % self.stages
            mbarrier.wait(self.free.index(slot), step // self.stages & 1 ^ 1)
            mbarrier.expect(self.full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
            tma.async_load(a, [0, step * 32], self.full.index(slot), self.a.index(slot))
            tma.async_load(b, [step * 32, 0], self.full.index(slot), self.b.index(slot))

    @gluon.jit
    def consume(self, steps):
        acc = warpgroup_mma_init(gl.zeros([64, 32], gl.float32, gl.mma_layout_for([64, 32], gl.float16)))
        for step in range(steps):
            slot = step % self.stages
            mbarrier.wait(self.full.index(slot), step // self.stages & 1)
            acc = warpgroup_mma(self.a.index(slot), self.b.index(slot), acc, is_async=True)
            acc = warpgroup_mma_init(warpgroup_mma_wait(1, [acc]))
            mbarrier.arrive_per_warp(self.free.index((step + 1) % self.stages), pred=step > 0)
        return warpgroup_mma_wait(0, [acc])


@gluon.jit(do_not_specialize=["steps"])
def ring_product(a, b, out, steps):
    tiles = [gl.allocate_shared_memory(desc.dtype, [2] + desc.block_shape, desc.layout) for desc in (a, b)]
    ring = Ring(*tiles, mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2))
    for slot in gl.static_range(2):
        mbarrier.init(ring.full.index(slot), 1)
        mbarrier.init(ring.free.index(slot), gl.num_warps())
    store_tile(out, gl.warp_specialize([(ring.consume, (steps,)), (ring.produce, (a, b, steps))], [1]))


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_rings_with_few_trips(steps):
    a, b, out = small("float16", (64, 160)), small("float16", (160, 32), 1), poison((64, 32), "float32")
    ring_product[(1,)](described(a, [64, 32]), described(b, [32, 32]), out, steps)
    assert_same(out, a[:, : 32 * steps].astype(float) @ b[: 32 * steps])


@gluon.jit
def add_reversed(a, b, out):
    i = gl.arange(0, 256, gl.BlockedLayout([1], [gl.warp_size()], [gl.num_warps()], [0]))
    gl.store(out + i, gl.load(a + i) + gl.load(b + 255 - i) + gl.sum(i))


@gluon.jit
def two_regions(x, mid, out, FIRST: gl.constexpr, SECOND: gl.constexpr):
    if gl.program_id(0) > 0:
        return
    gl.warp_specialize([(add_reversed, (x, x, mid)), (add_reversed, (x + 256, x, mid + 256))], [FIRST], [40])
    gl.warp_specialize([(add_reversed, (mid + 256, x, out)), (add_reversed, (mid, mid, out + 256))], [SECOND], [40])


@pytest.mark.parametrize("first, second", [(8, 1), (1, 4)])
def test_regions_with_different_worker_counts(first, second):
    x, mid, out = random("int32", (2, 256)), poison((2, 256), "int32"), poison((2, 256), "int32")
    two_regions[(2,)](x, mid, out, first, second, maxnreg=96)
    low, high = x + x[0, ::-1] + 32640
    assert_same(out, [high + x[0, ::-1] + 32640, low + low[::-1] + 32640])


@gluon.jit
def in_turn(log, TURN: gl.constexpr):
    if TURN:
        hopper.named_barrier.sync(4, 8)
    gl.store(log + TURN + 1, gl.load(log + TURN) * 10 + TURN)
    if not TURN:
        hopper.named_barrier.arrive(4, 8)


@gluon.jit
def taking_turns(log):
    hopper.grid_dependency_wait()
    gl.warp_specialize([(in_turn, (log, 1)), (in_turn, (log, 0))], [4])
    hopper.launch_dependents()


def test_named_barriers_order_partitions():
    log = np.int32([7, 0, 0])
    taking_turns[(1,)](log, launch_pdl=True)
    assert_same(log, [7, 70, 701])


@gluon.jit
def across_ctas(x, COLUMNS: gl.constexpr):
    return x + gl.num_ctas(), gl.sum(x, 1), gl.sum(x, 0), gl.convert_layout(x, COLUMNS)


def test_a_program_of_two_ctas():
    rows, columns = (gl.BlockedLayout([1, 2], [4, 8], [2, 2], [1, 0], [split]) for split in ([1, 0], [0, 1]))
    x = random("int32", (16, 64))
    check(across_ctas, [x], [x + 2, x.sum(1, "int32"), x.sum(0, "int32"), x], columns, layout=rows, num_ctas=2)


@gluon.jit
def shared_load(src, out):
    rank = hopper.cluster.rank()
    tile = gl.allocate_shared_memory(src.dtype, [2] + src.block_shape, src.layout)
    landed, seen = ready_barrier(), ready_barrier()
    mbarrier.expect(landed, 2 * src.block_type.nbytes)
    hopper.cluster.barrier()
    tma.async_load(src, [rank * 8, 0], landed, tile.index(rank), multicast=0b11)
    mbarrier.wait(landed, 0)
    mbarrier.arrive(seen, cta=1 - rank)
    mbarrier.wait(seen, 0)
    store_tile(out + rank * 256, tile.index(1 - rank).load(gl.blocked_layout_for([8, 32], src.dtype)))
    hopper.cluster.barrier()


def test_multicast_and_remote_arrivals():
    x, out = random("float32", (16, 32)), poison((16, 32), "float32")
    shared_load[(2,)](described(x, [8, 32]), out, cluster_size=2)
    assert_same(out, np.roll(x, 8, 0))
