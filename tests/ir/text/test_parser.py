import random
import re

import pytest

from gluon.core.errors import CompilationError
from gluon.core.location import Location
from gluon.ir.text import print_module, scanner
from support.ttgir import SAMPLES, assert_fixed_point, kernel, parse

LAYOUT = "#ttg.blocked<{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [4], order = [0]}>"


def plain(text):
    return print_module(parse(text), locations=False)


def failure(text):
    with pytest.raises(CompilationError) as caught:
        parse(text)
    return caught.value


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", ' // a "comment } #x = ^bb1:\n'),
        lambda text: text.replace("\n", "\n\n\t").rstrip(),
        lambda text: print_module(parse(text)),
    ],
    ids=["crlf", "bom", "comments", "spacing", "locations"],
)
def test_the_form_of_a_file_makes_no_difference(change):
    assert plain(change(SAMPLES["control"])) == plain(SAMPLES["control"])


def test_an_operation_without_a_location_gets_its_place_in_the_text():
    module = parse(kernel('%a = arith.addi %n, %n : i32\ntt.return loc("k.py":9:4 to :12)'), "my.ttgir")
    assert [op.location for op in module.walk()] == [Location("my.ttgir", 3, 5), Location("k.py", 9, 4)]


def test_an_error_quotes_the_text_even_where_there_are_locations(tmp_path):
    path = tmp_path / "k.ttgir"
    path.write_text(kernel('  tt.call @missing() : () -> () loc("k.py":9:4)\ntt.return'))
    with pytest.raises(CompilationError, match=r"missing is not defined\n  at .*k.ttgir:3:3\n    tt.call @missing"):
        parse(path.read_text(), str(path))


