//! One call to a norm, as plain data.

use normkit::{Activation, DType, Estimator, Layout, Momentum, Preset};

use crate::{Distribution, Placement};

/// Which norm a case runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// BatchNorm.
    Batch,
    /// BatchNorm over a matrix of active sites.
    Sparse,
    /// `act(scale * x + offset)`, with the weight as the scale and the bias as the offset.
    Folded,
    /// DataNorm.
    Data,
    /// GroupNorm.
    Group,
    /// InstanceNorm.
    Instance,
    /// LayerNorm.
    Layer,
    /// RMSNorm.
    Rms,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 8] = [
        Self::Batch,
        Self::Sparse,
        Self::Folded,
        Self::Data,
        Self::Group,
        Self::Instance,
        Self::Layer,
        Self::Rms,
    ];

    /// Its name in lower case.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether it is layer or RMS norm, which have no layout unless [`Case::over_channels`] is set.
    pub fn is_row_wise(self) -> bool {
        matches!(self, Self::Layer | Self::Rms)
    }

    /// Whether it can keep running statistics.
    pub fn has_running_statistics(self) -> bool {
        matches!(self, Self::Batch | Self::Sparse | Self::Instance)
    }
}

/// What a case normalises by. DataNorm always uses its summary, and the folded form nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistics {
    /// The input's own statistics.
    Own,
    /// The input's own, which also update the running ones.
    Tracked(Momentum, Estimator),
    /// The running statistics.
    Given,
}

impl Statistics {
    /// Training as PyTorch's BatchNorm does it.
    pub const TRAINING: Self =
        Self::Tracked(Preset::PYTORCH.momentum, Preset::PYTORCH.running_variance);
}

/// Which positions of a padded input count.
#[derive(Clone, Debug)]
pub struct Mask {
    /// In the order of [`Case::shape`], with 1 for the channels and wherever it broadcasts.
    pub shape: Vec<usize>,
    /// Its values.
    pub pattern: MaskPattern,
    /// What the input, the residual and `dy` hold where it is false.
    pub padding: f64,
}

/// How a mask's values are made.
#[derive(Clone, Copy, Debug)]
pub enum MaskPattern {
    /// Each is true with this probability.
    Scattered(f64),
    /// This share at the start of each sample is true.
    Prefix(f64),
}

/// Which elements share a value of a scale, a shift or a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Those that share a weight.
    All,
    /// Those that share a weight and an index along the first axis.
    Sample,
    /// None.
    Element,
}

/// A scale, a shift or a gate.
#[derive(Clone, Debug)]
pub struct Modulation {
    /// How it broadcasts.
    pub sharing: Sharing,
    /// Its type, and its gradient's.
    pub dtype: DType,
    /// Its values.
    pub values: Distribution,
    /// Where it and its gradient lie.
    pub placement: Placement,
}

impl Modulation {
    /// Dense, random values.
    pub fn new(sharing: Sharing, dtype: DType) -> Self {
        let values = Distribution::Uniform { low: -1.5, high: 1.5 };
        Self { sharing, dtype, values, placement: Placement::default() }
    }
}

/// Which gradients a case asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gradients {
    /// The input's.
    pub dx: bool,
    /// The residual's, if there is one.
    pub dresidual: bool,
    /// The weight's.
    pub dweight: bool,
    /// The bias's.
    pub dbias: bool,
    /// The slopes', if the activation is PReLU.
    pub dslopes: bool,
    /// The scale's, the shift's and the gate's, where there is one.
    pub dmodulations: [bool; 3],
    /// The branch's, if there is one.
    pub dbranch: bool,
}

impl Gradients {
    /// Every gradient.
    pub const ALL: Self = Self::each(true);
    /// No backward pass.
    pub const NONE: Self = Self::each(false);

    const fn each(on: bool) -> Self {
        let [dx, dresidual, dweight, dbias, dslopes, dbranch] = [on; 6];
        Self { dx, dresidual, dweight, dbias, dslopes, dmodulations: [on; 3], dbranch }
    }
}

/// Where each tensor lies in its buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placements {
    /// The input.
    pub x: Placement,
    /// The output.
    pub y: Placement,
    /// The residual.
    pub residual: Placement,
    /// The output's gradient.
    pub dy: Placement,
    /// The input's gradient.
    pub dx: Placement,
    /// The residual's gradient.
    pub dresidual: Placement,
    /// The branch, and its gradient.
    pub branch: Placement,
    /// The total, and its gradient.
    pub total: Placement,
    /// Elements from a 64-byte boundary to each vector of parameters, statistics or gradients.
    pub vectors: usize,
}

