"""Random statements that every target has: arithmetic, control flow, collectives and shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from gluon.testing.programs import expressions as ex
from gluon.testing.programs.layouts import Shape
from gluon.testing.programs.oracle.numbers import INT32, INT64, INTEGERS, TYPES, Type
from gluon.testing.programs.writer import Frame, Writer

Statement = Callable[[Writer], None]
_TRIES = 6


def write_some(w: Writer, menu: Sequence[Statement], count: int) -> None:
    for _ in range(count):
        any(w.attempt(w.pick(*menu)) for _ in range(_TRIES))


def compute(w: Writer) -> None:
    frame = w.frame() if w.chance(0.75) else None
    w.define(ex.value(w, w.pick(w.dtype(), ex.integer_dtype(w)), frame, w.pick(1, 2, 3)), frame)


def compare(w: Writer) -> None:
    frame = w.frame()
    w.define(ex.condition(w, frame, 2), frame)


def convert(w: Writer) -> None:
    frame = w.frame() if w.chance(0.9) else None
    w.define(ex.conversion(w, frame), frame)


def assign(w: Writer) -> None:
    if not (free := [each for each in w.variables if not each.is_fixed]):
        return compute(w)
    old = w.pick(*free)
    new = ex.value(w, old.dtype, old.frame, w.pick(0, 1, 2))
    if old.dtype.kind != "f" and w.chance(0.7):
        new = f"{old.name} {w.pick(*'++-^') if old.dtype.bits > 1 else '^'} {new}"
    w.line(f"{old.name} = {w.whole(new, old.frame)}")


def _bounds(w: Writer) -> list[str]:
    """A few iterations, anywhere in a dtype's range and with steps of any size."""
    dtype = w.pick(INT32, INT32, INT32, INT64, *INTEGERS)
    trips, way = w.pick(0, 1, 2, 3, 4, 5, 9), -1 if dtype.kind == "i" and w.chance(0.4) else 1
    step = way * w.pick(1, 1, 2, 3, 16, 1 << dtype.bits - 2, (1 << dtype.bits - 2) + 5, dtype.most)
    if w.chance(0.5):
        start = ex.number(w, dtype)
        stop = start + step * trips - way * w.pick(0, 0, 1, abs(step) - 1)
    else:
        stop = (dtype.most if way > 0 else dtype.least) - way * w.pick(0, 0, 1, 5)
        start = stop - step * trips + way * w.pick(0, 1, abs(step) - 1)
    start, stop = (min(max(each, dtype.least), dtype.most) for each in (start, stop))
    bounds = [ex.given(w, start, dtype) if w.chance(0.7) else str(start), ex.given(w, stop, dtype)]
    return bounds if step == 1 and w.chance(0.5) else [*bounds, ex.known(w, step, dtype)]


def control(menu: Sequence[Statement]) -> list[Statement]:
    """A branch and two loops, whose bodies come from `menu`."""

    def body(w: Writer) -> None:
        write_some(w, [*menu, *[assign] * len(menu), *(blocks if w.depth < 2 else [])], w.pick(1, 1, 2))

    def branch(w: Writer) -> None:
        for head in [f"if {ex.condition(w, None, 1)}:", "else:"][: w.pick(1, 2)]:
            with w.block(head):
                body(w)

    def counted(w: Writer) -> None:
        simple = [f"{ex.integer(w, INT32, None, 1)} & 3"]
        name, bounds = w.name("k"), f"range({', '.join(_bounds(w) if w.chance(0.75) else simple)})"
        counters, total = list(w.peek(bounds)), w.define("gl.cast(7, gl.int64)", None).name
        with w.block(f"for {name} in {bounds}:"):
            if counters:
                w.counter(name, counters[0])
            w.line(f"{total} = {total} * 3 + {name}.to(gl.int64)", is_run=False)
            body(w)

    def conditional(w: Writer) -> None:
        name = w.let(f"{ex.integer(w, ex.integer_dtype(w), None, 1)} & 7")
        with w.block(f"while {name} > {w.pick(0, 2, 3)}:"):
            w.counter(name, w.peek(name))
            body(w)
            w.line(
                f"{name} = {name} {w.pick('- 1', '- 2', '>> 1')}"
                if w.peek(name).dtype.kind == "i"
                else f"{name} = {name} >> 1"
            )

    blocks: list[Statement] = [branch, branch, counted, counted, conditional]
    return blocks


