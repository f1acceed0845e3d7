//! Folding a trained BatchNorm into the layer before it.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Linear};
use normkit::{Folding, WeightLayout, fold_into_weights};

use crate::batch_norm::BatchNorm;
use crate::error::{IntoCandle, require};

/// A layer that [`BatchNorm::fold_into`] takes: candle-nn's linear, convolution and
/// transposed-convolution layers have it.
pub trait Foldable: Sized {
    /// The weight, the bias, and where the weight keeps its output channels.
    fn parts(&self) -> (&Tensor, Option<&Tensor>, WeightLayout);

    /// The same layer with another weight and bias.
    fn with_parts(&self, weight: Tensor, bias: Tensor) -> Self;
}

macro_rules! foldable {
    ($type:ty, |$layer:ident| $layout:expr $(, $config:ident)?) => {
        impl Foldable for $type {
            fn parts(&self) -> (&Tensor, Option<&Tensor>, WeightLayout) {
                let $layer = self;
                ($layer.weight(), $layer.bias(), $layout)
            }

            fn with_parts(&self, weight: Tensor, bias: Tensor) -> Self {
                Self::new(weight, Some(bias) $(, *self.$config())?)
            }
        }
    };
}

foldable!(Linear, |layer| WeightLayout::OutputFirst);
foldable!(Conv1d, |layer| WeightLayout::OutputFirst, config);
foldable!(Conv2d, |layer| WeightLayout::OutputFirst, config);
foldable!(
    ConvTranspose1d,
    |layer| WeightLayout::Transposed { groups: layer.config().groups },
    config
);
foldable!(ConvTranspose2d, |layer| WeightLayout::Transposed { groups: 1 }, config);

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

impl BatchNorm {
    /// A new layer that gives what `layer` followed by this norm gives in evaluation. The norm must
    /// have no activation, and its channels must be the layer's outputs.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use normkit_candle::{VarBuilder, batch_norm, conv2d_no_bias};
    ///
    /// let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let conv = conv2d_no_bias(3, 8, 3, Default::default(), vb.pp("conv"))?;
    /// let folded = batch_norm(8, 1e-5, vb.pp("bn"))?.fold_into(&conv)?;
    /// assert!(folded.bias().is_some());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn fold_into<L: Foldable>(&self, layer: &L) -> Result<L> {
        let (features, fusion) = (self.recipe.features, &self.recipe.fusion);
        require!(fusion.is_none(), "activation", "none, as a folded layer has none", "{fusion:?}");
        let zeros = || vec![0.0; features];
        let mean =
            if self.recipe.spec.remove_mean { values(self.running_mean())? } else { zeros() };
        let variance = values(self.running_var())?;
        let (gamma, beta) = match self.weight_and_bias() {
            Some((gamma, beta)) => (values(gamma)?, values(beta)?),
            None => (vec![1.0; features], zeros()),
        };
        let (mut scale, mut offset) = (zeros(), zeros());
        let folding = Folding::new(&mean, &variance, self.eps()).weight(&gamma).bias(&beta);
        folding.write(&mut scale, &mut offset).candle()?;

        let (old, bias, layout) = layer.parts();
        let (mut weight, mut bias) = (values(old)?, bias.map_or_else(|| Ok(zeros()), values)?);
        fold_into_weights(&scale, &offset, &mut weight, old.dims(), layout, &mut bias).candle()?;
        let tensor = |values, shape: &[usize]| {
            let wide = Tensor::from_vec::<_, f64>(values, shape, &Device::Cpu)?;
            wide.to_dtype(old.dtype())?.to_device(old.device())
        };
        Ok(layer.with_parts(tensor(weight, old.dims())?, tensor(bias, &[features])?))
    }
}
