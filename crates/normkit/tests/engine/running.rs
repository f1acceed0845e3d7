//! Running statistics and the presets.

use normkit::{DType, Engine, Estimator, Forward, Layout, Momentum, Norm, Preset, f16};
use normkit_testkit::{Case, Distribution, Gradients, Operation, Statistics};

use crate::harness::{assert_close, assert_correct};

/// One step from `[mean, variance]` on a single channel; returns the new pair and the output.
fn step(
    norm: &Norm,
    x: &[f64],
    preset: Preset,
    [mean, variance]: [f64; 2],
) -> ([f64; 2], Vec<f64>) {
    let (mut mean, mut variance, mut y) = ([mean], [variance], vec![0.0; x.len()]);
    let call = Forward::new(x, &mut y);
    let call = call.track(&mut mean, &mut variance, preset.momentum, preset.running_variance);
    norm.clone().eps(preset.eps).forward(&mut Engine::new(), call).unwrap();
    ([mean[0], variance[0]], y)
}

#[test]
fn each_preset_follows_its_system() {
    // The batch has mean 2, and variance 4 or, unbiased, 8.
    for (preset, eps, running) in [
        (Preset::PYTORCH, 1e-5, [0.2, 1.7]),
        (Preset::CANDLE, 1e-5, [0.2, 1.7]),
        (Preset::SPARSECONVNET_LUA, 1e-5, [0.2, 1.7]),
        (Preset::SPARSECONVNET_PYTORCH, 1e-4, [0.02, 1.07]),
        (Preset::ONNX, 1e-5, [0.2, 1.3]),
        (Preset::KERAS, 1e-3, [0.02, 1.03]),
    ] {
        let (found, y) = step(&Norm::sparse(2, 1).unwrap(), &[0.0, 4.0], preset, [0.0, 1.0]);
        assert_close(&found, &running, 1e-12);
        assert_close(&y[1..], &[2.0 / f64::sqrt(4.0 + eps)], 1e-12);
    }
}

#[test]
fn cumulative_momentum_averages_the_batches() {
    let mut running = [55.0, 77.0];
    for (batches_seen, x) in (0..).zip([[0.0, 2.0], [0.0, 4.0], [6.0, 12.0]]) {
        let preset = Preset { momentum: Momentum::Cumulative { batches_seen }, ..Preset::PYTORCH };
        running = step(&Norm::sparse(2, 1).unwrap(), &x, preset, running).0;
    }
    assert_close(&running, &[(1.0 + 2.0 + 9.0) / 3.0, (2.0 + 8.0 + 18.0) / 3.0], 1e-12);
}

#[test]
fn without_a_mean_the_running_mean_is_left_alone() {
    let norm = Norm::sparse(2, 1).unwrap().remove_mean(false);
    let (running, y) = step(&norm, &[1.0, 7.0], Preset { eps: 0.0, ..Preset::CANDLE }, [3.0, 1.0]);
    assert_close(&running, &[3.0, 0.9 + 0.1 * 25.0 * 2.0], 1e-12);
    assert_close(&y, &[0.2, 1.4], 1e-12);
}

#[test]
fn instance_norm_averages_over_its_samples() {
    let norm = Norm::instance(&[2, 1, 2], Layout::ChannelsFirst).unwrap();
    let (running, _) = step(&norm, &[0.0, 2.0, 10.0, 14.0], Preset::PYTORCH, [0.0, 1.0]);
    assert_close(&running, &[0.1 * 6.5, 0.9 + 0.1 * 5.0], 1e-12);
}

#[test]
fn a_non_finite_channel_shows_in_its_output_and_spares_all_state() {
    let mut cases = Vec::new();
    for poison in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        for (dtype, place) in
            DType::ALL.into_iter().flat_map(|of| [0, 1000, 2099].map(|at| (of, at)))
        {
            let mut x: Vec<_> = (0..2100).map(|index| f64::from(index % 11)).collect();
            x[place] = poison;
            for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
                cases.extend([Operation::Batch, Operation::Instance].map(|operation| Case {
                    dtype,
                    layout,
                    activation: normkit::Activation::RELU6,
                    statistics: Statistics::TRAINING,
                    gradients: Gradients::NONE,
                    x: Distribution::Cycle(x.clone()),
                    ..Case::new(operation, &[3, 7, 100])
                }));
            }
        }
    }
    assert_correct(cases);
}

#[test]
fn a_half_running_variance_saturates() {
    let (mut x, mut mean, mut variance) = ([-6e4, 6e4].map(f16::from_f32), [f16::ZERO], [f16::ONE]);
    let call = Forward::in_place(&mut x);
    let call = call.track(&mut mean, &mut variance, Momentum::New(0.1), Estimator::Unbiased);
    Norm::sparse(2, 1).unwrap().forward(&mut Engine::new(), call).unwrap();
    assert_eq!((x, variance), ([-f16::ONE, f16::ONE], [f16::MAX]));
}
