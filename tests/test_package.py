import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

MODULES = [module.name for module in pkgutil.walk_packages(jt.__path__, "jaxtrain.")]


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    code = """
import sys, jax, optax
settings = dict(jax.config.values)
import jaxtrain
assert dict(jax.config.values) == settings
jax.config.update("jax_num_cpu_devices", 2)  # raises once a device has been used
heavy = {"flax", "orbax", "equinox", "pandas", "tqdm", "grain", "xgboost", "matplotlib"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, runner = s.classifier(), doctest.DocTestRunner()
    names = {"jt": jt, "jax": jax, "jnp": jnp, "np": np, "optax": optax, "key": s.KEY}
    names |= {
        "data": s.classes(64),
        "trainer": trainer,
        "model": trainer.model,
        "objective": trainer.objective,
    }
    for name in MODULES:
        for test in doctest.DocTestFinder().find(importlib.import_module(name), globs=names):
            runner.run(test)
    assert runner.tries > 50
    assert runner.failures == 0


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [
    page for page in sorted([*s.ROOT.glob("*.md"), *s.ROOT.glob("docs/**/*.md")]) if examples(page)
]


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": __name__})


def public(module=jt, prefix=""):
    for name in module.__all__:
        found = getattr(module, name)
        yield from (
            public(found, f"{name}.") if inspect.ismodule(found) else [(prefix + name, found)]
        )


def signatures():
    """Each public name and method with its arguments, where * starts the keyword-only ones."""

    def line(name, function):
        if isinstance(function, property) or name.endswith(("Error", "Warning")):
            return name
        arguments = inspect.signature(function).parameters.values()
        kept = [a for a in arguments if not a.name.startswith("_") and a.name != "self"]
        plain = [a.replace(annotation=a.empty) for a in kept]
        return name + re.sub(
            "<factory>|<function .*? at 0x.*?>", "...", str(inspect.Signature(plain))
        )

    for name, found in public():
        yield name if name == "StopReason" else line(name, found)
        for method, member in vars(found).items() if inspect.isclass(found) else ():
            if method[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                assert inspect.getdoc(member), f"{name}.{method}"
                yield line(f"{name}.{method}", member)


def test_the_public_names_are_those_listed():
    """The list makes a change of the interface visible. Change it along with the code."""
    assert sorted(signatures()) == (s.ROOT / "tests" / "public_names.txt").read_text().splitlines()


def test_every_public_name_has_an_example():
    for name, found in public():
        assert ">>>" in found.__doc__, name


def test_the_site_builds_strictly_and_its_api_reference_has_every_public_name():
    pytest.importorskip("zensical", reason="The site needs the dependency group docs.")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    subprocess.run(command, cwd=s.ROOT, check=True)
    html = "".join(page.read_text() for page in s.ROOT.glob("site/reference/api/*/index.html"))
    shown = set(re.findall(r'<h\d id="jaxtrain\.([\w.]+)"', html))
    assert {line.partition("(")[0] for line in signatures()} - shown == set()
