//! Folding a trained BatchNorm into a scale and an offset, and those into the layer before it.

use crate::problem::{Input, Output, Result, checked_product, ensure};

/// A trained BatchNorm, to be turned into the pair that [`Norm::folded`](crate::Norm::folded) and
/// [`fold_into_weights`] take.
///
/// ```
/// use normkit::Folding;
///
/// let (mut scale, mut offset) = ([0.0f32], [0.0f32]);
/// Folding::new(&[1.0f32], &[4.0f32], 0.0).bias(&[3.0f32]).write(&mut scale, &mut offset)?;
/// assert_eq!((scale, offset), ([0.5], [2.5]));
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Folding<'a> {
    mean: Input<'a>,
    variance: Input<'a>,
    eps: f64,
    weight: Option<Input<'a>>,
    bias: Option<Input<'a>>,
}

impl<'a> Folding<'a> {
    /// Starts from the running statistics, with a weight of 1 and a bias of 0.
    pub fn new(mean: impl Into<Input<'a>>, variance: impl Into<Input<'a>>, eps: f64) -> Self {
        Self { mean: mean.into(), variance: variance.into(), eps, weight: None, bias: None }
    }

    /// Sets gamma.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        Self { weight: Some(weight.into()), ..self }
    }

    /// Sets beta.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Writes `scale = weight / sqrt(variance + eps)` and `offset = bias - mean * scale`.
    pub fn write<'b>(
        &self,
        scale: impl Into<Output<'b>>,
        offset: impl Into<Output<'b>>,
    ) -> Result<()> {
        let (mut scale, mut offset, eps) = (scale.into(), offset.into(), self.eps);
        ensure!(eps >= 0.0 && eps.is_finite(), "eps", "a finite number of at least 0", "{eps}");
        for (name, values) in [
            ("running_mean", Some(self.mean)),
            ("running_var", Some(self.variance)),
            ("weight", self.weight),
            ("bias", self.bias),
            ("scale", Some(scale.as_input())),
            ("offset", Some(offset.as_input())),
        ] {
            values.map_or(Ok(()), |values| values.check_floats(name, self.mean.len()))?;
        }
        let scale_of = |channel| {
            let weight = self.weight.map_or(1.0, |weight| weight.get(channel));
            weight / (self.variance.get(channel) + eps).sqrt()
        };
        scale.fill(scale_of);
        offset.fill(|channel| {
            let bias = self.bias.map_or(0.0, |bias| bias.get(channel));
            bias - self.mean.get(channel) * scale_of(channel)
        });
        Ok(())
    }
}

/// Where a layer's weights keep their output channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightLayout {
    /// `[out, ...]`: linear layers, and convolutions as OIHW, grouped and depthwise ones too.
    OutputFirst,
    /// `[..., out]`: convolutions as HWIO, and linear layers as `[in, out]`. Pass TensorFlow's
    /// depthwise `[h, w, in, multiplier]` as `[h, w, 1, in * multiplier]`.
    OutputLast,
    /// `[in, out / groups, ...]`: transposed convolutions.
    Transposed {
        /// The convolution's groups.
        groups: usize,
    },
}

/// Folds a scale and an offset into the layer that feeds them: for each output channel,
/// `weight *= scale` and `bias = scale * bias + offset`. Pass zeros for a layer without a bias.
///
/// ```
/// use normkit::{WeightLayout, fold_into_weights};
///
/// let (mut weight, mut bias) = ([1.0f32, 2.0, 3.0, 4.0], [1.0f32, 0.0]);
/// let (scale, offset) = ([2.0f32, 10.0], [0.5f32, 0.5]);
/// fold_into_weights(&scale, &offset, &mut weight, &[2, 2], WeightLayout::OutputFirst, &mut bias)?;
/// assert_eq!((weight, bias), ([2.0, 4.0, 30.0, 40.0], [2.5, 0.5]));
/// # Ok::<(), normkit::Error>(())
/// ```
pub fn fold_into_weights<'a>(
    scale: impl Into<Input<'a>>,
    offset: impl Into<Input<'a>>,
    weight: impl Into<Output<'a>>,
    shape: &[usize],
    layout: WeightLayout,
    bias: impl Into<Output<'a>>,
) -> Result<()> {
    let (scale, offset, mut weight, mut bias) =
        (scale.into(), offset.into(), weight.into(), bias.into());
    ensure!(shape.len() >= 2, "shape", "at least 2 axes", "{shape:?}");
    let elements = checked_product(shape)?;
    let (axis, groups) = match layout {
        WeightLayout::OutputFirst => (0, 1),
        WeightLayout::OutputLast => (shape.len() - 1, 1),
        WeightLayout::Transposed { groups } => (1, groups),
    };
    let (inputs, per_group) = (shape[0], shape[axis]);
    ensure!(
        groups > 0 && inputs.is_multiple_of(groups),
        "groups",
        "a divisor of the {inputs} input channels",
        "{groups}"
    );
    let channels = per_group.saturating_mul(groups);
    weight.as_input().check_floats("weight", elements)?;
    for (name, values) in [("scale", scale), ("offset", offset), ("bias", bias.as_input())] {
        values.check_floats(name, channels)?;
    }

    let run: usize = shape[axis + 1..].iter().product();
    weight.modify(|index, value| {
        let group = index / (elements / groups);
        value * scale.get(group * per_group + index / run % per_group)
    });
    bias.modify(|channel, value| scale.get(channel) * value + offset.get(channel));
    Ok(())
}
