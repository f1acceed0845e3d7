//! The definitions, one element at a time in `f64`, each result with its error bound.
//!
//! Sums and means carry twice `f64`'s precision, so `x - mean` is right to its last few bits at
//! any mean. The remaining steps each round once, some four orders below the `f64` bound.

mod activation;
mod gradients;
mod state;
mod sum;

pub use activation::{Curve, activate, kinks};

use normkit::DType;

use crate::geometry::{Geometry, Site};
use crate::{Case, Inputs, Operation, Outputs, Quantity, Tensor, tolerance, unit_in_last_place};
use sum::Sum;

/// What one result must be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expected {
    /// The exact value.
    pub value: f64,
    /// The most that arithmetic may add, before rounding to a narrower type.
    pub bound: f64,
    /// What it may be instead, because an input is past the magnitudes that the bounds cover.
    pub instead: Option<f64>,
}

/// Calls `visit` with the row, the column and the expected value of each result of a case.
///
/// From `outputs` it reads only what a back end is free to choose: its noise draws, the rounding
/// of a total, and which side of a kink its forward pass took.
pub fn evaluate(
    case: &Case,
    inputs: &Inputs,
    outputs: &Outputs,
    mut visit: impl FnMut(Quantity, [usize; 2], Expected),
) {
    let mut reference = Reference::new(case, inputs, outputs);
    reference.statistics =
        if case.uses_own_statistics() { reference.measure() } else { reference.constants() };
    reference.running_statistics(&mut visit);
    reference.increment(&mut visit);
    inputs.branch.iter().for_each(|branch| reference.total(branch, &mut visit));
    match &inputs.dy {
        Some(dy) => reference.step(dy, &mut visit),
        None => reference.geometry.for_each(|site| {
            let y = reference.point(site).map(|point| reference.output(&point));
            visit(Quantity::Y, [site.row, site.column], y.unwrap_or_default());
        }),
    }
}

/// What the elements of one group are normalised by.
#[derive(Clone, Copy, Default)]
struct Statistic {
    count: f64,
    mean: Sum,
    square_sum: f64,
    /// What the square sum is divided by.
    divisor: f64,
    inverse_deviation: f64,
    has_huge_value: bool,
    /// How much of the gradient through the variance there is, and by how much that may be off:
    /// all, none below a floor, and either at it.
    flow: [f64; 2],
}

/// The parameters of one channel, and its noise.
#[derive(Clone, Copy)]
struct Channel {
    weight: f64,
    bias: f64,
    slope: f64,
    gain: f64,
    shift: f64,
}

/// The forward pass at one live element.
struct Point {
    xh: f64,
    /// `1 + scale`.
    factor: f64,
    /// The activation's input.
    z: f64,
    /// What the bound on `z` and on the output is relative to.
    magnitude: f64,
    curve: Curve,
    is_huge: bool,
}

struct Reference<'a> {
    case: &'a Case,
    inputs: &'a Inputs,
    /// What is normalised: the input, or the total.
    x: &'a Tensor,
    y: &'a Tensor,
    geometry: Geometry<'a>,
    channels: Vec<Channel>,
    statistics: Vec<Statistic>,
    removes_mean: bool,
    tolerance: f64,
    /// The largest input that the bounds cover.
    limit: f64,
    /// A derivative below this may have underflowed on the way.
    underflow: f64,
}

impl<'a> Reference<'a> {
    fn new(case: &'a Case, inputs: &'a Inputs, outputs: &'a Outputs) -> Self {
        let geometry = Geometry::of(case);
        let channel = |index: usize| {
            let read = |values: &Option<Tensor>, row, default| {
                values.as_ref().map_or(default, |values| values.get(row, index % values.size()[1]))
            };
            Channel {
                weight: read(&inputs.weight, 0, 1.0) + case.weight_offset,
                bias: read(&inputs.bias, 0, 0.0),
                slope: read(&inputs.slopes, 0, 0.0),
                shift: read(&outputs.noise, 0, 0.0),
                gain: read(&outputs.noise, 1, 1.0),
            }
        };
        Self {
            case,
            inputs,
            x: outputs.total.as_ref().unwrap_or(&inputs.x),
            y: &outputs.y,
            channels: (0..geometry.parameters).map(channel).collect(),
            geometry,
            statistics: Vec::new(),
            removes_mean: case.remove_mean && case.operation != Operation::Rms,
            tolerance: tolerance(case.dtype),
            limit: if case.dtype == DType::F64 { 1e150 } else { 1e15 },
            underflow: if case.dtype == DType::F64 { 1e-300 } else { 1e-30 },
        }
    }

    /// The input at a site, unless it is masked or in a dead slot.
    #[inline]
    fn live(&self, site: Site) -> Option<f64> {
        let (x, live_positions) = (self.x, &self.inputs.live_positions);
        let masked = live_positions.as_ref().is_some_and(|live| !live[site.position]);
        let is_dead = |slot_dim| x.get(site.row, site.column / slot_dim * slot_dim).abs() < 1e-7;
        (!masked && !self.case.slot_dim.is_some_and(is_dead)).then(|| x.get(site.row, site.column))
    }

