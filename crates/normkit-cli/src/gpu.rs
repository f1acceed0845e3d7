//! `check` and `bench` on a GPU.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use normkit_gpu::Gpu;
use normkit_testkit::{
    Case, Conformance, Failure, GpuCall, Inputs, Outputs, judge, supports, time_by_turns,
};
use rayon::prelude::*;

use crate::bench::Timing;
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
    let [call, copy] = time_by_turns(least, BATCH, |contender, calls| {
        let once = |_| if contender == 0 { call.run() } else { gpu.copy(&from, &mut to) };
        (0..calls).try_for_each(once).and_then(|()| gpu.synchronize())
    })?;
    Ok(Timing { call, copy })
}
