//! Threads as ranks: together their shards give what one call gives on the whole batch.

use std::ops::Range;
use std::sync::{Barrier, Mutex};
use std::thread;

use normkit::{
    Activation, Backward, Collective, Engine, Error, Estimator, Forward, Layout, Moments, Momentum,
    Norm, ReplicaGroup, Result, Saved, Summary,
};

use crate::harness::{assert_close, engines, random_values};

struct Rank<'a> {
    index: usize,
    parts: &'a [Mutex<Vec<f64>>],
    barrier: &'a Barrier,
    calls: usize,
}

impl Collective for Rank<'_> {
    fn ranks(&self) -> usize {
        self.parts.len()
    }

    fn all_gather(&mut self, part: &[f64], gathered: &mut [f64]) -> Result<()> {
        *self.parts[self.index].lock().unwrap() = part.to_vec();
        self.barrier.wait();
        let parts: Vec<_> = self.parts.iter().map(|part| part.lock().unwrap().clone()).collect();
        gathered.copy_from_slice(&parts.concat());
        self.barrier.wait();
        self.calls += 1;
        Ok(())
    }
}

fn on_ranks<T: Send>(count: usize, work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
    let parts: Vec<_> = (0..count).map(|_| Mutex::default()).collect();
    let (parts, barrier, work) = (&parts[..], &Barrier::new(count), &work);
    thread::scope(|scope| {
        let start =
            |index| scope.spawn(move || work(&mut Rank { index, parts, barrier, calls: 0 }));
        let threads: Vec<_> = (0..count).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// `[rows, channels, inner]` in either layout, with a residual.
#[derive(Clone, Copy)]
struct Batch {
    channels: usize,
    inner: usize,
    layout: Layout,
    activation: Activation,
    mean: f64,
    masked: bool,
    /// Turns on the options that are off by default: noise and the unbiased variance.
    unusual: bool,
}

const PLAIN: Batch = Batch {
    channels: 3,
    inner: 2,
    layout: Layout::ChannelsFirst,
    activation: Activation::Identity,
    mean: 0.0,
    masked: false,
    unusual: false,
};

struct Step {
    /// The output, and the gradients of the input and the residual.
    tensors: [Vec<f64>; 3],
    parameters: [Vec<f64>; 2],
    running: [Vec<f64>; 2],
}

impl Batch {
    fn values(&self, seed: u64, rows: &Range<usize>) -> Vec<f64> {
        let row = self.channels * self.inner;
        random_values(seed, rows.end * row).split_off(rows.start * row)
    }

    fn step(
        &self,
        engine: &mut Engine,
        rows: Range<usize>,
        mut collective: Option<&mut dyn Collective>,
    ) -> Step {
        let shape = |channels| match self.layout {
            Layout::ChannelsFirst => [rows.len(), channels, self.inner],
            Layout::ChannelsLast => [rows.len(), self.inner, channels],
        };
        let [mut x, dy, residual] = [1, 2, 3].map(|seed| self.values(seed, &rows));
        x.iter_mut().for_each(|value| *value += self.mean);
        let [weight, bias] = [4, 5].map(|seed| random_values(seed, self.channels));
        let positions = rows.start * self.inner..rows.end * self.inner;
        let mask: Vec<_> = positions.map(|position| position % 5 != 3).collect();
        let mut norm = Norm::batch(&shape(self.channels), self.layout).unwrap();
        norm = norm.weight(&weight).bias(&bias).activation(self.activation);
        if self.masked {
            norm = norm.mask(&mask, &shape(1)).unwrap();
        }
        if self.unusual {
            norm = norm.noise(0.3, 7).unbiased(true);
        }

        let filled = |len| vec![9.0; len];
        let mut step = Step {
            tensors: [x.len(); 3].map(filled),
            parameters: [self.channels; 2].map(filled),
            running: [self.channels; 2].map(filled),
        };
        let Step { tensors: [y, dx, dskip], parameters: [dweight, dbias], running: [mean, var] } =
            &mut step;
        let mut saved = Saved::new();
        let call = Forward::new(&x, y).residual(&residual).save(&mut saved);
        let call = call.track(mean, var, Momentum::New(0.25), Estimator::Unbiased);
        match &mut collective {
            Some(collective) => _ = norm.forward_across(engine, call, *collective).unwrap(),
            None => norm.forward(engine, call).unwrap(),
        }
        let call = Backward::new(&x, &dy, &saved).residual(&residual).dx(dx).dresidual(dskip);
        let call = call.dweight(dweight).dbias(dbias);
        match collective {
            Some(collective) => norm.backward_across(engine, call, collective).unwrap(),
            None => norm.backward(engine, call).unwrap(),
        }
        step
    }
}

#[track_caller]
fn assert_shards_match(shards: &[&Step], whole: &Step) {
    for (which, expected) in whole.tensors.iter().enumerate() {
        let found: Vec<_> = shards.iter().flat_map(|shard| shard.tensors[which].clone()).collect();
        assert_close(&found, expected, 1e-12);
    }
    for which in 0..2 {
        let expected = &whole.parameters[which];
        let total = |index| shards.iter().map(|shard| shard.parameters[which][index]).sum();
        assert_close(&(0..expected.len()).map(total).collect::<Vec<_>>(), expected, 1e-10);
        assert_close(&shards[0].running[which], &whole.running[which], 1e-12);
    }
    assert!(shards.iter().all(|shard| shard.running == shards[0].running));
}

#[test]
fn shards_match_the_whole_batch_with_one_collective_each_way() {
    let cuts: [&[usize]; 4] = [&[0, 8, 16], &[0, 0, 13, 14, 14], &[0, 1, 2, 3, 4], &[0, 0, 0]];
    let activations = [Activation::Identity, Activation::Relu, Activation::Silu];
    let sizes = [(3, 1), (37, 5), (4, 200), (1100, 1), (2, 9000)];
    for engine in engines() {
        for turn in 0..40 {
            let (cuts, (channels, inner)) = (cuts[turn % 4], sizes[turn % 5]);
            let batch = Batch {
                channels,
                inner,
                layout: if turn < 20 { Layout::ChannelsFirst } else { Layout::ChannelsLast },
                activation: activations[turn % 3],
                mean: if turn % 7 < 3 { 1e12 } else { 0.0 },
                masked: turn % 11 < 4,
                unusual: turn % 13 < 3,
            };
            let shards = on_ranks(cuts.len() - 1, |rank| {
                let rows = cuts[rank.index]..cuts[rank.index + 1];
                (batch.step(&mut engine.clone(), rows, Some(rank)), rank.calls)
            });
            assert!(shards.iter().all(|&(_, calls)| calls == 2));
            let whole = batch.step(&mut engine.clone(), 0..cuts[cuts.len() - 1], None);
            assert_shards_match(&shards.iter().map(|(step, _)| step).collect::<Vec<_>>(), &whole);
        }
    }
}

#[test]
fn replica_groups_keep_to_themselves() {
    for (strided, groups) in [(false, [[0, 1, 2], [3, 4, 5]]), (true, [[0, 2, 4], [1, 3, 5]])] {
        let shards = on_ranks(6, |rank| {
            let index = rank.index;
            let place = groups.as_flattened().iter().position(|&member| member == index).unwrap();
            let join = if strided { ReplicaGroup::strided } else { ReplicaGroup::consecutive };
            let mut group = join(rank, index, 3).unwrap();
            PLAIN.step(&mut Engine::new(), place..place + 1, Some(&mut group))
        });
        for (members, rows) in groups.into_iter().zip([0..3, 3..6]) {
            let whole = PLAIN.step(&mut Engine::new(), rows, None);
            assert_shards_match(&members.map(|member| &shards[member]), &whole);
        }
    }
}

#[test]
fn a_channel_that_is_not_finite_on_one_rank_is_kept_on_all() {
    let states = on_ranks(2, |rank| {
        let x = [if rank.index == 0 { f32::INFINITY } else { 1.0 }, 2.0, 1.0, 2.0];
        let (mut y, mut mean, mut variance) = ([0.0f32; 4], [0.0f32; 2], [1.0f32; 2]);
        let call = Forward::new(&x, &mut y);
        let call = call.track(&mut mean, &mut variance, Momentum::New(0.5), Estimator::Biased);
        let count = Norm::sparse(2, 2).unwrap().forward_across(&mut Engine::new(), call, rank);
        (count, y.map(f32::is_nan), mean, variance)
    });
    assert_eq!(states, vec![(Ok(4), [true, false, true, false], [0.0, 1.0], [1.0, 0.5]); 2]);
}

#[test]
fn the_stages_run_apart_and_for_a_rank_that_wants_nothing() {
    let whole = PLAIN.step(&mut Engine::new(), 0..4, None);
    let gradients = on_ranks(2, |rank| {
        let (engine, rows) = (&mut Engine::new(), 2 * rank.index..2 * rank.index + 2);
        let (x, dy, weight) = (PLAIN.values(1, &rows), PLAIN.values(2, &rows), random_values(4, 3));
        let norm = Norm::batch(&[2, 3, 2], PLAIN.layout)?.weight(&weight);
        let (mut moments, mut saved) = ([Moments::default(); 3], Saved::new());
        let (mut y, mut dx, mut sums) = (x.clone(), x.clone(), [0.0; 6]);
        norm.statistics(engine, &x, &mut moments)?;
        Moments::merge_across(&mut moments, rank)?;
        norm.forward(engine, Forward::new(&x, &mut y).measured(&moments).save(&mut saved))?;
        if rank.index == 1 {
            return norm.backward_across(engine, Backward::new(&x, &dy, &saved), rank).map(|()| dx);
        }
        norm.gradient_sums(engine, Backward::new(&x, &dy, &saved), &mut sums)?;
        rank.all_sum(&mut sums)?;
        let call = Backward::new(&x, &dy, &saved).dx(&mut dx).dbias(&mut y[..3]);
        norm.backward_from_sums(engine, call, &sums).map(|()| dx)
    });
    assert_close(gradients[0].as_ref().unwrap(), &whole.tensors[1][..12], 1e-12);
}

#[test]
fn data_norm_increments_add_up() {
    let increment = |scale: f64| Summary {
        batch_size: vec![scale, 2.0 * scale],
        batch_sum: vec![3.0 * scale, 4.0 * scale],
        batch_square_sum: vec![5.0 * scale, 6.0 * scale],
    };
    let totals = on_ranks(4, |rank| {
        let mut ours = increment(rank.index as f64);
        ours.add_across(rank).map(|()| ours)
    });
    assert_eq!(totals, vec![Ok(increment(6.0)); 4]);
}

/// Four ranks that cannot be reached.
#[derive(Debug)]
struct Unplugged;

impl Collective for Unplugged {
    fn ranks(&self) -> usize {
        4
    }

    fn all_gather(&mut self, _: &[f64], _: &mut [f64]) -> Result<()> {
        Err(Error::Collective("unplugged".into()))
    }
}

#[test]
fn a_failed_collective_changes_nothing() {
    let (mut y, mut mean, mut variance) = ([9.0f32; 2], [9.0f32], [9.0f32]);
    let call = Forward::new(&[1.0f32, 3.0], &mut y);
    let call = call.track(&mut mean, &mut variance, Momentum::New(0.5), Estimator::Biased);
    let outcome =
        Norm::sparse(2, 1).unwrap().forward_across(&mut Engine::new(), call, &mut Unplugged);
    assert_eq!(outcome.unwrap_err().to_string(), "the collective failed: unplugged");
    assert_eq!((y, mean, variance), ([9.0; 2], [9.0], [9.0]));
}

#[test]
fn bad_calls_are_refused_before_the_collective() -> Result<()> {
    fn refused<T: std::fmt::Debug>(outcome: Result<T>) -> &'static str {
        match outcome {
            Err(Error::Invalid { argument, .. }) => argument,
            other => panic!("{other:?}"),
        }
    }
    let (engine, link, norm) = (&mut Engine::new(), &mut Unplugged, Norm::sparse(2, 1)?);
    let (x, mut y, mut saved) = ([1.0f32, 3.0], [0.0f32; 2], Saved::new());
    assert_eq!(refused(norm.forward_across(engine, Forward::new(&x, &mut y[..1]), link)), "y");
    let given = Forward::new(&x, &mut y).given(&x[..1], &x[..1]);
    assert_eq!(refused(norm.forward_across(engine, given, link)), "collective");
    let per_row = Norm::layer(&[1, 2], 1)?.forward_across(engine, Forward::new(&x, &mut y), link);
    assert_eq!(refused(per_row), "collective");

    norm.forward(engine, Forward::new(&x, &mut y).save(&mut saved))?;
    assert_eq!(refused(norm.backward_across(engine, Backward::new(&x, &x, &saved), link)), "saved");
    let moments = [Moments::new(4.0, 2.0, 4.0)];
    norm.forward(engine, Forward::new(&x, &mut y).measured(&moments).save(&mut saved))?;
    let call = || Backward::new(&x, &x, &saved);
    assert_eq!(refused(norm.backward_across(engine, call().dx(&mut y[..1]), link)), "dx");
    assert_eq!(refused(norm.gradient_sums(engine, call().dx(&mut y), &mut [0.0; 2])), "dx");
    assert_eq!(refused(norm.backward_from_sums(engine, call(), &[0.0])), "sums");

    assert_eq!(refused(ReplicaGroup::consecutive(Unplugged, 4, 2)), "rank");
    for size in [0, 3, 8] {
        assert_eq!(refused(ReplicaGroup::strided(Unplugged, 0, size)), "size");
    }
    Ok(())
}
