//! Tensors and arrays as one description, and what the passes need from their framework.

use std::collections::BTreeSet;
use std::ops::Range;

use normkit::backend::{Owner, Stored};
use normkit::{DType, Operands, Saved, Strided};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::collective::Exchange;
use crate::error::{Result, Stop, bad_type};
use crate::lookup::intern;

pub type Object<'py> = Bound<'py, PyAny>;
pub type Shape = SmallVec<[usize; 6]>;
pub type Strides = SmallVec<[isize; 6]>;

/// A tensor or array, which `object` keeps alive.
pub struct Array<'py> {
    pub object: Object<'py>,
    pub data: *mut u8,
    /// Set when `data` is an address on this GPU, which the host must not follow.
    pub device: Option<&'static Owner>,
    /// `None` for a type that no operand has.
    pub stored: Option<Stored>,
    pub shape: Shape,
    /// In elements.
    pub strides: Strides,
    /// Whether the memory holds the values as they are: in native order and not negated.
    pub plain: bool,
    pub writable: bool,
}

impl Array<'_> {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn strided(&self, stored: Stored) -> Strided<'static, '_> {
        let Self { data, device, ref shape, ref strides, .. } = *self;
        Strided { data, stored, shape, strides, device }
    }

    /// Whether they have an element in common. Two columns of one matrix have none.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        if self.len().min(other.len()) == 0 || ours.end <= theirs.start || theirs.end <= ours.start
        {
            return false;
        }
        let (few, many) = if self.len() < other.len() { (self, other) } else { (other, self) };
        let starts = BTreeSet::from_iter(few.addresses());
        many.addresses()
            .any(|at| starts.range(at + 1 - few.size()..at + many.size()).next().is_some())
    }

    fn size(&self) -> isize {
        self.stored.map_or(1, Stored::size) as isize
    }

    fn span(&self) -> Range<isize> {
        let reaches = self.shape.iter().zip(&self.strides);
        let reaches = reaches.map(|(&len, step)| (len as isize - 1) * step * self.size());
        let start = self.data as isize;
        reaches
            .fold(start..start + self.size(), |all, by| all.start + by.min(0)..all.end + by.max(0))
    }

    fn addresses(&self) -> impl Iterator<Item = isize> {
        (0..self.len()).map(|index| {
            let step = |(at, rest): (isize, usize), (len, stride): (&usize, &isize)| {
                (at + (rest % len) as isize * stride * self.size(), rest / len)
            };
            self.shape.iter().zip(&self.strides).fold((self.data as isize, index), step).0
        })
    }

    #[cold]
    pub fn wrong_type(&self, name: &str, expected: &str) -> Stop {
        let dtype = self.object.getattr(intern!(self.object.py(), "dtype"));
        bad_type(name, expected, dtype.as_ref().unwrap_or(&self.object))
    }
}

/// A pass, with its record.
pub enum Pass<'a> {
    Forward(Option<&'a mut Saved>),
    Backward(&'a Saved),
    Repeat(&'a Saved),
}

/// A framework that owns arrays, on one device.
pub trait Host<'py> {
    /// Whether it has autograd: then gradients may share an array, and Python promotes mixed types.
    const HAS_AUTOGRAD: bool;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>>;

    /// A fresh array with the type and shape of `like`, and with these dense strides.
    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>>;

    /// The same in another type, where a pass can write that beside x.
    fn empty_as(&self, _like: &Array<'py>, _strides: &[isize], _: DType) -> Result<Array<'py>> {
        Err(Stop::Declined)
    }

    /// Whether autocast makes the output `f32` beside this x.
    fn widens(&self, _spec: &Object<'py>, _x: &Array<'py>) -> Result<bool> {
        Ok(false)
    }

    fn assign(&self, destination: &Object<'py>, source: &Object<'py>) -> Result<()>;

    /// Tells the framework of writes that it did not see.
    fn mark_changed(&self, _arrays: &[Object<'py>]) -> Result<()> {
        Ok(())
    }

    fn run(
        &self,
        py: Python<'py>,
        operands: &mut Operands,
        pass: Pass,
        exchange: Option<&Exchange>,
    ) -> Result<()>;
}
