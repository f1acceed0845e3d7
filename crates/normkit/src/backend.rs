//! What a back end for another device needs: calls that have passed the same checks as the CPU's.
//!
//! Users of such a back end need only [`Extras`]. Its tensors convert into [`Input`] and [`Output`],
//! which the CPU engine then refuses. [`check_forward`] and its siblings turn a call on them into
//! plain data, and touch none of the memory.

use std::any::Any;
use std::sync::Arc;

use crate::cpu::Real;
pub use crate::math::Counting;
pub use crate::ops::device::{
    Record, check_absorb, check_backward, check_forward, check_statistics,
};
pub use crate::problem::{Axes, Strides};
use crate::problem::{Result, Shape, ensure};
use crate::{Activation, DType, Estimator, Input, Output, Saved};

/// Whatever a back end recognises its own memory by.
pub type Owner = dyn Any + Send + Sync;

/// The type of the values in a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// A type that tensors have.
    Float(DType),
    /// One byte each, which is true unless 0.
    Bool,
    /// `i32`.
    Int32,
    /// `i64`.
    Int64,
}

impl Stored {
    /// Bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Bool => 1,
            Self::Int32 => 4,
            Self::Int64 => 8,
        }
    }
}

/// Values in a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    pub(crate) name: &'static str,
    owner: &'a Owner,
    address: usize,
    len: usize,
    stored: Stored,
    row_stride: Option<usize>,
}

impl<'a> Region<'a> {
    /// Describes `len` values from `address` on, in bytes as the back end counts them.
    ///
    /// # Safety
    ///
    /// They must be aligned, and valid for the back end that recognises `owner`.
    pub unsafe fn new(owner: &'a Owner, address: usize, len: usize, stored: Stored) -> Self {
        Self { name: "", owner, address, len, stored, row_stride: None }
    }

    /// Takes the region out of an input, which then passes the checks meant for host memory.
    pub(crate) fn claim(name: &'static str, input: &mut Input<'a>) -> Result<Self> {
        let owner = input.owner.take();
        ensure!(owner.is_some(), name, "a GPU's memory", "the CPU's");
        Ok(Self {
            name,
            owner: owner.expect("checked above"),
            address: input.start().addr(),
            len: input.len(),
            stored: Stored::Float(input.dtype()),
            row_stride: input.row_stride,
        })
    }

    /// The values as a call reads them, if they are floating-point ones.
    pub fn input(self) -> Option<Input<'a>> {
        // SAFETY: only an `Input` is handed out.
        unsafe { self.output() }.map(|output| output.memory)
    }

    /// The values as a call writes them, likewise.
    ///
    /// # Safety
    ///
    /// They must be writable, and nothing else may use them during `'a`.
    pub unsafe fn output(self) -> Option<Output<'a>> {
        let Stored::Float(dtype) = self.stored else { return None };
        let start = std::ptr::without_provenance_mut(self.address);
        // SAFETY: the CPU engine refuses memory that has an owner, so it never follows `start`.
        let mut output = unsafe { Output::from_raw_parts(start, self.len, dtype) };
        output.memory.owner = Some(self.owner);
        Some(output)
    }

    /// The argument that it was passed as.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whose memory it is.
    pub fn owner(&self) -> &'a Owner {
        self.owner
    }

    /// Where it starts. Without values, that means nothing.
    pub fn address(&self) -> usize {
        self.address
    }

    /// How many values it spans.
    pub fn span(&self) -> usize {
        self.len
    }

    /// Their type.
    pub fn stored(&self) -> Stored {
        self.stored
    }

    /// The distance between a tensor's rows, if one was given.
    pub fn row_stride(&self) -> Option<usize> {
        self.row_stride
    }
}

/// The arguments that the CPU interface takes as slices, for a call whose memory is on a device.
/// A backward pass reads only the mask and the offsets.
#[derive(Debug, Default)]
pub struct Extras<'a> {
    /// Booleans and their shape, as for [`Norm::mask`](crate::Norm::mask).
    pub mask: Option<(Region<'a>, &'a [usize])>,
    /// Integers, as for [`Norm::offsets`](crate::Norm::offsets). Their values cannot be checked:
    /// bad ones give meaningless results, but no access out of bounds.
    pub offsets: Option<Region<'a>>,
    /// DataNorm's summary.
    pub summary: Option<DeviceSummary<'a>>,
    /// Receives DataNorm's increment: three rows of `f64`, in the summary's order.
    pub increment: Option<Output<'a>>,
    /// Moments to normalise by, laid out as [`check_statistics`] says.
    pub measured: Option<Input<'a>>,
    /// One `i64` that counts the batches that running statistics have seen, but for empty ones.
    /// Cumulative momentum reads it instead of its own `batches_seen`.
    pub counter: Option<Region<'a>>,
}

