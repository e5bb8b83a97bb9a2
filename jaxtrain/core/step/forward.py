"""The forward pass: run the model once on each set of rows."""

import dataclasses
from collections.abc import Callable, Collection

import jax

from jaxtrain.core.batch.rows import Batch, is_whole, row_count, split_sources, with_row_axis
from jaxtrain.core.batch.whole import WholeBatch, unpacked
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model, preprocess_batch
from jaxtrain.core.pytrees import PyTree, merged, widen
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.accumulate import MicrobatchedApply
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.terms.context import Context, ModelCall, Scope, Weighting, cut_gradient
from jaxtrain.core.terms.scorers import Scorers


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    scorers: Scorers
    precision: str | None
    shard_rows: Callable[[Batch], Batch]
    held: PyTree = None  # the parameters where a model has None, if a player trains only some

    def __call__(
        self,
        model: Model,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        *,
        train: bool,
        sources: Collection[str] | None = None,
        microbatches: int = 1,
    ) -> Contexts:
        """Run the model on the batch's own rows and on each source.

        ``sources`` names those that travel in the batch, by default all. The model takes the
        batch's own rows in so many ``microbatches``, and the terms still see them all.
        """
        rows, others = split_sources(batch, self.scorers.sources if sources is None else sources)
        own, model_state = self.on(None, model, state, rows, key, train, microbatches)
        passes: dict[str | None, Context] = {None: own}
        for name, rows in others.items():
            passes[name] = self.on(name, model, state, rows, key, train)[0]
        return Contexts(self.scorers, passes, state.terms, model_state, state.mask_means)

    def on(
        self,
        source: str | None,
        model: Model,
        state: TrainState,
        raw: Batch,
        key: jax.Array,
        train: bool,
        microbatches: int = 1,
    ) -> tuple[Context, PyTree]:
        """Run the model on a source's rows, or with None on the batch's own."""
        dtype, raw = self.precision if train else None, unpacked(self.shard_rows(raw))
        model = model.replace(params=merged(model.params, self.held))
        model_key = derive(key, "model" if source is None else f"model/{source}")
        mean_weight = state.mean_weight if source is None else state.source_mean_weights[source]
        if microbatches > 1 and not is_whole(raw):
            model = model.replace(
                apply=MicrobatchedApply(model.apply, row_count(raw), microbatches, key, model_key)
            )
        output, model_state, features = model.forward(
            raw["x"], model_key, train=train, dtype=dtype, batch=raw
        )
        rows = as_terms_see(model, raw)
        output = widen(output)
        if not is_whole(rows):
            output = jax.tree.map(lambda a: with_row_axis(a, row_count(rows)), output)
        ctx = Context(
            output=cut_gradient(rows["weight"], output) if "weight" in rows else output,
            batch=rows,
            params=model.params,
            features=widen(features),
            key=key,
            step=state.step,
            train=train,
            model_call=ModelCall(model, raw, model_key, dtype),
            weighting=Weighting(
                mean_weight if "weight" in rows else 1.0, self.scorers.objective.reduction == "sum"
            ),
            scope=Scope(),
        )
        contexts = Contexts(self.scorers, {None: ctx}, state.terms, None)
        lets = [name for name, let in self.scorers.objective.lets.items() if let.source == source]
        return contexts.with_lets(lets, ctx), model_state


def as_terms_see(model: Model, rows: Batch) -> Batch:
    seen = preprocess_batch(model, rows) | {"x": rows["x"]}
    return WholeBatch(seen) if is_whole(rows) else seen
