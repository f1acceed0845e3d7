//! The activations and their gradients. No exponential's argument is above 0.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use cubecl::prelude::*;
use normkit::backend::normal_tail;

use super::access::*;
use super::{Curve, Number, Variant, ptx};

/// GELU's tanh form is `z * sigmoid(z * (LINEAR + CUBIC * z^2))`.
const GELU_LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715 * GELU_LINEAR;
/// The normal density at 0.
const DENSITY: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

#[cube]
fn alpha() -> Values {
    Values::new(number(Number::Alpha))
}

#[cube]
fn below_zero(z: Values) -> Flags {
    z.less_equal(&splat(0.0))
}

/// Unlike `min` and `max`, it passes NaN on.
#[cube]
fn clamped(z: Values, top: Values) -> Values {
    select_many(below_zero(z), splat(0.0), select_many(z.greater_equal(&top), top, z))
}

/// Rounding the product first puts PyTorch's kinks at exactly 0 and 1. CubeCL would fuse a
/// plain product with the sum.
#[cube]
fn line(z: Values, slope: Values, intercept: Values, #[comptime] v: Variant) -> Values {
    rounded::<Real, Width>(fma(z, slope, splat(0.0)), v) + intercept
}

#[cube]
fn hard_line(z: Values, #[comptime] v: Variant) -> Values {
    line(z, alpha(), Values::new(number(Number::Beta)), v)
}

/// `exp(-rate * distance)`, for a distance of at least 0.
#[cube]
fn falling(distance: Values, #[comptime] rate: f64, #[comptime] v: Variant) -> Values {
    if comptime![v.portable || v.double] {
        (distance * splat(comptime![-rate])).exp()
    } else {
        ptx::approximate(distance * splat(comptime![-rate * LOG2_E]), false, v)
    }
}

/// The reciprocal of values of at least 1.
#[cube]
fn inverse(values: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.portable || v.double] {
        splat(1.0) / values
    } else {
        ptx::approximate(values, true, v)
    }
}

#[cube]
fn tanh(z: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.double] {
        let less_one = (z.abs() * splat(comptime![-2.0])).exp_m1();
        let negative = less_one / (less_one + splat(2.0));
        select_many(below_zero(z), negative, -negative)
    } else {
        let decay = falling(z.abs(), 2.0, v);
        let far = (splat(1.0) - decay) * inverse(decay + splat(1.0), v);
        // Near 0 that difference cancels, and the series takes over.
        let square = z * z;
        let terms = fma(square, splat(comptime![2.0 / 15.0]), splat(comptime![-1.0 / 3.0]));
        let near = fma(z * square, terms, z);
        select_many(z.abs().less_than(&splat(0.125)), near, select_many(below_zero(z), -far, far))
    }
}

/// The sigmoid and its slope.
#[cube]
fn sigmoid(z: Values, #[comptime] v: Variant) -> (Values, Values) {
    let decay = falling(z.abs(), 1.0, v);
    let upper = inverse(decay + splat(1.0), v);
    let lower = decay * upper;
    (select_many(below_zero(z), lower, upper), lower * upper)
}

#[cube]
fn gelu_gate(z: Values, #[comptime] v: Variant) -> (Values, Values) {
    sigmoid(z * fma(z * z, splat(GELU_CUBIC), splat(GELU_LINEAR)), v)
}

/// The normal distribution function, and `exp(-z^2 / 2)`.
#[cube]
fn normal(z: Values, #[comptime] v: Variant) -> (Values, Values) {
    let decay = falling(z * z, 0.5, v);
    let u = inverse(fma(z.abs(), splat(comptime![normal_tail(v.double).0]), splat(1.0)), v);
    let mut polynomial = splat(comptime![normal_tail(v.double).1[0]]);
    #[unroll]
    for power in 1..comptime![normal_tail(v.double).1.len()] {
        polynomial = fma(polynomial, u, splat(comptime![normal_tail(v.double).1[power]]));
    }
    let tail = decay * u * polynomial;
    (select_many(below_zero(z), tail, splat(1.0) - tail), decay)
}

