"""An editable install sees every file, and a wheel only those that setup.cfg lists."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import ROOT


def test_the_wheel_holds_every_source_and_data_file():
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    roots = [Path(shutil.copytree(ROOT / name, name, ignore=litter)) for name in ("bench", "methods")]
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    sources = {str(file.relative_to(root)) for root in roots for file in root.rglob("*") if file.is_file()}

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], check=True)

    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
