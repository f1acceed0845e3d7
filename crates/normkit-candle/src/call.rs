//! One forward pass: its tensors, and the checks that only candle needs.

use candle_core::{DType, Result, Tensor, Var};
use candle_nn::{Init, VarBuilder};
use normkit::backend::{ExtrasOf, Stored};
use normkit::{Estimator, Kind, Layout, Momentum, Norm, Operand, Plan, Summary, Update};
use smallvec::SmallVec;

use crate::error::{IntoCandle, require};
use crate::recipe::Recipe;

/// What a layer's `forward_with` takes beside its input.
///
/// A mask leaves out the positions where it is 0. It has the input's shape, with the channel axis
/// left out or of size 1. It, a scale, a shift and a gate may broadcast.
pub type Extras<'a> = ExtrasOf<'a, &'a Tensor, &'a Tensor, &'a Tensor>;

/// Running statistics, which share their storage with the `VarMap` that they came from.
#[derive(Clone, Debug)]
pub struct Running {
    pub mean: Var,
    pub variance: Var,
    /// The weight of a new batch.
    pub momentum: f64,
}

impl Running {
    pub fn new(mean: &Tensor, variance: &Tensor, momentum: f64) -> Result<Self> {
        Ok(Self { mean: Var::from_tensor(mean)?, variance: Var::from_tensor(variance)?, momentum })
    }

    pub fn load(features: usize, names: [&str; 2], momentum: f64, vb: &VarBuilder) -> Result<Self> {
        let mean = vb.get_with_hints(features, names[0], Init::Const(0.0))?;
        Self::new(&mean, &vb.get_with_hints(features, names[1], Init::Const(1.0))?, momentum)
    }

    pub fn statistics(&self, train: bool) -> Statistics<'_> {
        if train { Statistics::Tracked(self) } else { Statistics::Given(self) }
    }
}

/// What a call normalises by.
pub enum Statistics<'a> {
    Own,
    /// The input's own, which also update the running ones.
    Tracked(&'a Running),
    Given(&'a Running),
    /// DataNorm's summary, and where to put the batch's increment.
    Summary(&'a Summary, Option<&'a mut Summary>),
}

/// Tensors by the names that they have in a pass.
pub type Named<T> = SmallVec<[(Operand, T); 6]>;

pub struct Call<'a> {
    pub plan: Plan,
    pub x: &'a Tensor,
    /// The input and all that both passes read, but for the offsets.
    pub inputs: Named<&'a Tensor>,
    pub offsets: Option<&'a [usize]>,
    pub statistics: Statistics<'a>,
}

/// The type of a tensor that the engine can take. A mask's bytes are booleans.
#[inline]
pub fn stored(operand: Operand, dtype: DType) -> Result<Stored> {
    use normkit::DType::{BF16, F16, F32, F64};
    let stored = match dtype {
        DType::F32 => Stored::Float(F32),
        DType::F64 => Stored::Float(F64),
        DType::F16 => Stored::Float(F16),
        DType::BF16 => Stored::Float(BF16),
        DType::U8 => Stored::Bool,
        _ => Stored::Int64,
    };
    require!(operand.takes(stored), operand.name(), "F32, F64, F16 or BF16", "{dtype:?}");
    Ok(stored)
}

#[inline]
pub fn strides(tensor: &Tensor) -> SmallVec<[isize; 6]> {
    tensor.stride().iter().map(|&step| step as isize).collect()
}

impl<'a> Call<'a> {
    /// A call with the recipe's parameters, to which other inputs can be added.
    #[inline]
    pub fn new(
        recipe: &'a Recipe,
        x: &'a Tensor,
        offsets: Option<&'a [usize]>,
        statistics: Statistics<'a>,
    ) -> Result<Self> {
        let (mut spec, shape, features) = (recipe.spec, x.dims(), recipe.features);
        spec.activation = recipe.fusion.activation;
        stored(Operand::X, x.dtype())?;
        recipe.fusion.check(x)?;
        let has_positions = !spec.kind.is_per_sample() || offsets.is_some() || shape.len() >= 3;
        require!(has_positions, "x", "at least 3 axes", "the shape {shape:?}");
        let plan = Plan::new(spec, shape, &strides(x)).candle()?;
        let axis = plan.channel_axis();
        require!(
            shape[axis] == features,
            "x",
            "{features} features on axis {axis}",
            "the shape {shape:?}"
        );
        if let Some(offsets) = offsets {
            // Another device could not refuse bad ones.
            Norm::instance(shape, Layout::ChannelsLast)
                .and_then(|norm| norm.offsets(offsets))
                .map(drop)
                .candle()?;
        }

        let mut call = Self { plan, x, inputs: Named::new(), offsets, statistics };
        call.inputs.push((Operand::X, x));
        for (operand, vector) in [
            (Operand::Weight, &recipe.weight),
            (Operand::Bias, &recipe.bias),
            (Operand::Slopes, &recipe.fusion.slopes),
        ] {
            if let Some(vector) = vector {
                call.check_vector(operand, vector)?;
                call.inputs.push((operand, vector));
            }
        }
        match call.statistics {
            Statistics::Own => {}
            Statistics::Tracked(running) | Statistics::Given(running) => {
                call.check_vector(Operand::RunningMean, &running.mean)?;
                call.check_vector(Operand::RunningVar, &running.variance)?;
            }
            Statistics::Summary(summary, _) => summary.check(features).candle()?,
        }
        Ok(call)
    }

    #[inline]
    pub fn add(&mut self, operand: Operand, tensor: Option<&'a Tensor>) -> Result<()> {
        if let Some(tensor) = tensor {
            self.check_device(operand, tensor)?;
            self.inputs.push((operand, tensor));
        }
        Ok(())
    }

    pub fn get(&self, operand: Operand) -> Option<&'a Tensor> {
        self.inputs.iter().find(|(at, _)| *at == operand).map(|&(_, tensor)| tensor)
    }

    pub fn features(&self) -> usize {
        self.x.dims()[self.plan.channel_axis()]
    }

    pub fn has_rows(&self) -> bool {
        matches!(self.plan.spec().kind, Kind::Layer { .. } | Kind::Channel)
    }

    pub fn has_gradients(&self) -> bool {
        self.inputs.iter().any(|(_, tensor)| tensor.track_op())
    }

    pub fn update(&self) -> Update {
        match self.statistics {
            Statistics::Tracked(running) => {
                Update::Running(Momentum::New(running.momentum), Estimator::Unbiased)
            }
            _ => Update::Nothing,
        }
    }

    /// candle-nn is stricter than the engine about a parameter's type and shape.
    #[inline]
    fn check_vector(&self, operand: Operand, vector: &Tensor) -> Result<()> {
        self.check_device(operand, vector)?;
        let (name, dtype, found) = (operand.name(), self.x.dtype(), vector.dtype());
        require!(
            found == dtype || (found == DType::F32 && dtype != DType::F64),
            name,
            "the type of x, {dtype:?}, or F32 beside a half type",
            "{found:?}"
        );
        let (features, shape) = (self.features(), vector.dims());
        let shared = operand == Operand::Slopes && vector.elem_count() == 1;
        require!(
            matches!(*shape, [len] if len == features) || shared,
            name,
            "the shape [{features}]",
            "{shape:?}"
        );
        Ok(())
    }

    #[inline]
    fn check_device(&self, operand: Operand, tensor: &Tensor) -> Result<()> {
        let (device, found) = (self.x.device(), tensor.device());
        require!(
            found.same_device(device),
            operand.name(),
            "the device of x, {device:?}",
            "{found:?}"
        );
        Ok(())
    }
}
