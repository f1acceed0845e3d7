//! The description of one norm.

use crate::call::{Kind, Operand, Operands, Plan, Spec};
use crate::math::{Costs, Noise};
use crate::problem::{Activation, DType, Error, Input, Layout, Result};

/// A norm over one shape, with its settings and parameters: `y = act(weight * xh + bias + residual)`.
///
/// It borrows everything and is cheap to make anew for each call. Run it with
/// [`forward`](Self::forward) and [`backward`](Self::backward), or stage by stage from
/// [`statistics`](Self::statistics) on. Parameters may be of any element type, whatever the data's.
///
/// ```
/// use normkit::{Activation, Engine, Forward, Layout, Norm};
///
/// let (x, mut y) = ([1.0f32, 3.0, 10.0, 30.0], [0.0f32; 4]);
/// Norm::instance(&[1, 2, 2], Layout::ChannelsFirst)?
///     .eps(0.0)
///     .bias(&[0.0f32, 5.0])
///     .activation(Activation::Relu)
///     .forward(&mut Engine::new(), Forward::new(&x, &mut y))?;
/// assert_eq!(y, [0.0, 1.0, 4.0, 6.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Norm<'a> {
    plan: Plan,
    /// The operands that both passes read: the first of all.
    pub(super) inputs: [Option<Input<'a>>; Operand::X as usize],
    /// An option that was set and that this kind lacks, which every call then refuses.
    misplaced: Option<&'static str>,
}

impl<'a> Norm<'a> {
    #[inline]
    pub(crate) fn new(spec: Spec, shape: &[usize], layout: Layout) -> Result<Self> {
        let plan = Plan::dense(spec, shape, layout)?;
        Ok(Self { plan, inputs: [None; Operand::X as usize], misplaced: None })
    }

    #[inline]
    pub(crate) fn with(mut self, operand: Operand, values: Input<'a>) -> Self {
        self.inputs[operand as usize] = Some(values);
        self
    }

    pub(crate) fn broadcasting(
        self,
        operand: Operand,
        values: Input<'a>,
        shape: &[usize],
    ) -> Result<Self> {
        let values = self.plan.broadcast(operand, values, shape)?;
        Ok(self.with(operand, values))
    }

    /// BatchNorm: one mean and variance a channel, over all other axes.
    #[inline]
    pub fn batch(shape: &[usize], layout: Layout) -> Result<Self> {
        Self::new(Spec::new(Kind::Batch), shape, layout)
    }

    /// Sparse BatchNorm: BatchNorm over a matrix of active sites, of which there may be none.
    #[inline]
    pub fn sparse(sites: usize, planes: usize) -> Result<Self> {
        Self::batch(&[sites, planes], Layout::ChannelsLast)
    }

    /// BatchNorm's folded form, `y = act(scale * x + offset + residual)`, with a pair a channel.
    /// [`Folding`](crate::Folding) computes the pairs.
    pub fn folded(
        shape: &[usize],
        layout: Layout,
        scale: impl Into<Input<'a>>,
        offset: impl Into<Input<'a>>,
    ) -> Result<Self> {
        let norm = Self::new(Spec::new(Kind::Folded), shape, layout)?;
        let (scale, offset) = (scale.into(), offset.into());
        scale.check_vector("scale", norm.parameter_count())?;
        offset.check_vector("offset", norm.parameter_count())?;
        Ok(norm.weight(scale).bias(offset))
    }

    /// DataNorm, for 2 to 5 axes: each channel is normalised by a [`Summary`](crate::Summary) of
    /// earlier batches. Its `eps`, 1e-4 unless set and at most 1e-3, enters only the increments.
    #[inline]
    pub fn data(shape: &[usize], layout: Layout) -> Result<Self> {
        Self::new(Spec::new(Kind::Data { slot_dim: None, per_step: false }), shape, layout)
    }

    /// GroupNorm: one mean and variance for each sample and each of `groups` sets of channels.
    #[inline]
    pub fn group(shape: &[usize], layout: Layout, groups: usize) -> Result<Self> {
        Self::new(Spec::new(Kind::Group { groups, strided: false }), shape, layout)
    }

    /// InstanceNorm: one mean and variance for each sample and channel.
    #[inline]
    pub fn instance(shape: &[usize], layout: Layout) -> Result<Self> {
        Self::new(Spec::new(Kind::Instance), shape, layout)
    }

    /// LayerNorm over the last `normalized_axes` axes, with a weight and bias for each value in them.
    #[inline]
    pub fn layer(shape: &[usize], normalized_axes: usize) -> Result<Self> {
        Self::new(Spec::new(Kind::Layer { axes: normalized_axes }), shape, Layout::ChannelsLast)
    }