    /// The scale, the shift and the gate at a site, or the values that do nothing.
    #[inline]
    fn modulations(&self, site: Site) -> [f64; 3] {
        let mut found = [0.0, 0.0, 1.0];
        let given = self.case.modulations.iter().zip(&self.inputs.modulations);
        for (value, given) in found.iter_mut().zip(given) {
            if let (Some(of), Some(values)) = given {
                let [row, column] = self.geometry.place_in(of.sharing, site);
                *value = values.get(row, column);
            }
        }
        found
    }

    fn total(&self, branch: &Tensor, visit: &mut impl FnMut(Quantity, [usize; 2], Expected)) {
        self.geometry.for_each(|site| {
            let (x, [.., gate]) =
                (self.inputs.x.get(site.row, site.column), self.modulations(site));
            let gated = gate * branch.get(site.row, site.column);
            // Two roundings, which is far tighter than the bound on an output.
            let bound = unit_in_last_place(self.arithmetic(), x.abs() + gated.abs()) * 2.0;
            let total = Expected { value: x + gated, bound, instead: None };
            visit(Quantity::Total, [site.row, site.column], total);
        });
    }

    fn arithmetic(&self) -> DType {
        if self.case.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// For each statistic, the sum of `term` over its live elements.
    fn sum_by_statistic(&self, mut term: impl FnMut(usize, f64) -> f64) -> Vec<Sum> {
        let mut sums = vec![Sum::default(); self.geometry.statistics];
        self.geometry.for_each(|site| {
            if let Some(x) = self.live(site) {
                sums[site.statistic].add(term(site.statistic, x));
            }
        });
        sums
    }

    fn measure(&self) -> Vec<Statistic> {
        let mut all = vec![Statistic::default(); self.geometry.statistics];
        let totals = self.sum_by_statistic(|index, x| {
            all[index].count += 1.0;
            all[index].has_huge_value |= x.is_finite() && x.abs() > self.limit;
            x
        });
        for (statistic, total) in all.iter_mut().zip(totals).filter(|_| self.removes_mean) {
            statistic.mean = total.over(statistic.count.max(1.0));
        }
        let squares = self.sum_by_statistic(|index, x| all[index].mean.taken_from(x).powi(2));
        for (statistic, squares) in all.iter_mut().zip(squares) {
            statistic.square_sum = squares.value();
            statistic.divisor = (statistic.count - f64::from(self.case.unbiased)).max(1.0);
            let (variance, eps) = (statistic.square_sum / statistic.divisor, self.case.eps);
            (statistic.inverse_deviation, statistic.flow) = match variance.sqrt() {
                _ if !self.case.eps_is_floor => ((variance + eps).sqrt().recip(), [1.0, 0.0]),
                root if (root - eps).abs() < self.tolerance * eps => {
                    (root.max(eps).recip(), [0.5; 2])
                }
                root if root < eps => (eps.recip(), [0.0; 2]),
                root => (root.recip(), [1.0, 0.0]),
            };
        }
        all
    }

    fn constants(&self) -> Vec<Statistic> {
        let constant = |index: usize| {
            let (mean, variance) = match (&self.inputs.summary, &self.inputs.running) {
                (Some(summary), _) => {
                    let size = summary.batch_size[index];
                    let mean = Sum::from(summary.batch_sum[index]).over(size);
                    (mean, summary.batch_square_sum[index] / size)
                }
                (None, Some([mean, variance])) => {
                    let mean = if self.removes_mean { mean.get(0, index) } else { 0.0 };
                    (Sum::from(mean), variance.get(0, index) + self.case.eps)
                }
                (None, None) => (Sum::default(), 1.0),
            };
            Statistic { mean, inverse_deviation: variance.sqrt().recip(), ..Statistic::default() }
        };
        (0..self.geometry.statistics).map(constant).collect()
    }

    #[inline]
    fn point(&self, site: Site) -> Option<Point> {
        let x = self.live(site)?;
        let (statistic, channel) =
            (&self.statistics[site.statistic], self.channels[site.parameter]);
        let xh = statistic.mean.taken_from(x) * statistic.inverse_deviation;
        let residual =
            self.inputs.residual.as_ref().map_or(0.0, |at| at.get(site.row, site.column));
        let Channel { weight, bias, slope, gain, shift } = channel;
        let [scale, moved, _] = self.modulations(site);
        let factor = 1.0 + scale;
        let terms =
            [weight * gain * xh * factor, weight * shift * factor, bias * factor, moved, residual];
        let z: f64 = terms.iter().sum();
        Some(Point {
            xh,
            factor,
            z,
            magnitude: if z.is_finite() {
                terms.map(f64::abs).into_iter().fold(1.0, f64::max)
            } else {
                1.0
            },
            curve: activate(self.case.activation, slope, z),
            is_huge: statistic.has_huge_value || x.abs() > self.limit,
        })
    }

    #[inline]
    fn output(&self, point: &Point) -> Expected {
        Expected {
            value: point.curve.value,
            bound: self.tolerance * point.magnitude,
            instead: point.is_huge.then_some(f64::NAN),
        }
    }
}
