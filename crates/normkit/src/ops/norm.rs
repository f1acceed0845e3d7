//! The description of one norm.

use crate::math::{Costs, Noise, Preset};
use crate::problem::{
    Activation, DType, Input, Layout, Mask, Problem, Result, Shape, View, checked_product, ensure,
};

/// Which norm a [`Norm`] is, for the options that only some of them have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Batch,
    Folded,
    Data,
    Group,
    Instance,
    Layer,
}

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
    pub(super) family: Family,
    pub(super) problem: Problem<'a>,
    pub(super) per_step: bool,
    shape: Shape,
    layout: Layout,
}

impl<'a> Norm<'a> {
    fn new(family: Family, shape: &[usize], layout: Layout, view: View<'a>) -> Self {
        let problem = Problem::new(view, Preset::PYTORCH.eps);
        Self { family, problem, per_step: false, shape: Shape::from_slice(shape), layout }
    }

    /// BatchNorm: one mean and variance a channel, over all other axes.
    pub fn batch(shape: &[usize], layout: Layout) -> Result<Self> {
        Ok(Self::new(Family::Batch, shape, layout, View::across_batch(shape, layout)?))
    }

    /// Sparse BatchNorm: BatchNorm over a matrix of active sites, of which there may be none.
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
        let (scale, offset, view) =
            (scale.into(), offset.into(), View::across_batch(shape, layout)?);
        scale.anywhere().check_vector("scale", view.parameters())?;
        offset.anywhere().check_vector("offset", view.parameters())?;
        Ok(Self::new(Family::Folded, shape, layout, view).weight(scale).bias(offset))
    }

    /// DataNorm, for 2 to 5 axes: each channel is normalised by a [`Summary`](crate::Summary) of
    /// earlier batches. Its `eps`, 1e-4 unless set and at most 1e-3, enters only the increments.
    pub fn data(shape: &[usize], layout: Layout) -> Result<Self> {
        ensure!((2..=5).contains(&shape.len()), "shape", "2 to 5 axes", "{shape:?}");
        Ok(Self::new(Family::Data, shape, layout, View::across_batch(shape, layout)?).eps(1e-4))
    }

    /// GroupNorm: one mean and variance for each sample and each of `groups` sets of channels.
    pub fn group(shape: &[usize], layout: Layout, groups: usize) -> Result<Self> {
        Ok(Self::new(Family::Group, shape, layout, View::per_sample(shape, layout, Some(groups))?))
    }

    /// InstanceNorm: one mean and variance for each sample and channel.
    pub fn instance(shape: &[usize], layout: Layout) -> Result<Self> {
        Ok(Self::new(Family::Instance, shape, layout, View::per_sample(shape, layout, None)?))
    }

    /// LayerNorm over the last `normalized_axes` axes, with a weight and bias for each value in them.
    pub fn layer(shape: &[usize], normalized_axes: usize) -> Result<Self> {
        let view = View::per_row(shape, normalized_axes)?;
        Ok(Self::new(Family::Layer, shape, Layout::ChannelsLast, view))
    }

    /// RMSNorm: LayerNorm that removes no mean. PyTorch's default `eps` is the machine epsilon of
    /// the type that it computes in; set that to match it.
    pub fn rms(shape: &[usize], normalized_axes: usize) -> Result<Self> {
        Ok(Self::layer(shape, normalized_axes)?.remove_mean(false))
    }

    /// Sets what is added to the variance under the square root. The default is 1e-5.
    pub fn eps(mut self, eps: f64) -> Self {
        self.problem.eps = eps;
        self
    }

    /// Sets gamma, of [`parameter_count`](Self::parameter_count) values. The default is 1.
    pub fn weight(mut self, weight: impl Into<Input<'a>>) -> Self {
        self.problem.weight = Some(weight.into());
        self
    }

    /// Sets beta, of [`parameter_count`](Self::parameter_count) values. The default is 0.
    pub fn bias(mut self, bias: impl Into<Input<'a>>) -> Self {
        self.problem.bias = Some(bias.into());
        self
    }

    /// Sets the activation. The default is none.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.problem.activation = activation;
        self
    }

    /// Makes the activation PReLU, with a slope for each weight or one slope for all.
    pub fn prelu(mut self, slopes: impl Into<Input<'a>>) -> Self {
        self.problem.slopes = Some(slopes.into());
        self.activation(Activation::Prelu)
    }

    /// With `false`, the mean is taken as 0, even if one is given, and the variance is `mean(x^2)`.
    pub fn remove_mean(mut self, remove: bool) -> Self {
        self.problem.remove_mean = remove;
        self
    }

    /// With `true`, the input's own statistics normalise it by the unbiased variance.
    pub fn unbiased(mut self, unbiased: bool) -> Self {
        self.problem.unbiased = unbiased;
        self
    }

    /// With `true`, channel `c` is in group `c % groups`. Only GroupNorm has groups to change.
    pub fn strided_groups(mut self, strided: bool) -> Self {
        self.problem.view.axes.strided_groups = strided && self.problem.view.group_size() > 1;
        self
    }

    /// Replaces `xh` by `xh * (1 + strength * a) + strength * b` for a training step, where `seed`
    /// decides two standard normals `a` and `b` for each weight. Give backward the same seed.
    pub fn noise(mut self, strength: f64, seed: u64) -> Self {
        self.problem.noise = (strength != 0.0).then_some(Noise { strength, seed });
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
    pub fn mask(mut self, values: &'a [bool], shape: &[usize]) -> Result<Self> {
        self.problem.mask = Some(self.mask_outline(values.len(), shape)?.holding(values));
        Ok(self)
    }

    pub(super) fn mask_outline(&self, len: usize, shape: &[usize]) -> Result<Mask<'a>> {
        self.require("mask", &[Family::Batch, Family::Folded, Family::Group, Family::Instance])?;
        Mask::outline(len, shape, &self.shape, self.layout.channel_axis(&self.shape)?)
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
    pub fn offsets(mut self, offsets: &'a [usize]) -> Result<Self> {
        self.problem.view = self.view_for_offsets(offsets.len())?.packed(offsets)?;
        Ok(self)
    }

    /// The view with as many samples as `len` offsets mark.
    pub(super) fn view_for_offsets(&self, len: usize) -> Result<View<'a>> {
        self.require("offsets", &[Family::Group, Family::Instance])?;
        self.require_matrix("offsets")?;
        ensure!(len > 0, "offsets", "one more entry than samples", "none");
        let mut view = self.problem.view;
        view.axes.samples = len - 1;
        checked_product(&[view.axes.samples, view.axes.channels])?;
        Ok(view)
    }

    /// Divides DataNorm's columns into blocks of `slot_dim`. In each row, a block whose first value
    /// is below 1e-7 in magnitude is dead: it enters no sum, and its output and gradients are 0.
    pub fn slots(mut self, slot_dim: usize) -> Result<Self> {
        self.require("slot_dim", &[Family::Data])?;
        self.require_matrix("slot_dim")?;
        let columns = self.parameter_count();
        ensure!(
            slot_dim > 0 && columns.is_multiple_of(slot_dim),
            "slot_dim",
            "a divisor of the {columns} columns",
            "{slot_dim}"
        );
        self.problem.slot_dim = Some(slot_dim);
        Ok(self)
    }

    /// With `true`, a DataNorm increment counts the batch as one, as Paddle does on a GPU, instead
    /// of counting its rows. With [slots](Self::slots) a batch always counts as one.
    pub fn per_step(mut self, per_step: bool) -> Self {
        self.per_step = per_step;
        self
    }

    /// The length of the weight and of the bias.
    pub fn parameter_count(&self) -> usize {
        self.problem.view.parameters()
    }

    /// The number of means and variances, ordered by sample and then by group.
    pub fn statistic_count(&self) -> usize {
        self.problem.view.statistics()
    }

    /// The work in each pass, for data of `dtype` with or without a residual.
    pub fn costs(&self, dtype: DType, residual: bool) -> Costs {
        Costs::of(&self.problem.view, dtype, residual)
    }

    pub(super) fn require(&self, argument: &'static str, families: &[Family]) -> Result<()> {
        let family = self.family;
        ensure!(
            families.contains(&family),
            argument,
            "one of the norms {families:?}",
            "{family:?}"
        );
        Ok(())
    }

    fn require_matrix(&self, argument: &'static str) -> Result<()> {
        let shape = &self.shape;
        ensure!(shape.len() == 2, argument, "an input with 2 axes", "the shape {shape:?}");
        Ok(())
    }
}
