//! What the conformance cases leave out: state on the device, stages, limits and bad calls.
//!
//! The tests run through wgpu, or on CUDA with `NORMKIT_TEST_DEVICE=cuda`. Software Vulkan will do.

use std::sync::{Barrier, Mutex};

use normkit::{
    Activation, Backward, DType, Engine, Error, Estimator, Forward, Input, Kind, Layout, Momentum,
    Norm, Operand, Operands, Output, Plan, Result, Saved, Spec, Summary, f16,
};
use normkit_gpu::testing::{self, Limits};
use normkit_gpu::{Collective, DeviceSummary, Extras, Gpu, Tensor};

fn on_cuda() -> bool {
    std::env::var("NORMKIT_TEST_DEVICE").is_ok_and(|name| name == "cuda")
}

fn open() -> Result<Gpu<'static>> {
    if on_cuda() { Gpu::cuda(0) } else { Gpu::wgpu() }
}

#[track_caller]
fn assert_close<T: Copy + Into<f64> + std::fmt::Debug>(found: &[T], expected: &[T], bound: f64) {
    let close = |(&found, &expected): (&T, &T)| {
        (found.into() - expected.into()).abs() <= bound * expected.into().abs().max(1.0)
    };
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(close), "{found:?} is not {expected:?}");
}

fn wave(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 1000) as f32).map(|at| (at * at * 0.37).sin() * 2.0).collect()
}

fn upload_summary(gpu: &Gpu, summary: &Summary) -> Result<[Tensor; 3]> {
    let Summary { batch_size, batch_sum, batch_square_sum } = summary;
    Ok([gpu.upload(batch_size)?, gpu.upload(batch_sum)?, gpu.upload(batch_square_sum)?])
}

