//! A call as candle's own differentiable operations, for devices without a kernel.

mod activation;
mod host;
mod statistics;

use candle_core::{D, DType, Device, Result, Tensor};
use normkit::{Kind, Operand, Spec};

pub use activation::activate;
pub use host::check;

use crate::call::{Call, Statistics};
use statistics::{Measured, Scope, keep};

/// An input seen as `[samples, groups, channels in a group, positions]`, in the type of the sums.
struct View<'a> {
    x: &'a Tensor,
    shape: [usize; 4],
    channels_last: bool,
    /// The axis that layer or RMS norm normalises over.
    row_axis: Option<usize>,
    dtype: DType,
}

impl<'a> View<'a> {
    fn of(call: &Call<'a>) -> Self {
        let (x, channels, axis) = (call.x, call.features(), call.plan.channel_axis());
        let (samples, groups) = match call.plan.spec().kind {
            _ if call.has_rows() => (x.elem_count() / channels, 1),
            Kind::Group { groups, .. } => (x.dims()[0], groups),
            _ => (x.dims()[0], channels),
        };
        let positions = x.elem_count() / (samples * channels);
        Self {
            x,
            shape: [samples, groups, channels / groups, positions],
            channels_last: axis != 1 && positions > 1,
            row_axis: call.has_rows().then_some(axis),
            dtype: if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 },
        }
    }

    fn arrange(&self, tensor: &Tensor) -> Result<Tensor> {
        let [samples, groups, size, positions] = self.shape;
        if let Some(axis) = self.row_axis {
            return tensor.transpose(axis, D::Minus1)?.reshape(&self.shape);
        }
        if self.channels_last {
            return tensor.reshape((samples, positions, groups, size))?.permute((0, 2, 3, 1));
        }
        tensor.reshape(&self.shape)
    }

    fn restore(&self, y: &Tensor) -> Result<Tensor> {
        if let Some(axis) = self.row_axis {
            let y = y.reshape(self.x.transpose(axis, D::Minus1)?.shape())?;
            return y.transpose(axis, D::Minus1)?.contiguous()?.to_dtype(self.x.dtype());
        }
        let y = if self.channels_last { &y.permute((0, 3, 1, 2))? } else { y };
        y.reshape(self.x.shape())?.to_dtype(self.x.dtype())
    }

    /// A vector with a value for each channel, or with one for all.
    fn vector(&self, vector: &Tensor) -> Result<Tensor> {
        let groups = if vector.elem_count() == 1 { 1 } else { self.shape[1] };
        vector.to_dtype(self.dtype)?.reshape((1, groups, (), 1))
    }

    fn upload(&self, values: impl IntoIterator<Item = f64>) -> Result<Tensor> {
        let values = Tensor::from_iter(values, &Device::Cpu)?;
        self.vector(&values)?.to_device(self.x.device())
    }

    /// Where the mask is set, or where DataNorm's slots are live.
    fn live(&self, mask: Option<&Tensor>, slot_dim: Option<usize>) -> Result<Option<Tensor>> {
        let live = match (mask, slot_dim) {
            (Some(mask), _) => mask.broadcast_as(self.x.shape())?,
            (None, Some(slot_dim)) => {
                let slots = self.x.detach().reshape(((), slot_dim))?;
                let dead = slots.narrow(1, 0, 1)?.to_dtype(self.dtype)?.abs()?.lt(1e-7)?;
                dead.eq(0u8)?.broadcast_as(slots.shape())?
            }
            (None, None) => return Ok(None),
        };
        self.arrange(&live).map(Some)
    }
}

fn scope(call: &Call) -> Result<Scope> {
    Ok(match (call.plan.spec().kind, call.offsets) {
        (Kind::Batch, _) => Scope::Batch,
        (_, None) => Scope::Sample,
        (_, Some(offsets)) => {
            let rows = offsets.windows(2).map(|pair| pair[1] - pair[0]);
            let owners =
                (0u32..).zip(rows).flat_map(|(owner, len)| std::iter::repeat_n(owner, len));
            let owners = Tensor::from_iter(owners, call.x.device())?;
            Scope::Packed { owners, samples: offsets.len() - 1 }
        }
    })
}

pub fn run(mut call: Call) -> Result<Tensor> {
    check(&call)?;
    if let Statistics::Summary(summary, increment) = &mut call.statistics
        && let (summary, Some(increment)) = (*summary, increment.take())
    {
        host::summarize(&call, summary, increment)?;
    }
    if call.x.elem_count() == 0 {
        return Ok(call.x.clone());
    }
    let (view, spec) = (View::of(&call), call.plan.spec());
    let live = view.live(call.get(Operand::Mask), spec.kind.slot_dim())?;
    let read = |tensor: &Tensor| {
        let whole = tensor.to_dtype(view.dtype)?.broadcast_as(call.x.shape())?;
        keep(view.arrange(&whole)?, live.as_ref())
    };
    let vector = |operand| call.get(operand).map(|vector| view.vector(vector)).transpose();

    let mut z = normalize(&call, &view, read(call.x)?, live.as_ref())?;
    if let Some(noise) = spec.noise {
        let (gains, shifts): (Vec<_>, Vec<_>) = noise.draws().take(call.features()).unzip();
        z = z.broadcast_mul(&view.upload(gains)?)?.broadcast_add(&view.upload(shifts)?)?;
    }
    if let Some(weight) = vector(Operand::Weight)? {
        z = z.broadcast_mul(&(weight + spec.weight_offset)?)?;
    }
    if let Some(bias) = vector(Operand::Bias)? {
        z = z.broadcast_add(&bias)?;
    }
    if let Some(scale) = call.get(Operand::Scale) {
        z = (z * (read(scale)? + 1.0)?)?;
    }
    for term in [Operand::Shift, Operand::Residual].into_iter().filter_map(|at| call.get(at)) {
        z = (z + read(term)?)?;
    }
    let y = activate(&z, spec.activation, vector(Operand::Slopes)?.as_ref())?;
    view.restore(&keep(y, live.as_ref())?)
}

fn normalize(call: &Call, view: &View, x: Tensor, live: Option<&Tensor>) -> Result<Tensor> {
    let spec @ &Spec { remove_mean, eps, .. } = call.plan.spec();
    match call.statistics {
        Statistics::Own | Statistics::Tracked(_) => {
            let measured = Measured::of(x, live, &scope(call)?, spec)?;
            if let Statistics::Tracked(running) = call.statistics {
                measured.update(running)?;
            }
            Ok(measured.normalized)
        }
        Statistics::Given(running) => {
            let mean = view.vector(&running.mean.detach())?;
            let centred = if remove_mean { x.broadcast_sub(&mean)? } else { x };
            centred.broadcast_div(&(view.vector(&running.variance.detach())? + eps)?.sqrt()?)
        }
        Statistics::Summary(summary, _) => {
            // The mean goes in two parts, so that a large one loses nothing to rounding.
            let round = |mean| if view.dtype == DType::F64 { mean } else { f64::from(mean as f32) };
            let high = || summary.means().map(round);
            let columns = high().zip(&summary.batch_size).zip(&summary.batch_sum);
            let low = columns.map(|((high, &size), &sum)| (-high).mul_add(size, sum) / size);
            let centred = x.broadcast_sub(&view.upload(high())?)?;
            centred
                .broadcast_sub(&view.upload(low)?)?
                .broadcast_mul(&view.upload(summary.scales())?)
        }
    }
}
