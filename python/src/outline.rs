//! Arrays that are only a shape and a type, for checking a call that the engine will not run.

use std::cell::Cell;
use std::ptr;

use normkit::backend::Stored;
use normkit::{DType, Operands, Strided};
use pyo3::prelude::*;

use crate::array::{Array, Host, Object, Pass, Shape, Strides};
use crate::collective::Exchange;
use crate::error::{Result, extract};

/// A device of which nothing is read. It only hands out addresses that do not overlap.
#[derive(Default)]
pub struct Outline {
    used: Cell<usize>,
}

const TYPES: [(&str, Stored); 7] = [
    ("float16", Stored::Float(DType::F16)),
    ("bfloat16", Stored::Float(DType::BF16)),
    ("float32", Stored::Float(DType::F32)),
    ("float64", Stored::Float(DType::F64)),
    ("bool", Stored::Bool),
    ("int32", Stored::Int32),
    ("int64", Stored::Int64),
];

impl Outline {
    fn array<'py>(
        &self,
        object: Object<'py>,
        stored: Option<Stored>,
        shape: Shape,
        strides: Strides,
    ) -> Array<'py> {
        let bytes = shape.iter().fold(8usize, |bytes, &size| bytes.wrapping_mul(size.max(1)));
        let data =
            ptr::without_provenance_mut(self.used.replace(self.used.get().wrapping_add(bytes)));
        Array {
            object,
            data,
            device: Some(&()),
            stored,
            shape,
            strides,
            plain: true,
            writable: true,
        }
    }
}

impl<'py> Host<'py> for Outline {
    const HAS_AUTOGRAD: bool = false;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        let (shape, dtype): (Vec<usize>, Object) = extract(name, "sizes and a type", object)?;
        let spelled = dtype.to_string();
        let stored = TYPES.iter().find(|(name, _)| spelled.rsplit('.').next() == Some(name));
        let strides = Strided::row_major(&shape);
        Ok(self.array(dtype, stored.map(|&(_, stored)| stored), shape.into(), strides))
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        Ok(self.array(like.object.clone(), like.stored, like.shape.clone(), strides.into()))
    }

    fn assign(&self, _: &Object<'py>, _: &Object<'py>) -> Result<()> {
        Ok(())
    }

    fn run(
        &self,
        _: Python<'py>,
        operands: &mut Operands,
        _: Pass,
        _: Option<&Exchange>,
    ) -> Result<()> {
        Ok(operands.check_forward(true).map(drop)?)
    }
}
