"""A model's own losses, masks and last activation, where the objective does not see to them."""

import functools
import itertools

import jax

from jaxtrain.core.jaxprs import ends_in_activation
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.lookups import Lookups
from jaxtrain.core.terms.objective import losses_of
from jaxtrain.core.terms.term import call_scorer


def own_loss(contexts: Contexts) -> list[jax.Array]:
    """Return what the model adds to the loss: nothing if a term reads it, and so counts it."""
    own, terms = contexts.passes[None], contexts.scorers.objective.terms
    terms = {name: term for name, term in terms.items() if not term.view.source}
    if (name := own.model_call.model.rules.loss) is None or name not in own.features:
        return []
    return [] if any(_reads(contexts, term, name) for term in terms) else [own.features[name]]


def require_masks(contexts: Contexts) -> None:
    """Refuse a loss or a built-in metric on outputs of which the model marks some as padding."""
    own = contexts.passes[None]
    if (feature := own.model_call.model.rules.mask) is None or feature not in own.features:
        return
    metrics = {name: each for name, each in contexts.scorers.metrics.items() if each.check}
    for name, term in (losses_of(contexts.scorers.objective) | metrics).items():
        if term.view.is_masked:
            continue
        try:
            is_padded = bool(jax.tree.leaves(term.view.of_output(own.features[feature])))
        except (TypeError, ValueError, IndexError):  # a head that is a slice of one padded output
            is_padded = hasattr(own.features[feature], "shape")
        if is_padded and not _reads(contexts, name, feature):
            raise ValueError(
                f"The model marks some positions of its output as padding, which its own library "
                f"leaves out, but {name!r} would include them. Wrap it, as in "
                f"jt.masked(term, lambda batch: batch['x'] != 0), or read "
                f"ctx.features[{feature!r}] in it."
            )


def refuse_probabilities(contexts: Contexts) -> None:
    """Refuse a built-in term or metric that would take the model's probabilities for logits."""
    own, scorers = contexts.passes[None], contexts.scorers.all
    if not own.model_call.model.rules.may_give_probabilities:
        return

    def outputs() -> dict[str, PyTree]:
        output = own.apply(own.batch["x"])
        shown = {name: scorer.view.of_output(output) for name, scorer in scorers.items()}
        return {name: each for name, each in shown.items() if hasattr(each, "shape")}

    program, shapes = jax.make_jaxpr(outputs, return_shape=True)()
    for name in itertools.compress(sorted(shapes), ends_in_activation(program.jaxpr)):
        ctx = contexts.of(name)
        ctx = ctx.replace(scope=ctx.scope._replace(probabilities=ctx.output))
        jax.eval_shape(functools.partial(call_scorer, name, scorers[name].value, ctx))


def _reads(contexts: Contexts, name: str, feature: str) -> bool:
    """Whether a term looks up a feature, or loops over them all."""
    term, ctx, seen = contexts.scorers[name], contexts.of(name), set[str | None]()
    ctx = ctx.replace(features=Lookups(ctx.features, seen))
    functions = term.value, getattr(term, "update", None)
    jax.eval_shape(lambda: [call_scorer(name, fn, ctx) for fn in functions if fn])
    return bool(seen & {feature, None})
