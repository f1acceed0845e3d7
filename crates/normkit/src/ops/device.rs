//! Checking calls whose memory is on a device, by the checks that the CPU's calls pass.

use std::sync::Arc;

use super::forward::Source;
use super::saved::SavedCall;
use super::stages::MEASURING;
use super::{Backward, Family, Forward, Norm, Origin, Saved};
use crate::backend::{
    CheckedBackward, CheckedForward, DeviceSummary, Extras, Normalizer, Owner, Problem, Region,
    Stored, Summarizing, Tracking,
};
use crate::math::{Momentum, Running, Summary, check_decay};
use crate::problem::{DType, Input, Output, Result, ensure};

/// The caller's [`Saved`], which stays as it was until the pass has been launched.
#[derive(Debug)]
pub struct Record<'a> {
    saved: &'a mut Saved,
    call: SavedCall,
}

impl Record<'_> {
    /// Makes it the record of this pass, holding `kept` for the backward pass.
    pub fn keep(self, kept: Arc<Owner>) {
        *self.saved = Saved { call: Some(self.call), device: Some(kept), ..Saved::default() };
    }
}

fn claim<'a>(name: &'static str, input: Option<&mut Input<'a>>) -> Result<Option<Region<'a>>> {
    input.map(|input| Region::claim(name, input)).transpose()
}

fn claim_output<'a>(
    name: &'static str,
    output: &mut Option<Output<'a>>,
) -> Result<Option<Region<'a>>> {
    claim(name, output.as_mut().map(|output| &mut output.memory))
}

/// A vector of one length and type.
fn claim_vector<'a>(
    name: &'static str,
    mut input: Input<'a>,
    len: usize,
    dtype: DType,
) -> Result<Region<'a>> {
    let (region, found) = (Region::claim(name, &mut input)?, input.dtype());
    ensure!(found == dtype, name, "values of type {dtype}", "{found}");
    input.check_vector(name, len).map(|()| region)
}

fn integers<'a>(name: &'static str, region: Region<'a>, types: &[Stored]) -> Result<Region<'a>> {
    let (mut region, found) = (region, region.stored());
    ensure!(types.contains(&found), name, "one of the types {types:?}", "{found:?}");
    region.name = name;
    Ok(region)
}

fn claim_summary<'a>(parts: [Input<'a>; 3], columns: usize) -> Result<[Region<'a>; 3]> {
    let part = |index: usize, name| claim_vector(name, parts[index], columns, DType::F64);
    Ok([part(0, "batch_size")?, part(1, "batch_sum")?, part(2, "batch_square_sum")?])
}

/// A norm that the host's checks accept, and the regions that were taken out of it.
struct Claimed<'a> {
    norm: Norm<'a>,
    parameters: [Option<Region<'a>>; 3],
    mask: Option<Region<'a>>,
    offsets: Option<Region<'a>>,
}

impl<'a> Claimed<'a> {
    fn of(norm: &Norm<'a>, extras: &Extras<'a>) -> Result<Self> {
        let mut norm = norm.clone();
        let problem = &mut norm.problem;
        ensure!(problem.mask.is_none(), "mask", "a GPU's memory, in `Extras`", "the CPU's");
        let on_host = problem.view.offsets.is_some();
        ensure!(!on_host, "offsets", "a GPU's memory, in `Extras`", "the CPU's");
        problem.slopes = problem.slopes.filter(|_| problem.has_slopes());
        let parameters = [
            claim("weight", problem.weight.as_mut())?,
            claim("bias", problem.bias.as_mut())?,
            claim("slopes", problem.slopes.as_mut())?,
        ];
        let (mut mask, mut offsets) = (None, None);
        if let Some((values, shape)) = extras.mask {
            mask = Some(integers("mask", values, &[Stored::Bool])?);
            norm.problem.mask = Some(norm.mask_outline(values.span(), shape)?);
        }
        if let Some(values) = extras.offsets {
            offsets = Some(integers("offsets", values, &[Stored::Int32, Stored::Int64])?);
            norm.problem.view = norm.view_for_offsets(values.span())?;
        }
        Ok(Self { norm, parameters, mask, offsets })
    }

