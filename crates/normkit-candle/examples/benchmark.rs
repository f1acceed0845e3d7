//! Times candle-nn's layers and normkit's through the same calls, and prints a Markdown table.
//!
//! `cargo run --release -p normkit-candle --example benchmark -- [filter]`

use std::time::{Duration, Instant};

use candle_core::{DType, Device, ModuleT, Result, Tensor, Var, bail};
use candle_nn::{VarBuilder, VarMap};

const CASES: [(&str, &[usize], DType); 17] = [
    ("batch", &[4, 16], DType::F32),
    ("batch", &[64, 128], DType::F32),
    ("batch", &[1, 64, 56, 56], DType::F32),
    ("batch", &[32, 64, 56, 56], DType::F32),
    ("batch", &[32, 2048, 7, 7], DType::F32),
    ("batch", &[200_000, 32], DType::F32),
    ("group", &[1, 32, 4], DType::F32),
    ("group", &[2, 320, 64, 64], DType::F32),
    ("layer", &[1, 64], DType::F32),
    ("layer", &[1, 768], DType::F32),
    ("layer", &[4096, 768], DType::F32),
    ("layer", &[4096, 768], DType::BF16),
    ("rms", &[1, 64], DType::F32),
    ("rms", &[1, 768], DType::F32),
    ("rms", &[1, 4096], DType::F32),
    ("rms", &[2048, 4096], DType::F32),
    ("rms", &[2048, 4096], DType::F16),
];

type Layer = Box<dyn ModuleT>;

/// candle-nn's layer and normkit's. For a step, candle-nn's is its form that has gradients.
fn layers(norm: &str, size: usize, step: bool, vb: VarBuilder) -> Result<[Layer; 2]> {
    fn pair(theirs: impl ModuleT + 'static, ours: impl ModuleT + 'static) -> [Layer; 2] {
        [Box::new(theirs), Box::new(ours)]
    }
    use {candle_nn as nn, normkit_candle as nk};
    let (eps, shared) = (1e-5, vb.clone());
    Ok(match (norm, step) {
        ("batch", _) => pair(nn::batch_norm(size, eps, shared)?, nk::batch_norm(size, eps, vb)?),
        ("group", _) => {
            pair(nn::group_norm(32, size, eps, shared)?, nk::group_norm(32, size, eps, vb)?)
        }
        ("layer", false) => {
            pair(nn::layer_norm(size, eps, shared)?, nk::layer_norm(size, eps, vb)?)
        }
        ("layer", true) => {
            let ours = nk::layer_norm(size, eps, vb)?;
            let (weight, bias) = (ours.weight().clone(), shared.get(size, "bias")?);
            pair(move |x: &Tensor| nn::ops::layer_norm_slow(x, &weight, &bias, eps as f32), ours)
        }
        (_, false) => pair(nn::rms_norm(size, eps, shared)?, nk::rms_norm(size, eps, vb)?),
        (_, true) => {
            pair(nn::rms_norm(size, eps, shared)?.into_inner(), nk::rms_norm(size, eps, vb)?)
        }
    })
}

/// The median seconds of a call on candle-nn and on normkit, which take turns.
fn measure(norm: &str, shape: &[usize], dtype: DType, step: bool) -> Result<[f64; 2]> {
    let size = if matches!(norm, "batch" | "group") { shape[1] } else { shape[shape.len() - 1] };
    let mut x = Tensor::randn(0f32, 1.0, shape, &Device::Cpu)?.to_dtype(dtype)?;
    let variables = VarMap::new();
    let mut layers =
        layers(norm, size, step, VarBuilder::from_varmap(&variables, dtype, &Device::Cpu))?;
    if step {
        x = Var::from_tensor(&x)?.into_inner();
    } else {
        // Inference loads plain tensors, as from a checkpoint.
        let variables = variables.data().lock().expect("one thread");
        let tensors =
            variables.iter().map(|(name, value)| (name.clone(), value.detach())).collect();
        layers =
            self::layers(norm, size, step, VarBuilder::from_tensors(tensors, dtype, &Device::Cpu))?;
    }
    let difference = (layers[0].forward_t(&x, step)? - layers[1].forward_t(&x, step)?)?;
    let difference = difference.abs()?.max_all()?.to_dtype(DType::F32)?.to_scalar::<f32>()?;
    if difference.is_nan() || difference > if dtype == DType::F32 { 1e-2 } else { 0.1 } {
        bail!("{norm} {shape:?}: the outputs differ by {difference}");
    }

    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        for (layer, samples) in layers.iter().zip(&mut samples) {
            let (start, mut calls) = (Instant::now(), 0.0);
            while start.elapsed() < Duration::from_millis(10) {
                let y = layer.forward_t(&x, step)?;
                drop(step.then(|| y.backward()).transpose()?);
                calls += 1.0;
            }
            samples.push(start.elapsed().as_secs_f64() / calls);
        }
    }
    Ok(samples.map(|mut times| *times.select_nth_unstable_by(2, f64::total_cmp).1))
}

fn main() -> Result<()> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    println!(
        "| Layer | Inference: candle-nn | normkit | Ratio | Step: candle-nn | normkit | Ratio |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (norm, shape, dtype) in CASES {
        let mut row = format!("| {norm} {shape:?} {} |", dtype.as_str());
        if !row.contains(&filter) {
            continue;
        }
        for step in [false, true] {
            let times = measure(norm, shape, dtype, step)?;
            let [theirs, ours] = times.map(Duration::from_secs_f64);
            row += &format!(" {theirs:.1?} | {ours:.1?} | {:.1} |", times[0] / times[1]);
        }
        println!("{row}");
    }
    Ok(())
}
