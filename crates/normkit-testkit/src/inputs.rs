//! Everything that a case reads.

use fastrand::Rng;
use normkit::{Activation, DType, Result, Summary};

use crate::geometry::{Geometry, Site};
use crate::{
    Case, Distribution, Mask, MaskPattern, Modulation, Operation, Placement, Statistics, Tensor,
};

/// The inputs of a case, in memory order and placed as it says.
#[derive(Clone, Debug)]
pub struct Inputs {
    /// The input.
    pub x: Tensor,
    /// The output's gradient, if there is a backward pass.
    pub dy: Option<Tensor>,
    /// The residual.
    pub residual: Option<Tensor>,
    /// Gamma, or the folded form's scale.
    pub weight: Option<Tensor>,
    /// Beta, or the folded form's offset.
    pub bias: Option<Tensor>,
    /// PReLU's slopes.
    pub slopes: Option<Tensor>,
    /// The scale, the shift and the gate.
    pub modulations: [Option<Tensor>; 3],
    /// What is added to the input.
    pub branch: Option<Tensor>,
    /// That sum's gradient, if it has one and there is a backward pass.
    pub dtotal: Option<Tensor>,
    /// The running mean and variance before the call.
    pub running: Option<[Tensor; 2]>,
    /// DataNorm's summary.
    pub summary: Option<Summary>,
    /// The mask's values, before they are broadcast.
    pub mask: Option<Vec<bool>>,
    /// The mask's value at every position.
    pub(crate) live_positions: Option<Vec<bool>>,
}

impl Inputs {
    /// Makes the inputs. The same case always gives the same ones.
    pub fn of(case: &Case) -> Result<Self> {
        let mut random = Rng::with_seed(case.seed);
        let mask = case.mask.as_ref().map(|mask| mask_values(mask, &mut random));
        let live = case.mask.as_ref().zip(mask.as_ref());
        let live = live.map(|(mask, values)| broadcast(values, &mask.shape, &case.shape));
        let mut maker = Maker { case, geometry: Geometry::of(case), live, random };

        let (at, count, dtype) = (case.placements, maker.geometry.parameters, case.parameter_dtype);
        let mut x = maker.tensor(&case.x, at.x)?;
        maker.kill_slots(&mut x);
        let slopes = Distribution::Uniform { low: -0.5, high: 1.0 };
        let slope_count = if case.shared_slope { 1 } else { count };
        let has_slopes = case.activation == Activation::Prelu;
        let dtotal = case.dtotal.as_ref().filter(|_| case.has_backward());
        let [scale, shift, gate] =
            case.modulations.each_ref().map(|of| of.as_ref().map(|of| maker.modulation(of)));
        Ok(Self {
            x,
            modulations: [scale.transpose()?, shift.transpose()?, gate.transpose()?],
            branch: case.branch.as_ref().map(|of| maker.tensor(of, at.branch)).transpose()?,
            dtotal: dtotal.map(|of| maker.tensor(of, at.total)).transpose()?,
            dy: case.has_backward().then(|| maker.tensor(&case.dy, at.dy)).transpose()?,
            residual: case.residual.as_ref().map(|of| maker.tensor(of, at.residual)).transpose()?,
            weight: case.weight.as_ref().map(|of| maker.vector(of, dtype, count)).transpose()?,
            bias: case.bias.as_ref().map(|of| maker.vector(of, dtype, count)).transpose()?,
            slopes: has_slopes.then(|| maker.vector(&slopes, dtype, slope_count)).transpose()?,
            running: (case.statistics != Statistics::Own)
                .then(|| maker.running(dtype))
                .transpose()?,
            summary: (case.operation == Operation::Data).then(|| maker.summary()).transpose()?,
            mask,
            live_positions: maker.live,
        })
    }
}

struct Maker<'a> {
    case: &'a Case,
    geometry: Geometry<'a>,
    live: Option<Vec<bool>>,
    random: Rng,
}

