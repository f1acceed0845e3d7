//! Layer and RMS norm on so few values that planning a pass would take longer than running it.

use half::bf16;

use super::Engine;
use super::simd::{Storage, vectorized};
use crate::call::{Kind, Spec};
use crate::problem::Element;

/// Past this, a planned pass is as quick.
const MOST_VALUES: usize = 4096;

/// Those of the widest vector, and enough separate sums to keep its adders busy.
const LANES: usize = 8;
const SUMS: usize = 4 * LANES;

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
    /// It returns `None` for more than 4,096 values, an activation or another option, and for a bad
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
    let mut y = x.to_vec();
    vectorized!(engine.level(), {
        for rows in y.chunks_mut(LANES * weight.len()) {
            normalize(spec, rows, weight, bias);
        }
    });
    y
}

/// Takes a few rows through each stage together, since a short row's stages wait on each other.
#[inline(always)]
fn normalize<T: Short>(spec: &Spec, rows: &mut [T], weight: &[T], bias: Option<&[T]>) {
    let (mut means, mut variances, width) = ([0.0; LANES], [0.0; LANES], weight.len());
    if spec.remove_mean {
        for (mean, row) in means.iter_mut().zip(rows.chunks(width)) {
            *mean = average(row, |x| x);
        }
    }
    for ((variance, mean), row) in variances.iter_mut().zip(&means).zip(rows.chunks(width)) {
        *variance = average(row, |x| (x - mean) * (x - mean));
    }
    let (eps, offset) = (spec.eps, spec.weight_offset);
    let scales =
        variances.map(|of| if of.is_finite() { 1.0 / (of + eps).sqrt() } else { f64::NAN });
    for ((row, mean), scale) in rows.chunks_mut(width).zip(&means).zip(&scales) {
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
}

#[inline(always)]
fn average<T: Short>(row: &[T], term: impl Fn(f64) -> f64) -> f64 {
    let Some(last) = row.last_chunk::<LANES>() else {
        return row.iter().map(|x| term(x.widened())).sum::<f64>() / row.len() as f64;
    };
    let (blocks, rest) = row.as_chunks::<SUMS>();
    let (vectors, rest) = rest.as_chunks::<LANES>();
    // What fills no vector is the end of the row's last one.
    let mut sums = [0.0; LANES];
    for (at, (sum, x)) in sums.iter_mut().zip(last).enumerate() {
        let term = term(x.widened());
        *sum = if at + rest.len() >= LANES { term } else { 0.0 };
    }
    if !blocks.is_empty() {
        let mut wide = [0.0; SUMS];
        for block in blocks {
            wide.iter_mut().zip(block).for_each(|(sum, x)| *sum += term(x.widened()));
        }
        for part in wide.as_chunks::<LANES>().0 {
            sums.iter_mut().zip(part).for_each(|(sum, more)| *sum += more);
        }
    }
    for vector in vectors {
        sums.iter_mut().zip(vector).for_each(|(sum, x)| *sum += term(x.widened()));
    }
    for half in [4, 2, 1] {
        for at in 0..half {
            sums[at] += sums[at + half];
        }
    }
    sums[0] / row.len() as f64
}
