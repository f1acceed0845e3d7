//! Activations and their gradients, in two families that are compiled apart: the linear ones
//! (none, and the ReLUs with fixed slopes) and the smooth ones (all the others).

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::place::{Place, Values};
use super::variant::{SILU, Variant, option};
use crate::cpu::simd::{Isa, Pack, PackMask, Real, Storage};
use crate::problem::Activation;

/// GELU's tanh form is `z * sigmoid(z * (LINEAR + CUBIC * z^2))`.
const GELU_LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715 * GELU_LINEAR;

/// The normal density at 0.
const DENSITY: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// `exp(r)` for `|r| <= ln(2) / 2`, highest power first. It is within 1.1e-4, a quarter of the last
/// place of an `f16`.
const ROUGH_EXP: &[f64] = &[0.165179807, 0.504131738, 1.00019594, 1.0];

/// `tanh(z) / z` is the ratio of these polynomials in `z^2`, within 4e-7 in `f32`. By the limit it has
/// reached `1 / z`.
const TANH_ABOVE: &[f64] = &[1.3419828e-8, 2.0661268e-5, 0.0034989964, 0.1338398, 1.0];
const TANH_BELOW: &[f64] = &[7.804732e-7, 0.00032910387, 0.025890207, 0.467173, 1.0];
const TANH_LIMIT: f64 = 9.6;

pub fn is_smooth(activation: Activation) -> bool {
    activation.backward_needs_residual()
}

#[inline(always)]
pub fn linear_value<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    z: Values<S, T, N>,
) -> Values<S, T, N> {
    let (zero, setting) = (z.like(0.0), at.splat(at.job.settings[0]));
    let asks = const { V::GENERAL || V::WALK.crosses() };
    if const { V::RELU } || (asks && matches!(at.job.activation, Activation::Relu)) {
        z.at_least(zero)
    } else if option!(matches!(at.job.activation, Activation::Identity)) {
        z
    } else if matches!(at.job.activation, Activation::LeakyRelu(_)) {
        z.le(zero).select(z * setting, z)
    } else {
        z.at_least(zero).at_most(setting)
    }
}

/// Where a ReLU's slope is not 1.
#[inline(always)]
pub fn on_second_slope<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    z: Values<S, T, N>,
) -> PackMask<S, T::Real, N> {
    let below = z.le(z.like(0.0));
    if const { !V::RELU } && matches!(at.job.activation, Activation::ClampedRelu(_)) {
        below | at.splat(at.job.settings[0]).le(z)
    } else {
        below
    }
}

#[inline(always)]
pub fn linear_gradient<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    second_slope: PackMask<S, T::Real, N>,
    dy: Values<S, T, N>,
) -> Values<S, T, N> {
    if const { !V::RELU } && matches!(at.job.activation, Activation::LeakyRelu(_)) {
        second_slope.select(dy * at.splat(at.job.settings[0]), dy)
    } else {
        // Not a product: an infinite `dy` must not pass as NaN.
        second_slope.clear(dy)
    }
}

