"""Fits a profile's weights to timings. It needs no GPU."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from minidl_cupy.tuning.cost import Cost, Feature, norm

Weights = dict[Feature, float]

_LEVEL = 0.3  # how much an error counts that all of a problem's plans share, and so changes no choice
_PRIOR = 0.1  # to scale a weight by e costs as much as an error of 10% in one plan
_USUAL_ERROR = 0.05  # larger ones count less than their square
_DOUBT = 0.02  # a plan whose estimate is longer by this share is taken to be chosen e times less often
_REGRET = 0.3  # what a problem's expected regret counts, beside its errors
_STEP, _MOST_ITERATIONS = 1e-5, 60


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

    def _slopes(self, weights: Weights) -> np.ndarray:
        """Of `estimated`, by the logarithm of each weight."""
        features, slopes = list(weights), np.zeros((len(self.measured), len(weights)))
        for rows, cost in self.groups:
            own = sorted(set(_features(cost)))
            nudges = np.exp(_STEP * np.eye(len(own), len(own) + 1))[..., None]  # the last nudges none
            found = np.log(_cycles(cost, {name: weights[name] * nudges[at] for at, name in enumerate(own)}))
            slopes[np.ix_(rows, [*map(features.index, own)])] = (found[:-1] - found[-1]).T / _STEP
        return slopes

    def _within_problems(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(operation.reduceat(values, self.starts), self.counts)

    def fit(self, training: np.ndarray) -> Weights:
        """Lowers the errors in logarithms and the regret, on the problems where `training` is true."""
        features, old = list(self.weights), np.array(list(self.weights.values()))
        total, counts = partial(self._within_problems, np.add), np.repeat(training, self.counts)
        lost = self.measured - self._within_problems(np.minimum, self.measured)
        near = np.exp(-lost)  # fast plans count most
        level = (1 - _LEVEL) * near / total(near)

        def scaled(logarithms: np.ndarray) -> Weights:
            return dict(zip(features, (old * np.exp(logarithms)).tolist(), strict=True))

        def loss(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
            """And its gradient."""
            estimated = self.estimated(scaled(logarithms))
            errors = near * (estimated - self.measured - total(level * (estimated - self.measured)))
            softened = np.hypot(errors, _USUAL_ERROR)
            pull = near * _USUAL_ERROR * errors / softened
            chances = np.exp((self._within_problems(np.minimum, estimated) - estimated) / _DOUBT)
            chances /= total(chances)
            values = _USUAL_ERROR * (softened - _USUAL_ERROR) + _REGRET * chances * lost
            gradient = pull - level * total(pull) + _REGRET * chances * (total(chances * lost) - lost) / _DOUBT
            prior, slopes = _PRIOR**2 * logarithms, self._slopes(scaled(logarithms))
            return counts @ values + prior @ logarithms / 2, (counts * gradient) @ slopes + prior

        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5}
        return scaled(minimize(loss, np.zeros(len(old)), jac=True, method="L-BFGS-B", options=options).x)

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
