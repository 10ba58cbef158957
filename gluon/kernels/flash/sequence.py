"""One sequence, inside a kernel: where its rows are, which blocks it visits, its masks and its scores.

Rows and columns count from the sequence's first query and first key. They come as tiles that broadcast to the scores,
in any layout and either way round. A head is a scalar, or a tile like the rows. The aggregates hold no tiles, so they
can pass to other partitions.
"""

from __future__ import annotations

import math

import gluon
import gluon.language as gl

LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.jit
def entry(table, row, column):
    return gl.load(table.array + row * table.strides[0] + column * table.strides[1])


@gluon.jit
def within(x, low, high):
    return gl.minimum(gl.maximum(x, low), high)


@gluon.jit
def tanh(x):
    if gl.target().vendor == "nvidia":  # one instruction, and as exact as a score in fp16
        return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)
    else:
        return gl.tanh(x)


@gluon.aggregate
class Blocks:
    """The `count` blocks that a tile visits. The first `masked` of them need the mask, and the others do not."""

    count: gl.tensor
    masked: gl.tensor
    # Of the blocks below `end`, the last `upper` are cut by the mask, and so are the first `masked - upper`.
    end: gl.tensor
    upper: gl.tensor

    @gluon.jit
    def at(self, i):
        """The number of the i-th block. Those without a mask come in descending order."""
        whole = self.end - 1 - self.upper - (i - self.masked)
        return gl.where(
            i >= self.masked, whole, self.end - gl.where(i < self.upper, i + 1, self.count - i + self.upper)
        )

    @gluon.jit
    def rising(self, i):
        """`at`, in the order that goes up to the end and then up from the first."""
        return self.end - self.upper + gl.where(i < self.upper, i, i - self.count)

    @staticmethod
    @gluon.jit
    def between(seen_by_any, seen_by_all, length, SIZE: gl.constexpr):
        """The blocks of SIZE that meet the first range. Those within the second need no mask."""
        start, stop = within(seen_by_any[0], 0, length), within(seen_by_any[1], 0, length)
        first = start // SIZE
        end = gl.where(stop > start, gl.cdiv(stop, SIZE), first)
        whole_end = within(within(seen_by_all[1], 0, length) // SIZE, first, end)
        whole_first = within(gl.cdiv(gl.maximum(seen_by_all[0], 0), SIZE), first, whole_end)
        return Blocks(end - first, end - first - (whole_end - whole_first), end, end - whole_end)


@gluon.aggregate
class ListedBlocks:
    """The same as `Blocks`, from a list. An entry stands for `grain` blocks, and masked ones may lie past the end."""

    count: gl.tensor
    masked: gl.tensor
    entries: gl.tensor
    grain: gl.tensor

    @gluon.jit
    def at(self, i):
        return gl.load(self.entries + i // self.grain, (i >= 0) & (i < self.count), 0) * self.grain + i % self.grain

    @gluon.jit
    def rising(self, i):
        return self.at(i)


@gluon.aggregate
class Sequence:
    """Its queries are the rows of q and o from `q_start`, under the outer index `q_outer`. For keys, see `key_at`."""

    rules: tuple
    batch: gl.tensor
    q_outer: gl.tensor
    q_start: gl.tensor
    queries: gl.tensor
    k_outer: gl.tensor
    k_start: gl.tensor
    keys: gl.tensor
    shift: gl.tensor  # the position of the first query among the keys
    scale: gl.tensor
    factor: gl.tensor  # the weight of a result x of `scores` is exp2(x * factor)
    v_descale: gl.tensor

    @staticmethod
    @gluon.jit
    def find(rules, batch, kv_head):
        """Bounds from the device are clamped to the arrays, since the host cannot check them without waiting."""
        settings, extras = rules.settings, rules.extras
        q_outer, q_start, queries = batch, 0, settings.queries
        k_outer, k_start, keys = batch, 0, settings.keys
        if extras.q_starts is not None:
            q_outer, (q_start, queries) = 0, packed_span(extras.q_starts, batch, settings.q_shape[1], queries)
        if extras.k_starts is not None and extras.pages is not None:
            keys = within(gl.load(extras.k_starts + batch + 1) - gl.load(extras.k_starts + batch), 0, keys)
        elif extras.k_starts is not None:
            k_outer, (k_start, keys) = 0, packed_span(extras.k_starts, batch, settings.k_shape[1], keys)
        if extras.k_ends is not None:
            keys = within(gl.load(extras.k_ends + batch) + (0 if extras.appended is None else extras.appended), 0, keys)
        if extras.k_pads is not None:
            pad = within(gl.load(extras.k_pads + batch), 0, keys)
            k_start, keys = k_start + pad, keys - pad
        if extras.slots is not None:
            k_outer = within(gl.load(extras.slots + batch), 0, settings.k_shape[0] - 1)
        shift = keys - queries if settings.kind.from_end else 0
        places = q_outer, q_start, queries, k_outer, k_start, keys, shift
        return Sequence(rules, batch, *places, *scales_of(rules, batch, kv_head))

    @gluon.jit
    def key_at(self, columns):
        """The outer index and the row of k and v, for a scalar or a tile. Past the last key they are not to be read."""
        settings, pages, rows = self.rules.settings, self.rules.extras.pages, self.k_start + columns
        if pages is None:
            return self.k_outer, rows
        else:
            address = pages.array + self.batch * pages.strides[0] + rows // settings.kind.page_size * pages.strides[1]
            page = within(gl.load(address, columns < self.keys, 0), 0, settings.k_shape[0] - 1)
            return page, rows % settings.kind.page_size

    @gluon.jit
    def statistic_at(self, head, rows):
        """The offsets of these rows in the LSE, or in any array of its shape."""
        settings = self.rules.settings
        return (self.q_outer.to(gl.int64) * settings.heads + head) * settings.q_shape[1] + (self.q_start + rows)

    @gluon.jit
    def key_blocks(self, head, row, M: gl.constexpr, N: gl.constexpr):
        """The blocks of N keys for the M queries from `row`. There are none if the queries lie past the end."""
        if self.rules.listing is not None:
            return self.listed(head, row // M, row < self.queries)
        else:
            settings = self.rules.settings
            first, last = row + self.shift, gl.minimum(row + M, self.queries) - 1 + self.shift
            length = gl.where(row < self.queries, self.keys, 0)
            return self.in_band(first, last, settings.left, settings.right, length, N)

    @gluon.jit
    def query_blocks(self, head, column, M: gl.constexpr, N: gl.constexpr):
        """The blocks of M queries for the N keys from `column`. Keys past the end make no block a masked one."""
        if self.rules.listing is not None:
            return self.listed(head, column // N, column < self.keys)
        else:
            settings = self.rules.settings
            first, last = column - self.shift, gl.minimum(column + N, self.keys) - 1 - self.shift
            length = gl.where(column < self.keys, self.queries, 0)
            return self.in_band(first, last, settings.right, settings.left, length, M)

    @gluon.jit
    def in_band(self, first, last, before, after, length, SIZE: gl.constexpr):
        starts = (0, 0) if before is None else (first - before, last - before)
        stops = (length, length) if after is None else (last + after + 1, first + after + 1)
        whole = (starts[1], stops[1]) if self.rules.settings.mask_mod is None else (0, 0)
        return Blocks.between((starts[0], stops[0]), whole, length, SIZE)

    @gluon.jit
    def listed(self, head, tile, exists):
        lists, strides, grain = self.rules.listing
        record = lists + self.batch.to(gl.int64) * strides[0] + head * strides[1] + tile * strides[2]
        return ListedBlocks(
            gl.load(record, exists, 0) * grain, gl.load(record + 1, exists, 0) * grain, record + 2, grain
        )

    @gluon.jit
    def visible(self, head, rows, columns, first=0):
        """Which keys each query sees. The answer for a row past the last query means nothing.

        The columns count from the key `first`. If they are constants, the test is one comparison for each score.
        """
        settings, positions = self.rules.settings, rows + self.shift
        if settings.right is None:
            seen = columns < self.keys - first
        else:
            seen = columns < gl.minimum(positions + settings.right + 1, self.keys) - first
        if settings.left is not None:
            seen = seen & (columns >= positions - settings.left - first)
        if settings.mask_mod is not None:
            seen = seen & (settings.mask_mod(*self.coordinates(head, rows, first + columns)) != 0)
        return seen

    @gluon.jit
    def seeing(self, head, rows, columns, first):
        """`visible`, for rows that count from the query `first`. It suits a thread with many queries and few keys."""
        settings, level = self.rules.settings, columns - self.shift - first
        past = (self.keys - 1 - columns) >> 31 & 1 << 30  # a select would be repeated for each score
        seen = rows >= (past if settings.right is None else gl.maximum(level - settings.right, past))
        if settings.left is not None:
            seen = seen & (rows <= level + settings.left)
        if settings.mask_mod is not None:
            seen = seen & (settings.mask_mod(*self.coordinates(head, first + rows, columns)) != 0)
        return seen

    @gluon.jit
    def mask(self, scores, head, rows, columns, first=0):
        """It comes after `scores`."""
        return gl.where(self.visible(head, rows, columns, first), scores, -math.inf)

    @gluon.jit
    def coordinates(self, head, rows, columns, WHOLE: gl.constexpr = False):
        """The arguments of the user's functions. One that has arrays gets no index that is out of range."""
        settings, mod_args = self.rules.settings, self.rules.extras.mod_args
        if len(mod_args):
            head = gl.minimum(head, settings.heads - 1)
            rows = within(rows, 0, self.queries - 1)
            columns = columns if WHOLE else gl.maximum(gl.minimum(columns, self.keys - 1), 0)
        return (self.batch, head, rows + self.shift, columns, *mod_args)

    @gluon.jit
    def scores(self, products, head, rows, columns, WHOLE: gl.constexpr = False):
        """The scores, but for `factor`. Without softcap, ALiBi or a user's function, these are the products.

        WHOLE promises that every column is a key.
        """
        settings = self.rules.settings
        if not settings.kind.changes_scores:
            return products
        else:
            scores = self.biased(self.capped(products), head, rows, columns)
            if settings.score_mod is not None:
                scores = modified(scores, settings.score_mod, self.coordinates(head, rows, columns, WHOLE))
            return scores

    @gluon.jit
    def scores_and_slopes(self, products, head, rows, columns):
        """`scores`, and for the backward pass the derivative of the true scores by `products * self.true_scale()`."""
        settings, slopes = self.rules.settings, 1.0
        if settings.softcap is not None:
            ratio = self.capped(products) * (1 / settings.softcap)
            slopes = 1 - ratio * ratio
        if settings.score_mod is None:
            return self.scores(products, head, rows, columns), slopes
        else:
            scores, where = (
                self.biased(self.capped(products), head, rows, columns),
                self.coordinates(head, rows, columns),
            )
            scores, inner = gl.value_and_derivative(modified, scores, settings.score_mod, where)
            return scores, slopes * inner

    @gluon.jit
    def true_scale(self):
        return self.scale if self.rules.settings.kind.changes_scores else self.scale * (1 / LOG2_E)

    @gluon.jit
    def capped(self, products):
        cap = self.rules.settings.softcap
        return products * self.scale if cap is None else cap * tanh(products * (self.scale / cap))

    @gluon.jit
    def biased(self, scores, head, rows, columns):
        slopes = self.rules.extras.slopes
        if slopes is not None:
            slope = entry(slopes, self.batch, gl.minimum(head, self.rules.settings.heads - 1))
            scores -= slope * gl.abs((rows + self.shift).to(gl.float32) - columns.to(gl.float32))
        return scores

    @gluon.jit
    def sink(self, head, counts=True):
        """The head's sink as a power of two, or None. With split keys, it `counts` in only one part."""
        sinks = self.rules.extras.sinks
        if sinks is not None:
            return (
                gl.load(sinks + gl.minimum(head, self.rules.settings.heads - 1), counts, -math.inf).to(gl.float32)
                * LOG2_E
            )


@gluon.jit
def modified(scores, score_mod, coordinates):
    return gl.broadcast(gl.to_tensor(score_mod(scores, *coordinates)).to(gl.float32), scores)[0]


@gluon.jit
def packed_span(starts, batch, rows, longest):
    start = within(gl.load(starts + batch), 0, rows)
    return start, gl.minimum(within(gl.load(starts + batch + 1), start, rows) - start, longest)


@gluon.jit
def descale(table, batch, kv_head):
    return 1.0 if table is None else entry(table, batch, kv_head)


@gluon.jit
def scales_of(rules, batch, kv_head):
    """The last three fields of a `Sequence`."""
    extras, scale = rules.extras, rules.settings.scale
    scale = scale * descale(extras.q_descale, batch, kv_head) * descale(extras.k_descale, batch, kv_head)
    factor = LOG2_E if rules.settings.kind.changes_scores else scale
    if extras.q_descale is not None or extras.k_descale is not None:
        factor = gl.maximum(factor, 1e-30)  # 0 would make masked scores NaN
    return scale, factor, descale(extras.v_descale, batch, kv_head)
