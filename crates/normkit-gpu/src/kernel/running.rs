//! Running statistics.

use cubecl::prelude::*;
use normkit::backend::Stored;
use normkit::{DType, bf16, f16};

use super::access::*;
use super::moments::estimate;
use super::{Number, Role, Size, Variant};

/// What a sample adds to its channel's batch: a mean, a variance, and whether it has each.
#[cube]
pub fn contribution(moments: Four) -> Four {
    let (count, zero, one) = (moments.extract(0usize), real(0.0), real(1.0));
    let variance = estimate(moments, flag(Size::TracksUnbiased));
    four(
        select(count > zero, moments.extract(1usize), zero),
        select(count > one || !is_finite::<Real>(variance), variance, zero),
        select(count > zero, one, zero),
        select(count > one, one, zero),
    )
}

/// The weights of the running value and of the batch's.
#[derive(CubeType, Clone, Copy)]
pub struct Weights {
    pub old: Wide,
    pub new: Wide,
}

#[cube]
pub fn given_weights() -> Weights {
    Weights { old: wide_number(Number::OldWeight), new: wide_number(Number::NewWeight) }
}

#[cube]
pub fn is_usable(batch: Four) -> bool {
    is_finite::<Real>(batch.extract(0usize)) && is_finite::<Real>(batch.extract(1usize))
}

/// Blends the sum of a channel's contributions into its running statistics.
#[cube]
pub fn update(channel: u32, batch: Four, weights: &Weights, #[comptime] v: Variant) {
    let index = channel as usize;
    if comptime![v.centred] {
        blend(Role::Mean, index, batch.extract(0usize), batch.extract(2usize), weights, v);
    }
    blend(Role::Variance, index, batch.extract(1usize), batch.extract(3usize), weights, v);
}

/// The same by the given weights, if the sum is finite. The first channel counts the batch.
#[cube]
pub fn track(channel: u32, batch: Four, #[comptime] v: Variant) {
    if is_usable(batch) {
        update(channel, batch, &given_weights(), v);
    }
    if channel == 0 && batch.extract(2usize) > real(0.0) {
        count_batch(v);
    }
}

/// The counter, or 0 if it is below that.
#[cube]
pub fn batches_seen(#[comptime] v: Variant) -> Wide {
    let halves = load_halves(Role::Counter, 0usize, v);
    let high = Wide::cast_from(i32::reinterpret(halves.extract(1usize)));
    let seen = high * constant::<Wide>(4_294_967_296.0) + Wide::cast_from(halves.extract(0usize));
    max(seen, constant::<Wide>(0.0))
}

#[cube]
pub fn count_batch(#[comptime] v: Variant) {
    if comptime![v.has(Role::Counter)] {
        let mut halves = load_halves(Role::Counter, 0usize, v);
        let low = halves.extract(0usize) + 1;
        halves.insert(1usize, halves.extract(1usize) + u32::cast_from(low == 0));
        halves.insert(0usize, low);
        if comptime![v.portable] {
            store::<Vector<u32, Const<2>>>(Role::Counter, 0usize, halves, v);
        } else {
            store::<u64>(Role::Counter, 0usize, u64::reinterpret(halves), v);
        }
    }
}

fn largest(stored: Stored) -> f64 {
    match stored {
        Stored::Float(DType::F64) => f64::MAX,
        Stored::Float(DType::F16) => f16::MAX.into(),
        Stored::Float(DType::BF16) => bf16::MAX.into(),
        _ => f32::MAX.into(),
    }
}

#[cube]
fn blend(
    #[comptime] role: Role,
    channel: usize,
    sum: Real,
    samples: Real,
    weights: &Weights,
    #[comptime] v: Variant,
) {
    if samples > real(0.0) {
        let batch = Wide::cast_from(sum) / Wide::cast_from(samples);
        let blended = weights.old * load::<Wide>(role, channel, v) + weights.new * batch;
        // A narrow buffer saturates, since an infinity would never leave it again.
        let most = constant::<Wide>(comptime![largest(v.stored(role))]);
        let value = select(blended > most, most, select(blended < -most, -most, blended));
        store::<Wide>(role, channel, value, v);
    }
}
