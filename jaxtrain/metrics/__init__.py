"""Built-in metrics, for ``jt.Trainer(metrics=)``.

Each is computed over a whole epoch or evaluation set, using the row weights, and adds the data's
``offset`` to the model's output if there is one.

``precision``, ``recall``, ``f1`` and ``iou`` take the same inputs as ``accuracy``, and follow
scikit-learn's macro average: 0 / 0 counts as 0, and the mean is over the classes that occur as a
label or as a prediction. A class that is given to ``jt.masked`` as ``ignore=`` is left out of the
mean. For a single logit they give the value of the positive class. With ``per_class=True``, the
history has one column for each class instead.

Under a mask of its own shape, an output ``[rows, labels]`` holds several yes-or-no labels. These
four metrics, ``auc``, ``gini`` and ``lift`` are then computed for each label and averaged. To pool
the positions of a sequence instead, give the output the shape ``[rows, positions, 1]``. An
output of three or more axes under a mask of its own shape is pooled, as the pixels of an image are.
"""

from jaxtrain.core.terms.combinators import on
from jaxtrain.metrics.classification import accuracy, binary_accuracy, perplexity, top_k_accuracy
from jaxtrain.metrics.confusion import f1, iou, precision, recall
from jaxtrain.metrics.ranking import auc, gini, lift, lift_curve
from jaxtrain.metrics.regression import actual_over_expected, mae, r2, rmse

__all__ = [
    "accuracy",
    "actual_over_expected",
    "auc",
    "binary_accuracy",
    "f1",
    "gini",
    "iou",
    "lift",
    "lift_curve",
    "mae",
    "on",
    "perplexity",
    "precision",
    "r2",
    "recall",
    "rmse",
    "top_k_accuracy",
]
