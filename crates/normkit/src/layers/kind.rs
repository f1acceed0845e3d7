//! What each kind of [`Layer`] adds: its constructors, its own settings and its own state.

use std::fmt::{self, Formatter};

use super::Layer;
use super::layer::check_room;
use crate::call::{self, Spec};
use crate::cpu::Engine;
use crate::math::{Noise, Preset, Summary, check_decay};
use crate::ops::{Forward, Norm};
use crate::problem::{Activation, Element, Layout, Result, Shape, checked_product, ensure};

pub(super) use private::Kind;

mod private {
    use super::{Engine, Formatter, Forward, Layout, Noise, Norm, Result, call, fmt};

    pub trait Kind {
        const NAME: &str;
        const HAS_BIAS: bool = true;

        /// The norm that it is for an input of this shape.
        fn for_input(&self, shape: &[usize], layout: Layout) -> Result<call::Kind>;

        /// The next training step's noise.
        fn noise(&self) -> Option<Noise> {
            None
        }

        /// Runs the forward pass and, in training, updates the kind's own state.
        fn run(
            &mut self,
            norm: &Norm,
            engine: &mut Engine,
            call: Forward,
            _training: bool,
        ) -> Result<()> {
            norm.forward(engine, call)
        }

        fn reset(&mut self) {}

        fn write_settings(&self, _: &mut Formatter<'_>) -> fmt::Result {
            Ok(())
        }
    }
}

fn channels_of(shape: &[usize], layout: Layout) -> Result<usize> {
    Ok(shape[layout.channel_axis(shape)?])
}

/// The kind of [`BatchNorm`](crate::BatchNorm).
#[derive(Clone, Copy, Debug)]
pub struct Batch;

impl Kind for Batch {
    const NAME: &str = "BatchNorm";

    fn for_input(&self, _: &[usize], _: Layout) -> Result<call::Kind> {
        Ok(call::Kind::Batch)
    }
}

impl<P: Element> Layer<Batch, P> {
    /// With a weight, a bias and running statistics, by [`Preset::PYTORCH`].
    pub fn new(channels: usize) -> Result<Self> {
        Ok(Self::of(Batch, channels)?.tracking(true))
    }

    /// As [`new`](Self::new), for inputs like `shape`, which has at least 2 axes.
    pub fn for_shape(shape: &[usize], layout: Layout) -> Result<Self> {
        Ok(Self::new(channels_of(shape, layout)?)?.with_layout(layout))
    }
}

/// The kind of [`InstanceNorm`](crate::InstanceNorm).
#[derive(Clone, Copy, Debug)]
pub struct Instance;

impl Kind for Instance {
    const NAME: &str = "InstanceNorm";

    fn for_input(&self, _: &[usize], _: Layout) -> Result<call::Kind> {
        Ok(call::Kind::Instance)
    }
}

impl<P: Element> Layer<Instance, P> {
    /// With no parameters and no running statistics.
    pub fn new(channels: usize) -> Result<Self> {
        Ok(Self::of(Instance, channels)?.with_affine(false))
    }

    /// With a weight and a bias for inputs like `shape`, which has at least 2 axes.
    pub fn for_shape(shape: &[usize], layout: Layout) -> Result<Self> {
        Ok(Self::of(Instance, channels_of(shape, layout)?)?.with_layout(layout))
    }

    /// Keeps running statistics, and normalises by them in evaluation.
    #[must_use]
    pub fn with_running_statistics(self) -> Self {
        self.tracking(true)
    }
}

/// The kind of [`GroupNorm`](crate::GroupNorm).
#[derive(Clone, Copy, Debug)]
pub struct Group {
    groups: usize,
    strided: bool,
}

impl Kind for Group {
    const NAME: &str = "GroupNorm";

    fn for_input(&self, _: &[usize], _: Layout) -> Result<call::Kind> {
        Ok(call::Kind::Group { groups: self.groups, strided: self.strided })
    }

    fn write_settings(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, ", groups={}, strided={}", self.groups, self.strided)
    }
}

impl<P: Element> Layer<Group, P> {
    /// With a weight and a bias. `groups` must divide `channels`.
    pub fn new(groups: usize, channels: usize) -> Result<Self> {
        Self::for_shape(&[0, channels], Layout::ChannelsFirst, groups)
    }

