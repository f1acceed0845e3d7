//! Values that do not count: masked ones, and those in DataNorm's dead slots.

use cubecl::prelude::*;

use super::access::*;
use super::unit::Site;
use super::{Role, Size, Variant};

/// Which values of a vector count.
#[cube]
pub fn live_lanes(site: &Site, #[comptime] v: Variant) -> Flags {
    if comptime![v.has(Role::Mask)] {
        unmasked(site, v)
    } else if comptime![v.has(Role::Shows)] {
        shown(site, v)
    } else {
        Flags::new(true)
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
fn unmasked(site: &Site, #[comptime] v: Variant) -> Flags {
    let mut position = site.row;
    if comptime![!v.walks_down()] {
        let inner = size(Size::Inner);
        position = position * inner + site.column * comptime![v.width] % inner;
    }
    let mut first = 0usize;
    #[unroll]
    for axis in 0..comptime![v.mask_axes] {
        let mut index = position;
        if comptime![axis + 1 < v.mask_axes] {
            let len = size(comptime![Size::MaskSize0.after(axis)]);
            index = position % len;
            position /= len;
        }
        first += index * size(comptime![Size::MaskStride0.after(axis)]);
    }
    let mut bytes = Vector::<u32, Width>::new(load_byte(Role::Mask, first, v));
    if comptime![!v.walks_down()] {
        #[unroll]
        for lane in 1..comptime![v.width] {
            bytes.insert(lane, load_byte(Role::Mask, first + lane * size(Size::MaskStride0), v));
        }
    }
    bytes.not_equal(&Vector::new(0u32))
}

#[cube]
fn shown(site: &Site, #[comptime] v: Variant) -> Flags {
    let (width, slot_dim) = (comptime![v.width], small(Size::SlotDim));
    let mut shows = splat(0.0);
    #[unroll]
    for lane in 0..width {
        let column = (site.column * width + lane) as u32 / slot_dim * slot_dim;
        let index = site.row * size(Size::XPitch) * width + column as usize;
        shows.insert(lane, load::<Real>(Role::Shows, index, v));
    }
    // A NaN is no dead slot.
    shows.abs().greater_equal(&splat(1e-7)).or(shows.is_nan())
}

/// Whether this sweep writes the site. In place, the show counts must go last.
#[cube]
pub fn is_due(site: &Site) -> bool {
    let is_show = site.column as u32 % small(Size::SlotDim) == 0;
    !select(is_show, flag(Size::SkipsShows), flag(Size::SkipsOthers))
}
