//! The backward sweep: sum a unit's gradients, write the input's, or both while it is in cache.

use cubecl::prelude::*;

use super::access::*;
use super::activation::{gradient, linear_gradient, slope_gradient};
use super::coefficients::*;
use super::forward::lane_bits;
use super::ragged::{cleared, live_lanes, only};
use super::unit::*;
use super::{Role, Size, Source, Variant, Walk};

#[cube]
pub fn backward(#[comptime] v: Variant) {
    let mut board = new_board(v);
    let seat = seat(comptime![v.walks_down()]);
    let unit = locate(seat.team, seat.taken, v);
    let has_slot = UNIT_POS_X < slots_in_cube(v);
    if comptime![v.walk != Walk::Across] {
        if has_slot {
            let slot = own_slot(v);
            if slot.exists {
                publish(
                    &mut board,
                    slot.channel,
                    saved(slot.statistic, v),
                    known_pulls(&slot, v),
                    v,
                );
            }
        }
        sync_cube();
    }
    if comptime![v.has(Role::Partials)] {
        if flag(Size::Reduces) {
            let sums = sum(&seat, &unit, &collect(&board, seat.team, v), v);
            sync_cube();
            #[unroll]
            for lane in 0..comptime![v.lanes()] {
                let finding = four(
                    sums.0.extract(lane),
                    sums.1.extract(lane),
                    sums.2.extract(lane),
                    real(0.0),
                );
                post(&mut board, &seat, comptime![lane as u32], finding, v);
            }
            let totals = settle(&mut board, v);
            if has_slot {
                let slot = own_slot(v);
                if slot.exists {
                    record(&mut board, &slot, totals, v);
                }
            }
            sync_cube();
        }
    }
    if comptime![v.has(Role::Output) || v.has(Role::Dresidual)] {
        if flag(Size::Applies) {
            apply(&seat, &unit, &collect(&board, seat.team, v), v);
        }
    }
}

#[cube]
fn saved(statistic: u32, #[comptime] v: Variant) -> Four {
    if comptime![v.source == Source::Nothing] {
        Four::new(real(0.0))
    } else {
        load::<Four>(Role::Statistics, statistic as usize, v)
    }
}

#[cube]
fn known_pulls(slot: &Slot, #[comptime] v: Variant) -> Four {
    let mut known = Four::new(real(0.0));
    if comptime![v.has(Role::Pulls)] {
        if !flag(Size::Reduces) {
            let sums = load::<Four>(Role::Pulls, slot.statistic as usize, v);
            known = pulls(sums, saved(slot.statistic, v), v);
        }
    }
    known
}

/// The means of a statistic's sums of `weight * g`, and of that times `xh`.
#[cube]
fn pulls(sums: Four, moments: Four, #[comptime] v: Variant) -> Four {
    let count = max(moments.extract(0usize), real(1.0));
    let divisor = select(flag(Size::Unbiased), max(count - real(1.0), real(1.0)), count);
    let mean = if comptime![v.centred] { sums.extract(0usize) / count } else { real(0.0) };
    four(mean, sums.extract(1usize) / divisor, real(0.0), real(0.0))
}

/// Writes a parameter's gradients from its sums of `g`, of `g * xh`, and for its slope.
#[cube]
pub fn deliver(parameter: u32, sums: Four, #[comptime] v: Variant) {
    let index = parameter as usize;
    if comptime![v.has(Role::Dbias)] {
        store::<Real>(Role::Dbias, index, sums.extract(0usize), v);
    }
    if comptime![v.has(Role::Dweight)] {
        let mut dweight = sums.extract(1usize);
        if comptime![v.noise] {
            let (gain, shift) = noise(parameter, v);
            dweight = fma(gain, dweight, shift * sums.extract(0usize));
        }
        store::<Real>(Role::Dweight, index, dweight, v);
    }
    if comptime![v.has(Role::Dslopes)] {
        store::<Real>(Role::Dslopes, index, sums.extract(2usize), v);
    }
}

