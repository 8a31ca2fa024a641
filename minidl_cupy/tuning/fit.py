"""Fits a profile's weights to timings. It needs no GPU."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from minidl_cupy.tuning.cost import Cost, Feature, norm

Weights = dict[Feature, float]

_LEVEL = 0.3  # how much an error counts that all of a problem's plans share, and so changes no choice
_PRIOR = 0.1  # to scale a weight by e costs as much as an error of 10% in one plan
_USUAL_ERROR = 0.05  # larger ones count less than their square
_STEP, _MOST_ITERATIONS = 1e-5, 25


def _form(item: Any) -> Any:
    """A cost without its numbers."""
    if isinstance(item, Cost):
        return item.sharpness, *[(_form(factor), _form(amount)) for factor, amount in item.terms]
    return item if isinstance(item, tuple) else None


def _stacked(items: Sequence[Any]) -> Any:
    """Costs of one form, as one cost with arrays for numbers."""
    first = items[0]
    if not isinstance(first, Cost):
        return first if isinstance(first, tuple) else np.array(items, float)
    columns = zip(*(item.terms for item in items), strict=True)
    terms = tuple(
        (_stacked([term[0] for term in column]), _stacked([term[1] for term in column])) for column in columns
    )
    return Cost(first.profile, None, terms, first.sharpness)


def _features(item: Any) -> Iterator[Feature]:
    for factor, amount in item.terms if isinstance(item, Cost) else ():
        yield from [factor] if isinstance(factor, tuple) else ()
        yield from _features(amount)


def _cycles(item: Any, weights: Weights) -> Any:
    if isinstance(item, Cost):
        return norm([_cycles(a, weights) * _cycles(b, weights) for a, b in item.terms], item.sharpness)
    return weights[item] if isinstance(item, tuple) else item


class Timings:
    """For each of some problems, the costs of its plans and the microseconds that they took."""

    def __init__(self, problems: Sequence[Sequence[tuple[Cost, float]]]) -> None:
        costs, times = zip(*(timing for problem in problems for timing in problem), strict=True)
        profile, self.counts = costs[0].profile, np.array([len(problem) for problem in problems])
        self.starts, self.measured = np.cumsum(self.counts) - self.counts, np.log(times) + np.log(profile.cycles_per_us)
        by_form = defaultdict(list)
        for row, cost in enumerate(costs):
            by_form[_form(cost)].append(row)
        self.groups = [(rows, _stacked([costs[row] for row in rows])) for rows in by_form.values()]
        features = sorted({feature for _, cost in self.groups for feature in _features(cost)})
        self.weights = {(model, name): float(profile.weights[model][name]) for model, name in features}

    def estimated(self, weights: Weights) -> np.ndarray:
        """The logarithm of each plan's cycles, as `measured` is."""
        cycles = np.empty_like(self.measured)
        for rows, cost in self.groups:
            cycles[rows] = _cycles(cost, weights)
        return np.log(cycles)

    def regrets(self, weights: Weights) -> np.ndarray:
        """For each problem, the logarithm of the chosen plan's time over the fastest one's."""
        chosen = np.lexsort((self.estimated(weights), np.repeat(self.starts, self.counts)))[self.starts]
        return self.measured[chosen] - np.minimum.reduceat(self.measured, self.starts)

    def fit(self, training: np.ndarray) -> Weights:
        """Least squares in logarithms, on the problems where `training` is true. Fast plans count most."""
        features, old = list(self.weights), np.array(list(self.weights.values()))
        near = np.exp(np.repeat(np.minimum.reduceat(self.measured, self.starts), self.counts) - self.measured)[:, None]
        share = near * np.repeat(training, self.counts)[:, None]

        def scaled(logarithms: np.ndarray) -> Weights:
            return dict(zip(features, (old * np.exp(logarithms)).tolist(), strict=True))

        def counted(errors: np.ndarray) -> np.ndarray:
            level = np.add.reduceat(near * errors, self.starts) / np.add.reduceat(near, self.starts)
            return share * (errors - (1 - _LEVEL) * np.repeat(level, self.counts, 0))

        def residuals(logarithms: np.ndarray) -> np.ndarray:
            errors = self.estimated(scaled(logarithms)) - self.measured
            return np.append(counted(errors[:, None]), _PRIOR * logarithms)

        def jacobian(logarithms: np.ndarray) -> np.ndarray:
            weights, slopes = scaled(logarithms), np.zeros((len(share), len(old)))
            for rows, cost in self.groups:
                own = sorted(set(_features(cost)))
                nudges = np.exp(_STEP * np.eye(len(own), len(own) + 1))[..., None]  # the last nudges none
                found = np.log(_cycles(cost, {name: weights[name] * nudges[at] for at, name in enumerate(own)}))
                slopes[np.ix_(rows, [*map(features.index, own)])] = (found[:-1] - found[-1]).T / _STEP
            return np.vstack([counted(slopes), _PRIOR * np.eye(len(old))])

        options = {"loss": "soft_l1", "f_scale": _USUAL_ERROR, "ftol": 1e-4, "max_nfev": _MOST_ITERATIONS}
        return scaled(least_squares(residuals, np.zeros(len(old)), jacobian, **options).x)

    def refit(self, folds: np.ndarray, keep: Collection[str] = ()) -> tuple[Weights, np.ndarray]:
        """New weights for the models that choose better with them, and each problem's regret when it was held out.

        `folds` has a number for each problem. The models in `keep` stay as they are in any case.
        """
        fits = {fold: self.fit(folds != fold) for fold in set(folds.tolist())}

        def held_out(models: set[str]) -> Any:
            return sum(
                (folds == fold) * self.regrets(self.weights | {f: w for f, w in fit.items() if f[0] in models})
                for fold, fit in fits.items()
            )

        def is_better(models: set[str], others: set[str]) -> bool:
            gains = held_out(others) - held_out(models)
            return gains.sum() > 1.01 * np.linalg.norm(gains)  # by more than chance, and for more than one problem

        models = {model for model, _ in self.weights} - set(keep)
        while weak := next((model for model in sorted(models) if not is_better(models, models - {model})), None):
            models.remove(weak)
        models = models if is_better(models, set()) else set()
        fit = self.fit(np.ones(len(folds), bool))
        return {feature: weight for feature, weight in fit.items() if feature[0] in models}, held_out(models)
