"""The public functions. They only sort their arguments, in Python that torch.compile can trace."""

from __future__ import annotations

from typing import Any

from gluon.kernels.flash import autograd
from gluon.kernels.flash.cache import Update
from gluon.kernels.flash.checks import CACHED, HEADS_FIRST, PACKED, ROWS_FIRST, Inputs, Options
from gluon.kernels.handles import handle_of

Window = tuple[int, int]


def _is_integer(value: Any) -> bool:
    """torch.export passes symbols, which `int` would turn into constants."""
    return isinstance(value, int) or type(value).__name__ == "SymInt"


def _integer(name: str, value: Any) -> int:
    if type(value) is int or _is_integer(value):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def _options(
    layout: str, scale: Any, causal: Any, window: Any, softcap: Any, score_mod: Any, mask_mod: Any, *rest: Any
) -> Options:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size must be (left, right), with -1 for no limit, not {window!r}")
    return Options(
        layout,
        None if scale is None else float(scale),
        bool(causal),
        _integer("each of window_size", window[0]),
        _integer("each of window_size", window[1]),
        float(softcap or 0),
        None if score_mod is None else handle_of(score_mod, "score_mod"),
        None if mask_mod is None else handle_of(mask_mod, "mask_mod"),
        *rest,
    )


def _mod_args(mod_args: Any, options: Options) -> tuple:
    if not isinstance(mod_args, (tuple, list)):
        raise TypeError(f"mod_args must be a tuple of arrays and numbers, not {type(mod_args).__name__}")
    if len(mod_args) and options.score_mod is None and options.mask_mod is None:
        raise ValueError("mod_args are the last arguments of score_mod and mask_mod, but neither is given")
    return tuple(mod_args)


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(f"attention has no dropout, so dropout_p must be 0.0, not {dropout_p}")


def _packing(cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any) -> tuple[int, int]:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("packed sequences need both cu_seqlens_q and cu_seqlens_k, as int32 arrays of (batch + 1,)")
    return _integer("max_seqlen_q", max_seqlen_q), _integer("max_seqlen_k", max_seqlen_k)


