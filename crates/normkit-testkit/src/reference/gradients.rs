//! The backward pass. Each gradient's bound is the sum of its terms' bounds.

use normkit::{Activation, DType};

use super::{Expected, Point, Reference, Sum, activate, kinks};
use crate::geometry::{Geometry, Site};
use crate::{Quantity, Sharing, Tensor};

/// A sum of terms, each with its bound.
#[derive(Clone, Copy, Default)]
struct Total {
    sum: Sum,
    bound: f64,
    instead: Option<f64>,
    /// The bound on `xh` has a floor of 1, which a sum of terms with a tiny `xh` inherits once.
    floor: f64,
}

impl Total {
    #[inline]
    fn add(&mut self, term: Expected, factor: f64) {
        self.sum.add(term.value * factor);
        self.bound += term.bound * factor.abs();
        self.instead = self.instead.or(term.instead);
    }

    #[inline]
    fn add_times_xh(&mut self, term: Expected, factor: f64, xh: f64) {
        self.add(term, factor * xh);
        self.floor = self.floor.max(term.bound * factor.abs());
    }

    #[inline]
    fn expected(self) -> Expected {
        Expected {
            value: self.sum.value(),
            bound: self.bound.max(self.floor),
            instead: self.instead,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct ParameterTotals {
    weight: Total,
    bias: Total,
    slope: Total,
}

/// The gradient of a scale, a shift or a gate.
struct ModulationTotals {
    sharing: Sharing,
    width: usize,
    totals: Vec<Total>,
}

impl ModulationTotals {
    #[inline]
    fn at(&mut self, geometry: &Geometry, site: Site) -> &mut Total {
        let [row, column] = geometry.place_in(self.sharing, site);
        &mut self.totals[row * self.width + column]
    }
}

impl Expected {
    #[inline]
    fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, bound: self.bound * factor.abs(), ..self }
    }
}

impl Reference<'_> {
    /// Visits the output and all gradients.
    pub(super) fn step(&self, dy: &Tensor, visit: &mut impl FnMut(Quantity, [usize; 2], Expected)) {
        let mut parameters = vec![ParameterTotals::default(); self.geometry.parameters];
        let mut through_statistics = vec![[Total::default(); 2]; self.geometry.statistics];
        let shared_slope = self.case.shared_slope;
        let [mut dscale, mut dshift, mut dgate] = self.case.modulations.each_ref().map(|of| {
            let sharing = of.as_ref()?.sharing;
            let [rows, width] = self.geometry.size_of(sharing);
            Some(ModulationTotals { sharing, width, totals: vec![Total::default(); rows * width] })
        });
        self.geometry.for_each(|site| {
            let place = [site.row, site.column];
            let Some(point) = self.point(site) else {
                visit(Quantity::Y, place, Expected::default());
                return visit(Quantity::Dresidual, place, Expected::default());
            };
            let (dy, output) = (dy.get(site.row, site.column), self.output(&point));
            let g = self.inner_gradient(site, &point, dy);
            visit(Quantity::Y, place, output);
            visit(Quantity::Dresidual, place, g);

            let (channel, totals) =
                (self.channels[site.parameter], &mut parameters[site.parameter]);
            if let Some(dshift) = &mut dshift {
                dshift.at(&self.geometry, site).add(g, 1.0);
            }
            if let Some(dscale) = &mut dscale {
                let total = dscale.at(&self.geometry, site);
                total.add_times_xh(g, channel.weight * channel.gain, point.xh);
                total.add(g, channel.weight * channel.shift + channel.bias);
            }
            let g = g.times(point.factor);
            totals.bias.add(g, 1.0);
            totals.weight.add_times_xh(g, channel.gain, point.xh);
            if channel.shift != 0.0 {
                totals.weight.add(g, channel.shift);
            }
            if self.case.activation == Activation::Prelu && point.z <= output.bound {
                let slope = &mut parameters[if shared_slope { 0 } else { site.parameter }].slope;
                slope.add(Expected { value: point.z.min(0.0), ..output }, dy);
            }
            let [mean, variance] = &mut through_statistics[site.statistic];
            mean.add(g, channel.weight * channel.gain);
            variance.add(g, channel.weight * channel.gain * point.xh);
        });

        for (index, totals) in parameters.into_iter().enumerate() {
            visit(Quantity::Dweight, [0, index], totals.weight.expected());
            visit(Quantity::Dbias, [0, index], totals.bias.expected());
            if index == 0 || !shared_slope {
                visit(Quantity::Dslopes, [0, index], totals.slope.expected());
            }
        }
        if self.case.gradients.dx || self.inputs.branch.is_some() {
            self.geometry.for_each(|site| {
                let dx = self.input_gradient(site, dy, through_statistics[site.statistic]);
                let (dx, place @ [row, column]) = (dx.unwrap_or_default(), [site.row, site.column]);
                visit(Quantity::Dx, place, dx);
                let Some(branch) = &self.inputs.branch else { return };
                visit(Quantity::Dbranch, place, dx.times(self.modulations(site)[2]));
                if let Some(dgate) = &mut dgate {
                    dgate.at(&self.geometry, site).add(dx, branch.get(row, column));
                }
            });
        }
        for (quantity, found) in Quantity::MODULATIONS.into_iter().zip([dscale, dshift, dgate]) {
            let Some(ModulationTotals { width, totals, .. }) = found else { continue };
            for (index, total) in totals.into_iter().enumerate() {
                visit(quantity, [index / width, index % width], total.expected());
            }
        }
    }

