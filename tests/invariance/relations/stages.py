"""Stopping and going on, and taking the model elsewhere."""

import tempfile

import cloudpickle
import jax

import jaxtrain as jt
from tests.invariance.relations import relation
from tests.invariance.runs import EPOCHS


def _in_two_calls(run, rng, carried):
    first = run.fit(epochs=(done := int(rng.integers(1, EPOCHS))))
    trainer, state = carried((run.trainer, first.state))
    before, got = (
        run.numbers(first),
        run.numbers(run.fit(trainer, state=state, epochs=EPOCHS - done)),
    )
    got |= {name: before[name] + got[name] for name in got if name != "predictions"}
    return run.numbers(), got


def _is_all_in_the_state(s):
    """A best model and the factors of reweighting belong to one call."""
    return s.option not in ("stop", "reweight")


@relation(_is_all_in_the_state, compiles=False)
def two_calls(run, rng):
    return _in_two_calls(run, rng, lambda each: each)


@relation(_is_all_in_the_state, compiles=True)
def pickling(run, rng):
    return _in_two_calls(run, rng, lambda each: cloudpickle.loads(cloudpickle.dumps(each)))


@relation(compiles=True)
def resuming(run, rng):
    with tempfile.TemporaryDirectory() as folder:
        run.fit(run_dir=folder, max_steps=int(rng.integers(1, EPOCHS)))
        got = run.numbers(run.fit(run_dir=folder))
        loaded = run.predictions(jt.load(folder, run.trainer).model)
    expected = run.numbers()
    return expected | {"loaded": expected["predictions"]}, got | {"loaded": loaded}


@relation(compiles=True)
def export(run, rng):
    model = run.fit().model
    with tempfile.TemporaryDirectory() as folder:
        path = jt.export(model, run.inputs[:2], f"{folder}/model", platforms=["cpu"])
        served = jax.export.deserialize(bytearray(path.read_bytes()))
    return {"predictions": run.predictions(model)}, {"predictions": run.predictions(served.call)}
