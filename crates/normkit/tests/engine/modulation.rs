//! The channel axis, scales and shifts, and the add before a norm.

use normkit::{DType, Layout, Operand};
use normkit_testkit::Operation::{Group, Layer, Rms};
use normkit_testkit::{
    Case, CpuCall, Distribution, Failure, Modulation, Outputs, Sharing, random_case,
    random_modulated_case, random_options, run,
};

use crate::harness::{assert_correct, assert_each, cases_over, round_cases, seeds};
use crate::threads::assert_repeatable;

/// Shapes that are cut into several pieces, strips or chunks.
fn split_cases() -> impl Iterator<Item = Case> {
    let shapes: &[&[usize]] =
        &[&[1, 2, 70_001], &[2, 600, 150], &[3, 24, 2100], &[150, 2, 600], &[150, 600, 2]];
    let cases = cases_over(60, &[Layer, Rms, Layer, Group], shapes);
    cases.into_iter().map(random_options).chain(small_samples()).chain(many_samples())
}

/// Samples that are joined, or that take turns at one chunk's sums: in one unit or several, and in
/// pieces.
fn many_samples() -> impl Iterator<Item = Case> {
    let shapes: &[&[usize]] = &[
        &[1201, 3, 8],
        &[77, 6, 33],
        &[131, 4, 200],
        &[70, 16, 3, 3],
        &[13, 1100, 3],
        &[9, 12, 1100],
        &[3, 2, 9001],
    ];
    let cases = cases_over(168, &[Layer, Group, Rms], shapes).into_iter().map(random_options);
    cases.filter(|case| case.modulations.iter().flatten().any(|of| of.sharing != Sharing::Element))
}

/// The engine runs those of up to 8 positions on transposed copies, and the others several at once.
fn small_samples() -> impl Iterator<Item = Case> {
    let shapes: &[&[usize]] = &[
        &[130, 97, 2, 2],
        &[700, 9, 3],
        &[1, 20_011, 3],
        &[3, 9001, 2],
        &[41, 200, 5],
        &[9, 700, 7],
        &[301, 16, 3, 3],
        &[43, 70, 4, 4],
        &[95, 5, 83],
    ];
    let cases = cases_over(360, &[Layer, Rms], shapes).into_iter().map(random_options);
    cases.filter(|case| case.over_channels && case.layout == Layout::ChannelsFirst)
}

#[test]
fn random_cases_are_correct() {
    assert_correct(seeds(3000).map(|seed| random_modulated_case(seed, 3000)));
}

#[test]
fn split_cases_are_correct() {
    assert_correct(split_cases());
}

#[test]
fn split_cases_repeat() {
    assert_repeatable(split_cases());
}

#[test]
fn streamed_outputs_are_correct() {
    assert_correct([false, true].map(|over_channels| {
        let of = |sharing| Some(Modulation::new(sharing, DType::F32));
        Case {
            over_channels,
            modulations: [of(Sharing::Element), of(Sharing::Sample), of(Sharing::Sample)],
            branch: Some(Distribution::STANDARD),
            dtotal: Some(Distribution::STANDARD),
            ..Case::new(Layer, &[2, 500, 1001])
        }
    }));
}

#[test]
fn the_output_is_exactly_the_norm_of_the_total() {
    let cases = seeds(400).map(|seed| random_modulated_case(seed, 3000)).chain(split_cases());
    assert_each(cases.filter(|case| case.branch.is_some()), |engine, case, inputs| {
        let Outputs { y, total, .. } = run(engine, case, inputs)?;
        let (mut plain, mut inputs) = (case.clone(), inputs.clone());
        (plain.branch, plain.dtotal, plain.modulations[2]) = (None, None, None);
        (inputs.x, inputs.branch, inputs.dtotal) = (total.unwrap(), None, None);
        let same = run(engine, &plain, &inputs)?.y == y;
        same.then_some(()).ok_or(Failure::Wrong("the bits differ".into()))
    });
}

#[test]
fn saved_moments_give_the_same_bits() {
    let cases =
        seeds(200).flat_map(|seed| [random_case(seed, 3000), random_modulated_case(seed, 3000)]);
    let cases = cases.chain(split_cases()).chain(round_cases(400));
    assert_each(cases.filter(Case::has_backward), |engine, case, inputs| {
        let (mut call, mut outputs) = (CpuCall::new(case, inputs)?, Outputs::blank(case, inputs)?);
        let mut again = outputs.y.clone();
        call.run(engine, &mut outputs)?;
        call.norm.with_operands(|operands| {
            operands.read(Operand::X, outputs.total.as_ref().unwrap_or(&inputs.x).input());
            if let Some(residual) = &inputs.residual {
                operands.read(Operand::Residual, residual.input());
            }
            operands.write(Operand::Y, again.output()).repeat(engine, &call.saved)
        })?;
        (again == outputs.y).then_some(()).ok_or(Failure::Wrong("the bits differ".into()))
    });
}