    #[inline]
    fn input_gradient(&self, site: Site, dy: &Tensor, totals: [Total; 2]) -> Option<Expected> {
        let point = self.point(site)?;
        let (statistic, channel) =
            (&self.statistics[site.statistic], self.channels[site.parameter]);
        let ([mean, variance], r) = (totals.map(Total::expected), statistic.inverse_deviation);
        let g = self.inner_gradient(site, &point, dy.get(site.row, site.column));
        let mut dx = Total::default();
        dx.add(g, r * channel.weight * channel.gain * point.factor);
        if self.case.uses_own_statistics() {
            let (factor, [share, doubt]) = (-r * point.xh / statistic.divisor, statistic.flow);
            dx.add(variance, share * factor);
            if doubt > 0.0 {
                dx.bound += doubt * (variance.value.abs() + variance.bound) * factor.abs();
            }
            if self.removes_mean {
                dx.add(mean, -r / statistic.count);
            }
        }
        if let Some(dtotal) = &self.inputs.dtotal {
            let value = dtotal.get(site.row, site.column);
            dx.add(Expected { value, bound: self.tolerance * value.abs(), instead: None }, 1.0);
        }
        Some(dx.expected())
    }

    /// `dy * act'`, where `act'` may be taken anywhere within the bound on its input.
    #[inline]
    fn inner_gradient(&self, site: Site, point: &Point, dy: f64) -> Expected {
        let Expected { bound: reach, instead, .. } = self.output(point);
        let near = kinks(self.case.activation).find(|kink| (point.z - kink).abs() <= reach);
        let (slope, doubt) = match near {
            Some(kink) => self.slope_at_kink(site, kink, reach),
            None => (point.curve.slope, point.curve.bend.abs() * reach),
        };
        let bound = dy.abs() * (self.tolerance * (slope.abs() + doubt) + doubt).max(self.underflow);
        Expected { value: dy * slope, bound, instead }
    }

    /// The slope on the side of the kink that the back end's output shows, and how far off it may
    /// be. Where the output cannot tell the sides apart, the range covers both.
    #[cold]
    fn slope_at_kink(&self, site: Site, kink: f64, reach: f64) -> (f64, f64) {
        let (activation, dtype) = (self.case.activation, self.case.dtype);
        let at = |z| activate(activation, self.channels[site.parameter].slope, z);
        let [left, centre, right] = [kink - 2.0 * reach, kink, kink + 2.0 * reach].map(at);
        let corner = Tensor::round(dtype, centre.value);
        let rise = self.y.get(site.row, site.column) - corner;

        // These compare `z` itself with the kink, and a full-width output keeps the difference.
        let exact = matches!(dtype, DType::F32 | DType::F64)
            && matches!(
                activation,
                Activation::Relu | Activation::LeakyRelu(_) | Activation::ClampedRelu(_)
            );
        let [low, high] = match [rise * left.slope < 0.0, rise * right.slope > 0.0] {
            [true, false] => [left; 2],
            [false, true] => [right; 2],
            _ if exact && rise == 0.0 => [centre; 2],
            _ => [left, right],
        };
        let bending = 4.0 * reach * low.bend.abs().max(high.bend.abs());
        ((low.slope + high.slope) / 2.0, (high.slope - low.slope).abs() / 2.0 + bending)
    }
}
