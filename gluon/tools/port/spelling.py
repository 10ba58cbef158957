"""Spells operations with the builtins of explicit kernels. It is for calls that those lack, such as `dot`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from gluon.core.dtypes import DType, int1, integer
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.declare import Trait
from gluon.ir.nodes import Op, Value
from gluon.ir.queries import is_pure
from gluon.ir.types import TensorType, element
from gluon.language.values import tensor
from gluon.layouts import AMDMFMALayout, AMDWMMALayout, MBarrierLayout, NVMMADistributedLayout
from gluon.tools.port.names import Layouts, Names
from gluon.tools.port.text import atom

_HOPPER, _BLACKWELL, _AMD = (f"gluon.language.{each}" for each in ("nvidia.hopper", "nvidia.blackwell", "amd"))
_SCALED = "{a}, {a_scale}, {a_format}, {b}, {b_scale}, {b_format}, {acc}"
_SYMBOLS = {"addi": "+", "addf": "+", "addptr": "+", "subi": "-", "subf": "-", "muli": "*", "mulf": "*", "divf": "/"}
_SYMBOLS |= {"divsi": "//", "divui": "//", "remsi": "%", "remui": "%", "andi": "&", "ori": "|", "xori": "^"}
_SYMBOLS |= {"shli": "<<", "shrsi": ">>", "shrui": ">>"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CASTS = ("extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp", "fptosi", "fp_to_fp")
_UNSIGNED = ("divui", "remui", "shrui", "extui", "uitofp", "minui", "maxui")
_FUNCTIONS = {"select": "where", "join": "join", "split": "split", "absf": "abs", "absi": "abs", "fma": "fma"}
_FUNCTIONS |= {f"{name}{kind}": f"{name}imum" for name in ("min", "max") for kind in ("si", "ui", "numf")}


class Term(NamedTuple):
    text: str
    dtype: DType  # with the sign that the text has


def _passes_buffer(op: Op, sequence: Sequence[Op]) -> bool:
    """Whether arithmetic would move past the filling of a buffer if it were written where it is used."""
    if not op.operands or op.kind.traits & (Trait.MOVES | Trait.VIEW):
        return False
    between = takewhile(lambda later: set(op.results).isdisjoint(later.operands), sequence[sequence.index(op) + 1 :])
    return any(later.kind is ops.local_alloc and later.operands for later in between)


class Speller:
    """`given` has the text of each value that comes from outside."""

    def __init__(self, names: Names, layouts: Layouts, given: dict[Value, Term], target: Any) -> None:
        self.names, self.layouts, self.terms, self.target = names, layouts, dict(given), target
        self.shapes: dict[Value, str] = {}  # where the caller knows a better spelling than the numbers
        self.lines: list[str] = []
        self._counts: Counter[str] = Counter()

    def spell(self, sequence: Sequence[Op], results: Sequence[tensor]) -> str:
        """Gives the text of the results. Statements go to `lines`."""
        uses = Counter([*(x for op in sequence for x in op.operands), *(result.handle for result in results)])
        is_chain = all(len(op.results) == 1 and uses[op.result] == 1 for op in sequence) and len(sequence) < 9
        last = next((op for op in reversed(sequence) if not _is_idle(op)), None)
        for op in sequence:
            if _is_idle(op):
                self.terms[op.result] = self.terms[op.operands[0]]
                continue
            text = self._operation(op)
            used = [value for value in op.results if uses[value]]
            is_short = is_pure(op) and len(used) == 1 and uses[used[0]] == 1 and len(text) < 60
            is_short = is_short and not _passes_buffer(op, sequence)
            is_short |= op is last and bool(used)
            if len(op.results) == 1 and (is_chain or is_short or op.kind is ops.constant):
                self.terms[op.result] = Term(text, _signed(element(op.result.type)))
            elif used:
                self.terms |= {x: Term(self._variable(op, x), _signed(element(x.type))) for x in op.results}
                self.lines.append(f"{', '.join(self.terms[x].text for x in op.results)} = {text}")
            else:
                self.lines.append(text)
        return ", ".join(self._as(result.handle, result.dtype) for result in results)

    def _variable(self, op: Op, value: Value) -> str:
        stem = "tile" if isinstance(value.type, TensorType) else "number" if isinstance(value.type, DType) else "buffer"
        stem = "done" if isinstance(getattr(value.type, "layout", None), MBarrierLayout) else stem
        stem = "held" if op.kind.name.endswith("tmem_alloc") else stem
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem]}" if self._counts[stem] > 1 else stem

    def _as(self, value: Value, dtype: DType) -> str:
        text, has = self.terms[value]
        return text if has is dtype else f"{atom(text)}.to({self.names.literal(dtype)})"

    def _operands(self, op: Op, signed: bool = True) -> list[str]:
        """Beside a tile, a tile of equal elements is written as a scalar."""
        has_tile = any(not _is_uniform(value) for value in op.operands[op.kind is ops.select :])
        texts = []
        for value in op.operands:
            dtype = _signed(element(value.type), signed)
            if has_tile and value.op and value.op.kind is ops.constant and (signed or value.op.attrs["value"] >= 0):
                texts.append(self._number(value))
            else:
                texts.append(self._as(value, dtype))
        return texts

    def _number(self, value: Value) -> str:
        number = ops.constant_of(value)
        return str(self.names.literal(bool(number) if element(value.type) is int1 else number))

    def _argument(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._argument, value))}]"
        if isinstance(value.type, DType) and value.type.primitive_bitwidth <= 32 and ops.constant_of(value) is not None:
            return self._number(value)
        return self.terms[value].text

    def _operation(self, op: Op) -> str:
        name, attrs = op.kind.name.rpartition(".")[2], op.attrs
        signed = name not in _UNSIGNED and not (name == "cmpi" and attrs["predicate"].startswith("u"))
        if name in _SYMBOLS or name == "cmpi" or (name == "cmpf" and re.fullmatch("une|o[^nr].", attrs["predicate"])):
            left, right = (x if re.fullmatch(r"[\d.]+", x) else atom(x) for x in self._operands(op, signed))
            text = f"{left} {_SYMBOLS.get(name) or _RELATIONS[attrs['predicate'][-2:]]} {right}"
        elif name in _FUNCTIONS:
            text = f"gl.{_FUNCTIONS[name]}({', '.join(self._operands(op, signed))})"
        elif name in _CASTS or name == "bitcast":
            how = ", bitcast=True" if name == "bitcast" else ', "rtz"' * (attrs.get("rounding") == "rtz")
            source = self.terms[op.operands[0]].text if name == "bitcast" else self._operands(op, signed)[0]
            return f"{atom(source)}.to({self.names.literal(_signed(attrs['to']))}{how})"
        elif spell := _SPELLINGS.get(op.kind.name):
            return spell(self, op)
        else:
            raise CompilationError(f"cannot port this call: no builtin of explicit kernels spells {op.kind.name}")
        dtype = element(op.result.type)
        return text if signed or dtype is int1 else f"{atom(text)}.to({self.names.literal(_signed(dtype))})"

    def fill(self, op: Op, template: str, home: str = "", **defaults: Any) -> str:
        """In the template, a field is an operand, an attribute, or the result's dtype, shape or layout.

        `defaults` are keywords of the builtin, each with the field that it takes and the text that it needs not.
        """
        fields = {name: str(self.names.literal(value)) for name, value in op.attrs.items()}
        for name, value in zip(op.kind.position, op.arguments()):
            fields[name] = "None" if value is None else self._argument(value)
            fields[name] = atom(fields[name]) if f"{{{name}}}." in template else fields[name]
        if op.results and hasattr(type := op.result.type, "shape"):
            fields |= {"dtype": str(self.names.literal(_signed(type.dtype))), "layout": self.layouts(type.layout)}
            fields["shape"] = self.shapes.get(op.result) or str(list(type.shape))
        text = template.format(**fields)
        for keyword, (field, *needless) in defaults.items():
            text = text if fields.get(field, needless[0]) in needless else f"{text[:-1]}, {keyword}={fields[field]})"
        return re.sub(r"^\w+", lambda name: self.names.imported(home, name[0]), text) if home else text

    def _constant(self, op: Op) -> str:
        number = self._number(op.result)
        if isinstance(op.result.type, DType):
            return f"gl.cast({number}, {self.names.literal(_signed(op.result.type))})"
        is_zero = number in ("0", "0.0")
        return self.fill(
            op, "gl.zeros({shape}, " * is_zero + f"gl.full({{shape}}, {number}, " * (not is_zero) + "{dtype}, {layout})"
        )

    def _dot(self, op: Op) -> str:
        layout, is_fp32 = op.result.type.layout, op["a"].type.dtype.is_fp32()
        if isinstance(layout, NVMMADistributedLayout):
            precision = {"input_precision": ("input_precision", '"tf32"')} if is_fp32 else {}
            return self.fill(op, "mma_v2({a}, {b}, {acc})", "gluon.language.nvidia.ampere", **precision)
        if isinstance(layout, AMDMFMALayout):
            return self.fill(op, f"cdna{max(layout.version, 3)}.mfma({{a}}, {{b}}, {{acc}})", _AMD)
        if isinstance(layout, AMDWMMALayout):
            family = ("rdna3", "rdna4", "gfx1250")[layout.version - 1]
            return self.fill(op, f"{family}.wmma({{a}}, {{b}}, {{acc}})", _AMD)
        return self.fill(op, "gl.dot_fma({a}, {b}, {acc})")

    def _scaled_dot(self, op: Op) -> str:
        builtin = "cdna4.mfma_scaled" if isinstance(op.result.type.layout, AMDMFMALayout) else "gfx1250.wmma_scaled"
        return self.fill(op, f"{builtin}({_SCALED})", _AMD)

    def _allocation(self, op: Op) -> str:
        if isinstance(op.result.type.layout, MBarrierLayout) and op.result.type.shape == (1,):
            return f"{self.names.imported(_HOPPER, 'mbarrier')}.allocate_mbarrier()"
        return self.fill(op, "gl.allocate_shared_memory({dtype}, {shape}, {layout})", value=("value", "None"))

    def _wgmma(self, op: Op) -> str:
        usual = str(1 << 30) if element(op["a"].type).is_fp8() else "0"
        limit = "max_num_imprecise_acc", usual
        return self.fill(op, "warpgroup_mma({a}, {b}, {acc})", _HOPPER, max_num_imprecise_acc=limit)


def _signed(dtype: DType, signed: bool = True) -> DType:
    return integer(dtype.primitive_bitwidth, signed) if dtype.is_int() and dtype is not int1 else dtype


def _is_idle(op: Op) -> bool:
    return op.kind is ops.convert_layout and op.operands[0].type == op.result.type


def _is_uniform(value: Value) -> bool:
    return value.op is not None and value.op.kind is ops.constant


def _like(template: str, home: str = "", **defaults: Any) -> Callable[[Speller, Op], str]:
    return lambda speller, op: speller.fill(op, template, home, **defaults)


_PRED = {"pred": ("pred", "True", "None")}
_SPELLINGS: dict[str, Callable[[Speller, Op], str]] = {
    "arith.constant": Speller._constant,
    "tt.dot": Speller._dot,
    "ttng.warp_group_dot": Speller._wgmma,
    "tt.dot_scaled": Speller._scaled_dot,
    "glx.mma_scaled": _like(f"mma_v2_scaled({_SCALED})", _BLACKWELL),
    "ttng.tc_gen5_mma_scaled": _like(
        "tcgen05_mma_scaled({a}, {b}, {acc}, {a_scale}, {b_scale}, {a_type}, {b_type})",
        _BLACKWELL,
        mbarriers=("barriers", "[]"),
    ),
    "tt.make_range": _like("gl.arange({start}, {end}, {layout})"),
    "tt.splat": _like("gl.full({shape}, {src}, {dtype}, {layout})"),
    "tt.unsplat": _like("{src}.item()"),
    "tt.expand_dims": _like("gl.expand_dims({src}, {axis})"),
    "tt.broadcast": _like("{src}.broadcast_to({shape})"),
    "tt.reshape": _like("{src}.reshape({shape})"),
    "tt.trans": _like("{src}.permute({order})"),
    "ttg.fp4_to_fp": _like("gl.fp4_to_fp({src}, {dtype}, {axis})"),
    "ttg.convert_layout": _like("gl.convert_layout({src}, {layout})"),
    "ttg.local_alloc": Speller._allocation,
    "ttg.local_load": _like("{src}.load({layout})"),
    "ttg.local_store": _like("{dst}.store({value})"),
    "ttg.memdesc_trans": _like("{src}.permute({order})"),
    "ttg.memdesc_reshape": _like("{src}.reshape({shape})"),
    "ttng.init_barrier": _like("mbarrier.init({barrier}, count={count})", _HOPPER),
    "ttng.wait_barrier": _like("mbarrier.wait({barrier}, phase={phase})", _HOPPER, **_PRED, deps=("deps", "[]")),
    "ttng.inval_barrier": _like("mbarrier.invalidate({barrier})", _HOPPER),
    "ttng.tmem_alloc": _like("allocate_tensor_memory({dtype}, {shape}, {layout})", _BLACKWELL, value=("value", "None")),
    "ttng.tmem_load": _like("{src}.load({layout})"),
    "ttng.tc_gen5_mma": _like(
        "tcgen05_mma({a}, {b}, {acc})", _BLACKWELL, use_acc=("use_acc", "True"), mbarriers=("barriers", "[]")
    ),
}
