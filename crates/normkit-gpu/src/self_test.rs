//! A few tiny training steps, which a device must compute as the CPU does before it is trusted.

use normkit::{
    Activation, Backward, DType, Engine, Estimator, Forward, Input, Layout, Momentum, Norm, Output,
    Result, Saved, bf16, f16,
};

use crate::{Extras, Gpu, Value};

/// What the first wrong result is, if there is one. Between them the steps take every type of
/// conversion, three walks, one launch and three, and both ways of finding an activation's slope.
pub fn disagreement(mut gpu: Gpu) -> Result<Option<String>> {
    let planes = Norm::batch(&[3, 4, 40], Layout::ChannelsFirst)?.activation(Activation::Relu);
    let rows = Norm::layer(&[9, 64], 1)?;
    let columns = Norm::sparse(600, 16)?.activation(Activation::Silu);
    let whole = [
        compare::<f32>(&gpu, "BatchNorm with a residual and ReLU", planes, 480, Step::Residual)?,
        compare::<f16>(&gpu, "LayerNorm", rows, 576, Step::Plain)?,
    ];
    gpu.limits.launch_bytes = 0;
    let split = compare::<bf16>(&gpu, "BatchNorm with SiLU", columns, 9600, Step::Tracked)?;
    Ok(whole.into_iter().chain([split]).flatten().next())
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Plain,
    Residual,
    Tracked,
}

const RESULTS: [&str; 6] = ["y", "dx", "dweight", "dbias", "running_mean", "running_var"];

fn wave<T: Value>(len: usize, rate: f64) -> Vec<T> {
    (0..len).map(|index| T::from_f64((index as f64 * rate).sin() * 2.0 + 0.5)).collect()
}

/// Runs on `gpu`, or else on the CPU.
fn run(
    gpu: Option<&Gpu>,
    norm: &Norm,
    step: Step,
    [x, dy, weight, bias]: [Input; 4],
    [y, dx, dweight, dbias, mean, variance]: [Output; 6],
) -> Result<()> {
    let (norm, mut saved) = (norm.clone().weight(weight).bias(bias), Saved::new());
    let forward = Forward::new(x, y).save(&mut saved);
    let forward = match step {
        Step::Plain => forward,
        Step::Residual => forward.residual(dy),
        Step::Tracked => forward.track(mean, variance, Momentum::New(0.5), Estimator::Unbiased),
    };
    match gpu {
        Some(gpu) => gpu.forward(&norm, forward, Extras::default())?,
        None => norm.forward(&mut Engine::new(), forward)?,
    }
    let backward = Backward::new(x, dy, &saved).dx(dx).dweight(dweight).dbias(dbias);
    match gpu {
        Some(gpu) => gpu.backward(&norm, backward, Extras::default()),
        None => norm.backward(&mut Engine::new(), backward),
    }
}

fn compare<T: Value>(
    gpu: &Gpu,
    name: &str,
    norm: Norm,
    len: usize,
    step: Step,
) -> Result<Option<String>> {
    let count = norm.parameter_count();
    let inputs = [wave::<T>(len, 0.7), wave(len, 1.9), wave(count, 2.3), wave(count, 3.1)];
    let mut expected = [len, len, count, count, count, count].map(|len| vec![T::default(); len]);
    let upload = |all: &[Vec<T>]| all.iter().map(|at| gpu.upload(at)).collect::<Result<Vec<_>>>();
    let (resident, mut found) = (upload(&inputs)?, upload(&expected)?);
    let outputs: &mut [_; 6] = found.first_chunk_mut().expect("as many as the CPU's");
    let resident = [0, 1, 2, 3].map(|index| Input::from(&resident[index]));
    run(Some(gpu), &norm, step, resident, outputs.each_mut().map(Output::from))?;
    run(
        None,
        &norm,
        step,
        inputs.each_ref().map(Input::from),
        expected.each_mut().map(Output::from),
    )?;

    // Two units in the last place of a half type. This looks for broken code, not for lost digits.
    let bound = match T::DTYPE {
        DType::BF16 => 2e-2,
        DType::F16 => 2e-3,
        _ => 1e-4,
    };
    for ((result, found), expected) in RESULTS.iter().zip(&found).zip(&expected) {
        let found = gpu.download::<T>(found)?;
        let mut pairs = found.iter().zip(expected).map(|(a, b)| (a.to_f64(), b.to_f64()));
        let is_close = |(a, b): &(f64, f64)| (a - b).abs() <= bound * b.abs().max(1.0);
        if let Some((found, expected)) = pairs.find(|pair| !is_close(pair)) {
            return Ok(Some(format!(
                "{name} in {} has {found} in {result}, not {expected}",
                T::DTYPE
            )));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Variant;
    use crate::launch::Launch;
    use crate::testing::dry_run::DryRun;

    #[test]
    fn a_device_that_computes_nothing_disagrees() -> Result<()> {
        let (on_load, on_launch) = (|_: &Variant| Ok(()), |_: &Variant, _: &Launch| {});
        let idle = DryRun { name: "idle".into(), on_load, on_launch, kernels: Default::default() };
        let fault = disagreement(Gpu::new(idle))?.expect("a disagreement");
        assert!(
            fault.starts_with("BatchNorm with a residual and ReLU in f32 has 0 in y"),
            "{fault}"
        );
        Ok(())
    }
}
