"""A checkpoint, whose settings may be unknown, and the model that it becomes once all are settled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import counted, listed
from fusecli.fusion.shapes import check_heads
from fusecli.fusion.weights import DEFAULT_HEADS, Weights
from fusecli.rows.catalog import suggestion

HEAD_OUTPUTS = {"classification": "logits", "regression": "prediction"}


class Design(NamedTuple):
    """What flags say of a fusion. None stands for what the weights say, or the default."""

    fusion: str | None = None
    query: str | None = None
    heads: int | None = None
    residual: bool | None = None
    norm: bool | None = None
    activation: str | None = None


class Training(NamedTuple):
    """What a weights file says of where its weights came from."""

    untrained: bool = False
    dropout: float = 0.1
    output_name: str = "fused"
    task: str | None = None  # of the head, if there is one
    scalar_head: bool = False  # it was trained on targets of shape (batch,), so its prediction is too
    classes: list[str] | None = None  # their names, unless they are the numbers from 0
    pools_first: bool = False  # each feature's mean over its real tokens is fused
    reading: list[dict[str, Any]] | None = None  # each feature's layout and masks
    made_from: list[dict[str, Any] | None] | None = None  # each feature's recipe, if fusecli made it


class Model(NamedTuple):
    weights: Weights
    features: tuple[str, ...]
    query: int = 0  # a position, so that it holds when tensors are renamed
    heads: int = 1
    residual: bool = True
    activation: str = "gelu"
    training: Training = Training()

    @property
    def attends(self) -> bool:
        return self.weights.fusion == "attention" and len(self.features) > 1

    @property
    def roles(self) -> list[str]:
        """Of the features, for reports."""
        if self.weights.fusion != "attention":
            return ["feature"] * len(self.features)
        return ["query" if i == self.query else "key" for i in range(len(self.features))]

    @property
    def description(self) -> str:
        weights = self.weights
        if weights.fusion == "attention":
            words = [f"hidden {weights.hidden}", counted(self.heads, "head"), "norm" if weights.norm else "no norm"]
            words.append("residual" if self.residual else "no residual")
        else:
            words = [weights.fusion, f"hidden {weights.hidden}"]
        if weights.fusion == "mlp":
            words.append(self.activation)
        if self.training.pools_first:
            words.append("of each feature's mean")
        if "post_norm.weight" in weights.tensors:
            words.append("post-norm")
        return ", ".join(words)


class Checkpoint(NamedTuple):
    """A bare state dict has only its weights. A file that fusecli wrote has the model that it was saved from."""

    weights: Weights
    saved: Model | None = None
    is_new: bool = False  # made from a seed

    def check(self, design: Design) -> None:
        """All that can be settled without knowing the features."""
        weights = self.weights
        if weights.fusion == "attention" and design.norm not in (None, weights.norm):
            flag, have = ("--norm", "have no") if design.norm else ("--no-norm", "were trained with")
            raise InputError(f"{flag} contradicts the weights, which {have} norms", f"Drop {flag}.")
        self._heads(design.heads)
        self._activation(design.activation)

    def resolve(self, design: Design, names: Sequence[str]) -> Model:
        saved = self.saved or Model(self.weights, tuple(names), training=Training(untrained=self.is_new))
        residual = saved.residual if design.residual is None else design.residual
        query, heads = self._query(design.query, names), self._heads(design.heads)
        return Model(
            self.weights, tuple(names), query, heads, residual, self._activation(design.activation), saved.training
        )

    def _heads(self, heads: int | None) -> int:
        attends, saved = len(self.weights.widths) > 1, self.saved
        if self.weights.fusion != "attention":
            return 1
        if heads and saved and attends and heads != saved.heads:
            raise InputError(
                f"--heads {heads} contradicts the {saved.heads} heads that the weights record", "Drop --heads."
            )
        if not (heads or saved or self.is_new) and attends:
            raise InputError(
                "the weights don't record their number of heads, and a wrong one would run without complaint",
                "Give --heads as in training; `fusecli import-weights` records it for good.",
            )
        default = DEFAULT_HEADS if self.is_new else 1
        heads = heads or (saved.heads if saved else default)
        check_heads(self.weights.hidden, heads)
        return heads

    def _activation(self, activation: str | None) -> str:
        if self.weights.fusion != "mlp" or (self.is_new and not activation):
            return Model._field_defaults["activation"]
        if self.saved and activation not in (None, self.saved.activation):
            cause = f"--activation {activation} contradicts the {self.saved.activation} that the weights record"
            raise InputError(cause, "Drop --activation.")
        if activation := activation or (self.saved and self.saved.activation):
            return activation
        raise InputError(
            "the weights don't record their MLP's activation, and a wrong one would run without complaint",
            "The others are relu, silu and tanh.",
            choices=[Choice(("--activation", "gelu"), "it was trained with VersatIL's default")],
        )

    def _query(self, query: str | None, names: Sequence[str]) -> int:
        if self.weights.fusion != "attention":
            return 0
        if query is not None:
            return query_position(query, names)
        if not (self.saved or self.is_new) and len(names) > 1:
            raise InputError(
                "the weights don't record which feature is the query, and a wrong one would run without complaint",
                f"Give --query with one of {listed(names)}.",
            )
        return self.saved.query if self.saved else 0


def query_position(query: str, names: Sequence[str]) -> int:
    if query not in names:
        close = suggestion(query, names)
        hint = close if close.endswith("?") else "Choose among those."
        raise InputError(f"--query names {query}, but the features are {listed(names)}", hint)
    return names.index(query)
