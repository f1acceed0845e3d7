//! The gradients that a caller wants, and how those of the parameters follow from a pass's sums.

use super::tiles::Tiler;
use crate::cpu::simd::{Real, SimdLevel, vectorized};
use crate::problem::{Modulation, Output, Problem, Span};

/// The gradients that are wanted. Those of a modulation have its shape.
#[derive(Debug, Default)]
pub(crate) struct Gradients<'a> {
    pub dx: Option<Output<'a>>,
    pub dresidual: Option<Output<'a>>,
    pub dweight: Option<Output<'a>>,
    pub dbias: Option<Output<'a>>,
    pub dslopes: Option<Output<'a>>,
    pub dscale: Option<Output<'a>>,
    pub dshift: Option<Output<'a>>,
    pub dbranch: Option<Output<'a>>,
    pub dgate: Option<Output<'a>>,
}

/// The sums that a pass keeps for each parameter.
#[derive(Clone, Copy)]
pub struct Kept {
    /// Those of the first sweep: none, or `g` and `g * xh`, and then perhaps that for PReLU's slope.
    pub early: usize,
    /// Those of the second: none, or one for the gate and one for a late shift.
    pub late: usize,
}

impl Kept {
    pub fn all(self) -> usize {
        self.early + self.late
    }
}

/// The scale, the shift and the gate.
pub fn modulations<'a>(problem: &Problem<'a>) -> [Option<Modulation<'a>>; 3] {
    [problem.scale, problem.shift, problem.gate]
}

/// It, if it has a value for each parameter.
pub fn in_rows(modulation: Option<Modulation>) -> Option<Modulation> {
    modulation.filter(|given| given.span != Span::Element)
}

/// It, if it has a value for each element.
pub fn in_elements(modulation: Option<Modulation>) -> Option<Modulation> {
    modulation.filter(|given| given.span == Span::Element)
}

/// Whether the shift cannot be folded into the bias, since a scale for each element comes between.
pub fn has_late_shift(problem: &Problem) -> bool {
    in_elements(problem.scale).is_some() && in_rows(problem.shift).is_some()
}

impl<'a> Gradients<'a> {
    pub(super) fn kept(&self, problem: &Problem) -> Kept {
        let summed = |gradient: &Option<Output>, of| gradient.is_some() && in_rows(of).is_some();
        let (dshift, is_late) = (summed(&self.dshift, problem.shift), has_late_shift(problem));
        let affine = self.dweight.is_some()
            || self.dbias.is_some()
            || summed(&self.dscale, problem.scale)
            || (dshift && !is_late);
        Kept {
            early: if self.dslopes.is_some() { 3 } else { 2 * usize::from(affine) },
            late: 2 * usize::from(summed(&self.dgate, problem.gate) || (dshift && is_late)),
        }
    }

    /// For an input with no elements.
    pub(super) fn write_zeros(&mut self, level: SimdLevel, problem: &Problem) {
        let parameters = [&mut self.dweight, &mut self.dbias, &mut self.dslopes];
        parameters.into_iter().flatten().for_each(Output::clear);
        for span in [Span::Shared, Span::Sample] {
            let rows = if span == Span::Shared { 1 } else { problem.view.axes.samples };
            for row in (0..rows).take_while(|_| problem.view.parameters() > 0) {
                self.write_modulations(level, problem, span, row, [&[]; 3]);
            }
        }
    }

    /// Writes one row of the gradient of each modulation that has this span. No other thread has it.
    pub(super) fn write_modulations(
        &self,
        level: SimdLevel,
        problem: &Problem,
        span: Span,
        row: usize,
        sums: [&[f64]; 3],
    ) {
        let gradients = [&self.dscale, &self.dshift, &self.dgate];
        for ((gradient, of), sums) in gradients.into_iter().zip(modulations(problem)).zip(sums) {
            if let Some((gradient, of)) = gradient.as_ref().zip(of.filter(|of| of.span == span)) {
                write(level, &mut gradient.row(&of.view(&problem.view), row), sums);
            }
        }
    }

    /// Takes the `sums` of one sample, or of all if they share their modulations, to those
    /// modulations' gradients. `gathered` has the early sums as the weight and the bias need them,
    /// the gradients of a shared scale, shift and gate, and a spare row.
    #[inline(always)]
    pub(super) fn add_sample<F: Real>(
        &self,
        Tiler { level, problem, parameters, .. }: &Tiler<F>,
        sample: usize,
        kept: Kept,
        sums: &mut [f64],
        gathered: &mut [f64],
    ) {
        let count = problem.view.parameters();
        let (totals, dscale) = gathered.split_at_mut(gathered.len() - count);
        let (early, late) = sums.split_at_mut(kept.early * count);
        let (dgate, late_shift) = late.split_at(late.len() / 2);
        let (affine, _) = early.split_at(early.len().min(2 * count));
        let (plain, weighted) = affine.split_at(affine.len() / 2);
        let affine = parameters.weight.iter().zip(parameters.bias);
        for ((dscale, (weight, bias)), (plain, weighted)) in
            dscale.iter_mut().zip(affine).zip(plain.iter().zip(weighted))
        {
            *dscale = weight.to_f64() * weighted + bias.to_f64() * plain;
        }
        let own = [&*dscale, if has_late_shift(problem) { late_shift } else { plain }, dgate];
        self.write_modulations(*level, problem, Span::Sample, sample, own);
        let (totals, shared) = totals.split_at_mut(kept.early * count);
        for ((totals, sums), of) in shared.chunks_mut(count).zip(own).zip(modulations(problem)) {
            if of.is_some_and(|of| of.span == Span::Shared) {
                add(totals, sums);
            }
        }
        if self.dweight.is_none() && self.dbias.is_none() && self.dslopes.is_none() {
            return;
        }

        if let Some(scale) = in_rows(problem.scale) {
            for sums in early.chunks_mut(count).take(2) {
                scale.row(&problem.view, sample).zip_into(sums, |sum, scale| *sum *= 1.0 + scale);
            }
        }
        add(totals, early);
    }

    /// Writes the parameters' gradients from `sums`, which is `[sum, parameter]`.
    pub(super) fn write_parameters(
        &mut self,
        level: SimdLevel,
        problem: &Problem,
        sums: &mut [f64],
    ) {
        let count = problem.view.parameters();
        let (plain, rest) = sums.split_at_mut(count);
        let (weighted, rest) = rest.split_at_mut(count);
        if let Some(noise) = problem.noise {
            for ((weighted, plain), (gain, shift)) in
                weighted.iter_mut().zip(&*plain).zip(noise.draws())
            {
                *weighted = gain * *weighted + shift * plain;
            }
        }
        if self.dslopes.as_ref().is_some_and(|dslopes| dslopes.as_input().len() != count) {
            rest[0] = rest[..count].iter().sum();
        }
        for (gradient, sums) in
            [(&mut self.dbias, plain), (&mut self.dweight, weighted), (&mut self.dslopes, rest)]
        {
            if let Some(gradient) = gradient {
                write(level, gradient, sums);
            }
        }
    }
}

#[inline(never)]
fn write(level: SimdLevel, gradient: &mut Output, sums: &[f64]) {
    vectorized!(level, gradient.copy_from(sums));
}

#[inline(always)]
fn add(totals: &mut [f64], sums: &[f64]) {
    totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
}
