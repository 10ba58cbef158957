"""Asks Triton 3.6 about TTGIR. It aborts on some inputs, so a server process forks once for each question."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


class Refused(Exception):
    """Triton raised an error or aborted."""


class Oracle:
    """Each question is the function of that name below, run in the server."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        environment = os.environ | {"TRITON_CACHE_DIR": self.folder.name, "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-m", "support.triton_oracle", self.folder.name]
        pipe = subprocess.PIPE
        self.server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def _ask(self, *question):
        print(json.dumps(question), file=self.server.stdin, flush=True)
        answered, answer = json.loads(self.server.stdout.readline())
        if not answered:
            raise Refused(answer)
        return answer

    def reprint(self, text, target):
        return self._ask("reprint", text, target)

    def compile(self, text, target):
        return self._ask("compile", text, target)

    def stage(self, text, target, name):
        return self._ask("stage", text, target, name)

    def generate(self, kernel, target, signature, constexprs=None, **options):
        return self._ask("generate", kernel, target, signature, constexprs or {}, options)

    def generate_both(self, kernel, target, signature, constexprs=None, **options):
        return self._ask("generate_both", kernel, target, signature, constexprs or {}, options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.communicate()
        self.folder.cleanup()


def _target(name):
    from triton.backends.compiler import GPUTarget

    if name.startswith("sm_"):
        return GPUTarget("cuda", int(name[3:]), 32)
    return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)


def _file(text):
    path = Path(sys.argv[1], "kernel.ttgir")
    path.write_text(text)
    return str(path)


def reprint(text, target):
    """The module as Triton prints it, without locations or the text's own names."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    context = ir.context()
    ir.load_dialects(context)
    make_backend(_target(target)).load_dialects(context)
    return ir.parse_mlir_module(_file(text), context).str_nodebug()


def compile(text, target):
    """The size of the binary that Triton makes of the text."""
    import triton

    return len(triton.compile(_file(text), target=_target(target)).kernel)


def stage(text, target, name):
    import triton

    return triton.compile(_file(text), target=_target(target)).asm[name]


def generate(kernel, target, signature, constexprs, options):
    """The optimized TTGIR of "module:kernel". A type in `signature` may end in ":16", for its divisibility."""
    return _build(kernel, target, signature, constexprs, options).asm["ttgir"]


def generate_both(*request):
    """That TTGIR, the PTX that Triton makes of it, and what a launch of the PTX needs."""
    built = _build(*request)
    found = built.metadata
    needs = {"num_warps": found.num_warps, "shared": found.shared, "global_scratch": found.global_scratch_size}
    return built.asm["ttgir"], built.asm["ptx"], needs | {"num_ctas": found.num_ctas}


def _build(kernel, target, signature, constexprs, options):
    import triton

    module, name = kernel.split(":")
    function = getattr(importlib.import_module(module), name)
    types = {name: signature.get(name, "constexpr") for name in function.arg_names}
    hints = {(index,): [["tt.divisibility", 16]] for index, type in enumerate(types.values()) if type.endswith(":16")}
    if target.startswith("gfx"):  # as at a launch with arrays below 2 GiB, which get buffer instructions
        for index, type in enumerate(types.values()):
            hints[index,] = hints.get((index,), []) + [["tt.pointer_range", 32]] * type.startswith("*")
    types = {name: type.removesuffix(":16") for name, type in types.items()}
    source = triton.compiler.ASTSource(function, types, constexprs, hints)
    return triton.compile(source, target=_target(target), options=options)


def _answer(question, folder):
    answer, log = folder / "answer", folder / "log"
    answer.unlink(missing_ok=True)
    if not (child := os.fork()):
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            answer.write_text(json.dumps([True, globals()[question[0]](*question[1:])]))
        except Exception as error:
            print(repr(error)[-2000:], flush=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return answer.read_text() if answer.exists() else json.dumps([False, log.read_text(errors="replace")[:4000]])


def _serve(folder):
    import triton

    with contextlib.suppress(AttributeError):
        triton.runtime.cache.triton_key()  # hashes the whole library, so do it before forking
    for line in sys.stdin:
        print(_answer(json.loads(line), folder), flush=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
