//! Tensors of any framework, with their shapes and strides, as operands.

use smallvec::SmallVec;

use super::{Kind, Operand, Operands, Role};
use crate::problem::{Input, Owner, Result, Stored, checked_product, ensure};

/// A tensor as DLPack describes one.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a, 'b> {
    /// Where its first element is.
    pub data: *mut u8,
    /// The type of its elements.
    pub stored: Stored,
    /// Its sizes.
    pub shape: &'b [usize],
    /// For each axis, the elements from one index to the next.
    pub strides: &'b [isize],
    /// Set if `data` is an address on this device, which the host must not follow.
    pub device: Option<&'a Owner>,
}

impl Strided<'_, '_> {
    /// The strides of a tensor whose last axis is innermost, with no gaps.
    pub fn row_major(shape: &[usize]) -> SmallVec<[isize; 6]> {
        let (mut strides, mut step) = (SmallVec::from_elem(0, shape.len()), 1isize);
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            (*stride, step) = (step, step.saturating_mul(size.max(1) as isize));
        }
        strides
    }
}

impl<'a> Operands<'a> {
    /// Names a tensor, if the engine can use it where it lies. If this returns `false`, bind a copy
    /// with [`Plan::strides`](super::Plan::strides) in its place: its strides or alignment do not
    /// suit, or it would be written while another operand reads it. Bind inputs before outputs.
    ///
    /// The output may be x itself, and the total x or the branch.
    ///
    /// # Safety
    ///
    /// For `'a`, every element must be valid on its device and untouched by anything else that
    /// writes. Those of an operand that the pass [writes](Self::writes) must be writable and not
    /// read by anything else, and all but those of an output must be initialised.
    #[inline]
    pub unsafe fn bind(&mut self, operand: Operand, tensor: Strided<'a, '_>) -> Result<bool> {
        let written = self.writes(operand);
        // SAFETY: the caller's promise.
        match unsafe { self.fit(operand, tensor) }? {
            Some(values) if self.is_apart(operand, &values, written)? => {
                self.put(operand, values, written);
                Ok(true)
            }
            None if written => {
                check_distinct(self.plan.name(operand), tensor.shape, tensor.strides)
                    .map(|()| false)
            }
            _ => Ok(false),
        }
    }

    /// Names an operand that has no memory, so that a call can be checked as one on a device.
    pub fn describe(&mut self, operand: Operand, stored: Stored, shape: &[usize]) -> Result<()> {
        let (data, strides) = (std::ptr::null_mut(), &self.plan.strides(operand, shape));
        // SAFETY: no back end owns that device, so none follows the address.
        let values = unsafe {
            self.fit(operand, Strided { data, stored, shape, strides, device: Some(&()) })
        }?;
        self.put(operand, values.expect("the plan's own strides"), self.writes(operand));
        Ok(())
    }

    /// The tensor's memory, if the engine can walk it.
    ///
    /// # Safety
    ///
    /// As for [`bind`](Self::bind).
    #[inline]
    unsafe fn fit(&self, operand: Operand, tensor: Strided<'a, '_>) -> Result<Option<Input<'a>>> {
        let (Strided { data, stored, shape, strides, device }, plan) = (tensor, self.plan);
        let rank = shape.len();
        ensure!(strides.len() == rank, plan.name(operand), "{rank} strides", "{strides:?}");
        let mut padded = None;
        let matrix = match operand.role() {
            Role::Tensor => {
                self.require_shape(operand, shape, plan.shape())?;
                plan.pitch(shape, strides)
            }
            role @ (Role::Modulation | Role::Mask) => {
                plan.require(operand)?;
                let shape = padded.insert(plan.padded(operand, shape)?);
                let mut steps = SmallVec::<[isize; 6]>::from_elem(0, shape.len() - rank);
                steps.extend_from_slice(strides);
                let fits = |&[_, len, pitch]: &[usize; 3]| role != Role::Mask || len == pitch;
                plan.pitch(shape, &steps).filter(fits)
            }
            role => {
                self.check_vector_shape(operand, role, shape)?;
                dense_len(shape, strides)?.map(|len| [1, len, len])
            }
        };
        let aligned = |&[rows, len, _]: &[usize; 3]| {
            rows * len == 0 || data.addr() & (stored.size() - 1) == 0
        };
        let Some([rows, len, pitch]) = matrix.filter(aligned) else {
            return Ok(None);
        };
        let span =
            rows.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(pitch)) + len * rows.min(1);
        // SAFETY: the caller's promise covers the rows, and `columns` confines the pass to them.
        let mut values = unsafe { Input::on(device, data, span, stored) };
        if pitch != len {
            values = values.columns(pitch, len);
        }
        if let Some(shape) = padded {
            values = plan.broadcast(operand, values, &plan.in_memory_order(&shape))?;
        }
        Ok(Some(values))
    }

    #[inline]
    fn require_shape(&self, operand: Operand, found: &[usize], shape: &[usize]) -> Result<()> {
        let name = self.plan.name(operand);
        ensure!(found.iter().eq(shape), name, "the shape {shape:?}", "{found:?}");
        Ok(())
    }

    /// Most vectors may have any shape, since only their length can be wrong.
    #[inline]
    fn check_vector_shape(&self, operand: Operand, role: Role, shape: &[usize]) -> Result<()> {
        let plan = self.plan;
        match (role, plan.spec.kind) {
            (Role::Parameter, Kind::Layer { .. }) => {
                self.require_shape(operand, shape, &plan.shape()[plan.parameter_places()])
            }
            (Role::Increment, _) => {
                self.require_shape(operand, shape, &[3, plan.view().parameters()])
            }
            (Role::Offsets, _) => {
                ensure!(shape.len() == 1, "offsets", "1 axis", "the shape {shape:?}");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Whether nothing is both read and written. Two outputs in one place are an error.
    #[inline]
    fn is_apart(&self, operand: Operand, values: &Input, written: bool) -> Result<bool> {
        use Operand::{Branch, Total, X, Y};
        let others = if written { self.present } else { self.writable } & !operand.bit();
        let mut apart = true;
        for other in Operand::each(others) {
            let Some(theirs) = self.slots[other as usize].as_ref() else { continue };
            if values.overlaps(theirs) {
                let (name, found) = (operand.name(), other.name());
                let both = written && self.writable & other.bit() != 0;
                ensure!(!both, name, "memory of its own", "that of {found}");
                apart &= matches!((operand, other), (Y | Total, X) | (Total, Branch))
                    && (values.start(), values.row_stride) == (theirs.start(), theirs.row_stride);
            }
        }
        Ok(apart)
    }
}

/// The number of values, if they lie in their own order with no gaps.
#[inline]
fn dense_len(shape: &[usize], strides: &[isize]) -> Result<Option<usize>> {
    let len = checked_product(shape)?;
    let follow =
        |step, (&size, &stride)| (size == 1 || stride as usize == step).then(|| step * size);
    Ok(shape.iter().zip(strides).rev().try_fold(1, follow).or((len == 0).then_some(0)))
}

/// Checks that no two elements of an output share their memory.
fn check_distinct(name: &'static str, shape: &[usize], strides: &[isize]) -> Result<()> {
    let steps = strides.iter().map(|stride| stride.unsigned_abs());
    let mut axes: Vec<_> = steps.zip(shape.iter().copied()).filter(|&(_, size)| size > 1).collect();
    axes.sort_unstable();
    let mut reach = 0usize;
    for (step, size) in axes {
        ensure!(step > reach, name, "elements that do not overlap", "the strides {strides:?}");
        reach = reach.saturating_add(step.saturating_mul(size - 1));
    }
    Ok(())
}
