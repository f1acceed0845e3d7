//! The operators of rewritten code, on values that may be waiting.

use normkit::Operand;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::norm::Norm;
use super::trust::{Places, agreed, is_unobserved};
use super::waiting::{Product, Step, Sum, Terms, Waiting, force};
use crate::array::Object;
use crate::error::Result;
use crate::lookup::{intern, python};
use crate::torch::api::Torch;
use crate::torch::layout::has_formats;
use crate::torch::sketch::Sketch;

fn are_operators_trusted(py: Python) -> Result<bool> {
    python!(py, "_convert.known", "OPERATORS").cast::<Places>()?.get().are_trusted(py)
}

fn step<'py>(callee: &Object<'py>, other: &Object<'py>) -> Result<Step<'py>> {
    Ok((callee, (other,), PyDict::new(callee.py())).into_pyobject(callee.py())?)
}

/// Whether `tensor` is a plain one that leaves the type of x as it is.
#[pyfunction]
pub fn is_beside(tensor: &Object, x: &Object) -> Result<bool> {
    Ok(Sketch::of(tensor)?.zip(Sketch::of(x)?).is_some_and(|(tensor, x)| tensor.is_beside(&x)))
}

/// Whether it also leaves the shape and the layout of x as they are.
#[pyfunction]
pub fn broadcasts(tensor: &Object, x: &Object) -> Result<bool> {
    Ok(Sketch::of(tensor)?.zip(Sketch::of(x)?).is_some_and(|(tensor, x)| tensor.broadcasts(&x)))
}

/// Makes `value + other` part of `value`, if that is a norm that can go on waiting.
///
/// The left operand's layout is the sum's.
#[pyfunction]
pub fn add_to_norm(value: &Object, other: &Object, step: Step, is_left: bool) -> Result<bool> {
    let py = value.py();
    let Some(norm) =
        value.cast::<Norm>().ok().filter(|norm| norm.borrow().absorbed.residual.is_none())
    else {
        return Ok(false);
    };
    let x = Norm::like(norm)?.map_or(Ok(None), |x| Sketch::of(&x))?;
    let (Some(x), Some(added), true) = (x, Sketch::of(other)?, are_operators_trusted(py)?) else {
        return Ok(false);
    };
    let is_kept = || -> Result<bool> {
        Ok(x.is_contiguous()
            || (has_formats(&x)
                && x.is_channels_last()
                && norm.getattr(intern!(py, "keeps_layout"))?.is_truthy()?))
    };
    let is_laid_out = is_left || (added.strides == x.strides && is_kept()?);
    let absorbed = &mut norm.borrow_mut().absorbed;
    if absorbed.scale.is_some() && absorbed.shift.is_none() && is_left && added.broadcasts(&x) {
        absorbed.shift = Some(other.clone().unbind());
    } else if added.is_beside(&x) && added.shape == x.shape && is_laid_out {
        absorbed.residual = Some(other.clone().unbind());
    } else {
        return Ok(false);
    }
    absorbed.steps.push(step.unbind());
    Ok(true)
}

/// `left + right`.
#[pyfunction]
pub fn add<'py>(left: Object<'py>, right: Object<'py>) -> Result<Object<'py>> {
    let py = left.py();
    let is_norm = |value: &Object| value.is_instance_of::<Norm>() && Waiting::is_pending(value);
    let is_product = |value: &Object| value.is_exact_instance_of::<Product>();
    if is_norm(&left) {
        let other = force(right)?;
        let step = step(python!(py, "_convert.running.arithmetic", "add_after"), &other)?;
        return if add_to_norm(&left, &other, step, true)? {
            Ok(left)
        } else {
            Ok(force(left)?.add(other)?)
        };
    }
    // A value that is both sides has two readers.
    let sides = [(&left, Operand::X), (&right, Operand::Branch)];
    let fresh = sides.into_iter().find(|(side, _)| Waiting::is_fresh(side) && !left.is(&right));
    let spent = fresh.map(|(_, term)| term).filter(|_| !is_product(&left));
    let left = if is_product(&left) { left } else { force(left)? };
    if is_norm(&right) {
        let other = force(left)?;
        let step = step(python!(py, "_convert.running.arithmetic", "add_before"), &other)?;
        return if add_to_norm(&right, &other, step, false)? {
            Ok(right)
        } else {
            Ok(other.add(force(right)?)?)
        };
    }
    let right = if is_product(&right) && !is_product(&left) { right } else { force(right)? };
    if let Some(terms) = terms_of(&left, &right)?
        && agreed(py, is_unobserved(py)? && are_operators_trusted(py)?)?
    {
        return Waiting::pending(py, Sum { terms: Some(Terms { spent, ..terms }) });
    }
    Ok(force(left)?.add(force(right)?)?)
}

/// The terms of a sum that a norm could compute. At most one side is a product.
fn terms_of(left: &Object, right: &Object) -> Result<Option<Terms>> {
    let (py, is_swapped) = (left.py(), left.is_exact_instance_of::<Product>());
    let (x, side) = if is_swapped { (right, left) } else { (left, right) };
    let is_tensor = Torch::get(py)?.is_tensor(x);
    let Some(whole) =
        is_tensor.then(|| Sketch::of(x)).transpose()?.flatten().filter(Sketch::is_contiguous)
    else {
        return Ok(None);
    };
    let (mut branch, mut gate) = (side.clone(), None);
    if let Ok(product) = side.cast_exact::<Product>() {
        let factors = product
            .borrow()
            .factors
            .as_ref()
            .map(|both| both.each_ref().map(|one| one.bind(py).clone()));
        let Some([first, second]) = factors else { return Ok(None) };
        let Some((one, other)) = Sketch::of(&first)?.zip(Sketch::of(&second)?) else {
            return Ok(None);
        };
        let (smaller, factors) = if one.len() <= other.len() {
            (one, (first, second))
        } else {
            (other, (second, first))
        };
        if !smaller.broadcasts(&whole) || (is_swapped && !smaller.is_ordered()) {
            return Ok(None);
        }
        (gate, branch) = (Some(factors.0.unbind()), factors.1);
    }
    // The left side decides the layout of a sum.
    let fits = Sketch::of(&branch)?.is_some_and(|branch| {
        branch.is_beside(&whole)
            && branch.shape == whole.shape
            && (!is_swapped || branch.is_contiguous())
    });
    let sides = [left, right].map(|side| side.clone().unbind());
    Ok(fits.then(|| Terms {
        sides,
        x: x.clone().unbind(),
        branch: branch.unbind(),
        gate,
        spent: None,
    }))
}

/// `left += right`.
#[pyfunction]
pub fn add_in_place<'py>(left: Object<'py>, right: Object<'py>) -> Result<Object<'py>> {
    let (other, add) =
        (force(right)?, python!(left.py(), "_convert.running.arithmetic", "add_into"));
    if add_to_norm(&left, &other, step(add, &other)?, true)? {
        Ok(left)
    } else {
        Ok(add.call1((force(left)?, other))?)
    }
}

/// `left * right`, which may be a gate and its branch.
#[pyfunction]
pub fn multiply<'py>(left: Object<'py>, right: Object<'py>) -> Result<Object<'py>> {
    let (py, torch) = (left.py(), Torch::get(left.py())?);
    if !(torch.is_plain_type(&left)
        && torch.is_plain_type(&right)
        && agreed(py, is_unobserved(py)?)?)
    {
        return Ok(left.mul(right)?);
    }
    Waiting::pending(py, Product { factors: Some([left.unbind(), right.unbind()]) })
}
