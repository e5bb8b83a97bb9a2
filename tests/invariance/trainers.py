"""The trainer that a set-up describes."""

import dataclasses
import functools

import jax
import numpy as np

import jaxtrain as jt
from tests.invariance import features as f
from tests.invariance.models import first_position, main_head, model_of


@functools.lru_cache(maxsize=8)  # a trainer keeps its compiled programs
def trainer_of(s):
    model = model_of(s)
    objective = jt.Objective(
        _on_targets(s, f.LOSSES[s.loss][1]), reduction="sum" if s.option == "sum" else "mean"
    )
    objective = _with_piece(s, _with_penalty(s, objective, model), model)
    pair = zip(s.metrics.split(", "), f.METRICS[s.metrics][1:], strict=True)
    classes = f.WIDTHS["classes"] if s.kind == "classes" else None
    return jt.Trainer(
        model,
        objective,
        _solver(s, list(objective.terms)),
        metrics={name: _on_targets(s, metric) for name, metric in pair},
        augment=f.AUGMENTATIONS[s.augmentation](classes, maps=_maps(s)),
        prepare=prepared if s.piece == "prepare" else None,
        preprocess=f.PREPROCESSING[s.preprocessing],
        precision="bfloat16" if s.precision == "bfloat16" else None,
        average=jt.averages.exponential(0.5) if s.option == "average" else None,
        combine=getattr(jt.combiners, s.option)() if s.option in f.COMBINERS else None,
        accumulate=4 * s.accumulate if s.option == "accumulate" else s.accumulate,
    )


def prepared(key, batch):
    return batch | {"x": 1.5 * batch["x"]}


def _on_head(s, term):
    return jt.head(term, s.name("main")) if s.head else term


def _on_targets(s, term):
    if s.mask == "ignore":
        term = jt.masked(term, ignore=s.ignored)
    elif s.mask:
        term = jt.masked(term, s.name("known"))
    return _on_head(s, term)


def _maps(s):
    """What moves with the image, and what fills the pixels that come from outside it."""
    if s.layout != "map":
        return None
    y = "y/" + s.name("main") if s.head else "y"
    maps = {y: s.ignored if s.mask == "ignore" else 1}
    return maps | ({s.name("known"): 0} if s.mask in ("positions", "weights") else {})


def _with_penalty(s, objective, model):
    if s.penalty is None:
        return objective
    term, source = f.PENALTIES[s.penalty], s.name("extra")
    if s.penalty == "distillation":
        term = jt.penalties.distillation(_teacher(model), 2.0 if s.kind == "classes" else None)
    if s.penalty == "on a source":
        term = jt.squared(lambda ctx: ctx.features["hidden"] - 1)
    if s.penalty == "across":
        term = jt.across(jt.penalties.mmd(2, "hidden", gammas=(1.0,)), source)
    if s.penalty in f.OF_THE_TASK | {"distillation", "spectral_decoupling"}:
        term = _on_head(s, term)
    if s.penalty_unit != 1:
        term = dataclasses.replace(term, value=lambda ctx, v=term.value: s.penalty_unit * v(ctx))
    on = source if s.penalty == "on a source" else None
    return objective.add("penalty", term, f.RULES[s.rule](s.penalty_unit), on=on)


def _teacher(model):
    return model.replace(params=jax.tree.map(lambda a: -np.asarray(a), model.params))


def _with_piece(s, objective, model):
    def gap(ctx):
        output, shared = (main_head(s, each) for each in (ctx.output, ctx.features["shared"]))
        return first_position(output - shared)

    if s.piece == "let":
        shared = functools.partial(_rescaled, 0.5)
    elif s.piece == "teacher":
        shared = jt.teacher(_teacher(model))
    elif s.piece == "averaged teacher":
        shared = jt.teacher(jt.averages.exponential(0.5))
    else:
        return objective
    return objective.let("shared", shared).add("gap", jt.squared(gap), 0.2)


def _rescaled(factor, ctx):
    return jax.tree.map(lambda output: factor * output, ctx.output)


def _solver(s, terms):
    solver = f.SOLVERS[s.solver](s.parameter_unit)
    if s.piece != "alternate":
        return solver
    return jt.alternate(
        jt.Player(solver, terms, lambda path, array: array.ndim == 2),
        jt.Player(solver, "task", lambda path, array: array.ndim < 2, every=2),
    )
