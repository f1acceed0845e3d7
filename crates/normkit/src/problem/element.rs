//! The four element types.

use std::fmt::{self, Debug, Display};
use std::str::FromStr;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Error;

/// An element type, as a value. Half types are storage only: arithmetic on them is in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// IEEE half precision.
    F16,
    /// Brain floating point: the upper half of an `f32`.
    BF16,
}

/// Evaluates the body with `$element` naming the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $element = f32;
                $body
            }
            $crate::DType::F64 => {
                type $element = f64;
                $body
            }
            $crate::DType::F16 => {
                type $element = $crate::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $element = $crate::bf16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// Every type.
    pub const ALL: [Self; 4] = [Self::F32, Self::F64, Self::F16, Self::BF16];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// The name of the Rust type, which [`FromStr`] reads back.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        }
    }

    /// The largest finite value.
    pub(crate) fn max(self) -> f64 {
        with_element!(self, T => Element::to_f64(T::MAX))
    }
}

impl Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.trim().to_ascii_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "f64" | "fp64" | "float64" => Ok(Self::F64),
            "f16" | "fp16" | "float16" => Ok(Self::F16),
            "bf16" | "bfloat16" => Ok(Self::BF16),
            _ => Err(Error::invalid("dtype", "f32, f64, f16 or bf16", format!("{name:?}"))),
        }
    }
}

/// The type of the values in any buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// A type that tensors have.
    Float(DType),
    /// One byte each, which is true unless 0.
    Bool,
    /// `i32`.
    Int32,
    /// `i64`.
    Int64,
}

impl Stored {
    /// The type with this DLPack code and width, if there is one.
    #[inline]
    pub fn from_dlpack(code: u8, bits: u8) -> Option<Self> {
        Some(match (code, bits) {
            (0, 32) => Self::Int32,
            (0, 64) => Self::Int64,
            (2, 16) => Self::Float(DType::F16),
            (2, 32) => Self::Float(DType::F32),
            (2, 64) => Self::Float(DType::F64),
            (4, 16) => Self::Float(DType::BF16),
            (6, 8) => Self::Bool,
            _ => return None,
        })
    }

    /// Bytes in one value.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Bool => 1,
            Self::Int32 => 4,
            Self::Int64 => 8,
        }
    }
}

impl Display for Stored {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Float(dtype) => dtype.name(),
            Self::Bool => "bool",
            Self::Int32 => "i32",
            Self::Int64 => "i64",
        })
    }
}

/// A type that tensors and parameters can hold: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Copy + Debug + Default + PartialOrd + Send + Sync + Sealed + 'static {
    /// This type, as a value.
    const DTYPE: DType;

    /// The value of this type nearest to `value`.
    fn from_f64(value: f64) -> Self;

    /// This value, exactly.
    fn to_f64(self) -> f64;
}

/// The most values that [`Sealed`] converts at once.
pub(crate) const BLOCK: usize = 64;

/// Conversions of up to [`BLOCK`] values, which are far faster than those of single half values.
pub trait Sealed: Sized {
    fn widen(from: &[Self], to: &mut [f64]);

    fn narrow(from: &[f64], to: &mut [Self]);
}

macro_rules! element {
    ($type:ty, $dtype:ident, $narrow:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn from_f64(value: f64) -> Self {
                $narrow(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    };
}

element!(f32, F32, |value| value as f32);
element!(f64, F64, |value| value);
element!(f16, F16, f16::from_f64);
element!(bf16, BF16, bf16::from_f64);

macro_rules! full_width {
    ($($type:ty),*) => {$(
        impl Sealed for $type {
            #[inline]
            fn widen(from: &[Self], to: &mut [f64]) {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64());
            }

            #[inline]
            fn narrow(from: &[f64], to: &mut [Self]) {
                to.iter_mut().zip(from).for_each(|(to, &from)| *to = Self::from_f64(from));
            }
        }
    )*};
}

full_width!(f32, f64);

macro_rules! half_width {
    ($($type:ty: $to_singles:expr, $from_singles:expr;)*) => {$(
        impl Sealed for $type {
            fn widen(from: &[Self], to: &mut [f64]) {
                let singles = &mut [0.0; BLOCK][..from.len()];
                $to_singles(from, singles);
                f32::widen(singles, to);
            }

            #[inline(always)]
            fn narrow(from: &[f64], to: &mut [Self]) {
                let singles = &mut [0.0; BLOCK][..to.len()];
                f32::narrow(from, singles);
                $from_singles(to, singles);
            }
        }
    )*};
}

half_width! {
    f16: <[f16]>::convert_to_f32_slice, <[f16]>::convert_from_f32_slice;
    bf16: widen_bf16, narrow_bf16;
}

// `half` converts bf16 with a branch for each value, which keeps its loops scalar.
fn widen_bf16(from: &[bf16], to: &mut [f32]) {
    to.iter_mut()
        .zip(from)
        .for_each(|(to, from)| *to = f32::from_bits(u32::from(from.to_bits()) << 16));
}

#[inline(always)]
fn narrow_bf16(to: &mut [bf16], from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        let bits = if from.is_nan() { f32::NAN.to_bits() } else { from.to_bits() };
        *to = bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16);
    }
}
