"""The fewest set-ups that between them have every relation and every value of every feature.

Each takes seconds to compile, so CI runs these in place of random ones. It has only some of the
penalties and options, which are many and have such tests of their own.
"""

from tests.invariance import features as f
from tests.invariance.cases import RELATIONS, Case
from tests.invariance.setups import Setup

_PLAINEST = Setup(**{name: values[0] for name, values in f.FEATURES.items()})


def _cases(relations, **values):
    named = {each.name: each for each in RELATIONS}
    return [Case(_PLAINEST.but(**values), named[name], 0) for name in relations.split()]


# fmt: off
CASES = [
    *_cases(
        "padding rows_of_weight_0 weight_2_or_a_repeated_row units_of_weights accumulate "
        "names_of_classes form_of_the_labels",
        loss="cross_entropy", metrics="top_k, recall", layout="sequence", mask="ignore",
        column="weight",
    ),
    *_cases(
        "names_of_keys_heads_and_parameters devices resuming units_of_parameters units_of_targets "
        "pickling export units_of_a_penalty",
        loss="gamma", metrics="rmse, ratio", head=True, column="exposure", piece="prepare",
        penalty="activation", rule="uncertainty",
    ),
    *_cases(
        "names_of_groups",
        loss="poisson", metrics="rmse, ratio", column="offset", piece="let", penalty="vrex",
        rule="warmup", solver="adam", data="minibatches",
    ),
    *_cases(
        "units_of_inputs",
        loss="squared_error", metrics="mae, r2", solver="levenberg_marquardt",
        preprocessing="normalize",
    ),
    *_cases(
        "form_of_the_data",
        loss="tweedie", metrics="gini, lift", library="keras", data="stream", option="stop",
        preprocessing="a function", penalty="l2", rule="relative",
    ),
    *_cases(
        "targets_stay_true two_calls",
        loss="softened", library="nnx", augmentation="mixup", precision="bfloat16", penalty="l2",
        rule="balance",
    ),
    *_cases(
        "evaluation_batch_size",
        loss="dice", metrics="perplexity, dice", library="linen", layout="map", solver="lookahead",
        augmentation="flip and shift", penalty="l2", rule="resetting",
    ),
    *_cases(
        "order_of_rows",
        loss="dice per row", metrics="precision, iou", library="equinox", layout="map",
        augmentation="rotate", mask="positions", option="frozen", data="whole", penalty="l2",
        rule="after_plateau",
    ),
    *_cases(
        "order_of_rows units_of_weights",
        loss="binary_cross_entropy", metrics="binary_accuracy, auc", mask="weights",
        library="batch norm and dropout", data="on the host", penalty="l2", rule="target",
    ),
    *_cases(
        "order_of_rows",
        loss="bernoulli", layout="image", augmentation="scale", mask="rows", data="sampler",
        solver="schedule_free", penalty="l2", rule="mhof", piece="teacher",
    ),
    *_cases(
        "order_of_rows",
        loss="huber", metrics="rmse, ratio", layout="image", augmentation="elastic",
        precision="bfloat16 parameters", piece="alternate",
    ),
    *_cases(
        "order_of_rows",
        loss="reconstruction", metrics="rmse, ratio", solver="lbfgs", piece="averaged teacher",
        penalty="across",
    ),
]
# fmt: on
