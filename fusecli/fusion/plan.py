"""Planning `fuse`."""

from collections.abc import Callable
from typing import Any

from fusecli.backends.base import Backend
from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed
from fusecli.engine.plan import Description, OutputOptions, Plan, Schedule
from fusecli.engine.step_results import StepLayout
from fusecli.files.recipes import first_conflict
from fusecli.files.results import CsvResult
from fusecli.files.writer import TensorSpec
from fusecli.fusion.attention_blocks import AttentionBlocks
from fusecli.fusion.compiling import start_compiling
from fusecli.fusion.head import head_specs
from fusecli.fusion.layers import LayerMaker, token_layers
from fusecli.fusion.model import Checkpoint, Design, Model
from fusecli.fusion.outputs import Outputs
from fusecli.fusion.pairing import read_features, with_query_named
from fusecli.fusion.shapes import check_widths
from fusecli.fusion.shortcuts.cost import cheapest, cost
from fusecli.fusion.shortcuts.prepare import prepare
from fusecli.fusion.shortcuts.strategy import Sizes
from fusecli.fusion.token_blocks import TokenBlocks
from fusecli.fusion.weights import NewWeights
from fusecli.rows.catalog import Catalog
from fusecli.rows.contents import Contents
from fusecli.rows.options import Selection


class Fusion:
    result_name = "fused"

    def __init__(
        self,
        weights: Checkpoint | NewWeights,
        design: Design,
        source: str = "",
        attention: bool = False,
        heat_map: bool = False,
    ) -> None:
        """`source` says where the weights come from."""
        self.weights, self.design, self.source = weights, design, source
        self.attention, self.heat_map = attention, heat_map
        self.jobs = 1  # of the whole run
        self._prepared: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}}

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> "FusionPlan":
        weights = self.weights
        if isinstance(weights, NewWeights):
            contents = read_features(None, catalog, selection, weights.fusion != "attention")
            checkpoint = Checkpoint(weights.make([feature.width for feature in contents.features]), is_new=True)
        else:
            pools_first = weights.saved and weights.saved.training.pools_first
            token_by_token = weights.weights.fusion != "attention" and not pools_first
            contents = read_features(None if weights.is_new else weights, catalog, selection, token_by_token)
            checkpoint = weights
        names = [feature.name for feature in contents.features]
        check_widths(names, [feature.width for feature in contents.features], checkpoint.weights.widths)
        model = checkpoint.resolve(with_query_named(self.design, contents), names)
        return FusionPlan(contents, output, self, checkpoint, model)

    def prepared[T](self, key: object, make: Callable[[], T]) -> T:
        """So that a batch prepares its weights once."""
        if key not in self._prepared:
            self._prepared[key] = make()
        return self._prepared[key]


