//! Layer and RMS norm on so few values that planning a pass would take longer than running it.

use super::Engine;
use super::simd::vectorized;
use crate::call::{Kind, Spec};

/// Past this, a planned pass is as quick.
const MOST_VALUES: usize = 8192;

/// Enough separate sums to keep the widest vectors' adders busy.
const SUMS: usize = 32;

impl Engine {
    /// Layer or RMS norm on a few dense rows as long as the weight, such as one token's.
    ///
    /// It returns `None` for more than 8,192 values, an activation or another option, and for a bad
    /// call: run those as usual. It computes in `f64`, so its last bit may differ from theirs.
    #[inline]
    pub fn normalize_short(
        &self,
        spec: &Spec,
        x: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
    ) -> Option<Vec<f32>> {
        let Spec { eps, remove_mean, weight_offset, .. } = *spec;
        let is_plain =
            *spec == Spec { eps, remove_mean, weight_offset, ..Spec::new(Kind::Layer { axes: 1 }) };
        let fits = (1..=MOST_VALUES).contains(&x.len())
            && x.len().is_multiple_of(weight.len())
            && bias.is_none_or(|bias| bias.len() == weight.len());
        let is_sound = eps > 0.0 && eps.is_finite() && weight_offset.is_finite();
        (is_plain && fits && is_sound).then(|| rows(self, spec, x, weight, bias))
    }
}

fn rows(engine: &Engine, spec: &Spec, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    let (mut y, width) = (x.to_vec(), weight.len());
    for row in y.chunks_exact_mut(width) {
        vectorized!(engine.level(), normalize(spec, row, weight, bias));
    }
    y
}

#[inline(always)]
fn normalize(spec: &Spec, row: &mut [f32], weight: &[f32], bias: Option<&[f32]>) {
    let mean = if spec.remove_mean { average(row, |x| x) } else { 0.0 };
    let scale = 1.0 / (average(row, |x| (x - mean) * (x - mean)) + spec.eps).sqrt();
    let offset = spec.weight_offset;
    let scaled = |x: f32, weight: f32| (f64::from(x) - mean) * scale * (f64::from(weight) + offset);
    if let Some(bias) = bias {
        for ((x, &weight), &bias) in row.iter_mut().zip(weight).zip(bias) {
            *x = (scaled(*x, weight) + f64::from(bias)) as f32;
        }
    } else {
        for (x, &weight) in row.iter_mut().zip(weight) {
            *x = scaled(*x, weight) as f32;
        }
    }
}

#[inline(always)]
fn average(row: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let (mut sums, (blocks, rest)) = ([0.0; SUMS], row.as_chunks::<SUMS>());
    for block in blocks {
        for (sum, &x) in sums.iter_mut().zip(block) {
            *sum += term(x.into());
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for at in 0..half {
            sums[at] += sums[at + half];
        }
    }
    rest.iter().fold(sums[0], |sum, &x| sum + term(x.into())) / row.len() as f64
}
