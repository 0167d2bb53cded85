"""Fits one layer's integer weights so that, on its quantized inputs X, it gives the float layer's output.

With D = X_float - X, and H the damped covariance of X:

    refit:     W' = W + rate * (H^-1 X^T D W^T)^T      least squares, from the noisy input to the true output
    gain:      W' = W' / slope(X W'^T, X_float W^T)
    rounding:  Q  = W' rounded with error feedback through H
    bias:      b' = b + W mean(X_float) - Q mean(X)

Least squares and clipping both shrink a signal a little. Each Relu after a negative bias magnifies the
loss, so over many layers it compounds, and the gain step undoes it. Held-out rows set the rate, and decide
whether the other steps are kept.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from quant.options import Techniques
from quant.plan import Weights
from quant.planning.rounding import Factor, WeightFormat, nearest, with_feedback
from quant.planning.thresholds import THRESHOLDS
from quant.recipe import LayerChoice


@dataclass(frozen=True)
class Rows:
    """Input patches of one layer, [groups, rows, depth], in both streams."""

    quantized: np.ndarray
    drift: np.ndarray
    """The float stream's patches less the quantized ones."""


def cap_drift(rows: Rows) -> None:
    """Shrink, in place, the drift of rows in which the two streams have parted.

    A transformer gives a few tokens huge activations, and a little noise moves those to other tokens.
    Least squares would spend the layer on moving them back.
    """
    if rows.drift.size:
        drift, size = (np.sqrt(np.einsum("grk,grk->gr", part, part)) for part in (rows.drift, rows.quantized))
        most = THRESHOLDS.widest_drift * np.median(drift / (size + 1e-20)) * np.minimum(size, np.median(size))
        np.multiply(rows.drift, np.minimum(most / (drift + 1e-20), 1)[..., None], out=rows.drift)


