//! Allocations, scratch memory and what is kept for the backward pass.

use normkit::{Activation, DType, Engine, Layout, Serial};
use normkit_testkit::Operation::{Batch, Data, Group, Instance, Layer, Sparse};
use normkit_testkit::{
    Case, CpuCall, Distribution, Failure, Inputs, Modulation, Outputs, Sharing, random_case,
};

use crate::harness::{assert_each, seeds};

#[test]
fn a_warm_serial_call_allocates_nothing() {
    let cases =
        seeds(1000).map(|seed| random_case(seed, if seed % 20 == 0 { 500_000 } else { 3000 }));
    assert_each(cases, |engine, case, inputs| {
        let (mut engine, mut outputs) =
            (engine.clone().with_executor(Serial), Outputs::blank(case, inputs)?);
        let mut call = CpuCall::new(case, inputs)?;
        call.run(&mut engine, &mut outputs)?;
        let warm = allocation_counter::measure(|| call.run(&mut engine, &mut outputs).unwrap());
        let failure = Failure::Wrong(format!("the second call allocated: {warm:?}"));
        (warm.count_total == 0).then_some(()).ok_or(failure)
    });
}

#[test]
fn large_inputs_need_under_two_percent_of_scratch_and_keep_a_bit_an_element() {
    let last = |case| Case { layout: Layout::ChannelsLast, ..case };
    let by_sample = || Some(Modulation::new(Sharing::Sample, DType::F32));
    for case in [
        Case::new(Batch, &[32, 64, 56, 56]),
        last(Case::new(Batch, &[32, 64, 56, 56])),
        Case::new(Batch, &[64, 2048, 7, 7]),
        last(Case::new(Batch, &[64, 2048, 7, 7])),
        Case::new(Sparse, &[200_000, 32]),
        Case::new(Data, &[4096, 1100]),
        last(Case { groups: 32, ..Case::new(Group, &[1, 128, 224, 224]) }),
        last(Case::new(Instance, &[2, 32, 48, 48, 48])),
        Case::new(Layer, &[2048, 4096]),
        Case::new(Layer, &[8192, 768]),
        Case { over_channels: true, ..Case::new(Layer, &[2048, 1024, 2, 2]) },
        Case {
            modulations: [by_sample(), by_sample(), None],
            ..Case::new(Layer, &[1024, 16, 512])
        },
    ] {
        let residual = Some(Distribution::all(0.5));
        let case = Case { activation: Activation::Relu, residual, ..case };
        let (mut engine, inputs) =
            (Engine::new().with_executor(Serial), Inputs::of(&case).unwrap());
        let mut outputs = Outputs::blank(&case, &inputs).unwrap();
        let mut call = CpuCall::new(&case, &inputs).unwrap();
        let cold = allocation_counter::measure(|| call.run(&mut engine, &mut outputs).unwrap());

        let (allowance, kept) = (case.elements() * case.dtype.size() / 50, call.saved.bytes());
        let scratch = engine.scratch_bytes().max(cold.bytes_max as usize - kept);
        assert!(scratch < allowance, "{scratch} bytes of scratch for {case:?}");
        assert!(kept < case.elements() / 8 + allowance, "{kept} bytes kept for {case:?}");
    }
}
