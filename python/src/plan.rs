//! The settings of a call, which its backward pass shares.

use normkit::Input as Region;
use normkit::{Activation, DType, Norm, Saved};
use normkit_gpu::Extras;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrangement::Arrangement;
use crate::array::{Array, Host, Object, Scalar, Shape};
use crate::buffer::Buffer;
use crate::call::{Call, Field, count, extract};
use crate::collective::Exchange;
use crate::error::{Result, bad_value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Batch,
    /// Batch norm over a matrix, whose momentum weights the old value.
    Sparse,
    Folded,
    Data {
        slot_dim: Option<usize>,
        per_step: bool,
    },
    Group {
        groups: usize,
    },
    Instance,
    Layer {
        axes: usize,
        remove_mean: bool,
    },
}

pub struct Plan {
    pub kind: Kind,
    pub form: Arrangement,
    pub activation: Activation,
    /// The other ranks, if the batch is shared with any.
    pub exchange: Option<Exchange>,
    eps: f64,
    noise: Option<(f64, u64)>,
    /// The values, and their shape in memory order.
    mask: Option<(Held<bool>, Shape)>,
    offsets: Option<Held<usize>>,
}

/// Values that both passes read.
enum Held<T> {
    Copied(Vec<T>),
    /// On a GPU, with the tensor that keeps them there.
    Resident {
        region: Region<'static>,
        _tensor: Py<PyAny>,
    },
}

impl<T> Held<T> {
    fn of(buffer: &Buffer, copy: impl FnOnce() -> Result<Vec<T>>) -> Result<Self> {
        match buffer.region() {
            Some(region) => {
                Ok(Self::Resident { region, _tensor: buffer.array.object.clone().unbind() })
            }
            None => copy().map(Self::Copied),
        }
    }

    fn region(&self) -> Option<Region<'_>> {
        match self {
            Self::Copied(_) => None,
            Self::Resident { region, .. } => Some(*region),
        }
    }
}

/// What a forward pass leaves for its backward pass.
#[pyclass(frozen, module = "normkit._native")]
pub struct Record {
    pub plan: Plan,
    pub saved: Saved,
}

#[pymethods]
impl Record {
    /// Whether the backward pass reads the residual.
    #[getter]
    fn needs_residual(&self) -> bool {
        self.plan.activation.backward_needs_residual()
    }

    /// The means and variances that the pass normalised by.
    fn statistics(&self) -> (Vec<f64>, Vec<f64>) {
        self.saved.moments().iter().map(|moments| (moments.mean(), moments.variance())).unzip()
    }

    /// After a pass on a GPU, the tensor of bytes that starts with them instead, and their number.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn resident_statistics(&self, py: Python) -> Option<(Py<PyAny>, usize)> {
        #[cfg(feature = "cuda")]
        if let Some((block, count)) = normkit_gpu::saved_statistics(&self.saved) {
            return Some((block.owner.downcast_ref::<Py<PyAny>>()?.clone_ref(py), count));
        }
        None
    }
}

pub struct Parameters<'py> {
    pub weight: Option<Buffer<'py>>,
    pub bias: Option<Buffer<'py>>,
    pub slopes: Option<Buffer<'py>>,
}

impl<'py> Parameters<'py> {
    pub fn read(host: &impl Host<'py>, plan: &Plan, arrays: &Call<'_, 'py>) -> Result<Self> {
        let folded = plan.kind == Kind::Folded;
        let (weight, bias) = if folded { ("scale", "offset") } else { ("weight", "bias") };
        let weight = Buffer::floats(host, weight, &arrays.get(Field::Weight))?;
        let bias = Buffer::floats(host, bias, &arrays.get(Field::Bias))?;
        if let Kind::Layer { axes, .. } = plan.kind {
            let shape = &plan.form.shape;
            for parameter in [&weight, &bias].into_iter().flatten() {
                parameter.array.require_shape(&shape[shape.len() - axes..])?;
            }
        }
        Ok(Self {
            weight,
            bias,
            slopes: Buffer::floats(host, "slopes", &arrays.get(Field::Slopes))?,
        })
    }

    pub fn overlap(&self, buffer: &Buffer<'py>) -> bool {
        [&self.weight, &self.bias, &self.slopes].into_iter().flatten().any(|p| p.overlaps(buffer))
    }
}

