import pickle
import struct
from dataclasses import replace

import pytest

from gluon_runtime import Kernel, LaunchError, archive, load
from gluon_runtime.kernel import Fixed, Parameter, Passed
from gluon_runtime.program import Buffer, DebugTable, Frame, Metadata, Param, Program, Site, TileSpec

FRAME = Frame("k.py", 3, "kernel", "x = ünïcode")
PARAMS = (
    Param("x", "pointer", "fp16", divisibility=16),
    Param("d", "descriptor", "u8", TileSpec((8, 64), (8, 32), 32)),
)
DEBUG = DebugTable((Buffer("tile", 0, 64, FRAME),), (Site((FRAME,), "load", (("data", (0,)),)),))
PROGRAM = Program(Metadata("k", "sm_90", PARAMS, 4), bytes(range(256)), "ptx", DEBUG)
SIGNATURE = (Parameter("pair", (Passed(), (Fixed("1"), Passed(layout="L")))), Parameter("B", Fixed("64"), True))


@pytest.fixture
def path(tmp_path):
    Kernel(PROGRAM, SIGNATURE).save(tmp_path / "k.gluon")
    return tmp_path / "k.gluon"


def test_a_kernel_survives_saving_and_pickling(path):
    for kernel in (load(path), pickle.loads(pickle.dumps(load(path)))):
        assert (kernel.program, kernel.signature) == (PROGRAM, SIGNATURE)
    assert [file.name for file in path.parent.iterdir()] == ["k.gluon"]


def test_every_truncation_and_changed_byte_is_noticed(path):
    data = path.read_bytes()
    for position in range(len(data)):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]):
            with pytest.raises(LaunchError, match="truncated or damaged|not a saved|format version"):
                archive.loads(damaged, "k")


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda data: pickle.dumps(PROGRAM), "not a saved Gluon kernel"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "format version 99"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: archive.dumps([1, 2]), "does not describe a kernel"),
        (lambda data: archive.dumps({"program": PROGRAM, "signature": ()}), "does not describe a kernel"),
    ],
)
def test_other_files_get_a_clear_error(path, change, words):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(LaunchError, match=words):
        load(path)


def test_fields_that_reach_generated_code_are_checked(path):
    Kernel(replace(PROGRAM, metadata=replace(PROGRAM.metadata, num_ctas="two")), SIGNATURE).save(path)
    with pytest.raises(LaunchError, match="damaged"):
        load(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(LaunchError, match="absent.gluon: No such file"):
        load(tmp_path / "absent.gluon")
