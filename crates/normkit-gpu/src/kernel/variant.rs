//! What is fixed when a kernel is compiled. No size is.

use normkit::backend::{Source, Stored};
use normkit::{Activation, DType};

use super::Role;

/// The most axes that a mask may have once neighbours that broadcast alike are merged.
pub const MASK_AXES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    /// Measures units, or normalises them, or both.
    Forward,
    /// Sums units' gradients, or writes the input's, or both.
    Backward,
    /// Merges the moments of a statistic's units.
    MergeMoments,
    /// Adds up the gradient sums of a statistic's or a parameter's units.
    MergeSums,
    /// Adds up those of a sample's parameter, for the gradients of a scale, a shift and a gate.
    MergeModulation,
    /// Updates running statistics from those of all samples.
    Track,
    /// The same for a cumulative average, which takes a batch in all channels or in none.
    Average,
    /// Adds an increment to DataNorm's summary.
    Absorb,
}

/// The shape of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// It is one vector wide, and each lane is a slot.
    Columns,
    /// It lies within one channel.
    Planes,
    /// It lies within one row, along which the parameters run.
    Rows,
    /// It has the same vector from each of a row's planes, and each lane is a slot.
    Stacks,
}

/// What is the same throughout a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Focus {
    /// The statistic and the parameters, as in a channel.
    Both,
    /// The statistic of a layer or RMS norm.
    Statistic,
    /// Such a norm's parameters, for their gradients.
    Parameter,
}

/// How a kernel reaches a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// It is like `x`, and is read or written in vectors.
    Tensor,
    /// It has a value for each lane of a vector.
    Vectors,
    /// Value by value.
    Values,
    /// Four values at a time: moments or sums.
    Fours,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub stored: Stored,
    pub form: Form,
}

/// An activation without its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Curve {
    Identity,
    Relu,
    Leaky,
    Clamped,
    Prelu,
    Elu,
    Sigmoid,
    Tanh,
    HardSigmoid,
    HardSwish,
    Silu,
    Gelu,
    GeluTanh,
}

impl Curve {
    /// The curve and its settings, if the kernels have it.
    pub fn of(activation: Activation) -> Option<(Self, [f64; 2])> {
        let plain = |curve| (curve, [0.0; 2]);
        Some(match activation {
            Activation::Identity => plain(Self::Identity),
            Activation::Relu => plain(Self::Relu),
            Activation::LeakyRelu(slope) => (Self::Leaky, [slope, 0.0]),
            Activation::ClampedRelu(max) => (Self::Clamped, [max, 0.0]),
            Activation::Prelu => plain(Self::Prelu),
            Activation::Elu(alpha) => (Self::Elu, [alpha, 0.0]),
            Activation::Sigmoid => plain(Self::Sigmoid),
            Activation::Tanh => plain(Self::Tanh),
            Activation::HardSigmoid { alpha, beta } => (Self::HardSigmoid, [alpha, beta]),
            Activation::HardSwish => plain(Self::HardSwish),
            Activation::Silu => plain(Self::Silu),
            Activation::Gelu => plain(Self::Gelu),
            Activation::GeluTanh => plain(Self::GeluTanh),
            _ => return None,
        })
    }
}

/// One compiled kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub job: Job,
    pub walk: Walk,
    pub focus: Focus,
    /// For WGSL: no 64-bit types, no single bytes, and a compiler that may regroup sums.
    pub portable: bool,
    /// Whether one instruction rounds two values to a half type. The compiler sets it.
    pub rounds_pairs: bool,
    /// Whether the arithmetic is in `f64`.
    pub double: bool,
    /// Cubes that must fit on one multiprocessor, which bounds their registers.
    pub resident: u32,
    /// Values in a vector.
    pub width: usize,
    /// Vectors that a thread loads before it uses the first.
    pub depth: u32,
    pub curve: Curve,
    pub source: Source,
    /// Whether the mean is removed.
    pub centred: bool,
    pub noise: bool,
    pub offsets_weight: bool,
    /// Whether a parameter's sums take in the scale, value by value.
    pub scales_sums: bool,
    /// Whether they include the gate's.
    pub sums_gate: bool,
    /// Which of a parameter's four sums a band keeps, or a merge finds in bands' partials.
    pub tallies: [bool; 4],
    pub shared_slope: bool,
    /// Whether an output is an input's own memory.
    pub in_place: bool,
    pub mask_axes: usize,
    /// Whether each lane has a value of the mask, or may have a slot of DataNorm's, to itself.
    pub by_lane: bool,
    /// The buffers that are there, by [`Role`].
    pub buffers: [Option<Buffer>; Role::ALL.len()],
}