    /// As [`new`](Self::new), for inputs like `shape`, which has at least 2 axes.
    pub fn for_shape(shape: &[usize], layout: Layout, groups: usize) -> Result<Self> {
        let channels = Norm::group(shape, layout, groups)?.parameter_count();
        Ok(Self::of(Group { groups, strided: false }, channels)?.with_layout(layout))
    }

    /// As [`Norm::strided_groups`].
    #[must_use]
    pub fn with_strided_groups(mut self, strided: bool) -> Self {
        self.kind.strided = strided;
        self
    }
}

/// The kind of [`LayerNorm`](crate::LayerNorm), which is `CENTRED`, and of [`RmsNorm`](crate::RmsNorm).
#[derive(Clone, Debug)]
pub struct Trailing<const CENTRED: bool> {
    normalized_shape: Shape,
}

impl<const CENTRED: bool> Kind for Trailing<CENTRED> {
    const NAME: &str = if CENTRED { "LayerNorm" } else { "RmsNorm" };
    const HAS_BIAS: bool = CENTRED;

    fn for_input(&self, shape: &[usize], layout: Layout) -> Result<call::Kind> {
        let last = &self.normalized_shape;
        if layout == Layout::ChannelsFirst {
            ensure!(last.len() == 1, "layout", "channels last for {last:?}", "channels first");
            return Ok(call::Kind::Channel);
        }
        ensure!(shape.ends_with(last), "shape", "one that ends in {last:?}", "{shape:?}");
        Ok(call::Kind::Layer { axes: last.len() })
    }
}

impl<const CENTRED: bool, P: Element> Layer<Trailing<CENTRED>, P> {
    /// For inputs whose last axes are `normalized_shape`, with parameters of that shape.
    pub fn new(normalized_shape: &[usize]) -> Result<Self> {
        ensure!(!normalized_shape.is_empty(), "normalized_shape", "at least 1 axis", "none");
        let kind = Trailing { normalized_shape: Shape::from_slice(normalized_shape) };
        let layer = Self::of(kind, checked_product(normalized_shape)?)?.with_remove_mean(CENTRED);
        let layer = layer.with_layout(Layout::ChannelsLast);
        Ok(if CENTRED { layer } else { layer.with_eps(Spec::rms_eps(P::DTYPE)) })
    }

    /// As [`Norm::weight_offset`]. The weight then starts at `1 - offset`.
    #[must_use]
    pub fn with_weight_offset(mut self, offset: f64) -> Self {
        self.spec.weight_offset = offset;
        if let Some(weight) = &mut self.weight {
            weight.values.fill(P::from_f64(1.0 - offset));
        }
        self
    }

    /// As [`Norm::eps_is_floor`].
    #[must_use]
    pub fn with_eps_as_floor(mut self, is_floor: bool) -> Self {
        self.spec.eps_is_floor = is_floor;
        self
    }

    /// Over the last axis of inputs like `shape`, which has at least 2 axes.
    pub fn for_shape(shape: &[usize]) -> Result<Self> {
        Self::new(&[channels_of(shape, Layout::ChannelsLast)?])
    }
}

/// The kind of [`SparseBatchNorm`](crate::SparseBatchNorm).
#[derive(Clone, Debug)]
pub struct Sparse {
    noise: f64,
    seeds: fastrand::Rng,
}

impl Kind for Sparse {
    const NAME: &str = "SparseBatchNorm";

    fn for_input(&self, shape: &[usize], _: Layout) -> Result<call::Kind> {
        ensure!(shape.len() == 2, "shape", "[sites, planes]", "{shape:?}");
        Ok(call::Kind::Batch)
    }

    fn noise(&self) -> Option<Noise> {
        (self.noise != 0.0)
            .then(|| Noise { strength: self.noise, seed: self.seeds.clone().u64(..) })
    }

    fn run(
        &mut self,
        norm: &Norm,
        engine: &mut Engine,
        call: Forward,
        training: bool,
    ) -> Result<()> {
        norm.forward(engine, call)?;
        if training {
            self.seeds.u64(..);
        }
        Ok(())
    }

    fn write_settings(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, ", noise={}", self.noise)
    }
}

