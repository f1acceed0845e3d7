//! Values that do not count: masked ones, and those in DataNorm's dead slots.

use cubecl::prelude::*;

use super::access::*;
use super::unit::Site;
use super::{Form, Role, Size, Variant};

/// Which values of a vector count: none, unless it exists.
#[cube]
pub fn live_lanes(site: &Site, exists: bool, #[comptime] v: Variant) -> Flags {
    if comptime![v.has(Role::Mask)] {
        unmasked(site, exists, v)
    } else if comptime![v.has(Role::Shows)] {
        shown(site, exists, v)
    } else {
        Flags::new(exists)
    }
}

/// The values, with 0 for those that do not count.
#[cube]
pub fn only(live: Flags, values: Values) -> Values {
    select_many(live, values, splat(0.0))
}

/// The same, for an output: it costs nothing where all values count.
#[cube]
pub fn cleared(live: Flags, values: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.is_ragged()] { only(live, values) } else { values }
}

#[cube]
fn unmasked(site: &Site, exists: bool, #[comptime] v: Variant) -> Flags {
    let mut position = site.row as u32;
    if comptime![!v.walks_down()] {
        position = (position * small(Size::Plane) + site.position) * comptime![v.width as u32];
    }
    let mut first = 0u32;
    #[unroll]
    for axis in 0..comptime![v.mask_axes] {
        let mut index = position;
        if comptime![axis + 1 < v.mask_axes] {
            let (outer, inner) = divide(position, comptime![Size::MaskSize0.after(axis)]);
            index = inner;
            position = outer;
        }
        if comptime![axis == 0 && v.by_lane] {
            first += index;
        } else {
            first += index * small(comptime![Size::MaskStride0.after(axis)]);
        }
    }
    let mut bytes = Vector::<u32, Width>::new(0u32);
    if comptime![v.has_as(Role::Mask, Form::Vectors)] {
        let words = load_words(Role::Mask, (first / comptime![v.width as u32]) as usize, v);
        #[unroll]
        for lane in 0..comptime![v.width] {
            let word = select(exists, words[comptime![lane / 4]], 0u32);
            bytes.insert(lane, word & comptime![255u32 << (lane % 4 * 8)]);
        }
    } else {
        bytes = Vector::new(load_byte(Role::Mask, first as usize, v));
        #[unroll]
        for lane in 1..comptime![if v.by_lane { v.width } else { 1 }] {
            let index = first + comptime![lane as u32];
            bytes.insert(lane, load_byte(Role::Mask, index as usize, v));
        }
        bytes = select(exists, bytes, Vector::new(0u32));
    }
    bytes.not_equal(&Vector::new(0u32))
}

/// The column of the show count in a lane's slot.
#[cube]
fn show_column(site: &Site, #[comptime] lane: usize, #[comptime] v: Variant) -> u32 {
    let column = (site.column * comptime![v.width] + lane) as u32;
    column - divide(column, Size::SlotDim).1
}

/// Whether a lane's slot is live.
#[cube]
fn is_shown(site: &Site, #[comptime] lane: usize, #[comptime] v: Variant) -> bool {
    let pitch = size(Size::XPitch) * comptime![v.width];
    let first = site.top * pitch + show_column(site, lane, v) as usize;
    let show = load::<Real>(Role::Shows, first + site.down as usize * pitch, v);
    // A NaN is no dead slot, and shader compilers may assume that there is none.
    let is_dead = show.abs() < real(1e-7);
    if comptime![v.portable] { !is_dead || show.is_nan() } else { !is_dead }
}

#[cube]
fn shown(site: &Site, exists: bool, #[comptime] v: Variant) -> Flags {
    let first = is_shown(site, 0usize, v) && exists;
    let last = is_shown(site, comptime![v.width - 1], v) && exists;
    let mut flags = Flags::new(first);
    #[unroll]
    for lane in 1..comptime![v.width] {
        if comptime![lane + 1 == v.width] {
            flags.insert(lane, last);
        } else if comptime![v.by_lane] {
            flags.insert(lane, is_shown(site, lane, v) && exists);
        } else {
            let in_first = show_column(site, lane, v) == show_column(site, 0usize, v);
            flags.insert(lane, select(in_first, first, last));
        }
    }
    flags
}

/// Whether this sweep writes the site. In place, the show counts must go last.
#[cube]
pub fn is_due(site: &Site) -> bool {
    let is_show = divide(site.column as u32, Size::SlotDim).1 == 0;
    !select(is_show, flag(Size::SkipsShows), flag(Size::SkipsOthers))
}
