//! DataNorm's summaries and increments.

use normkit::{Engine, Forward, Layout, Norm, Summary};

use crate::harness::{assert_close, random_values};

const ROWS: [f64; 12] = [0.0, 5.0, 3.0, 5.0, 2.0, 1.0, 4.0, 7.0, 1.0, 1.0, 0.0, 9.0];

/// Means of 1 and scales of 1/2.
fn summary() -> Summary {
    Summary { batch_size: vec![1e4; 4], batch_sum: vec![1e4; 4], batch_square_sum: vec![4e4; 4] }
}

fn matrix(rows: usize) -> Norm<'static> {
    Norm::data(&[rows, 4], Layout::ChannelsLast).unwrap()
}

fn forward(norm: &Norm, x: &[f64]) -> (Vec<f64>, Summary) {
    let (mut y, summary, mut increment) = (x.to_vec(), summary(), Summary::default());
    let call = Forward::in_place(&mut y).summary(&summary).increment(&mut increment);
    norm.forward(&mut Engine::new(), call).unwrap();
    (y, increment)
}

fn parts(summary: &Summary) -> Vec<f64> {
    [&summary.batch_size[..], &summary.batch_sum, &summary.batch_square_sum].concat()
}

#[test]
fn slots_give_paddles_figures() {
    let (y, increment) = forward(&matrix(3).slots(2).unwrap(), &ROWS);
    assert_eq!(y, [0.0, 0.0, 1.0, 2.0, 0.5, 0.0, 1.5, 3.0, 0.0, 0.0, 0.0, 0.0]);
    let expected = [[1.0; 4], [1.5, 1.0, 3.5, 6.0], [0.5002, 0.0002, 6.5002, 26.0002]];
    assert_close(&parts(&increment), expected.as_flattened(), 1e-12);
}

#[test]
fn a_batch_counts_as_its_rows_or_as_one() {
    let by_rows = [[3.0; 4], [3.0, 7.0, 7.0, 21.0], [2.0003, 16.0003, 14.0003, 116.0003]].concat();
    let by_steps: Vec<_> = by_rows.iter().map(|value| value / 3.0).collect();
    assert_close(&parts(&forward(&matrix(3), &ROWS).1), &by_rows, 1e-12);
    assert_close(&parts(&forward(&matrix(3).per_step(true), &ROWS).1), &by_steps, 1e-12);
}

#[test]
fn a_slot_is_dead_below_its_threshold_whatever_else_it_holds() {
    let (y, increment) = forward(&matrix(1).slots(2).unwrap(), &[-0.99e-7, f64::NAN, 1e-7, 3.0]);
    assert_close(&y, &[0.0, 0.0, (1e-7 - 1.0) / 2.0, 1.0], 1e-12);
    assert_eq!(increment.batch_size, [0.0, 0.0, 1.0, 1.0]);
    assert_eq!(increment.batch_square_sum[..2], [0.0; 2]);
}

#[test]
fn the_increments_of_workers_add_up_to_the_whole() {
    let x = random_values(1, 400);
    let mut sum = forward(&matrix(30), &x[..120]).1;
    sum.add(&forward(&matrix(70), &x[120..]).1).unwrap();
    assert_close(&parts(&sum), &parts(&forward(&matrix(100), &x).1), 1e-12);
}

#[test]
fn the_summary_starts_neutral_and_keeps_its_small_decay() {
    let mut summary = Summary::new(4);
    assert!(summary.means().eq([0.0; 4]) && summary.scales().eq([1.0; 4]));
    summary.absorb(&forward(&matrix(3), &ROWS).1, Summary::DECAY).unwrap();
    assert_close(&summary.batch_size, &[10_002.999; 4], 1e-15);
    assert_eq!(summary.batch_sum, [3.0, 7.0, 7.0, 21.0]);
}

#[test]
fn a_non_finite_increment_leaves_its_column_alone() {
    let mut absorbed = summary();
    let increment = forward(&matrix(1), &[f64::NAN, 3.0, f64::INFINITY, 1.0]).1;
    absorbed.absorb(&increment, 1.0).unwrap();
    let expected = [[1e4, 10_001.0, 1e4, 10_001.0], [1e4, 10_003.0, 1e4, 10_001.0]];
    assert_close(&parts(&absorbed)[..8], expected.as_flattened(), 1e-15);
    assert_close(&absorbed.batch_square_sum, &[4e4, 40_004.000_1, 4e4, 40_000.000_1], 1e-15);
}

#[test]
fn a_summary_of_many_columns_is_shared_out_and_names_the_right_one() {
    const COLUMNS: usize = 10_001;
    let x = random_values(2, 2 * COLUMNS);
    let mut wide = Summary::new(COLUMNS);
    wide.batch_sum = Vec::from_iter((0..COLUMNS).map(|column| column as f64));
    let run = |summary: &Summary, mut y: Vec<f64>| {
        let (norm, mut increment) =
            (Norm::data(&[2, y.len() / 2], Layout::ChannelsLast)?, Summary::default());
        let call = Forward::in_place(&mut y).summary(summary).increment(&mut increment);
        norm.forward(&mut Engine::new(), call).map(|()| (y, increment))
    };
    let (y, increment) = run(&wide, x.clone()).unwrap();
    for column in [0, 4095, 4096, 8192, COLUMNS - 1] {
        let alone = Summary { batch_sum: vec![column as f64], ..Summary::new(1) };
        let expected = run(&alone, vec![x[column], x[COLUMNS + column]]).unwrap();
        assert_close(&[y[column], y[COLUMNS + column]], &expected.0, 1e-12);
        let found = Vec::from_iter(parts(&increment).into_iter().skip(column).step_by(COLUMNS));
        assert_close(&found, &parts(&expected.1), 1e-12);
    }
    wide.batch_size[9000] = 0.0;
    assert!(run(&wide, x).unwrap_err().to_string().contains("column 9000"));
}
