"""A repeated call of attention hands the driver the same bytes as a full one."""

import pytest

from gluon.kernels import attention, flash_attn_with_kvcache, replays
from gluon_runtime.dispatch import forget_all
from gluon_runtime.elements import ITEMSIZE
from support.launches import forget_plans


def sizes_of(param):
    if param.kind == "descriptor":
        rank = len(param.tile.block_shape)
        return [128, *[4] * rank, *[8] * rank]
    return [8 if param.kind == "pointer" else ITEMSIZE[param.dtype]]


def prefill(new):
    return attention, [new((2, heads, 4000, 64), "fp16") for heads in (8, 2, 2)] + [True]


def decoding(new):
    q, caches, rows = new((3, 1, 8, 64), "bf16"), [(900, 16, 2, 64)] * 2, [(3, 1, 2, 64)] * 2
    arrays = [new(shape, "bf16") for shape in (*caches, *rows, (4096, 16), (4096, 16))]
    return flash_attn_with_kvcache, [q, *arrays, new(3, "i32"), None, None, new((3, 256), "i32")]


@pytest.mark.parametrize("case", [prefill, decoding])
def test_a_replay_submits_what_a_full_call_does(case, driver, cuda, monkeypatch):
    through_python, launch, allocate, made = [], replays.launch, cuda.empty, {}

    def sized(kernel, grid, *args, **options):
        params = kernel.warmup(*args, **options).program.metadata.params
        driver.sizes[kernel.name] = [size for param in params for size in sizes_of(param)]
        through_python.append(kernel.name)
        return launch(kernel, grid, *args, **options)

    def submitted(function, args):
        driver.launches.clear()
        return function(*args).address, [*driver.launches]

    monkeypatch.setattr(replays, "launch", sized)
    forget_plans()
    first, second = case(allocate), case(allocate)
    submitted(*first)

    def same_memory(shape, dtype):
        """The n-th allocation of both calls gets the same array."""
        return made.setdefault(next(order), allocate(shape, dtype))

    monkeypatch.setattr(cuda, "empty", same_memory)
    count, order = len(through_python), iter(range(100))
    replayed = submitted(*second)
    assert len(through_python) == count == len(replayed[1])
    forget_all()
    order = iter(range(100))
    assert submitted(*second) == replayed and len(through_python) == 2 * count
