//! Layer and RMS norm on so few values that planning a pass would take longer than running it.

use half::bf16;

use super::Engine;
use super::simd::{Storage, vectorized};
use crate::call::{Kind, Spec};
use crate::problem::Element;

/// Past this, a planned pass is as quick.
const MOST_VALUES: usize = 8192;

/// Enough separate sums to keep the widest vectors' adders busy.
const SUMS: usize = 32;

/// An element type of [`Engine::normalize_short`]: one whose conversions the compiler vectorises.
pub trait Short: Element {
    #[doc(hidden)]
    fn widened(self) -> f64;
    #[doc(hidden)]
    fn narrowed(value: f64) -> Self;
}

impl Short for f32 {
    #[inline(always)]
    fn widened(self) -> f64 {
        self.into()
    }

    #[inline(always)]
    fn narrowed(value: f64) -> Self {
        value as Self
    }
}

impl Short for bf16 {
    #[inline(always)]
    fn widened(self) -> f64 {
        self.to_real().into()
    }

    #[inline(always)]
    fn narrowed(value: f64) -> Self {
        Self::from_f32(value as f32)
    }
}

impl Engine {
    /// Layer or RMS norm on a few dense rows as long as the weight, such as one token's.
    ///
    /// It returns `None` for more than 8,192 values, an activation or another option, and for a bad
    /// call: run those as usual. It computes in `f64`, so its last bit may differ from theirs.
    #[inline]
    pub fn normalize_short<T: Short>(
        &self,
        spec: &Spec,
        x: &[T],
        weight: &[T],
        bias: Option<&[T]>,
    ) -> Option<Vec<T>> {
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

fn rows<T: Short>(
    engine: &Engine,
    spec: &Spec,
    x: &[T],
    weight: &[T],
    bias: Option<&[T]>,
) -> Vec<T> {
    let (mut y, width) = (x.to_vec(), weight.len());
    vectorized!(engine.level(), {
        for row in y.chunks_exact_mut(width) {
            normalize(spec, row, weight, bias);
        }
    });
    y
}

#[inline(always)]
fn normalize<T: Short>(spec: &Spec, row: &mut [T], weight: &[T], bias: Option<&[T]>) {
    let mean = if spec.remove_mean { average(row, |x| x) } else { 0.0 };
    let variance = average(row, |x| (x - mean) * (x - mean));
    let scale = if variance.is_finite() { 1.0 / (variance + spec.eps).sqrt() } else { f64::NAN };
    let offset = spec.weight_offset;
    let scaled = |x: T, weight: T| (x.widened() - mean) * scale * (weight.widened() + offset);
    if let Some(bias) = bias {
        for ((x, &weight), &bias) in row.iter_mut().zip(weight).zip(bias) {
            *x = T::narrowed(scaled(*x, weight) + bias.widened());
        }
    } else {
        for (x, &weight) in row.iter_mut().zip(weight) {
            *x = T::narrowed(scaled(*x, weight));
        }
    }
}

#[inline(always)]
fn average<T: Short>(row: &[T], term: impl Fn(f64) -> f64) -> f64 {
    let (mut sums, (blocks, rest)) = ([0.0; SUMS], row.as_chunks::<SUMS>());
    if !blocks.is_empty() {
        for block in blocks {
            for (sum, &x) in sums.iter_mut().zip(block) {
                *sum += term(x.widened());
            }
        }
        for half in [16, 8, 4, 2, 1] {
            for at in 0..half {
                sums[at] += sums[at + half];
            }
        }
    }
    rest.iter().fold(sums[0], |sum, &x| sum + term(x.widened())) / row.len() as f64
}