#[inline(always)]
pub fn smooth_value<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    z: Values<S, T, N>,
) -> Values<S, T, N> {
    let (activation, zero, one) = (at.job.activation, z.like(0.0), z.like(1.0));
    if option!(matches!(activation, Activation::Silu), or V::KIND == SILU) {
        return z / sigmoid_denominator(z, const { size_of::<T>() == 2 });
    }
    let [alpha, beta] = [at.splat(at.job.settings[0]), at.splat(at.job.settings[1])];
    match activation {
        Activation::Prelu => {
            z.le(zero).select(z * at.parameter::<V>(&at.job.coefficients.slope), z)
        }
        Activation::HardSigmoid { .. } => (z * alpha + beta).at_least(zero).at_most(one),
        Activation::HardSwish => {
            z * (z * z.like(1.0 / 6.0) + z.like(0.5)).at_least(zero).at_most(one)
        }
        Activation::Tanh if const { size_of::<T::Real>() == 4 } => {
            let size = z.with_sign(one).at_most(z.like(TANH_LIMIT));
            let square = size * size;
            let ratio = size * square.polynomial(TANH_ABOVE) / square.polynomial(TANH_BELOW);
            ratio.at_most(one).with_sign(z)
        }
        Activation::Elu(_) | Activation::Tanh => {
            let change = exp_minus_one(decay_exponent(activation, z));
            if const { size_of::<T::Real>() == 8 } && matches!(activation, Activation::Tanh) {
                (change / (change + z.like(2.0))).with_sign(z)
            } else {
                z.le(zero).select(alpha * change, z)
            }
        }
        _ => {
            let decay = exp(decay_exponent(activation, z));
            if matches!(activation, Activation::Gelu) {
                return z * normal_probability(z, decay);
            }
            let sigmoid = z.le(zero).select(decay, one) / (decay + one);
            if matches!(activation, Activation::Sigmoid) { sigmoid } else { z * sigmoid }
        }
    }
}

#[inline(always)]
pub fn smooth_gradient<V: Variant, S: Isa, T: Storage, const N: usize>(
    at: &Place<'_, S, T, N>,
    z: Values<S, T, N>,
    dy: Values<S, T, N>,
) -> Values<S, T, N> {
    let (activation, zero, one) = (at.job.activation, z.like(0.0), z.like(1.0));
    if option!(matches!(activation, Activation::Silu), or V::KIND == SILU) {
        let sigmoid = one / sigmoid_denominator(z, false);
        return dy * (z * (one - sigmoid)).mul_add(sigmoid, sigmoid);
    }
    let [alpha, beta] = [at.splat(at.job.settings[0]), at.splat(at.job.settings[1])];
    match activation {
        Activation::Prelu => {
            z.le(zero).select(dy * at.parameter::<V>(&at.job.coefficients.slope), dy)
        }
        Activation::HardSigmoid { .. } => {
            // Rounding the product first puts PyTorch's kinks at exactly 0 and 1.
            let line = z * alpha + beta;
            (line.le(zero) | one.le(line)).clear(dy * alpha)
        }
        Activation::HardSwish => {
            let middle = dy * z.mul_add(z.like(1.0 / 3.0), z.like(0.5));
            z.le(z.like(-3.0)).select(zero, z.like(3.0).le(z).select(dy, middle))
        }
        _ => {
            let decay = exp(decay_exponent(activation, z));
            dy * match activation {
                Activation::Elu(_) => z.le(zero).select(alpha * decay, one),
                Activation::Gelu => {
                    (z * decay).mul_add(z.like(DENSITY), normal_probability(z, decay))
                }
                _ => {
                    // The sigmoid at `|z|` and at `-|z|`; their product is its slope.
                    let upper = one / (decay + one);
                    let lower = decay * upper;
                    let (sigmoid, slope) = (z.le(zero).select(lower, upper), lower * upper);
                    match activation {
                        Activation::Sigmoid => slope,
                        Activation::Tanh => slope * z.like(4.0),
                        _ => {
                            let rate =
                                (z * z).mul_add(z.like(3.0 * GELU_CUBIC), z.like(GELU_LINEAR));
                            (z * slope).mul_add(rate, sigmoid)
                        }
                    }
                }
            }
        }
    }
}

/// The normal distribution function at `z`, given `exp(-z^2 / 2)`.
#[inline(always)]
fn normal_probability<S: Isa, F: Real, const N: usize>(
    z: Pack<S, F, N>,
    decay: Pack<S, F, N>,
) -> Pack<S, F, N> {
    let one = z.like(1.0);
    let u = one / z.with_sign(one).mul_add(z.like(F::TAIL_RATE), one);
    let tail = decay * u * u.polynomial(F::TAIL);
    z.le(z.like(0.0)).select(tail, one - tail)
}

