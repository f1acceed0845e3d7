//! A layer's state and settings.

use std::fmt::{self, Display};

use super::Parameter;
use super::kind::Kind;
use crate::call::{self, Saved, Spec};
use crate::cpu::Engine;
use crate::math::Preset;
use crate::ops::{Folding, update};
use crate::problem::{Activation, Element, Layout, Result, ensure};

/// PReLU's starting slope, as in PyTorch.
const INITIAL_SLOPE: f64 = 0.25;

/// The running mean and variance of batch or instance norm.
#[derive(Clone, Debug, PartialEq)]
pub struct RunningStatistics<P = f32> {
    /// Starts at 0.
    pub mean: Vec<P>,
    /// Starts at 1.
    pub variance: Vec<P>,
    /// The training batches so far.
    pub batches: u64,
}

impl<P: Element> RunningStatistics<P> {
    fn new(channels: usize) -> Self {
        Self {
            mean: vec![P::default(); channels],
            variance: vec![P::from_f64(1.0); channels],
            batches: 0,
        }
    }
}

/// A norm of some [kind](super::kind) that owns its parameters, of type `P`, and its state. Use it
/// by the name of its kind, such as [`BatchNorm`](crate::BatchNorm).
///
/// It takes data of any element type and any batch size. The public fields are there to be loaded
/// from a checkpoint and read by an optimiser; their lengths are checked at each call.
#[derive(Clone, Debug)]
pub struct Layer<K, P = f32> {
    /// The settings and state that only this kind has.
    pub kind: K,
    /// Gamma, if the layer learns one.
    pub weight: Option<Parameter<P>>,
    /// Beta, if the layer learns one.
    pub bias: Option<Parameter<P>>,
    /// PReLU's slopes, if that is the activation.
    pub slopes: Option<Parameter<P>>,
    /// What evaluation normalises by, if the layer keeps any.
    pub running: Option<RunningStatistics<P>>,
    /// Whether calls use the batch's statistics and update the layer's state. It starts as `true`.
    pub training: bool,
    pub(super) features: usize,
    pub(super) preset: Preset,
    pub(super) layout: Layout,
    /// The settings but for those that `kind` and `preset` have.
    pub(super) spec: Spec,
    pub(super) engine: Engine,
    /// What the latest forward pass left for the backward pass.
    pub(super) saved: Saved,
}

/// Refuses a layer whose vectors could not be allocated. None has more than 14 numbers a feature.
pub(super) fn check_room(features: usize) -> Result<()> {
    let bytes = features.saturating_mul(14 * size_of::<f64>());
    let mut room = Vec::<u8>::new();
    let found = room.try_reserve_exact(bytes);
    // The optimiser takes an allocation that nothing uses to succeed.
    std::hint::black_box(&room);
    found.map_err(|_| crate::Error::OutOfMemory { bytes })
}

impl<K: Kind, P: Element> Layer<K, P> {
    /// A layer with a weight and a bias, and no running statistics.
    pub(super) fn of(kind: K, features: usize) -> Result<Self> {
        check_room(features)?;
        let layer = Self {
            kind,
            weight: None,
            bias: None,
            slopes: None,
            running: None,
            training: true,
            features,
            preset: Preset::PYTORCH,
            layout: Layout::ChannelsFirst,
            spec: Spec::new(call::Kind::Batch),
            engine: Engine::new(),
            saved: Saved::new(),
        };
        Ok(layer.with_affine(true))
    }

    pub(super) fn tracking(self, track: bool) -> Self {
        Self { running: track.then(|| RunningStatistics::new(self.features)), ..self }
    }

    /// Sets whether it learns a weight and a bias.
    #[must_use]
    pub fn with_affine(self, affine: bool) -> Self {
        let parameter = |value| affine.then(|| Parameter::filled(self.features, value));
        Self {
            weight: parameter(1.0 - self.spec.weight_offset),
            bias: parameter(0.0).filter(|_| K::HAS_BIAS),
            ..self
        }
    }

