//! Combining the partials of a statistic or a parameter, with a team for each.

use cubecl::prelude::*;

use super::access::*;
use super::backward::deliver;
use super::coefficients::channel_parameters;
use super::forward::conclude;
use super::moments::vetted;
use super::running::{offer, track};
use super::summary::summarize;
use super::unit::*;
use super::{Job, Role, Size, Source, Variant};

/// Batches that a thread combines apart from its total, which keeps rounding errors from piling up.
const RUN: u32 = 16;

/// The entries that one team combines.
#[derive(CubeType, Clone, Copy)]
struct Share {
    group: u32,
    first_table: u32,
    count: u32,
}

#[cube]
fn share_of(number: u32, #[comptime] v: Variant) -> Share {
    if comptime![v.job == Job::Track] {
        Share { group: number, first_table: 0u32.runtime(), count: small(Size::Samples) }
    } else {
        let (sample, group) = (number / small(Size::Groups), number % small(Size::Groups));
        let end = min(first_tile(sample + 1, v), small(Size::Tiles));
        let (first, windows) = (min(first_tile(sample, v), end), small(Size::Windows));
        let count = (end - first) * windows * small(Size::GroupChannels) * small(Size::Repeats);
        Share { group, first_table: first * windows, count }
    }
}

#[cube]
fn entry(share: &Share, index: u32, #[comptime] v: Variant) -> Four {
    if comptime![v.job == Job::Track] {
        offer(load::<Four>(
            Role::Statistics,
            (index * small(Size::Channels) + share.group) as usize,
            v,
        ))
    } else {
        let (size_of_group, repeats) = (small(Size::GroupChannels), small(Size::Repeats));
        let (table, within) =
            (index / (size_of_group * repeats), index % (size_of_group * repeats));
        let member = within / repeats;
        let channel = select(
            flag(Size::StridedGroups),
            member * small(Size::Groups) + share.group,
            share.group * size_of_group + member,
        );
        let slot = (channel * repeats + within % repeats) as usize;
        let at = (share.first_table + table) as usize * size(Size::Slots) + slot;
        let partial = load::<Four>(Role::Partials, at, v);
        if comptime![v.job == Job::MergeSums && v.has(Role::Pulls)] {
            partial
                * Four::new(select(flag(Size::Weighs), channel_parameters(channel, v).0, real(1.0)))
        } else {
            partial
        }
    }
}

#[cube]
fn gather(seat: &Seat, share: &Share, #[comptime] v: Variant) -> Four {
    let (nothing, members) = (Four::new(real(0.0)), small(Size::Members));
    let mut total = nothing;
    let mut index = seat.member;
    while index < share.count {
        let end = min(index + members * comptime![4 * RUN], share.count);
        let mut run = nothing;
        while index < end {
            let mut batch = Sequence::<Four>::new();
            #[unroll]
            for step in 0..4u32 {
                let wanted = index + step * members;
                let found = entry(share, select(wanted < end, wanted, index), v);
                batch.push(select(wanted < end, found, nothing));
            }
            let (left, right) = (combine(batch[0], batch[1], v), combine(batch[2], batch[3], v));
            run = combine(run, combine(left, right, v), v);
            index += members * 4;
        }
        total = combine(total, run, v);
    }
    total
}

#[cube]
pub fn finish(#[comptime] v: Variant) {
    let mut board = new_board(v);
    let seat = seat(true);
    let number = team_number(seat.team);
    let exists = seat.taken && number < small(Size::AllTeams);
    let mut found = Four::new(real(0.0));
    if exists {
        found = gather(&seat, &share_of(number, v), v);
    }
    post(&mut board, &seat, 0u32, found, v);
    let total = settle(&mut board, v);
    if exists && seat.member == 0 {
        if comptime![v.job == Job::Track] {
            track(number, total, v);
        } else if comptime![v.job == Job::MergeSums] {
            pass_on(number, total, v);
        } else if comptime![v.source == Source::Summary] {
            summarize(number as usize, vetted(total), v);
        } else {
            conclude(number, vetted(total), v);
        }
    }
}

#[cube]
fn pass_on(number: u32, sums: Four, #[comptime] v: Variant) {
    if comptime![v.has(Role::Pulls)] {
        if flag(Size::Concludes) {
            let mut weighted = sums;
            if !flag(Size::Weighs) {
                weighted *= Four::new(channel_parameters(number % small(Size::Groups), v).0);
            }
            store::<Four>(Role::Pulls, number as usize, weighted, v);
        }
    }
    if flag(Size::Delivers) {
        deliver(number, sums, v);
    }
}
