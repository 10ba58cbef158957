"""The examples on torch tensors, at sizes that need a real GPU."""

import pytest

import gluon
from attention import attention
from matmul import matmul
from paged_decode import paged_decode

torch = pytest.importorskip("torch")
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)


@pytest.fixture(autouse=True)
def gpu():
    torch.manual_seed(0)
    with gluon.device("cuda"):
        yield


def fused(q, k, v, causal):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def results(fn, q, k, v, do, causal):
    if q.shape[3] == 256:
        return [fn(q, k, v, causal)]
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    o = fn(*leaves, causal)
    return [o, *torch.autograd.grad(o, leaves, do)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("heads, kv_heads, queries, keys", [(8, 8, 2048, 2048), (12, 3, 1001, 1001), (4, 1, 77, 4500)])
def test_attention_errs_at_most_twice_as_much_as_torch(heads, kv_heads, queries, keys, size, causal, dtype):
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
    arrays = [torch.randn(3, *shape, size, device="cuda", dtype=dtype).transpose(1, 2) for shape in shapes]
    wanted = results(fused, *(x.double() for x in arrays), causal)
    for want, ours, theirs in zip(wanted, results(attention, *arrays, causal), results(fused, *arrays, causal)):
        assert (ours - want).abs().max() <= 2 * (theirs - want).abs().max()


def test_attention_needs_memory_in_proportion_to_the_length():
    q, k, v = (torch.randn(1, 2, 65536, 64, device="cuda", dtype=torch.float16, requires_grad=True) for _ in range(3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(q, k, v, causal=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * q.nbytes


def test_paged_decode_reaches_past_32_bit_offsets():
    k, v = (torch.empty(140_000, 16, 8, 128, device="cuda", dtype=torch.float16) for _ in range(2))
    table = torch.arange(len(k) - 64, len(k), device="cuda", dtype=torch.int32).view(2, 32)
    assert table.min().item() * k.stride(0) > 2**31
    k[-64:].normal_(), v[-64:].normal_()
    q = torch.randn(2, 32, 128, device="cuda", dtype=torch.float16)
    want = fused(q[:, :, None].double(), *(x[table].flatten(1, 2).transpose(1, 2).double() for x in (k, v)), False)
    got = paged_decode(q, k, v, table, table.new_full((2,), 512))
    torch.testing.assert_close(got.double(), want[:, :, 0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("m, n, k", [(1, 4096, 4096), (5000, 3000, 4104), (777, 1000, 8), (66000, 33000, 64)])
def test_a_chain_of_matmuls(m, n, k):
    """Each launch overlaps the one before, whose result it reads."""
    a, b, c = (torch.randint(-1, 2, shape, device="cuda").half() for shape in ((m, k), (k, n), (n, 64)))
    assert torch.equal(matmul(matmul(a, b), c), ((a @ b).float() @ c.float()).half())