impl Plan {
    pub fn read<'py>(host: &impl Host<'py>, call: &Call<'_, 'py>, x: &Array<'py>) -> Result<Self> {
        let (dtype, kind) = (x.dtype()?, read_kind(call, x)?);
        let (form, mask) = if let Kind::Layer { axes, .. } = kind {
            (Arrangement::rows(&x.shape, x.shape.len() - axes), None)
        } else {
            let axis = channel_axis(call, kind, x)?;
            let form = Arrangement::of_channels(x, axis);
            let mask = host.read_optional("mask", &call.get(Field::Mask))?;
            let mask = mask.map(|mask| read_mask(host, mask, &form, axis)).transpose()?;
            (form, mask)
        };
        let eps = match (call.get(Field::Eps), kind) {
            (eps, Kind::Layer { remove_mean: false, .. }) if eps.is_none() => {
                if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
            }
            (eps, _) => extract("eps", "a number", &eps)?,
        };
        let offsets = host.read_optional("offsets", &call.get(Field::Offsets))?;
        Ok(Self {
            kind,
            form,
            activation: read_activation(&call.get(Field::Activation))?,
            exchange: Exchange::read(&call.get(Field::Exchange))?,
            eps,
            noise: extract("noise", "a number and a seed from 0 up", &call.get(Field::Noise))?,
            mask,
            offsets: offsets.map(|offsets| read_offsets(host, offsets)).transpose()?,
        })
    }

    /// Whether a mask leaves out every position.
    pub fn masks_all(&self) -> bool {
        matches!(&self.mask, Some((Held::Copied(values), _)) if !values.contains(&true))
    }

    /// The mask and the offsets, if they are on a GPU.
    pub fn extras(&self) -> Extras<'_> {
        Extras {
            mask: self
                .mask
                .as_ref()
                .and_then(|(values, shape)| Some((values.region()?, &shape[..]))),
            offsets: self.offsets.as_ref().and_then(Held::region),
            ..Extras::default()
        }
    }

    pub fn is_ragged(&self) -> bool {
        self.mask.is_some() || matches!(self.kind, Kind::Data { slot_dim: Some(_), .. })
    }

    pub fn norm<'a>(&'a self, parameters: &'a Parameters) -> Result<Norm<'a>> {
        let (shape, layout) = (&self.form.permute(&self.form.shape), self.form.layout);
        let weight = parameters.weight.as_ref().map(Buffer::input).transpose()?;
        let bias = parameters.bias.as_ref().map(Buffer::input).transpose()?;
        let mut norm = match self.kind {
            Kind::Batch | Kind::Sparse => Norm::batch(shape, layout)?,
            Kind::Folded => {
                let missing = || bad_value("scale and offset", "both", "None");
                let (scale, offset) = weight.zip(bias).ok_or_else(missing)?;
                Norm::folded(shape, layout, scale, offset)?
            }
            Kind::Data { slot_dim: Some(slot_dim), .. } => {
                Norm::data(shape, layout)?.slots(slot_dim)?
            }
            Kind::Data { per_step, .. } => Norm::data(shape, layout)?.per_step(per_step),
            Kind::Group { groups } => Norm::group(shape, layout, groups)?,
            Kind::Instance => Norm::instance(shape, layout)?,
            Kind::Layer { axes, remove_mean } => Norm::layer(shape, axes)?.remove_mean(remove_mean),
        };
        norm = norm.eps(self.eps).activation(self.activation);
        if let Some(weight) = weight {
            norm = norm.weight(weight);
        }
        if let Some(bias) = bias {
            norm = norm.bias(bias);
        }
        if let Some(slopes) = &parameters.slopes {
            norm = norm.prelu(slopes.input()?);
        }
        if let Some((strength, seed)) = self.noise {
            norm = norm.noise(strength, seed);
        }
        if let Some(Held::Copied(offsets)) = &self.offsets {
            norm = norm.offsets(offsets)?;
        }
        if let Some((Held::Copied(values), shape)) = &self.mask {
            norm = norm.mask(values, shape)?;
        }
        Ok(norm)
    }
}

fn read_kind(call: &Call, x: &Array) -> Result<Kind> {
    let (name, size) = (call.get(Field::Kind), call.get(Field::Size));
    Ok(match name.extract::<&str>()? {
        "batch" => Kind::Batch,
        "sparse" => Kind::Sparse,
        "folded" => Kind::Folded,
        "data" => Kind::Data {
            slot_dim: (!size.is_none()).then(|| count("slot_dim", &size)).transpose()?,
            per_step: call.flag(Field::PerStep)?,
        },
        "group" => Kind::Group { groups: count("num_groups", &size)? },
        "instance" => Kind::Instance,
        name => Kind::Layer { axes: normalized_axes(&size, x)?, remove_mean: name == "layer" },
    })
}

