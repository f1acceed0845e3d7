//! What a layer applies after its norm.

use candle_core::{Module, Result, Tensor};
use normkit::Activation;

use crate::error::require;

/// The activation of a layer, made from a [`candle_nn::Activation`], a [`candle_nn::PReLU`] or a
/// [`normkit::Activation`]. The default is none.
///
/// All run in the norm's own pass, except `Relu2`, `Mish` and `Swiglu`, which run after it. A
/// `PReLU`'s slopes lie along the layer's weight, even if that is not along axis 1.
#[derive(Clone, Debug, Default)]
pub struct Fusion {
    pub(crate) activation: Activation,
    pub(crate) slopes: Option<Tensor>,
    afterwards: Option<candle_nn::Activation>,
}

impl Fusion {
    pub(crate) fn is_none(&self) -> bool {
        self.activation == Activation::Identity && self.afterwards.is_none()
    }

    /// `finish` would fail only once the norm had updated its statistics.
    pub(crate) fn check(&self, x: &Tensor) -> Result<()> {
        let halves = self.afterwards == Some(candle_nn::Activation::Swiglu);
        let shape = x.dims();
        let is_even = shape.last().is_none_or(|size| size % 2 == 0);
        require!(is_even || !halves, "x", "an even last axis for Swiglu", "the shape {shape:?}");
        Ok(())
    }

    /// Applies an activation that has no fused form.
    pub(crate) fn finish(&self, y: Tensor) -> Result<Tensor> {
        match self.afterwards {
            Some(activation) => activation.forward(&y),
            None => Ok(y),
        }
    }
}

impl From<Activation> for Fusion {
    fn from(activation: Activation) -> Self {
        Self { activation, ..Self::default() }
    }
}

impl From<candle_nn::PReLU> for Fusion {
    fn from(prelu: candle_nn::PReLU) -> Self {
        Self { slopes: Some(prelu.weight().clone()), ..Activation::Prelu.into() }
    }
}

impl From<candle_nn::Activation> for Fusion {
    fn from(activation: candle_nn::Activation) -> Self {
        use candle_nn::Activation as Candle;
        Self::from(match activation {
            Candle::Relu => Activation::Relu,
            Candle::Relu6 => Activation::RELU6,
            Candle::LeakyRelu(slope) => Activation::LeakyRelu(slope),
            Candle::Elu(alpha) => Activation::Elu(alpha),
            Candle::Sigmoid => Activation::Sigmoid,
            Candle::HardSigmoid => Activation::HARD_SIGMOID,
            Candle::HardSwish => Activation::HardSwish,
            Candle::Silu | Candle::Swish => Activation::Silu,
            Candle::Gelu => Activation::Gelu,
            Candle::NewGelu | Candle::GeluPytorchTanh => Activation::GeluTanh,
            Candle::Relu2 | Candle::Mish | Candle::Swiglu => {
                return Self { afterwards: Some(activation), ..Self::default() };
            }
        })
    }
}
