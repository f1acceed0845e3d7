//! The tensors and bit maps of a call, as addresses and strides.

use super::bits::Signs;
use crate::cpu::kernel::Memory;
use crate::problem::{Input, View};

/// A tensor or bit map: `(outer, channel, inner)` is at `outer * outer_stride + channel *
/// channel_stride + inner`.
#[derive(Clone, Copy)]
pub struct Operand {
    pub memory: Memory<u8>,
    pub outer_stride: usize,
    pub channel_stride: usize,
}

impl Operand {
    pub const ABSENT: Self = Self { memory: Memory::ABSENT, outer_stride: 0, channel_stride: 0 };

    /// From a tensor that has been checked against `view`.
    pub fn tensor(tensor: Option<Input>, view: &View) -> Self {
        let Some(tensor) = tensor else { return Self::ABSENT };
        let pitch = tensor.pitch(view);
        let channel_stride =
            if view.axes.parameter_strides.inner != 0 { pitch } else { view.axes.inner };
        let memory = Memory::new(tensor.start().cast_mut(), tensor.len() * tensor.dtype().size());
        Self { memory, outer_stride: pitch, channel_stride }
    }

    pub fn signs(signs: &Signs) -> Self {
        let Signs { outer_stride, channel_stride, .. } = *signs;
        Self { memory: Memory::to_read(&signs.bits), outer_stride, channel_stride }
    }

    pub fn signs_to_write(signs: &mut Signs) -> Self {
        Self { memory: Memory::to_write(&mut signs.bits), ..Self::signs(signs) }
    }

    pub fn is_present(&self) -> bool {
        self.memory.is_present()
    }

    /// Whether its rows follow each other without gaps, or it is absent.
    pub fn is_dense(&self, view: &View) -> bool {
        !self.is_present() || self.outer_stride == view.row_len()
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Operand,
    pub dy: Operand,
    pub residual: Operand,
    pub output: Operand,
    pub dresidual: Operand,
    pub signs: Operand,
}

impl Operands {
    /// All but the signs.
    pub fn tensors(&self) -> [&Operand; 5] {
        [&self.x, &self.dy, &self.residual, &self.output, &self.dresidual]
    }

    pub fn are_dense(&self, view: &View) -> bool {
        self.tensors().iter().all(|tensor| tensor.is_dense(view))
    }
}