    /// RMSNorm: LayerNorm that removes no mean. PyTorch's default `eps` is the machine epsilon of
    /// the type that it computes in; set that to match it.
    #[inline]
    pub fn rms(shape: &[usize], normalized_axes: usize) -> Result<Self> {
        Ok(Self::layer(shape, normalized_axes)?.remove_mean(false))
    }

    /// LayerNorm over the channels of each position, with a weight and a bias a channel. With
    /// [`remove_mean(false)`](Self::remove_mean) it is RMSNorm.
    #[inline]
    pub fn channel(shape: &[usize], layout: Layout) -> Result<Self> {
        Self::new(Spec::new(Kind::Channel), shape, layout)
    }

    /// Sets what is added to the variance under the square root. The default is 1e-5.
    #[inline]
    pub fn eps(mut self, eps: f64) -> Self {
        self.plan.spec.eps = eps;
        self
    }

    /// Sets gamma, of [`parameter_count`](Self::parameter_count) values. The default is 1.
    pub fn weight(self, weight: impl Into<Input<'a>>) -> Self {
        self.with(Operand::Weight, weight.into())
    }

    /// Sets beta, of [`parameter_count`](Self::parameter_count) values. The default is 0.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        self.with(Operand::Bias, bias.into())
    }

    /// Makes layer or RMS norm multiply by `weight + offset`, added in `f32` or wider.
    pub fn weight_offset(mut self, offset: f64) -> Self {
        self.plan.spec.weight_offset = offset;
        self
    }

    /// With `true`, RMSNorm divides by `max(sqrt(v), eps)`, as a normalisation to unit length does.
    pub fn eps_is_floor(mut self, is_floor: bool) -> Self {
        self.plan.spec.eps_is_floor = is_floor;
        self
    }

    /// Makes layer, RMS or group norm compute `(weight * xh + bias) * (1 + scale) + shift` before
    /// the residual.
    ///
    /// `shape` has as many axes as the input's, with 1 wherever it broadcasts. It holds a value for
    /// each weight: once, for each sample or, but in group norm, for each position. Its rows may
    /// have a [stride](Input::row_stride).
    pub fn scale(self, scale: impl Into<Input<'a>>, shape: &[usize]) -> Result<Self> {
        self.broadcasting(Operand::Scale, scale.into(), shape)
    }

    /// Sets the shift, as for the [`scale`](Self::scale).
    pub fn shift(self, shift: impl Into<Input<'a>>, shape: &[usize]) -> Result<Self> {
        self.broadcasting(Operand::Shift, shift.into(), shape)
    }

    /// Sets what multiplies the branch of an [add](crate::Forward::add), as for the
    /// [`scale`](Self::scale).
    pub fn gate(self, gate: impl Into<Input<'a>>, shape: &[usize]) -> Result<Self> {
        self.broadcasting(Operand::Gate, gate.into(), shape)
    }

    /// Sets the activation. The default is none.
    #[inline]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.plan.spec.activation = activation;
        if activation != Activation::Prelu {
            self.inputs[Operand::Slopes as usize] = None;
        }
        self
    }

    /// Makes the activation PReLU, with a slope for each weight or one slope for all.
    pub fn prelu(self, slopes: impl Into<Input<'a>>) -> Self {
        self.with(Operand::Slopes, slopes.into()).activation(Activation::Prelu)
    }

    /// With `false`, the mean is taken as 0, even if one is given, and the variance is `mean(x^2)`.
    #[inline]
    pub fn remove_mean(mut self, remove: bool) -> Self {
        self.plan.spec.remove_mean = remove;
        self
    }

    /// With `true`, the input's own statistics normalise it by the unbiased variance.
    #[inline]
    pub fn unbiased(mut self, unbiased: bool) -> Self {
        self.plan.spec.unbiased = unbiased;
        self
    }

    /// With `true`, channel `c` is in group `c % groups`. Only GroupNorm has this option.
    pub fn strided_groups(mut self, strided: bool) -> Self {
        match &mut self.plan.spec.kind {
            Kind::Group { strided: ours, .. } => *ours = strided,
            _ => self.misplaced = strided.then_some("strided_groups").or(self.misplaced),
        }
        self.plan.look().expect("the sizes were accepted before");
        self
    }

    /// Replaces `xh` by `xh * (1 + strength * a) + strength * b` for a training step, where `seed`
    /// decides two standard normals `a` and `b` for each weight. Give backward the same seed.
    #[inline]
    pub fn noise(mut self, strength: f64, seed: u64) -> Self {
        self.plan.spec.noise = (strength != 0.0).then_some(Noise { strength, seed });
        self
    }

    /// Leaves out the positions marked `false`: whatever they hold, they enter no statistic, and
    /// their output and gradients are 0. For batch, group and instance norm.
    ///
    /// `shape` has as many axes as the input's, with 1 for the channels and wherever it broadcasts.
    ///
    /// ```
    /// use normkit::{Engine, Forward, Layout, Norm};
    ///
    /// let (x, mut y) = ([1.0f32, 3.0, f32::NAN], [9.0f32; 3]);
    /// let norm = Norm::instance(&[1, 1, 3], Layout::ChannelsFirst)?.eps(0.0);
    /// let norm = norm.mask(&[true, true, false], &[1, 1, 3])?;
    /// norm.forward(&mut Engine::new(), Forward::new(&x, &mut y))?;
    /// assert_eq!(y, [-1.0, 1.0, 0.0]);
    /// # Ok::<(), normkit::Error>(())
    /// ```
    pub fn mask(self, values: &'a [bool], shape: &[usize]) -> Result<Self> {
        self.broadcasting(Operand::Mask, Input::of_mask(values), shape)
    }

    /// Takes a `[rows, channels]` input as packed samples, sample `i` being the rows
    /// `offsets[i]..offsets[i + 1]`. For group and instance norm.
    ///
    /// ```
    /// use normkit::{Engine, Forward, Layout, Norm};
    ///
    /// let (x, mut y) = ([1.0f32, 3.0, 50.0, 10.0], [0.0f32; 4]);
    /// let norm = Norm::instance(&[4, 1], Layout::ChannelsLast)?.eps(0.0).offsets(&[0, 2, 2, 4])?;
    /// norm.forward(&mut Engine::new(), Forward::new(&x, &mut y))?;
    /// assert_eq!(y, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), normkit::Error>(())
    /// ```
    pub fn offsets(self, offsets: &'a [usize]) -> Result<Self> {
        self.plan.view_for_offsets(offsets.len())?.packed(offsets)?;
        Ok(self.with(Operand::Offsets, Input::of_offsets(offsets)))
    }

    /// Divides DataNorm's columns into blocks of `slot_dim`. In each row, a block whose first value
    /// is below 1e-7 in magnitude is dead: it enters no sum, and its output and gradients are 0.
    pub fn slots(mut self, slot_dim: usize) -> Result<Self> {
        match &mut self.plan.spec.kind {
            Kind::Data { slot_dim: ours, .. } => *ours = Some(slot_dim),
            kind => return Err(Error::invalid("slot_dim", format!("none for {kind:?}"), slot_dim)),
        }
        self.plan.look().map(|()| self)
    }

    /// With `true`, a DataNorm increment counts the batch as one, as Paddle does on a GPU, instead
    /// of counting its rows. With [slots](Self::slots) a batch always counts as one.
    pub fn per_step(mut self, per_step: bool) -> Self {
        match &mut self.plan.spec.kind {
            Kind::Data { per_step: ours, .. } => *ours = per_step,
            _ => self.misplaced = per_step.then_some("per_step").or(self.misplaced),
        }
        self
    }

    /// The length of the weight and of the bias.
    pub fn parameter_count(&self) -> usize {
        self.plan.view().parameters()
    }

    /// The number of means and variances, ordered by sample and then by group.
    pub fn statistic_count(&self) -> usize {
        let (axes, offsets) = (self.plan.axes, self.inputs[Operand::Offsets as usize]);
        offsets.map_or(axes.samples, |offsets| offsets.len() - 1) * axes.groups
    }

    /// The work in each pass, for data of `dtype` with or without a residual.
    pub fn costs(&self, dtype: DType, residual: bool) -> Costs {
        let offsets = self.inputs[Operand::Offsets as usize];
        let packed = offsets.and_then(|offsets| self.plan.view_for_offsets(offsets.len()).ok());
        Costs::of(&packed.unwrap_or(self.plan.view()), dtype, residual)
    }

    /// Gives a back end's `pass` the norm's own operands, for it to add the tensors to.
    #[inline]
    pub fn with_operands<'b, T>(
        &'b self,
        pass: impl FnOnce(&mut Operands<'b>) -> Result<T>,
    ) -> Result<T> {
        if let Some(option) = self.misplaced {
            let expected = format!("its default for {:?}", self.plan.spec.kind);
            return Err(Error::invalid(option, expected, true));
        }
        let mut operands = Operands::new(&self.plan);
        operands.read_from(Operand::Weight, &self.inputs);
        pass(&mut operands)
    }
}