#[test]
#[ignore = "needs a GPU"]
fn a_summary_absorbs_batches_as_on_the_cpu_and_keeps_a_tiny_decay() -> Result<()> {
    let (gpu, norm) = (open()?, Norm::data(&[50, 4], Layout::ChannelsLast)?);
    let (mut summary, mut increment) = (Summary::new(4), Summary::default());
    let (mut fused, mut staged) =
        (upload_summary(&gpu, &summary)?, upload_summary(&gpu, &summary)?);
    let (mut y, mut rows) = (gpu.zeros(200, DType::F32)?, gpu.zeros(12, DType::F64)?);
    for step in 0..20 {
        let mut x = wave(200);
        x[3] = if step == 7 { f32::INFINITY } else { step as f32 };
        let (mut on_host, resident) = (x.clone(), gpu.upload(&x)?);
        let call = Forward::in_place(&mut on_host).summary(&summary).increment(&mut increment);
        norm.forward(&mut Engine::new(), call)?;
        summary.absorb(&increment, Summary::DECAY)?;

        let absorbing =
            DeviceSummary::Absorbing(fused.each_mut().map(Output::from), Summary::DECAY);
        let extras = Extras { summary: Some(absorbing), ..Extras::default() };
        gpu.forward(&norm, Forward::new(&resident, &mut y), extras)?;
        let fixed = Some(DeviceSummary::Fixed(staged.each_ref().map(Input::from)));
        let extras =
            Extras { summary: fixed, increment: Some((&mut rows).into()), ..Extras::default() };
        gpu.forward(&norm, Forward::new(&resident, &mut y), extras)?;
        gpu.absorb(staged.each_mut().map(Output::from), &rows, Summary::DECAY)?;
    }
    for [size, sum, square_sum] in [fused, staged] {
        assert_close(&gpu.download(&size)?, &summary.batch_size, 1e-12);
        assert_close(&gpu.download(&sum)?, &summary.batch_sum, 1e-4);
        assert_close(&gpu.download(&square_sum)?, &summary.batch_square_sum, 1e-6);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_summary_that_is_not_above_zero_gives_nan_in_its_column() -> Result<()> {
    let summary = Summary {
        batch_size: vec![0.0, 4.0, 4.0],
        batch_sum: vec![4.0; 3],
        batch_square_sum: vec![4.0, -4.0, 16.0],
    };
    let gpu = open()?;
    let (parts, mut x) = (upload_summary(&gpu, &summary)?, gpu.upload(&[3.0f32; 3])?);
    let summary = Some(DeviceSummary::Fixed(parts.each_ref().map(Input::from)));
    let norm = Norm::data(&[1, 3], Layout::ChannelsLast)?;
    gpu.forward(&norm, Forward::in_place(&mut x), Extras { summary, ..Extras::default() })?;
    let y = gpu.download::<f32>(&x)?;
    assert!(y[0].is_nan() && y[1].is_nan(), "{y:?}");
    assert_close(&y[2..], &[1.0], 1e-6);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_counter_decides_cumulative_momentum_and_skips_empty_batches() -> Result<()> {
    let gpu = open()?;
    let (mut mean, mut variance) = (gpu.upload(&[9.0f32])?, gpu.upload(&[9.0f32])?);
    let counter = gpu.upload_integers(&[0])?;
    for batch in [&[0.0f32, 2.0][..], &[], &[3.0, 7.0]] {
        let (mut x, momentum) = (gpu.upload(batch)?, Momentum::Cumulative { batches_seen: 99 });
        let call =
            Forward::in_place(&mut x).track(&mut mean, &mut variance, momentum, Estimator::Biased);
        let extras = Extras { counter: Some(counter.region()), ..Extras::default() };
        gpu.forward(&Norm::sparse(batch.len(), 1)?, call, extras)?;
    }
    assert_close(&[gpu.download(&mean)?, gpu.download(&variance)?].concat(), &[3.0f32, 2.5], 1e-6);
    assert_eq!(gpu.download_integers(&counter)?, [2]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cumulative_average_skips_a_batch_that_is_not_finite_in_every_channel() -> Result<()> {
    let (gpu, channels) = (open()?, 300);
    for has_counter in [true, false] {
        let [mut mean, mut variance] =
            [(); 2].map(|()| gpu.upload(&vec![9.0f32; channels]).unwrap());
        let counter = gpu.upload_integers(&[1])?;
        for last in [f32::INFINITY, 2.0] {
            let batch = [vec![0.0; channels], vec![2.0; channels - 1], vec![last]].concat();
            let (mut x, momentum) = (gpu.upload(&batch)?, Momentum::Cumulative { batches_seen: 1 });
            let call = Forward::in_place(&mut x).track(
                &mut mean,
                &mut variance,
                momentum,
                Estimator::Biased,
            );
            let extras =
                Extras { counter: has_counter.then(|| counter.region()), ..Extras::default() };
            gpu.forward(&Norm::sparse(2, channels)?, call, extras)?;
        }
        let running = [gpu.download::<f32>(&mean)?, gpu.download(&variance)?].concat();
        assert_close(&running, &vec![5.0; 2 * channels], 1e-6);
        assert_eq!(gpu.download_integers(&counter)?, [1 + i64::from(has_counter)]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeat_has_the_same_bits() -> Result<()> {
    let (gpu, shape, len) = (open()?, [5, 8, 44], 5 * 8 * 44);
    let x = gpu.upload(&Vec::from_iter(wave(len).iter().map(|value| value + 1e3)))?;
    let (residual, group) = (gpu.upload(&wave(len))?, Kind::Group { groups: 2, strided: false });
    for (kind, parameters) in [
        (Kind::Batch, 8),
        (Kind::Folded, 8),
        (group, 8),
        (Kind::Channel, 8),
        (Kind::Layer { axes: 1 }, 44),
    ] {
        let (mut spec, mut saved) = (Spec::new(kind), Saved::new());
        spec.activation = Activation::Silu;
        let (plan, weight) =
            (Plan::new(spec, &shape, &[352, 44, 1])?, gpu.upload(&wave(parameters))?);
        let changed = gpu.zeros(parameters, DType::F32)?;
        let mut run = |repeats: bool| {
            let (mut y, mut operands) = (gpu.zeros(len, DType::F32)?, Operands::new(&plan));
            operands
                .read(Operand::X, &x)
                .read(Operand::Residual, &residual)
                .write(Operand::Y, &mut y);
            // The record has the bias, whatever has become of it.
            let bias = if repeats { &changed } else { &weight };
            operands.read(Operand::Weight, &weight).read(Operand::Bias, bias);
            match repeats {
                true => gpu.run_repeat(&mut operands, &saved)?,
                false => gpu.run_forward(&mut operands, Some(&mut saved), None)?,
            }
            gpu.download::<f32>(&y)
        };
        assert_eq!(run(false)?, run(true)?, "{kind:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_half_input_may_have_an_output_in_f32() -> Result<()> {
    let (gpu, norm) = (open()?, Norm::layer(&[6, 40], 1)?.activation(Activation::Relu));
    let halves = Vec::from_iter(wave(240).into_iter().map(f16::from_f32));
    let (widened, dy) = (Vec::from_iter(halves.iter().map(|&x| f32::from(x))), wave(240));
    let (mut engine, mut saved) = (Engine::new(), Saved::new());
    let [mut y, mut dx] = [dy.clone(), dy.clone()];
    norm.forward(&mut engine, Forward::new(&widened, &mut y).residual(&dy).save(&mut saved))?;
    norm.backward(&mut engine, Backward::new(&widened, &dy, &saved).dx(&mut dx))?;

    let (x, dy) = (gpu.upload(&halves)?, gpu.upload(&dy)?);
    let (mut wide_y, mut half_dx) = (gpu.zeros(240, DType::F32)?, gpu.zeros(240, DType::F16)?);
    let call = Forward::new(&x, &mut wide_y).residual(&dy).save(&mut saved);
    gpu.forward(&norm, call, Extras::default())?;
    gpu.backward(&norm, Backward::new(&x, &dy, &saved).dx(&mut half_dx), Extras::default())?;
    assert_close(&gpu.download(&wide_y)?, &y, 1e-5);
    let found = gpu.download::<f16>(&half_dx)?;
    assert_close(&Vec::from_iter(found.into_iter().map(f32::from)), &dx, 1e-3);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_half_branch_may_be_added_to_an_input_in_f32() -> Result<()> {
    let (gpu, norm, mut saved) = (open()?, Norm::layer(&[6, 40], 1)?, Saved::new());
    let halves = Vec::from_iter(wave(240).into_iter().rev().map(f16::from_f32));
    let (widened, x) = (Vec::from_iter(halves.iter().map(|&x| f32::from(x))), wave(240));
    let (mut engine, [mut y, mut total, mut dx]) = (Engine::new(), [(); 3].map(|()| x.clone()));
    norm.forward(&mut engine, Forward::new(&x, &mut y).add(&widened, &mut total).save(&mut saved))?;
    norm.backward(&mut engine, Backward::new(&total, &x, &saved).dx(&mut dx))?;

    let (x, branch, mut dbranch) = (gpu.upload(&x)?, gpu.upload(&halves)?, gpu.upload(&halves)?);
    let [mut found, mut total] = [(); 2].map(|()| gpu.zeros(240, DType::F32).unwrap());
    let call = Forward::new(&x, &mut found).add(&branch, &mut total).save(&mut saved);
    gpu.forward(&norm, call, Extras::default())?;
    gpu.backward(
        &norm,
        Backward::new(&total, &x, &saved).dbranch(&mut dbranch),
        Extras::default(),
    )?;
    assert_close(&gpu.download(&found)?, &y, 1e-5);
    let found = gpu.download::<f16>(&dbranch)?;
    assert_close(&Vec::from_iter(found.into_iter().map(f32::from)), &dx, 1e-3);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn measuring_and_normalising_apart_equals_one_pass() -> Result<()> {
    let (gpu, mut saved) = (open()?, Saved::new());
    let norm = Norm::sparse(4, 1)?.eps(0.0);
    let (x, dy) = (gpu.upload(&[1.0f32, 1.0, 5.0, 5.0])?, gpu.upload(&[1.0f32, 0.0, 0.0, 0.0])?);
    let [mut moments, mut y, mut dx] = [(); 3].map(|()| gpu.zeros(4, DType::F32).unwrap());
    gpu.statistics(&norm, &x, &mut moments, Extras::default())?;
    assert_close(&gpu.download(&moments)?, &[4.0f32, 3.0, 0.0, 4.0], 1e-6);

    let (mut mean, mut variance) = (gpu.upload(&[0.0f32])?, gpu.upload(&[0.0f32])?);
    let call = Forward::new(&x, &mut y).save(&mut saved);
    let call = call.track(&mut mean, &mut variance, Momentum::New(0.5), Estimator::Biased);
    gpu.forward(&norm, call, Extras { measured: Some((&moments).into()), ..Extras::default() })?;
    assert_close(&gpu.download(&y)?, &[-1.0f32, -1.0, 1.0, 1.0], 1e-6);
    let refused =
        gpu.backward(&norm, Backward::new(&x, &dy, &saved).dx(&mut dx), Extras::default());
    assert!(matches!(refused, Err(Error::Invalid { argument: "dx", .. })));
    let mut dweight = gpu.zeros(1, DType::F32)?;
    gpu.backward(&norm, Backward::new(&x, &dy, &saved).dweight(&mut dweight), Extras::default())?;
    assert_close(&gpu.download(&dweight)?, &[-1.0f32], 1e-6);
    assert_close(&[gpu.download(&mean)?, gpu.download(&variance)?].concat(), &[1.5f32, 2.0], 1e-6);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn bad_offsets_write_nothing_outside_the_output() -> Result<()> {
    let (mut gpu, mut saved, len) = (open()?, Saved::new(), 3000 * 4);
    let limits = Limits { launch_bytes: 0, ..testing::limits(&gpu) };
    testing::set_limits(&mut gpu, limits);
    let fenced = |fence: f32| [vec![fence; len], wave(len), vec![fence; len]].concat();
    let (x, norm) =
        (gpu.upload(&fenced(f32::NAN))?, Norm::group(&[3000, 4], Layout::ChannelsLast, 2)?);
    for offsets in [&[0, 5000, 20, 3000][..], &[-7, i64::MAX, 3], &[2999, 0], &[1 << 32], &[5, 9]] {
        let (offsets, x) = (gpu.upload_integers(offsets)?, x.slice(len..2 * len)?);
        let extras = || Extras { offsets: Some(offsets.region()), ..Extras::default() };
        let (mut y, mut dx) = (gpu.upload(&fenced(7.0))?, gpu.upload(&fenced(7.0))?);
        gpu.forward(&norm, Forward::new(x, y.slice_mut(len..2 * len)?).save(&mut saved), extras())?;
        gpu.backward(&norm, Backward::new(x, x, &saved).dx(dx.slice_mut(len..2 * len)?), extras())?;
        for values in [gpu.download::<f32>(&y)?, gpu.download(&dx)?] {
            assert!(values[..len].iter().chain(&values[2 * len..]).all(|&value| value == 7.0));
            assert!(!values.iter().any(|value| value.is_nan()));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_may_be_larger_than_one_binding() -> Result<()> {
    // Beyond the 128 MiB that wgpu promises and software Vulkan has. Each row is the same.
    let (gpu, rows, row) = (open()?, 34_000, wave(1000));
    let (mut x, mut expected) = (gpu.upload(&row.repeat(rows))?, row);
    Norm::layer(&[1000], 1)?.forward(&mut Engine::new(), Forward::in_place(&mut expected))?;
    gpu.forward(&Norm::layer(&[rows, 1000], 1)?, Forward::in_place(&mut x), Extras::default())?;
    let y = gpu.download::<f32>(&x)?;
    assert_close(&y[..1000], &expected, 1e-5);
    assert!(y.chunks(1000).all(|row| *row == y[..1000]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_call_names_its_argument_and_changes_nothing() -> Result<()> {
    let (gpu, norm, host) = (open()?, Norm::sparse(2, 2)?, [1.0f32; 4]);
    let (x, mut y, mut short) =
        (gpu.upload(&host)?, gpu.upload(&[9.0f32; 4])?, gpu.upload(&[9.0f32])?);
    let (mut other, mut saved) = (gpu.upload(&[9.0f32])?, Saved::new());
    let run = |norm: &Norm, call: Forward| {
        gpu.forward(norm, call, Extras::default()).unwrap_err().to_string()
    };

    let call = Forward::new(&x, &mut y).track(
        &mut short,
        &mut other,
        Momentum::New(0.1),
        Estimator::Biased,
    );
    assert_eq!(run(&norm, call), "running_mean: expected 2 values, found 1");
    assert_eq!(
        run(&norm, Forward::new(&host, &mut y)),
        "x: expected a GPU's memory, found the CPU's"
    );
    let weighted = norm.clone().weight(&host[..2]);
    assert_eq!(
        run(&weighted, Forward::new(&x, &mut y)),
        "weight: expected a GPU's memory, found the CPU's"
    );
    assert!(run(&norm.clone().eps(-1.0), Forward::new(&x, &mut y)).starts_with("eps: expected"));
    assert!(
        run(&norm.clone().mask(&[true; 2], &[2, 1])?, Forward::new(&x, &mut y))
            .starts_with("mask: ")
    );
    let on_cpu = norm.forward(&mut Engine::new(), Forward::new(&x, &mut y)).unwrap_err();
    assert_eq!(on_cpu.to_string(), "x: expected the CPU's memory, found a GPU's");
    assert_eq!((gpu.download(&y)?, gpu.download(&short)?), (vec![9.0f32; 4], vec![9.0f32]));

    gpu.forward(&norm, Forward::new(&x, &mut y).save(&mut saved), Extras::default())?;
    let on_cpu = norm.backward(&mut Engine::new(), Backward::new(&host, &host, &saved));
    assert!(matches!(on_cpu, Err(Error::Invalid { argument: "saved", .. })));
    let changed = norm.activation(Activation::Relu);
    let changed = gpu.backward(&changed, Backward::new(&x, &x, &saved), Extras::default());
    assert!(matches!(changed, Err(Error::Invalid { argument: "saved", .. })));
    assert!(matches!(x.slice(2..5), Err(Error::Invalid { argument: "range", .. })));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_type_is_refused_exactly_if_the_device_lacks_it() -> Result<()> {
    let (gpu, norm) = (open()?, Norm::layer(&[4], 1)?);
    for dtype in DType::ALL {
        let mut x = gpu.zeros(4, dtype)?;
        let outcome = gpu.forward(&norm, Forward::in_place(&mut x), Extras::default());
        let refusal = Error::Unsupported(format!("y of type {dtype} on {}", gpu.name()));
        assert_eq!(outcome.err(), (!gpu.supports(dtype)).then_some(refusal));
    }
    assert_eq!(gpu.supports(DType::BF16), on_cuda());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_another_device_is_refused() -> Result<()> {
    let mut x = Gpu::wgpu()?.upload(&[1.0f32; 4])?;
    let outcome =
        open()?.forward(&Norm::layer(&[4], 1)?, Forward::in_place(&mut x), Extras::default());
    assert_eq!(
        outcome.unwrap_err().to_string(),
        "y: expected this device's memory, found another's"
    );
    Ok(())
}

/// A rank on a thread, which passes its messages through the host.
struct Rank<'a> {
    gpu: &'a Gpu<'static>,
    rank: usize,
    board: &'a (Vec<Mutex<Vec<f64>>>, Barrier),
}

impl Rank<'_> {
    fn exchange(&self, part: &Tensor) -> Result<Vec<Vec<f64>>> {
        let (parts, barrier) = self.board;
        *parts[self.rank].lock().unwrap() = match part.dtype() {
            DType::F64 => self.gpu.download(part)?,
            _ => self.gpu.download::<f32>(part)?.into_iter().map(f64::from).collect(),
        };
        barrier.wait();
        let all = parts.iter().map(|part| part.lock().unwrap().clone()).collect();
        barrier.wait();
        Ok(all)
    }

    fn fill(&self, tensor: &mut Tensor, values: Vec<f64>) -> Result<()> {
        let source = match tensor.dtype() {
            DType::F64 => self.gpu.upload(&values)?,
            _ => self.gpu.upload(&Vec::from_iter(values.into_iter().map(|value| value as f32)))?,
        };
        self.gpu.copy(&source, tensor)
    }
}

impl Collective for Rank<'_> {
    fn ranks(&self) -> usize {
        self.board.0.len()
    }

    fn notes(&self) -> [f64; 2] {
        [self.rank as f64, 0.5]
    }

    fn all_gather(&mut self, part: &Tensor, gathered: &mut Tensor) -> Result<()> {
        let parts = self.exchange(part)?;
        assert!(parts[self.rank].ends_with(&self.notes()));
        self.fill(gathered, parts.concat())
    }

    fn all_sum(&mut self, values: &mut Tensor) -> Result<()> {
        let parts = self.exchange(values)?;
        let sum = |index: usize| parts.iter().map(|part| part[index]).sum();
        self.fill(values, (0..parts[0].len()).map(sum).collect())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn unequal_and_empty_ranks_match_one_pass_on_the_whole_batch() -> Result<()> {
    let (bounds, channels) = ([0, 700, 700, 701], 3);
    let (dy, weight) = (wave(701 * channels), [0.5f32, -2.0, 3.0]);
    let x: Vec<f32> = dy.iter().rev().map(|value| value + 1e4).collect();
    let momentum = Momentum::Cumulative { batches_seen: 0 };
    let norm = |rows| Ok::<_, Error>(Norm::sparse(rows, channels)?.activation(Activation::Silu));

    let (mut engine, mut saved) = (Engine::new(), Saved::new());
    let [mut y, mut dx] = [x.clone(), x.clone()];
    let [mut mean, mut variance, mut dweight] = [[0.0f32; 3]; 3];
    let call =
        Forward::new(&x, &mut y).track(&mut mean, &mut variance, momentum, Estimator::Biased);
    norm(701)?.weight(&weight).forward(&mut engine, call.save(&mut saved))?;
    let call = Backward::new(&x, &dy, &saved).dx(&mut dx).dweight(&mut dweight);
    norm(701)?.weight(&weight).backward(&mut engine, call)?;

    let board = &((0..3).map(|_| Mutex::default()).collect(), Barrier::new(3));
    let run = |rank: usize| -> Result<Vec<Vec<f32>>> {
        let (gpu, mut saved) = (&open()?, Saved::new());
        let shard = bounds[rank] * channels..bounds[rank + 1] * channels;
        let [x, dy, mut y, mut dx] =
            [&x, &dy, &x, &x].map(|all| gpu.upload(&all[shard.clone()]).unwrap());
        let [mut mean, mut variance, mut dweight] =
            [(); 3].map(|()| gpu.zeros(3, DType::F32).unwrap());
        let (weight, counter) = (gpu.upload(&weight)?, gpu.upload_integers(&[0])?);
        let norm = norm(shard.len() / channels)?.weight(&weight);
        let (mut link, extras) = (Rank { gpu, rank, board }, Extras::default);
        let call =
            Forward::new(&x, &mut y).track(&mut mean, &mut variance, momentum, Estimator::Biased);
        let counting = Extras { counter: Some(counter.region()), ..extras() };
        gpu.forward_across(&norm, call.save(&mut saved), counting, &mut link)?;
        let call = Backward::new(&x, &dy, &saved).dx(&mut dx).dweight(&mut dweight);
        gpu.backward_across(&norm, call, extras(), &mut link)?;
        assert_eq!(gpu.download_integers(&counter)?, [1]);
        [y, dx, mean, variance, dweight].iter().map(|tensor| gpu.download(tensor)).collect()
    };
    let ranks: Vec<_> = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|rank| scope.spawn(move || run(rank)));
        threads.map(|thread| thread.join().unwrap()).into_iter().collect::<Result<_>>()
    })?;
    let joined = |part: usize| ranks.iter().flat_map(|rank| rank[part].clone()).collect::<Vec<_>>();
    assert_close(&joined(0), &y, 1e-5);
    assert_close(&joined(1), &dx, 1e-5);
    assert!(ranks.iter().all(|rank| rank[2..4] == ranks[0][2..4]));
    assert_close(&ranks[1][2..4].concat(), &[mean, variance].concat(), 1e-5);
    let total = |channel: usize| ranks.iter().map(|rank| rank[4][channel]).sum::<f32>();
    assert_close(&[0, 1, 2].map(total), &dweight, 1e-4);
    Ok(())
}

/// Another record's memory could be too small for the pass that trusts it.
#[test]
#[ignore = "needs a GPU"]
fn a_record_that_the_gpu_did_not_make_is_refused() -> Result<()> {
    let (gpu, norm, mut saved) = (open()?, Norm::sparse(2, 2)?, Saved::new());
    let (x, mut y) = (gpu.upload(&[1.0f32; 4])?, gpu.upload(&[1.0f32; 4])?);
    norm.with_forward(Forward::new(&x, &mut y), |operands, _| {
        operands.check_forward(true).map(|checked| saved.keep(&checked, "a forgery"))
    })?;
    let outcome = gpu.backward(&norm, Backward::new(&x, &x, &saved).dx(&mut y), Extras::default());
    assert!(matches!(outcome, Err(Error::Invalid { argument: "saved", .. })));
    Ok(())
}
