"""Random graphs of blocks must do the same after they have become nested ifs."""

import random

import pytest

from gluon.ir import ops
from gluon.ir.text import print_module
from support.ttgir import assert_fixed_point, kernel, parse

FLAGS = 4


def random_graph(rng):
    """For each block, the flag that it tests and the later blocks that it may go to."""
    count = rng.randint(2, 9)
    return [
        (rng.randrange(FLAGS), [rng.randrange(index + 1, count) for _ in range(rng.choice([0, 1, 2, 2, 2]))])
        for index in range(count - 1)
    ] + [(0, [])]


def graph_text(graph, rng):
    """Each block adds its number to a sum that it is handed, stores that and hands it on."""
    blocks = []
    for index, (flag, targets) in enumerate(graph):
        jumps = ", ".join(f"^b{target}(%sum{index} : i32)" for target in targets)
        blocks.append(
            (f"^b{index}(%in{index}: i32):\n" if index else "")
            + f"%c{index} = arith.constant {1 << index} : i32\n%sum{index} = arith.addi %in{index}, %c{index} : i32\n"
            + f"tt.store %p, %sum{index} : !tt.ptr<i32>\n"
            + ["tt.return", f"cf.br {jumps}", f"cf.cond_br %f{flag}, {jumps}"][len(targets)]
        )
    body = "\n".join([blocks[0], *rng.sample(blocks[1:], len(blocks) - 1)])
    return kernel(body, "%p: !tt.ptr<i32>, %in0: i32, " + ", ".join(f"%f{flag}: i1" for flag in range(FLAGS)))


def run_graph(graph, flags):
    index, stored = 0, [1]
    while targets := graph[index][1]:
        index = targets[0 if flags[graph[index][0]] else -1]
        stored.append(stored[-1] + (1 << index))
    return stored


def run_block(block, values, stored):
    for op in block.ops:
        operands = [values[operand] for operand in op.operands]
        if op.kind is ops.if_:
            assert operands[0] is not None
            values.update(zip(op.results, run_block(op.regions[not operands[0]], values, stored)))
        elif op.kind is ops.store:
            stored.append(operands[1])
        elif op.results:
            values[op.result] = sum(operands) if op.kind is ops.addi else op.attrs.get("value")
    return operands


@pytest.mark.parametrize("seed", range(60))
def test_structured_ifs_take_the_same_paths(seed):
    rng = random.Random(seed)
    graph = random_graph(rng)
    module = parse(graph_text(graph, rng))
    assert sum(op.kind is ops.store for op in module.walk()) <= len(graph)
    assert_fixed_point(print_module(module))
    for bits in range(1 << FLAGS):
        flags, stored = [bits >> flag & 1 for flag in range(FLAGS)], []
        run_block(module.entry.body, dict(zip(module.entry.body.args, [None, 0, *flags])), stored)
        assert stored == run_graph(graph, flags)
