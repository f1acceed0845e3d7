//! What is fixed when a kernel is compiled. No size is.

use normkit::backend::Stored;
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
    /// Updates running statistics from those of all samples.
    Track,
    /// Adds an increment to DataNorm's summary.
    Absorb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// A unit is one vector wide, and each lane has its own statistic and parameters.
    Columns,
    /// A unit lies within one channel.
    Planes,
    /// A unit lies within one row, along which the parameters run.
    Rows,
    /// The columns of such rows, for the parameters' gradients.
    Across,
}

/// What a forward pass normalises by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Own,
    Measured,
    Given,
    Summary,
    Nothing,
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
    /// For WGSL: no 64-bit types, no single bytes, and a compiler that may regroup sums.
    pub portable: bool,
    /// Whether the arithmetic is in `f64`.
    pub double: bool,
    /// Threads in a cube.
    pub threads: u32,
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
    pub shared_slope: bool,
    /// Whether the output is the input's own memory.
    pub in_place: bool,
    pub mask_axes: usize,
    /// The type of each buffer that is there, by [`Role`].
    pub buffers: [Option<Stored>; Role::ALL.len()],
}

impl Variant {
    /// The threads in a cube of any kernel but a sweep.
    pub const MERGING_THREADS: u32 = 256;

    /// A kernel with no options and no buffers.
    pub fn new(job: Job, portable: bool, dtype: DType) -> Self {
        Self {
            job,
            walk: Walk::Planes,
            portable,
            double: dtype == DType::F64,
            threads: Self::MERGING_THREADS,
            resident: 1,
            width: 1,
            depth: 4,
            curve: Curve::Identity,
            source: Source::Own,
            centred: true,
            noise: false,
            shared_slope: false,
            in_place: false,
            mask_axes: 0,
            buffers: [None; Role::ALL.len()],
        }
    }

    /// What profilers show.
    pub fn name(&self) -> String {
        match self.job {
            Job::Forward | Job::Backward => format!("normkit_{:?}_{:?}", self.job, self.walk),
            job => format!("normkit_{job:?}"),
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.buffers[role as usize].is_some()
    }

    /// Its buffers, in the order that the kernel takes them.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(|&role| self.has(role))
    }

    /// The type of the arithmetic.
    pub fn real(&self) -> DType {
        if self.double { DType::F64 } else { DType::F32 }
    }

    /// The slots in a unit.
    pub fn lanes(&self) -> usize {
        if self.walks_down() { self.width } else { 1 }
    }

    pub fn walks_down(&self) -> bool {
        matches!(self.walk, Walk::Columns | Walk::Across)
    }

    /// Whether statistics belong to rows and parameters to columns.
    pub fn is_row_wise(&self) -> bool {
        matches!(self.walk, Walk::Rows | Walk::Across)
    }

    pub fn is_ragged(&self) -> bool {
        self.has(Role::Mask) || self.has(Role::Shows)
    }

    /// Whether gradients flow through the statistics.
    pub fn is_live(&self) -> bool {
        self.source == Source::Own
    }

    /// What a kernel loads from a buffer at once: values of this type, and how many.
    pub fn element(&self, role: Role) -> (Stored, usize) {
        let stored = self.buffers[role as usize].expect("one of the kernel's buffers");
        let count = match role {
            _ if role.is_tensor() => self.width,
            Role::Slopes if self.shared_slope => 1,
            Role::Weight | Role::Bias | Role::Slopes if self.is_row_wise() => self.width,
            Role::Statistics | Role::Partials | Role::Pulls | Role::Measured => 4,
            _ => 1,
        };
        match (stored, self.portable) {
            (Stored::Float(DType::F64), true) => (Stored::Float(DType::F32), 2),
            (Stored::Bool, true) => (Stored::Int32, 1),
            (Stored::Int64, true) => (Stored::Int32, 2),
            _ => (stored, count),
        }
    }
}
