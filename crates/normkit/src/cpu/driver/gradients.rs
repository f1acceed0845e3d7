//! The gradients that a caller wants, and the sums that a pass must keep for them.

use super::parameters::has_rows;
use crate::cpu::simd::{SimdLevel, vectorized};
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
    /// Whether they are gathered, as [`ledger`](super::ledger) says.
    pub gathers: bool,
    /// Then the totals of the early sums: all, or none if no parameter needs them.
    pub early_totals: usize,
    /// And whether totals for a shared scale, shift and gate follow.
    pub shares: bool,
}

impl Kept {
    pub fn all(self) -> usize {
        self.early + self.late
    }

    pub fn totals(self) -> usize {
        self.early_totals + 3 * usize::from(self.shares)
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
    #[inline]
    pub(super) fn of_modulations(&self) -> [Option<&Output<'a>>; 3] {
        [self.dscale.as_ref(), self.dshift.as_ref(), self.dgate.as_ref()]
    }

    /// `reports` says that the caller wants the early sums itself.
    pub(super) fn kept(&self, problem: &Problem, reports: bool) -> Kept {
        let (gradients, of) = (self.of_modulations(), modulations(problem));
        let spans = [0, 1, 2].map(|at| gradients[at].and(in_rows(of[at])).map(|of| of.span));
        let ([dscale, dshift, dgate], is_late) =
            (spans.map(|at| at.is_some()), has_late_shift(problem));
        let affine = self.dweight.is_some() || self.dbias.is_some() || reports;
        let own = if self.dslopes.is_some() { 3 } else { 2 * usize::from(affine) };
        let early = own.max(2 * usize::from(dscale || (dshift && !is_late)));
        let late = 2 * usize::from(dgate || (dshift && is_late));
        let gathers = early + late > 0 && has_rows(problem);
        let early_totals = if gathers { own } else { 0 };
        Kept { early, late, gathers, early_totals, shares: spans.contains(&Some(Span::Shared)) }
    }

    /// For an input with no elements.
    pub(super) fn write_zeros(&mut self, problem: &Problem) {
        let parameters = [&mut self.dweight, &mut self.dbias, &mut self.dslopes];
        parameters.into_iter().flatten().for_each(Output::clear);
        for (gradient, of) in self.of_modulations().into_iter().zip(modulations(problem)) {
            let Some((gradient, of)) = gradient.zip(in_rows(of)) else { continue };
            let rows = of.view(&problem.view);
            if rows.elements() > 0 {
                gradient.runs(rows, 0, 0..rows.elements()).for_each(|(mut run, _)| run.clear());
            }
        }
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
pub fn write(level: SimdLevel, gradient: &mut Output, sums: &[f64]) {
    vectorized!(level, gradient.copy_from(sums));
}
