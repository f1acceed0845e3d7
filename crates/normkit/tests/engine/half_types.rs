//! Loads and stores of the half types, for every bit pattern.

use normkit::{Element, Forward, Layout, Norm, bf16, f16};

use crate::harness::engines;

/// `scale * x` is one `f32` product, so the only freedom is in the conversions.
fn assert_rounds_once<T: Element>(x: &[T], scale: f32, narrow: fn(f32) -> T) {
    // One value fewer leaves a partial vector at the end.
    for (mut engine, x) in engines().flat_map(|engine| [(engine.clone(), x), (engine, &x[1..])]) {
        for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
            let shape =
                if layout == Layout::ChannelsFirst { [1, 1, x.len()] } else { [1, x.len(), 1] };
            let (scales, mut y) = ([scale], vec![T::default(); x.len()]);
            let norm = Norm::folded(&shape, layout, &scales, &[0.0f32]).unwrap();
            norm.forward(&mut engine, Forward::new(x, &mut y)).unwrap();
            for (x, y) in x.iter().zip(y) {
                let expected = narrow(scale * x.to_f64() as f32);
                let both_nan = y.to_f64().is_nan() && expected.to_f64().is_nan();
                assert!(y == expected || both_nan, "{scale} * {x:?} is not {y:?} on {engine:?}");
            }
        }
    }
}

/// 1 is a round trip; the others reach ties, underflow and overflow.
const SCALES: [f32; 6] = [1.0, 1.5, 0.5, -3.0, 1.0 + 1.0 / 2048.0, 1.0 + 1.0 / 256.0];

#[test]
fn every_f16_value() {
    let all: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    SCALES.into_iter().for_each(|scale| assert_rounds_once(&all, scale, f16::from_f32));
}

#[test]
fn every_bf16_value() {
    let all: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
    SCALES.into_iter().for_each(|scale| assert_rounds_once(&all, scale, bf16::from_f32));
}

/// Hardware may flush subnormals, so a vector that has one is rounded another way.
#[test]
fn every_bf16_value_beside_subnormals() {
    let all: Vec<_> = (0..=u16::MAX).flat_map(|bits| [bits, 3]).map(bf16::from_bits).collect();
    SCALES.into_iter().for_each(|scale| assert_rounds_once(&all, scale, bf16::from_f32));
}

#[test]
fn no_payload_rounds_a_nan_into_a_number() {
    for bits in [0x7fff_ffff, 0xffff_ffff, 0x7fff_8000, 0x7f80_0001, 0xff80_8000] {
        assert_rounds_once(&[bf16::ONE; 200], f32::from_bits(bits), bf16::from_f32);
    }
}
