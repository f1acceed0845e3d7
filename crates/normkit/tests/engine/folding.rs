//! A layer with BatchNorm folded into it gives what the two gave in turn.

use normkit::{Engine, Folding, Forward, Layout, Norm, WeightLayout, fold_into_weights};

use crate::harness::{assert_close, random_values};

const TAPS: usize = 3;
const LENGTH: usize = 5;

/// A one-dimensional convolution, padded so that every product lands in the output.
struct Convolution {
    inputs: usize,
    outputs: usize,
    groups: usize,
    layout: WeightLayout,
}

impl Convolution {
    fn shape(&self) -> [usize; 3] {
        match self.layout {
            WeightLayout::OutputFirst => [self.outputs, self.inputs / self.groups, TAPS],
            WeightLayout::OutputLast => [TAPS, self.inputs / self.groups, self.outputs],
            WeightLayout::Transposed { .. } => [self.inputs, self.outputs / self.groups, TAPS],
        }
    }

    fn apply(&self, x: &[f64], weight: &[f64], bias: &[f64]) -> Vec<f64> {
        let (reads, writes) = (self.inputs / self.groups, self.outputs / self.groups);
        let mut y: Vec<_> = bias.iter().map(|&bias| [bias; LENGTH + TAPS - 1]).collect();
        let [_, middle, inner] = self.shape();
        for (output, y) in y.iter_mut().enumerate() {
            for (read, tap) in (0..reads).flat_map(|read| (0..TAPS).map(move |tap| (read, tap))) {
                let input = output / writes * reads + read;
                let ([i, j, k], shift) = match self.layout {
                    WeightLayout::OutputFirst => ([output, read, tap], TAPS - 1 - tap),
                    WeightLayout::OutputLast => ([tap, read, output], TAPS - 1 - tap),
                    WeightLayout::Transposed { .. } => ([input, output % writes, tap], tap),
                };
                for at in 0..LENGTH {
                    y[at + shift] += weight[(i * middle + j) * inner + k] * x[input * LENGTH + at];
                }
            }
        }
        y.concat()
    }

    fn assert_folds(&self) -> normkit::Result<()> {
        let (channels, engine) = (self.outputs, &mut Engine::new());
        let x = random_values(0, self.inputs * LENGTH);
        let mut weight = random_values(1, self.shape().iter().product());
        let [mut bias, gamma, beta, mean, deviation] =
            [2, 3, 4, 5, 6].map(|seed| random_values(seed, channels));
        let variance: Vec<_> = deviation.iter().map(|value| value * value).collect();

        let (shape, layout) = ([1, channels, LENGTH + TAPS - 1], Layout::ChannelsFirst);
        let (mut in_turn, mut by_pair) =
            (self.apply(&x, &weight, &bias), self.apply(&x, &weight, &bias));
        let norm = Norm::batch(&shape, layout)?.eps(1e-3).weight(&gamma).bias(&beta);
        norm.forward(engine, Forward::in_place(&mut in_turn).given(&mean, &variance))?;

        let (mut scale, mut offset) = (vec![0.0; channels], vec![0.0; channels]);
        let folding = Folding::new(&mean, &variance, 1e-3).weight(&gamma).bias(&beta);
        folding.write(&mut scale, &mut offset)?;
        Norm::folded(&shape, layout, &scale, &offset)?
            .forward(engine, Forward::in_place(&mut by_pair))?;
        assert_close(&by_pair, &in_turn, 1e-12);

        fold_into_weights(&scale, &offset, &mut weight, &self.shape(), self.layout, &mut bias)?;
        assert_close(&self.apply(&x, &weight, &bias), &in_turn, 1e-12);
        Ok(())
    }
}

#[test]
fn plain_grouped_depthwise_and_transposed_convolutions() {
    for (inputs, outputs, groups) in
        [(4, 4, 1), (4, 4, 2), (4, 4, 4), (3, 5, 1), (4, 6, 2), (3, 6, 3)]
    {
        let transposed = WeightLayout::Transposed { groups };
        for layout in [WeightLayout::OutputFirst, WeightLayout::OutputLast, transposed] {
            Convolution { inputs, outputs, groups, layout }.assert_folds().unwrap();
        }
    }
}

#[test]
fn linear_layers() {
    for (shape, layout, expected) in [
        ([2, 3], WeightLayout::OutputFirst, [2.0, 2.0, 2.0, -3.0, -3.0, -3.0]),
        ([3, 2], WeightLayout::OutputLast, [2.0, -3.0, 2.0, -3.0, 2.0, -3.0]),
    ] {
        let (mut weight, mut bias) = ([1.0f32; 6], [1.0f32; 2]);
        fold_into_weights(&[2.0, -3.0], &[0.5, 0.25], &mut weight, &shape, layout, &mut bias)
            .unwrap();
        assert_eq!((weight, bias), (expected, [2.5, -2.75]));
    }
}