impl Variant {
    /// The threads in a cube.
    pub const THREADS: u32 = 256;

    /// A kernel with no options and no buffers.
    pub fn new(job: Job, portable: bool, dtype: DType) -> Self {
        Self {
            job,
            walk: Walk::Planes,
            focus: Focus::Both,
            portable,
            rounds_pairs: false,
            double: dtype == DType::F64,
            resident: 1,
            width: 1,
            depth: 4,
            curve: Curve::Identity,
            source: Source::Own,
            centred: true,
            noise: false,
            offsets_weight: false,
            scales_sums: false,
            sums_gate: false,
            tallies: [false; 4],
            shared_slope: false,
            in_place: false,
            mask_axes: 0,
            by_lane: false,
            buffers: [None; Role::ALL.len()],
        }
    }

    /// What profilers show.
    pub fn name(&self) -> String {
        match (self.job, self.focus) {
            (_, Focus::Parameter) => format!("normkit_Parameters_{:?}", self.walk),
            (Job::Backward, _) if self.is_banded() => format!("normkit_Bands_{:?}", self.walk),
            (Job::Forward | Job::Backward, _) => format!("normkit_{:?}_{:?}", self.job, self.walk),
            (job, _) => format!("normkit_{job:?}"),
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.buffers[role as usize].is_some()
    }

    pub fn has_as(&self, role: Role, form: Form) -> bool {
        self.buffers[role as usize].is_some_and(|buffer| buffer.form == form)
    }

    pub fn stored(&self, role: Role) -> Stored {
        self.buffers[role as usize].expect("one of the kernel's buffers").stored
    }

    /// Its buffers, in the order that the kernel takes them.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(|&role| self.has(role))
    }

    /// The type of the arithmetic.
    pub fn real(&self) -> DType {
        if self.double { DType::F64 } else { DType::F32 }
    }

    /// The device's widest type.
    pub fn wide(&self) -> DType {
        if self.portable { DType::F32 } else { DType::F64 }
    }

    /// The slots in a unit.
    pub fn lanes(&self) -> usize {
        if self.walks_down() { self.width } else { 1 }
    }

    pub fn walks_down(&self) -> bool {
        matches!(self.walk, Walk::Columns | Walk::Stacks)
    }

    /// The same merge, for its cubes that add up a parameter over all samples.
    pub fn by_parameter(self) -> Self {
        Self { focus: Focus::Parameter, ..self }
    }

    pub fn is_banded(&self) -> bool {
        self.tallies.contains(&true)
    }

    pub fn tallies_before(&self, part: usize) -> usize {
        self.tallies[..part].iter().filter(|&&is_kept| is_kept).count()
    }

    pub fn is_ragged(&self) -> bool {
        self.has(Role::Mask) || self.has(Role::Shows)
    }

    /// Whether gradients flow through the statistics.
    pub fn is_live(&self) -> bool {
        self.source == Source::Own
    }

    /// How many of a buffer's values a kernel loads at once.
    pub fn count(&self, role: Role) -> usize {
        match self.buffers[role as usize].map(|buffer| buffer.form) {
            Some(Form::Tensor | Form::Vectors) => self.width,
            Some(Form::Fours) => 4,
            _ => 1,
        }
    }

    /// The bytes in that. WGSL loads at least a word of booleans.
    pub fn bytes(&self, role: Role) -> usize {
        let (stored, count) = (self.stored(role), self.count(role));
        if self.portable && stored == Stored::Bool { 4 } else { stored.size() * count }
    }

    /// The half type that a buffer holds as bits. So CUDA C++ needs none of NVIDIA's headers.
    pub fn packed(&self, role: Role) -> Option<DType> {
        match self.stored(role) {
            Stored::Float(dtype) if dtype.size() == 2 && !self.portable => Some(dtype),
            _ => None,
        }
    }
}
