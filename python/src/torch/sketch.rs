//! What decides a tensor's route, without its memory.

use dlpk::sys::{DLDevice, DLDeviceType};
use normkit::DType;
use normkit::backend::Stored;

use super::api::Torch;
use crate::array::{Object, Shape, Strides};
use crate::error::Result;

/// A plain, strided tensor of floats, on any device.
pub struct Sketch {
    pub dtype: DType,
    device: DLDevice,
    pub shape: Shape,
    pub strides: Strides,
}

impl Sketch {
    pub fn of(object: &Object) -> Result<Option<Self>> {
        let (torch, mut device) = (Torch::get(object.py())?, None);
        if !torch.is_plain_type(object) {
            return Ok(None);
        }
        let array = torch.describe_memory(object.clone(), false, |found| {
            device = Some(found);
            Ok(None)
        });
        Ok(array.ok().zip(device).and_then(|(array, device)| match array.stored {
            Some(Stored::Float(dtype)) => {
                Some(Self { dtype, device, shape: array.shape, strides: array.strides })
            }
            _ => None,
        }))
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device.device_type == DLDeviceType::kDLCPU
    }

    /// Whether the engine may have kernels for its device.
    pub fn may_be_served(&self) -> bool {
        self.is_on_cpu()
            || (cfg!(feature = "cuda") && self.device.device_type == DLDeviceType::kDLCUDA)
    }

    /// Whether it has the type and the device of x.
    pub fn is_beside(&self, x: &Self) -> bool {
        self.dtype == x.dtype && self.device == x.device
    }

    /// Whether it leaves the shape, the type and the layout of x as they are.
    pub fn broadcasts(&self, x: &Self) -> bool {
        let mut sizes = self.shape.iter().rev().zip(x.shape.iter().rev());
        self.is_beside(x)
            && self.shape.len() <= x.shape.len()
            && sizes.all(|(&size, &full)| size == 1 || size == full)
    }

    pub fn is_contiguous(&self) -> bool {
        self.is_dense_along((0..self.shape.len()).rev().filter(|&axis| self.shape[axis] != 1))
    }

    /// The same, down to the strides of axes of size 1.
    pub fn has_contiguous_strides(&self) -> bool {
        self.is_dense_along((0..self.shape.len()).rev())
    }

    /// Whether its axes lie in their own order, with or without gaps.
    pub fn is_ordered(&self) -> bool {
        let axes = self.strides.iter().zip(&self.shape);
        axes.filter(|&(&stride, &size)| size != 1 && stride != 0).is_sorted_by(|a, b| a.0 > b.0)
    }

    pub fn is_channels_last(&self) -> bool {
        let axes = self.axes_from_channels().filter(|&axis| self.shape[axis] != 1);
        self.shape.len() >= 2 && self.is_dense_along(axes)
    }

    pub fn has_channels_last_strides(&self) -> bool {
        self.is_dense_along(self.axes_from_channels())
    }

    /// PyTorch's test: each axis, from the channels through the last to the batch, steps further.
    pub fn is_ordered_channels_last(&self) -> bool {
        let (channel, mut least) = (self.strides[1], self.strides[1]);
        channel != 0
            && self.axes_from_channels().all(|axis| {
                let (size, stride) = (self.shape[axis], self.strides[axis]);
                let steps_further = size != 0 && stride >= least && (axis != 0 || least != channel);
                least = stride * size as isize;
                steps_further
            })
    }

    fn axes_from_channels(&self) -> impl Iterator<Item = usize> {
        [1].into_iter().chain((2..self.shape.len()).rev()).chain([0])
    }

    /// `axes` start with the one that steps least.
    fn is_dense_along(&self, mut axes: impl Iterator<Item = usize>) -> bool {
        let mut expected = 1;
        self.len() == 0
            || axes.all(|axis| {
                let fits = self.strides[axis] == expected;
                expected *= self.shape[axis] as isize;
                fits
            })
    }
}
