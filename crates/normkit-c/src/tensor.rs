//! DLPack's tensors as operands.

use std::ffi::CStr;
use std::slice;

use normkit::backend::Stored;
use normkit::{Error, Momentum, Operand, Operands, Result, Strided, Update};
use smallvec::SmallVec;

use crate::NormkitOperand;
use crate::status::required;

/// DLPack's struct, with integers for its enums, since any value may arrive.
#[repr(C)]
pub struct DLTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

pub struct Tensor {
    data: *mut u8,
    stored: Stored,
    pub shape: SmallVec<[usize; 6]>,
    pub strides: SmallVec<[isize; 6]>,
}

/// The operands of a call, whose memory its caller has vouched for.
pub struct Tensors(SmallVec<[(Operand, Tensor); 8]>);

/// # Safety
///
/// Unless it is null, `start` leads to `len` values.
unsafe fn entries<'a, T>(name: &'static str, start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    required(name, (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, len) }))
}

impl DLTensor {
    /// # Safety
    ///
    /// Its sizes and strides are null or have `ndim` entries.
    unsafe fn read(&self, name: &'static str) -> Result<Tensor> {
        let Self { device_type, ndim, code, bits, lanes, .. } = *self;
        // kDLCPU, and the memory that CUDA and ROCm pin there.
        if ![1, 3, 11].contains(&device_type) {
            return Err(Error::Unsupported(format!("{name} on the device type {device_type}")));
        }
        let found = || format!("the code {code} with {bits} bits and {lanes} lanes");
        let stored = Stored::from_dlpack(code, bits).filter(|_| lanes == 1);
        let stored = stored
            .ok_or_else(|| Error::invalid(name, "floats, booleans, int32 or int64", found()))?;
        let rank =
            usize::try_from(ndim).map_err(|_| Error::invalid(name, "a number of axes", ndim))?;
        // SAFETY: the caller's promise.
        let sizes = unsafe { entries(name, self.shape, rank) }?;
        let shape =
            sizes.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<SmallVec<_>>>();
        let shape = shape
            .ok_or_else(|| Error::invalid(name, "sizes of at least 0", format!("{sizes:?}")))?;
        let strides = if self.strides.is_null() {
            Strided::row_major(&shape)
        } else {
            // SAFETY: the caller's promise.
            unsafe { entries(name, self.strides, rank) }?
                .iter()
                .map(|&step| step as isize)
                .collect()
        };
        required(name, (!self.data.is_null() || shape.contains(&0)).then_some(()))?;
        Ok(Tensor {
            data: self.data.wrapping_add(self.byte_offset as usize),
            stored,
            shape,
            strides,
        })
    }
}

impl Tensors {
    /// # Safety
    ///
    /// As for `normkit_forward`, for as long as the result lives.
    pub unsafe fn read(operands: *const NormkitOperand, count: usize) -> Result<Self> {
        let mut all = Self(SmallVec::new());
        // SAFETY: the caller's promise covers the entries, their names and their tensors.
        unsafe {
            for entry in entries("operands", operands, count)? {
                let name = CStr::from_ptr(required("name", entry.name.as_ref())?).to_string_lossy();
                let operand = Operand::named(&name).filter(|&operand| all.get(operand).is_none());
                let operand =
                    operand.ok_or_else(|| Error::invalid("name", "an operand's, once", &name))?;
                if let Some(tensor) = entry.tensor.as_ref() {
                    all.0.push((operand, tensor.read(operand.name())?));
                }
            }
        }
        Ok(all)
    }

    pub fn get(&self, operand: Operand) -> Option<&Tensor> {
        self.0.iter().find(|(at, _)| *at == operand).map(|(_, tensor)| tensor)
    }

    pub fn bind(&self, operands: &mut Operands) -> Result<()> {
        let averages = matches!(operands.update, Update::Running(Momentum::Cumulative { .. }, _));
        if averages && self.get(Operand::Counter).is_none() {
            return Err(Error::invalid(Operand::Counter.name(), "one for an average", "none"));
        }
        for written in [false, true] {
            for &(operand, Tensor { data, stored, ref shape, ref strides }) in &self.0 {
                let tensor = Strided { data, stored, shape, strides, device: None };
                if operands.writes(operand) != written {
                    continue;
                }
                // SAFETY: the promise that `read` was given.
                if !unsafe { operands.bind(operand, tensor) }? {
                    let (name, wanted) = (operand.name(), operands.plan().strides(operand, shape));
                    return Err(Error::Unsupported(format!(
                        "{name} with the strides {strides:?}, unlike {wanted:?}, or misaligned, or \
                         written over an input,"
                    )));
                }
            }
        }
        Ok(())
    }
}
