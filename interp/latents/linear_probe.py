"""L2-regularized logistic regression, as one weight vector on the unscaled inputs."""

import numpy as np
from jaxtyping import Bool, Float
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

Inputs = Float[np.ndarray, "mention feature"]


def fit_linear_probe(
    inputs: Inputs,
    labels: Bool[np.ndarray, "mention"],
    scales: Float[np.ndarray, "feature"] | float,
) -> Float[np.ndarray, "feature_and_intercept"]:
    """Return the weights, then the intercept.

    `scales` is the prior standard deviation of the weight of each standardized input.
    """
    scaler = StandardScaler().fit(inputs)
    factors = scales / scaler.scale_
    regression = LogisticRegression(max_iter=1000).fit((inputs - scaler.mean_) * factors, labels)
    weights = regression.coef_[0] * factors
    return np.append(weights, regression.intercept_[0] - weights @ scaler.mean_)


def apply_linear_probe(
    weights: Float[np.ndarray, "feature_and_intercept"], inputs: Inputs
) -> Float[np.ndarray, "mention"]:
    """Return the log-odds for the result of `fit_linear_probe`."""
    return inputs @ weights[:-1] + weights[-1]
