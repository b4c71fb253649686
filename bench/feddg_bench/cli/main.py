"""The `bench` command."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

from feddg_bench.cli import check, data, doctor, flags, parts, store, stored, train
from feddg_bench.errors import InputError, RunError
from feddg_bench.system.support import require_supported_system

app = typer.Typer(
    cls=flags.WarningOfRepeats,
    help="A benchmark for federated domain generalization. Try: bench run --methods fedsr,fedsr+ga",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    train.run,
    train.tune,
    train.reproduce,
    train.compare,
    stored.report,
    stored.diff,
    store.status,
    stored.inspect,
    stored.diagnose,
    stored.export,
    stored.bundle,
):
    app.command()(command)
app.command("list")(parts.list_parts)
app.command()(check.check)
app.command()(doctor.doctor)
app.add_typer(data.app, name="data")
app.add_typer(store.app, name="store")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"feddg-bench {version('feddg-bench')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    require_supported_system()


class _Stderr(logging.Handler):
    """Prints log lines. It looks up sys.stderr each time, because a live progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def _stop(number: int, frame: object) -> None:
    print("\nStopped. Repeat the command to go on from where it was.", file=sys.stderr)
    raise SystemExit(128 + number)


def main() -> None:
    for name in ("feddg_bench", "feddg_methods"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Stderr()], False
        logger.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    # Anywhere on the line, so that it works for every command.
    traceback = "--traceback" in sys.argv
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="bench")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if traceback:
            raise
        expected = isinstance(error, InputError | RunError | OSError)
        message = (
            str(error) if expected else f"{type(error).__name__}: {error}. Add --traceback to see where."
        )
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
