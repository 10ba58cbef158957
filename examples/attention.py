"""Flash attention, by the kernels that suit the device.

    python examples/attention.py

checks it and, on a GPU, times it. The kernels are in hopper_attention.py, hopper_attention_backward.py,
blackwell_attention.py and amd_attention.py.
"""

import math
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import gluon

sys.path.append(str(Path(__file__).parent))  # finds the kernels, however this file was imported

FAMILIES = {"sm_90": "hopper", "sm_100": "blackwell", "sm_103": "blackwell"}


@cache
def kernels_for(target):
    if target not in FAMILIES and not target.startswith("gfx"):
        raise ValueError(f"this example has attention kernels for {', '.join(FAMILIES)} and AMD, not for {target}")
    return import_module(f"{FAMILIES.get(target, 'amd')}_attention")


def check(q, k, v, scale):
    """Raises an error for inputs that no kernel takes."""
    q, k, v = map(gluon.array_info, (q, k, v))
    shapes = q.shape, k.shape, v.shape
    if not len(q.shape) == len(k.shape) == 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"q, k and v must be [batch, heads, length, head size] and match, but they are {shapes}")
    if 0 in k.shape[1:] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"there must be keys, and their heads must divide the query heads, but the shapes are {shapes}"
        )
    if q.shape[3] not in (64, 128, 256):
        raise ValueError(f"the head size must be 64, 128 or 256, not {q.shape[3]}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in ("fp16", "bf16"):
        raise TypeError(f"q, k and v must all be fp16 or all be bf16, not {q.dtype}, {k.dtype} and {v.dtype}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"the scale must be positive and finite, not {scale}")


def check_differentiable(q):
    if (target := gluon.device_of(q).target) != "sm_90" or q.shape[3] > 128:
        raise ValueError(
            f"the backward pass takes head sizes 64 and 128 on sm_90, not head size {q.shape[3]} on {target}. "
            "For the forward pass alone, use torch.no_grad()"
        )


def forward(q, k, v, causal, scale, lse=None):
    """The result. `lse`, a float32 array of [batch, heads, length], gets what `backward` needs."""
    o = gluon.empty_like(q)
    if 0 not in q.shape:
        kernels_for(gluon.device_of(q).target).launch(q, k, v, o, lse, causal, scale)
    return o


def backward(q, k, v, o, lse, do, causal, scale):
    """The gradients of q, k and v, given the gradient `do` of the result `o`."""
    check_differentiable(q)
    return import_module("hopper_attention_backward").backward(q, k, v, o, lse, do, causal, scale)


def addressable(tensor):
    """The torch tensor, or a copy if TMA cannot read it where it is."""
    *outer, inner = tensor.stride()
    fits = inner == 1 and tensor.data_ptr() % 16 == 0 and math.gcd(*outer) % 8 == 0
    return tensor if fits else tensor.new_empty(tensor.shape).copy_(tensor)


@cache
def differentiable(torch):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v, causal, scale):
            check_differentiable(q)
            lse = q.new_empty(q.shape[:3], dtype=torch.float32)
            o = forward(q, k, v, causal, scale, lse)
            context.save_for_backward(q, k, v, o, lse)
            context.options = causal, scale
            return o

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, do):
            if not do.numel():
                return *map(torch.zeros_like, context.saved_tensors[:3]), None, None
            return *backward(*context.saved_tensors, addressable(do), *context.options), None, None

    return Attention.apply


def attention(q, k, v, causal=False, scale=None):
    """`softmax(q @ k.T * scale) @ v` on fp16 or bf16 arrays of [batch, heads, length, head size].

    K and V may have fewer heads than Q, each shared by a group of neighbouring query heads, and another length. With
    `causal`, query i sees keys 0 to i. The scale defaults to `head size ** -0.5`. Torch tensors get gradients.
    """
    check(q, k, v, scale)
    causal, scale = bool(causal), q.shape[3] ** -0.5 if scale is None else float(scale)
    torch = sys.modules.get("torch")
    if torch and all(isinstance(x, torch.Tensor) for x in (q, k, v)):
        q, k, v = map(addressable, (q, k, v))
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return differentiable(torch)(q, k, v, causal, scale)
    return forward(q, k, v, causal, scale)


def reference(q, k, v, causal=False, scale=None):
    """The same in NumPy's float64."""
    import numpy as np

    q, k, v = (np.repeat(x.astype("float64"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def main():
    import numpy as np

    from gluon.testing import do_bench

    device, rng = gluon.device_of(), np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, 300, 128), "float32").astype("float16") for heads in (2, 1, 1))
    np.testing.assert_allclose(attention(q, k, v, causal=True), reference(q, k, v, causal=True), atol=4e-3)
    print(f"Causal attention on {device.name} ({device.model}) agrees with NumPy's float64.")
    if device.kind != "emu":
        shape, launch = (4, 16, 4096, 128), kernels_for(device.target).launch
        q, k, v, o = (device.array(rng.standard_normal(shape, "float32").astype("float16")) for _ in range(4))
        milliseconds = do_bench(lambda: launch(q, k, v, o, None, False, 128**-0.5), return_mode="median")
        print(f"{4 * math.prod(shape) * shape[2] / milliseconds / 1e9:.0f} TFLOP/s at {shape}, with no mask")


if __name__ == "__main__":
    main()