    /// Sets the fused activation. PReLU gets a slope of 0.25 for each feature.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        let learns = activation == Activation::Prelu;
        Self {
            spec: Spec { activation, ..self.spec },
            slopes: learns.then(|| Parameter::filled(self.features, INITIAL_SLOPE)),
            ..self
        }
    }

    /// As [`Norm::eps`](crate::Norm::eps).
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { preset: Preset { eps, ..self.preset }, ..self }
    }

    /// Sets `eps` and the conventions of the running statistics.
    #[must_use]
    pub fn with_preset(self, preset: Preset) -> Self {
        Self { preset, ..self }
    }

    /// Sets where the channels of its inputs are. The default is channels first, but last for
    /// layer and RMS norm, which with channels first normalise over axis 1.
    #[must_use]
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// As [`Norm::remove_mean`](crate::Norm::remove_mean).
    #[must_use]
    pub fn with_remove_mean(self, remove_mean: bool) -> Self {
        Self { spec: Spec { remove_mean, ..self.spec }, ..self }
    }

    /// As [`Norm::unbiased`](crate::Norm::unbiased).
    #[must_use]
    pub fn with_unbiased(self, unbiased: bool) -> Self {
        Self { spec: Spec { unbiased, ..self.spec }, ..self }
    }

    /// Sets the threads and the instruction set that it runs on.
    #[must_use]
    pub fn with_engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// Adds `scale` times its gradient to each parameter; gradient descent has a negative `scale`.
    pub fn update(&mut self, scale: f64) -> Result<()> {
        for parameter in [&self.weight, &self.bias, &self.slopes].into_iter().flatten() {
            let (expected, found) = (parameter.values.len(), parameter.gradient.len());
            ensure!(found == expected, "gradient", "{expected} values", "{found}");
        }
        let mut parameters =
            [&mut self.weight, &mut self.bias, &mut self.slopes].into_iter().flatten();
        parameters
            .try_for_each(|parameter| update(&mut parameter.values, &parameter.gradient, scale))
    }

    /// Returns the parameters and all learned state to their starting values.
    pub fn reset(&mut self) {
        let weight = 1.0 - self.spec.weight_offset;
        let starts =
            [(&mut self.weight, weight), (&mut self.bias, 0.0), (&mut self.slopes, INITIAL_SLOPE)];
        for (parameter, value) in starts {
            *parameter = parameter.as_ref().map(|old| Parameter::filled(old.values.len(), value));
        }
        self.running = self.running.as_ref().map(|_| RunningStatistics::new(self.features));
        self.kind.reset();
        self.clear_buffers();
    }

    /// Frees its scratch memory and what it kept for a backward pass.
    pub fn clear_buffers(&mut self) {
        (self.engine, self.saved) = (self.engine.clone(), Saved::new());
    }

    /// The input shape that an output shape needs, which is the same.
    pub fn input_shape<'a>(&self, output_shape: &'a [usize]) -> &'a [usize] {
        output_shape
    }

    /// The `(scale, offset)` of the layer's [folded form](crate::Norm::folded), from its running
    /// statistics.
    pub fn fold(&self) -> Result<(Vec<P>, Vec<P>)> {
        ensure!(self.running.is_some(), "running", "statistics to fold", "none");
        let RunningStatistics { mean, variance, .. } =
            self.running.as_ref().expect("checked above");
        let zeros = vec![P::default(); mean.len()];
        let mean = if self.spec.remove_mean { mean } else { &zeros };
        let mut folding = Folding::new(mean, variance, self.preset.eps);
        if let Some(weight) = &self.weight {
            folding = folding.weight(&weight.values);
        }
        if let Some(bias) = &self.bias {
            folding = folding.bias(&bias.values);
        }
        let (mut scale, mut offset) = (zeros.clone(), zeros.clone());
        folding.write(&mut scale, &mut offset)?;
        Ok((scale, offset))
    }
}

/// Prints its settings.
impl<K: Kind, P> Display for Layer<K, P> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}({}, eps={}", K::NAME, self.features, self.preset.eps)?;
        if self.running.is_some() {
            write!(formatter, ", momentum={:?}", self.preset.momentum)?;
        }
        write!(
            formatter,
            ", affine={}, activation={:?}",
            self.weight.is_some(),
            self.spec.activation
        )?;
        self.kind.write_settings(formatter)?;
        formatter.write_str(")")
    }
}