def test_a_module_wholly_in_the_generic_form():
    generic = """
    "builtin.module"() ({
      "tt.func"() <{arg_attrs = [{tt.divisibility = 16 : i32}, {}], function_type = (!tt.ptr<i32>, i32) -> (),
                    sym_name = "k", sym_visibility = "public"}> ({
      ^bb0(%p: !tt.ptr<i32>, %n: i32):
        %0 = "arith.constant"() <{value = 7 : i32}> : () -> i32
        %1 = "arith.addi"(%n, %0) <{overflowFlags = #arith.overflow<none>}> : (i32, i32) -> i32
        %2 = "arith.cmpi"(%1, %0) <{predicate = 2 : i64}> : (i32, i32) -> i1
        "scf.if"(%2) ({
          "tt.store"(%p, %1) <{boundaryCheck = array<i32>, cache = 3 : i32, evict = 1 : i32}>
            : (!tt.ptr<i32>, i32) -> ()
          "scf.yield"() : () -> ()
        }, {
        }) : (i1) -> ()
        "ttg.warp_specialize"(%n) <{partitionNumWarps = array<i32: 2>}> ({
          "ttg.warp_yield"() : () -> ()
        }, {
          "ttg.warp_specialize.partitions"() ({
          ^bb0(%m: i32):
            "ttg.warp_return"() : () -> ()
          }) : () -> ()
        }) : (i32) -> ()
        "cf.br"(%1)[^bb1] : (i32) -> ()
      ^bb1(%3: i32):
        "tt.return"() : () -> ()
      }) {noinline = false} : () -> ()
    }) {"ttg.num-warps" = 4 : i32, ttg.target = "cuda:90"} : () -> ()"""
    custom = """
        %0 = arith.constant 7 : i32
        %1 = arith.addi %n, %0 : i32
        %2 = arith.cmpi slt, %1, %0 : i32
        scf.if %2 { tt.store %p, %1 cacheModifier = cg : !tt.ptr<i32> }
        ttg.warp_specialize(%n) default { ttg.warp_yield }
        partition0(%m: i32) num_warps(2) { ttg.warp_return } : (i32) -> ()
        tt.return"""
    assert plain(generic) == plain(kernel(custom, "%p: !tt.ptr<i32> {tt.divisibility = 16 : i32}, %n: i32"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [  # "|" marks where the error must point
        ("%a = |tt.frobnicate %n : i32", "unknown operation tt.frobnicate for the target sm_90"),
        ("%a = ub.poison : |!tt.queue<i32>", "unknown type !tt.queue"),
        ("%a = ub.poison : |i7", "unknown type i7"),
        ("%a = ub.poison : tensor<8xi32, |#ttg.mystery<{}>>", "unknown layout or attribute #ttg.mystery"),
        (f"%a = ub.poison : tensor<8xi32, |{LAYOUT.replace('}', ', CTAOrder = [0]}')}>", "unknown field CTAOrder"),
        (f"%a = ub.poison : tensor<8xi32, |{LAYOUT.replace(', order = [0]', '')}>", "lacks the field order"),
        (f"%a = ub.poison : tensor<8xi32, |{LAYOUT.replace('[1]', '[3]')}>", "power of two"),
        (f"%a = |ub.poison : tensor<8xi32, {LAYOUT.replace('[4]', '[8]')}>", "warps"),
        (f"%a = ub.poison : tensor<|65536x65536xi32, {LAYOUT}>", "below 2\\^31"),
        ("%a = ub.poison : tensor<8xi32|>", "needs a layout"),
        ("%a = ub.poison : tensor<8xi32, |#missing>", "#missing is not defined"),
        ("%a = |tt.load %p {speed = 3} : !tt.ptr<i32>", "unknown attribute speed of tt.load"),
        ("%a = |tt.load %p {isVolatile = 3} : !tt.ptr<i32>", "isVolatile of tt.load cannot be 3"),
        ("%a = |tt.load %p {tt.divisibility = 0} : !tt.ptr<i32>", "positive integers"),
        ("%a = tt.load %p cacheModifier = |xx : !tt.ptr<i32>", "unknown cache xx"),
        ("%a = tt.load %p, |%b : !tt.ptr<i32>", "%b is not defined"),
        ("%a = tt.load %p : |!tt.ptr<f32>", "types do not match"),
        ("%a = |arith.addf %n, %n : i32", "addf takes"),
        ("%a = |arith.addi %n, %n : i64", "types do not match"),
        ("%a = |tt.splat %n : i32 -> i32", "result of tt.splat cannot be"),
        ("%a = arith.addi %n |%n : i32", "expected ',', but found '%n'"),
        ("%a = arith.addi |%n#1, %n : i32", "%n#1 is not defined"),
        ("|%n = arith.addi %n, %n : i32", "%n is defined twice"),
        ("|%a:2 = arith.addi %n, %n : i32", "has 1 results, not 2"),
        ('%a = |"arith.addi"(%n) : (i32) -> i32', "1 operands do not fit"),
        ("%a = arith.constant |256 : i8", "not a value of the type i8"),
        ("%a = arith.constant |1 : f32", "not a value of the type f32"),
        (f"%a = arith.constant dense<|[1, 2]> : tensor<2xi32, {LAYOUT}>", "same value everywhere"),
        ("|ttg.async_wait", "lacks the attribute num"),
        ('tt.print |"unfinished', "expected a string"),
        ("tt.return |gpu.barrier", "after a terminator"),
        ("cf.br |^nowhere ^next:", "\\^nowhere is not defined"),
        ("|cf.br ^a ^a: cf.br ^a ^b:", "loop"),
    ],
)
def test_errors_name_the_fault_and_its_place(line, cause):
    error = failure(kernel(line.replace("|", "") + "\ntt.return"))
    assert re.search(cause, error.cause)
    assert error.location == Location("kernel.ttgir", 3, line.index("|"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no module"),
        ("module { tt.func @k() { tt.return } }", "no module with a ttg.target"),
        (kernel("tt.return", target="cuda:12"), "sm_12"),
        (kernel("ttng.cluster_wait\ntt.return", target="cuda:80"), "not supported on the target sm_80"),
        (kernel("tt.return").replace("= 4", "= 3"), "power of two"),
        (kernel("tt.return").replace("ttg.target", '"ttg.threads-per-warp" = 64, ttg.target'), "32 threads, not 64"),
        (kernel("tt.return").replace("public", "private"), "one public function"),
        (kernel("tt.return", f"%x: tensor<128xi32, {LAYOUT}>"), "cannot take a tensor"),
        (kernel("tt.return %n : i32"), "does not end by returning"),
        (kernel("gpu.barrier"), "terminator"),
        (kernel("tt.return") + "}", "expected the end of the text"),
        (kernel("tt.return")[:-4], "but found the end of the text"),
    ],
    ids=lambda value: value[:30].strip(),
)
def test_faults_of_the_whole_module(text, cause):
    error = failure(text)
    assert cause in error.cause
    assert error.location.file == "kernel.ttgir"


@pytest.mark.parametrize(
    "line",
    [
        "%t = arith.constant true " + "scf.if %t { " * 5000,
        "gpu.barrier {a.b = " + "[" * 5000,
        "gpu.barrier {a.b = " + "{a = " * 5000,
        "%a = ub.poison : " + "!tt.ptr<" * 5000,
        "%a = ub.poison : tensor<8xi32, " + "#ttg.slice<{dim = 0, parent = " * 5000,
        "gpu.barrier loc(" + "callsite(" * 5000,
        "%t = arith.constant true "
        + "".join(f"cf.cond_br %t, ^r{i}, ^c{i} ^r{i}: tt.return ^c{i}: " for i in range(5000))
        + "tt.return",
    ],
    ids=["regions", "lists", "dictionaries", "types", "layouts", "locations", "branches"],
)
def test_nesting_is_limited(line):
    assert "nesting exceeds" in failure(kernel(line)).cause


def test_nesting_just_within_the_limit():
    depth = scanner.MAX_DEPTH - 5
    module = parse(kernel("%t = arith.constant true " + "scf.if %t { " * depth + "}" * depth + " tt.return"))
    assert_fixed_point(print_module(module))


def test_sizes_are_limited(monkeypatch):
    doubling = "".join(f"#l{i + 1} = loc(callsite(#l{i} at #l{i}))\n" for i in range(64))
    assert "chain of calls" in failure(kernel("tt.return", aliases='#l0 = loc("a":1:1)\n' + doubling)).cause
    assert "expected a value" in failure(kernel(f"%a = arith.constant {'9' * 5000} : i32")).cause
    monkeypatch.setattr(scanner, "MAX_CHARACTERS", 100)
    assert "exceeds the limit of 100" in failure(kernel("tt.return")).cause


def mutated(text, rng):
    tokens = re.findall(r"[%#!^]?[A-Za-z_][\w.]*|\d+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = rng.randrange(len(tokens))
        alike = [token for token in tokens if token[:1] == tokens[at][:1]]
        numbers = ["0", "-1", "3", "64", "4294967296", "1.5", "true", "[]", '"x"']
        choices = [[""], tokens, alike, alike, numbers, [tokens[at] * 2], list('{}()[]<>"\\\0é')]
        tokens[at] = rng.choice(rng.choice(choices))
    return "".join(tokens)


@pytest.mark.parametrize("rounds", [12, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_text_is_read_or_refused_at_a_line(name, rounds):
    rng = random.Random(f"{name}{rounds}")
    texts = SAMPLES[name], print_module(parse(SAMPLES[name]), generic=True)
    for index in range(rounds):
        try:
            module = parse(mutated(texts[index % 2], rng))
        except CompilationError as error:
            assert error.location.file == "kernel.ttgir" and error.location.line >= 1
        else:
            assert_fixed_point(print_module(module))
