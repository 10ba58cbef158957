"""Reads the text of one operation, by its format, its generic form or its own grammar, into a draft."""

from __future__ import annotations

import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gluon.core.dtypes import int1
from gluon.ir import ops
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Block, Value
from gluon.ir.syntax import Attr, Enum, Flag, Symbol
from gluon.ir.text.forms import SEGMENTS, Form, Piece, form_of
from gluon.ir.text.literals import BARE_NAME
from gluon.ir.text.reader import OTHER_VERSION, FunctionType
from gluon.ir.text.scanner import Mismatch
from gluon.ir.types import Type, element

if TYPE_CHECKING:
    from gluon.ir.text.parser import Parser

_TOKENS = re.compile(r"->|\w+|\S")
_PARTITION = re.compile(r"partition[0-9]+")
_LICENCES = ("fastmath", "overflowFlags")  # they allow optimizations and demand nothing


@dataclass
class Draft:
    """`written` holds attributes and tags under their names in the text, `attrs` those already under Python's."""

    form: Form
    position: int
    result_count: int
    arguments: dict[int, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    written: dict[str, Any] = field(default_factory=dict)
    results: list[Type] | None = None
    regions: list[Block] = field(default_factory=list)

    def values(self, index: int) -> list[Value]:
        argument = self.arguments.get(index) or []
        return argument if isinstance(argument, list) else [argument]

    def operands(self) -> list[Value]:
        return [value for index in sorted(self.arguments) for value in self.values(index)]


def read_custom(p: Parser, draft: Draft) -> None:
    kind = draft.form.kind
    if kind in _GRAMMARS:
        _GRAMMARS[kind](p, draft)
    elif draft.form.pieces is None:
        raise p.error(f"{kind.name} is written in the generic form, with its name in quotes", draft.position)
    else:
        for piece in draft.form.pieces:
            _read_piece(p, draft, piece)


def _read_piece(p: Parser, draft: Draft, piece: Piece, optional: bool = False) -> None:
    role, subject = piece
    form, start = draft.form, p.position
    if role == "text":
        p.expect(*_TOKENS.findall(subject))
    elif role == "group":
        _read_group(p, draft, subject)
    elif role == "operand" and form.kind.parameters[subject].variadic:
        draft.arguments[subject] = p.uses(at_least_one=optional)
    elif role == "operand":
        draft.arguments[subject] = p.use()
    elif role == "pairs":
        draft.arguments.update(zip(subject, map(list, zip(*p.separated(lambda: _read_pair(p))))))
    elif role == "attribute":
        draft.attrs[subject] = _read_inline(p, form.attributes[subject], form.kind.attributes[subject])
    elif role == "attr-dict":
        draft.written |= p.optional_dictionary()
    elif role == "signature":
        _take_signature(p, draft, draft.operands())
    elif role == "result":
        draft.results = [p.type()] * max(draft.result_count, 1)
    elif role == "results":
        draft.results = p.separated(p.type) if draft.result_count else []
    elif role == "tensor":
        given = p.type()
        if p.at(","):
            p.check_types(draft.values(subject), [given], start)
    else:
        p.types_of(draft.operands() if role == "operands" else draft.values(subject))


def _read_pair(p: Parser) -> tuple[Value, Value]:
    first = p.use()
    p.expect("[")
    second = p.use()
    p.expect("]")
    return first, second


def _read_group(p: Parser, draft: Draft, pieces: list[Piece]) -> None:
    saved = p.position, dict(draft.arguments), dict(draft.attrs)
    try:
        for piece in pieces:
            _read_piece(p, draft, piece, optional=True)
    except Mismatch:
        p.position, draft.arguments, draft.attrs = saved


def _read_inline(p: Parser, attr: Attr, hint: Any) -> Any:
    start = p.position
    if isinstance(attr, Enum):
        word = p.require(BARE_NAME, f"the {attr.name}")[0]
        return _decode(p, attr, attr.words, word, start)
    if isinstance(attr, Flag):
        return True
    if isinstance(attr, Symbol):
        return p.symbol()
    if typing.get_origin(hint) is tuple:
        return tuple(p.separated(p.integer)) if p.at_integer() else ()
    return p.integer() if hint is int else p.string() if hint is str else p.attribute()


def _decode(p: Parser, attr: Enum, codes: dict[Any, Any], code: Any, position: int) -> Any:
    for value, known in codes.items():
        if known == code:
            return value
    raise p.error(f"unknown {attr.name} {code}", position, f"it is one of {', '.join(map(str, codes.values()))}")


def _take_signature(p: Parser, draft: Draft, operands: list[Value]) -> None:
    start = p.position
    signature: FunctionType = p.function_type()
    p.check_types(operands, signature.inputs, start)
    draft.results = signature.results


def read_generic(p: Parser, draft: Draft) -> None:
    kind = draft.form.kind
    operands = p.enclosed("()", p.use)
    if kind is ops.constant:
        p.expect("<", "{", "value", "=")
        draft.attrs["value"] = p.constant().value
        p.expect("}", ">")
    draft.written |= p.properties()
    if kind is ops.warp_specialize:
        _read_generic_partitions(p, draft)
    elif p.at("("):
        terminator = ops.yield_ if kind is ops.if_ else None  # an absent else branch is an empty region
        draft.regions = p.enclosed("()", lambda: p.region(implicit=terminator))
    draft.written |= p.optional_dictionary()
    p.expect(":")
    _take_signature(p, draft, operands)
    draft.arguments = dict(enumerate(kind.group(operands, _segments(p, draft, len(operands)))))


def _segments(p: Parser, draft: Draft, count: int) -> tuple[int, ...]:
    """Where the text does not count them, the optional and variadic parameters share the spare operands evenly."""
    parameters, flexible = draft.form.kind.parameters, draft.form.flexible
    share = (count - len(parameters) + len(flexible)) // max(len(flexible), 1)
    sizes = draft.written.pop(SEGMENTS, tuple(share if index in flexible else 1 for index in range(len(parameters))))
    if not (
        _conforms(sizes, tuple[int, ...])
        and (len(sizes), sum(sizes)) == (len(parameters), count)
        and all(
            size == 1 or (size >= 0 if q.variadic else q.optional and size == 0) for q, size in zip(parameters, sizes)
        )
    ):
        names = ", ".join(parameter.name for parameter in parameters)
        raise p.error(f"{count} operands do not fit {draft.form.kind.name}({names})", draft.position)
    return sizes


def _conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, argument) for argument in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and (... not in arguments or all(_conforms(v, arguments[0]) for v in value))
    return not isinstance(hint, type) or hint is Any or isinstance(value, hint)


