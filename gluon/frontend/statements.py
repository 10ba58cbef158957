"""Python statements.

TTGIR has no jumps. So after an `if` that returns on some paths, the statements that follow are built inside the branch
that goes on, and the `scf.if` is closed at the end of the enclosing region. Nothing is built twice.
`break` and `continue` end an iteration in the same way; see `jumps`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from gluon.core.dtypes import int1
from gluon.core.errors import CompilationError
from gluon.frontend.expressions import Expressions
from gluon.frontend.frames import Unavailable, Variable, Variables, unsupported
from gluon.frontend.jumps import Iteration, ending_in_continue, flag_of, jumps_of, with_test_inside
from gluon.frontend.limits import MAX_WORK
from gluon.frontend.loops import Bounds, Carried, Unrolled, named_expressions
from gluon.frontend.merging import Branch, join_branches, join_values
from gluon.ir import ops
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Value
from gluon.ir.tags import FLATTEN, STAGES
from gluon.language import casts, control, expect
from gluon.language.aggregates import Aggregate
from gluon.language.arithmetic import and_
from gluon.language.constants import means_constexpr, same_kind
from gluon.language.context import Scope
from gluon.language.program import device_assert
from gluon.language.shared import memory_descriptor
from gluon.language.values import describe, known_value, tensor

_UNSUPPORTED: dict[type, tuple[str, str | None]] = {
    ast.Try: ("`try`", "a kernel has no exceptions"),
    ast.Raise: ("`raise`", "use gl.static_assert or gl.device_assert"),
    ast.Delete: ("`del`", None),
    ast.Global: ("`global`", "a kernel cannot change Python's variables"),
    ast.Nonlocal: ("`nonlocal`", "a kernel cannot change Python's variables"),
    ast.Import: ("`import`", "import at the top of the file"),
    ast.ImportFrom: ("`import`", "import at the top of the file"),
    ast.FunctionDef: ("a nested function definition", "define it outside, with @gluon.jit"),
    ast.ClassDef: ("a class definition", "define it outside, with @gluon.aggregate"),
    ast.Match: ("`match`", "use if and elif"),
}


class _OpenIf(NamedTuple):
    """An `if` with one branch that has returned, while the other is still being built."""

    node: ast.If
    parent: Block
    condition: Value
    before: Variables
    returned: Branch
    returns_if_true: bool


class Statements(Expressions):
    _open: list[_OpenIf]
    _start: tuple[int, Variables]  # the nesting and the variables where the current statement started
    _returned: Branch | None = None  # set once all paths through the current block have returned
    _jumping: Carried | Unrolled | None = None  # the innermost loop that has jumps

    def run(self, arguments: dict[str, Any]) -> Any:
        """Builds the function's body, and gives what it returns."""
        tree, constant = self.fn.tree, self.fn.constexpr_params
        self.variables = {
            name: Variable(value, tree, 0 if name in constant else None) for name, value in arguments.items()
        }
        self._open = []
        return self._branch(tree.body, ends_function=True).value

    def _branch(self, body: Sequence[ast.stmt], ends_function: bool = False) -> Branch:
        """Builds statements into the current block, closing the `if`s that early returns leave open."""
        outer, self._open = self._open, []
        self._execute(body)
        end = self._returned or Branch(self.builder.block, self.variables, ends_function)
        for pending in reversed(self._open):
            self.builder.block = pending.parent
            self.generator.nesting -= 1
            sides = (pending.returned, end) if pending.returns_if_true else (end, pending.returned)
            end = join_branches(self, pending.node, pending.condition, pending.before, *sides)
        self._open, self._returned = outer, None
        return end

    def _execute(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            self.at(node)
            self.generator.count_step()
            visit = _VISITORS.get(type(node))
            if visit is None:
                raise unsupported(*_UNSUPPORTED.get(type(node), (f"the statement {type(node).__name__}", None)))
            self._start = self.generator.nesting, self.variables
            visit(self, node)
            if self._returned:
                return

    def _expression(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Call):
            self.evaluate(node.value)
            return
        fn = self.evaluate(node.value.func)
        result = self.call(node.value, fn)
        marked = (fn, getattr(fn, "fn", None), type(result))
        if why := next(filter(None, (getattr(each, "_must_use_result", None) for each in marked)), None):
            raise CompilationError(
                f"the result of {ast.unparse(node.value.func)} is unused, but it must be used",
                why if isinstance(why, str) else "assign it to a variable",
            )

    def _assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        self.at(node)
        for target in node.targets:  # the annotation of a field decides whether a constant stays one
            self._store(target, value if isinstance(target, ast.Attribute) else casts.at_run_time(value), node)

    def _augmented_assign(self, node: ast.AugAssign) -> None:
        left, right = self.evaluate(node.target), self.evaluate(node.value)
        self.at(node)
        self._store(node.target, casts.at_run_time(self.operate(node.op, left, right)), node)

    def _annotated_assign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            return
        value = self.evaluate(node.value)
        self.at(node)
        if not isinstance(node.target, ast.Name) or not self._declares_constexpr(node.annotation):
            self._store(node.target, casts.at_run_time(value), node)
            return
        old = self.variables.get(node.target.id)
        if old and old.constexpr_at is not None and type(old.value) is not Unavailable:
            raise CompilationError(
                f"`{node.target.id}` is already defined at {self.quote(old.origin)}: a constexpr cannot be reassigned",
                "give the new value a name of its own",
            )
        self._name(value, node.target.id)
        self.variables[node.target.id] = Variable(constants_in(value), node, self.regions)

    def _declares_constexpr(self, annotation: ast.expr) -> bool:
        if isinstance(annotation, ast.Name):  # it may be an alias; and a local annotation captures nothing
            return means_constexpr(self.fn.fn.__globals__.get(annotation.id, annotation.id))
        return means_constexpr(annotation.attr if isinstance(annotation, ast.Attribute) else ast.unparse(annotation))

    def _store(self, target: ast.expr, value: Any, origin: ast.AST) -> None:
        if isinstance(target, ast.Name):
            old = self.variables.get(target.id)
            if old and old.constexpr_at is not None and old.constexpr_at < self.regions:
                raise CompilationError(
                    f"`{target.id}` is a constexpr, so it cannot be reassigned in a run-time loop or branch",
                    f"copy it to a variable first, as in `x = {target.id}`",
                )
            self._name(value, target.id)
            self.variables[target.id] = Variable(value, origin)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part, item in self.unpack(target, value):
                self._store(part, item, origin)
        elif isinstance(target, ast.Subscript):
            self._store_item(target, value, origin)
        elif isinstance(target, ast.Attribute):
            self._store_field(target, value)

    def _store_item(self, target: ast.Subscript, value: Any, origin: ast.AST) -> None:
        """`items[i] = x` binds `items` to a new tuple."""
        owner = self.evaluate(target.value)
        if not isinstance(owner, tuple) or not isinstance(target.value, (ast.Name, ast.Subscript)):
            mend = "build a new tensor with gl.where; write memory with gl.store or buffer.store"
            raise unsupported(f"assignment to an element of {describe(owner)}", mend)
        items = list(owner)
        items[self.position(owner, self.evaluate(target.slice))] = value
        self._store(target.value, same_kind(owner, items), origin)

    def _store_field(self, target: ast.Attribute, value: Any) -> None:
        owner = self.evaluate(target.value)
        if self.fn.name != "__init__" or not isinstance(owner, Aggregate) or self.regions or self._open:
            raise unsupported("assignment to an attribute", "values are immutable: make a new aggregate instead")
        setattr(owner, target.attr, value)

    def _name(self, value: Any, name: str) -> None:
        """Names a value for messages. A buffer takes the name that the outermost function gives it."""
        if self.is_hidden:
            return
        if isinstance(value, Aggregate | tuple):
            self._name_buffers(value, name)
        elif isinstance(handle := getattr(value, "handle", None), Value):
            depths = self.generator.named_at_depth
            if not handle.name or depths.get(handle, 0) > self.generator.depth:
                handle.name = name
                if not isinstance(value, tensor):
                    depths[handle] = self.generator.depth

    def _name_buffers(self, value: Any, name: str) -> None:
        """Those inside a tuple or an aggregate that have no name yet, such as `ring.full`."""
        if isinstance(value, Aggregate):
            for field, part in zip(value._annotations, value._parts()):
                self._name_buffers(part, f"{name}.{field}")
        elif isinstance(value, tuple) and not casts.only_tensors(value):
            for index, item in enumerate(value):
                self._name_buffers(item, f"{name}[{index}]")
        elif isinstance(value, memory_descriptor) and not (handle := value.handle).name:
            handle.name = name if handle.op and handle.op.kind.traits & Trait.ALLOCATES else ""

    def _return(self, node: ast.Return) -> None:
        if self.loops or self._jumping:
            loop = "a run-time loop" if self.loops else "a loop with `break` or `continue`"
            raise unsupported(f"`return` inside {loop}", "leave the loop with `break`, and return after it")
        value = None if node.value is None else self.evaluate(node.value)
        self.at(node)
        if value is not None and self.caller is None:
            raise CompilationError("a kernel cannot return a value", "write its results to memory with gl.store")
        self._returned = Branch(self.builder.block, self.variables, True, casts.at_run_time(value), node)

    def _if(self, node: ast.If) -> None:
        self._fork(node, self.evaluate(node.test))

    def _fork(self, node: ast.If, test: Any) -> None:
        if not isinstance(test, tensor):
            self._execute(node.body if test else node.orelse)
            return
        self.at(node)
        condition, before = casts.condition(test, "the condition of an `if`").handle, self.variables
        branches = []
        self.regions += 1
        for body in (node.body, node.orelse):
            self.variables = dict(before)
            with self.generator.region(Block()):
                branches.append(self._branch(body))
        self.regions -= 1
        then, otherwise = branches
        if then.returned is True and otherwise.returned is False:
            self._go_on_in(otherwise, _OpenIf(node, self.builder.block, condition, before, then, True))
        elif then.returned is False and otherwise.returned is True:
            self._go_on_in(then, _OpenIf(node, self.builder.block, condition, before, otherwise, False))
        else:
            self._go_on_after(node, join_branches(self, node, condition, before, then, otherwise))

    def _go_on_in(self, branch: Branch, pending: _OpenIf) -> None:
        self._open.append(pending)
        self.generator.nest()
        self.builder.block, self.variables = branch.block, branch.variables

    def _go_on_after(self, node: ast.If, after: Branch) -> None:
        self.variables = after.variables
        if isinstance(after.returned, tensor):
            returned = Branch(Block(), {}, True, after.value, after.origin)
            pending = _OpenIf(node, after.block, after.returned.handle, after.variables, returned, True)
            self._go_on_in(Branch(Block(), dict(after.variables)), pending)
        elif after.returned:
            self._returned = after

    def _for(self, node: ast.For) -> None:
        if node.orelse:
            raise unsupported("`else` after a loop")
        iterable = self.evaluate(node.iter)
        if not isinstance(iterable, control.range):
            self._unrolled_for(node, self.unrolled(iterable, node))
            return
        self.at(node)
        bounds, carried = Bounds(iterable), Carried(self, node)
        if flag_of(node):
            self._for_until_break(node, bounds, carried)
            return
        with self.generator.region(Block([bounds.counting.signless, *carried.types])) as block:
            self.builder(ops.yield_, self._counted_body(node, bounds, carried, block.args))
        loop = self.builder.create(ops.for_, *bounds.handles, carried.handles, regions=[block])
        if iterable.num_stages is not None:
            STAGES[loop] = expect.integer(known_value(iterable.num_stages), "`num_stages`")
        if known_value(iterable.flatten):
            FLATTEN[loop] = True
        carried.finish(loop.results)

    def _counted_body(self, node: ast.For, bounds: Bounds, carried: Carried, args: Sequence[Value]) -> list[Value]:
        carried.enter(args[1:])
        self.bind_counter(node.target, bounds.counter(args[0]), node)
        args[0].name = getattr(node.target, "id", "")
        return self._loop_body(node, carried)

    def _for_until_break(self, node: ast.For, bounds: Bounds, carried: Carried) -> None:
        """A `while` loop. Its last value is the flag of `break`, which the end of the range clears too."""
        inits = [bounds.handles[0], *carried.handles[:-1], bounds.enters().handle]
        with self.generator.region(Block(value.type for value in inits)) as before:
            self.builder(ops.condition, before.args[-1], before.args)
        with self.generator.region(Block(value.type for value in inits)) as after:
            *values, goes_on = self._counted_body(node, bounds, carried, after.args)
            count, in_range = bounds.advance(after.args[0])
            self.builder(ops.yield_, [count.handle, *values, and_(tensor(goes_on, int1), in_range).handle])
        carried.finish(self.builder(ops.while_, inits, regions=[before, after])[1:])

    def _unrolled_for(self, node: ast.For, items: Sequence[Any]) -> None:
        known, start, flag = set(self.variables), self.generator.work, flag_of(node)
        if flag:
            self.variables[flag] = Variable(casts.to_tensor(True), node)
        with self.generator.unrolling_by(len(items)):
            for done, item in enumerate(items):
                if (spent := self.generator.work - start) > MAX_WORK // 8 and done > 3:  # enough to judge the rest by
                    self.at(node)
                    self.generator.count_step(foreseen=spent // done * (len(items) - done))
                if not jumps_of(node):
                    self.bind_counter(node.target, item, node)
                    self._execute(node.body)
                else:
                    guard = ast.copy_location(ast.If(node.iter, [Iteration(node, item)], []), node)
                    self._fork(guard, known_value(self.variables[flag].value) if flag else True)
                # Each iteration may declare the body's constexprs anew.
                for name in self.variables.keys() - known:
                    if self.variables[name].constexpr_at is not None:
                        self.variables[name] = self.variables[name]._replace(constexpr_at=None)
                if self._returned:
                    break

    def _iteration(self, node: Iteration) -> None:
        self.bind_counter(node.loop.target, node.item, node.loop)
        loop = Unrolled(self, node.loop)
        end = self._until_jump(loop)
        self.variables = end.variables or loop.merged(end.value)  # a join of jumps keeps no variables

    def _while(self, node: ast.While) -> None:
        if node.orelse:
            raise unsupported("`else` after a loop")
        node = with_test_inside(node) if any(named_expressions(node)) else node
        carried = Carried(self, node)
        with self.generator.region(Block(carried.types)) as before:
            carried.enter(before.args)
            self.builder(ops.condition, self._goes_on(node).handle, before.args)
        with self.generator.region(Block(carried.types)) as after:
            carried.enter(after.args)
            self.builder(ops.yield_, self._loop_body(node, carried))
        carried.finish(self.builder(ops.while_, carried.handles, regions=[before, after]))

    def _goes_on(self, node: ast.While) -> tensor:
        """After a `break` the test does not run again, since it might read past an array's end."""

        def test() -> tensor:
            value = self.evaluate(node.test)
            self.at(node)
            return casts.condition(value, "the condition of a `while`")

        if not (flag := flag_of(node)):
            return test()
        unbroken = self.variables[flag].value
        with self.generator.region(Block()) as block:
            tested = Branch(block, {}, value=test())
        return join_values(self, unbroken.handle, tested, Branch(Block(), {}, value=unbroken))

    def _loop_body(self, node: ast.For | ast.While, carried: Carried) -> list[Value]:
        """Gives the values for the next iteration."""
        self.regions += 1
        self.loops += 1
        if jumps_of(node):
            values = self._until_jump(carried).value
        else:
            self._execute(node.body)
            values = carried.leave()
        self.regions -= 1
        self.loops -= 1
        self.at(node)
        return list(values)

    def _until_jump(self, loop: Carried | Unrolled) -> Branch:
        outer, self._jumping = self._jumping, loop
        end = self._branch(ending_in_continue(loop.node))
        self._jumping = outer
        return end

    def _jump(self, node: ast.Break | ast.Continue) -> None:
        loop = self._jumping
        assert loop is not None  # Python allows no jump outside a loop
        if flag := flag_of(loop.node):
            self.variables[flag] = Variable(casts.to_tensor(isinstance(node, ast.Continue)), node)
        self._returned = Branch(self.builder.block, self.variables, True, loop.leave(), node)

    def bind_named(self, node: ast.NamedExpr) -> Any:
        if self.generator.nesting != self._start[0] or self.variables is not self._start[1]:
            raise unsupported("`:=` in a comprehension or a branch of `x if c else y`", "assign on a line of its own")
        value = casts.at_run_time(self.evaluate(node.value))
        self._store(node.target, value, node)
        return value

    def _with(self, node: ast.With) -> None:
        with ExitStack() as stack:
            for item in node.items:
                value = self.evaluate(item.context_expr)
                self.at(node)
                if not isinstance(value, Scope):
                    raise unsupported(f"`with` on {describe(value)}", "it takes scopes such as gl.manual_barriers()")
                bound = stack.enter_context(value.around(self.generator))
                if item.optional_vars:
                    self._store(item.optional_vars, bound, node)
            self._execute(node.body)

    def _assert(self, node: ast.Assert) -> None:
        test = self.evaluate(node.test)
        message = ast.unparse(node.test) if node.msg is None else self.evaluate(node.msg)
        self.at(node)
        device_assert(test if isinstance(test, tensor) else bool(test), expect.string(message, "the message"))


def constants_in(value: Any) -> Any:
    """Undoes `at_run_time`, so that a constexpr can take what a kernel function returns."""
    if isinstance(value, tuple):
        return same_kind(value, map(constants_in, value))
    number = known_value(value)
    return number if number is not value and casts.natural_dtype(number) is value.dtype else value


_VISITORS: dict[type, Callable[[Statements, Any], None]] = {
    ast.AnnAssign: Statements._annotated_assign,
    ast.Assert: Statements._assert,
    ast.Assign: Statements._assign,
    ast.AugAssign: Statements._augmented_assign,
    ast.Break: Statements._jump,
    ast.Continue: Statements._jump,
    ast.Expr: Statements._expression,
    ast.For: Statements._for,
    ast.If: Statements._if,
    ast.Pass: lambda frame, node: None,
    ast.Return: Statements._return,
    ast.While: Statements._while,
    ast.With: Statements._with,
    Iteration: Statements._iteration,
}