    /// Four numbers a statistic, in the type of the arithmetic.
    fn claim_moments(&self, moments: Input<'a>, data: DType) -> Result<Region<'a>> {
        self.norm.require("moments", &MEASURING)?;
        let dtype = if data == DType::F64 { DType::F64 } else { DType::F32 };
        claim_vector("moments", moments, self.norm.statistic_count().saturating_mul(4), dtype)
    }

    fn problem(
        &self,
        origin: Origin,
        dtype: DType,
        x: Region<'a>,
        residual: Option<Region<'a>>,
    ) -> Problem<'a> {
        let (problem, [weight, bias, slopes]) = (self.norm.problem_for(origin), self.parameters);
        let pooled = origin == Origin::Constants;
        Problem {
            axes: problem.view.axes,
            matrix: [problem.view.rows(), problem.view.row_len()],
            per_sample: !pooled && matches!(self.norm.family, Family::Group | Family::Instance),
            dtype,
            eps: problem.eps,
            remove_mean: problem.remove_mean,
            unbiased: problem.unbiased,
            activation: problem.activation,
            noise: problem.noise.map(|noise| (noise.strength, noise.seed)),
            slot_dim: problem.slot_dim,
            mask: self.mask.zip(problem.mask).map(|(at, mask)| (at, mask.sizes, mask.strides)),
            offsets: self.offsets.filter(|_| !pooled),
            x,
            residual,
            weight,
            bias,
            slopes,
        }
    }

    fn summarizing(&self, extras: &mut Extras<'a>) -> Result<Option<Summarizing<'a>>> {
        let (parts, decay) = match extras.summary.take() {
            Some(DeviceSummary::Fixed(parts)) => (parts, None),
            Some(DeviceSummary::Absorbing(parts, decay)) => {
                (parts.map(|part| part.memory), Some(check_decay(decay)?))
            }
            None => {
                ensure!(extras.increment.is_none(), "increment", "DataNorm's summary", "none");
                return Ok(None);
            }
        };
        let (norm, columns) = (&self.norm, self.norm.parameter_count());
        norm.require("summary", &[Family::Data])?;
        let rows =
            |rows: Output<'a>| claim_vector("increment", rows.memory, 3 * columns, DType::F64);
        Ok(Some(Summarizing {
            parts: claim_summary(parts, columns)?,
            decay,
            increment: extras.increment.take().map(rows).transpose()?,
            counting: norm.counting(),
            eps: norm.problem.eps,
        }))
    }
}

fn tracking<'a>(running: &mut Running<'a>, counter: Option<Region<'a>>) -> Result<Tracking<'a>> {
    let counter = counter.map(|at| integers("counter", at, &[Stored::Int64])).transpose()?;
    let found = counter.map_or(1, |counter| counter.span());
    ensure!(found == 1, "counter", "1 value", "{found}");
    let counted = counter.is_some() && matches!(running.momentum, Momentum::Cumulative { .. });
    Ok(Tracking {
        running: [
            Region::claim("running_mean", &mut running.mean.memory)?,
            Region::claim("running_var", &mut running.variance.memory)?,
        ],
        weights: (!counted).then(|| running.momentum.weights()),
        estimator: running.estimator,
        counter,
    })
}

/// Checks a forward pass.
pub fn check_forward<'a>(
    norm: &Norm<'a>,
    mut call: Forward<'a>,
    mut extras: Extras<'a>,
) -> Result<CheckedForward<'a>> {
    let claimed = Claimed::of(norm, &extras)?;
    let x = claim("x", call.x.as_mut())?;
    let (y, dtype) = (Region::claim("y", &mut call.y.memory)?, call.y.memory.dtype());
    let residual = claim("residual", call.residual.as_mut())?;
    let tracking = call.running.as_mut().map(|at| tracking(at, extras.counter)).transpose()?;
    let on_host = matches!(call.source, Source::Measured(_) | Source::Summary(_));
    ensure!(
        !on_host && call.increment.is_none(),
        "statistics",
        "moments, a summary or an increment in a GPU's memory, in `Extras`",
        "the CPU's"
    );

    let normalizer = match (&mut call.source, claimed.summarizing(&mut extras)?, extras.measured) {
        (Source::Input, None, None) if norm.family == Family::Folded => Normalizer::Nothing,
        (Source::Input, None, None) => Normalizer::Own,
        (Source::Input, None, Some(at)) => Normalizer::Measured(claimed.claim_moments(at, dtype)?),
        (source @ Source::Input, Some(summarizing), None) => {
            *source = Source::Summary(Summary::default());
            Normalizer::Summary(summarizing)
        }
        (Source::Given { mean, variance }, None, None) => Normalizer::Given([
            Region::claim("running_mean", mean)?,
            Region::claim("running_var", variance)?,
        ]),
        _ => {
            return Err(crate::Error::Invalid {
                argument: "statistics",
                expected: "one of `given`, `measured` and `summary`".into(),
                found: "several".into(),
            });
        }
    };
    let origin = claimed.norm.check_forward(&call)?;
    let identity = claimed.norm.identity(dtype);
    let facts = SavedCall { identity, origin, residual: residual.is_some() };
    let problem = claimed.problem(origin, dtype, x.unwrap_or(y), residual);
    Ok(CheckedForward {
        keeps_signs: call.saved.is_some() && facts.residual && problem.activation.has_two_slopes(),
        record: call.saved.map(|saved| Record { saved, call: facts }),
        problem,
        y,
        normalizer,
        tracking,
    })
}

