//! `candle_nn::ops`, with gradients for its two norms.

use candle_core::{Result, Tensor};
pub use candle_nn::ops::*;

use crate::call::Extras;
use crate::layer_norm::LayerNorm;

/// LayerNorm over the last axis, with the weight `alpha` and the bias `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::new(alpha.clone(), beta.clone(), eps.into()).run(xs, Extras::new(), false)
}

/// RMSNorm over the last axis, with the weight `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::rms_norm(alpha.clone(), eps.into()).run(xs, Extras::new(), false)
}
