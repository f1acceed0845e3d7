//! Sparse BatchNorm's training noise.

use normkit::{Engine, Forward, Norm};
use normkit_testkit::{ACTIVATIONS, Case, Operation, Statistics};

use crate::harness::assert_correct;

/// Each channel's `a` and `b`, read from the output where `xh` is -1 and 1.
fn draws(channels: usize, strength: f64, seed: u64) -> [Vec<f64>; 2] {
    let mut y = [vec![-1.0; channels], vec![1.0; channels]].concat();
    let norm = Norm::sparse(2, channels).unwrap().eps(0.0).noise(strength, seed);
    norm.forward(&mut Engine::new(), Forward::in_place(&mut y)).unwrap();
    let pair = |(low, high): (&f64, &f64)| {
        (((high - low) / 2.0 - 1.0) / strength, (high + low) / 2.0 / strength)
    };
    y[..channels].iter().zip(&y[channels..]).map(pair).unzip().into()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    (values.len() as f64).recip() * values.sum::<f64>()
}

#[test]
fn the_draws_are_independent_standard_normals() {
    let [a, b] = draws(100_000, 0.25, 1);
    let [next_step, _] = draws(100_000, 0.25, 2);
    for values in [&a, &b] {
        // Five standard errors of each moment.
        for (power, moment, bound) in
            [(1, 0.0, 0.016), (2, 1.0, 0.023), (3, 0.0, 0.062), (4, 3.0, 0.16)]
        {
            let found = mean(values.iter().map(|value| value.powi(power)));
            assert!((found - moment).abs() < bound, "moment {power} is {found}");
        }
    }
    for other in [&b[..], &a[1..], &next_step] {
        assert!(mean(a.iter().zip(other).map(|(a, other)| a * other)).abs() < 0.016);
    }
}

#[test]
fn the_seed_decides_the_draws() {
    assert_eq!(draws(9, 0.5, 7), draws(9, 0.5, 7));
    assert_ne!(draws(9, 0.5, 7), draws(9, 0.5, 8));
}

#[test]
fn backward_uses_the_same_draws_and_the_running_statistics_see_none() {
    assert_correct((0..).zip(ACTIVATIONS).map(|(seed, activation)| Case {
        seed,
        activation,
        noise: 0.5,
        statistics: Statistics::TRAINING,
        ..Case::new(Operation::Sparse, &[301, 37])
    }));
}
