//! Runs timm's ResNet-18 on candle-nn's BatchNorm and on normkit's, then fine-tunes both.
//!
//! ```sh
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir target/resnet18
//! cargo run --release -p normkit-candle --example resnet18 -- target/resnet18/model.safetensors
//! ```

use std::time::Instant;

use candle_core::{Context, D, DType, Device, Result, Tensor, bail};
use normkit_candle::{
    Activation, Conv2d, Conv2dConfig, Extras, Linear, ModuleT, Optimizer, SGD, VarBuilder, VarMap,
    conv2d_no_bias, linear, loss,
};

const IMAGES: usize = 8;
const SIDE: usize = 64;
const STEPS: usize = 4;

/// BatchNorm, then perhaps a residual, then perhaps ReLU: all that differs between the networks.
trait Norm: Sized {
    fn load(channels: usize, relu: bool, vb: VarBuilder) -> Result<Self>;

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor>;
}

impl Norm for normkit_candle::BatchNorm {
    fn load(channels: usize, relu: bool, vb: VarBuilder) -> Result<Self> {
        let norm = normkit_candle::batch_norm(channels, 1e-5, vb)?;
        Ok(if relu { norm.with_activation(Activation::Relu) } else { norm })
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor> {
        self.forward_with(x, residual.into_iter().fold(Extras::new(), Extras::residual), train)
    }
}

struct Unfused {
    norm: candle_nn::BatchNorm,
    relu: bool,
}

impl Norm for Unfused {
    fn load(channels: usize, relu: bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self { norm: candle_nn::batch_norm(channels, 1e-5, vb)?, relu })
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor> {
        let y =
            residual.into_iter().try_fold(self.norm.forward_t(x, train)?, |y, skip| y + skip)?;
        if self.relu { y.relu() } else { Ok(y) }
    }
}

/// A convolution and its norm.
struct Unit<N>(Conv2d, N);

impl<N: Norm> Unit<N> {
    fn load(
        [inputs, outputs, kernel, stride]: [usize; 4],
        relu: bool,
        [conv, norm]: [&str; 2],
        vb: &VarBuilder,
    ) -> Result<Self> {
        let config = Conv2dConfig { stride, padding: kernel / 2, ..Default::default() };
        let conv = conv2d_no_bias(inputs, outputs, kernel, config, vb.pp(conv))?;
        Ok(Self(conv, N::load(outputs, relu, vb.pp(norm))?))
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor> {
        self.1.run(&x.apply(&self.0)?, residual, train)
    }
}

struct Block<N> {
    first: Unit<N>,
    second: Unit<N>,
    downsample: Option<Unit<N>>,
}

impl<N: Norm> Block<N> {
    fn load(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Self> {
        let (stride, names) = (outputs / inputs, ["downsample.0", "downsample.1"]);
        let downsample = || Unit::load([inputs, outputs, 1, stride], false, names, &vb);
        Ok(Self {
            first: Unit::load([inputs, outputs, 3, stride], true, ["conv1", "bn1"], &vb)?,
            second: Unit::load([outputs, outputs, 3, 1], true, ["conv2", "bn2"], &vb)?,
            downsample: (stride > 1).then(downsample).transpose()?,
        })
    }

    fn run(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let skip = self.downsample.as_ref().map(|unit| unit.run(x, None, train)).transpose()?;
        self.second.run(&self.first.run(x, None, train)?, skip.as_ref().or(Some(x)), train)
    }
}

struct ResNet<N> {
    stem: Unit<N>,
    blocks: Vec<Block<N>>,
    head: Linear,
}

impl<N: Norm> ResNet<N> {
    fn load(vb: VarBuilder) -> Result<Self> {
        let widths = [64, 64, 64, 128, 128, 256, 256, 512, 512];
        let blocks = widths.windows(2).enumerate().map(|(index, pair)| {
            Block::load(pair[0], pair[1], vb.pp(format!("layer{}.{}", index / 2 + 1, index % 2)))
        });
        Ok(Self {
            stem: Unit::load([3, 64, 7, 2], true, ["conv1", "bn1"], &vb)?,
            blocks: blocks.collect::<Result<_>>()?,
            head: linear(512, 1000, vb.pp("fc"))?,
        })
    }

    fn run(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        // candle has no gradient for overlapping pools, so the stem's weights stay as they are.
        let x = self.stem.run(images, None, train)?.detach();
        let x = x.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?.max_pool2d_with_stride(3, 2)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.run(&x, train))?;
        x.flatten_from(2)?.mean(D::Minus1)?.apply(&self.head)
    }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, 1e3 * start.elapsed().as_secs_f64()))
}

/// Prints the timings and the losses, and returns the pretrained network's logits.
fn run<N: Norm>(name: &str, weights: &str, images: &Tensor) -> Result<Tensor> {
    let mut variables = VarMap::new();
    let network = ResNet::<N>::load(VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    variables.load(weights)?;
    let logits = network.run(images, false)?.detach();
    let mut inference = f64::INFINITY;
    for _ in 0..STEPS {
        inference = inference.min(timed(|| network.run(images, false))?.1);
    }

    let labels = Tensor::arange(0, IMAGES as u32, &Device::Cpu)?;
    let mut optimizer = SGD::new(variables.all_vars(), 0.01)?;
    let (mut losses, mut step) = (Vec::new(), f64::INFINITY);
    for _ in 0..STEPS {
        let (loss, time) = timed(|| {
            let loss = loss::cross_entropy(&network.run(images, true)?, &labels)?;
            optimizer.backward_step(&loss)?;
            loss.to_scalar::<f32>()
        })?;
        losses.push(loss);
        step = step.min(time);
    }
    println!(
        "{name:9}  inference {inference:.0} ms, training step {step:.0} ms, loss {losses:.3?}"
    );
    if !losses.is_sorted_by(|earlier, later| later < earlier) {
        bail!("the loss did not fall at every step");
    }
    Ok(logits)
}

fn main() -> Result<()> {
    let weights = std::env::args().nth(1).context("expected the path of model.safetensors")?;
    let mut random = fastrand::Rng::with_seed(0);
    let pixels = (0..IMAGES * 3 * SIDE * SIDE).map(|_| 4.0 * random.f32() - 2.0);
    let images = Tensor::from_iter(pixels, &Device::Cpu)?.reshape((IMAGES, 3, SIDE, SIDE))?;

    let expected = run::<Unfused>("candle-nn", &weights, &images)?;
    let found = run::<normkit_candle::BatchNorm>("normkit", &weights, &images)?;
    let difference = (found - expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
    println!("the logits differ by at most {difference:.1e}");
    if difference < 1e-3 { Ok(()) } else { bail!("the logits do not match") }
}