impl Maker<'_> {
    fn tensor(&mut self, of: &Distribution, at: Placement) -> Result<Tensor> {
        let Self { case, geometry, live, random } = self;
        let size = [geometry.rows, geometry.width];
        let mut tensor = Tensor::new(case.dtype, size, at, Tensor::INPUT_GUARD)?;
        let is_live = |site: Site| live.as_ref().is_none_or(|live| live[site.position]);
        let padding = case.mask.as_ref().map_or(0.0, |mask| mask.padding);
        geometry.for_each(|site| {
            let value = if is_live(site) { of.draw(site, random) } else { padding };
            tensor.set(site.row, site.column, value);
        });
        if let Distribution::OutlierFirst(outlier) | Distribution::OutlierLast(outlier) = *of {
            let last = matches!(of, Distribution::OutlierLast(_));
            let mut places = vec![None; geometry.statistics];
            geometry.for_each(|site| {
                if is_live(site) && (last || places[site.statistic].is_none()) {
                    places[site.statistic] = Some((site.row, site.column));
                }
            });
            places.into_iter().flatten().for_each(|(row, column)| tensor.set(row, column, outlier));
        }
        Ok(tensor)
    }

    fn vector(&mut self, of: &Distribution, dtype: DType, len: usize) -> Result<Tensor> {
        let at = Placement { start: self.case.placements.vectors, gap: None };
        let mut vector = Tensor::new(dtype, [1, len], at, Tensor::INPUT_GUARD)?;
        for index in 0..len {
            let site = Site { index, statistic: index, ..Site::default() };
            vector.set(0, index, of.draw(site, &mut self.random));
        }
        Ok(vector)
    }

    fn modulation(&mut self, of: &Modulation) -> Result<Tensor> {
        let size @ [rows, width] = self.geometry.size_of(of.sharing);
        let mut tensor = Tensor::new(of.dtype, size, of.placement, Tensor::INPUT_GUARD)?;
        for index in 0..rows * width {
            let site = Site { index, statistic: index, ..Site::default() };
            tensor.set(index / width, index % width, of.values.draw(site, &mut self.random));
        }
        Ok(tensor)
    }

    fn kill_slots(&mut self, x: &mut Tensor) {
        let Some(slot_dim) = self.case.slot_dim else { return };
        for row in 0..self.geometry.rows {
            for column in (0..self.geometry.width).step_by(slot_dim) {
                if self.random.f64() < self.case.dead_slots {
                    x.set(row, column, [0.0, -0.0, 6e-8, -6e-8][self.random.usize(..4)]);
                }
            }
        }
    }

    fn running(&mut self, dtype: DType) -> Result<[Tensor; 2]> {
        let (case, count) = (self.case, self.geometry.parameters);
        let mean = self.vector(&case.running_mean, dtype, count)?;
        Ok([mean, self.vector(&case.running_var, dtype, count)?])
    }

    fn summary(&mut self) -> Result<Summary> {
        let batch_size: Vec<_> = (0..self.geometry.parameters).map(|at| 1e4 + at as f64).collect();
        let [batch_sum, batch_square_sum] = self.running(DType::F64)?.map(|averages| {
            averages.values().zip(&batch_size).map(|(average, size)| average * size).collect()
        });
        Ok(Summary { batch_size, batch_sum, batch_square_sum })
    }
}

/// The channel axis has size 1, so the values lie in the same order in both layouts.
fn mask_values(mask: &Mask, random: &mut Rng) -> Vec<bool> {
    let per_sample: usize = mask.shape[1..].iter().product();
    let value = |index| match mask.pattern {
        MaskPattern::Scattered(share) => random.f64() < share,
        MaskPattern::Prefix(share) => ((index % per_sample) as f64) < share * per_sample as f64,
    };
    (0..mask.shape[0] * per_sample).map(value).collect()
}

fn broadcast(values: &[bool], from: &[usize], input: &[usize]) -> Vec<bool> {
    let mut to = input.to_vec();
    to[1] = 1;
    let value = |mut position: usize| {
        let (mut index, mut stride) = (0, 1);
        for (&from, &to) in from.iter().zip(&to).rev() {
            index += position % to % from * stride;
            (position, stride) = (position / to, stride * from);
        }
        values[index]
    };
    (0..to.iter().product()).map(value).collect()
}
