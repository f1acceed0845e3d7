//! The settings of a call, as a C struct.

use std::ffi::{CStr, c_char};
use std::ptr;

use normkit::backend::ensure;
use normkit::{Activation, Error, Estimator, Kind, Momentum, Noise, Result, Spec, Summary, Update};

/// Which values share a statistic.
#[repr(C)]
pub enum NormkitKind {
    /// Those of a channel.
    Batch,
    /// Those of a sample and a channel.
    Instance,
    /// Those of a sample and one of `groups` sets of channels.
    Group,
    /// Those in a run of the last `axes` axes. Without `remove_mean` it is RMSNorm.
    Layer,
    /// The channels of a position: layer or RMS norm over `channel_axis`.
    Channel,
    /// None: "weight" and "bias" are a trained BatchNorm's scale and offset.
    Folded,
    /// DataNorm: each channel has a summary of earlier batches.
    Data,
}

/// What a forward pass does to the state among its operands.
#[repr(C)]
pub enum NormkitUpdate {
    /// It normalises by the running statistics or the summary, if it is given any.
    Nothing,
    /// It normalises by its input, and `momentum` is the batch's weight in the running statistics.
    WeighNew,
    /// Likewise, but `momentum` is the weight of the old value.
    WeighOld,
    /// Likewise, but they average the batches that "num_batches_tracked" counts.
    Average,
    /// It normalises by DataNorm's summary, which then absorbs the batch. `momentum` is the decay.
    Summary,
}

/// What a call computes. Start from `normkit_spec`. A setting that the kind or the activation has no
/// use for must keep its default.
#[repr(C)]
pub struct NormkitSpec {
    /// A `NormkitKind`.
    pub kind: i32,
    /// The axis of the channels, from the end if negative. The default is 1.
    pub channel_axis: i32,
    /// How many axes layer norm normalises over. The default is 1.
    pub axes: usize,
    /// How many groups GroupNorm has. The default is 1.
    pub groups: usize,
    /// The size of DataNorm's slots, or by default 0 for none.
    pub slot_dim: usize,
    /// Added to the variance. The default is 1e-5, or 1e-4 for DataNorm.
    pub eps: f64,
    /// Added to the weight of layer and RMS norm. The default is 0.
    pub weight_offset: f64,
    /// A name such as "relu", "silu" or "gelu_tanh", or by default null for none.
    pub activation: *const c_char,
    /// The setting of "leaky_relu", "clamped_relu" or "elu", or the slope of "hardsigmoid". By
    /// default it is NaN, which stands for PyTorch's.
    pub alpha: f64,
    /// The offset of "hardsigmoid", likewise.
    pub beta: f64,
    /// The deviation of sparse BatchNorm's noise. The default is 0.
    pub noise: f64,
    /// Decides that noise.
    pub seed: u64,
    /// From 0 to 1. The default is 0.1, or 0.9999999 for DataNorm.
    pub momentum: f64,
    /// A `NormkitUpdate`. The default is nothing.
    pub update: i32,
    /// Whether the running variance is the biased one, as in ONNX and Keras. The default is false.
    pub tracks_biased: bool,
    /// The default is true.
    pub remove_mean: bool,
    /// Whether it normalises by the unbiased variance. The default is false.
    pub unbiased: bool,
    /// Whether RMSNorm divides by `max(sqrt(v), eps)`. The default is false.
    pub eps_is_floor: bool,
    /// Whether channel `c` is in group `c % groups`. The default is false.
    pub strided_groups: bool,
    /// Whether a DataNorm increment counts the batch as one. The default is false.
    pub per_step: bool,
}

