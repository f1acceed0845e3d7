//! The `Exchange` of `normkit/torch/_exchange.py`, as the engine's collective.

use normkit::{Collective, Error};
use numpy::{PyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::array::Object;
use crate::error::Result;
use crate::lookup::intern;

pub struct Exchange {
    pub object: Py<PyAny>,
    pub ranks: usize,
}

/// An exchange in use, with the exception that it raised, if any.
pub struct Link<'a> {
    exchange: &'a Exchange,
    pub raised: Option<PyErr>,
}

impl Exchange {
    pub fn read(object: &Object) -> Result<Self> {
        let ranks = object.getattr(intern!(object.py(), "ranks"))?.extract()?;
        Ok(Self { object: object.clone().unbind(), ranks })
    }

    pub fn clone_ref(&self, py: Python) -> Self {
        Self { object: self.object.clone_ref(py), ranks: self.ranks }
    }
}

impl<'a> Link<'a> {
    pub fn to(exchange: &'a Exchange) -> Self {
        Self { exchange, raised: None }
    }

    fn call(&mut self, method: &str, part: &[f64], len: usize) -> normkit::Result<Vec<f64>> {
        let reply = Python::attach(|py| -> PyResult<Vec<f64>> {
            let part = PyArray1::from_slice(py, part);
            let reply = self.exchange.object.bind(py).call_method1(method, (part,))?;
            Ok(reply.extract::<PyReadonlyArray2<f64>>()?.as_array().iter().copied().collect())
        });
        match reply {
            Ok(reply) if reply.len() == len => return Ok(reply),
            Ok(_) => {}
            Err(error) => self.raised = Some(error),
        }
        Err(Error::Collective(format!("{method} did not return {len} values")))
    }
}

impl Collective for Link<'_> {
    fn ranks(&self) -> usize {
        self.exchange.ranks
    }

    fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> normkit::Result<()> {
        let reply = self.call("gather_array", part, gathered.len())?;
        gathered.copy_from_slice(&reply);
        Ok(())
    }

    fn all_sum(&mut self, values: &mut [f64]) -> normkit::Result<()> {
        let reply = self.call("sum_array", values, values.len())?;
        values.copy_from_slice(&reply);
        Ok(())
    }
}
