//! What a call computes, whatever its shape and memory.

use crate::math::{Counting, Noise, Preset};
use crate::problem::{Activation, DType, Result, ensure};

/// Which values share a statistic, with the options that only that norm has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// One statistic a channel.
    Batch,
    /// One for each sample and channel.
    Instance,
    /// One for each sample and group of channels.
    Group {
        /// How many groups the channels form.
        groups: usize,
        /// Channel `c` is in group `c % groups`, instead of in a run of neighbours.
        strided: bool,
    },
    /// One for each run of the last axes. Without `remove_mean` it is RMSNorm.
    Layer {
        /// How many axes that is.
        axes: usize,
    },
    /// One for each position, over its channels: layer or RMS norm over one axis.
    Channel,
    /// None: the weight and the bias are BatchNorm's scale and offset.
    Folded,
    /// DataNorm: each channel has a summary of earlier batches.
    Data {
        /// As [`Norm::slots`](crate::Norm::slots).
        slot_dim: Option<usize>,
        /// As [`Norm::per_step`](crate::Norm::per_step).
        per_step: bool,
    },
}

impl Kind {
    /// Whether statistics belong to a sample, even if there is only one.
    pub fn is_per_sample(self) -> bool {
        matches!(self, Self::Group { .. } | Self::Instance)
    }

    /// The size of DataNorm's slots, if it has any.
    pub fn slot_dim(self) -> Option<usize> {
        if let Self::Data { slot_dim, .. } = self { slot_dim } else { None }
    }

    /// How a batch becomes an increment of DataNorm's summary.
    pub fn counting(self) -> Counting {
        match self {
            Self::Data { slot_dim: Some(_), .. } => Counting::Slots,
            Self::Data { per_step: true, .. } => Counting::Steps,
            _ => Counting::Rows,
        }
    }
}

/// An operation and its settings. [`Norm`](crate::Norm)'s builders say what each does. One that
/// the kind has no use for must keep its default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spec {
    /// The norm.
    pub kind: Kind,
    /// The axis of the channels, from the end if negative. The default is 1.
    pub channel_axis: isize,
    /// Added to the variance. The default is 1e-5, or 1e-4 for DataNorm.
    pub eps: f64,
    /// The default is `true`.
    pub remove_mean: bool,
    /// The default is `false`.
    pub unbiased: bool,
    /// The default is none.
    pub activation: Activation,
    /// The default is none.
    pub noise: Option<Noise>,
    /// Added to the weight of layer and RMS norm. The default is 0.
    pub weight_offset: f64,
    /// Makes RMSNorm divide by `max(sqrt(v), eps)`. The default is `false`.
    pub eps_is_floor: bool,
}

impl Spec {
    /// The norm with its default settings.
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            channel_axis: 1,
            eps: if matches!(kind, Kind::Data { .. }) { 1e-4 } else { Preset::PYTORCH.eps },
            remove_mean: true,
            unbiased: false,
            activation: Activation::Identity,
            noise: None,
            weight_offset: 0.0,
            eps_is_floor: false,
        }
    }

    /// PyTorch's default `eps` for RMSNorm: the machine epsilon of the type that it computes in.
    pub fn rms_eps(dtype: DType) -> f64 {
        if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
    }

    /// Checks the settings, as every call does, for a caller that wants to know sooner.
    pub fn check(&self) -> Result<()> {
        let Self { kind, eps, weight_offset, channel_axis, .. } = *self;
        ensure!(eps >= 0.0 && eps.is_finite(), "eps", "a finite number of at least 0", "{eps}");
        ensure!(weight_offset.is_finite(), "weight_offset", "a finite number", "{weight_offset}");
        let is_data = matches!(kind, Kind::Data { .. });
        ensure!(!is_data || eps <= 1e-3, "eps", "0 to 0.001 for DataNorm", "{eps}");
        let (measures, is_layer) =
            (!is_data && kind != Kind::Folded, matches!(kind, Kind::Layer { .. }));
        let has_rows = is_layer || kind == Kind::Channel;
        for (option, is_default, applies) in [
            ("remove_mean", self.remove_mean, measures),
            ("unbiased", !self.unbiased, measures),
            ("channel_axis", channel_axis == 1, !is_layer),
            ("weight_offset", weight_offset == 0.0, has_rows),
            ("eps_is_floor", !self.eps_is_floor, has_rows && !self.remove_mean),
        ] {
            ensure!(is_default || applies, option, "its default for {kind:?}", "another value");
        }
        self.activation.check()?;
        self.noise.map_or(Ok(()), Noise::check)
    }
}