def settle_attributes(p: Parser, draft: Draft) -> tuple[dict[str, Any], dict[str, Any]]:
    """The operation's attributes and its tags."""
    form, written = draft.form, draft.written
    kind, attrs = form.kind, form.defaults | draft.attrs
    for name, attr in form.attributes.items():
        if attr.name in written:
            value = written.pop(attr.name)
            attrs[name] = _decode(p, attr, attr.numbers, value, draft.position) if isinstance(attr, Enum) else value
        if name not in attrs:
            raise p.error(f"{kind.name} lacks the attribute {attr.name}", draft.position, OTHER_VERSION)
        if not _conforms(attrs[name], kind.attributes[name]):
            raise p.error(f"the attribute {attr.name} of {kind.name} cannot be {attrs[name]!r}", draft.position)
    if not draft.results and (form.derived or ("result" in kind.supplied and not kind.many_results)):
        raise p.error(f"{kind.name} needs the type of its result", draft.position)
    hint = kind.rule.__annotations__["result"] if "result" in kind.supplied else Any
    for result in draft.results or ():
        if not _conforms(result, typing.get_args(hint)[0] if typing.get_origin(hint) is list else hint):
            raise p.error(f"the result of {kind.name} cannot be a {result}", draft.position)
    attrs |= {name: element(result) for name in form.derived for result in draft.results or ()}
    tags = {name: value for name, value in written.items() if name not in form.ignores and name not in _LICENCES}
    return attrs, p.checked_tags(tags, kind.name, draft.position)


