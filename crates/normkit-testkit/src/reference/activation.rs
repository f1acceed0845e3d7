//! The activations and their derivatives, with no cancellation in the tails.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use normkit::Activation;

/// An activation at one input.
#[derive(Clone, Copy, Debug)]
pub struct Curve {
    /// Its value.
    pub value: f64,
    /// Its derivative; PyTorch's choice at a kink.
    pub slope: f64,
    /// Its second derivative.
    pub bend: f64,
}

impl Curve {
    fn line(value: f64, slope: f64) -> Self {
        Self { value, slope, bend: 0.0 }
    }

    /// `self(inner(z))`, from `inner`'s two derivatives.
    fn through(self, slope: f64, bend: f64) -> Self {
        if self.slope == 0.0 {
            return Self::line(self.value, 0.0);
        }
        let bend = self.bend * slope * slope + self.slope * bend;
        Self { value: self.value, slope: self.slope * slope, bend }
    }

    /// `z * self(z)`, where a flat or zero gate stays so at an infinite `z`.
    fn gating(self, z: f64) -> Self {
        let times_z = |factor: f64| if factor == 0.0 { 0.0 } else { factor * z };
        Self {
            value: times_z(self.value),
            slope: self.value + times_z(self.slope),
            bend: 2.0 * self.slope + times_z(self.bend),
        }
    }
}

fn logistic(z: f64) -> Curve {
    let small = (-z.abs()).exp();
    let (above, below) = (1.0 / (1.0 + small), small / (1.0 + small));
    let (value, rest) = if z >= 0.0 { (above, below) } else { (below, above) };
    Curve { value, slope: value * rest, bend: value * rest * (rest - value) }
}

fn ramp(value: f64, slope: f64, top: f64) -> Curve {
    Curve::line(value.clamp(0.0, top), if 0.0 < value && value < top { slope } else { 0.0 })
}

/// Evaluates an activation. Only PReLU reads `learned_slope`.
#[inline]
pub fn activate(activation: Activation, learned_slope: f64, z: f64) -> Curve {
    match activation {
        Activation::Identity => Curve::line(z, 1.0),
        _ if z.is_nan() => Curve::line(z, z),
        Activation::Relu | Activation::LeakyRelu(_) | Activation::Prelu | Activation::Elu(_)
            if z > 0.0 =>
        {
            Curve::line(z, 1.0)
        }
        Activation::Relu => Curve::line(0.0, 0.0),
        Activation::LeakyRelu(slope) => Curve::line(slope * z, slope),
        Activation::Prelu => Curve::line(learned_slope * z, learned_slope),
        Activation::Elu(alpha) => {
            let slope = alpha * z.exp();
            Curve { value: alpha * z.exp_m1(), slope, bend: slope }
        }
        Activation::ClampedRelu(max) => ramp(z, 1.0, max),
        Activation::Sigmoid => logistic(z),
        Activation::Tanh => {
            let Curve { slope, bend, .. } = logistic(2.0 * z);
            Curve { value: z.tanh(), slope: 4.0 * slope, bend: 8.0 * bend }
        }
        Activation::HardSigmoid { alpha, beta } => ramp(alpha * z + beta, alpha, 1.0),
        Activation::HardSwish => ramp((z + 3.0) / 6.0, 1.0 / 6.0, 1.0).gating(z),
        Activation::Silu => logistic(z).gating(z),
        Activation::Gelu => {
            let density = (-0.5 * z * z).exp() / TAU.sqrt();
            let value = 0.5 * libm::erfc(-z * FRAC_1_SQRT_2);
            Curve { value, slope: density, bend: -z * density }.through(1.0, 0.0).gating(z)
        }
        Activation::GeluTanh => {
            let linear = 2.0 * FRAC_2_PI.sqrt();
            let cubic = 0.044715 * linear;
            let gate = logistic(z * (linear + cubic * z * z));
            gate.through(linear + 3.0 * cubic * z * z, 6.0 * cubic * z).gating(z)
        }
        _ => panic!("the reference does not define {activation:?}"),
    }
}

/// The inputs at which an activation's slope jumps.
#[inline]
pub fn kinks(activation: Activation) -> impl Iterator<Item = f64> {
    let kinks = match activation {
        Activation::Relu | Activation::LeakyRelu(_) | Activation::Prelu | Activation::Elu(_) => {
            [Some(0.0), None]
        }
        Activation::ClampedRelu(max) => [Some(0.0), Some(max)],
        Activation::HardSigmoid { alpha, beta } => {
            [Some(-beta / alpha), Some((1.0 - beta) / alpha)]
        }
        Activation::HardSwish => [Some(-3.0), Some(3.0)],
        _ => [None, None],
    };
    kinks.into_iter().flatten()
}
