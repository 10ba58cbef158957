"""The library as torch's operators: under Inductor and opcheck, in CUDA graphs, and on several streams."""

from functools import partial
from itertools import pairwise

import pytest

import gluon
import gluon.language as gl
from gluon import kernels
from support.in_torch import (
    assert_close_as_torch,
    gpu,  # noqa: F401
    integers,
    normal,
    plain_attention,
    plain_packed,
    signs,
    torch,
    with_gradients,
)


@gluon.jit
def steeper(score, batch, head, position, key, factor):
    return score * factor


@gluon.jit
def leaky(acc, rows, columns, slope):
    return gl.where(acc > 0, acc, slope * acc)


def block(x, w, bias, sinks, experts, ends):
    """Every function that has gradients, with views and torch's own operators between them."""
    qkv = kernels.matmul(x, w.T, bias=bias, epilogue=leaky, epilogue_args=(0.5,)).view(1, -1, 3, 2, 64)
    y = kernels.flash_attn_qkvpacked_func(qkv, causal=True, sinks=sinks, score_mod=steeper, mod_args=(2.0,))
    y = kernels.attention(*[y.transpose(1, 2)] * 3).transpose(1, 2)[0] + x.view(-1, 2, 64)
    starts = torch.nn.functional.pad(ends, (1, 0))
    y = kernels.flash_attn_varlen_func(y, y * 0.5, y, starts, starts, len(y), len(y))
    return kernels.grouped_matmul(y.flatten(1), experts, ends)


def plain_block(x, w, bias, sinks, experts, starts):
    qkv = torch.nn.functional.leaky_relu(x @ w.T + bias, 0.5).view(1, -1, 3, 2, 64)
    y = plain_attention(*qkv.unbind(2), sinks, causal=True, softmax_scale=0.25)
    y = plain_attention(y, y, y)[0] + x.view(-1, 2, 64)
    y = plain_packed(y, y * 0.5, y, q_starts=starts, k_starts=starts).flatten(1)
    return torch.cat([y[i:j] @ expert for (i, j), expert in zip(pairwise(starts), experts)])


def block_inputs(tokens):
    return [normal(tokens, 128), normal(384, 128) / 12, normal(384), normal(2), normal(3, 128, 128) / 12]