impl<P: Element> Layer<Sparse, P> {
    /// With a weight, a bias, running statistics by [`Preset::SPARSECONVNET_LUA`] and no activation.
    pub fn new(planes: usize) -> Result<Self> {
        let kind = Sparse { noise: 0.0, seeds: fastrand::Rng::with_seed(0) };
        Ok(Self::of(kind, planes)?.tracking(true).with_preset(Preset::SPARSECONVNET_LUA))
    }

    /// SparseConvNet's `BatchNormReLU`.
    pub fn relu(planes: usize) -> Result<Self> {
        Ok(Self::new(planes)?.with_activation(Activation::Relu))
    }

    /// SparseConvNet's `BatchNormLeakyReLU`, with a leakiness of 0.333.
    pub fn leaky_relu(planes: usize) -> Result<Self> {
        Ok(Self::new(planes)?.with_activation(Activation::LeakyRelu(0.333)))
    }

    /// Sets the activation by [`Activation::from_leakiness`].
    pub fn with_leakiness(self, leakiness: f64) -> Result<Self> {
        Ok(self.with_activation(Activation::from_leakiness(leakiness)?))
    }

    /// Adds [noise](Norm::noise) in training, with new draws at each step that `seed` decides.
    #[must_use]
    pub fn with_noise(self, strength: f64, seed: u64) -> Self {
        Self { kind: Sparse { noise: strength, seeds: fastrand::Rng::with_seed(seed) }, ..self }
    }
}

/// The kind of [`DataNorm`](crate::DataNorm).
#[derive(Clone, Debug)]
pub struct Data {
    /// What calls normalise by.
    pub summary: Summary,
    /// The latest training batch's increment.
    pub increment: Summary,
    decay: f64,
    slot_dim: Option<usize>,
    per_step: bool,
    deferred: bool,
}

impl Kind for Data {
    const NAME: &str = "DataNorm";

    fn for_input(&self, _: &[usize], _: Layout) -> Result<call::Kind> {
        Ok(call::Kind::Data { slot_dim: self.slot_dim, per_step: self.per_step })
    }

    fn run(
        &mut self,
        norm: &Norm,
        engine: &mut Engine,
        call: Forward,
        training: bool,
    ) -> Result<()> {
        if !training {
            return norm.forward(engine, call.summary(&self.summary));
        }
        norm.forward(engine, call.summary(&self.summary).increment(&mut self.increment))?;
        if self.deferred { Ok(()) } else { self.summary.absorb(&self.increment, self.decay) }
    }

    fn reset(&mut self) {
        self.summary = Summary::new(self.summary.batch_size.len());
    }

    fn write_settings(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let Self { decay, slot_dim, per_step, .. } = self;
        write!(formatter, ", decay={decay}, slot_dim={slot_dim:?}, per_step={per_step}")
    }
}

impl<P: Element> Layer<Data, P> {
    /// With Paddle's defaults: no weight or bias, an `eps` of 1e-4 and [`Summary::DECAY`].
    pub fn new(columns: usize) -> Result<Self> {
        check_room(columns)?;
        let (summary, increment) = (Summary::new(columns), Summary::default());
        let kind = Data {
            summary,
            increment,
            decay: Summary::DECAY,
            slot_dim: None,
            per_step: false,
            deferred: false,
        };
        Ok(Self::of(kind, columns)?.with_affine(false).with_eps(1e-4))
    }

    /// Sets what the summary is multiplied by before each increment, from 0 to 1.
    pub fn with_decay(mut self, decay: f64) -> Result<Self> {
        self.kind.decay = check_decay(decay)?;
        Ok(self)
    }

    /// As [`Norm::slots`].
    pub fn with_slots(mut self, slot_dim: usize) -> Result<Self> {
        self.kind.slot_dim = Some(slot_dim);
        Norm::data(&[0, self.features], self.layout)?.slots(slot_dim).map(|_| self)
    }

    /// As [`Norm::per_step`].
    #[must_use]
    pub fn with_per_step(mut self, per_step: bool) -> Self {
        self.kind.per_step = per_step;
        self
    }

    /// Leaves the summary alone in training, so that the caller can sum
    /// [`increment`](Data::increment) over workers and then [`absorb`](Summary::absorb) it.
    #[must_use]
    pub fn with_deferred_update(mut self) -> Self {
        self.kind.deferred = true;
        self
    }
}
