//! Means and variances over the view `[samples, groups, channels in a group, positions]`.

use candle_core::{DType, Result, Tensor, Var};
use normkit::Spec;

use crate::call::Running;

/// Which values share a statistic.
pub enum Scope {
    Batch,
    Sample,
    /// The first axis holds rows, and `owners` the sample of each.
    Packed {
        owners: Tensor,
        samples: usize,
    },
}

impl Scope {
    fn sum(&self, values: &Tensor) -> Result<Tensor> {
        // On the CPU, candle adds the values up in sequence.
        if values.device().is_cpu() && values.dtype() != DType::F64 {
            return self.sum(&values.to_dtype(DType::F64)?)?.to_dtype(values.dtype());
        }
        let sums = values.sum_keepdim((2, 3))?;
        match self {
            Self::Batch => sums.sum_keepdim(0),
            Self::Sample => Ok(sums),
            Self::Packed { owners, samples } => {
                let shape = (*samples, sums.dim(1)?, 1, 1);
                Tensor::zeros(shape, sums.dtype(), sums.device())?.index_add(owners, &sums, 0)
            }
        }
    }

    /// A statistic in a shape that broadcasts against the values.
    fn spread(&self, statistic: &Tensor) -> Result<Tensor> {
        match self {
            Self::Packed { owners, .. } => statistic.index_select(owners, 0),
            _ => Ok(statistic.clone()),
        }
    }
}

/// Zeros wherever `live` is 0.
pub fn keep(values: Tensor, live: Option<&Tensor>) -> Result<Tensor> {
    match live {
        Some(live) => live.where_cond(&values, &values.zeros_like()?),
        None => Ok(values),
    }
}

/// An input's own statistics.
pub struct Measured {
    pub normalized: Tensor,
    count: Tensor,
    mean: Option<Tensor>,
    variance: Tensor,
}

impl Measured {
    /// `x` is already 0 where it is not live.
    pub fn of(mut x: Tensor, live: Option<&Tensor>, scope: &Scope, spec: &Spec) -> Result<Self> {
        let count = scope.sum(&match live {
            Some(live) => live.to_dtype(x.dtype())?,
            None => {
                let (samples, groups, channels, positions) = x.dims4()?;
                let ones = Tensor::ones((samples, groups, 1, 1), x.dtype(), x.device())?;
                (ones * (channels * positions) as f64)?
            }
        })?;
        let divisor = count.maximum(1.0)?;
        let average = |values: &Tensor| scope.sum(values)? / &divisor;
        let mut mean = None;
        if spec.remove_mean {
            // The second mean is what rounding left out of the first.
            let rough = average(&x.detach())?;
            x = keep(x.broadcast_sub(&scope.spread(&rough)?)?, live)?;
            let rest = average(&x)?;
            x = keep(x.broadcast_sub(&scope.spread(&rest)?)?, live)?;
            mean = Some((rough + rest.detach())?);
        }
        let variance = average(&x.sqr()?)?;
        // An empty group must not divide by 0, and a sum that overflowed must show as NaN.
        let floor = (count.eq(0.0)?.to_dtype(x.dtype())? + (variance.detach() * 0.0)?)?;
        let raised = if spec.eps_is_floor {
            variance.maximum(spec.eps * spec.eps)
        } else {
            &variance + spec.eps
        };
        let deviation = (raised? + floor)?.sqrt()?;
        let normalized = x.broadcast_div(&scope.spread(&deviation)?)?;
        Ok(Self { normalized, count, mean, variance: variance.detach() })
    }

    pub fn update(&self, running: &Running) -> Result<()> {
        let correction = (&self.count / (&self.count - 1.0)?.maximum(1.0)?)?;
        if let Some(mean) = &self.mean {
            self.blend(&running.mean, mean, 1.0, running.momentum)?;
        }
        self.blend(&running.variance, &(&self.variance * correction)?, 2.0, running.momentum)
    }

    /// Blends in the average over the samples that have at least the `fewest` values.
    fn blend(&self, running: &Var, statistic: &Tensor, fewest: f64, momentum: f64) -> Result<()> {
        let over_samples = |values: &Tensor| values.sum(0)?.flatten_all();
        let counts = self.count.ge(fewest)?.to_dtype(statistic.dtype())?;
        let batch = (over_samples(&(statistic * &counts)?)? / over_samples(&counts)?)?;
        let old = running.as_detached_tensor().to_dtype(batch.dtype())?;
        // No sample gives 0 / 0, so one test finds both that and statistics that are not finite.
        let probe = (&batch + over_samples(&self.variance)?)?;
        let usable = (probe * 0.0)?.eq(0.0)?;
        let mut new = ((&old * (1.0 - momentum))? + (batch * momentum)?)?;
        if running.dtype() == DType::F16 {
            let largest = normkit::f16::MAX.to_f64();
            new = new.clamp(-largest, largest)?;
        }
        running.set(&usable.where_cond(&new, &old)?.to_dtype(running.dtype())?)
    }
}
