//! The buffers of one pass, by name.

use std::cell::OnceCell;

use super::operand::{RUNNING, SUMMARY};
use super::{Operand, Plan};
use crate::math::{Estimator, Moments, Momentum, Summary};
use crate::problem::{Input, Output, Result};

/// What a forward pass does to the state among its operands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Update {
    /// It normalises by the running statistics or the summary, if there are any.
    #[default]
    Nothing,
    /// It normalises by the input's own statistics, and blends them into any running ones.
    Running(Momentum, Estimator),
    /// It normalises by DataNorm's summary, which then absorbs the batch with this decay.
    Summary(f64),
}

/// The named buffers of one pass over a [`Plan`], on any device.
///
/// [`Norm`](crate::Norm) and its builders fill one in. An adapter for a framework's tensors
/// [binds](Self::bind) each of them.
///
/// ```
/// use normkit::{Engine, Kind, Operand, Operands, Plan, Spec};
///
/// let mut spec = Spec::new(Kind::Layer { axes: 1 });
/// spec.eps = 0.0;
/// let (plan, mut y) = (Plan::new(spec, &[1, 2], &[2, 1])?, [0.0f32; 2]);
/// let mut operands = Operands::new(&plan);
/// operands.read(Operand::X, &[1.0f32, 3.0]).write(Operand::Y, &mut y);
/// operands.forward(&mut Engine::new(), None)?;
/// assert_eq!(y, [-1.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Debug)]
pub struct Operands<'a> {
    /// What the pass does to the state. Set it before binding that.
    pub update: Update,
    pub(super) plan: &'a Plan,
    pub(super) slots: [Option<Input<'a>>; Operand::ALL.len()],
    /// A bit for each slot that is filled, and for each that may be written.
    pub(super) present: u64,
    pub(super) writable: u64,
    /// The CPU's forms of [`Operand::Moments`] and [`Operand::Increment`].
    pub(crate) measured: Option<&'a [Moments]>,
    pub(crate) increment: Option<&'a mut Summary>,
    /// For a mask or offsets whose memory the CPU engine cannot take as it is.
    pub(super) mask_copy: OnceCell<Vec<bool>>,
    pub(super) offsets_copy: OnceCell<Vec<usize>>,
}

impl<'a> Operands<'a> {
    /// No buffers yet.
    #[inline]
    pub fn new(plan: &'a Plan) -> Self {
        Self {
            update: Update::Nothing,
            plan,
            slots: [const { None }; Operand::ALL.len()],
            present: 0,
            writable: 0,
            measured: None,
            increment: None,
            mask_copy: OnceCell::new(),
            offsets_copy: OnceCell::new(),
        }
    }

    /// The plan that they are for.
    pub fn plan(&self) -> &'a Plan {
        self.plan
    }

    /// Names values to read, which are in memory order.
    #[inline]
    pub fn read(&mut self, operand: Operand, values: impl Into<Input<'a>>) -> &mut Self {
        self.put(operand, values.into(), false)
    }

    #[inline]
    pub(super) fn put(&mut self, operand: Operand, values: Input<'a>, writable: bool) -> &mut Self {
        match operand {
            Operand::Mask => drop(self.mask_copy.take()),
            Operand::Offsets => drop(self.offsets_copy.take()),
            _ => {}
        }
        self.slots[operand as usize] = Some(values);
        self.present |= operand.bit();
        self.writable = self.writable & !operand.bit() | if writable { operand.bit() } else { 0 };
        self
    }

    /// Names those of a run of operands that are there.
    #[inline]
    pub(crate) fn read_from(&mut self, first: Operand, inputs: &[Option<Input<'a>>]) {
        for (&operand, values) in Operand::ALL[first as usize..].iter().zip(inputs) {
            if let Some(values) = values {
                self.read(operand, *values);
            }
        }
    }

    /// Names a mask, a scale, a shift or a gate, with its shape in memory order: that of x, with 1
    /// wherever it broadcasts.
    pub fn read_broadcast(
        &mut self,
        operand: Operand,
        values: impl Into<Input<'a>>,
        shape: &[usize],
    ) -> Result<&mut Self> {
        Ok(self.read(operand, self.plan.broadcast(operand, values.into(), shape)?))
    }

    /// Names values to write.
    #[inline]
    pub fn write(&mut self, operand: Operand, values: impl Into<Output<'a>>) -> &mut Self {
        self.put(operand, values.into().memory, true)
    }

    /// Whether a pass writes this operand.
    #[inline]
    pub fn writes(&self, operand: Operand) -> bool {
        self.written() & operand.bit() != 0
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        let outputs = !(Operand::Increment.bit() - 1);
        outputs
            | match self.update {
                Update::Nothing => 0,
                Update::Running(..) => RUNNING,
                Update::Summary(_) => SUMMARY,
            }
    }

    /// An operand, if it was named. No pass can write it while it is held:
    ///
    /// ```compile_fail,E0502
    /// # use normkit::{Engine, Operand, Operands};
    /// fn race(mut operands: Operands) {
    ///     let y = operands.get(Operand::Y);
    ///     operands.forward(&mut Engine::new(), None);
    ///     drop(y);
    /// }
    /// ```
    #[inline]
    pub fn get(&self, operand: Operand) -> Option<Input<'_>> {
        self.slots[operand as usize]
    }

    #[inline]
    pub(super) fn has(&self, operand: Operand) -> bool {
        self.present & operand.bit() != 0
    }
}
