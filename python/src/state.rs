//! Running statistics and DataNorm's summary: what a call reads, or updates once it has succeeded.

use normkit::{Estimator, Forward, Momentum, Summary};
use normkit_gpu::{DeviceSummary, Extras};
use pyo3::prelude::*;

use crate::array::{Host, Object};
use crate::buffer::{Buffer, Target};
use crate::call::{Call, Field, fraction};
use crate::error::{Result, bad_value};
use crate::plan::Kind;

pub enum State<'py> {
    Absent,
    Given([Buffer<'py>; 2]),
    Tracked {
        running: [Target<'py>; 2],
        momentum: Momentum,
        counter: Option<Target<'py>>,
    },
    Data {
        summary: Summary,
        increment: Summary,
        update: Update<'py>,
    },
    /// On a GPU, the pass itself updates the summary.
    ResidentData {
        summary: [Buffer<'py>; 3],
        update: Update<'py>,
    },
}

/// Where a DataNorm increment goes.
pub enum Update<'py> {
    Nowhere,
    Absorbed { parts: [Target<'py>; 3], decay: f64 },
    Returned(Target<'py>),
}

const SUMMARY: [&str; 3] = ["batch_size", "batch_sum", "batch_square_sum"];

impl<'py> State<'py> {
    pub fn read(
        host: &impl Host<'py>,
        call: &Call<'_, 'py>,
        kind: Kind,
        is_read: &impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        match kind {
            Kind::Batch | Kind::Sparse | Kind::Instance => Self::running(host, call, kind, is_read),
            Kind::Data { .. } => Self::data(host, call, is_read),
            _ => Ok(Self::Absent),
        }
    }

    fn running(
        host: &impl Host<'py>,
        call: &Call<'_, 'py>,
        kind: Kind,
        is_read: &impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        let (training, momentum) = (call.flag(Field::Training)?, call.get(Field::Momentum));
        let weight = (!momentum.is_none()).then(|| fraction("momentum", &momentum)).transpose()?;
        let mean = host.read_optional("running_mean", &call.get(Field::RunningMean))?;
        let variance = host.read_optional("running_var", &call.get(Field::RunningVar))?;
        let (mean, variance) = match (mean, variance) {
            (Some(mean), Some(variance)) => (mean, variance),
            (None, None) if training => return Ok(Self::Absent),
            (None, _) => return Err(bad_value("running_mean", "a value a channel", "None")),
            (_, None) => return Err(bad_value("running_var", "a value a channel", "None")),
        };
        mean.dtype().and(variance.dtype())?;
        if !training {
            return Ok(Self::Given([Buffer::vector(host, mean)?, Buffer::vector(host, variance)?]));
        }

        let running =
            [Target::vector(host, mean, is_read)?, Target::vector(host, variance, is_read)?];
        require_apart(&running)?;
        let counter = host.read_optional("num_batches_tracked", &call.get(Field::Counter))?;
        let mut counter = counter.map(|array| Target::vector(host, array, is_read)).transpose()?;
        let seen = counter.as_mut().map(batches_seen).transpose()?.flatten();
        let momentum = match (weight, seen) {
            (Some(weight), _) if kind == Kind::Sparse => Momentum::Old(weight),
            (Some(weight), _) => Momentum::New(weight),
            (None, Some(batches_seen)) => Momentum::Cumulative { batches_seen },
            (None, _) => return Err(bad_value("momentum", "0 to 1", "None")),
        };
        Ok(Self::Tracked { running, momentum, counter })
    }

    fn data(
        host: &impl Host<'py>,
        call: &Call<'_, 'py>,
        is_read: &impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        let (parts, decay) =
            (call.get(Field::Summary), fraction("decay", &call.get(Field::Momentum))?);
        let summary = summary_parts(host, &parts)?;
        let update =
            if let Some(array) = host.read_optional("increment", &call.get(Field::Increment))? {
                array.require_shape(&[3, summary[0].array.len()])?;
                let target = Target::vector(host, array, is_read)?;
                target.buffer.require::<f64>()?;
                Update::Returned(target)
            } else if call.flag(Field::Training)? {
                Update::absorbed(host, &parts, decay, is_read)?
            } else {
                Update::Nowhere
            };
        if summary[0].array.device.is_some() {
            return Ok(Self::ResidentData { summary, update });
        }
        Ok(Self::Data { summary: copy_summary(&summary)?, increment: Summary::default(), update })
    }

    /// Whether the pass touches the memory of `buffer` on the state's behalf.
    pub fn overlaps(&self, buffer: &Buffer<'py>) -> bool {
        match self {
            Self::Given(given) => given.iter().any(|given| given.overlaps(buffer)),
            Self::Tracked { running, .. } => {
                running.iter().any(|part| part.buffer.overlaps(buffer))
            }
            Self::ResidentData { summary, .. } => summary.iter().any(|part| part.overlaps(buffer)),
            _ => false,
        }
    }

    pub fn join<'a>(
        &'a mut self,
        pass: Forward<'a>,
        extras: &mut Extras<'a>,
    ) -> Result<Forward<'a>> {
        Ok(match self {
            Self::Absent => pass,
            Self::Given([mean, variance]) => pass.given(mean.input()?, variance.input()?),
            Self::Tracked { running: [mean, variance], momentum, counter } => {
                extras.counter = counter.as_ref().and_then(|counter| counter.buffer.region());
                pass.track(mean.output()?, variance.output()?, *momentum, Estimator::Unbiased)
            }
            Self::Data { summary, update: Update::Nowhere, .. } => pass.summary(summary),
            Self::Data { summary, increment, .. } => pass.summary(summary).increment(increment),
            Self::ResidentData { summary: [size, sum, squares], update } => {
                let fixed = DeviceSummary::Fixed([size.input()?, sum.input()?, squares.input()?]);
                (extras.summary, extras.increment) = match update {
                    Update::Nowhere => (Some(fixed), None),
                    Update::Returned(target) => (Some(fixed), Some(target.output()?)),
                    Update::Absorbed { parts: [size, sum, squares], decay } => {
                        let parts = [size.output()?, sum.output()?, squares.output()?];
                        (Some(DeviceSummary::Absorbing(parts, *decay)), None)
                    }
                };
                pass
            }
        })
    }

    /// Completes the update after a pass. An `empty` batch is not counted.
    pub fn finish(self, host: &impl Host<'py>, empty: bool) -> Result<()> {
        match self {
            Self::Absent | Self::Given(_) => Ok(()),
            Self::Tracked { running, mut counter, .. } => {
                let on_host = |counter: &&mut Target| counter.buffer.array.device.is_none();
                if let Some(counter) = counter.as_mut().filter(on_host).filter(|_| !empty) {
                    counter.values_mut::<i64>()?.iter_mut().for_each(|seen| *seen += 1);
                }
                running.into_iter().chain(counter).try_for_each(|part| part.finish(host).map(drop))
            }
            Self::Data { summary, increment, update } => update.apply(host, summary, increment),
            Self::ResidentData { update, .. } => match update {
                Update::Nowhere => Ok(()),
                Update::Absorbed { parts, .. } => {
                    parts.into_iter().try_for_each(|part| part.finish(host).map(drop))
                }
                Update::Returned(target) => target.finish(host).map(drop),
            },
        }
    }
}

impl<'py> Update<'py> {
    pub fn absorbed(
        host: &impl Host<'py>,
        parts: &Object<'py>,
        decay: f64,
        is_read: &impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        let part = |index: usize| {
            Target::vector(host, host.read(SUMMARY[index], &parts.get_item(index)?)?, is_read)
        };
        let parts = [part(0)?, part(1)?, part(2)?];
        require_apart(&parts)?;
        Ok(Self::Absorbed { parts, decay })
    }

    pub fn apply(
        self,
        host: &impl Host<'py>,
        mut summary: Summary,
        increment: Summary,
    ) -> Result<()> {
        let listed = |sums: Summary| [sums.batch_size, sums.batch_sum, sums.batch_square_sum];
        match self {
            Self::Nowhere => {}
            Self::Absorbed { parts, decay } => {
                summary.absorb(&increment, decay)?;
                for (mut part, values) in parts.into_iter().zip(listed(summary)) {
                    part.values_mut()?.copy_from_slice(&values);
                    part.finish(host)?;
                }
            }
            Self::Returned(mut target) => {
                target.values_mut()?.copy_from_slice(&listed(increment).concat());
                target.finish(host)?;
            }
        }
        Ok(())
    }
}

/// Copies a sequence of three vectors.
pub fn read_summary<'py>(host: &impl Host<'py>, parts: &Object<'py>) -> Result<Summary> {
    copy_summary(&summary_parts(host, parts)?)
}

fn summary_parts<'py>(host: &impl Host<'py>, parts: &Object<'py>) -> Result<[Buffer<'py>; 3]> {
    let part = |index: usize| {
        let part = Buffer::vector(host, host.read(SUMMARY[index], &parts.get_item(index)?)?)?;
        part.require::<f64>().map(|()| part)
    };
    Ok([part(0)?, part(1)?, part(2)?])
}

fn copy_summary(parts: &[Buffer; 3]) -> Result<Summary> {
    let part = |index: usize| parts[index].values().map(<[f64]>::to_vec);
    Ok(Summary { batch_size: part(0)?, batch_sum: part(1)?, batch_square_sum: part(2)? })
}

/// The count, if the counter is one value. A GPU reads its own, and ignores this.
fn batches_seen(counter: &mut Target) -> Result<Option<u64>> {
    counter.buffer.require::<i64>()?;
    Ok(match counter.buffer.array.len() {
        1 if counter.buffer.array.device.is_some() => Some(0),
        1 => Some(counter.values_mut::<i64>()?[0].max(0) as u64),
        _ => None,
    })
}

fn require_apart(targets: &[Target]) -> Result<()> {
    for (index, later) in targets.iter().enumerate() {
        if let Some(earlier) = targets[..index].iter().find(|earlier| earlier.collides(later)) {
            let found = format!("that of {}", earlier.buffer.array.name);
            return Err(bad_value(later.buffer.array.name, "memory of its own", found));
        }
    }
    Ok(())
}