class FusionPlan(Plan):
    def __init__(
        self, contents: Contents, output: OutputOptions, fusion: Fusion, checkpoint: Checkpoint, model: Model
    ) -> None:
        super().__init__(contents, output)
        self.fusion, self.checkpoint, self.model = fusion, checkpoint, model
        weights, training, is_attention = model.weights, model.training, model.weights.fusion == "attention"
        if (fusion.attention or fusion.heat_map) and not is_attention:
            raise InputError(f"{weights.fusion} fusion has no attention to show", "Drop --attention and --plot.")
        self._check_recipes()
        self.query = self.features[model.query]
        self.keys = [feature for feature in self.features if feature is not self.query] if is_attention else []
        with_steps = [self.query] if is_attention else self.features
        self.step_layout = StepLayout(with_steps, "tokens", output.merging, keeps_steps=not training.pools_first)
        self.targets = self._targets()
        self.computed, self.known = self.targets.specs, self.step_layout.columns() if self.targets.fused else {}
        self.sizes = self._sizes()
        self.flops = 2 * cost(cheapest(self.sizes), self.sizes) if model.attends else self._token_flops()
        self.details = self._details()
        self.description = Description(f"fuse: {model.description}", model.roles, "tokens", "width", self._notes())

    def _check_recipes(self) -> None:
        conflict = first_conflict(self.made_from, self.model.training.made_from or ())
        if conflict and not self.contents.selection.allow_mixed:
            raise InputError(
                f"it was made with {conflict[0]}, but the weights were trained on results of {conflict[1]}",
                "Otherwise make it again as they were made.",
                choices=[Choice(("--allow-mixed",), "that is meant")],
            )

    def _targets(self) -> Outputs:
        layout, output = self.step_layout, self.output
        head = head_specs(self.model, self.query.samples, self.dtype, output)
        if head and output.format is CsvResult and not self.fusion.attention:
            return Outputs(layout, head=head)
        fused = layout.spec(
            output.name or self.fusion.result_name, self.dtype, ("hidden", self.model.weights.result_width)
        )
        return Outputs(
            layout, fused, layout.companions(), self._attention_spec() if self.fusion.attention else None, head
        )

    def _attention_spec(self) -> TensorSpec:
        sections = tuple(key.reader.longest for key in self.keys)
        queries = () if self.query.has_steps else (("queries", 1),)
        spec = self.step_layout.spec("attention", self.dtype, *queries, ("keys", sum(sections)))
        axes = tuple("queries" if axis == "tokens" else axis for axis in spec.axes)
        return spec._replace(axes=axes, sections=sections, padded_axes=(*spec.padded_axes, len(spec.shape) - 1))

    def _sizes(self) -> Sizes:
        features, model = [self.query, *self.keys], self.model
        tokens = tuple(feature.usual_steps for feature in features)
        widths = tuple(feature.width for feature in features)
        has_one_key = len(self.keys) == 1 and self.keys[0].reader.steps == 1
        return Sizes(self.query.rows, tokens, widths, model.weights.hidden, model.heads, model.residual, has_one_key)

    def _token_flops(self) -> float:
        tokens = self.sizes.rows * (1 if self.model.training.pools_first else self.sizes.tokens[0])
        parameters = sum(values.size for name, values in self.model.weights.tensors.items() if "attention" not in name)
        return 2 * tokens * parameters

    def _details(self) -> dict[str, Any]:
        model, weights = self.model, self.model.weights
        options: dict[str, Any] = {"fusion": weights.fusion, "hidden_dim": weights.hidden}
        columns: dict[str, Any] = {"features": model.features}
        if weights.fusion == "attention":
            options = {
                "query": self.query.name,
                "heads": model.heads,
                "hidden_dim": weights.hidden,
                "norm": weights.norm,
            }
            options |= {"residual": model.residual, "attention": self.fusion.attention}
            columns = {"feature": self.query.name, "keys": [key.name for key in self.keys]}
        elif weights.fusion == "mlp":
            options["activation"] = model.activation
        details = {
            "operation": "fuse",
            "options": options,
            "columns": [columns | {"start": 0, "stop": weights.result_width}],
        }
        details["weights"] = {"digest": weights.digest, "untrained": model.training.untrained}
        return details | ({"classes": model.training.classes} if model.training.classes else {})

    def _notes(self) -> list[str]:
        model, saved, design = self.model, self.checkpoint.saved, self.fusion.design
        notes = [f"weights: {self.fusion.source}" + (", untrained" if model.training.untrained else "")]
        owners = dict.fromkeys(("query", "heads", "residual", "norm"), "attention") | {"activation": "mlp"}
        given = [name for name in owners if getattr(design, name) is not None]
        if idle := [f"--{name}" for name in given if owners[name] != model.weights.fusion]:
            notes.append(f"{listed(idle)}: {model.weights.fusion} fusion has no such setting")
        if model.weights.fusion != "attention":
            return notes
        if saved and model.query != saved.query:
            notes.append(f"--query {self.query.name} overrides the recorded query, {model.features[saved.query]}")
        if saved and model.residual != saved.residual:
            notes.append(f"--{'' if model.residual else 'no-'}residual overrides what the weights record")
        if not model.attends:
            notes.append("with one feature, there is no attention")
        elif self.sizes.has_one_key:
            notes.append("with one key token, attention is constant")
        return notes

    def schedule(self, backend: Backend) -> Schedule:
        model, fusion = self.model, self.fusion
        strategy = cheapest(self.sizes) if model.attends else None
        kernels = start_compiling(self.flops, self.sizes, strategy, backend, self.arithmetic, fusion.jobs)

        def on_backend[T](key: object, make_layers: Callable[[LayerMaker], T]) -> tuple[T, int]:
            """The layers, and the elements that they hold beside the weights."""

            def make() -> tuple[T, int]:
                with backend.lane() as ops:
                    maker = LayerMaker(ops, self.arithmetic, kernels.linear)
                    return make_layers(maker), maker.copied

            return fusion.prepared((backend, self.arithmetic, model.weights, kernels.linear, key), make)

        if strategy is None:
            layers, copied = on_backend(None, lambda make: token_layers(model, make))
            schedule = TokenBlocks(self, model, self.targets, layers, backend.budget).schedule()
        else:
            attention_layers, copied = on_backend((model.query, strategy), lambda make: prepare(model, strategy, make))
            schedule = AttentionBlocks(
                self,
                model,
                self.targets,
                attention_layers,
                strategy,
                self.sizes,
                backend.budget,
                kernels.attention,
                fusion.heat_map,
            ).schedule()
        footprint = schedule.footprint._replace(shared=schedule.footprint.shared + copied, has_kernels=any(kernels))
        return schedule._replace(footprint=footprint)