def _read_constant(p: Parser, draft: Draft) -> None:
    draft.written = p.optional_dictionary()
    draft.attrs["value"], type = p.constant()
    draft.results = [type]
    if element(type) is int1:
        draft.attrs["value"] = int(draft.attrs["value"])


def _read_if(p: Parser, draft: Draft) -> None:
    draft.arguments[0] = p.use()
    draft.results = p.result_types() if p.accept("->") else []
    then = p.region(implicit=ops.yield_)
    draft.regions = [then, p.region(implicit=ops.yield_) if p.accept("else") else p.empty_region(ops.yield_)]
    draft.written = p.optional_dictionary()


def _assignments(p: Parser) -> tuple[list[tuple[str, Type]], list[Value]]:
    """`(%argument = %initial, ...)` as the arguments and their initial values."""

    def assignment() -> tuple[str, Value]:
        name = p.value_name()
        p.expect("=")
        return name, p.use()

    pairs = p.enclosed("()", assignment)
    return [(name, value.type) for name, value in pairs], [value for _, value in pairs]


def _read_for(p: Parser, draft: Draft) -> None:
    counter = p.value_name()
    for index, keyword in enumerate(("=", "to", "step")):
        p.expect(keyword)
        draft.arguments[index] = p.use()
    carried, draft.arguments[3] = _assignments(p) if p.accept("iter_args") else ([], [])
    draft.results = p.result_types() if p.accept("->") else []
    p.expect(":")
    draft.regions = [p.region([(counter, p.type()), *carried], implicit=ops.yield_)]
    draft.written = p.optional_dictionary()


def _read_while(p: Parser, draft: Draft) -> None:
    carried, draft.arguments[0] = _assignments(p) if p.at("(") else ([], [])
    p.expect(":")
    _take_signature(p, draft, draft.arguments[0])
    before = p.region(carried)
    p.expect("do")
    draft.regions = [before, p.region()]
    draft.written = p.dictionary() if p.accept("attributes") else {}


def _read_warp_specialize(p: Parser, draft: Draft) -> None:
    draft.arguments[0] = p.enclosed("()", p.use)
    draft.written = p.dictionary() if p.accept("attributes") else {}
    p.expect("default")
    draft.regions, warps = [p.region()], []
    while p.match(_PARTITION):
        arguments = p.enclosed("()", p.argument)
        p.expect("num_warps", "(")
        warps.append(p.integer())
        p.expect(")")
        draft.regions.append(p.isolated_region(arguments, warps[-1]))
    draft.attrs["worker_warps"] = tuple(warps)
    p.expect(":")
    _take_signature(p, draft, draft.arguments[0])


def _read_generic_partitions(p: Parser, draft: Draft) -> None:
    """The generic form shows that Triton keeps the workers in an operation of their own."""
    given = draft.written.get(form_of(ops.warp_specialize).attributes["worker_warps"].name)
    warps = iter(given if isinstance(given, tuple) else ())
    p.expect("(")
    default = p.region()
    p.expect(",", "{", '"ttg.warp_specialize.partitions"', "(", ")")
    draft.regions = [default, *p.enclosed("()", lambda: p.isolated_region(None, next(warps, 0)))]
    p.expect(":", "(", ")", "->", "(", ")")
    p.trailing_place()
    p.expect("}", ")")


_GRAMMARS: dict[OpKind, Callable[[Parser, Draft], None]] = {
    ops.constant: _read_constant,
    ops.if_: _read_if,
    ops.for_: _read_for,
    ops.while_: _read_while,
    ops.warp_specialize: _read_warp_specialize,
}