/// Checks a backward pass.
pub fn check_backward<'a>(
    norm: &Norm<'a>,
    call: Backward<'a>,
    extras: &Extras<'a>,
) -> Result<CheckedBackward<'a>> {
    let claimed = Claimed::of(norm, extras)?;
    let Backward { mut tensors, mut gradients, saved } = call;
    let origin = claimed.norm.check_record(&mut tensors, saved)?;
    ensure!(saved.device.is_some(), "saved", "the record of a pass on a GPU", "the CPU's");
    let x = Region::claim("x", &mut tensors.x)?;
    let residual = claim("residual", tensors.residual.as_mut())?;
    let checked = CheckedBackward {
        problem: claimed.problem(origin, tensors.x.dtype(), x, residual),
        kept: saved.device.as_ref().expect("checked above"),
        frozen: origin != Origin::Input,
        dy: Region::claim("dy", &mut tensors.dy)?,
        dx: claim_output("dx", &mut gradients.dx)?,
        dresidual: claim_output("dresidual", &mut gradients.dresidual)?,
        dweight: claim_output("dweight", &mut gradients.dweight)?,
        dbias: claim_output("dbias", &mut gradients.dbias)?,
        dslopes: claim_output("dslopes", &mut gradients.dslopes)?,
    };
    claimed.norm.problem.check()?;
    claimed.norm.check_backward(&tensors, &gradients)?;
    Ok(checked)
}

/// Checks a pass that only measures `x`. For each statistic, `moments` receives the count, the mean
/// as a high and a low part, and the biased variance: in `f64` for `f64` data, else in `f32`.
pub fn check_statistics<'a>(
    norm: &Norm<'a>,
    mut x: Input<'a>,
    moments: Output<'a>,
    extras: &Extras<'a>,
) -> Result<(Problem<'a>, Region<'a>)> {
    let (claimed, dtype) = (Claimed::of(norm, extras)?, x.dtype());
    let region = Region::claim("x", &mut x)?;
    let moments = claimed.claim_moments(moments.memory, dtype)?;
    claimed.norm.problem.check()?;
    x.check_tensor("x", &claimed.norm.problem.view, dtype)?;
    Ok((claimed.problem(Origin::Input, dtype, region, None), moments))
}

/// Checks `summary = decay * summary + increment`, and returns the summary and the increment.
pub fn check_absorb<'a>(
    summary: [Output<'a>; 3],
    increment: Input<'a>,
    decay: f64,
) -> Result<([Region<'a>; 3], Region<'a>)> {
    check_decay(decay)?;
    let columns = summary[0].memory.len();
    let parts = claim_summary(summary.map(|part| part.memory), columns)?;
    Ok((parts, claim_vector("increment", increment, 3 * columns, DType::F64)?))
}
