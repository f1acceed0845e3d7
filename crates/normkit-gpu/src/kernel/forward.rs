//! The forward sweep: measure a unit, normalise it, or both while it is in cache.

use cubecl::prelude::*;

use super::access::*;
use super::activation::{activate, on_second_slope};
use super::coefficients::{Coefficients, collect, point, publish};
use super::moments::{measure, vetted};
use super::ragged::{cleared, is_due, live_lanes};
use super::running::{offer, track};
use super::summary::summary_moments;
use super::unit::*;
use super::{Role, Size, Source, Variant};

#[cube]
pub fn forward(#[comptime] v: Variant) {
    let mut board = new_board(v);
    let seat = seat(comptime![v.walks_down()]);
    let unit = locate(seat.team, seat.taken, v);
    let mut found = Four::new(real(0.0));
    if comptime![v.has(Role::Partials)] {
        if flag(Size::Reduces) {
            measure(&mut board, &seat, &unit, v);
            found = settle(&mut board, v);
        }
    }
    if UNIT_POS_X < slots_in_cube(v) {
        let slot = own_slot(v);
        if comptime![v.has(Role::Partials)] {
            if slot.exists && flag(Size::Spills) {
                store::<Four>(Role::Partials, slot.partial, found, v);
            }
        }
        if slot.exists && flag(Size::Applies) {
            let moments = normalizer(&slot, found, v);
            publish(&mut board, slot.channel, moments, Four::new(real(0.0)), v);
        }
    }
    if comptime![v.has(Role::Output)] {
        if flag(Size::Applies) {
            sync_cube();
            apply(&seat, &unit, &collect(&board, seat.team, v), v);
        }
    }
}

/// Saves a whole statistic, and tracks it.
#[cube]
pub fn conclude(statistic: u32, moments: Four, #[comptime] v: Variant) {
    if flag(Size::Saves) {
        store::<Four>(Role::Statistics, statistic as usize, moments, v);
    }
    if comptime![v.has(Role::Variance)] {
        track(statistic, offer(moments), v);
    }
}

/// The moments that a slot is normalised by.
#[cube]
fn normalizer(slot: &Slot, found: Four, #[comptime] v: Variant) -> Four {
    let statistic = slot.statistic as usize;
    let mut moments = vetted(found);
    if comptime![v.source == Source::Own] {
        if flag(Size::Concludes) {
            conclude(slot.statistic, moments, v);
        } else {
            moments = load::<Four>(Role::Statistics, statistic, v);
        }
    } else if comptime![v.source != Source::Nothing] {
        moments = match comptime![v.source] {
            Source::Measured => vetted(load::<Four>(Role::Measured, statistic, v)),
            Source::Summary => summary_moments(statistic, v),
            _ => given_moments(statistic, v),
        };
        if slot.leads && flag(Size::Saves) {
            store::<Four>(Role::Statistics, statistic, moments, v);
        }
    }
    moments
}

#[cube]
fn given_moments(channel: usize, #[comptime] v: Variant) -> Four {
    let mut mean = constant::<Wide>(0.0);
    if comptime![v.centred] {
        mean = load::<Wide>(Role::Mean, channel, v);
    }
    let high = Real::cast_from(mean);
    let low =
        select(is_finite::<Real>(high), Real::cast_from(mean - Wide::cast_from(high)), real(0.0));
    four(real(1.0), high, low, load::<Real>(Role::Variance, channel, v))
}

/// A vector with 1, 2, 4 and so on.
#[cube]
pub fn lane_bits(#[comptime] v: Variant) -> Vector<u32, Width> {
    let mut bits = Vector::<u32, Width>::new(1u32);
    #[unroll]
    for lane in 1..comptime![v.width] {
        bits.insert(lane, comptime![1u32 << lane]);
    }
    bits
}

#[cube]
fn apply(seat: &Seat, unit: &Unit, coefficients: &Coefficients, #[comptime] v: Variant) {
    let mut index = seat.member;
    while index < unit.count {
        let mut outputs = Sequence::<Values>::new();
        let mut signs = Sequence::<Flags>::new();
        #[unroll]
        for step in 0..comptime![v.depth] {
            let site = site_of(unit, index, step, true, v).0;
            let point = point(&site, coefficients, v);
            outputs.push(cleared(live_lanes(&site, v), activate(point.z, point.slope, v), v));
            signs.push(on_second_slope(point.z, v));
        }
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let site = site_of(unit, index, comptime![step as u32], true, v).0;
            if comptime![v.has(Role::Shows)] {
                if is_due(&site) {
                    emit(&site, outputs[step], signs[step], v);
                }
            } else {
                emit(&site, outputs[step], signs[step], v);
            }
        }
        index += small(Size::Members) * comptime![v.depth];
    }
}

#[cube]
fn emit(site: &Site, y: Values, signs: Flags, #[comptime] v: Variant) {
    write(Role::Output, site, y, v);
    if comptime![v.has(Role::Signs)] {
        let byte = select_many(signs, lane_bits(v), Vector::new(0u32)).vector_sum();
        store_byte(Role::Signs, site.row * size(Size::Columns) + site.column, byte, v);
    }
}
