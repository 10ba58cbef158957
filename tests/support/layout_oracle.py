"""Asks Triton about layouts. It runs in a subprocess, and forks for each question, since Triton aborts on some."""

import os
import subprocess
import sys


class LayoutOracle:
    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def ask(self, expression):
        """The repr of Triton's answer to an expression over the names of `_names`, or None if it refuses."""
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the oracle died"
        return answer.strip() or None

    def close(self):
        self.process.communicate(timeout=10)


def _names():
    from triton._C.libtriton import gluon_ir, ir
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language import amd
    from triton.experimental.gluon.language._semantic import GluonSemantic
    from triton.experimental.gluon.language.nvidia import blackwell

    context = ir.context()
    ir.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)
    module = builder.create_module()
    function = builder.get_or_insert_function(module, "f", builder.get_function_ty([], []), "public", False)
    builder.set_insertion_point_to_start(function.add_entry_block())
    inside = {"_semantic": GluonSemantic(builder)}

    def bank_conflicts(register_layout, shared_layout, shape, dtype):
        shared = gl.shared_memory_descriptor_type(dtype, shape, shared_layout, shape)
        return gl.bank_conflicts(gl.distributed_type(dtype, shape, register_layout), shared, **inside)

    def verified(value, warps=4, ctas=1):
        for name, count in {"num-warps": warps, "num-ctas": ctas, "threads-per-warp": 32}.items():
            module.set_attr(f"ttg.{name}", builder.get_int32_attr(count))
        builder.ret([])
        module.push_back(function)
        assert module.verify()
        return value

    spaces = (gl, amd, amd.cdna4, amd.gfx1250, blackwell)
    return {
        **{name: getattr(space, name) for space in spaces for name in dir(space) if "layout" in name.lower()},
        **{str(dtype): dtype for dtype in (gl.int8, gl.float16, gl.float32, gl.float64)},
        "gl": gl,
        "inside": inside,
        "keep_alive": (context, module),
        "linear": lambda layout, shape: builder.to_linear_layout(layout._to_ir(builder), shape),
        "tensor": lambda layout, shape: gl.full(shape, 0, gl.int8, layout, **inside),
        "shared": lambda layout, shape, dtype: gl.allocate_shared_memory(dtype, shape, layout, **inside),
        "verified": verified,
        "bank_conflicts": bank_conflicts,
    }


def _serve():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    names = _names()
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                print(repr(eval(line, names)), end="", flush=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        print(flush=True)


if __name__ == "__main__":
    _serve()
