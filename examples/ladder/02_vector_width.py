"""The layout decides the instructions: a thread loads its neighbouring elements at once, if they are aligned."""

import gluon
import gluon.language as gl


@gluon.jit
def double_kernel(x, PER_THREAD: gl.constexpr):
    i = gl.program_id(0) * 1024 + gl.arange(0, 1024, gl.BlockedLayout([PER_THREAD], [32], [4], [0]))
    gl.store(x + i, 2 * gl.load(x + i))


def main():
    # "*fp16:16" is a pointer whose address is a multiple of 16 bytes. A launch finds that out by itself.
    for pointer, per_thread, bits in [("*fp16:16", 1, 16), ("*fp16:16", 8, 128), ("*fp16", 8, 16)]:
        compiled = gluon.compile(double_kernel, {"x": pointer}, {"PER_THREAD": per_thread}, target="sm_90")
        assert {access["bits"] for access in compiled.report()["accesses"]} == {bits}
        print(f"{pointer:8} with {per_thread} a thread: accesses of {bits} bits")
    print(f"\n{compiled.report()}")


if __name__ == "__main__":
    main()
