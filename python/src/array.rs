//! Tensors and arrays as one description, and what the passes need from their framework.

use std::cell::RefCell;
use std::rc::Rc;
use std::thread::LocalKey;

use normkit::backend::Owner;
use normkit::{Backward, DType, Engine, Forward, Norm};
use normkit_gpu::Extras;
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::collective::Exchange;
use crate::error::{Result, Stop, bad_type, bad_value};
use crate::threads::with_engine;

pub type Object<'py> = Bound<'py, PyAny>;
pub type Shape = SmallVec<[usize; 5]>;
pub type Strides = SmallVec<[isize; 5]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Float(DType),
    Bool,
    Int32,
    Int64,
    Other,
}

impl Scalar {
    pub fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Bool | Self::Other => 1,
            Self::Int32 => 4,
            Self::Int64 => 8,
        }
    }
}

/// A tensor or array, which `object` keeps alive.
pub struct Description<'py> {
    pub name: &'static str,
    pub object: Object<'py>,
    pub data: *mut u8,
    /// Set when `data` is an address on this GPU, which the host must not follow.
    pub device: Option<&'static Owner>,
    pub scalar: Scalar,
    pub shape: Shape,
    /// In elements.
    pub strides: Strides,
    /// Whether the memory holds the values as they are: aligned, in native order and not negated.
    pub plain: bool,
    pub writable: bool,
}

/// Behind a pointer, since moving whole descriptions about would slow small calls.
pub type Array<'py> = Rc<Description<'py>>;

impl Description<'_> {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn dtype(&self) -> Result<DType> {
        match self.scalar {
            Scalar::Float(dtype) => Ok(dtype),
            _ => Err(self.wrong_type("float16, bfloat16, float32 or float64")),
        }
    }

    pub fn wrong_type(&self, expected: &str) -> Stop {
        match self.object.getattr(intern!(self.object.py(), "dtype")) {
            Ok(found) => bad_type(self.name, expected, found),
            Err(error) => error.into(),
        }
    }

    pub fn require_shape(&self, expected: &[usize]) -> Result<()> {
        if self.shape.iter().eq(expected) {
            return Ok(());
        }
        Err(bad_value(self.name, format!("the shape {expected:?}"), format!("{:?}", self.shape)))
    }

    pub fn require_writable(&self) -> Result<()> {
        if !self.writable {
            return Err(bad_value(self.name, "an array that can be written", "a read-only one"));
        }
        let steps = self.strides.iter().map(|stride| stride.unsigned_abs());
        let mut axes: SmallVec<[_; 5]> = steps.zip(self.shape.iter().copied()).collect();
        axes.retain(|&mut (_, size)| size > 1 && self.len() > 0);
        axes.sort_unstable();
        let mut reach = 0;
        for (step, size) in axes {
            if step <= reach {
                let found = format!("the strides {:?}", self.strides);
                return Err(bad_value(self.name, "elements that do not overlap", found));
            }
            reach += step * (size - 1);
        }
        Ok(())
    }
}

/// A framework that owns arrays.
pub trait Host<'py> {
    /// Whether a gradient may be the very array that was passed as `dy`.
    const SHARES_GRADIENTS: bool;

    /// This thread's engine, on the framework's threads.
    const ENGINE: &'static LocalKey<RefCell<Engine>>;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>>;

    /// A fresh array with the type and shape of `like`, and with these dense strides.
    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>>;

    fn assign(&self, destination: &Array<'py>, source: &Array<'py>) -> Result<()>;

    /// Tells the framework of a write that it did not see.
    fn mark_changed(&self, array: &Array<'py>) -> Result<()>;

    /// Runs a forward pass over `x`. Only a GPU's arrays make `extras`. Returns how many values a
    /// channel the ranks of an exchange had, if the host learns that.
    fn forward<'a>(
        &self,
        x: &Array<'py>,
        norm: &Norm<'a>,
        pass: Forward<'a>,
        _extras: Extras<'a>,
        exchange: Option<&Exchange>,
    ) -> Result<Option<u64>> {
        let (py, elements) = (x.object.py(), x.len());
        let Some(exchange) = exchange else {
            with_engine(py, Self::ENGINE, elements, |engine| norm.forward(engine, pass))?;
            return Ok(None);
        };
        exchange.serve(|link| {
            with_engine(py, Self::ENGINE, elements, |engine| {
                norm.forward_across(engine, pass, link).map(Some)
            })
        })
    }

    fn backward<'a>(
        &self,
        x: &Array<'py>,
        norm: &Norm<'a>,
        pass: Backward<'a>,
        _extras: Extras<'a>,
        exchange: Option<&Exchange>,
    ) -> Result<()> {
        let (py, elements) = (x.object.py(), x.len());
        let Some(exchange) = exchange else {
            return Ok(with_engine(py, Self::ENGINE, elements, |engine| {
                norm.backward(engine, pass)
            })?);
        };
        exchange.serve(|link| {
            with_engine(py, Self::ENGINE, elements, |engine| {
                norm.backward_across(engine, pass, link)
            })
        })
    }

    fn read_optional(
        &self,
        name: &'static str,
        object: &Object<'py>,
    ) -> Result<Option<Array<'py>>> {
        if object.is_none() { Ok(None) } else { self.read(name, object).map(Some) }
    }
}
