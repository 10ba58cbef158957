"""What torch programs do with a GPU. `gluon run -m pytest` runs these where torch has none."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

DEVICE = triton.runtime.driver.active.get_active_torch_device()


@gluon.jit
def scale_kernel(x, out, factor):
    at = gl.arange(0, 256, gl.BlockedLayout([1], [gl.warp_size()], [4], [0]))
    gl.store(out + at, gl.load(x + at) * factor)


def scaled(x, factor):
    assert x.is_cuda and x.device == DEVICE
    with torch.cuda.device(x.device):
        out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
        scale_kernel[(1,)](x.contiguous(), out, factor)
    return out


def ramp(**options):
    return torch.arange(256.0, device="cuda", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(256, device="cuda:0"),
        lambda: torch.ones(256, device=0),
        lambda: torch.ones(256, device=torch.device(0)),
        lambda: torch.ones(256, device=torch.cuda.current_device(), pin_memory=False),
        lambda: torch.ones(256).cuda(non_blocking=True),
        lambda: torch.ones(256, dtype=torch.int8).to("cuda", torch.float32),
        lambda: torch.ones(256, pin_memory=True).pin_memory().to(device=DEVICE, non_blocking=True),
        lambda: torch.ones(256).to(ramp()),
        lambda: torch.ones(256).type_as(ramp()),
        lambda: torch.ones(256).type(torch.cuda.FloatTensor),
        lambda: torch.ones_like(torch.empty(256), device="cuda"),
        lambda: torch.tensor([1.0] * 256, device="cuda"),
        lambda: torch.as_tensor(np.ones(256, "float32"), device="cuda"),
        lambda: ramp().new_ones(512)[256:].half().float(),
        lambda: torch.cat([ramp()[:128] * 0, ramp()[:128] * 0]).max(torch.tensor(1.0)).sort().values,
        lambda: torch.nn.functional.softmax(ramp()[:, None], 1).view(-1),
        lambda: copy.deepcopy(torch.ones(256, device="cuda")),
        lambda: gluon.empty_like(ramp()).fill_(1),
    ],
)
def test_ways_onto_the_device(make):
    x = make()
    assert (x.device.type, x.get_device(), x.is_cpu, x.type()) == ("cuda", 0, False, "torch.cuda.FloatTensor")
    torch.testing.assert_close(scaled(x, 3.0), torch.full([256], 3.0, device="cuda"))


def test_a_move_copies_and_staying_does_not():
    host, array = torch.zeros(256), np.zeros(256, "float32")
    x, y = host.cuda(), torch.as_tensor(array, device="cuda")
    before = x.cpu(), x.to("cpu")
    scale_kernel[(1,)](ramp(), x, 1.0)
    scale_kernel[(1,)](ramp(), y, 1.0)
    assert x[5] == 5 and not host.any() and not array.any() and not any(each.any() or each.is_cuda for each in before)
    assert x.cuda() is x and x.to("cuda") is x and x.to(DEVICE, torch.float32) is x and host.cpu() is host
    assert not host.copy_(x).is_cuda and not host.view_as(x).is_cuda and not torch.zeros_like(x, device="cpu").is_cuda
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device="cuda:1")


def test_default_devices():
    with torch.device("cuda"):
        assert torch.zeros(1).is_cuda and torch.nn.Linear(2, 2).weight.is_cuda and torch.as_tensor([1]).is_cuda
        assert not torch.zeros(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert scaled(torch.arange(256.0), 2.0)[3] == 6 and torch.get_default_device() == DEVICE
    finally:
        torch.set_default_device(None)
    assert not torch.zeros(1).is_cuda


@pytest.mark.parametrize(
    ("target", "capability", "warp"),
    [("sm_80", (8, 0), 32), ("sm_103", (10, 3), 32), ("gfx90a", (9, 0), 64), ("gfx950", (9, 5), 64)],
)
def test_the_chip_is_the_emulated_one(target, capability, warp):
    with gluon.device(f"emu:{target}") as chip:
        properties, is_amd = torch.cuda.get_device_properties("cuda"), target.startswith("gfx")
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and target in torch.cuda.get_device_name(0)
        assert torch.cuda.get_device_capability() == capability == (properties.major, properties.minor)
        assert (properties.multi_processor_count, properties.warp_size) == (chip.multiprocessors, warp)
        assert (bool(torch.version.hip), bool(torch.version.cuda)) == (is_amd, not is_amd)
        assert properties.gcnArchName == target and scaled(ramp(), 2.0)[255] == 510


def test_streams_and_events():
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        start.record()
        x = scaled(ramp(), 2.0)
        x.record_stream(stream)
        scale_kernel[(1,)](x, x, 2.0, stream=stream)
        end.record(stream)
    torch.cuda.current_stream().wait_event(end)
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and x[1] == 4 and torch.cuda.current_stream().cuda_stream == 0


def test_a_graph_runs_at_each_replay_and_not_at_its_capture():
    x, total, on_host, graph = ramp(), torch.zeros(256, device="cuda"), torch.zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = scaled(x + 1, 2.0).view(16, 16).t().flatten() + torch.ones(256, device="cuda")
        total += y
        total[1] = -1
        scale_kernel[(1,)](x, x, 10.0)
        noise = torch.rand(4, device="cuda")
        on_host += 1
    assert not total.any() and x[1] == 1
    graph.replay()
    first = noise.clone()
    assert (y[1], y[16], total[16], total[1], x[1]) == (35, 5, 5, -1, 10)
    graph.replay()
    assert (y[16], total[16], x[1], on_host[0]) == (23, 28, 100, 1) and not torch.equal(noise, first)


def test_random_numbers_repeat():
    def draw(seed):
        torch.cuda.manual_seed_all(seed)
        generator = torch.Generator(device="cuda").manual_seed(seed)
        assert generator.device.type == "cuda" and isinstance(torch.default_generator, torch.Generator)
        return torch.randn(4, device="cuda") + torch.randint(9, [4], device="cuda", generator=generator)

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng():
        torch.manual_seed(5)
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_memory_is_counted():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.empty(1 << 20, device="cuda")
    views = x[1:], x.view(2, -1), torch.empty(1 << 20)
    assert torch.cuda.memory_allocated() == before + (4 << 20)
    del x, views
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + (4 << 20))
    assert 0 < torch.cuda.mem_get_info()[0] <= torch.cuda.get_device_properties(0).total_memory


class Triple(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(context, x):
        return scaled(x, 3.0)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context, gradient):
        return scaled(gradient, 3.0)


def test_autograd_calls_kernels_both_ways():
    x = ramp(requires_grad=True)
    Triple.apply(x).sum().backward()
    (twice,) = torch.autograd.grad(Triple.apply(Triple.apply(x)), x, torch.ones_like(x))
    assert x.grad.is_cuda and (x.grad == 3).all() and twice.is_cuda and (twice == 9).all()


def test_a_model_trains():
    from torch.utils.checkpoint import checkpoint

    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 256).to("cuda"), torch.randn(4).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.compile(lambda: checkpoint(Triple.apply, model(x), use_reentrant=False).square().mean())()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2] and not model.cpu().weight.is_cuda
    with torch.autocast("cuda"):
        assert model.cuda()(x).dtype == torch.float16 and torch.is_autocast_enabled()


def test_a_custom_operator_for_cuda():
    @torch.library.custom_op("cases::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return scaled(x, 2.0)

    double.register_kernel("cpu")(lambda x: -x)
    x, graph = ramp(), torch.cuda.CUDAGraph()
    assert double(x)[2] == 4 and double(x).is_cuda and double(x.cpu())[2] == -2
    with torch.cuda.graph(graph):
        y = double(x)
    x += 1
    graph.replay()
    assert y[2] == 6


def test_products_of_halves_are_summed_in_fp32():
    a = torch.ones(8, 4096, device="cuda", dtype=torch.float16)
    for product in (a @ a.T, torch.nn.functional.linear(a, a), torch.einsum("ik,jk->ij", a, a)):
        assert product.is_cuda and product.dtype == torch.float16 and (product == 4096).all()
    assert torch.mm(a * 100, a.T, out_dtype=torch.float32)[0, 0] == 409600


def test_threads_see_the_device():
    results = []
    thread = threading.Thread(target=lambda: results.append(scaled(ramp(), 2.0)))
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        results.append(pool.submit(ramp).result())
    assert [(x.is_cuda, x[3]) for x in results] == [(True, 6), (True, 3)]


def test_saving_and_loading():
    torch.save([ramp(), torch.ones(1)], file := io.BytesIO())
    for location, places in ((None, [True, False]), ("cuda", [True, True]), ("cpu", [False, False])):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert [x.is_cuda for x in loaded] == places and loaded[0][7] == 7


def test_a_kernel_follows_a_table_of_pointers_and_no_further():
    @gluon.jit
    def gather_firsts(table, out, shift):
        source = gl.load(table + gl.program_id(0)).to(gl.pointer_type(gl.float32))
        gl.store(out + gl.program_id(0), gl.load(source + shift))

    parts, out = [ramp() + 5, ramp() + 7], torch.zeros(2, device="cuda")
    table = torch.tensor([part.data_ptr() for part in parts], device="cuda")
    gather_firsts[(2,)](table, out, 2)
    assert out.tolist() == [7, 9]
    with pytest.raises(gluon.KernelFault):
        gather_firsts[(2,)](table, out, 1 << 28)


def test_an_address_stands_for_its_tensor():
    class Handle:
        dtype = torch.float32

        def data_ptr(self):
            return x[256:].data_ptr()

    x, out = torch.arange(512.0, device="cuda"), ramp()
    compiled = scale_kernel[(1,)](Handle(), out, 2.0)
    compiled[(1, 1, 1)](out.data_ptr(), x.data_ptr(), 2.0)
    assert (out[1], x[1], x[256]) == (514, 1028, 256)
    compiled[(1, 1, 1)](Handle(), out, 3.0)
    assert out[1] == 771
    with pytest.raises(gluon.LaunchError, match="lies in no tensor"):
        compiled[(1, 1, 1)](4096, out, 2.0)


def test_references_for_attention():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q = torch.randn(1, 1, 128, 16, device="cuda")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 128, 128, device="cuda")
    torch.testing.assert_close(torch.compile(flex_attention)(q, q, q, block_mask=mask), expected)
