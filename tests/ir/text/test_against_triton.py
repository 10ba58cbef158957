"""Triton 3.6 must read our text as it reads the text that we parsed, and compile it."""

from importlib.util import find_spec

import pytest

from gluon.ir.text import print_module
from support.triton_oracle import Oracle
from support.ttgir import SAMPLES, parse

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]


@pytest.fixture(scope="module")
def triton():
    with Oracle() as oracle:
        yield oracle


@pytest.mark.parametrize("generic", [False, True], ids=["custom", "generic"])
@pytest.mark.parametrize("name", SAMPLES)
def test_our_text_means_what_the_original_does(triton, name, generic):
    module = parse(SAMPLES[name])
    ours = print_module(module, generic=generic)
    assert triton.reprint(ours, module.target) == triton.reprint(SAMPLES[name], module.target)


@pytest.mark.parametrize("name", SAMPLES)
def test_we_read_what_triton_prints(triton, name):
    target = parse(SAMPLES[name]).target
    theirs = triton.reprint(SAMPLES[name], target)
    assert triton.reprint(print_module(parse(theirs)), target) == theirs


@pytest.mark.parametrize("name", SAMPLES)
def test_triton_compiles_every_operation(triton, name):
    module = parse(SAMPLES[name])
    assert triton.compile(print_module(module), module.target) > 0
