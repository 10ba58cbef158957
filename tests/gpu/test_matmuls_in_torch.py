"""The library's matmuls at a model's sizes, in graphs and on several streams. Sums of -1, 0 and 1 are exact."""

from itertools import pairwise

import pytest

from gluon.kernels import grouped_matmul, matmul, pack_int4
from support.in_torch import gpu, signs, torch  # noqa: F401


def exact(a, b):
    return (a.double() @ b.double()).half()


@pytest.mark.parametrize("n, k", [(1536, 8960), (4096, 4096), (14336, 4096), (50257, 1001)])
def test_token_counts(n, k):
    weights = signs(n, k).T
    for m in 1, 17, 64, 100, 200, 333, 1100:
        x = signs(m, k)
        assert torch.equal(matmul(x, weights), exact(x, weights)), m


def test_layers_that_overlap_in_a_graph():
    x, layers = signs(7, 4096), [signs(4096, 4096).T for _ in range(4)]

    def chain(multiply):
        y = x
        for first, second in pairwise(layers):
            y = multiply(multiply(y, first).sign(), second).sign()
        return y

    chain(matmul)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(matmul)
    for _ in range(3):
        x.copy_(signs(7, 4096))
        graph.replay()
        assert torch.equal(y, chain(exact))


def test_groups_on_two_streams():
    x, experts = signs(4000, 1024), signs(4, 1024, 2048)
    bounds = (0, 1500, 1500, 1537, 4000), (0, 1, 2000, 3999, 4000)
    ends, results = [torch.tensor(each[1:], device="cuda", dtype=torch.int32) for each in bounds], []
    torch.cuda.synchronize()
    for each in ends:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(grouped_matmul(x, experts, each))
    torch.cuda.synchronize()
    for result, each in zip(results, bounds):
        assert torch.equal(result, torch.cat([exact(x[i:j], w) for (i, j), w in zip(pairwise(each), experts)]))


@pytest.mark.parametrize("m", [1, 16, 300])
def test_int4_weights(m):
    x, codes = signs(m, 8192), torch.randint(16, (8192, 4096), device="cuda", dtype=torch.int8)
    assert torch.equal(matmul(x, pack_int4(codes, x.new_full((64, 4096), 0.25))), exact(x, (codes - 8) / 4))
