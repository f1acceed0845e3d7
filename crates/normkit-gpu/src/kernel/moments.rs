//! Moments: a count, a mean as a high and a low part, and a variance.

use cubecl::prelude::*;

use super::access::*;
use super::ragged::{live_lanes, only};
use super::unit::{Seat, Unit, pool, post, read, site_of};
use super::{Number, Role, Size, Variant};

/// The moments of both sets of values.
#[cube]
pub fn merge(a: Four, b: Four, #[comptime] v: Variant) -> Four {
    // Moving the larger set's mean keeps the step, and so its rounding error, small.
    let swap = b.extract(0usize) > a.extract(0usize);
    let (large, small) = (select(swap, b, a), select(swap, a, b));
    let count = large.extract(0usize) + small.extract(0usize);
    let share = small.extract(0usize) / max(count, real(1.0));
    let gap = mean_gap(small, large, v);
    let step = gap * share;
    let low = kept::<Real>(large.extract(2usize) + step, v);
    let (high, low) = two_sum::<Real>(large.extract(1usize), low, v);
    let within = fma(share, small.extract(3usize) - large.extract(3usize), large.extract(3usize));
    let merged = four(count, high, low, fma(step, gap - step, within));
    select(small.extract(0usize) > real(0.0), merged, large)
}

/// The mean of `a` less that of `b`.
#[cube]
pub fn mean_gap(a: Four, b: Four, #[comptime] v: Variant) -> Real {
    kept::<Real>(a.extract(1usize) - b.extract(1usize), v)
        + kept::<Real>(a.extract(2usize) - b.extract(2usize), v)
}

/// Gives moments that are not finite a NaN variance: an infinite one would scale by 0.
#[cube]
pub fn vetted(moments: Four) -> Four {
    let sound =
        is_finite::<Real>(moments.extract(1usize)) && is_finite::<Real>(moments.extract(3usize));
    let mut vetted = moments;
    vetted.insert(3usize, select(sound, moments.extract(3usize), number(Number::NaN)));
    vetted
}

/// The variance, with `unbiased` times `n / (n - 1)`.
#[cube]
pub fn estimate(moments: Four, unbiased: bool) -> Real {
    let (count, variance) = (moments.extract(0usize), moments.extract(3usize));
    select(unbiased && count > real(1.0), variance + variance / (count - real(1.0)), variance)
}

/// For each slot, one of the values that count.
#[cube]
fn any_value(values: &Sequence<Values>, live: &Sequence<Flags>, #[comptime] v: Variant) -> Pooled {
    let mut chosen = values[0];
    let mut found = live[0];
    if comptime![v.is_ragged()] {
        chosen = only(found, chosen);
        #[unroll]
        for step in 1..comptime![v.depth as usize] {
            chosen = select_many(live[step], values[step], chosen);
            found = found.or(live[step]);
        }
    }
    if comptime![v.lanes() == v.width] {
        Pooled::cast_from(chosen)
    } else {
        let mut one = chosen.extract(0usize);
        #[unroll]
        for lane in 1..comptime![if v.is_ragged() { v.width } else { 1 }] {
            one = select(found.extract(lane), chosen.extract(lane), one);
        }
        Pooled::new(one)
    }
}

/// Posts the moments of this thread's share of a unit.
///
/// It sums `x - pivot` and its square. Before each batch is squared, the pivot moves to the mean of
/// all values so far, that batch's included, so nothing large is ever squared and then taken off.
#[cube]
pub fn measure(board: &mut Shared<[Four]>, seat: &Seat, unit: &Unit, #[comptime] v: Variant) {
    let (zero, one) = (Pooled::new(real(0.0)), Pooled::new(real(1.0)));
    let mut count = zero;
    let mut pivot = zero;
    let mut sum = zero;
    let mut squares = zero;
    let mut index = seat.member;
    while index < unit.count {
        let mut values = Sequence::<Values>::new();
        let mut live = Sequence::<Flags>::new();
        let mut added = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth] {
            let (site, exists) = site_of(unit, index, step, false, v);
            let counts = live_lanes(&site, v).vec_and(Flags::new(exists));
            values.push(read(Role::X, &site, v));
            live.push(counts);
            added += only(counts, splat(1.0));
        }
        let total = count + pool(added, v);
        if comptime![v.centred] {
            pivot = select_many(count.equal(&zero), any_value(&values, &live, v), pivot);
            let mut rough = splat(0.0);
            #[unroll]
            for step in 0..comptime![v.depth as usize] {
                rough += only(live[step], values[step] - Values::cast_from(pivot));
            }
            let moved = rounded::<Real, Lanes>(pivot + (sum + pool(rough, v)) / max(total, one), v);
            let shift = rounded::<Real, Lanes>(moved - pivot, v);
            let rest = sum - count * shift;
            squares -= shift * (sum + rest);
            sum = rest;
            pivot = moved;
        }
        let mut plain = splat(0.0);
        let mut squared = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let distance = only(live[step], values[step] - Values::cast_from(pivot));
            plain += distance;
            squared = fma(distance, distance, squared);
        }
        if comptime![v.centred] {
            sum += pool(plain, v);
        }
        squares += pool(squared, v);
        count = total;
        index += small(Size::Members) * comptime![v.depth];
    }
    let low = sum / max(count, one);
    let variance = squares / max(count, one) - low * low;
    #[unroll]
    for lane in 0..comptime![v.lanes()] {
        let finding = four(
            count.extract(lane),
            pivot.extract(lane),
            low.extract(lane),
            variance.extract(lane),
        );
        post(board, seat, comptime![lane as u32], finding, v);
    }
}
