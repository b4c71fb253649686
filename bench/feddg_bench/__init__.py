"""A benchmark for federated domain generalization.

The names in `__all__` are the whole public API. They load on first use, so that importing the
package, and commands such as `bench report`, don't pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feddg_bench.api import predictions, report, run, tune
    from feddg_bench.errors import InputError, RunError
    from feddg_bench.hooks.network import Network
    from feddg_bench.hooks.observer import Observer, RunInfo
    from feddg_bench.hooks.parts import Auxiliary, Backbone, Method, Stage, Weighting
    from feddg_bench.hooks.search import Search
    from feddg_bench.hooks.tensors import Tensors, average
    from feddg_bench.hooks.views import Batch, Client, Federation, Score, Server, Setup, TextEncoder, Update
    from feddg_bench.models.export import load_model
    from feddg_bench.models.weights import read_weights
    from feddg_bench.testing.conformance import check_conformance

__all__ = [
    "Auxiliary",
    "Backbone",
    "Batch",
    "Client",
    "Federation",
    "InputError",
    "Method",
    "Network",
    "Observer",
    "RunError",
    "RunInfo",
    "Score",
    "Search",
    "Server",
    "Setup",
    "Stage",
    "Tensors",
    "TextEncoder",
    "Update",
    "Weighting",
    "average",
    "check_conformance",
    "load_model",
    "predictions",
    "read_weights",
    "report",
    "run",
    "tune",
]

_HOMES = {
    "api": ("predictions", "report", "run", "tune"),
    "errors": ("InputError", "RunError"),
    "hooks.network": ("Network",),
    "hooks.observer": ("Observer", "RunInfo"),
    "hooks.parts": ("Auxiliary", "Backbone", "Method", "Stage", "Weighting"),
    "hooks.search": ("Search",),
    "hooks.tensors": ("Tensors", "average"),
    "hooks.views": ("Batch", "Client", "Federation", "Score", "Server", "Setup", "TextEncoder", "Update"),
    "models.export": ("load_model",),
    "models.weights": ("read_weights",),
    "testing.conformance": ("check_conformance",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
