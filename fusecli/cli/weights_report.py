"""The report on a weights file that was written."""

from collections.abc import Mapping, Sequence

from fusecli.cli.console import Printer, print_json
from fusecli.cli.options import Reporting
from fusecli.fusion.weights import Weights


def show_weights(
    weights: Weights, path: str, reporting: Reporting, facts: Mapping[str, object], lines: Sequence[str] = ()
) -> None:
    """`facts` join the JSON, and `lines` the report for people."""
    features = list(zip(weights.features or (), weights.widths, strict=True))
    if reporting.json:
        settings = {
            "hidden_dim": weights.hidden,
            "heads": weights.heads,
            "norm": weights.norm,
            "residual": weights.residual,
        }
        named = [{"name": name, "width": width} for name, width in features]
        query = features[weights.query or 0][0]
        print_json(
            {
                **facts,
                "output": path,
                "status": "ok",
                "features": named,
                "query": query,
                **settings,
                "digest": weights.digest,
            }
        )
    elif not reporting.quiet:
        to = Printer()
        to.line((f"weights: {weights.description}", "bold"))
        to.line()
        to.table(
            [
                [[("query" if i == weights.query else "key", "blue")], [(name, "bold")], [(f"width {width}", "")]]
                for i, (name, width) in enumerate(features)
            ]
        )
        to.line()
        for line in lines:
            to.line((line, ""))
        to.line(("wrote ", "green"), (path, "bold"))