def _tile(w: Writer, *dtypes: Type) -> tuple[str, Frame]:
    """A recent tile if one fits, and else a new one."""
    fitting = [each for each in w.variables[-3:] if each.frame and (not dtypes or each.dtype in dtypes)]
    if fitting and w.chance(0.6) and (chosen := w.pick(*fitting)).frame.size <= w.most_elements:
        return chosen.name, chosen.frame
    frame = w.frame()
    return ex.data(w, w.pick(*dtypes) if dtypes else w.dtype(), frame), frame


def _settle(w: Writer, text: str) -> None:
    """Defines a variable for a result of any shape and layout."""
    if not (shape := w.peek(name := w.let(text)).shape):
        w.define(name, None)
        return
    frame = w.new_frame(shape)
    w.define(w.moved(name, frame), frame)


def relayout(w: Writer) -> None:
    _settle(w, _tile(w)[0])


def reshape(w: Writer) -> None:
    x = _tile(w)[0]
    for _ in range(w.pick(1, 2)):
        shape = w.peek(x).shape
        forms = [f"{x}.reshape({w.factors(prod(shape), w.pick(1, 2, 3))})", f"{x}.permute({w.order(len(shape))})"]
        if prod(shape) & prod(shape) - 1:  # the factors are powers of two, unlike the extent after a `cat` of three
            del forms[0]
        if len(shape) < 3:
            forms += [f"gl.join({x}, gl.flip({x}, 0))" if w.ctas == 1 else x, f"gl.split(gl.join({x}, {x}))[1]"]
        x = w.let(w.pick(*forms))
    _settle(w, x)


def _numbers(w: Writer) -> list[Type]:
    return [*INTEGERS, *(each for each in w.floats if not each.is_fp8)]


def reduce(w: Writer) -> None:
    name = w.pick("sum", "sum", "max", "min", "xor_sum", "reduce_or", "argmax", "argmin")
    x, frame = _tile(w, *(INTEGERS if name in ("sum", "xor_sum", "reduce_or") else _numbers(w)))
    if name == "sum" and w.chance(0.3):
        x = ex.data(w, TYPES[w.pick("float16", "float32", "float64")], frame, (-2, 2))
    elif w.peek(x).dtype.kind == "f":
        x = f"({x} + 0.0)"  # which leaves only one zero
    axis = w.pick(*range(len(frame.shape)), *[None] * (name[:3] != "arg"))
    if axis is not None and w.chance(0.4):
        w.define(f"gl.{name}({x}, {axis}, keep_dims=True)", frame)
    else:
        _settle(w, f"gl.{name}({x}, {axis})")


def scan(w: Writer) -> None:
    x, frame = _tile(w, *INTEGERS)
    how = f"{w.rng.randrange(len(frame.shape))}, {w.chance(0.4)}"
    floats = ex.data(w, TYPES["float32"], frame, (-9, 9))
    forms = [f"gl.cumsum({x}, {how})", f"gl.cumsum({floats}, {how})", f"gl.cumprod({x} | 1, {how})"]
    w.define(w.pick(*forms, f"idioms.recurrence({x} | 1, {x} >> 2, {how})"), frame)


def rearrange(w: Writer) -> None:
    x, frame = _tile(w, *_numbers(w))
    axis = w.rng.randrange(len(frame.shape))
    if frame.shape[axis] <= 16 and w.chance(0.5):
        w.define(f"gl.sort({x} + 0, {axis}, {w.chance(0.5)})", frame)
    elif w.chance(0.2):
        w.define(f"gl.flip({x}, {axis})", frame)
    else:
        into = frame if w.chance(0.5) else w.new_frame(frame.shape)
        index = w.whole(f"(({ex.integer(w, w.pick(INT32, INT64), into, 2)} & 4095) % {frame.shape[axis]})", into)
        w.define(f"gl.gather({x}, {index}, {axis})", into)


