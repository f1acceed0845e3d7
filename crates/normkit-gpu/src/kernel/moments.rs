//! Moments: a count, a mean as a high and a low part, and a variance.

use cubecl::prelude::*;

use super::access::*;
use super::coefficients::input;
use super::ragged::{live_lanes, only};
use super::team::{Thread, pool, put_partial};
use super::unit::{Unit, site_of};
use super::{Number, Role, Size, Variant};

/// The moments of both sets of values.
#[cube]
pub fn merged(a: Four, b: Four, #[comptime] v: Variant) -> Four {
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
    let both = four(count, high, low, fma(step, gap - step, within));
    select(small.extract(0usize) > real(0.0), both, large)
}

/// The mean of `a` less that of `b`.
#[cube]
pub fn mean_gap(a: Four, b: Four, #[comptime] v: Variant) -> Real {
    kept::<Real>(a.extract(1usize) - b.extract(1usize), v)
        + kept::<Real>(a.extract(2usize) - b.extract(2usize), v)
}

/// Gives moments that are not finite a NaN variance: an infinite one would scale by 0.
#[cube]
pub fn nan_unless_finite(moments: Four) -> Four {
    let sound =
        is_finite::<Real>(moments.extract(1usize)) && is_finite::<Real>(moments.extract(3usize));
    let mut marked = moments;
    marked.insert(3usize, select(sound, moments.extract(3usize), number(Number::NaN)));
    marked
}

/// The variance, with `unbiased` times `n / (n - 1)`.
#[cube]
pub fn estimate(moments: Four, unbiased: bool) -> Real {
    let (count, variance) = (moments.extract(0usize), moments.extract(3usize));
    select(unbiased && count > real(1.0), variance + variance / (count - real(1.0)), variance)
}

/// For each slot, one of the values that count. The others are 0.
#[cube]
fn any_value(values: &Sequence<Values>, #[comptime] v: Variant) -> Pooled {
    let mut chosen = values[0];
    let lanes = comptime![if v.by_lane && !v.walks_down() { v.width } else { 1 }];
    if comptime![v.is_ragged()] {
        // The largest bits are those of a 0 only if all values are 0.
        let mut bits = Vector::<Bits, Width>::reinterpret(chosen);
        #[unroll]
        for step in 1..comptime![v.depth as usize] {
            bits = max(bits, Vector::<Bits, Width>::reinterpret(values[step]));
        }
        #[unroll]
        for lane in 1..lanes {
            bits.insert(0usize, max(bits.extract(0usize), bits.extract(lane)));
        }
        chosen = Values::reinterpret(bits);
    }
    if comptime![v.lanes() == v.width] {
        Pooled::cast_from(chosen)
    } else {
        Pooled::new(chosen.extract(0usize))
    }
}

/// Puts the moments of this thread's share of a unit in the table.
///
/// It sums `x - pivot` and its square. Before each batch is squared, the pivot moves to the mean of
/// all values so far, that batch's included, so nothing large is ever squared and then taken off.
#[cube]
pub fn measure(table: &mut Shared<[Four]>, thread: &Thread, unit: &Unit, #[comptime] v: Variant) {
    let (zero, one) = (Pooled::new(real(0.0)), Pooled::new(real(1.0)));
    let mut count = zero;
    let mut pivot = zero;
    let mut sum = zero;
    let mut squares = zero;
    let mut index = thread.member;
    while index < unit.count {
        let mut values = Sequence::<Values>::new();
        let mut weights = Sequence::<Values>::new();
        let mut ones = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth] {
            let (site, exists) = site_of(unit, index, step, false, v);
            let counts = live_lanes(&site, exists, v);
            values.push(only(counts, input(&site, v)));
            weights.push(only(counts, splat(1.0)));
            ones += weights[comptime![step as usize]];
        }
        let (before, added) = (alike(count, v), pool(ones, v));
        let total = before + added;
        if comptime![v.centred] {
            pivot = select_many(before.equal(&zero), any_value(&values, v), pivot);
        }
        let mut distances = Sequence::<Values>::new();
        let mut plain = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let mut distance = values[step];
            if comptime![v.centred] {
                distance = fma(weights[step], -Values::cast_from(pivot), distance);
            }
            distances.push(rounded::<Real, Width>(distance, v));
            plain += distances[step];
        }
        let mut shift = zero;
        if comptime![v.centred] {
            let fresh = pool(plain, v);
            let moved = fma(sum + fresh, one / max(total, one), pivot);
            let moved = rounded::<Real, Lanes>(moved, v);
            shift = rounded::<Real, Lanes>(moved - pivot, v);
            let rest = fma(-before, shift, sum);
            squares = fma(-shift, sum + rest, squares);
            sum = rest + fma(-added, shift, fresh);
            pivot = moved;
        }
        let mut squared = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let mut distance = distances[step];
            if comptime![v.centred] {
                distance = fma(weights[step], -Values::cast_from(shift), distance);
            }
            squared = fma(distance, distance, squared);
        }
        squares += pool(squared, v);
        count = total;
        index += small(Size::Members) * comptime![v.depth];
    }
    let count = alike(count, v);
    let low = sum / max(count, one);
    let variance = squares / max(count, one) - low * low;
    #[unroll]
    for lane in 0..comptime![v.lanes()] {
        let partial = four(
            count.extract(lane),
            pivot.extract(lane),
            low.extract(lane),
            variance.extract(lane),
        );
        put_partial(table, thread, comptime![lane as u32], partial, v);
    }
}

/// Tells the compiler that the lanes have one count, as they do outside DataNorm's slots.
#[cube]
fn alike(count: Pooled, #[comptime] v: Variant) -> Pooled {
    if comptime![v.has(Role::Shows)] { count } else { Pooled::new(count.extract(0usize)) }
}