fn normalized_axes(sizes: &Object, x: &Array) -> Result<usize> {
    let size = |size: Object| count("normalized_shape", &size);
    let sizes: Shape = if let Ok(tuple) = sizes.cast::<PyTuple>() {
        tuple.iter().map(size).collect::<Result<_>>()?
    } else if sizes.hasattr(pyo3::intern!(sizes.py(), "__len__"))? {
        sizes.try_iter()?.map(|item| size(item?)).collect::<Result<_>>()?
    } else {
        Shape::from_elem(size(sizes.clone())?, 1)
    };
    if sizes.is_empty() || !x.shape.iter().rev().take(sizes.len()).eq(sizes.iter().rev()) {
        let expected = format!("the last axes of the input's shape {:?}", x.shape);
        return Err(bad_value("normalized_shape", expected, format!("{sizes:?}")));
    }
    Ok(sizes.len())
}

fn channel_axis(call: &Call, kind: Kind, x: &Array) -> Result<usize> {
    let rank = x.shape.len();
    if rank < 2 || (kind == Kind::Sparse && rank > 2) {
        let expected = if kind == Kind::Sparse { "2 axes" } else { "at least 2 axes" };
        return Err(bad_value(x.name, expected, format!("the shape {:?}", x.shape)));
    }
    let given: Option<isize> =
        extract("channel_axis", "an integer", &call.get(Field::ChannelAxis))?;
    let given = given.unwrap_or(1);
    let axis = if given < 0 { rank.wrapping_add_signed(given) } else { given as usize };
    // Where statistics belong to a sample, the samples lie along the first axis.
    let lowest = usize::from(matches!(kind, Kind::Group { .. } | Kind::Instance));
    if !(lowest..rank).contains(&axis) {
        return Err(bad_value(
            "channel_axis",
            format!("an axis from {lowest} to {}", rank - 1),
            given,
        ));
    }
    Ok(axis)
}

fn read_activation(activation: &Object) -> Result<Activation> {
    if activation.is_none() {
        return Ok(Activation::Identity);
    }
    let (name, alpha, beta): (Object, f64, f64) = activation.extract()?;
    Ok(match name.extract::<&str>()? {
        "relu" => Activation::Relu,
        "leaky_relu" => Activation::LeakyRelu(alpha),
        "clamped_relu" => Activation::ClampedRelu(alpha),
        "prelu" => Activation::Prelu,
        "elu" => Activation::Elu(alpha),
        "sigmoid" => Activation::Sigmoid,
        "tanh" => Activation::Tanh,
        "hardsigmoid" => Activation::HardSigmoid { alpha, beta },
        "hardswish" => Activation::HardSwish,
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_tanh" => Activation::GeluTanh,
        other => other.parse()?,
    })
}

fn read_mask<'py>(
    host: &impl Host<'py>,
    mask: Array<'py>,
    form: &Arrangement,
    channel_axis: usize,
) -> Result<(Held<bool>, Shape)> {
    let mut full = form.shape.clone();
    full[channel_axis] = 1;
    let mut shape = Shape::from_elem(1, full.len().saturating_sub(mask.shape.len()));
    shape.extend_from_slice(&mask.shape);
    let fits = |(&size, &full)| size == full || size == 1;
    if shape.len() > full.len() || !shape.iter().zip(&full).all(fits) {
        let expected = format!("a shape that broadcasts to {full:?}");
        return Err(bad_value("mask", expected, format!("{:?}", mask.shape)));
    }
    // Arranging moves only the channel axis, whose size here is 1, so the values keep their order.
    let mask = Buffer::vector(host, mask)?;
    mask.require::<u8>()?;
    let copy = || Ok(mask.values::<u8>()?.iter().map(|&byte| byte != 0).collect());
    Ok((Held::of(&mask, copy)?, form.permute(&shape)))
}

fn read_offsets<'py>(host: &impl Host<'py>, offsets: Array<'py>) -> Result<Held<usize>> {
    if offsets.shape.len() != 1 {
        return Err(bad_value("offsets", "1 axis", format!("the shape {:?}", offsets.shape)));
    }
    let entry = |value: i64| {
        usize::try_from(value).map_err(|_| bad_value("offsets", "entries of at least 0", value))
    };
    let offsets = Buffer::vector(host, offsets)?;
    match offsets.array.scalar {
        Scalar::Int32 => Held::of(&offsets, || {
            offsets.values::<i32>()?.iter().map(|&value| entry(value.into())).collect()
        }),
        Scalar::Int64 => {
            Held::of(&offsets, || offsets.values::<i64>()?.iter().copied().map(entry).collect())
        }
        _ => Err(offsets.array.wrong_type("int32 or int64")),
    }
}
