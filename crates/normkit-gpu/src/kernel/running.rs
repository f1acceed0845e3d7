//! Running statistics.

use cubecl::prelude::*;
use normkit::backend::Stored;
use normkit::{DType, bf16, f16};

use super::access::*;
use super::moments::estimate;
use super::{Number, Role, Size, Variant};

/// What a sample adds to its channel's batch: a mean, a variance, and whether it has each.
#[cube]
pub fn offer(moments: Four) -> Four {
    let (count, zero, one) = (moments.extract(0usize), real(0.0), real(1.0));
    let variance = estimate(moments, flag(Size::TracksUnbiased));
    four(
        select(count > zero, moments.extract(1usize), zero),
        select(count > one || !is_finite::<Real>(variance), variance, zero),
        select(count > zero, one, zero),
        select(count > one, one, zero),
    )
}

/// Blends the sum of a channel's offers into its running statistics, if that is finite.
#[cube]
pub fn track(channel: u32, offers: Four, #[comptime] v: Variant) {
    let (mean, variance) = (offers.extract(0usize), offers.extract(1usize));
    if flag(Size::Tracks) && is_finite::<Real>(mean) && is_finite::<Real>(variance) {
        if comptime![v.centred] {
            blend(Role::Mean, channel as usize, mean, offers.extract(2usize), v);
        }
        blend(Role::Variance, channel as usize, variance, offers.extract(3usize), v);
    }
    if comptime![v.has(Role::Counter)] {
        if flag(Size::Counts) && channel == 0 && offers.extract(2usize) > real(0.0) {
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
}

/// The weights of the running value and of the batch's.
#[cube]
fn weights(#[comptime] v: Variant) -> (Wide, Wide) {
    let mut old = wide_number(Number::OldWeight);
    let mut new = wide_number(Number::NewWeight);
    if comptime![v.has(Role::Counter)] {
        if flag(Size::Cumulative) {
            let (halves, one) = (load_halves(Role::Counter, 0usize, v), constant::<Wide>(1.0));
            let high = Wide::cast_from(i32::reinterpret(halves.extract(1usize)));
            let low = Wide::cast_from(halves.extract(0usize));
            new = one / max(high * constant::<Wide>(4_294_967_296.0) + low + one, one);
            old = one - new;
        }
    }
    (old, new)
}

fn largest(stored: Option<Stored>) -> f64 {
    match stored {
        Some(Stored::Float(DType::F64)) => f64::MAX,
        Some(Stored::Float(DType::F16)) => f16::MAX.into(),
        Some(Stored::Float(DType::BF16)) => bf16::MAX.into(),
        _ => f32::MAX.into(),
    }
}

#[cube]
fn blend(#[comptime] role: Role, channel: usize, sum: Real, samples: Real, #[comptime] v: Variant) {
    if samples > real(0.0) {
        let (old, new) = weights(v);
        let batch = Wide::cast_from(sum) / Wide::cast_from(samples);
        let blended = old * load::<Wide>(role, channel, v) + new * batch;
        // A narrow buffer saturates, since an infinity would never leave it again.
        let most = constant::<Wide>(comptime![largest(v.buffers[role as usize])]);
        let value = select(blended > most, most, select(blended < -most, -most, blended));
        store::<Wide>(role, channel, value, v);
    }
}
