"""Checksums of Python functions follow what the functions read, and nothing else."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxtrain as jt
from jaxtrain.core.closures import contents_of
from tests import support as s


class Rule:
    def __init__(self, limit):
        self.limit, self.unread = limit, object()

    def __call__(self, value):
        return self.is_over(value)

    def is_over(self, value):
        return value > self.limit


def with_global(limit):
    return eval("lambda value: value > LIMIT", {"LIMIT": limit})


def with_class(limit):
    config = type("Config", (), {"limit": limit})
    return lambda value: value > config.limit


def recursive(limit):
    def count(value):
        return 0 if value > limit else 1 + count(value + 1)

    return count


def calling(model):
    return lambda x: model(x)


@pytest.mark.parametrize(
    "build",
    [
        Rule,
        with_global,
        with_class,
        recursive,
        lambda n: Rule(n).is_over,
        lambda n: eval(f"lambda value: value > {n}"),
        lambda n: eval(f"lambda state: state.replace(field{n}=0)"),
        lambda n: lambda value, limit=n: value > limit,
        lambda n: functools.partial(np.clip, a_max=n),
        lambda n: jax.jit(recursive(n)),
        lambda n: recursive([{"a": np.full(3, n)}]),
        lambda n: calling(s.linear(seed=n)),
    ],
)
def test_equal_functions_agree_and_others_do_not(build):
    first, again, other = (contents_of({"": build(n)}).checksums for n in (1, 1, 2))
    assert first == again != other


def built_in():
    metrics = jt.metrics.auc(), jt.masked(jt.metrics.f1(), ignore=-1), jt.metrics.accuracy()
    rules = jt.callbacks.reduce_on_plateau(), jt.reweighting.by_label(0.5)
    return contents_of({"": [metrics, rules, lambda name: name in {"a", "b", "c"}]}).checksums


def test_another_process_gets_the_same_checksums():
    code = f"from tests.core.test_closures import built_in; assert built_in() == {built_in()}"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", code], cwd=s.ROOT, env=env, check=True)


def test_a_key_or_an_attribute_is_not_taken_for_a_global_variable():
    made = [eval("lambda ctx: ctx.output - ctx.batch['y']", {"y": n, "output": n}) for n in (1, 2)]
    assert contents_of({"": made[0]}) == contents_of({"": made[1]})
