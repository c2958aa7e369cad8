"""Multi-scale aggregation and attention fusion. Importing the package loads neither NumPy nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusecli.base.errors import FusecliError

if TYPE_CHECKING:
    from fusecli.aggregate.api import aggregate_multiscale
    from fusecli.fusion.modules import AttentionFusion

__version__ = "0.1.0"
__all__ = ["AttentionFusion", "FusecliError", "aggregate_multiscale"]

_HOMES = {"aggregate_multiscale": "fusecli.aggregate.api", "AttentionFusion": "fusecli.fusion.modules"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusecli' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
