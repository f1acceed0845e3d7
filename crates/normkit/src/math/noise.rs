//! Sparse BatchNorm's training noise, which only changes the weight and bias of one step.

use std::f64::consts::TAU;

use crate::problem::{Result, ensure};

/// The noise of one training step, as [`Norm::noise`](crate::Norm::noise) defines it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Noise {
    /// The deviation of the draws.
    pub strength: f64,
    /// Decides them.
    pub seed: u64,
}

impl Noise {
    /// Refuses a strength that is negative or not finite.
    pub fn check(self) -> Result<()> {
        let noise = self.strength;
        ensure!(
            noise >= 0.0 && noise.is_finite(),
            "noise",
            "a finite number of at least 0",
            "{noise}"
        );
        Ok(())
    }

    /// For each channel, the `(gain, shift)` in `xh * gain + shift`, as the CPU draws them.
    pub fn draws(self) -> impl Iterator<Item = (f64, f64)> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        std::iter::repeat_with(move || {
            // Box-Muller: two uniform values give two independent standard normals.
            let radius = self.strength * (-2.0 * (1.0 - random.f64()).ln()).sqrt();
            let (sine, cosine) = (TAU * random.f64()).sin_cos();
            (1.0 + radius * cosine, radius * sine)
        })
    }
}