/// The default settings for a `NormkitKind`.
#[unsafe(no_mangle)]
pub extern "C" fn normkit_spec(kind: i32) -> NormkitSpec {
    let is_data = kind == NormkitKind::Data as i32;
    let data = Kind::Data { slot_dim: None, per_step: false };
    NormkitSpec {
        kind,
        channel_axis: 1,
        axes: 1,
        groups: 1,
        slot_dim: 0,
        eps: Spec::new(if is_data { data } else { Kind::Batch }).eps,
        weight_offset: 0.0,
        activation: ptr::null(),
        alpha: f64::NAN,
        beta: f64::NAN,
        noise: 0.0,
        seed: 0,
        momentum: if is_data { Summary::DECAY } else { 0.1 },
        update: NormkitUpdate::Nothing as i32,
        tracks_biased: false,
        remove_mean: true,
        unbiased: false,
        eps_is_floor: false,
        strided_groups: false,
        per_step: false,
    }
}

/// The entry for a value of one of the enums, which C does not confine to their variants.
fn chosen<T: Copy>(name: &'static str, value: i32, entries: &[T]) -> Result<T> {
    let entry = usize::try_from(value).ok().and_then(|index| entries.get(index));
    entry.copied().ok_or_else(|| Error::invalid(name, format!("0 to {}", entries.len() - 1), value))
}

impl NormkitSpec {
    /// # Safety
    ///
    /// `activation` is null or a C string.
    pub(crate) unsafe fn read(&self) -> Result<(Spec, Update)> {
        let Self { axes, groups, slot_dim, per_step, strided_groups: strided, momentum, .. } =
            *self;
        let data = Kind::Data { slot_dim: (slot_dim > 0).then_some(slot_dim), per_step };
        let (group, layer) = (Kind::Group { groups, strided }, Kind::Layer { axes });
        let kinds = [Kind::Batch, Kind::Instance, group, layer, Kind::Channel, Kind::Folded, data];
        let mut spec = Spec::new(chosen("kind", self.kind, &kinds)?);
        for (option, is_default, owner) in [
            ("axes", axes == 1, layer),
            ("groups", groups == 1, group),
            ("strided_groups", !strided, group),
            ("slot_dim", slot_dim == 0, data),
            ("per_step", !per_step, data),
        ] {
            let kind = spec.kind;
            ensure!(
                is_default || kind == owner,
                option,
                "its default for {kind:?}",
                "another value"
            );
        }
        (spec.channel_axis, spec.eps) = (self.channel_axis as isize, self.eps);
        (spec.remove_mean, spec.unbiased) = (self.remove_mean, self.unbiased);
        (spec.weight_offset, spec.eps_is_floor) = (self.weight_offset, self.eps_is_floor);
        spec.noise = (self.noise != 0.0).then_some(Noise { strength: self.noise, seed: self.seed });
        if !self.activation.is_null() {
            // SAFETY: the caller's promise.
            let name = unsafe { CStr::from_ptr(self.activation) }.to_string_lossy();
            let settings = [self.alpha, self.beta].map(|value| (!value.is_nan()).then_some(value));
            spec.activation = Activation::named(&name, settings)?;
        }
        let settings = match spec.activation {
            Activation::HardSigmoid { .. } => 2,
            Activation::LeakyRelu(_) | Activation::ClampedRelu(_) | Activation::Elu(_) => 1,
            _ => 0,
        };
        let tracks = matches!(spec.kind, Kind::Batch | Kind::Instance);
        for (option, is_default, applies) in [
            ("alpha", self.alpha.is_nan(), settings >= 1),
            ("beta", self.beta.is_nan(), settings >= 2),
            ("momentum", momentum == normkit_spec(self.kind).momentum, tracks || spec.kind == data),
            ("tracks_biased", !self.tracks_biased, tracks),
        ] {
            ensure!(
                is_default || applies,
                option,
                "its default, as nothing uses it",
                "another value"
            );
        }

        let estimator = if self.tracks_biased { Estimator::Biased } else { Estimator::Unbiased };
        let rules = [
            Momentum::New(momentum),
            Momentum::Old(momentum),
            Momentum::Cumulative { batches_seen: 0 },
        ];
        let [new, old, average] = rules.map(|rule| Update::Running(rule, estimator));
        let updates = [Update::Nothing, new, old, average, Update::Summary(momentum)];
        Ok((spec, chosen("update", self.update, &updates)?))
    }
}