def cut_and_join(w: Writer) -> None:
    """`cat`, and slices that move elements between threads."""
    x, frame = _tile(w)
    dim = w.rng.randrange(len(frame.shape))
    if w.chance(0.5):
        parts = [x, *(ex.data(w, w.peek(x).dtype, frame) for _ in range(w.pick(1, 2)))]
        _settle(w, f"gl.cat([{', '.join(parts)}], dim={dim})")
        return
    start = w.rng.randrange(frame.shape[dim])
    length = min(1 << w.rng.randrange(8), 1 << (frame.shape[dim] - start).bit_length() - 1)
    _settle(w, f"{x}[{':, ' * dim}{start}:{start + length}]")


def through_shared(w: Writer) -> None:
    x, frame = _tile(w, *INTEGERS, *w.floats)
    dtype, into = w.peek(x).dtype, w.new_frame(frame.shape)
    layout = w.constant(w.shared(frame.shape, dtype))
    w.define(f"gl.allocate_shared_memory({dtype}, {list(frame.shape)}, {layout}, {x}).load({into.layout})", into)


def histogram(w: Writer) -> None:
    frame, bins = w.new_frame(w.shape(1)), w.new_frame((w.pick(2, 8, 32, 128),))
    x = f"{ex.data(w, w.pick(*INTEGERS), frame)} & {bins.size - 1}"
    mask = w.whole(ex.condition(w, frame, 0), frame) if w.chance(0.5) else None
    w.define(f"gl.histogram({x}, {bins.size}, {mask}, {bins.layout})", bins)


def _view(w: Writer, text: str) -> tuple[str, Shape]:
    for _ in range(w.pick(0, 1, 1, 2, 3)):
        shape = w.peek(text).shape
        dim = w.rng.randrange(len(shape))
        length = max(shape[dim] >> w.pick(1, 1, 2), 1)
        steps = [f".slice({length * w.rng.randrange(shape[dim] // length)}, {length}, {dim})"] * 2
        steps += [f".permute({w.order(len(shape))})", f".reshape({w.factors(prod(shape), w.pick(1, 2))})"]
        if len(shape) > 1:
            steps.append(f".index({ex.known(w, w.rng.randrange(shape[0]), INT32)})")
        text += w.pick(*steps)
    return text, w.peek(text).shape


def shared(w: Writer) -> None:
    """A ring of two stages, then stores and loads through views of it, some of them in control flow."""
    x, frame = _tile(w, *INTEGERS, *w.floats)
    x, dtype = w.let(x), w.peek(x).dtype
    layout = w.constant(w.shared(frame.shape, dtype))
    ring = w.let(f"gl.allocate_shared_memory({dtype}, {[2, *frame.shape]}, {layout})", "s")
    w.line(f"{ring}.index(0).store({x})")
    w.line(f"{ring}.index(1).store({ex.data(w, dtype, frame)})")

    def stage(w: Writer) -> str:
        chosen = f"({ring}.index(0) if {ex.condition(w, None, 0)} else {ring}.index(1))"
        return w.pick(f"{ring}.index({w.pick(0, 1)})", f"{ring}.index({ex.integer(w, INT32, None, 1)} & 1)", chosen)

    def write(w: Writer) -> None:
        view, shape = _view(w, stage(w))
        w.line(f"{view}.store({ex.data(w, dtype, w.new_frame(shape))})")

    def read(w: Writer) -> None:
        view, shape = _view(w, stage(w))
        into = w.new_frame(shape)
        w.define(f"{view}.load({into.layout})", into)

    write_some(w, [write, write, read, *(control([write, write, read]) if w.depth == 0 else [])[1:3]], w.pick(0, 1, 2))
    read(w)
