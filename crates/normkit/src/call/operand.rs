//! The table of the buffers that a call can name.

use super::Kind;
use crate::problem::{DType, Stored};

/// What an operand holds, which decides its shape and type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The shape, layout and type of x.
    Tensor,
    /// A value for each weight.
    Parameter,
    /// That, or one value for all.
    Slopes,
    /// A shape that broadcasts to that of x.
    Modulation,
    Mask,
    Offsets,
    Counter,
    /// An `f64` for each weight.
    Summary,
    /// Three rows like that.
    Increment,
    /// Four numbers a statistic, in the type of the arithmetic.
    Moments,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Forward,
    Backward,
    /// Only measures x.
    Statistics,
    /// Makes a recorded pass's output again.
    Repeat,
}

macro_rules! operands {
    ($($(#[$doc:meta])* $operand:ident $name:literal $role:ident [$($pass:ident)*];)*) => {
        /// The name of one of a call's buffers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Operand {
            $($(#[$doc])* $operand,)*
        }

        impl Operand {
            /// Every operand, inputs before outputs.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$operand),*];

            /// Its name in errors and in Python.
            #[inline]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$operand => $name,)*
                }
            }

            /// The operand with this [name](Self::name).
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$operand),)*
                    _ => None,
                }
            }

            #[inline]
            pub(crate) const fn role(self) -> Role {
                match self {
                    $(Self::$operand => Role::$role,)*
                }
            }
        }

        impl Pass {
            /// A bit for each operand that the pass can take.
            #[inline]
            pub(super) const fn operands(self) -> u64 {
                const fn of(pass: Pass) -> u64 {
                    0 $(| (matches!(pass, $(Pass::$pass)|*) as u64) << Operand::$operand as u32)*
                }
                use Pass::{Backward, Forward, Repeat, Statistics};
                const EACH: [u64; 4] = [of(Forward), of(Backward), of(Statistics), of(Repeat)];
                EACH[self as usize]
            }
        }
    };
}

operands! {
    /// Gamma.
    Weight "weight" Parameter [Forward Backward Statistics Repeat];
    /// Beta.
    Bias "bias" Parameter [Forward Backward Statistics Repeat];
    /// PReLU's slopes.
    Slopes "slopes" Slopes [Forward Backward Statistics Repeat];
    /// Multiplies the normalised value, as `1 + scale`.
    Scale "scale" Modulation [Forward Backward Statistics Repeat];
    /// Added after that.
    Shift "shift" Modulation [Forward Backward Statistics Repeat];
    /// Multiplies the branch.
    Gate "gate" Modulation [Forward Backward Statistics Repeat];
    /// Booleans that mark the positions that count.
    Mask "mask" Mask [Forward Backward Statistics Repeat];
    /// Where each packed sample starts, and then the row count.
    Offsets "offsets" Offsets [Forward Backward Statistics Repeat];
    /// The input. Without it, `Y` is changed in place. After an add, later passes take the total.
    X "x" Tensor [Forward Backward Statistics Repeat];
    /// Added before the activation.
    Residual "residual" Tensor [Forward Backward Repeat];
    /// Added to x before the norm.
    Branch "branch" Tensor [Forward Backward];
    /// The gradient of `Y`.
    Dy "dy" Tensor [Backward];
    /// The gradient of `Total`.
    Dtotal "dtotal" Tensor [Backward];
    /// Normalised by, unless the call updates it.
    RunningMean "running_mean" Parameter [Forward];
    /// Likewise.
    RunningVar "running_var" Parameter [Forward];
    /// One `i64` that counts the batches in the running statistics, for a cumulative average.
    Counter "num_batches_tracked" Counter [Forward];
    /// The first part of DataNorm's summary.
    BatchSize "batch_size" Summary [Forward];
    /// The second.
    BatchSum "batch_sum" Summary [Forward];
    /// The third.
    BatchSquareSum "batch_square_sum" Summary [Forward];
    /// On a GPU, the moments that one pass measures and another normalises by.
    Moments "moments" Moments [Forward Statistics];
    /// Receives DataNorm's increment: three rows, in the summary's order.
    Increment "increment" Increment [Forward];
    /// The output.
    Y "y" Tensor [Forward Repeat];
    /// Receives `x + gate * branch`.
    Total "total" Tensor [Forward];
    /// The gradient of `X`.
    Dx "dx" Tensor [Backward];
    /// That of `Weight`.
    Dweight "dweight" Parameter [Backward];
    /// That of `Bias`.
    Dbias "dbias" Parameter [Backward];
    /// That of `Residual`.
    Dresidual "dresidual" Tensor [Backward];
    /// That of `Slopes`.
    Dslopes "dslopes" Slopes [Backward];
    /// That of `Scale`.
    Dscale "dscale" Modulation [Backward];
    /// That of `Shift`.
    Dshift "dshift" Modulation [Backward];
    /// That of `Branch`. Without a gate it equals `Dx`.
    Dbranch "dbranch" Tensor [Backward];
    /// That of `Gate`.
    Dgate "dgate" Modulation [Backward];
}