/// A forward pass and perhaps a backward pass, with the recipe for their inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// The norm.
    pub operation: Operation,
    /// The input's shape in PyTorch's order, `[batch, channels, ...]`, whatever the layout.
    pub shape: Vec<usize>,
    /// Where the channels are in memory.
    pub layout: Layout,
    /// The type of the tensors.
    pub dtype: DType,
    /// The type of the parameters, their gradients and the running statistics.
    pub parameter_dtype: DType,
    /// The activation.
    pub activation: Activation,
    /// Whether PReLU has one slope for all channels.
    pub shared_slope: bool,
    /// What it normalises by.
    pub statistics: Statistics,
    /// Added to the variance, or to DataNorm's increments.
    pub eps: f64,
    /// Whether the mean is removed. RMSNorm never removes it.
    pub remove_mean: bool,
    /// Whether the input's own statistics use the unbiased variance.
    pub unbiased: bool,
    /// GroupNorm's groups.
    pub groups: usize,
    /// Whether channel `c` is in group `c % groups`.
    pub strided_groups: bool,
    /// How many trailing axes layer and RMS norm cover.
    pub normalized_axes: usize,
    /// Whether they cover the channels instead.
    pub over_channels: bool,
    /// Whether `eps` is the least deviation, instead of being added to the variance.
    pub eps_is_floor: bool,
    /// Added to the weight.
    pub weight_offset: f64,
    /// The scale, the shift and the gate.
    pub modulations: [Option<Modulation>; 3],
    /// The values of the branch that is added to the input, if there is one.
    pub branch: Option<Distribution>,
    /// The values of that sum's gradient, if it has one.
    pub dtotal: Option<Distribution>,
    /// The strength of sparse BatchNorm's noise.
    pub noise: f64,
    /// The positions that count, if not all.
    pub mask: Option<Mask>,
    /// Where packed samples start and end.
    pub offsets: Option<Vec<usize>>,
    /// The width of DataNorm's slots.
    pub slot_dim: Option<usize>,
    /// The share of slots whose show count is made dead.
    pub dead_slots: f64,
    /// Whether DataNorm yields an increment.
    pub increment: bool,
    /// Whether that increment counts the batch as one.
    pub per_step: bool,
    /// Whether the output replaces a copy of the input.
    pub in_place: bool,
    /// The gradients to compute.
    pub gradients: Gradients,
    /// Strides and alignments.
    pub placements: Placements,
    /// The input's values.
    pub x: Distribution,
    /// The values of the output's gradient.
    pub dy: Distribution,
    /// The residual's values, if there is one.
    pub residual: Option<Distribution>,
    /// The weight's values, if there is one.
    pub weight: Option<Distribution>,
    /// The bias's values, if there is one.
    pub bias: Option<Distribution>,
    /// The running means before the call, or the means of DataNorm's summary.
    pub running_mean: Distribution,
    /// The running variances before the call, or `1 / scale^2` of DataNorm's summary.
    pub running_var: Distribution,
    /// Decides all random values.
    pub seed: u64,
}

impl Case {
    /// A training step in `f32` on dense, aligned, random data, with a weight and a bias.
    pub fn new(operation: Operation, shape: &[usize]) -> Self {
        Self {
            operation,
            shape: shape.to_vec(),
            layout: Layout::ChannelsFirst,
            dtype: DType::F32,
            parameter_dtype: DType::F32,
            activation: Activation::Identity,
            shared_slope: false,
            statistics: Statistics::Own,
            eps: if operation == Operation::Data { 1e-4 } else { 1e-5 },
            remove_mean: true,
            unbiased: false,
            groups: 1,
            strided_groups: false,
            normalized_axes: 1,
            over_channels: false,
            eps_is_floor: false,
            weight_offset: 0.0,
            modulations: [None, None, None],
            branch: None,
            dtotal: None,
            noise: 0.0,
            mask: None,
            offsets: None,
            slot_dim: None,
            dead_slots: 0.3,
            increment: operation == Operation::Data,
            per_step: false,
            in_place: false,
            gradients: Gradients::ALL,
            placements: Placements::default(),
            x: Distribution::STANDARD,
            dy: Distribution::STANDARD,
            residual: None,
            weight: Some(Distribution::Uniform { low: 0.5, high: 1.5 }),
            bias: Some(Distribution::Uniform { low: -0.5, high: 0.5 }),
            running_mean: Distribution::Uniform { low: -0.5, high: 0.5 },
            running_var: Distribution::Uniform { low: 0.5, high: 2.0 },
            seed: 0,
        }
    }

    /// The number of elements in the input.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there is a backward pass.
    pub fn has_backward(&self) -> bool {
        self.gradients != Gradients::NONE
    }

    /// Whether the input is normalised by its own statistics.
    pub fn uses_own_statistics(&self) -> bool {
        !matches!(self.operation, Operation::Folded | Operation::Data)
            && self.statistics != Statistics::Given
    }

    /// Whether it normalises trailing axes, and so has neither channels nor a layout.
    pub fn normalizes_rows(&self) -> bool {
        self.operation.is_row_wise() && !self.over_channels
    }

    /// The shape of a scale, a shift or a gate, in the order of [`shape`](Self::shape).
    pub fn shape_of(&self, modulation: &Modulation) -> Vec<usize> {
        let rank = self.shape.len();
        let weights = if self.normalizes_rows() { rank - self.normalized_axes..rank } else { 1..2 };
        let size = |(axis, &size)| match modulation.sharing {
            Sharing::Element => size,
            Sharing::Sample if axis == 0 => size,
            _ if weights.contains(&axis) => size,
            _ => 1,
        };
        self.shape.iter().enumerate().map(size).collect()
    }

    /// Puts the axes of the input's shape, or of one that broadcasts to it, in memory order.
    pub fn in_memory_order(&self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        if self.layout == Layout::ChannelsLast && !self.normalizes_rows() && shape.len() > 2 {
            shape[1..].rotate_left(1);
        }
        shape
    }
}
