//! The layout that PyTorch gives a norm's output. Later code may depend on it, through `view`,
//! through the format that a convolution chooses, or through dropout's draws.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::kind::Kind;
use super::sketch::Sketch;
use crate::array::Object;
use crate::error::Result;
use crate::lookup::intern;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Contiguous,
    ChannelsLast,
}

pub fn has_formats(x: &Sketch) -> bool {
    matches!(x.shape.len(), 4 | 5)
}

/// Whether its shape lies alike in both formats.
pub fn is_ambiguous(x: &Sketch) -> bool {
    has_formats(x) && (x.shape[1] == 1 || x.shape[2..].iter().all(|&size| size == 1))
}

/// Whether the strides of its axes of size 1 decide which format arithmetic gives its results.
pub fn is_misleading(x: &Sketch) -> bool {
    let is_last = || x.has_channels_last_strides() && !is_ambiguous(x);
    has_formats(x) && x.is_channels_last() && !x.has_contiguous_strides() && !is_last()
}

/// `None` where the output follows x's own order of axes.
pub fn of_output(x: &Sketch, kind: Kind) -> Option<Format> {
    let seems_last = has_formats(x) && x.is_ordered_channels_last();
    let is_last = match kind {
        Kind::Batch if x.is_contiguous() => false,
        Kind::Batch => seems_last || (has_formats(x) && x.is_channels_last()),
        Kind::Group => seems_last && x.is_on_cpu(),
        Kind::Rms if (seems_last || !x.is_on_cpu()) && !x.is_contiguous() => return None,
        Kind::Instance | Kind::Layer | Kind::Rms => false,
    };
    Some(if is_last { Format::ChannelsLast } else { Format::Contiguous })
}

/// x, or a copy of it in this format.
pub fn convert<'py>(x: &Object<'py>, sketch: &Sketch, format: Format) -> Result<Object<'py>> {
    let (py, rank) = (x.py(), sketch.shape.len());
    // PyTorch reads a format from the strides of axes of size 1 too.
    let (is_ready, name) = match (format, rank) {
        (Format::ChannelsLast, 4) => (sketch.has_channels_last_strides(), "channels_last"),
        (Format::ChannelsLast, _) => (sketch.has_channels_last_strides(), "channels_last_3d"),
        (Format::Contiguous, 4 | 5) => (sketch.has_contiguous_strides(), "contiguous_format"),
        (Format::Contiguous, _) => (sketch.is_contiguous(), "contiguous_format"),
    };
    if is_ready {
        return Ok(x.clone());
    }
    let format = [("memory_format", py.import("torch")?.getattr(name)?)].into_py_dict(py)?;
    Ok(x.call_method(intern!(py, "clone"), (), Some(&format))?)
}

/// [`is_misleading`], for a tensor.
#[pyfunction]
pub fn misleads(x: &Object) -> Result<bool> {
    Ok(Sketch::of(x)?.is_some_and(|x| is_misleading(&x)))
}

/// x in the layout of the output of PyTorch's norm, if it is a tensor that the engine can take.
#[pyfunction]
pub fn prepare<'py>(x: Object<'py>, kind: Kind) -> Result<Object<'py>> {
    let Some(sketch) = Sketch::of(&x)? else { return Ok(x) };
    of_output(&sketch, kind).map_or(Ok(x.clone()), |format| convert(&x, &sketch, format))
}
