"""Run every optimizer of optax and optax.contrib through jt.fit, beside its documented loop.

    uv run scripts/tools/optax_survey.py             # all of them
    uv run scripts/tools/optax_survey.py sam lbfgs   # those whose names contain one of these

It fails if a result differs, or if a refusal is not one that docs/guides/step.md lists.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

import jaxtrain as jt

STEPS = 5  # odd, so that transparent SAM ends uphill
RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=(16, width)).astype(np.float32) for width in (3, 2))
PARAMS = {"w": jnp.asarray(RNG.normal(size=(3, 2)), jnp.float32), "b": jnp.array([0.5, 1.0])}
MASK, LABELS = {"w": True, "b": False}, {"w": "first", "b": "second"}
SGD = optax.sgd(0.05, momentum=0.5)
UPHILL = optax.chain(contrib.normalize(), optax.sgd(0.1))
FREE = contrib.schedule_free_sgd(0.1, b1=0.5)
REFUSED = {"lookahead", "contrib.dpsgd", "contrib.differentially_private_aggregate"}

# Values for arguments without a default, by the argument's name.
ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(["inner", "opt", "optimizer", "fast_optimizer", "tx"], SGD),
    **dict.fromkeys(["learning_rate", "step_size", "eta", "noise_multiplier"], 0.05),
    **dict.fromkeys(["clipping", "max_delta", "threshold", "max_norm", "l2_norm_clip"], 0.5),
    **dict.fromkeys(["decay", "gamma", "slow_step_size"], 0.5),
    **dict.fromkeys(["max_consecutive_errors", "sync_period", "every_k_schedule"], 2),
    **dict.fromkeys(["mask", "freeze_mask"], MASK),
    "base_optimizer": optax.sgd(0.05),
    "adv_optimizer": UPHILL,
    "transforms": {"first": SGD, "second": optax.adam(0.1)},
    "param_labels": LABELS,
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": lambda step: 0.1 / (1 + step),
    "f": lambda updates, params: jax.tree.map(jnp.tanh, updates),
    "measure": optax.tree.norm,
    "measures": {"norm": optax.tree.norm},
    "measure_name": "norm",
    "key": 0,
}
SPECIAL: dict[str, Callable[[], Any]] = {
    "chain": lambda: optax.chain(optax.clip(0.5), SGD),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(0.5)), ("sgd", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.05),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(0.05),
    "measure_with_ema": lambda: optax.chain(
        optax.monitor({"norm": optax.measure_with_ema(optax.tree.norm, 0.5)}), SGD
    ),
    "contrib.scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda _: contrib.MuonDimensionNumbers(), tree
            )
        ),
        MASK,
    ),
    "contrib.sam, opaque": lambda: contrib.sam(SGD, UPHILL, opaque_mode=True),
    "chain of opaque sam": lambda: optax.chain(
        optax.clip(0.5), contrib.sam(SGD, UPHILL, 3, opaque_mode=True)
    ),
    "chain of schedule_free": lambda: optax.chain(optax.clip(0.5), FREE),
    "MultiSteps of schedule_free": lambda: optax.MultiSteps(FREE, 2),
    "apply_if_finite of schedule_free": lambda: optax.apply_if_finite(FREE, 2),
    "inject_hyperparams of schedule_free": lambda: optax.inject_hyperparams(
        contrib.schedule_free_sgd
    )(0.1),
    "scale_by_zoom_linesearch": lambda: optax.chain(
        optax.sgd(1.0), optax.scale_by_zoom_linesearch(10)
    ),
    "scale_by_backtracking_linesearch": lambda: optax.chain(
        optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)
    ),
}
# These return a transformation, but their annotations do not say so.
UNANNOTATED = {"MultiSteps", "monitor", "scale_by_factored_rms", "dog", "dowg"}
UNANNOTATED |= {"hutchinson_estimator_diag_hessian"}


def predict(params: Any, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params["w"]) + params["b"]


def loss(params: Any) -> jax.Array:
    return ((predict(params, X) - Y) ** 2).mean()


def factories() -> Iterator[tuple[str, Callable[[], Any]]]:
    for prefix, module in (("", optax), ("contrib.", contrib)):
        for name, made in sorted(vars(module).items()):
            if name.startswith("_") or prefix + name in SPECIAL:
                continue
            if not (isinstance(made, functools.partial | FunctionType) or name in UNANNOTATED):
                continue
            signature = inspect.signature(made)
            if name in UNANNOTATED or "GradientTransformation" in str(signature.return_annotation):
                arguments = {
                    key: ARGUMENTS[key]
                    for key, each in signature.parameters.items()
                    if each.default is each.empty or key in ("learning_rate", "key")
                }
                yield prefix + name, functools.partial(made, **arguments)
    yield from SPECIAL.items()


def by_hand(name: str, optimizer: Any) -> Any:
    """Each optimizer gets just the arguments that its documentation names."""

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        extra: dict[str, Any] = {}
        value, grads = jax.value_and_grad(loss)(params)
        if name == "lbfgs" or "linesearch" in name:
            extra = {"value": value, "grad": grads, "value_fn": loss}
        elif any(part in name for part in ("polyak", "momo", "plateau")):
            extra = {"value": value}
        elif "sophia" in name or "hutchinson" in name:
            extra = {"obj_fn": loss}
        elif "opaque" in name:
            extra = {"grad_fn": jax.grad(lambda params, _: loss(params))}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(STEPS - 1 if name == "contrib.sam" else STEPS):  # up to its last real update
        params, state = step(params, state)
    for node in jax.tree.leaves(state, lambda node: isinstance(node, contrib.ScheduleFreeState)):
        if isinstance(node, contrib.ScheduleFreeState):
            return contrib.schedule_free_eval_params(node, params)
    return params


def by_fit(optimizer: Any) -> Any:
    model, objective = jt.from_function(predict, PARAMS), jt.Objective(jt.losses.squared_error())
    trainer = jt.Trainer(model, objective, optimizer)
    options = {"key": jax.random.key(0), "epochs": STEPS, "shuffle": False, "progress": False}
    return jt.fit(trainer, (X, Y), **options).model.params


def compare(name: str, make: Callable[[], Any]) -> tuple[str, str]:
    """A verdict, and what it rests on."""
    try:
        ours = by_fit(make())
    except Exception as error:
        is_listed = name in REFUSED and isinstance(error, ValueError)
        return "refused" if is_listed else "FAILED", f"{type(error).__name__}: {error}"
    theirs = by_hand(name, make())
    gap = optax.tree.norm(optax.tree.sub(ours, theirs)) / optax.tree.norm(theirs)
    return "agrees" if gap < 1e-5 and name not in REFUSED else "FAILED", f"{gap:.1e}"


def main() -> None:
    warnings.simplefilter("error", jt.TrainingWarning)
    verdicts = []
    for name, make in factories():
        if not sys.argv[1:] or any(part in name for part in sys.argv[1:]):
            verdict, detail = compare(name, make)
            print(f"{name:45}{verdict:9}{detail}", flush=True)
            verdicts.append(verdict)
    print({verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