#[cube]
pub fn activate(z: Values, slope: Values, #[comptime] v: Variant) -> Values {
    let y = match comptime![v.curve] {
        Curve::Identity => z,
        Curve::Relu => select_many(below_zero(z), splat(0.0), z),
        Curve::Leaky => select_many(below_zero(z), z * alpha(), z),
        Curve::Prelu => select_many(below_zero(z), z * slope, z),
        Curve::Clamped => clamped(z, alpha()),
        Curve::Elu => select_many(below_zero(z), alpha() * (-z.abs()).exp_m1(), z),
        Curve::HardSigmoid => clamped(hard_line(z, v), splat(1.0)),
        Curve::HardSwish => {
            z * clamped(line(z, splat(comptime![1.0 / 6.0]), splat(0.5), v), splat(1.0))
        }
        Curve::Tanh => tanh(z, v),
        Curve::Sigmoid => sigmoid(z, v).0,
        Curve::Silu => z * sigmoid(z, v).0,
        Curve::Gelu => z * normal(z, v).0,
        Curve::GeluTanh => z * gelu_gate(z, v).0,
    };
    // Shader compilers may assume that there is no NaN, and turn a select into a maximum.
    if comptime![v.portable && v.curve != Curve::Identity] {
        select_many(z.is_nan(), z, y)
    } else {
        y
    }
}

/// Where a ReLU's slope is not 1.
#[cube]
pub fn on_second_slope(z: Values, #[comptime] v: Variant) -> Flags {
    if comptime![v.curve == Curve::Clamped] {
        below_zero(z).or(z.greater_equal(&alpha()))
    } else {
        below_zero(z)
    }
}

#[cube]
pub fn linear_gradient(second_slope: Flags, dy: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.curve == Curve::Leaky] {
        select_many(second_slope, dy * alpha(), dy)
    } else {
        select_many(second_slope, splat(0.0), dy)
    }
}

/// `dy` times the activation's slope at `z`.
#[cube]
pub fn gradient(z: Values, slope: Values, dy: Values, #[comptime] v: Variant) -> Values {
    match comptime![v.curve] {
        Curve::Identity => dy,
        Curve::Relu => linear_gradient(on_second_slope(z, v), dy, v),
        Curve::Leaky => linear_gradient(on_second_slope(z, v), dy, v),
        Curve::Clamped => linear_gradient(on_second_slope(z, v), dy, v),
        Curve::Prelu => select_many(below_zero(z), dy * slope, dy),
        Curve::Elu => select_many(below_zero(z), dy * alpha() * falling(z.abs(), 1.0, v), dy),
        Curve::HardSigmoid => {
            let line = hard_line(z, v);
            let flat = below_zero(line).or(line.greater_equal(&splat(1.0)));
            select_many(flat, splat(0.0), dy * alpha())
        }
        Curve::HardSwish => {
            let middle = dy * fma(z, splat(comptime![1.0 / 3.0]), splat(0.5));
            let upper = select_many(z.greater_equal(&splat(3.0)), dy, middle);
            select_many(z.less_equal(&splat(comptime![-3.0])), splat(0.0), upper)
        }
        Curve::Sigmoid => dy * sigmoid(z, v).1,
        Curve::Tanh => dy * sigmoid(z + z, v).1 * splat(4.0),
        Curve::Silu => {
            let (gate, rise) = sigmoid(z, v);
            dy * fma(z, rise, gate)
        }
        Curve::Gelu => {
            let (gate, decay) = normal(z, v);
            dy * fma(z * decay, splat(DENSITY), gate)
        }
        Curve::GeluTanh => {
            let (gate, rise) = gelu_gate(z, v);
            let rate = fma(z * z, splat(comptime![3.0 * GELU_CUBIC]), splat(GELU_LINEAR));
            dy * fma(z * rise, rate, gate)
        }
    }
}

/// What a value adds to the gradient of PReLU's slope.
#[cube]
pub fn slope_gradient(z: Values, dy: Values) -> Values {
    select_many(below_zero(z), dy * z, splat(0.0))
}
