//! `check` and `bench` on a GPU.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use normkit_gpu::Gpu;
use normkit_testkit::{Case, Conformance, Failure, GpuCall, Inputs, Outputs, judge, supports};
use rayon::prelude::*;

use crate::bench::{FEWEST_TURNS, Timing, median};
use crate::machine::Device;

/// Calls are timed in batches of at least this length, so that waiting for the last costs little.
const BATCH: Duration = Duration::from_millis(10);

pub fn open(device: Device) -> Result<Gpu<'static>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda => Ok(Gpu::cuda(0)?),
        #[cfg(feature = "wgpu")]
        Device::Wgpu => Ok(Gpu::wgpu()?),
        _ => Err(device.missing()),
    }
}

/// A stand-in that compiles the CUDA kernels of its calls for this compute capability.
pub fn open_compiler(device: Device, capability: u32) -> Result<Gpu<'static>> {
    ensure!(device == Device::Cuda, "--compile-for {capability} is for --device cuda");
    #[cfg(feature = "cuda")]
    return Ok(normkit_gpu::testing::compile_only(capability)?);
    #[cfg(not(feature = "cuda"))]
    Err(device.missing())
}

/// The outcome of each case, or none if the device lacks its types. Most of the time goes into
/// compiling kernels, so each thread takes a share of the cases, with a queue of its own.
pub fn check(
    open: impl Fn() -> Result<Gpu<'static>>,
    cases: &[Conformance],
    check: impl Fn(&mut Gpu, &Conformance) -> Result<(), Failure> + Sync,
) -> Result<Vec<Option<Result<(), Failure>>>> {
    let threads = rayon::current_num_threads().min(cases.len());
    let queues: Vec<_> = (0..threads).map(|_| open()).collect::<Result<_>>()?;
    let share = |(first, mut gpu): (usize, Gpu)| {
        let check = |at: &Conformance| supports(&gpu, &at.case).then(|| check(&mut gpu, at));
        cases.iter().skip(first).step_by(threads).map(check).collect::<Vec<_>>()
    };
    let mut shares: Vec<_> = queues.into_par_iter().enumerate().map(share).collect();
    Ok((0..cases.len()).map(|index| shares[index % threads][index / threads].take()).collect())
}

pub fn check_and_time(gpu: &Gpu, case: &Case, least: Duration) -> Result<Timing> {
    let inputs = Inputs::of(case)?;
    let mut outputs = Outputs::blank(case, &inputs)?;
    let mut call = GpuCall::new(gpu, case, &inputs, &outputs)?;
    call.run()?;
    call.fetch(&mut outputs)?;
    judge(case, &inputs, &outputs).context("the result is wrong")?;

    let (from, mut to) =
        (gpu.zeros(case.elements(), case.dtype)?, gpu.zeros(case.elements(), case.dtype)?);
    let (mut calls, mut copies, start) = (Vec::new(), Vec::new(), Instant::now());
    while calls.len() < FEWEST_TURNS || start.elapsed() < least {
        calls.push(time(gpu, || call.run())?);
        copies.push(time(gpu, || gpu.copy(&from, &mut to))?);
    }
    Ok(Timing { call: median(calls), copy: median(copies) })
}

/// The wall time of one call among many that are queued together.
fn time(gpu: &Gpu, mut call: impl FnMut() -> normkit::Result<()>) -> Result<f64> {
    let mut batch = |repeats| -> Result<Duration> {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| call())?;
        gpu.synchronize()?;
        Ok(start.elapsed() / repeats)
    };
    let repeats = BATCH.div_duration_f64(batch(1)?).clamp(1.0, 1e3) as u32;
    Ok(batch(repeats)?.as_secs_f64())
}
