"""The `gluon` command."""

from __future__ import annotations

import ast
import os
import random
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

import gluon

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (gluon.CompilationError, gluon.LaunchError, OSError) as error:
        raise click.ClickException(str(error)) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gluon.__version__, prog_name="gluon")
def main() -> None:
    """Run, compile and look into Gluon kernels."""


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--device", help="Where kernels run, such as cuda or emu:sm_100. Sets GLUON_DEVICE.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as in `gluon run -m pytest file.py`.")
@click.option("--replace-triton", is_flag=True, help="Also take @triton.jit kernels from a real Triton on a GPU.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(device: str | None, is_module: bool, replace_triton: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT, which may be written for Triton's Gluon, as Python would."""
    _run(device, is_module, replace_triton, script, arguments)


def _run(device: str | None, is_module: bool, replace_triton: bool, script: str, arguments: tuple[str, ...]) -> None:
    if device:
        with _plain_errors():
            os.environ["GLUON_DEVICE"] = gluon.device(device).name
    from gluon.compat.script import run_module, run_script

    gluon.compat.install(replace_triton)
    run_module(script, arguments) if is_module else run_script(_FILE.convert(script, None, None), arguments)


def _profile_files(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    """Checked before the script runs, which may take long, and may change the folder."""
    for path in paths:
        if path.suffix.lower() not in (".json", ".svg"):
            raise click.BadParameter(f"{path} must end in .json or .svg")
        if not path.absolute().parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}")
    return [path.absolute() for path in paths]


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--device", help="Where kernels run, such as cuda or emu:sm_100. Sets GLUON_DEVICE.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module.")
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_profile_files,
    help="A .json file for Perfetto, or an .svg file of the last launch; repeatable.",
)
@click.option("--events", type=click.IntRange(1), help="To keep for each partition. Default: 4096.")
@click.option("--ctas", type=click.IntRange(1), help="To record in each launch. Default: 32.")
@click.option("--launches", type=click.IntRange(1), help="To record of each kernel. Default: 16.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def profile(
    device: str | None, is_module: bool, outputs: list[Path], script: str, arguments: tuple[str, ...], **limits: Any
) -> None:
    """Run SCRIPT as `gluon run` would, and print where its kernels wait, and for whom."""
    recorded = gluon.profile(**{name: limit for name, limit in limits.items() if limit})

    def report() -> None:
        click.echo(str(recorded))
        if not outputs and {"-o", "--output"} & {*arguments}:
            click.echo("The script got all that follows its name. To save the profile, put -o before it.", err=True)
        with _plain_errors():
            for path in outputs if recorded.launches else ():
                recorded.save(path)

    try:
        with recorded:
            _run(device, is_module, False, script, arguments)
    except SystemExit:  # The script has failed, or has called sys.exit.
        report()
        raise
    report()


def _value(text: str) -> Any:
    """A literal, a dtype or a layout if the text spells one, and otherwise the text."""
    from gluon.core import dtypes

    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    if isinstance(dtype := getattr(dtypes, text.removeprefix("gl."), None), dtypes.DType):
        return dtype
    return gluon.layouts.parse_layout(text) if "Layout" in text and "(" in text else text


def _assignments(items: tuple[str, ...]) -> dict[str, Any]:
    if bad := [item for item in items if "=" not in item]:
        raise click.UsageError(f"write NAME=VALUE, not {bad[0]!r}")
    return {name.strip(): _value(text.strip()) for name, _, text in (item.partition("=") for item in items)}


