//! Times candle-nn's layers and normkit's through the same calls, and prints a Markdown table.
//!
//! `cargo run --release -p normkit-candle --example benchmark -- [filter]` times the fixed cases.
//! `-- --sweep COUNT [SEED]` draws random ones, and lists the worst ratios first.

use std::time::Duration;

use candle_core::{DType, Device, ModuleT, Result, Tensor, Var, bail};
use candle_nn::{VarBuilder, VarMap};
use fastrand::Rng;
use normkit_testkit::time_by_turns;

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

    time_by_turns(Duration::from_millis(100), Duration::from_millis(10), |contender, calls| {
        (0..calls).try_for_each(|_| {
            let y = layers[contender].forward_t(&x, step)?;
            step.then(|| y.backward()).transpose().map(drop)
        })
    })
}

/// A layer, and a shape of 100 to 10^6 elements: beyond that, candle-nn's steps take seconds.
fn draw(random: &mut Rng) -> (&'static str, Vec<usize>, DType) {
    let norm = ["batch", "group", "layer", "rms"][random.usize(..4)];
    let rank = if norm == "group" { random.usize(3..=4) } else { random.usize(2..=4) };
    loop {
        let shares: Vec<f64> = (0..rank).map(|_| random.f64()).collect();
        let digits = (2.0 + 4.0 * random.f64()) / shares.iter().sum::<f64>();
        let mut shape: Vec<_> =
            shares.iter().map(|share| 10f64.powf(digits * share) as usize).collect();
        let values = match norm {
            "batch" => shape.iter().product::<usize>() / shape[1],
            "group" => {
                shape[1] = shape[1].next_multiple_of(32);
                shape[1..].iter().product::<usize>() / 32
            }
            _ => shape[rank - 1],
        };
        // With a handful of values to a statistic, candle-nn's rounding fails the comparison.
        if values >= 8 && shape.iter().product::<usize>() <= 1_000_000 {
            let is_half = matches!(norm, "layer" | "rms") && random.bool();
            return (norm, shape, if is_half { DType::BF16 } else { DType::F32 });
        }
    }
}

fn sweep(count: usize, seed: u64) -> Result<()> {
    println!("Sweep with the seed {seed}");
    let (mut random, mut found) = (Rng::with_seed(seed), [Vec::new(), Vec::new()]);
    for index in 0..count {
        let ((norm, shape, dtype), step) = (draw(&mut random), index % 2 == 1);
        let [theirs, ours] = measure(norm, &shape, dtype, step)?;
        found[index % 2].push((theirs / ours, format!("{norm} {shape:?} {}", dtype.as_str())));
    }
    for (mode, mut found) in ["Inference", "Step"].into_iter().zip(found) {
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mean = found.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / found.len() as f64;
        println!("\n{mode}: {} cases, geometric mean {:.1}\n", found.len(), mean.exp());
        println!("| Layer | Ratio |\n|---|--:|");
        found.iter().take(10).for_each(|(ratio, name)| println!("| {name} | {ratio:.2} |"));
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let filter = arguments.next().unwrap_or_default();
    if filter == "--sweep" {
        let Some(count) = arguments.next() else { bail!("--sweep: expected a count, found none") };
        let seed = arguments.next().map_or(Ok(fastrand::u64(..1_000_000)), |seed| seed.parse())?;
        return sweep(count.parse()?, seed);
    }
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