/// `1 + exp(-z)`, which may be infinite. SiLU needs no more care than this, and is the commonest.
/// A `rough` one does for a value that is then rounded to a half type.
#[inline(always)]
fn sigmoid_denominator<S: Isa, F: Real, const N: usize>(
    z: Pack<S, F, N>,
    rough: bool,
) -> Pack<S, F, N> {
    let (one, ceiling) = (z.like(1.0), f64::from(F::EXPONENT_BIAS + 1) * LN_2);
    if const { Pack::<S, F, N>::HAS_POWERS } {
        let [power, rest] = (z * z.like(-LOG2_E)).power_of_two();
        return power.mul_add(rest, one);
    }
    let (power, reduced) = split_exponent((z.like(0.0) - z).at_most(z.like(ceiling)));
    if rough {
        return power.mul_add(reduced.polynomial(ROUGH_EXP), one);
    }
    let rest = reduced.mul_add(reduced.polynomial(F::EXP), one);
    power.mul_add(reduced.mul_add(rest, one), one)
}

/// `exp(exponent)` as `power * exp(reduced)`. The power may be infinity, but not past it.
#[inline(always)]
fn split_exponent<S: Isa, F: Real, const N: usize>(
    exponent: Pack<S, F, N>,
) -> (Pack<S, F, N>, Pack<S, F, N>) {
    // At this floor the biased power of two is 0, which reads as the number 0.
    let bias = f64::from(F::EXPONENT_BIAS);
    let exponent = exponent.at_least(exponent.like(-bias * LN_2));
    // Adding this rounds to an integer and leaves it, biased, in the lowest bits.
    let rounder = exponent.like((3u64 << (F::MANTISSA_BITS - 1)) as f64 + bias);
    let carrier = exponent.mul_add(exponent.like(LOG2_E), rounder);
    (carrier.into_exponent(), (carrier - rounder).mul_add(exponent.like(-LN_2), exponent))
}

/// The argument of the one exponential that an activation needs. It is never above 0, so that
/// cannot overflow.
#[inline(always)]
fn decay_exponent<S: Isa, F: Real, const N: usize>(
    activation: Activation,
    z: Pack<S, F, N>,
) -> Pack<S, F, N> {
    let negative = z.like(-1.0);
    match activation {
        Activation::Sigmoid => z.with_sign(negative),
        Activation::Elu(_) => z.at_most(z.like(0.0)),
        Activation::Tanh => (z + z).with_sign(negative),
        Activation::Gelu => z * z * z.like(-0.5),
        _ => (z * (z * z).mul_add(z.like(GELU_CUBIC), z.like(GELU_LINEAR))).with_sign(negative),
    }
}

#[inline(always)]
fn exp<S: Isa, F: Real, const N: usize>(exponent: Pack<S, F, N>) -> Pack<S, F, N> {
    if const { Pack::<S, F, N>::HAS_POWERS } {
        let [power, rest] = (exponent * exponent.like(LOG2_E)).power_of_two();
        return power * rest;
    }
    let (power, rest) = expand(exponent);
    power.mul_add(rest, power)
}

/// Accurate near 0 too, where `exp(exponent) - 1` would cancel.
#[inline(always)]
fn exp_minus_one<S: Isa, F: Real, const N: usize>(exponent: Pack<S, F, N>) -> Pack<S, F, N> {
    let (power, rest) = expand(exponent);
    power.mul_add(rest, power - power.like(1.0))
}

/// `exp(exponent)` as `power * (1 + rest)`.
#[inline(always)]
fn expand<S: Isa, F: Real, const N: usize>(
    exponent: Pack<S, F, N>,
) -> (Pack<S, F, N>, Pack<S, F, N>) {
    let (power, reduced) = split_exponent(exponent);
    (power, (reduced * reduced).mul_add(reduced.polynomial(F::EXP), reduced))
}
