//! Tensors whose indices and counts do not fit in 32 bits. Run them one at a time:
//! `cargo test --release -p normkit --test engine -- --ignored --test-threads 1`.

use normkit::{Engine, Forward, Layout, Moments, Norm, f16};

const WIDTH: usize = 512;

/// Every row holds the same values, so every output row must equal the first.
fn assert_rows_repeat(rows: usize) -> normkit::Result<()> {
    // Mean 5 and deviation 2 along a row and, with 511 channels, down each column too.
    let row = [3.0, 7.0].map(f16::from_f32).repeat(WIDTH / 2);
    let whitened = [-f16::ONE, f16::ONE].repeat(WIDTH / 2);
    let (mut engine, mut x) = (Engine::new(), vec![f16::ZERO; rows * WIDTH]);
    let elements = x.len();
    for (norm, len) in [
        (Norm::layer(&[rows, WIDTH], 1)?, elements),
        (Norm::batch(&[rows, 2, WIDTH / 2], Layout::ChannelsFirst)?, elements),
        (Norm::sparse(elements / 1022 * 2, 511)?, elements / 1022 * 1022),
        (Norm::group(&[1, 1, elements], Layout::ChannelsFirst, 1)?, elements),
        (Norm::group(&[1, rows, WIDTH], Layout::ChannelsLast, 1)?, elements),
    ] {
        let x = &mut x[..len];
        x.chunks_mut(WIDTH).for_each(|chunk| chunk.copy_from_slice(&row[..chunk.len()]));

        // With `dy = x`, the bias's gradients add up to the sum of `x`.
        let mut moments = vec![Moments::default(); norm.statistic_count()];
        let [mut dweight, mut dbias] = [(); 2].map(|()| vec![0.0f64; norm.parameter_count()]);
        norm.statistics(&mut engine, &*x, &mut moments)?;
        norm.parameter_gradients(&mut engine, &*x, &*x, &moments, &mut dweight, &mut dbias)?;
        assert_eq!(moments.iter().map(Moments::count).sum::<f64>(), len as f64);
        assert!((dbias.iter().sum::<f64>() / len as f64 - 5.0).abs() < 5e-5, "{norm:?}");

        norm.forward(&mut engine, Forward::in_place(&mut *x))?;
        let wrong = x.chunks(WIDTH).position(|chunk| !same_bits(chunk, &whitened[..chunk.len()]));
        assert_eq!(wrong, None, "{norm:?}");
    }
    Ok(())
}

fn same_bits(found: &[f16], expected: &[f16]) -> bool {
    use half::slice::HalfFloatSliceExt;
    found.reinterpret_cast() == expected.reinterpret_cast()
}

#[test]
#[ignore = "needs 5 GB"]
fn past_two_to_the_31_elements() {
    assert_rows_repeat((1 << 22) + 3).unwrap();
}

#[test]
#[ignore = "needs 10 GB"]
fn past_two_to_the_32_elements() {
    assert_rows_repeat((1 << 23) + 3).unwrap();
}
