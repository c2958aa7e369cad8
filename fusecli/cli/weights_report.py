"""The report on a weights file that was written."""

from collections.abc import Callable, Mapping

from fusecli.cli.console import Printer, print_json
from fusecli.cli.options import Reporting
from fusecli.cli.report import shortened
from fusecli.fusion.model import Model


def show_model(
    model: Model,
    path: str,
    reporting: Reporting,
    facts: Mapping[str, object],
    show_more: Callable[[Printer], None] | None = None,
) -> None:
    """`facts` join the JSON, and `show_more` adds to the report for people."""
    weights, is_attention = model.weights, model.weights.fusion == "attention"
    features = list(zip(model.features, weights.widths, strict=True))
    if reporting.json:
        fields = {**facts, "output": path, "status": "ok", "fusion": weights.fusion, "hidden_dim": weights.hidden}
        fields["features"] = [{"name": name, "width": width} for name, width in features]
        attention = {
            "query": model.features[model.query],
            "heads": model.heads,
            "norm": weights.norm,
            "residual": model.residual,
        }
        print_json(fields | (attention if is_attention else dict.fromkeys(attention)) | {"digest": weights.digest})
    elif not reporting.quiet:
        to = Printer()
        to.line((f"weights: {model.description}", "bold"))
        to.line()
        rows = [
            [[(role, "blue")], [(name, "bold")], [(f"width {width}", "")]]
            for role, (name, width) in zip(model.roles, features, strict=True)
        ]
        to.table(shortened(rows))
        to.line()
        if show_more:
            show_more(to)
        to.line(("wrote ", "green"), (path, "bold"))
