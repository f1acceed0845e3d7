//! From the options to the cases to time.

use anyhow::{Result, ensure};
use normkit::{Activation, DType, Layout};
use normkit_testkit::Operation::{Batch, Data, Folded, Group, Instance, Layer, Rms, Sparse};
use normkit_testkit::{
    Case, Distribution, Gradients, Mask, MaskPattern, Modulation, Sharing, Statistics,
};

use super::options::{Options, Pass, whole_numbers};

/// The shapes of ResNet-50's 53 BatchNorm layers at batch 16: channels, height and width, and
/// whether the layer ends a block by adding its residual.
const RESNET_50: [(usize, usize, bool); 12] = [
    (64, 112, false),
    (64, 56, false),
    (256, 56, true),
    (128, 56, false),
    (128, 28, false),
    (512, 28, true),
    (256, 28, false),
    (256, 14, false),
    (1024, 14, true),
    (512, 14, false),
    (512, 7, false),
    (2048, 7, true),
];

/// The cases, all known to be sound.
pub fn of(options: &Options) -> Result<Vec<Case>> {
    refuse_foreign_options(options)?;
    let mut cases = Vec::new();
    for (shape, residual) in shapes(options)? {
        let has_layouts =
            shape.len() > 2 && (options.over_channels || !options.operation.is_row_wise());
        let layouts = match options.layout {
            _ if !has_layouts => vec![Layout::ChannelsLast],
            Some(layout) => vec![layout],
            None => vec![Layout::ChannelsFirst, Layout::ChannelsLast],
        };
        let case = case(options, &shape, residual || options.residual)?;
        cases.extend(layouts.into_iter().map(|layout| Case { layout, ..case.clone() }));
    }
    Ok(cases)
}

fn refuse_foreign_options(options: &Options) -> Result<()> {
    for (name, given, operations) in [
        ("--groups", options.groups.is_some(), &[Group][..]),
        ("--normalized-axes", options.normalized_axes.is_some(), &[Layer, Rms]),
        ("--over-channels", options.over_channels, &[Layer, Rms]),
        ("--modulate", options.modulate, &[Layer, Rms, Group]),
        ("--add", options.add, &[Layer, Rms]),
        ("--slot-dim", options.slot_dim.is_some(), &[Data]),
        ("--mask", options.mask.is_some(), &[Batch, Sparse, Folded, Group, Instance]),
        ("--offsets", options.offsets.is_some(), &[Group, Instance]),
        ("--samples", options.samples.is_some(), &[Group, Instance]),
    ] {
        let names: Vec<_> = operations.iter().map(|operation| operation.name()).collect();
        let (names, found) = (names.join(" or "), options.operation.name());
        let applies = operations.contains(&options.operation);
        ensure!(applies || !given, "{name}: expected --op {names}, found --op {found}");
    }
    Ok(())
}

/// Each shape, and whether it comes with a residual.
fn shapes(options: &Options) -> Result<Vec<(Vec<usize>, bool)>> {
    if let Some(words) = &options.shape {
        let shape = whole_numbers("--shape", words)?;
        ensure!(!shape.contains(&0), "--shape: expected sizes above 0, found {shape:?}");
        return Ok(vec![(shape, false)]);
    }
    let built_in: &[&[usize]] = match options.operation {
        Group | Instance if options.offsets.is_some() || options.samples.is_some() => {
            &[&[300_000, 64]]
        }
        _ if options.mask.is_some() && options.operation != Sparse => &[&[16, 512, 1500]],
        Batch => {
            let layer = |(channels, side, residual)| (vec![16, channels, side, side], residual);
            return Ok(RESNET_50.map(layer).to_vec());
        }
        Sparse => &[&[1_000_000, 32], &[200_000, 32], &[200_000, 96], &[20_000, 256]],
        Folded => &[&[1, 3, 512, 512], &[1, 32, 112, 112], &[1, 128, 56, 56], &[1, 1024, 7, 7]],
        Data => &[&[512, 1100], &[4096, 1100]],
        Group => &[&[2, 320, 64, 64], &[1, 128, 512, 512]],
        Instance => &[&[2, 32, 64, 64, 64]],
        Layer | Rms if options.over_channels => &[&[32, 96, 56, 56], &[8, 384, 14, 14]],
        Layer | Rms if options.modulate || options.gate => &[&[2, 1024, 1152], &[1, 4096, 3072]],
        Layer | Rms => &[&[4096, 768], &[2048, 4096], &[1, 4096]],
    };
    Ok(built_in.iter().map(|shape| (shape.to_vec(), false)).collect())
}

fn case(options: &Options, shape: &[usize], residual: bool) -> Result<Case> {
    let (operation, is_step) = (options.operation, options.pass() == Pass::Step);
    let usual_activation = match operation {
        Batch => Activation::Relu,
        Folded => Activation::RELU6,
        Sparse | Instance => Activation::LeakyRelu(0.01),
        Group => Activation::Silu,
        Data | Layer | Rms => Activation::Identity,
    };
    let by_sample = |wanted: bool| wanted.then(|| Modulation::new(Sharing::Sample, options.dtype));
    let mut case = Case {
        over_channels: options.over_channels,
        modulations: [options.modulate, options.modulate, options.gate].map(by_sample),
        branch: options.add.then_some(Distribution::STANDARD),
        dtotal: options.add.then_some(Distribution::STANDARD),
        dtype: options.dtype,
        parameter_dtype: if options.dtype == DType::F64 { DType::F64 } else { DType::F32 },
        activation: options.activation.unwrap_or(usual_activation),
        residual: residual.then_some(Distribution::STANDARD),
        statistics: match operation {
            Batch | Sparse if is_step => Statistics::TRAINING,
            Batch | Sparse => Statistics::Given,
            _ => Statistics::Own,
        },
        gradients: if is_step { Gradients::ALL } else { Gradients::NONE },
        increment: is_step && operation == Data,
        groups: options.groups.unwrap_or(32),
        normalized_axes: options.normalized_axes.unwrap_or(1),
        slot_dim: options.slot_dim,
        offsets: offsets(options, shape.first().copied().unwrap_or(0))?,
        ..Case::new(operation, shape)
    };
    if operation == Rms {
        (case.bias, case.gradients.dbias) = (None, false);
    }
    // Without a gate, the branch's gradient is that of x.
    case.gradients.dbranch &= options.gate;
    drop(case.outline()?);
    let has_samples = shape.len() > if case.normalizes_rows() { case.normalized_axes } else { 1 };
    let is_modulated = options.modulate || options.gate;
    ensure!(has_samples || !is_modulated, "--shape: expected an axis of samples, found {shape:?}");
    case.mask = options.mask.map(|share| {
        let mut shape = shape.to_vec();
        shape[1] = 1;
        // A matrix has one position a sample, so its rows are masked instead.
        let pattern = if shape.len() == 2 { MaskPattern::Scattered } else { MaskPattern::Prefix };
        Mask { shape, pattern: pattern(share), padding: 0.0 }
    });
    Ok(case)
}

fn offsets(options: &Options, rows: usize) -> Result<Option<Vec<usize>>> {
    let even = options.samples.map(u128::from).map(|samples| {
        (0..=samples).map(|sample| (rows as u128 * sample / samples) as usize).collect()
    });
    let listed = options.offsets.as_ref().map(|words| whole_numbers("--offsets", words));
    Ok(listed.transpose()?.or(even))
}
