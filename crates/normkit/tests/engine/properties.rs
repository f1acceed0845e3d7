//! Random settings, on shapes that reach each of the engine's schedules.

use normkit::{Activation, DType, Layout};
use normkit_testkit::Operation::{Batch, Data, Folded, Group, Instance, Layer, Rms, Sparse};
use normkit_testkit::{
    ACTIVATIONS, Case, Distribution, Gradients, Operation, Placement, Placements, Statistics,
    random_case,
};

use crate::harness::{assert_correct, cases_over, round_cases, seeds};
use crate::threads::assert_repeatable;

const CHANNEL_WISE: [Operation; 5] = [Batch, Folded, Data, Group, Instance];
const LAYOUTS: [Layout; 2] = [Layout::ChannelsFirst, Layout::ChannelsLast];

#[test]
fn every_operation_layout_type_and_activation() {
    let mut cases = Vec::new();
    for operation in Operation::ALL {
        let shape: &[usize] = if operation == Sparse { &[23, 38] } else { &[2, 18, 19] };
        for (layout, dtype) in LAYOUTS.into_iter().flat_map(|at| DType::ALL.map(|of| (at, of))) {
            for activation in ACTIVATIONS {
                let case =
                    Case { layout, dtype, activation, groups: 3, ..Case::new(operation, shape) };
                cases.extend([
                    Case { residual: Some(Distribution::STANDARD), ..case.clone() },
                    case,
                ]);
            }
        }
    }
    assert_correct(cases);
}

#[test]
fn tiny_tensors() {
    assert_correct(seeds(20_000).map(|seed| random_case(seed, 100)));
}

#[test]
fn small_tensors() {
    assert_correct(seeds(5000).map(|seed| random_case(seed, 10_000)));
}

#[test]
fn tensors_split_over_threads() {
    let cases = seeds(300).map(|seed| random_case(seed, 1_000_000));
    assert_correct(cases.filter(|case| case.elements() > 50_000));
}

#[test]
fn powers_of_two() {
    assert_correct(round_cases(150));
}

#[test]
fn short_planes() {
    let shapes: &[&[usize]] = &[
        &[8, 24, 7, 7],
        &[9, 70, 7, 7],
        &[33, 10, 2, 2],
        &[16, 6, 14, 14],
        &[300, 4, 16],
        &[40, 33, 1, 1],
        &[11, 130, 3],
        &[3, 700, 5],
    ];
    assert_correct(cases_over(420, &CHANNEL_WISE, shapes));
}

#[test]
fn short_planes_of_a_large_batch() {
    let cases = cases_over(16, &[Batch], &[&[300, 5, 141], &[1100, 2, 130]]);
    assert_correct(cases.into_iter().map(|case| Case { layout: Layout::ChannelsFirst, ..case }));
}

/// Checks the cases without the options that keep the engine from joining planes or samples.
fn assert_regular(cases: impl Iterator<Item = Case> + Clone) {
    let cases = cases.map(|case| Case { strided_groups: false, mask: None, offsets: None, ..case });
    assert_correct(cases.clone());
    assert_repeatable(cases.step_by(7));
}

/// Each group of these is walked as one row, with a parameter for each value.
#[test]
fn groups_of_short_planes() {
    let shapes: &[&[usize]] =
        &[&[2, 12], &[70, 96], &[37, 24, 2, 2], &[45, 60, 3, 3], &[9, 1536, 3], &[210, 6, 39]];
    let cases = cases_over(180, &[Group], shapes).into_iter();
    assert_regular(cases.map(|case| Case { layout: Layout::ChannelsFirst, ..case }));
}

#[test]
fn groups_of_wide_matrices() {
    let shapes: &[&[usize]] = &[&[1, 1200], &[1, 36_000], &[11, 24_000, 1]];
    assert_regular(cases_over(36, &[Group], shapes).into_iter());
}

#[test]
fn few_channels() {
    let shapes: &[&[usize]] = &[
        &[2, 1, 61, 67],
        &[3, 2, 1031],
        &[1, 3, 90, 91],
        &[4099, 3],
        &[2, 4, 9, 10, 11],
        &[5, 5, 333],
        &[9001, 1],
        &[2050, 5],
    ];
    assert_correct(cases_over(480, &CHANNEL_WISE, shapes));
}

