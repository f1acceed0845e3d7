//! The fused activations as candle's operations, with the engine's slopes at kinks and its NaNs.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use candle_core::{Result, Tensor, bail};
use normkit::Activation;

/// `slopes` broadcasts against `z`.
pub fn activate(z: &Tensor, activation: Activation, slopes: Option<&Tensor>) -> Result<Tensor> {
    let up_to_zero = |lower: Tensor| z.le(0.0)?.where_cond(&lower, z);
    match (activation, slopes) {
        (Activation::Identity, _) => Ok(z.clone()),
        (Activation::Relu, _) => up_to_zero(z.zeros_like()?),
        (Activation::LeakyRelu(slope), _) => up_to_zero((z * slope)?),
        (Activation::Prelu, Some(slopes)) => up_to_zero(z.broadcast_mul(slopes)?),
        (Activation::ClampedRelu(max), _) => clamp(z, max),
        (Activation::Elu(alpha), _) => {
            let lower = z.le(0.0)?.where_cond(z, &z.zeros_like()?)?;
            up_to_zero(lower.exp()?.affine(alpha, -alpha)?)
        }
        (Activation::Sigmoid, _) => sigmoid(z),
        (Activation::Tanh, _) => sigmoid(&(z * 2.0)?)?.affine(2.0, -1.0),
        (Activation::HardSigmoid { alpha, beta }, _) => clamp(&z.affine(alpha, beta)?, 1.0),
        (Activation::HardSwish, _) => z * clamp(&z.affine(1.0 / 6.0, 0.5)?, 1.0)?,
        (Activation::Silu, _) => z * sigmoid(z)?,
        // The gradients of candle's own GELUs have constants of six digits.
        (Activation::Gelu, _) => z * (z * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        (Activation::GeluTanh, _) => {
            z * sigmoid(&((z * z.sqr()?.affine(0.044715, 1.0)?)? * (2.0 * FRAC_2_PI.sqrt()))?)?
        }
        _ => bail!("{activation:?} is not supported on {:?}", z.device()),
    }
}

/// candle takes the slope from `1 - y`, which cancels unless `y` is from the lower half.
fn sigmoid(z: &Tensor) -> Result<Tensor> {
    let upper = z.gt(0.0)?;
    let lower = candle_nn::ops::sigmoid(&upper.where_cond(&z.neg()?, z)?)?;
    upper.where_cond(&lower.affine(-1.0, 1.0)?, &lower)
}

fn clamp(z: &Tensor, max: f64) -> Result<Tensor> {
    let zeros = z.zeros_like()?;
    z.ge(max)?.where_cond(&(&zeros + max)?, &z.le(0.0)?.where_cond(&zeros, z)?)
}
