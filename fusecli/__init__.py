"""Pooling and fusing cached features. Importing the package loads neither NumPy nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusecli.base.errors import FusecliError

if TYPE_CHECKING:
    from fusecli.aggregate.api import aggregate_multiscale
    from fusecli.fusion.modules.attention import AttentionFusion
    from fusecli.fusion.modules.token_wise import ConcatFusion, MLPFusion

__version__ = "0.2.0"
__all__ = ["AttentionFusion", "ConcatFusion", "FusecliError", "MLPFusion", "aggregate_multiscale"]

_HOMES = {
    "aggregate_multiscale": "fusecli.aggregate.api",
    "AttentionFusion": "fusecli.fusion.modules.attention",
    "ConcatFusion": "fusecli.fusion.modules.token_wise",
    "MLPFusion": "fusecli.fusion.modules.token_wise",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusecli' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
