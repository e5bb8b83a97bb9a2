"""A set-up is one value of each feature. This draws those that the manual allows."""

import dataclasses
import random

from tests.invariance import features as f


@dataclasses.dataclass(frozen=True)
class Setup:
    library: str
    loss: str
    layout: str
    head: bool
    mask: str | None
    metrics: str
    column: str | None
    penalty: str | None
    rule: str
    augmentation: str | None
    preprocessing: str | None
    precision: str | None
    solver: str
    option: str | None
    piece: str | None
    data: str
    _: dataclasses.KW_ONLY  # the rest should not matter, and only relations change it
    accumulate: int = 1
    ignored: float = -1
    class_order: tuple[int, ...] | None = None
    renamed: bool = False
    target_unit: float = 1.0
    parameter_unit: float = 1.0
    penalty_unit: float = 1.0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def name(self, plain):
        """The name of a key, a head or a parameter. The other names sort in the other order."""
        return chr(219 - ord(plain[0])) + plain if self.renamed else plain

    @property
    def values(self):
        return [(name, getattr(self, name)) for name in f.FEATURES]

    @property
    def kind(self):
        return f.LOSSES[self.loss][0]

    @property
    def positions(self):
        """The axes along which a row has several targets."""
        return () if self.layout == "image" else f.LAYOUTS[self.layout]

    @property
    def has_pixels(self):
        """Whether x holds small whole numbers. Rounding would order their ties for a ranking."""
        return self.layout in ("image", "map") and not (
            "auc" in self.metrics or "gini" in self.metrics
        )

    @property
    def is_random(self):
        """Whether a step draws numbers for each row, which then depend on the row's place."""
        noisy = self.library == "batch norm and dropout"
        return bool(noisy or self.augmentation or self.penalty in f.RANDOM)

    @property
    def measures(self):
        """Whether the rule for mu starts from values that it measures on a sample of the rows."""
        return self.rule in ("relative", "balance", "uncertainty", "target", "mhof")

    @property
    def couples_rows(self):
        return self.loss == "dice" or self.penalty in f.OF_GROUPS | {"across"}


def conflicts(s):
    """Yield, for each thing that the manual rules out, whether the set-up has it."""
    yield s.kind not in f.METRICS[s.metrics][0].split()
    yield s.kind == "labels" and (s.mask in (None, "rows") or s.layout not in ("table", "image"))
    yield s.loss in ("dice", "dice per row") and not s.positions
    yield s.loss == "dice" and s.penalty in f.OF_THE_TASK
    yield s.column == "exposure" and s.kind not in ("counts", "events")
    yield s.penalty is None and s.rule != "constant"
    yield s.penalty == "dann" and s.rule == "target"
    yield s.penalty == "group_dro" and s.rule in ("uncertainty", "relative", "mhof")  # it is < 0
    if s.rule in ("uncertainty", "relative") and s.solver != "adam":  # a huge mu would diverge
        yield s.penalty in f.OF_GROUPS | {"across", "distillation", "input_gradient"}
    yield s.option in f.COMBINERS and (s.penalty is None or s.piece == "alternate")
    yield s.option == "frozen" and s.piece == "alternate"  # no bias would be left to a player
    yield s.option == "accumulate" and s.couples_rows
    yield s.option == "balanced" and (s.penalty not in f.OF_GROUPS or s.data != "minibatches")
    yield s.option == "reweight" and s.data in ("stream", "sampler", "whole")
    yield s.option == "config" and s.rule == "target"
    yield s.data == "whole" and (s.column in ("weight", "exposure") or s.penalty in f.OF_GROUPS)
    yield s.data == "whole" and s.penalty == "across"
    if s.augmentation == "mixup":
        yield bool(s.mask) or s.data == "whole" or s.column == "exposure"
        yield s.penalty in f.OF_GROUPS or (s.head and s.kind == "classes")
    elif s.augmentation:
        yield s.layout not in ("image", "map")
        yield s.layout == "map" and s.augmentation in f.WARPS and s.mask in (None, "rows")
    if s.solver in ("lbfgs", "levenberg_marquardt"):
        yield s.data in ("minibatches", "stream") or s.option in f.COMBINERS or s.is_random
        yield bool(s.precision) or s.piece == "alternate"
    if s.solver == "levenberg_marquardt":
        yield s.loss != "squared_error" or s.data == "whole" or s.library == "keras"
        yield s.penalty not in (None, "l2", "on a source")


def draw(rng: random.Random, is_wanted):
    """Draw until the set-up is sound and wanted, holding on to three features that others limit."""
    while True:
        held = {name: rng.choice(f.FEATURES[name]) for name in ("loss", "solver", "augmentation")}
        for _ in range(200):
            values = {name: rng.choice(values) for name, values in f.FEATURES.items()}
            setup = Setup(**values | held)
            if not any(conflicts(setup)) and is_wanted(setup):
                return setup
