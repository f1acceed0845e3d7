//! The tensors and bit maps of a call, as addresses and strides.

use super::bits::Signs;
use super::gradients::{in_elements, modulations};
use crate::cpu::kernel::{Crossing, Memory};
use crate::problem::{Axes, Input, Problem, Strides, View};

/// A tensor or bit map: `(outer, channel, inner)` is at `outer * outer_stride + channel *
/// channel_stride + inner`, after a gap for each earlier sample.
#[derive(Clone, Copy)]
pub struct Operand {
    pub memory: Memory<u8>,
    pub outer_stride: usize,
    pub channel_stride: usize,
    pub sample_gap: usize,
}

pub fn memory(values: Input) -> Memory<u8> {
    Memory::new(values.start().cast_mut(), values.len() * values.dtype().size())
}

impl Operand {
    pub const ABSENT: Self =
        Self { memory: Memory::ABSENT, outer_stride: 0, channel_stride: 0, sample_gap: 0 };

    /// From a tensor that has been checked against `view`.
    pub fn tensor(tensor: Option<Input>, view: &View) -> Self {
        let Some(tensor) = tensor else { return Self::ABSENT };
        let pitch = tensor.pitch(view);
        let Axes { channels, inner, parameter_strides, .. } = view.axes;
        let (outer_stride, channel_stride, sample_gap) = match parameter_strides {
            Strides { inner: 1.., .. } => (channels * pitch, pitch, 0),
            Strides { outer: 1.., .. } => (channels, 1, pitch - view.row_len()),
            _ => (pitch, inner, 0),
        };
        Self { memory: memory(tensor), outer_stride, channel_stride, sample_gap }
    }

    pub fn signs(signs: &Signs) -> Self {
        let Signs { outer_stride, channel_stride, sample_gap, .. } = *signs;
        Self { memory: Memory::to_read(&signs.bits), outer_stride, channel_stride, sample_gap }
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
    pub crossing: Option<Crossing<Operand>>,
}

/// Those that are given, in their own order, with the problem's modulations that are tensors.
#[inline]
pub fn crossing(
    problem: &Problem,
    view: &View,
    [branch, total]: [Option<Input>; 2],
    [dtotal, dscale, dshift, dgate, dbranch]: [Option<Input>; 5],
) -> Option<Crossing<Operand>> {
    if branch.or(dtotal).or(dbranch).is_none() && modulations(problem).iter().all(Option::is_none) {
        return None;
    }
    let [scale, shift, gate] = modulations(problem).map(|of| in_elements(of).map(|of| of.values));
    let [dscale, dshift, dgate] = [scale.and(dscale), shift.and(dshift), gate.and(dgate)];
    let all = [scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch];
    let operands = || Crossing::from_array(all.map(|tensor| Operand::tensor(tensor, view)));
    all.iter().any(Option::is_some).then(operands)
}

impl Operands {
    /// All but the signs and those of a walk that crosses.
    pub fn tensors(&self) -> [&Operand; 5] {
        [&self.x, &self.dy, &self.residual, &self.output, &self.dresidual]
    }

    /// How many tensors there are.
    #[inline]
    pub fn count(&self) -> usize {
        let crossing =
            |all: &Crossing<Operand>| all.each().iter().filter(|at| at.is_present()).count();
        self.tensors().iter().filter(|at| at.is_present()).count()
            + self.crossing.as_ref().map_or(0, crossing)
    }

    pub fn are_dense(&self, view: &View) -> bool {
        self.tensors().iter().all(|tensor| tensor.is_dense(view))
    }
}