def _results(o: Any, lse: Any, return_attn_probs: bool, return_softmax_lse: bool) -> Any:
    return (o, lse, None) if return_attn_probs else (o, lse) if return_softmax_lse else o


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, scale: float | None = None, *,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, sinks: Any = None,
    score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (),
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
    deterministic: bool = False, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`softmax(q @ k.T * scale) @ v` on arrays of [batch, heads, length, head size], as in torch.

    Query i is at position i, so with `causal` it sees keys 0 to i. The scale is positive, and defaults to
    `head size ** -0.5`. There must be keys. The dtypes, heads and gradients are as in `flash_attn_func`, and so are
    `window_size`, `softcap`, `alibi_slopes`, `sinks`, `score_mod`, `mask_mod`, `mod_args`, `q_descale`, `k_descale`,
    `v_descale`, `deterministic` and `return_softmax_lse`.

    Targets: all.
    """
    options = _options(HEADS_FIRST, scale, causal, window_size, softcap, score_mod, mask_mod, bool(deterministic))
    inputs = Inputs(alibi_slopes, sinks, q_descale, k_descale, v_descale)
    o, lse = autograd.forward(q, k, v, inputs, _mod_args(mod_args, options), options, return_softmax_lse)
    return (o, lse) if return_softmax_lse else o


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False, *,
    sinks: Any = None, score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (),
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Attention on arrays of [batch, length, heads, head size], with FlashAttention-2's arguments.

    Query i is at position `i + keys - queries`, and `causal` hides the keys after that. One that sees no key gives
    zeros, and an LSE of -inf. Torch tensors get gradients for q, k, v and the sinks, through both results, and with
    `deterministic` they are the same on every run. `dropout_p` must be 0; `return_attn_probs` gives `(out, lse, None)`.

    Args:
        q, k, v: All fp16, all bf16, or all fp8 (e4m3 or e5m2), which gives bf16 and has no gradients. Head sizes are
            multiples of 8 up to 256, and that of v may differ. Neighbouring query heads may share a head of k and v.
        softmax_scale: Any finite number. The default is `head size ** -0.5`.
        window_size: (left, right) shows only the keys from left before that position to right after it; -1 is no limit.
        softcap: Above 0, it makes each score `softcap * tanh(score / softcap)`.
        alibi_slopes: Float32 [heads] or [batch, heads]. It then subtracts `slope * abs(position - key)`.
        sinks: Scores that join each softmax but have no value, as [heads] in float32, bf16 or fp16.
        score_mod: An elementwise `@gluon.jit` function of `(score, batch, head, position, key, *mod_args)`.
        mask_mod: One of `(batch, head, position, key, *mod_args)` that says whether the key is visible.
        mod_args: A tuple of numbers and arrays. Arrays arrive as pointers to row-major data, and get no gradients.
        q_descale, k_descale, v_descale: Factors of fp8 inputs that are not negative. Each is float32
            [batch, heads of k], [heads of k] or one element.
        return_softmax_lse: Gives `(out, lse)`, with the natural log-sum-exp as float32 [batch, heads, queries].

    Targets: all.
    """
    _refuse_dropout(dropout_p)
    options = _options(
        ROWS_FIRST, softmax_scale, causal, window_size, softcap, score_mod, mask_mod, bool(deterministic)
    )
    inputs, wants_lse = (
        Inputs(alibi_slopes, sinks, q_descale, k_descale, v_descale),
        return_attn_probs or return_softmax_lse,
    )
    o, lse = autograd.forward(q, k, v, inputs, _mod_args(mod_args, options), options, wants_lse)
    return _results(o, lse, return_attn_probs, return_softmax_lse)


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False, return_attn_probs: bool = False,
    block_table: Any = None, *,
    sinks: Any = None, score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (),
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Attention within each of several sequences that are packed into [tokens, heads, head size].

    Tokens outside all sequences get zeros, and the LSE is [heads, tokens]. The dtypes and heads of `q`, `k` and `v` are
    as in `flash_attn_func`, and so are `dropout_p`, `softmax_scale`, `causal`, `window_size`, `softcap`,
    `alibi_slopes`, `deterministic`, `return_attn_probs`, `sinks`, `score_mod`, `mask_mod`, `mod_args`, `q_descale`,
    `k_descale`, `v_descale` and `return_softmax_lse`.

    Args:
        cu_seqlens_q, cu_seqlens_k: Int32 [batch + 1]. Sequence i has the tokens from element i up to element i + 1.
        max_seqlen_q, max_seqlen_k: No sequence may be longer.
        block_table: With it, k and v are paged as in `flash_attn_with_kvcache`, and there are no gradients.

    Targets: all.
    """
    _refuse_dropout(dropout_p)
    rest = bool(deterministic), *_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _options(PACKED, softmax_scale, causal, window_size, softcap, score_mod, mask_mod, *rest)
    inputs = Inputs(alibi_slopes, sinks, q_descale, k_descale, v_descale, cu_seqlens_q, cu_seqlens_k, block_table)
    wants_lse = return_attn_probs or return_softmax_lse
    o, lse = autograd.forward(q, k, v, inputs, _mod_args(mod_args, options), options, wants_lse)
    return _results(o, lse, return_attn_probs, return_softmax_lse)


def _update(k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any, interleaved: bool, options: Options) -> Any:
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin: give both or neither")
    if k is None and cos is not None:
        raise ValueError("rotary_cos and rotary_sin apply only when k and v are appended")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")
    is_masked = options.causal or options.left >= 0 or options.right >= 0
    return None if k is None else Update(k, v, cos, sin, bool(interleaved), bool(is_masked))


def flash_attn_with_kvcache(
    q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, rotary_cos: Any = None, rotary_sin: Any = None,
    cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None, block_table: Any = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Any = None, num_splits: int = 0, return_softmax_lse: bool = False, *,
    sinks: Any = None, score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (),
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
) -> Any:  # fmt: skip
    """Attention over a cache, which it can update first. It has no gradients.

    `q` is as in `flash_attn_func`, and so are `softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`,
    `return_softmax_lse`, `sinks`, `score_mod`, `mask_mod`, `mod_args`, `q_descale`, `k_descale` and `v_descale`.

    Args:
        k_cache, v_cache: [batch, capacity, heads, head size], with any strides. They are never copied.
        k, v: [batch, new length, heads, head size]. They are written to the caches, after the rows in use.
        rotary_cos, rotary_sin: [positions, rotary size / 2]. They rotate the new keys for their rows of the cache.
            Queries are rotated likewise if causal or with a window, and otherwise all for the first new row.
        cache_seqlens: The rows in use, as an integer or int32 [batch]. The default is all. It is not updated.
        cache_batch_idx: Int32 [batch]: where in the cache each sequence is.
        cache_leftpad: Int32 [batch]: each sequence's first row. `cache_seqlens` includes the rows before it.
        block_table: Int32 [batch, pages of a sequence]. With it the caches are [pages, page size, heads, head size].
        rotary_interleaved: Whether neighbouring elements are pairs. Otherwise i goes with `i + rotary size / 2`.
        num_splits: The most programs that share a sequence's keys; 0 chooses.

    Targets: all.
    """
    is_number = _is_integer(cache_seqlens) or getattr(cache_seqlens, "shape", None) == ()
    keys, lengths = (_integer("cache_seqlens", cache_seqlens), None) if is_number else (None, cache_seqlens)
    rest = False, None, keys, _integer("num_splits", num_splits)
    options = _options(CACHED, softmax_scale, causal, window_size, softcap, score_mod, mask_mod, *rest)
    cache = block_table, lengths, cache_batch_idx, cache_leftpad
    inputs = Inputs(alibi_slopes, sinks, q_descale, k_descale, v_descale, None, None, *cache)
    new = _update(k, v, rotary_cos, rotary_sin, cache_seqlens, rotary_interleaved, options)
    o, lse = autograd.forward(
        q, k_cache, v_cache, inputs, _mod_args(mod_args, options), options, return_softmax_lse, new
    )
    return (o, lse) if return_softmax_lse else o


def attention_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, softmax_lse: Any, causal: bool = False, scale: float | None = None, *,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, sinks: Any = None,
    score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (), deterministic: bool = False, dlse: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """`flash_attn_backward`, for a call of `attention`.

    `out` and `softmax_lse` are its results, and `dout` and `dlse` their gradients. `q`, `k`, `v`, `causal`, `scale`,
    `window_size`, `softcap`, `alibi_slopes`, `sinks`, `score_mod`, `mask_mod`, `mod_args` and `deterministic` are its
    arguments.

    Targets: all.
    """
    options = _options(HEADS_FIRST, scale, causal, window_size, softcap, score_mod, mask_mod, bool(deterministic))
    arrays = dout, dlse, q, k, v, out, softmax_lse
    return autograd.backward(arrays, Inputs(alibi_slopes, sinks), _mod_args(mod_args, options), options)


def flash_attn_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, softmax_lse: Any,
    cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, max_seqlen_q: Any = None, max_seqlen_k: Any = None, *,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Any = None, sinks: Any = None, score_mod: Any = None, mask_mod: Any = None, mod_args: tuple = (),
    deterministic: bool = False, dlse: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients `(dq, dk, dv)`, and that of the sinks if there are any, without autograd.

    `out` and `softmax_lse` are the results of `flash_attn_func` or `flash_attn_varlen_func`, and `dout` and `dlse`
    their gradients. `q`, `k`, `v`, `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q`, `max_seqlen_k`, `softmax_scale`,
    `causal`, `window_size`, `softcap`, `alibi_slopes`, `sinks`, `score_mod`, `mask_mod`, `mod_args` and `deterministic`
    are the arguments of that call. If k and v are only some of the keys behind the results, dq is their share.

    Targets: all.
    """
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    lengths = _packing(*packing) if any(x is not None for x in packing) else ()
    layout, rest = PACKED if lengths else ROWS_FIRST, (bool(deterministic), *lengths)
    options = _options(layout, softmax_scale, causal, window_size, softcap, score_mod, mask_mod, *rest)
    inputs = Inputs(alibi_slopes, sinks, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return autograd.backward((dout, dlse, q, k, v, out, softmax_lse), inputs, _mod_args(mod_args, options), options)


def _unstack(name: str, stacked: Any, rank: int, count: int) -> list[Any]:
    if len(stacked.shape) != rank or stacked.shape[-3] != count:
        outer = "tokens" if rank == 4 else "batch, length"
        raise ValueError(f"{name} must be [{outer}, {count}, heads, head size], not {(*stacked.shape,)}")
    if hasattr(stacked, "unbind"):  # the gradient of each of torch's slices would fill a whole array
        return [*stacked.unbind(-3)]
    return [stacked[..., i, :, :] for i in range(count)]


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on `qkv` of [batch, length, 3, heads, head size], with its other `args` and `kwargs`.

    Targets: all.
    """
    return flash_attn_func(*_unstack("qkv", qkv, 5, 3), *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on `q` and `kv` of [batch, length, 2, heads, head size], with its other `args` and `kwargs`.

    Targets: all.
    """
    return flash_attn_func(q, *_unstack("kv", kv, 5, 2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` on `qkv` of [tokens, 3, heads, head size], with its other `args` and `kwargs`.

    `cu_seqlens` and `max_seqlen` hold for both queries and keys.

    Targets: all.
    """
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*_unstack("qkv", qkv, 4, 3), *packing, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` on `q` and `kv` of [tokens, 2, heads, head size], with its other `args` and `kwargs`.

    Targets: all.
    """
    return flash_attn_varlen_func(q, *_unstack("kv", kv, 4, 2), *args, **kwargs)
