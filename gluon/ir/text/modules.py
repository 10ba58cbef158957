"""Reads a whole text: its aliases, its module and the functions in it."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Any

from gluon.core.dtypes import DType
from gluon.core.errors import located
from gluon.core.location import UNKNOWN
from gluon.ir.backend import Options, Site, Target
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Function, Module
from gluon.ir.text.parser import Arguments, Parser
from gluon.ir.text.reader import OTHER_VERSION, FunctionType
from gluon.ir.types import DescriptorType, Type
from gluon.ir.verify import verify


def _target_name(text: str) -> str:
    return f"sm_{text[5:]}" if text.startswith("cuda:") else text.removeprefix("hip:")


class ModuleParser(Parser):
    module: Module

    def read(self, load_dialects: Callable[[str], Target]) -> Module:
        linecache.checkcache(self.filename)  # messages quote the file, which may have been edited since
        self._read_header(load_dialects)
        alias_ends = {}
        for start in self.outline.aliases:
            self.seek(start)
            self.define_alias()
            alias_ends[start] = self.position
        self.seek(0)
        self._skip(alias_ends)
        start = self.position
        self._read_body()
        self._skip(alias_ends)
        if self.position < len(self.text):
            raise self.mismatch("the end of the text")
        self._check_entry(start)
        verify(self.module, self.builder.site.target)
        for node, location in self.origins:
            node.location = location
        return self.module

    def _skip(self, ends: dict[int, int]) -> None:
        while self.position in ends:
            self.seek(ends[self.position])

    def _read_header(self, load_dialects: Callable[[str], Target]) -> None:
        start = self.outline.module_attributes
        if start is None:
            mend = 'TTGIR has `module attributes {"ttg.num-warps" = 4 : i32, ttg.target = "cuda:90"} {...}`'
            raise self.error("the text has no module with a ttg.target", mend=mend)
        self.seek(start)
        given = self.checked_tags(self.dictionary(), "the module", start)
        kinds = {"target": str, "num-warps": int, "num-ctas": int, "threads-per-warp": int, "maxnreg": int}
        for name, kind in kinds.items():
            if (f"ttg.{name}" in given or name in ("target", "num-warps")) and type(
                given.get(f"ttg.{name}")
            ) is not kind:
                raise self.error(f"the module needs {'a string' if kind is str else 'an integer'} as ttg.{name}", start)
        num_warps, num_ctas, maxnreg = given["ttg.num-warps"], given.get("ttg.num-ctas", 1), given.get("ttg.maxnreg")
        with located(self.where(start)):
            target = load_dialects(_target_name(given["ttg.target"]))
            Options(num_warps, num_ctas, maxnreg=maxnreg).check(target)
        if (warp_size := given.get("ttg.threads-per-warp", target.warp_size)) != target.warp_size:
            raise self.error(f"a warp of {target.name} has {target.warp_size} threads, not {warp_size}", start)
        self.module = Module(target.name, num_warps, warp_size, num_ctas, maxnreg)
        self.builder = Builder(Block(), Site(target, num_warps, num_ctas))

    def _read_body(self) -> None:
        if generic := self.accept('"builtin.module"'):
            self.expect("(", ")")
            self.properties()
            self.expect("(")
        else:
            self.expect("module")
            if self.at("@"):
                self.symbol()
            self.expect("attributes")
            self.dictionary()
        self.expect("{")
        while not self.accept("}"):
            self._read_function()
        if generic:
            self._generic_ending()
        self.trailing_place()

    def _generic_ending(self) -> dict[str, Any]:
        self.expect(")")
        attributes = self.optional_dictionary()
        self.expect(":", "(", ")", "->", "(", ")")
        return attributes

    def _read_function(self) -> None:
        start = self.position
        function = self._generic_function(start) if self.accept('"tt.func"') else self._custom_function(start)
        if self.module.functions.setdefault(function.name, function) is not function:
            raise self.error(f"the function {function.name} is defined twice", start)
        if place := self.trailing_place():
            self.origins.append((function, place.location or UNKNOWN))

    def _custom_function(self, start: int) -> Function:
        self.expect("tt.func")
        public = self.accept("public") or not self.accept("private")
        name = self.symbol()
        parameters = self.enclosed("()", self._parameter)
        results = self.result_types() if self.accept("->") else []
        attributes = self.dictionary() if self.accept("attributes") else {}
        arguments = [(name, type) for name, type, _ in parameters]
        return self._function(name, public, arguments, [tags for *_, tags in parameters], results, attributes, start)

    def _parameter(self) -> tuple[str, Type, dict[str, Any]]:
        name, type = self.argument()
        tags = self.optional_dictionary()
        self.trailing_place()
        return name, type, tags

    def _generic_function(self, start: int) -> Function:
        self.expect("(", ")")
        given = self.properties()
        self.expect("(")
        body = self.position
        if body not in self.outline.ends:
            raise self.mismatch("the function's body in braces")
        self.seek(self.outline.ends[body] + 1)  # its warps are among the attributes that follow it
        given |= self._generic_ending()
        end = self.position
        name, signature, tags = (
            given.pop("sym_name", None),
            given.pop("function_type", None),
            given.pop("arg_attrs", ()),
        )
        has_tags = isinstance(tags, tuple) and all(isinstance(entry, dict) for entry in tags)
        if not isinstance(name, str) or not isinstance(signature, FunctionType) or not has_tags:
            raise self.error("a function needs a sym_name, a function_type, and dictionaries as arg_attrs", start)
        self.seek(body)
        public = given.pop("sym_visibility", "public") == "public"
        function = self._function(name, public, None, list(tags), signature.results, given, start)
        self.check_types(function.body.args, signature.inputs, start)
        self.seek(end)
        return function

    def _function(
        self,
        name: str,
        public: bool,
        arguments: Arguments | None,
        tags: list[dict[str, Any]],
        results: list[Type],
        attributes: dict[str, Any],
        start: int,
    ) -> Function:
        noinline, num_warps = bool(attributes.pop("noinline", False)), attributes.get("ttg.num-warps")
        for notes in (attributes, *tags):
            self.checked_tags(notes, name, start)
        body = self.isolated_region(arguments, self.module.num_warps if num_warps is None else num_warps)
        arg_tags = {arg: notes for arg, notes in zip(body.args, tags) if notes}
        return Function(name, body, results, arg_tags, public, noinline, num_warps, self.where(start))

    def _check_entry(self, start: int) -> None:
        public = [function for function in self.module.functions.values() if function.public]
        if len(public) != 1:
            raise self.error(f"the module needs one public function, its kernel, but has {len(public)}", start)
        for arg in public[0].body.args:
            if not isinstance(arg.type, DType | DescriptorType):
                raise self.error(f"a kernel cannot take a {arg.type} as an argument", start, OTHER_VERSION)