def _split(text: str) -> list[str]:
    """The parts between the commas that are outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<[(") - (character in ">])")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _signature_entry(text: str) -> Any:
    return tuple(map(_signature_entry, _split(text[1:-1]))) if text.startswith("(") and text.endswith(")") else text


def _signature(text: str, kernel: gluon.JITFunction, constants: Container[str]) -> dict[str, Any]:
    """Unnamed entries go to the run-time parameters in order, or to all parameters if there are as many."""
    parts, signature = _split(text), dict[str, Any]()
    free = [name for name in kernel.arg_names if name not in kernel.constexpr_params and name not in constants]
    names = iter(kernel.arg_names if len(parts) == len(kernel.arg_names) and "=" not in text else free)
    for part in parts:
        name, _, rest = (each.strip() for each in part.partition("="))
        if not (rest and name.isidentifier()):
            name, rest = next(names, ""), part
        if not name:
            raise click.UsageError(f"the signature has more entries than {kernel.name} has run-time parameters")
        signature[name] = _value(rest) if name in kernel.constexpr_params or rest == "None" else _signature_entry(rest)
    return signature


def _find_kernel(path: Path, name: str, is_wanted: Callable[[Any], bool]) -> Any:
    from gluon.compat.script import run_file

    gluon.compat.install()
    kernels = {key: value for key, value in run_file(path.absolute(), path.stem).items() if is_wanted(value)}
    if not name and len(kernels) == 1:
        return kernels.popitem()[1]
    if name not in kernels:
        raise click.UsageError(f"write {path}:KERNEL, with one of its kernels: {', '.join(kernels) or 'it has none'}")
    return kernels[name]


def _is_ours(value: Any) -> bool:
    return "gluon" in type(value).__module__ and isinstance(getattr(value, "kernel", value), gluon.JITFunction)


def _keywords(options: tuple[str, ...], num_warps: int | None) -> dict[str, Any]:
    keywords = _assignments(options) | ({} if num_warps is None else {"num_warps": num_warps})
    for taken in keywords.keys() & {"kernel", "signature", "constexprs", "target"}:
        raise click.UsageError(f"{taken} is not a launch option")
    return keywords


def _specializing(command: Any) -> Any:
    """The options that say for which arguments and which chip a kernel is compiled."""
    pair: dict[str, Any] = {"multiple": True, "metavar": "NAME=VALUE"}
    for option in (
        click.option("-O", "--option", "options", help="A launch option; repeatable.", **pair),
        click.option("-w", "--num-warps", type=int, help="Default: 4."),
        click.option(
            "-t", "--target", help="Such as sm_90 or gfx942. Default: that of the default device, or of the file."
        ),
        click.option("-c", "--constexpr", "constexprs", help="A constexpr; repeatable.", **pair),
        click.option(
            "-s", "--signature", default="", help="The run-time parameters, such as '*fp32:16, *fp32:16, n=i32'."
        ),
    ):
        command = option(command)
    return command


@main.command("compile")
@click.argument("source")
@_specializing
@click.option("-e", "--emit", metavar="STAGE", help="Give this stage (ttgir, llir, ptx, cubin, ...) and no report.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Save the kernel or the stage.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def compile_command(
    source: str,
    signature: str,
    constexprs: tuple[str, ...],
    target: str | None,
    num_warps: int | None,
    options: tuple[str, ...],
    emit: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Compile SOURCE, which is FILE.py:KERNEL or FILE.ttgir, and report on it. This needs no GPU."""
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    path = _FILE.convert(file, None, None)
    with _plain_errors():
        constants, keywords = _assignments(constexprs), _keywords(options, num_warps)
        if file.endswith(".py"):
            kernel = getattr(found := _find_kernel(Path(file), name, _is_ours), "kernel", found)
            compiled = gluon.compile(kernel, _signature(signature, kernel, constants), constants, target, **keywords)
        else:
            compiled = gluon.compile(path, _split(signature), constants, target, **keywords)
        if emit:
            return _emit(compiled, emit, output)
        if output:
            compiled.save(output)
    click.echo(compiled.report().json()) if as_json else compiled.report().print()


def _emit(compiled: gluon.CompiledKernel, stage: str, output: Path | None) -> None:
    if stage not in compiled.asm:
        raise click.UsageError(f"there is no stage {stage!r}; the stages are {', '.join(compiled.asm)}")
    code = compiled.asm[stage]
    if output:
        output.write_bytes(code if isinstance(code, bytes) else code.encode())
    elif isinstance(code, bytes) and sys.stdout.isatty():
        raise click.UsageError(f"the {stage} is binary: name a file with --output")
    else:
        click.echo(code, nl=False)


@main.command("port")
@click.argument("source")
@_specializing
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: standard output.")
def port_command(
    source: str,
    signature: str,
    constexprs: tuple[str, ...],
    target: str | None,
    num_warps: int | None,
    options: tuple[str, ...],
    output: Path | None,
) -> None:
    """Write SOURCE, which is FILE.py:KERNEL and has no layouts, as explicit Gluon. This needs no GPU."""
    from gluon.tools.port import port
    from gluon.tools.port.decorators import Decorated, is_kernel

    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    path = _FILE.convert(file, None, None)
    if output and output.exists() and output.samefile(path):
        raise click.UsageError("the output has only the kernel, so it cannot replace the file that the kernel is in")
    with _plain_errors(), redirect_stdout(sys.stderr):  # what the file prints is no part of the new one
        constants, kernel = _assignments(constexprs), _find_kernel(path, name, is_kernel)
        entries = _signature(signature, (decorated := Decorated(kernel)).fn, {*constants, *decorated.supplied})
        ported = port(kernel, entries, constants, target, **_keywords(options, num_warps))
        if output:
            output.write_text(ported.source, "utf-8")
    if not output:
        click.echo(ported.source, nl=False)


