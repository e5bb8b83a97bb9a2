"""Other units, where the method is meant to be free of them.

Each factor is a power of 2, so that it adds no rounding of its own.
"""

import numpy as np

from tests.invariance import features as f
from tests.invariance.relations import relation, without

_MEASURING = ("relative", "balance", "uncertainty")  # rules that find the penalty's unit


def _reads_raw_inputs(s):
    return s.piece == "teacher" or s.penalty in ("distillation", "adversarial", "input_gradient")


@relation(lambda s: s.preprocessing == "normalize" and not _reads_raw_inputs(s), compiles=False)
def units_of_inputs(run, rng):
    factor = np.float32(2.0 ** rng.integers(-30, 30, size=3))
    origin = 0 if run.setup.augmentation in f.WARPS else 8  # outside a warped image, x is 0
    return run.numbers(), run.changed("x", lambda x: (x + origin) * factor).numbers()


# A sum takes a mask's weights as they are.
@relation(
    lambda s: s.column == "weight" or (s.mask == "weights" and s.option != "sum"), compiles=False
)
def units_of_weights(run, rng):
    name = "weight" if run.setup.column == "weight" else "known"
    has_dice = "dice" in run.setup.loss + run.setup.metrics  # whose `smooth` is a weight
    factor = 2.0 ** int(rng.choice([7, 20] if has_dice else [-20, -7, 7, 20]))
    return run.numbers(), run.changed(name, lambda weight: weight * factor).numbers()


def _is_free_of_target_units(s):
    return (
        s.loss in ("squared_error", "gamma", "tweedie")
        and (s.loss == "gamma" or s.solver in ("adam", "levenberg_marquardt"))
        and (s.penalty is None or (s.rule in _MEASURING and s.penalty in ("l2", "activation")))
        and s.piece in (None, "prepare", "alternate")
        and s.library != "keras"  # whose regularizer has a fixed weight
        and s.augmentation not in f.WARPS
    )


@relation(_is_free_of_target_units, compiles=True)
def units_of_targets(run, rng):
    s, unit = run.setup, 2.0 ** int(rng.choice([-4, 10]))
    other = run.changed("y", lambda y: y * unit).but(target_unit=unit, ignored=s.ignored * unit)
    is_log = s.kind == "counts"
    got = (other if is_log else other.changed("offset", lambda offset: offset * unit)).numbers()
    got["predictions"] = got["predictions"] - np.log(unit) if is_log else got["predictions"] / unit
    return without(run.numbers(), "task", "loss", "mu/", "mae", "rmse"), got


@relation(
    lambda s: (
        s.solver != "lbfgs" and s.library != "keras" and s.penalty not in ("l1", "l2", "mldg")
    ),
    compiles=True,
)
def units_of_parameters(run, rng):
    other = run.but(parameter_unit=2.0 ** int(rng.choice([-10, 6])))
    return without(run.numbers(), "learning_rate"), other.numbers()


# A discriminator trains on its own unweighted term, and mhof keeps mu within fixed bounds.
@relation(
    lambda s: s.penalty not in (None, "dann") and s.solver != "levenberg_marquardt", compiles=True
)
def units_of_a_penalty(run, rng):
    unit = 2.0 ** int(rng.choice([-8, 8] if run.setup.rule == "mhof" else [-20, 20]))
    got = run.but(penalty_unit=unit).numbers()
    for name, factor in (
        ("train/penalty", 1 / unit),
        ("valid/penalty", 1 / unit),
        ("mu/penalty", unit),
    ):
        got[name] = factor * np.asarray(got[name])
    return run.numbers(), got