/// A bit for each of the named operands.
macro_rules! bits {
    ($($operand:ident)*) => { 0 $(| $crate::Operand::$operand.bit())* };
}
pub(super) use bits;

impl Operand {
    /// Each input that has a gradient, with that gradient.
    pub const GRADIENTS: [(Self, Self); 9] = [
        (Self::X, Self::Dx),
        (Self::Weight, Self::Dweight),
        (Self::Bias, Self::Dbias),
        (Self::Residual, Self::Dresidual),
        (Self::Slopes, Self::Dslopes),
        (Self::Scale, Self::Dscale),
        (Self::Shift, Self::Dshift),
        (Self::Branch, Self::Dbranch),
        (Self::Gate, Self::Dgate),
    ];

    /// The parts of DataNorm's summary.
    pub const SUMMARY: [Self; 3] = [Self::BatchSize, Self::BatchSum, Self::BatchSquareSum];

    /// Whether it has the shape, the layout and the type of x.
    #[inline]
    pub fn is_like_x(self) -> bool {
        self.role() == Role::Tensor
    }

    /// Whether its axes are those of x, and lie in memory in the same order.
    #[inline]
    pub fn follows_x(self) -> bool {
        matches!(self.role(), Role::Tensor | Role::Modulation | Role::Mask)
    }

    /// Whether a device takes it in this other type than x's: what follows the norm may be in `f32`
    /// beside a half x, and what is added may be half beside an x in `f32`.
    #[inline]
    pub fn mixes(self, own: DType, x: DType) -> bool {
        match (own.size(), x.size()) {
            (4, 2) => self.bit() & bits!(Y Dy Residual Dresidual) != 0,
            (2, 4) => self.bit() & bits!(Residual Dresidual Branch Dbranch) != 0,
            _ => false,
        }
    }

    /// Whether it can hold values of this type.
    #[inline]
    pub fn takes(self, stored: Stored) -> bool {
        match self.role() {
            Role::Mask => stored == Stored::Bool,
            Role::Offsets => matches!(stored, Stored::Int32 | Stored::Int64),
            Role::Counter => stored == Stored::Int64,
            Role::Summary | Role::Increment => stored == Stored::Float(DType::F64),
            _ => matches!(stored, Stored::Float(_)),
        }
    }

    /// Those types, in words.
    pub fn types(self) -> &'static str {
        match self.role() {
            Role::Mask => "booleans",
            Role::Offsets => "int32 or int64",
            Role::Counter => "int64",
            Role::Summary | Role::Increment => "float64",
            _ => "float16, bfloat16, float32 or float64",
        }
    }

    pub(super) const fn bit(self) -> u64 {
        1 << self as u32
    }

    /// The operands whose bits are set.
    #[inline]
    pub(super) fn each(mut bits: u64) -> impl Iterator<Item = Self> {
        static ALL: [Operand; Operand::ALL.len()] = Operand::ALL;
        std::iter::from_fn(move || {
            let first = ALL.get(bits.trailing_zeros() as usize).copied();
            bits &= bits.wrapping_sub(1);
            first
        })
    }
}

pub(super) const RUNNING: u64 = bits!(RunningMean RunningVar Counter);
pub(super) const SUMMARY: u64 = bits!(BatchSize BatchSum BatchSquareSum);
const MODULATION: u64 = bits!(Scale Shift Dscale Dshift);
const ADD: u64 = bits!(Branch Gate Total Dtotal Dbranch Dgate);

impl Kind {
    /// A bit for each operand that this norm can take.
    #[inline]
    pub(super) fn operands(self) -> u64 {
        let some = RUNNING | SUMMARY | MODULATION | ADD | bits!(Mask Offsets Moments Increment);
        !some
            | match self {
                Self::Batch => RUNNING | bits!(Mask Moments),
                Self::Instance => RUNNING | bits!(Mask Offsets Moments),
                Self::Group { .. } => MODULATION | bits!(Mask Offsets Moments),
                Self::Layer { .. } | Self::Channel => MODULATION | ADD | bits!(Moments),
                Self::Folded => bits!(Mask),
                Self::Data { .. } => SUMMARY | bits!(Increment),
            }
    }
}