def _shape(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.strip("[]() ").replace("x", " ").replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"write extents such as 16x64, not {text!r}") from None


@main.command()
@click.argument("layout")
@click.argument("other", required=False)
@click.option("-s", "--shape", required=True, callback=_shape, help="Of the tile, such as 16x64.")
@click.option("-d", "--dtype", help="Of the elements, such as fp16; costs and conflicts depend on it.")
@click.option("-t", "--target", help="Such as sm_90 or gfx942.")
@click.option("--title", help="A heading for the picture.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="An .html, .svg or .txt file.")
def layout(
    layout: str,
    other: str | None,
    shape: tuple[int, ...],
    dtype: str | None,
    target: str | None,
    title: str | None,
    output: Path | None,
) -> None:
    """Draw LAYOUT, written as in a kernel: 'BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])'.

    With OTHER, show what converting to it costs, or the bank conflicts between a register and a shared layout.
    """
    from gluon.core.dtypes import DType, parse_dtype

    with _plain_errors():
        element = dtype and (named if isinstance(named := _value(dtype), DType) else parse_dtype(dtype))
        second = gluon.layouts.parse_layout(other) if other else None
        picture = gluon.layouts.parse_layout(layout).picture(shape, second, element or None, target, title)
        try:
            picture.save(output) if output else picture.print()
        except ValueError as error:
            raise click.UsageError(str(error)) from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@main.command()
@click.option("--selftest", is_flag=True, help="Also run a few dozen checked kernels, each with a time limit.")
@click.option("--device", help="Where --selftest runs, such as cuda:1 or emu:gfx942. Default: the default device.")
def doctor(selftest: bool, device: str | None) -> None:
    """List the devices, drivers and libraries, and what to install. Fails if something needed is broken."""
    from gluon.tools.doctor import examine, show

    if device and not selftest:
        raise click.UsageError("--device chooses where --selftest runs")
    show(findings := examine())
    if selftest:
        from gluon.tools import selftest as kernels

        with _plain_errors():
            name = (gluon.device(device) if device else gluon.device_of()).name
        click.echo(f"\nSelf-test on {name}. Paste all of this output into a bug report if any line says broken.")
        show(results := list(kernels.examine(name, min(_cores(), 4))))
        findings += results
    sys.exit(any(finding.state == "broken" for finding in findings))


@main.command()
@click.option("-d", "--device", "devices", multiple=True, help="Such as cuda, emu:gfx942 or emu:all; repeatable.")
@click.option("-s", "--seconds", type=click.FloatRange(0), help="Start programs for this long. Default: 60.")
@click.option("-n", "--count", type=click.IntRange(0), help="Run this many programs.")
@click.option("--seed", type=click.IntRange(0), help="Of the first program. Default: a random one.")
@click.option("-j", "--jobs", type=click.IntRange(1), help="Processes. Default: one for each core, up to 16.")
@click.option("--theme", help="Only programs of one kind, such as addresses or wgmma.")
@click.option("--layouts/--no-layouts", default=True, help="Without, the programs leave them to the compiler.")
@click.option("--time-limit", type=click.FloatRange(0, min_open=True), default=120, help="Seconds for one program.")
@click.option("--shrink", type=click.IntRange(0), default=3, help="How many failures to shrink. Default: 3.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), default="fuzz-failures")
def fuzz(
    devices: tuple[str, ...],
    seconds: float | None,
    count: int | None,
    seed: int | None,
    jobs: int | None,
    theme: str | None,
    layouts: bool,
    time_limit: float,
    shrink: int,
    output: Path,
) -> None:
    """Run random programs against a NumPy oracle. Each that fails becomes a script in the folder --output."""
    from gluon.tools.fuzz import Campaign, device_names

    with _plain_errors():
        first = random.randrange(10**9) if seed is None else seed
        campaign = Campaign(device_names(devices), first, theme, time_limit, click.echo, layouts)
        with suppress(KeyboardInterrupt):
            campaign.run(count, 60 if seconds is None and count is None else seconds, jobs or min(_cores(), 16))
        click.echo(campaign.summary())
        campaign.save(output, shrink)
    sys.exit(bool(campaign.failures))
