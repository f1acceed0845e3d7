//! Checking and timing one case.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use normkit::Engine;
use normkit_testkit::{Case, CpuCall, Inputs, Outputs, judge, time_by_turns};

/// Calls are timed in batches of at least this length, so that reading the clock costs nothing.
const BATCH: Duration = Duration::from_millis(1);

/// Median times in seconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub call: f64,
    /// Copying one tensor, which moves two.
    pub copy: f64,
}

pub fn check_and_time(engine: &mut Engine, case: &Case, least: Duration) -> Result<Timing> {
    let inputs = Inputs::of(case)?;
    let (mut call, mut outputs) = (CpuCall::new(case, &inputs)?, Outputs::blank(case, &inputs)?);
    call.run(engine, &mut outputs)?;
    judge(case, &inputs, &outputs).context("the result is wrong")?;

    let bytes = case.elements() * case.dtype.size();
    let [call, copy] = time_by_turns(least, BATCH, |contender, calls| {
        (0..calls).try_for_each(|_| match contender {
            0 => call.run(engine, &mut outputs),
            _ => engine.copy(&inputs.x.bytes()[..bytes], &mut outputs.y.bytes_mut()[..bytes]),
        })
    })?;
    Ok(Timing { call, copy })
}

/// Asks for all the memory at once. A system that overcommits would grant the tensors one by one,
/// and kill the process as they are filled.
pub fn ensure_room(case: &Case) -> Result<()> {
    /// What the engine and the reference together hold for a statistic or a parameter, at most.
    const RECORD: u128 = 400;
    let norm = case.outline()?;
    let [residual, add] = [&case.residual, &case.branch].map(|at| u128::from(at.is_some()));
    let tensors = (2 + residual + 2 * add) * (1 + u128::from(case.has_backward()));
    let records = norm.statistic_count() as u128 + norm.parameter_count() as u128;
    let bytes = tensors * (case.elements() * case.dtype.size()) as u128 + RECORD * records;
    let mut room = Vec::<u8>::new();
    let granted = room.try_reserve_exact(usize::try_from(bytes).unwrap_or(usize::MAX)).ok();
    black_box(room);
    granted
        .with_context(|| format!("cannot allocate the {:.1} GB that it needs", bytes as f64 / 1e9))
}
