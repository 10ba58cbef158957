"""For the library's tests on a GPU: attention in plain torch, written from its definition, and the measure."""

from itertools import pairwise

import pytest

import gluon

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)


@pytest.fixture(autouse=True)
def gpu():
    torch.manual_seed(0)
    with gluon.device(gluon.device_of(torch.empty(1, device="cuda"))):
        yield


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def signs(*shape):
    """Sums of their products are exact."""
    return torch.randint(-1, 2, shape, device="cuda").half()


def integers(*values):
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def plain_attention(q, k, v, sinks=None, causal=False, window_size=(-1, -1), softcap=0.0, **more):
    """`flash_attn_func` in the dtype of q. The user's functions take `(score, position, key)` and `(position, key)`."""
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    key = torch.arange(k.shape[2], device=q.device)
    position = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)[:, None]
    scores = q @ k.mT * more.get("softmax_scale", q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if "alibi_slopes" in more:
        scores = scores - more["alibi_slopes"][:, None, None] * (position - key).abs()
    if "score_mod" in more:
        scores = more["score_mod"](scores, position, key)
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((key >= position - left) | (left < 0)) & ((key <= position + right) | (right < 0))
    if "mask_mod" in more:
        seen = seen & more["mask_mod"](position, key)
    sinks = q.new_full(q.shape[1:2], -1e4) if sinks is None else sinks  # a row that sees no key gives zeros
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), sinks[:, None, None].expand(*q.shape[:3], 1)], 3)
    return (scores.softmax(3)[..., :-1].to(v.dtype) @ v).transpose(1, 2)


def plain_packed(q, k, v, *sinks, q_starts, k_starts, **options):
    spans = zip(pairwise(q_starts), pairwise(k_starts))
    parts = [plain_attention(q[None, a:b], k[None, c:d], v[None, c:d], *sinks, **options) for (a, b), (c, d) in spans]
    return torch.cat(parts, 1)[0]


def with_gradients(function, inputs, gradient):
    if gradient is None:
        return [function(*inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result, leaves, gradient.to(result.dtype))]


def assert_close_as_torch(found, plain, inputs, gradient=None):
    """`found` is from `with_gradients`. Against float64, it may err twice as much as `plain` in the inputs' dtype."""
    exact = with_gradients(plain, [x.double() for x in inputs], gradient)
    for i, (ours, peer, want) in enumerate(zip(found, with_gradients(plain, inputs, gradient), exact, strict=True)):
        assert (ours.shape, ours.dtype) == (peer.shape, peer.dtype)
        error, allowed = ((x - want).abs().max().item() for x in (ours, peer))
        if want.numel() <= 8:  # the sinks: too few for torch's largest error to be more than luck
            allowed = max(allowed, 2 * torch.finfo(ours.dtype).eps * max(want.abs().max().item(), 1))
        assert error <= 2 * allowed + 1e-5, f"result {i} is off by {error}, and torch's by {allowed}"