/// DataNorm's `batch_size`, `batch_sum` and `batch_square_sum`, in `f64`.
#[derive(Debug)]
pub enum DeviceSummary<'a> {
    /// A summary that the pass only reads.
    Fixed([Input<'a>; 3]),
    /// One that then absorbs the batch, with this decay.
    Absorbing([Output<'a>; 3], f64),
}

/// What every pass knows. The settings are those of [`Norm`](crate::Norm).
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the builders of `Norm`")]
pub struct Problem<'a> {
    pub axes: Axes,
    /// The rows that a row stride separates, and the values in each.
    pub matrix: [usize; 2],
    /// Whether statistics belong to a sample, even if there is only one.
    pub per_sample: bool,
    pub dtype: DType,
    pub eps: f64,
    pub remove_mean: bool,
    pub unbiased: bool,
    pub activation: Activation,
    /// The strength and the seed.
    pub noise: Option<(f64, u64)>,
    pub slot_dim: Option<usize>,
    /// With the sizes and strides of the axes that number the positions, outermost first.
    pub mask: Option<(Region<'a>, Shape, Shape)>,
    pub offsets: Option<Region<'a>>,
    pub x: Region<'a>,
    pub residual: Option<Region<'a>>,
    pub weight: Option<Region<'a>>,
    pub bias: Option<Region<'a>>,
    pub slopes: Option<Region<'a>>,
}

/// What a forward pass normalises by.
#[derive(Clone, Copy, Debug)]
pub enum Normalizer<'a> {
    /// The input's own statistics.
    Own,
    /// Moments that were measured before.
    Measured(Region<'a>),
    /// A mean and a variance for each channel.
    Given([Region<'a>; 2]),
    /// DataNorm's summary.
    Summary(Summarizing<'a>),
    /// Nothing: the folded form.
    Nothing,
}

/// DataNorm's summary, and what becomes of the batch.
#[derive(Clone, Copy, Debug)]
pub struct Summarizing<'a> {
    /// The size, the sum and the square sum.
    pub parts: [Region<'a>; 3],
    /// Set if the summary absorbs the batch.
    pub decay: Option<f64>,
    /// Where the increment goes.
    pub increment: Option<Region<'a>>,
    /// How the batch counts.
    pub counting: Counting,
    /// What the increment's spread gains.
    pub eps: f64,
}

/// Running statistics to update.
#[derive(Clone, Copy, Debug)]
pub struct Tracking<'a> {
    /// The mean and the variance.
    pub running: [Region<'a>; 2],
    /// The weights of the running value and of the batch's; none if the counter decides them.
    pub weights: Option<(f64, f64)>,
    /// Which variance is tracked.
    pub estimator: Estimator,
    /// The count of batches.
    pub counter: Option<Region<'a>>,
}

/// A checked forward pass.
#[derive(Debug)]
pub struct CheckedForward<'a> {
    /// The norm and its inputs.
    pub problem: Problem<'a>,
    /// The output, which may be the input's own memory.
    pub y: Region<'a>,
    /// What it normalises by.
    pub normalizer: Normalizer<'a>,
    /// The running statistics that it updates.
    pub tracking: Option<Tracking<'a>>,
    /// Set if a backward pass will follow.
    pub record: Option<Record<'a>>,
    /// Whether that pass needs to know which side of the activation's kink each value was on.
    pub keeps_signs: bool,
}

/// A checked backward pass.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields repeat the builders of `Backward`")]
pub struct CheckedBackward<'a> {
    pub problem: Problem<'a>,
    /// What the forward pass gave to [`Record::keep`].
    pub kept: &'a Arc<Owner>,
    /// Whether the statistics are constants, which no gradient flows through.
    pub frozen: bool,
    pub dy: Region<'a>,
    pub dx: Option<Region<'a>>,
    pub dresidual: Option<Region<'a>>,
    pub dweight: Option<Region<'a>>,
    pub dbias: Option<Region<'a>>,
    pub dslopes: Option<Region<'a>>,
}

/// What a pass on a device left in `saved`.
pub fn kept(saved: &Saved) -> Option<&Owner> {
    saved.device.as_deref()
}

/// The `rate` and the polynomial `P`, highest power first, for arithmetic in `f64` or in `f32`. The
/// normal distribution's tail beyond `a` is `exp(-a^2 / 2) * u * P(u)` at `u = 1 / (1 + rate * a)`.
pub fn normal_tail(double: bool) -> (f64, &'static [f64]) {
    if double { (f64::TAIL_RATE, f64::TAIL) } else { (f32::TAIL_RATE, f32::TAIL) }
}
