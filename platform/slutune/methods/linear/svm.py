"""Fits a one-versus-rest linear SVM with scikit-learn, and prunes it to a bounded size."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from slutune.methods.linear.predictor import LinearPredictor
from slutune.methods.linear.training_set import TrainingSet

# scikit-learn's coefficients are dense, so fitting thousands of classes at once needs gigabytes.
_CLASSES_PER_FIT = 32
# LIBLINEAR's own default. scikit-learn's, 1e-4, takes several times as long for equal accuracy.
_TOLERANCE = 0.1


def fit_svm(
    training_set: TrainingSet,
    intent_count: int,
    c: float,
    max_weights: int,
    seed: int,
    before_fit: Callable[[], None] = lambda: None,
) -> LinearPredictor:
    """`before_fit` is called for each group of classes, and may raise to interrupt the training."""
    feature_count = training_set.matrix.shape[1]
    weights = sparse.csr_array((intent_count, feature_count), dtype=np.float32)
    bias = np.full(intent_count, -1, np.float32)  # the solution for a class without samples
    classes = np.unique(training_set.labels)
    if len(classes) == 1:
        bias[classes] = 1
        return LinearPredictor(training_set.features, weights.T.tocsr(), bias)
    for group in np.split(classes, range(_CLASSES_PER_FIT, len(classes), _CLASSES_PER_FIT)):
        before_fit()
        # Label -1 stands for all classes outside the group. Its own classifier is discarded.
        labels = np.where(np.isin(training_set.labels, group), training_set.labels, -1)
        svm = LinearSVC(C=c, tol=_TOLERANCE, dual=True, random_state=seed % 2**32)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(training_set.matrix, labels, training_set.sample_weights)
        coefficients = np.column_stack([svm.coef_, svm.intercept_])
        if len(svm.classes_) == 2:  # A binary SVM has one classifier, that of the second class.
            coefficients = np.concatenate([-coefficients, coefficients])
        coefficients = coefficients[-len(group) :]
        bias[group] = coefficients[:, -1]
        entries = sparse.coo_array(coefficients[:, :-1].astype(np.float16).astype(np.float32))
        weights += sparse.csr_array(
            (entries.data, (group[entries.row], entries.col)), weights.shape
        )
        _prune_weights(weights, max_weights)
    return LinearPredictor(training_set.features, weights.T.tocsr(), bias)


def _prune_weights(weights: sparse.csr_array, max_weights: int) -> None:
    """Remove all but the `max_weights` entries with the largest magnitudes, in place."""
    if (excess_count := weights.nnz - max_weights) > 0:
        weights.data[np.argpartition(np.abs(weights.data), excess_count)[:excess_count]] = 0
        weights.eliminate_zeros()
