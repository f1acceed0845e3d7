//! Values that stay on a device between calls.

use std::ops::Range;
use std::ptr;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use normkit::backend::{Stored, ensure};
use normkit::{DType, Error, Input, Output, Result, bf16, f16};

use crate::Gpu;
use crate::launch::Block;

/// A flat array of floating-point values on a [`Gpu`]. A [`Norm`](normkit::Norm) gives it a shape.
///
/// Through wgpu, `f64` is for DataNorm's summary and increment only, and is held as two `f32`.
#[derive(Debug)]
pub struct Tensor {
    block: Block,
    len: usize,
    dtype: DType,
}

/// A mask, offsets or a counter on a [`Gpu`].
#[derive(Debug)]
pub struct Integers {
    block: Block,
    len: usize,
    stored: Stored,
}

/// A type that a [`Tensor`] holds.
pub trait Value: normkit::Element + Pod {}

impl Value for f32 {}
impl Value for f64 {}
impl Value for f16 {}
impl Value for bf16 {}

impl Tensor {
    /// The values that a block starts with.
    pub(crate) fn over(block: &Block, len: usize, dtype: DType) -> Self {
        Self { block: block.clone(), len, dtype }
    }

    /// The memory that starts with the values, for handing them to another library.
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Their type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Some of the values, to be read.
    pub fn slice(&self, range: Range<usize>) -> Result<Input<'_>> {
        let len = self.len;
        ensure!(
            range.start <= range.end && range.end <= len,
            "range",
            "one within 0..{len}",
            "{range:?}"
        );
        let address = self.block.address + range.start * self.dtype.size();
        // SAFETY: the range lies within the block, which `self` keeps alive.
        Ok(unsafe {
            Input::on(
                Some(&*self.block.owner),
                ptr::without_provenance(address),
                range.len(),
                Stored::Float(self.dtype),
            )
        })
    }

    /// Some of the values, to be written. With a row stride, that can be columns of a matrix.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Result<Output<'_>> {
        // SAFETY: the tensor is borrowed exclusively.
        Ok(unsafe { Output::from_input(self.slice(range)?) })
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.slice(0..tensor.len).expect("the whole tensor")
    }
}

impl<'a> From<&'a mut Tensor> for Output<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.slice_mut(0..tensor.len).expect("the whole tensor")
    }
}

impl Integers {
    /// The values, for [`Extras`](crate::Extras).
    pub fn region(&self) -> Input<'_> {
        let start = ptr::without_provenance(self.block.address);
        // SAFETY: this is the whole block, which `self` keeps alive.
        unsafe { Input::on(Some(&*self.block.owner), start, self.len, self.stored) }
    }
}

/// Moving values to the device, within it and back.
impl Gpu<'_> {
    fn filled(&self, bytes: &[u8]) -> Result<Block> {
        let block = self.launcher.allocate(bytes.len())?;
        self.launcher.write(&block, bytes).map(|()| block)
    }

    fn require_own(&self, name: &'static str, block: &Block) -> Result<()> {
        match self.launcher.owns(&*block.owner) {
            true => Ok(()),
            false => Err(Error::invalid(name, "this device's memory", "another's")),
        }
    }

    fn holds_pairs(&self, dtype: DType) -> bool {
        dtype == DType::F64 && self.launcher.is_portable()
    }

    /// Whether norms can run on tensors of this type.
    pub fn supports(&self, dtype: DType) -> bool {
        self.launcher.computes_with(Stored::Float(dtype))
    }

    /// A tensor of zeros.
    pub fn zeros(&self, len: usize, dtype: DType) -> Result<Tensor> {
        let bytes =
            len.checked_mul(dtype.size()).ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
        let block = self.launcher.allocate(bytes)?;
        self.launcher.clear(&block, bytes)?;
        Ok(Tensor { block, len, dtype })
    }

    /// A tensor with these values.
    pub fn upload<T: Value>(&self, values: &[T]) -> Result<Tensor> {
        let block = if self.holds_pairs(T::DTYPE) {
            let pair = |value: f64| [value as f32, (value - f64::from(value as f32)) as f32];
            let pairs: Vec<_> = values.iter().map(|value| pair(value.to_f64())).collect();
            self.filled(cast_slice(&pairs))?
        } else {
            self.filled(cast_slice(values))?
        };
        Ok(Tensor { block, len: values.len(), dtype: T::DTYPE })
    }

    /// A mask with these values.
    pub fn upload_mask(&self, values: &[bool]) -> Result<Integers> {
        Ok(Integers {
            block: self.filled(cast_slice(values))?,
            len: values.len(),
            stored: Stored::Bool,
        })
    }

    /// Offsets, or a counter, with these values.
    pub fn upload_integers(&self, values: &[i64]) -> Result<Integers> {
        Ok(Integers {
            block: self.filled(cast_slice(values))?,
            len: values.len(),
            stored: Stored::Int64,
        })
    }

    /// Waits for what is queued, and returns a tensor's values.
    pub fn download<T: Value>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        self.require_own("tensor", &tensor.block)?;
        let (expected, found) = (T::DTYPE, tensor.dtype);
        ensure!(found == expected, "tensor", "values of type {expected}", "{found}");
        let mut values = vec![T::default(); tensor.len];
        self.launcher.read(&tensor.block, cast_slice_mut(&mut values))?;
        for value in values.iter_mut().filter(|_| self.holds_pairs(T::DTYPE)) {
            let [high, low]: [f32; 2] = bytemuck::pod_read_unaligned(bytemuck::bytes_of(value));
            *value = T::from_f64(f64::from(high) + if high.is_finite() { low.into() } else { 0.0 });
        }
        Ok(values)
    }

    /// Waits for what is queued, and returns offsets or a counter.
    pub fn download_integers(&self, integers: &Integers) -> Result<Vec<i64>> {
        self.require_own("integers", &integers.block)?;
        ensure!(integers.stored == Stored::Int64, "integers", "offsets or a counter", "a mask");
        let mut values = vec![0; integers.len];
        self.launcher.read(&integers.block, cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Queues a copy into a tensor of the same type and length.
    pub fn copy(&self, from: &Tensor, to: &mut Tensor) -> Result<()> {
        self.require_own("from", &from.block)?;
        self.require_own("to", &to.block)?;
        let describe = |tensor: &Tensor| format!("{} values of type {}", tensor.len, tensor.dtype);
        if (from.len, from.dtype) != (to.len, to.dtype) {
            return Err(Error::invalid("to", describe(from), describe(to)));
        }
        self.launcher.copy(&from.block, &to.block, from.bytes())
    }
}
