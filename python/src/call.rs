//! The `Call` tuple of `normkit/_call.py`.

use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;
use pyo3::types::{PyNone, PyTuple};

use crate::array::Object;
use crate::error::{Result, bad_type, bad_value};

/// The tuple's fields, in its order.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    X,
    Weight,
    Bias,
    Residual,
    Slopes,
    Mask,
    Offsets,
    Kind,
    Eps,
    Activation,
    Size,
    Training,
    Momentum,
    RunningMean,
    RunningVar,
    Counter,
    ChannelAxis,
    Out,
    Summary,
    Increment,
    PerStep,
    Noise,
    Exchange,
}

pub struct Call<'a, 'py> {
    fields: &'a Bound<'py, PyTuple>,
    len: usize,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(fields: &'a Bound<'py, PyTuple>) -> Self {
        Self { fields, len: fields.len() }
    }

    pub fn py(&self) -> Python<'py> {
        self.fields.py()
    }

    /// A tuple may stop short, and the fields that it leaves out are `None`.
    pub fn get(&self, field: Field) -> Borrowed<'a, 'py, PyAny> {
        if field as usize >= self.len {
            // SAFETY: the pointer is to `None`, which outlives every borrow.
            return unsafe { Borrowed::from_ptr(self.py(), PyNone::get(self.py()).as_ptr()) };
        }
        self.fields.get_borrowed_item(field as usize).expect("an index within the tuple")
    }

    pub fn flag(&self, field: Field) -> Result<bool> {
        Ok(self.get(field).is_truthy()?)
    }
}

pub fn extract<'py, T: FromPyObjectOwned<'py>>(
    name: &str,
    expected: &str,
    object: &Object<'py>,
) -> Result<T> {
    object.extract().map_err(|_| bad_type(name, expected, format!("{object:?}")))
}

pub fn count(name: &str, object: &Object) -> Result<usize> {
    let value: i64 = extract(name, "an integer", object)?;
    value.try_into().map_err(|_| bad_value(name, "an integer of at least 0", value))
}

pub fn fraction(name: &str, object: &Object) -> Result<f64> {
    let value = extract(name, "a number", object)?;
    if (0.0..=1.0).contains(&value) { Ok(value) } else { Err(bad_value(name, "0 to 1", value)) }
}
