//! Checking and timing one case.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use normkit::Engine;
use normkit_testkit::{Case, CpuCall, Inputs, Outputs, judge};

pub const FEWEST_TURNS: usize = 5;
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
    let (mut calls, mut copies, start) = (Vec::new(), Vec::new(), Instant::now());
    while calls.len() < FEWEST_TURNS || start.elapsed() < least {
        calls.push(time(|| call.run(engine, &mut outputs))?);
        let (from, to) = (&inputs.x.bytes()[..bytes], &mut outputs.y.bytes_mut()[..bytes]);
        copies.push(time(|| engine.copy(from, to))?);
    }
    Ok(Timing { call: median(calls), copy: median(copies) })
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

/// The time of one call, after a first one has warmed the cache.
fn time(mut call: impl FnMut() -> normkit::Result<()>) -> Result<f64> {
    let warming = Instant::now();
    call()?;
    let repeats = BATCH.div_duration_f64(warming.elapsed()).clamp(1.0, 1e5) as u32;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| call())?;
    Ok(start.elapsed().as_secs_f64() / f64::from(repeats))
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
