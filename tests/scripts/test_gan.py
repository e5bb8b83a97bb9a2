"""The GAN script, against its own hand-written loop."""

import importlib

import pytest

from tests import support as s


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
def test_fit_gives_the_parameters_of_the_hand_written_loop(monkeypatch):
    """Two turns of the penalty. Adam moves a parameter by about 1e-3 in each."""
    monkeypatch.syspath_prepend(s.ROOT / "scripts" / "examples")
    script = importlib.import_module("gan")
    assert script.gap_to_the_loop(s.KEY, 2 * script.LAZY + 1) < 1e-5
