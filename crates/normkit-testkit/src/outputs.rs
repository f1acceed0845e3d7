//! Everything that a case writes.

use normkit::{DType, Result};

use crate::geometry::Geometry;
use crate::{Case, Inputs, Placement, Statistics, Tensor};

/// One of the results of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    /// The output.
    Y,
    /// The input's gradient.
    Dx,
    /// The residual's gradient.
    Dresidual,
    /// The weight's gradient.
    Dweight,
    /// The bias's gradient.
    Dbias,
    /// The gradient of PReLU's slopes.
    Dslopes,
    /// The running mean after the call.
    RunningMean,
    /// The running variance after the call.
    RunningVar,
    /// The sum that is normalised.
    Total,
    /// The scale's gradient.
    Dscale,
    /// The shift's gradient.
    Dshift,
    /// The gate's gradient.
    Dgate,
    /// The branch's gradient.
    Dbranch,
    /// DataNorm's increment, as three rows: to the size, the sum and the square sum.
    Increment,
}

impl Quantity {
    /// Every quantity.
    pub const ALL: [Self; 14] = [
        Self::Y,
        Self::Dx,
        Self::Dresidual,
        Self::Dweight,
        Self::Dbias,
        Self::Dslopes,
        Self::RunningMean,
        Self::RunningVar,
        Self::Total,
        Self::Dscale,
        Self::Dshift,
        Self::Dgate,
        Self::Dbranch,
        Self::Increment,
    ];

    /// The gradients of [`Case::modulations`].
    pub const MODULATIONS: [Self; 3] = [Self::Dscale, Self::Dshift, Self::Dgate];
}

/// The buffers that a back end must fill: one for each [`Quantity`] that the case asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Outputs {
    /// The output. For a case in place it starts as a copy of the input.
    pub y: Tensor,
    /// The input's gradient.
    pub dx: Option<Tensor>,
    /// The residual's gradient.
    pub dresidual: Option<Tensor>,
    /// The weight's gradient.
    pub dweight: Option<Tensor>,
    /// The bias's gradient.
    pub dbias: Option<Tensor>,
    /// The gradient of PReLU's slopes.
    pub dslopes: Option<Tensor>,
    /// The sum that is normalised.
    pub total: Option<Tensor>,
    /// The gradients of the scale, the shift and the gate.
    pub dmodulations: [Option<Tensor>; 3],
    /// The branch's gradient.
    pub dbranch: Option<Tensor>,
    /// The running mean and variance, which start as copies of the inputs'.
    pub running: Option<[Tensor; 2]>,
    /// DataNorm's increment.
    pub increment: Option<Tensor>,
    /// With noise, the back end's draws as two rows: the shift and the gain of each channel's `xh`.
    pub noise: Option<Tensor>,
}

impl Outputs {
    /// The buffers as they are before the call.
    pub fn blank(case: &Case, inputs: &Inputs) -> Result<Self> {
        let (at, wanted, count) = (case.placements, case.gradients, Geometry::of(case).parameters);
        let vector_at = Placement { start: at.vectors, gap: None };
        let blank = |dtype, size, at| Tensor::new(dtype, size, at, Tensor::OUTPUT_GUARD);
        let tensor = |at| blank(case.dtype, inputs.x.size(), at);
        let vector = |size| blank(case.parameter_dtype, size, vector_at);
        let table = |rows| blank(DType::F64, [rows, count], Placement::default());
        let slopes = inputs.slopes.as_ref().filter(|_| wanted.dslopes);
        let dresidual = wanted.dresidual && case.residual.is_some();
        let [dscale, dshift, dgate] = [0, 1, 2].map(|index| {
            let of = case.modulations[index].as_ref().filter(|_| wanted.dmodulations[index])?;
            Some(blank(of.dtype, Geometry::of(case).size_of(of.sharing), of.placement))
        });
        let has_branch = case.branch.is_some();
        Ok(Self {
            total: has_branch.then(|| tensor(at.total)).transpose()?,
            dmodulations: [dscale.transpose()?, dshift.transpose()?, dgate.transpose()?],
            dbranch: (has_branch && wanted.dbranch).then(|| tensor(at.branch)).transpose()?,
            y: if case.in_place { inputs.x.copy_to(at.y)? } else { tensor(at.y)? },
            dx: wanted.dx.then(|| tensor(at.dx)).transpose()?,
            dresidual: dresidual.then(|| tensor(at.dresidual)).transpose()?,
            dweight: wanted.dweight.then(|| vector([1, count])).transpose()?,
            dbias: wanted.dbias.then(|| vector([1, count])).transpose()?,
            dslopes: slopes.map(|slopes| vector(slopes.size())).transpose()?,
            running: match (case.statistics, &inputs.running) {
                (Statistics::Tracked(..), Some([mean, variance])) => {
                    Some([mean.copy_to(vector_at)?, variance.copy_to(vector_at)?])
                }
                _ => None,
            },
            increment: case.increment.then(|| table(3)).transpose()?,
            noise: (case.noise > 0.0).then(|| table(2)).transpose()?,
        })
    }

    /// The buffer of a quantity, if the case asks for it.
    #[inline]
    pub fn get(&self, quantity: Quantity) -> Option<&Tensor> {
        match quantity {
            Quantity::Y => Some(&self.y),
            Quantity::Dx => self.dx.as_ref(),
            Quantity::Dresidual => self.dresidual.as_ref(),
            Quantity::Dweight => self.dweight.as_ref(),
            Quantity::Dbias => self.dbias.as_ref(),
            Quantity::Dslopes => self.dslopes.as_ref(),
            Quantity::RunningMean => self.running.as_ref().map(|[mean, _]| mean),
            Quantity::RunningVar => self.running.as_ref().map(|[_, variance]| variance),
            Quantity::Total => self.total.as_ref(),
            Quantity::Dscale => self.dmodulations[0].as_ref(),
            Quantity::Dshift => self.dmodulations[1].as_ref(),
            Quantity::Dgate => self.dmodulations[2].as_ref(),
            Quantity::Dbranch => self.dbranch.as_ref(),
            Quantity::Increment => self.increment.as_ref(),
        }
    }

    /// The same buffer, to be written.
    pub fn get_mut(&mut self, quantity: Quantity) -> Option<&mut Tensor> {
        match quantity {
            Quantity::Y => Some(&mut self.y),
            Quantity::Dx => self.dx.as_mut(),
            Quantity::Dresidual => self.dresidual.as_mut(),
            Quantity::Dweight => self.dweight.as_mut(),
            Quantity::Dbias => self.dbias.as_mut(),
            Quantity::Dslopes => self.dslopes.as_mut(),
            Quantity::RunningMean => self.running.as_mut().map(|[mean, _]| mean),
            Quantity::RunningVar => self.running.as_mut().map(|[_, variance]| variance),
            Quantity::Total => self.total.as_mut(),
            Quantity::Dscale => self.dmodulations[0].as_mut(),
            Quantity::Dshift => self.dmodulations[1].as_mut(),
            Quantity::Dgate => self.dmodulations[2].as_mut(),
            Quantity::Dbranch => self.dbranch.as_mut(),
            Quantity::Increment => self.increment.as_mut(),
        }
    }
}