/// Passes a slot's totals on, and publishes its coefficients again.
#[cube]
fn record(board: &mut Shared<[Four]>, slot: &Slot, totals: Four, #[comptime] v: Variant) {
    let mut sums = totals;
    if comptime![v.walk != Walk::Across] {
        let moments = saved(slot.statistic, v);
        if comptime![v.walk != Walk::Rows && v.source != Source::Nothing] {
            // The sweep summed `g * (x - mean)`; this makes it `g * xh`.
            let (scale, shift) = whitening(moments, v);
            sums.insert(1usize, fma(totals.extract(1usize), scale, totals.extract(0usize) * shift));
        }
        let weighted = sums * Four::new(channel_parameters(slot.channel, v).0);
        publish(board, slot.channel, moments, pulls(weighted, moments, v), v);
    }
    if flag(Size::Spills) {
        store::<Four>(Role::Partials, slot.partial, sums, v);
    }
    if flag(Size::Delivers) {
        deliver(slot.channel, sums, v);
    }
}

/// `dy` times the activation's slope.
#[cube]
fn inner_gradient(site: &Site, point: &Point, dy: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.has(Role::Signs)] {
        let (vector, shift) =
            (site.row * size(Size::Columns) + site.column, small(Size::SignShift));
        let skipped = (vector as u32 & ((1u32 << shift) - 1)) * comptime![v.width as u32];
        let byte = load_byte(Role::Signs, vector >> shift as usize, v) >> skipped;
        linear_gradient((Vector::new(byte) & lane_bits(v)).not_equal(&Vector::new(0u32)), dy, v)
    } else {
        gradient(point.z, point.slope, dy, v)
    }
}

/// This thread's sums of `g`, of `g` times the distance, and for the slope.
#[cube]
fn sum(
    seat: &Seat,
    unit: &Unit,
    coefficients: &Coefficients,
    #[comptime] v: Variant,
) -> (Pooled, Pooled, Pooled) {
    let mut plain = splat(0.0);
    let mut weighted = splat(0.0);
    let mut sloped = splat(0.0);
    let mut index = seat.member;
    while index < unit.count {
        // Each batch has sums of its own, which keeps the chains of additions short.
        let mut batch_plain = splat(0.0);
        let mut batch_weighted = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth] {
            let (site, exists) = site_of(unit, index, step, false, v);
            let live = live_lanes(&site, v).vec_and(Flags::new(exists));
            let (point, dy) = (point(&site, coefficients, v), read(Role::Dy, &site, v));
            let mut g = inner_gradient(&site, &point, dy, v);
            if comptime![v.walk == Walk::Rows] {
                g *= point.weight;
            }
            g = only(live, g);
            batch_plain += g;
            batch_weighted = fma(g, only(live, point.distance), batch_weighted);
            if comptime![v.has(Role::Slopes)] {
                sloped += only(live, slope_gradient(point.z, dy));
            }
        }
        plain += batch_plain;
        weighted += batch_weighted;
        index += small(Size::Members) * comptime![v.depth];
    }
    (pool(plain, v), pool(weighted, v), pool(sloped, v))
}

#[cube]
fn apply(seat: &Seat, unit: &Unit, coefficients: &Coefficients, #[comptime] v: Variant) {
    let mut index = seat.member;
    while index < unit.count {
        let mut inner = Sequence::<Values>::new();
        let mut outer = Sequence::<Values>::new();
        #[unroll]
        for step in 0..comptime![v.depth] {
            let site = site_of(unit, index, step, true, v).0;
            let (live, point) = (live_lanes(&site, v), point(&site, coefficients, v));
            let g = inner_gradient(&site, &point, read(Role::Dy, &site, v), v);
            let pull = fma(coefficients.tilt, point.distance, coefficients.lift);
            let dx = if comptime![v.walk == Walk::Rows] {
                coefficients.scale * fma(point.weight, g, pull)
            } else if comptime![v.is_live()] {
                fma(coefficients.scale, pull, point.weight * g)
            } else {
                point.weight * g
            };
            inner.push(cleared(live, g, v));
            outer.push(cleared(live, dx, v));
        }
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let site = site_of(unit, index, comptime![step as u32], true, v).0;
            if comptime![v.has(Role::Output)] {
                write(Role::Output, &site, outer[step], v);
            }
            if comptime![v.has(Role::Dresidual)] {
                write(Role::Dresidual, &site, inner[step], v);
            }
        }
        index += small(Size::Members) * comptime![v.depth];
    }
}