@pytest.mark.parametrize("options", [None, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_block_with_its_gradients(options):
    torch.compiler.reset()
    layer = block if options is None else torch.compile(block, fullgraph=True, **options)
    for step, tokens in enumerate([300, 333, 401] if options == {"dynamic": True} else [300] * 4):
        inputs, gradient, starts = block_inputs(tokens), normal(tokens, 128), (0, 10 * step, 200, tokens)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = with_gradients(partial(layer, ends=integers(*starts[1:])), inputs, gradient)
        assert_close_as_torch(found, partial(plain_block, starts=starts), inputs, gradient)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def decode(q, k, v, k_cache, v_cache, lengths, table):
    out = kernels.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table)
    lengths += 1
    return out


def captured(function, *args):
    """A function that replays the call, and returns its results."""
    function(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function(*args)
    return lambda *_: graph.replay() or results


@pytest.mark.parametrize("mode", ["graph", "default", "reduce-overhead"])
def test_decoding_follows_its_cache(mode):
    """The keys are split, so there is a workspace."""
    torch.compiler.reset()
    new, caches = [normal(2, 1, heads, 128) for heads in (8, 2, 2)], [normal(128, 64, 2, 128) for _ in "kv"]
    lengths, table = integers(3000, 61), torch.randperm(128, device="cuda").int().view(2, 64)
    for written in *caches, lengths:
        torch._dynamo.mark_static_address(written)
    args = *new, *caches, lengths, table
    step = captured(decode, *args) if mode == "graph" else torch.compile(decode, fullgraph=True, mode=mode)
    for _ in range(4):
        for x in new:
            x.normal_()
        out = step(*args)
        for i, end in enumerate(lengths.tolist()):
            k, v = (x[table[i]].flatten(0, 1)[None, :end] for x in caches)
            assert torch.equal(k[0, -1], new[1][i, 0]) and torch.equal(v[0, -1], new[2][i, 0])
            assert_close_as_torch([out[i, None]], plain_attention, [new[0][i, None], k, v])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_graph_of_a_training_step_follows_its_contents():
    inputs, gradient, ends = block_inputs(300), normal(300, 128), integers(100, 200, 300)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        replay = captured(with_gradients, partial(block, ends=ends), inputs, gradient)
    torch.cuda.synchronize()
    for starts in (0, 0, 299, 300), (0, 129, 130, 300):
        for old, new in zip([*inputs, ends], [*block_inputs(300), integers(*starts[1:])]):
            old.copy_(new)
        assert_close_as_torch(replay(), partial(plain_block, starts=starts), inputs, gradient)


@pytest.mark.parametrize("k", [4096, 4001], ids=["clusters", "workspace"])
def test_a_graph_of_split_k_follows_its_contents(k):
    a, b = signs(5, k), signs(k, 512)
    replay = captured(partial(kernels.matmul, splits=4), a, b)
    for _ in range(3):
        a.copy_(signs(5, k))
        assert torch.equal(replay(), (a.double() @ b.double()).half())


def test_calls_on_two_streams_overlap_and_never_wait():
    def work(inputs, gradient, ends, q, cache):
        results = with_gradients(partial(block, ends=ends), inputs, gradient)
        return results, kernels.flash_attn_with_kvcache(q, cache, cache)

    starts, streams = (0, 100, 200, 300), [torch.cuda.Stream() for _ in range(2)]
    jobs = [
        (block_inputs(300), normal(300, 128), integers(*starts[1:]), normal(1, 1, 8, 128), normal(1, 9000, 2, 128))
        for _ in streams
    ]
    alone = []
    for stream, job in zip(streams, jobs):  # this also compiles, and fills each stream's pool of memory
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            alone.append(torch.utils._pytree.tree_map(torch.Tensor.cpu, work(*job)))
    torch.cuda._sleep(1 << 30)  # both streams start when this ends
    gate, found = torch.cuda.current_stream().record_event(), []
    for stream, job in zip(streams, jobs):
        with torch.cuda.stream(stream):
            gate.wait()
            found.append(work(*job))
    assert not gate.query()
    torch.cuda.synchronize()
    for ((result, *gradients), out), ((same, *others), _), (*_, q, cache) in zip(found, alone, jobs):
        assert torch.equal(result.cpu(), same)
        for ours, other in zip(gradients, others):  # the order of dQ's sums varies, which changes some roundings
            assert (ours.cpu() - other).abs().max() <= 2 * torch.finfo(other.dtype).eps * other.abs().max().clamp(min=1)
        assert_close_as_torch([out], plain_attention, [q, cache, cache])


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps the first call of each of the library's operators."""

    def __init__(self):
        super().__init__()
        self.args = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gluon":
            self.args.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


def test_opcheck():
    new, caches = [normal(2, 1, heads, 128) for heads in (8, 2, 2)], [normal(2, 64, 2, 128) for _ in "kv"]
    with Calls() as calls:
        with_gradients(partial(block, ends=integers(100, 200, 300)), block_inputs(300), normal(300, 128))
        decode(*new, *caches, integers(5, 9), None)
    assert len(calls.args) == 5
    for operator, args in calls.args.items():
        has_gradients = operator.__name__.split(".")[0] in ("attention", "matmul", "grouped_matmul")
        leaf = lambda x: x.detach().requires_grad_(has_gradients and x.is_floating_point())  # noqa: B023, E731
        args = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args)
        torch.library.opcheck(operator, args, atol=0.02, rtol=0.02)  # the order of dQ's sums varies


def test_quantized_products_compile():
    x, codes = signs(20, 256), torch.randint(16, (256, 128), device="cuda")
    weights, b = kernels.pack_int4(codes, x.new_full((2, 128), 0.25)), signs(128, 256).T
    scales = {"a_scale": torch.full((20, 2), 0.5, device="cuda"), "b_scale": torch.ones(2, 1, device="cuda")}

    @torch.compile(fullgraph=True)
    def both(x, b):
        a, b = (each.to(torch.float8_e4m3fn) for each in (x, b))
        return kernels.matmul(x, weights), kernels.matmul(a, b, **scales, out_dtype=torch.half)

    for found, wanted in zip(both(x, b), ((codes - 8) / 4, b / 2)):
        assert torch.equal(found, (x.double() @ wanted.double()).half())


@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_arrays_of_other_libraries(name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    library = pytest.importorskip(name)
    *inputs, gradient = (normal(2, 500, 4, 64, dtype=torch.half) for _ in range(4))
    a, b = signs(100, 256), signs(2, 256, 128)
    for _ in range(2):  # the second call is a replay
        q, k, v, dout, x, w, first, ends = (
            library.asarray(each.cpu().numpy()) for each in (*inputs, gradient, a, b, b[0], integers(30, 100))
        )
        out, lse = kernels.flash_attn_func(q, k, v, causal=True, return_softmax_lse=True)
        results = [out, *kernels.flash_attn_backward(dout, q, k, v, out, lse, causal=True)]
        results += kernels.matmul(x, first), kernels.grouped_matmul(x, w, ends)
        assert {type(result) for result in results} == {type(q)}
        *found, dense, grouped = (torch.from_dlpack(result).cuda() for result in results)
        assert_close_as_torch(found, partial(plain_attention, causal=True), inputs, gradient)
        assert torch.equal(dense, a @ b[0]) and torch.equal(grouped, torch.cat([a[:30] @ b[0], a[30:] @ b[1]]))


def test_a_model_of_transformers_generates_the_same_tokens():
    pytest.importorskip("transformers")
    import hugging_face

    hugging_face.main()