/// Joined rows pack their signs, so a sample's may end within a byte.
#[test]
fn signs_of_narrow_samples() {
    let shapes: [&[usize]; 4] = [&[7, 3, 211], &[5, 1, 20_001], &[3, 2, 70_003], &[33, 5, 205]];
    assert_correct(shapes.map(|shape| Case {
        layout: Layout::ChannelsLast,
        groups: 1,
        activation: Activation::Relu,
        residual: Some(Distribution::STANDARD),
        ..Case::new(Group, shape)
    }));
}

#[test]
fn many_small_samples() {
    let shapes: &[&[usize]] = &[
        &[1031, 1, 23],
        &[733, 6],
        &[257, 12, 2, 3],
        &[4099, 4, 9],
        &[67, 96],
        &[50, 3, 10, 12],
        &[90, 2, 7, 9],
        &[211, 3, 37],
    ];
    assert_correct(cases_over(350, &[Group, Operation::Instance], shapes));
}

/// Several share a unit, and each one's joined rows of signs still start on a byte.
#[test]
fn signs_of_many_small_samples() {
    let shapes: &[&[usize]] =
        &[&[688, 1, 90], &[301, 2, 45], &[257, 3, 31], &[99, 4, 8, 8], &[130, 5, 75], &[77, 6, 50]];
    assert_regular(cases_over(36, &[Group, Instance], shapes).into_iter().map(|case| Case {
        layout: Layout::ChannelsLast,
        activation: Activation::Relu,
        residual: Some(Distribution::STANDARD),
        ..case
    }));
}

#[test]
fn wide_rows() {
    let shapes: &[&[usize]] =
        &[&[7, 1025], &[37, 1100], &[1, 4096], &[3, 9001], &[18, 2048], &[2, 40_003]];
    assert_correct(cases_over(288, &Operation::ALL, shapes));
    assert_correct(cases_over(60, &CHANNEL_WISE, &[&[2, 1040, 3, 3], &[1, 2051, 17]]));
}

/// Few of these make a unit, and they are cut into several pieces.
#[test]
fn many_long_rows() {
    assert_correct(cases_over(4, &[Layer, Rms], &[&[35, 33_001]]));
}

#[test]
fn network_shapes() {
    let shapes: &[&[usize]] =
        &[&[2, 64, 56, 56], &[8, 1024, 7, 7], &[1, 3, 384, 384], &[1, 32, 24, 24, 24]];
    assert_correct(cases_over(20, &CHANNEL_WISE, shapes));
    assert_correct(cases_over(16, &Operation::ALL, &[&[20_000, 32], &[500, 768]]));
}

/// Large outputs are written with streaming stores, which need aligned addresses.
#[test]
fn large_outputs_at_odd_sizes_and_addresses() {
    let at = |start, gap| Placement { start, gap };
    let odd = |dtype, gap, operation, shape: &[usize]| Case {
        dtype,
        activation: Activation::Relu,
        placements: Placements {
            y: at(3, gap),
            dx: at(1, gap),
            dresidual: at(2, None),
            ..Placements::default()
        },
        ..Case::new(operation, shape)
    };
    let inference = |case| Case { gradients: Gradients::NONE, ..case };
    let (layout, residual) = (Layout::ChannelsLast, Some(Distribution::STANDARD));
    assert_correct([
        Case { residual: residual.clone(), ..odd(DType::F32, None, Batch, &[9, 67, 119, 119]) },
        Case { layout, ..odd(DType::F32, None, Batch, &[9, 67, 119, 119]) },
        Case {
            residual: residual.clone(),
            activation: Activation::LeakyRelu(0.1),
            ..Case::new(Sparse, &[270_001, 32])
        },
        Case { layout, groups: 11, ..odd(DType::F64, Some(3), Group, &[1, 33, 363, 363]) },
        Case { residual: residual.clone(), ..odd(DType::BF16, None, Batch, &[9001, 469]) },
        odd(DType::F16, Some(1), Batch, &[171, 9, 2977]),
        odd(DType::F64, Some(1), Layer, &[5501, 769]),
        inference(Case { in_place: true, ..odd(DType::BF16, None, Rms, &[4201, 4001]) }),
        inference(Case {
            statistics: Statistics::Given,
            ..odd(DType::F16, None, Batch, &[171, 2047, 7, 7])
        }),
        inference(Case { layout, ..odd(DType::F32, None, Folded, &[1, 3, 1701, 1701]) }),
    ]);
}
