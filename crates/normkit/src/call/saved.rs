//! What a forward pass leaves for its backward pass.

use std::any::Any;
use std::sync::Arc;

use super::{Checked, Operand, Plan, Source};
use crate::cpu::Signs;
use crate::math::Moments;
use crate::problem::{Activation, Axes, DType, Owner, Result, ensure};

/// The plan and the statistics of a forward pass and, after a residual and a ReLU, one bit an
/// element.
///
/// Reuse one value across steps and it allocates only once.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub(super) moments: Vec<Moments>,
    pub(super) signs: Signs,
    pub(super) record: Option<Record>,
    /// What a pass on a device keeps instead of moments and signs.
    pub(super) device: Option<Arc<Owner>>,
}

/// What later passes must have in common with the forward pass.
#[derive(Clone, Debug)]
pub(super) struct Record {
    pub plan: Plan,
    /// They differ from the plan's where offsets or a scale decide the samples.
    pub axes: Axes,
    pub dtype: DType,
    pub source: Source,
    /// A bit for each operand that it had.
    pub present: u64,
}

impl Record {
    #[inline]
    pub fn of(checked: &Checked) -> Self {
        let Checked { problem, source, operands, .. } = checked;
        let (plan, present) = (operands.plan.clone(), operands.present);
        Self { plan, axes: problem.view.axes, dtype: problem.dtype, source: *source, present }
    }
}

impl Saved {
    /// An empty value for a forward pass to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// The plan of the pass that filled it.
    pub fn plan(&self) -> Result<&Plan> {
        self.record().map(|record| &record.plan)
    }

    /// The statistics that the pass normalised by. A given variance reads as one value's square sum.
    pub fn moments(&self) -> &[Moments] {
        &self.moments
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.moments.capacity() * size_of::<Moments>() + self.signs.bytes()
    }

    /// Whether the residual's gradient equals the output's, so that no pass need write it.
    pub fn dresidual_is_dy(&self) -> bool {
        self.record.as_ref().is_some_and(|Record { plan, present, .. }| {
            let is_ragged =
                plan.spec.kind.slot_dim().is_some() || present & Operand::Mask.bit() != 0;
            plan.spec.activation == Activation::Identity && !is_ragged
        })
    }

    /// For a back end: makes this the record of its forward pass, with what it keeps of that.
    ///
    /// Only code that can name `T` can make or read one. So a back end whose `T` is private can
    /// trust that what [`kept`](Self::kept) returns belongs to the recorded pass.
    pub fn keep<T: Any + Send + Sync>(&mut self, checked: &Checked, kept: T) {
        let (record, device) = (Some(Record::of(checked)), Some(Arc::new(kept) as Arc<Owner>));
        *self = Self { record, device, ..Self::default() };
    }

    /// What a back end [kept](Self::keep), if that is a `T`.
    pub fn kept<T: Any>(&self) -> Option<&T> {
        self.device.as_ref()?.downcast_ref()
    }

    pub(super) fn record(&self) -> Result<&Record> {
        ensure!(self.record.is_some(), "saved", "the record of a forward pass", "an empty one");
        Ok(self.record.as_ref().expect("checked above"))
    }
}
