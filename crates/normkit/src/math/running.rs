//! Running statistics, and the conventions that systems keep them by.

use super::Moments;
use crate::problem::{Output, Result, ensure};

/// How a batch's statistic enters the running one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Momentum {
    /// `running = (1 - m) * running + m * batch`.
    New(f64),
    /// `running = m * running + (1 - m) * batch`.
    Old(f64),
    /// The plain average of all batches. One whose statistics are not finite in some channel is
    /// left out in all. A [`Layer`](crate::Layer) counts the batches itself.
    Cumulative {
        /// The batches averaged before this one, unless the call has a counter.
        batches_seen: u64,
    },
}

impl Momentum {
    /// Checks that it is from 0 to 1, as every call does.
    pub fn check(self) -> Result<()> {
        if let Self::New(momentum) | Self::Old(momentum) = self {
            ensure!((0.0..=1.0).contains(&momentum), "momentum", "0 to 1", "{momentum}");
        }
        Ok(())
    }

    /// The weights of the running value and of the batch's.
    pub fn weights(self) -> (f64, f64) {
        let new = match self {
            Self::Old(old) => return (old, 1.0 - old),
            Self::New(new) => new,
            Self::Cumulative { batches_seen } => 1.0 / (batches_seen as f64 + 1.0),
        };
        (1.0 - new, new)
    }
}

/// What a square sum is divided by to give a variance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Estimator {
    /// The count.
    Biased,
    /// One less than the count.
    Unbiased,
}

/// The BatchNorm conventions and defaults of one system.
///
/// ```
/// use normkit::{BatchNorm, Momentum, Preset};
///
/// let slow_keras = Preset { momentum: Momentum::Old(0.999), ..Preset::KERAS };
/// let layer = BatchNorm::<f32>::new(64)?.with_preset(slow_keras);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    /// Added to the variance under the square root.
    pub eps: f64,
    /// How a batch enters the running statistics.
    pub momentum: Momentum,
    /// Which variance enters the running variance.
    pub running_variance: Estimator,
}

impl Preset {
    /// `torch.nn.BatchNorm2d`.
    pub const PYTORCH: Self = Self::of(1e-5, Momentum::New(0.1), Estimator::Unbiased);
    /// `candle_nn::BatchNorm`.
    pub const CANDLE: Self = Self::PYTORCH;
    /// SparseConvNet for Lua Torch.
    pub const SPARSECONVNET_LUA: Self = Self::of(1e-5, Momentum::Old(0.9), Estimator::Unbiased);
    /// SparseConvNet for PyTorch.
    pub const SPARSECONVNET_PYTORCH: Self =
        Self::of(1e-4, Momentum::Old(0.99), Estimator::Unbiased);
    /// ONNX's `BatchNormalization`.
    pub const ONNX: Self = Self::of(1e-5, Momentum::Old(0.9), Estimator::Biased);
    /// Keras's `BatchNormalization`.
    pub const KERAS: Self = Self::of(1e-3, Momentum::Old(0.99), Estimator::Biased);

    const fn of(eps: f64, momentum: Momentum, running_variance: Estimator) -> Self {
        Self { eps, momentum, running_variance }
    }
}

/// Running statistics that a call is to update.
#[derive(Debug)]
pub(crate) struct Running<'a> {
    pub mean: Output<'a>,
    pub variance: Output<'a>,
    pub momentum: Momentum,
    pub estimator: Estimator,
}

impl Running<'_> {
    /// `moments` is `[samples, channels]`; a channel takes the average over its samples. Returns
    /// whether the batch counts: an empty one must not dilute a cumulative average.
    #[inline(always)]
    pub fn update(&mut self, moments: &[Moments], remove_mean: bool) -> bool {
        // All channels share one count, so they must skip the same batches.
        let cumulative = matches!(self.momentum, Momentum::Cumulative { .. });
        if cumulative && !moments.iter().all(Moments::is_finite) {
            return false;
        }
        let (weights, estimator) = (self.momentum.weights(), self.estimator);
        if remove_mean {
            blend(&mut self.mean, weights, moments, 1.0, Moments::mean);
        }
        blend(&mut self.variance, weights, moments, 2.0, |sample| sample.estimate(estimator));
        moments.iter().any(|sample| sample.count > 0.0)
    }
}

/// Blends in the average `statistic` of the samples that have at least the `fewest` values.
#[inline(always)]
fn blend(
    running: &mut Output,
    (old, new): (f64, f64),
    moments: &[Moments],
    fewest: f64,
    statistic: impl Fn(&Moments) -> f64,
) {
    // A narrow buffer saturates, since an infinity would never leave it again.
    let (channels, largest) = (running.as_input().len(), running.as_input().dtype().max());
    let blended = |value: f64, batch: f64| (old * value + new * batch).clamp(-largest, largest);
    if moments.len() == channels {
        return running.modify_blocks(
            #[inline(always)]
            |first, block| {
                for (value, only) in block.iter_mut().zip(&moments[first..]) {
                    let next = blended(*value, statistic(only));
                    *value = if only.is_finite() & (only.count >= fewest) { next } else { *value };
                }
            },
        );
    }
    running.modify(|mut index, value| {
        let (mut sum, mut samples, mut finite) = (0.0, 0.0, true);
        while let Some(sample) = moments.get(index) {
            finite &= sample.is_finite();
            if sample.count >= fewest {
                (sum, samples) = (sum + statistic(sample), samples + 1.0);
            }
            index += channels;
        }
        if finite && samples > 0.0 { blended(value, sum / samples) } else { value }
    });
}
