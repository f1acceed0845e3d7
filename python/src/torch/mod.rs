//! The passes on PyTorch tensors. Each returns `None` where it must leave the call to Python.

pub mod api;
#[cfg(feature = "cuda")]
mod cuda;
pub mod direct;
pub mod entry;
mod kind;
pub mod layout;
pub mod module;
pub mod observers;
mod pool;
pub mod reader;
pub mod settings;
pub mod sketch;
mod tensor;

use normkit::Operand;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use self::api::Torch;
use crate::array::Object;
use crate::error::{Result, bad_value, decline_if, or_none};
use crate::lookup::intern;
use crate::passes::{Given, INPUTS, Outputs, Record, backward, forward, repeat};
use crate::spec::Spec;

/// Evaluates `$pass` with `$host` for the CPU and, if that declines, for the GPU that x is on.
macro_rules! on_device {
    ($torch:expr, $given:expr, |$host:ident| $pass:expr) => {{
        let $host = $torch;
        match $pass {
            #[cfg(feature = "cuda")]
            Err(crate::error::Stop::Declined) => {
                let $host = &cuda::Cuda::enter($torch, $given.x()?)?;
                $pass
            }
            outcome => outcome,
        }
    }};
}

impl Torch {
    fn requires_grad(&self, tensor: &Object) -> Result<bool> {
        let flag = intern!(tensor.py(), "requires_grad");
        Ok(self.is_plain_type(tensor) && tensor.getattr(flag)?.is_truthy()?)
    }

    /// Whether autograd must record the call.
    fn needs_gradient(&self, given: &Given) -> Result<bool> {
        let (mut needs, mut may_change) = (false, false);
        for &(operand, ref tensor) in &given.arrays {
            let is_input = INPUTS.contains(&operand);
            may_change |= !is_input;
            if is_input || operand == Operand::Y {
                needs = needs || self.requires_grad(tensor)?;
            } else {
                // The engine takes statistics as constants.
                decline_if(self.requires_grad(tensor)?)?;
            }
        }
        // Autograd would refuse these too, but only once the call had changed something.
        for &(operand, ref tensor) in given.arrays.iter().filter(|_| needs && may_change) {
            let question = intern!(tensor.py(), "is_inference");
            let is_saved = INPUTS.contains(&operand) || operand == Operand::Y;
            if is_saved
                && self.is_plain_type(tensor)
                && tensor.call_method0(question)?.is_truthy()?
            {
                let name = if operand == Operand::Y { "out" } else { operand.name() };
                return Err(bad_value(
                    name,
                    "a tensor that autograd can use",
                    "one made in inference mode",
                ));
            }
        }
        Ok(needs)
    }

    fn forward<'py>(
        &'static self,
        spec: &Bound<'py, Spec>,
        given: &mut Given<'py>,
        grad_enabled: bool,
    ) -> Result<Outputs<'py>> {
        if grad_enabled && given.save.is_none() {
            given.save = Some(self.needs_gradient(given)?);
        }
        if let Some(spent) = given.spent.and_then(|operand| given.get(operand))
            && self.requires_grad(spent)?
        {
            given.spent = None;
        }
        on_device!(self, given, |host| forward(host, spec, given))
    }
}

/// The outputs as Python gets them, without the last ones that are absent.
fn packed(outputs: Outputs) -> Result<Object> {
    let py = outputs.0.py();
    match outputs {
        (y, None, None) => Ok(y),
        (y, record, None) => Ok((y, record).into_bound_py_any(py)?),
        all => Ok(all.into_bound_py_any(py)?),
    }
}

/// Returns the output; with a record if autograd needs one; and after an add, with the total too.
#[pyfunction]
// With any named parameter, PyO3 would copy the tuple and the dictionary.
#[pyo3(signature = (*arguments, **operands), text_signature = "(spec, grad_enabled, /, *inputs, **operands)")]
pub fn torch_forward<'py>(
    arguments: &Bound<'py, PyTuple>,
    operands: Option<&Bound<'py, PyDict>>,
) -> Result<Option<Object<'py>>> {
    let (py, spec) = (arguments.py(), arguments.get_borrowed_item(0)?);
    let (spec, grad_enabled) =
        (&*spec.cast::<Spec>()?, arguments.get_borrowed_item(1)?.is_truthy()?);
    let torch = Torch::get(py)?;
    let run = || {
        let mut given = Given::new(arguments.iter_borrowed().skip(2), operands)?;
        packed(torch.forward(spec, &mut given, grad_enabled)?)
    };
    or_none(run())
}

/// Returns the gradients that are `wanted`. With `constant`, no other rank takes part.
#[pyfunction]
#[pyo3(signature = (record, inputs, dy, wanted, dtotal = None, constant = false))]
pub fn torch_backward<'py>(
    record: &Record,
    inputs: &Bound<'py, PyTuple>,
    dy: Object<'py>,
    wanted: &Bound<'py, PyTuple>,
    dtotal: Option<Object<'py>>,
    constant: bool,
) -> Result<Option<Bound<'py, PyTuple>>> {
    let (torch, exchange) = (Torch::get(dy.py())?, record.exchange.as_ref().filter(|_| !constant));
    let run = || {
        let mut given = Given::new(inputs.iter_borrowed(), None)?;
        given.arrays.push((Operand::Dy, dy));
        given.arrays.extend(dtotal.map(|dtotal| (Operand::Dtotal, dtotal)));
        on_device!(torch, given, |host| backward(host, record, &given, wanted, exchange))
    };
    or_none(run())
}

/// Returns the output of the pass that made `record` again, with the same bits.
#[pyfunction]
pub fn torch_repeat<'py>(
    record: &Record,
    inputs: &Bound<'py, PyTuple>,
) -> Result<Option<Object<'py>>> {
    let torch = Torch::get(inputs.py())?;
    let run = |given: Given<'py>| on_device!(torch, given, |host| repeat(host, record, &given));
    or_none(Given::new(inputs.iter_borrowed(), None).and_then(run))
}

/// Whether the kernels can run on this CUDA device.
#[pyfunction]
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn serves_cuda(py: Python, ordinal: i32) -> Result<bool> {
    #[cfg(feature = "cuda")]
    return Ok(or_none(cuda::open(py, ordinal))?.is_some());
    #[cfg(not(feature = "cuda"))]
    Ok(false)
}
