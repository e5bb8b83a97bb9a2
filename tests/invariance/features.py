"""The library's features, as tables of the values that a set-up can take."""

import optax

import jaxtrain as jt
from jaxtrain import augment, losses, metrics, mu, optimizers, penalties

GROUPS = 3

# The number of outputs for each kind of target.
WIDTHS = {"classes": 3, "events": 1, "labels": 2, "amount": 1, "amounts": 2, "counts": 1}

LOSSES = {
    "cross_entropy": ("classes", losses.cross_entropy()),
    "softened": ("classes", losses.softened(losses.cross_entropy(smoothing=0.1))),
    "dice": ("classes", losses.dice()),
    "dice per row": ("classes", losses.dice(per_row=True)),
    "binary_cross_entropy": ("labels", losses.binary_cross_entropy()),
    "bernoulli": ("events", losses.bernoulli()),
    "squared_error": ("amount", losses.squared_error()),
    "huber": ("amounts", losses.huber()),
    "reconstruction": ("amounts", losses.reconstruction([1.0, 2.0])),
    "poisson": ("counts", losses.poisson()),
    "gamma": ("counts", losses.gamma()),
    "tweedie": ("counts", losses.tweedie()),
}

# Metrics come in pairs, each with the kinds of target that both take.
METRICS = {
    "accuracy, f1": ("classes events", metrics.accuracy(), metrics.f1()),
    "top_k, recall": ("classes", metrics.top_k_accuracy(2), metrics.recall(per_class=True)),
    "perplexity, dice": ("classes", metrics.perplexity(), losses.dice()),
    "precision, iou": ("classes events labels", metrics.precision(), metrics.iou()),
    "binary_accuracy, auc": ("events labels", metrics.binary_accuracy(), metrics.auc()),
    "mae, r2": ("amount amounts", metrics.mae(), metrics.r2()),
    "rmse, ratio": ("amount amounts counts", metrics.rmse(), metrics.actual_over_expected()),
    "gini, lift": ("counts events", metrics.gini(), metrics.lift(0.37)),
}

# The last three are built in ``trainers.py``, because they need the model or a source's name.
PENALTIES = {
    None: None,
    "l1": penalties.l1(),
    "l2": penalties.l2(),
    "spectral_decoupling": penalties.spectral_decoupling(),
    "activation": penalties.activation("hidden"),
    "input_gradient": penalties.input_gradient(),
    "adversarial": penalties.adversarial(0.1, steps=1),
    "irm": penalties.irm(GROUPS),
    "vrex": penalties.vrex(GROUPS),
    "group_dro": penalties.group_dro(GROUPS, eta=0.5),
    "fishr": penalties.fishr(GROUPS, "hidden"),
    "coral": penalties.coral(GROUPS, "hidden"),
    "mmd": penalties.mmd(GROUPS, "hidden", gammas=(1.0,)),
    "dann": penalties.dann(GROUPS, "hidden", hidden=()),
    "mldg": penalties.mldg(GROUPS, 0.1),
    "group_mixup": penalties.group_mixup(GROUPS),
    "distillation": None,
    "on a source": None,
    "across": None,
}
OF_GROUPS = {"irm", "vrex", "group_dro", "fishr", "coral", "mmd", "dann", "mldg", "group_mixup"}
OF_THE_TASK = OF_GROUPS - {"coral", "mmd", "dann"} | {"input_gradient", "adversarial"}
RANDOM = {"adversarial", "mldg", "group_mixup"}

# Each is a function of the unit in which the penalty is measured.
RULES = {
    "constant": lambda unit: 0.3 / unit,
    "warmup": lambda unit: mu.warmup(0.3 / unit, 3),
    "resetting": lambda unit: mu.resetting(mu.anneal(0.5 / unit, 1, before=0.1 / unit)),
    "after_plateau": lambda unit: mu.after_plateau(0.3 / unit, every=1, tolerance=0.9),
    "relative": lambda unit: mu.relative(0.3),
    "balance": lambda unit: mu.balance(0.3, every=2),
    "uncertainty": lambda unit: mu.uncertainty(smoothing=0.5),
    "target": lambda unit: mu.target(0.01 * unit, every=2),
    "mhof": lambda unit: mu.mhof(2, start=0.1 / unit),
}

# Each is a function of the unit of the parameters.
SOLVERS = {
    "sgd": lambda unit: optax.sgd(0.03 * unit**2, momentum=0.5),
    "adam": lambda unit: optimizers.adam(0.03 * unit, weight_decay=0.5 / unit),
    "lookahead": lambda unit: optimizers.lookahead(optax.sgd(0.03 * unit**2), every=3),
    "schedule_free": lambda unit: optax.contrib.schedule_free_sgd(0.02 * unit**2, b1=0.5),
    "lbfgs": lambda unit: optax.lbfgs(0.1, memory_size=2, linesearch=None),
    "levenberg_marquardt": lambda unit: optimizers.levenberg_marquardt(10.0),
}

# Each is a function of the number of classes, and of the options of a geometric augmentation.
AUGMENTATIONS = {
    None: lambda classes, **options: None,
    "flip and shift": lambda classes, **options: augment.chain(
        augment.flip(**options), augment.shift(1, **options)
    ),
    "rotate": lambda classes, **options: augment.rotate(40, **options),
    "scale": lambda classes, **options: augment.scale(0.5, **options),
    "elastic": lambda classes, **options: augment.elastic(1.0, 1.0, **options),
    "mixup": lambda classes, **options: augment.mixup(classes=classes),
}
WARPS = {"rotate", "scale", "elastic"}

PREPROCESSING = {
    None: None,
    "normalize": jt.preprocess.normalize(-1),
    "a function": lambda batch: batch | {"x": batch["x"] / 2},
}

# The axes of a row's input, before its channels.
LAYOUTS = {"table": (), "sequence": (5,), "image": (4, 4), "map": (4, 4)}

COMBINERS = {"pcgrad", "upgrad", "config"}
OPTIONS = ("accumulate", "average", "balanced", "frozen", "reweight", "stop", "sum")

# The first value is the plainest. One that is listed several times is drawn more often.
FEATURES = {
    "library": [*["function"] * 5, "nnx", "linen", "equinox", "keras", "batch norm and dropout"],
    "loss": [*LOSSES, "cross_entropy", "squared_error", "squared_error"],
    "layout": [*LAYOUTS, "table"],
    "head": [False, False, True],
    "mask": [None, None, "ignore", "positions", "rows", "weights"],
    "metrics": list(METRICS),
    "column": [None, None, "weight", "weight", "offset", "exposure"],
    "penalty": [*PENALTIES, None, None, "l2", "activation"],
    "rule": [*RULES, "constant"],
    "augmentation": [*AUGMENTATIONS, *[None] * 6],
    "preprocessing": [*PREPROCESSING, None, "normalize"],
    "precision": [*[None] * 10, "bfloat16", "bfloat16 parameters"],
    "solver": [*SOLVERS, "sgd", "sgd", "adam"],
    "option": [*[None] * 4, *sorted(COMBINERS), *OPTIONS],
    "piece": [None, None, "prepare", "let", "teacher", "averaged teacher", "alternate"],
    "data": ["arrays", "arrays", "minibatches", "on the host", "stream", "sampler", "whole"],
}