class Evidence:
    """A layer's calibration inputs, with their mean and Hessian. Layers with one input share it."""

    def __init__(self, fit: Rows, held_out: Rows | None, widest: int, *, centred: bool) -> None:
        """`centred` subtracts the means from the rows, in place: a layer with a bias corrects those there."""
        self.fit, self.held_out, self.centred = fit, held_out or fit, centred
        self.mean, self.mean_drift = (
            rows.mean(1, keepdims=True) * np.float32(centred) for rows in (fit.quantized, fit.drift)
        )
        for rows in (fit, held_out) if held_out else (fit,):
            np.subtract(rows.quantized, self.mean, out=rows.quantized)
            np.subtract(rows.drift, self.mean_drift, out=rows.drift)
        self.energy = np.einsum("grk,grk->gk", fit.quantized, fit.quantized)
        parts = -(-self.energy.shape[1] // widest)
        self._parts = 1 << (parts - 1).bit_length()

    @cached_property
    def factors(self) -> list[Factor]:
        """Cholesky factors of a block-diagonal Hessian. Columns go to the blocks round-robin.

        Channels are the fastest axis, so dealing in turn keeps all the taps of a channel together.
        """
        dealt = (np.arange(first, self.energy.shape[1], self._parts) for first in range(self._parts))
        # GPTQ's act-order: sort by rising input energy, since rounding starts at the last column.
        return [self._factor(part[np.argsort(self.energy.sum(0)[part], kind="stable")]) for part in dealt]

    def _factor(self, columns: np.ndarray) -> Factor:
        """U, with U^T U the damped X^T X."""
        patches, energy = self.fit.quantized, self.energy[:, columns]
        if self._parts == 1:  # the product is smaller than the patches, so it is the one to be reordered
            covariance = (patches.mT @ patches).take(columns, 1).take(columns, 2)
        else:
            dealt = patches.take(columns, 2) if patches.flags.c_contiguous else patches.mT[:, columns].mT
            covariance = dealt.mT @ dealt
        damping = THRESHOLDS.least_damping + THRESHOLDS.damping * len(columns) / patches.shape[1]
        floor = np.where(energy.any(1), 1e-7 * energy.max(1), 1)[:, None]
        diagonal = np.arange(len(columns))
        covariance[:, diagonal, diagonal] += (
            energy + 0.05 * np.median(energy, 1, keepdims=True)
        ) * damping + floor
        for matrix in covariance:  # in place: the transpose is the same matrix in Fortran order
            scipy.linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
        return Factor(columns, covariance.mT)

    def correction(self, matrix: np.ndarray) -> np.ndarray:
        result = np.empty_like(matrix)
        for group, weights in enumerate(matrix):
            drift, quantized = self.fit.drift[group], self.fit.quantized[group]
            is_tall = 2 * len(weights) > weights.shape[1]
            cross = weights @ (drift.T @ quantized) if is_tall else weights @ drift.T @ quantized
            for columns, upper in self.factors:
                part = cross.take(columns, 1).T
                solved = scipy.linalg.cho_solve(
                    (upper[group], False), part, overwrite_b=True, check_finite=False
                )
                result[group][:, columns] = solved.T
        return result


def _slope(rows: Rows, matrix: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """For each group [groups, 1, 1], the slope of the fitted layer's output against the float one."""
    some = slice(None, None, 1 + rows.drift.shape[1] // THRESHOLDS.slope_rows)
    quantized = rows.quantized[:, some].copy("K")
    exact = (quantized + rows.drift[:, some]) @ matrix.mT  # [groups, rows, outputs]
    error, power = (np.einsum("gro,gro->g", exact, other) for other in (quantized @ fitted.mT - exact, exact))
    most = THRESHOLDS.largest_slope_error
    return 1 + np.clip(error / (power + 1e-30), -most, most)[:, None, None]


def fit_layer(
    matrix: np.ndarray, form: WeightFormat, evidence: Evidence, allowed: Techniques, given: LayerChoice
) -> tuple[Weights, np.ndarray | None, LayerChoice]:
    """The weights, what to add to the bias [groups * outputs], and what was chosen."""
    judged = slice(None, None, 1 + matrix.shape[1] // THRESHOLDS.judged_outputs)
    held_out = evidence.held_out
    missing = held_out.drift @ matrix[:, judged].mT  # [groups, rows, outputs]

    def residual(weights: Weights) -> np.ndarray:
        change = _some_outputs(weights, judged).real() - matrix[:, judged]
        return missing - held_out.quantized @ change.mT

    target, rate = matrix, given.refit or 0.0
    has_rows_enough = evidence.fit.drift.shape[1] >= matrix.shape[2]
    if (allowed.refit and given.refit is None and has_rows_enough and missing.any()) or rate:
        correction = evidence.correction(matrix)
        if given.refit is None:
            gained = held_out.quantized @ correction[:, judged].mT
            best_rate = np.vdot(gained, missing) / (np.vdot(gained, gained) + 1e-30)
            rate = round(float(np.clip(best_rate, 0, 1)), 2)
        correction *= np.float32(rate)
        target = np.add(correction, matrix, out=correction)

    restores = given.restore_gain
    if allowed.refit and restores is not False and missing.any():
        some = matrix[:, judged], target[:, judged]
        slope = _slope(evidence.fit, *some)
        if restores is None:
            fresh = _slope(held_out, *some)
            restores = bool(np.square(fresh / slope - 1).sum() < np.square(fresh - 1).sum())
        target = target / slope if restores else target

    weights = nearest(target, form, evidence.energy)
    rounding, left = given.rounding or "nearest", residual(weights)
    if given.rounding == "feedback" or (given.rounding is None and allowed.error_feedback):
        fed = with_feedback(target, weights, form, evidence.factors)
        fed_left = residual(fed)
        if given.rounding or np.vdot(fed_left, fed_left) < np.vdot(left, left):
            weights, rounding, left = fed, "feedback", fed_left

    # [groups, 1, outputs]
    shift = (evidence.mean + evidence.mean_drift) @ matrix.mT - evidence.mean @ weights.real().mT
    corrects = given.bias_correction
    if corrects is None:
        mean_left = left.mean(1, keepdims=True)
        helps = np.square(mean_left).sum() < np.square(mean_left + shift[..., judged]).sum()
        corrects = allowed.bias_correction and bool(helps)
    corrects = corrects and evidence.centred
    choice = LayerChoice(rounding=rounding, refit=rate, restore_gain=restores, bias_correction=corrects)
    return weights, shift.ravel() if corrects else None, choice


def _some_outputs(weights: Weights, outputs: slice) -> Weights:
    return replace(weights, values=weights.values[:, outputs], scale=weights.scale[:, outputs])
