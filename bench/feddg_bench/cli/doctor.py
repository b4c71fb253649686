"""`bench doctor`."""

import logging
import tempfile
from itertools import chain
from pathlib import Path

import typer

from feddg_bench.cli.flags import Device, Plugins, Traceback


def doctor(device: Device = "auto", plugins: Plugins = None, traceback: Traceback = False) -> None:
    """Check that every part trains rightly on a device, and measure its speed. Nothing is downloaded."""
    from feddg_bench.engine.devices import choose_device, choose_precision, describe, hardware
    from feddg_bench.testing.doctor import TOLERANCE, check_parts, check_paths, check_workers
    from feddg_bench.testing.forecast import forecast
    from feddg_bench.testing.tiny import Sandbox

    device = device.strip().lower()
    chosen = choose_device(device)
    logging.getLogger("feddg_bench").setLevel(logging.WARNING)  # Its tiny runs' progress is noise here.
    logging.getLogger("feddg_methods").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        sandbox, failed = Sandbox(Path(scratch), plugins or []), []
        in_workers = list(check_workers(sandbox, chosen.type if device == "auto" else device))
        environment = describe(chosen, choose_precision("auto", chosen), compiled=False)
        print(", ".join(f"{name} {version}" for name, version in environment.versions.items()))
        print(f"{hardware(chosen)}\nDevice: {environment.device}, in {environment.precision}\n")
        print(f"Each one's difference from its reference. At most {TOLERANCE} passes, and more for bf16.")
        findings = chain(in_workers, check_parts(sandbox, str(chosen)), check_paths(sandbox, str(chosen)))
        for subject, difference, problem in findings:
            shown = "" if difference is None else f"{difference:.0e}"
            print(f"  {subject:14}{shown:8}{f'FAILED: it {problem}' if problem else 'agrees'}", flush=True)
            failed += [subject] if problem else []
        if failed:
            print(f"\nDon't trust results from {chosen} for: {', '.join(failed)}.")
            raise typer.Exit(1)
        rate, trainings, hours = forecast(sandbox, str(chosen))
    print(f"\nAt the paper's batch size, one job trains ResNet-18 on {rate:,.1f} images a second.")
    print(f"At that rate `bench reproduce all --dataset pacs --preset paper` takes {hours:,.0f} hours")
    print(f"for its {trainings} trainings. Costlier methods add to that, and jobs side by side shorten it.")
    print("\nEvery check passed.")
