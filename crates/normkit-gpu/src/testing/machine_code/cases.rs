//! The benchmarks' cases at a GPU's batch sizes, and what each launches.

use std::sync::mpsc;

use normkit::Activation::{Identity, LeakyRelu, Relu, Silu, Tanh};
use normkit::Operand::{self, *};
use normkit::{
    Activation, DType, Estimator, Kind, Momentum, Operands, Plan, Result, Saved, Spec, Update,
};

use crate::Gpu;
use crate::kernel::{Size, Variant};
use crate::launch::Launch;
use crate::testing::dry_run::DryRun;

#[derive(Clone, Debug)]
pub struct Case {
    pub spec: Spec,
    /// With the channels on axis 1, wherever they are in memory.
    pub shape: &'static [usize],
    pub channels_last: bool,
    pub dtype: DType,
    /// Whether the output is in `f32`, as under autocast.
    pub widens: bool,
    pub is_step: bool,
    /// Its inputs beside x.
    pub inputs: Vec<Operand>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Launched {
    pub variant: Variant,
    pub cubes: usize,
    pub reduces: bool,
    pub applies: bool,
}

type Shapes = &'static [&'static [usize]];

const RESNET: Shapes = &[
    &[256, 64, 112, 112],
    &[256, 64, 56, 56],
    &[256, 256, 56, 56],
    &[256, 256, 14, 14],
    &[256, 512, 7, 7],
    &[256, 2048, 7, 7],
];
const MOBILE: Shapes = &[
    &[1, 3, 512, 512],
    &[1, 32, 112, 112],
    &[1, 128, 56, 56],
    &[1, 1024, 7, 7],
    &[32, 1, 256, 256],
];
const POINTS: Shapes = &[&[1_000_000, 32], &[200_000, 32], &[200_000, 96], &[20_000, 256]];
const CLICKS: Shapes = &[&[512, 1100], &[4096, 1100]];
const IMAGES: Shapes = &[&[2, 320, 64, 64], &[1, 128, 512, 512], &[1, 128, 20, 256, 256]];
const SPEECH: Shapes = &[&[16, 512, 1500], &[16, 512, 1504]];
const TOKENS: Shapes = &[&[4096, 768], &[2048, 4096], &[1, 4096]];
const PATCHES: Shapes = &[&[2, 1024, 1152], &[1, 4096, 3072]];

pub fn all() -> Vec<Case> {
    let of = |kind, activation: Activation, remove_mean| {
        let mut spec = Spec::new(kind);
        (spec.activation, spec.remove_mean) = (activation, remove_mean);
        spec
    };
    let (batch, rows) = (|activation| of(Kind::Batch, activation, true), Kind::Layer { axes: 1 });
    let group = |activation| of(Kind::Group { groups: 32, strided: false }, activation, true);
    let data = |slot_dim| Spec::new(Kind::Data { slot_dim, per_step: false });
    let (layer, rms) = (of(rows, Identity, true), of(rows, Identity, false));
    let tracked = [Weight, Bias, RunningMean, RunningVar];
    let families: [(Spec, Shapes, &[Operand]); 23] = [
        (batch(Relu), RESNET, &tracked),
        (batch(Relu), RESNET, &[Weight, Bias, RunningMean, RunningVar, Residual]),
        (batch(Identity), RESNET, &tracked),
        (batch(Silu), &[&[8, 64, 160, 160], &[16, 672, 14, 14]], &tracked),
        (of(Kind::Folded, Activation::RELU6, true), MOBILE, &[Weight, Bias]),
        (of(Kind::Folded, Tanh, true), MOBILE, &[Weight, Bias]),
        (batch(LeakyRelu(0.01)), POINTS, &tracked),
        (batch(Relu), &[&[64, 128], &[4096, 512], &[136_000, 16, 16]], &tracked),
        (data(None), CLICKS, &Operand::SUMMARY),
        (data(Some(11)), CLICKS, &Operand::SUMMARY),
        (group(Silu), IMAGES, &[Weight, Bias]),
        (of(Kind::Instance, LeakyRelu(0.01), true), &[&[2, 32, 128, 128, 128]], &[Weight, Bias]),
        (batch(Identity), SPEECH, &[Weight, Bias, RunningMean, RunningVar, Mask]),
        (group(Identity), SPEECH, &[Weight, Bias, Mask]),
        (Spec::new(Kind::Instance), &[&[300_000, 64]], &[Weight, Bias, Offsets]),
        (layer, TOKENS, &[Weight, Bias]),
        (rms, TOKENS, &[Weight]),
        (layer, TOKENS, &[Weight, Bias, Branch]),
        (rms, TOKENS, &[Weight, Branch]),
        (layer, PATCHES, &[Scale, Shift]),
        (layer, PATCHES, &[Scale, Shift, Branch, Gate]),
        (Spec::new(Kind::Channel), &[&[32, 96, 56, 56], &[8, 384, 14, 14]], &[Weight, Bias]),
        (of(Kind::Channel, Silu, false), &[&[1, 96, 4, 240, 416]], &[Weight]),
    ];
    let mut cases = Vec::new();
    for (spec, shapes, inputs) in families {
        let (is_folded, is_rows) = (spec.kind == Kind::Folded, spec.kind == rows);
        let half = if is_folded { DType::F16 } else { DType::BF16 };
        let types = [(DType::F32, false), (half, false), (half, true)];
        let autocast = spec == layer && inputs == [Weight, Bias];
        for (&shape, (dtype, widens)) in shapes.iter().flat_map(|at| types.map(|of| (at, of))) {
            for [channels_last, is_step] in [0, 1, 2, 3].map(|bits| [bits & 1 != 0, bits & 2 != 0])
            {
                let has_layout = !channels_last || (shape.len() > 2 && !is_rows);
                if has_layout && !(is_folded && is_step) && (autocast || !widens) {
                    let inputs = inputs.to_vec();
                    cases.push(Case { spec, shape, channels_last, dtype, widens, is_step, inputs });
                }
            }
        }
    }
    cases
}

impl Case {
    pub fn name(&self) -> String {
        let Self { spec, shape, dtype, inputs, .. } = self;
        let layout = if self.channels_last { "last" } else { "first" };
        let (pass, to) = (
            ["inference", "step"][usize::from(self.is_step)],
            ["", " to f32"][usize::from(self.widens)],
        );
        format!(
            "{:?} {:?} {inputs:?} {shape:?} {layout} {dtype}{to} {pass}",
            spec.kind, spec.activation
        )
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The shape in memory order.
    fn stored_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.to_vec();
        shape[1..].rotate_left(self.channels_last.into());
        shape
    }

    fn plan(&self) -> Result<Plan> {
        let shape = self.stored_shape();
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        let mut strides: Vec<_> = (0..shape.len()).map(stride).collect();
        strides[1..].rotate_right(self.channels_last.into());
        Plan::new(self.spec, self.shape, &strides)
    }

    /// The launches of the forward pass, and of any backward pass.
    pub fn passes(&self) -> Result<Vec<Vec<Launched>>> {
        let (log, launches) = mpsc::channel();
        let on_launch = move |&variant: &Variant, Launch { cubes, arguments, .. }: &Launch| {
            let [reduces, applies] =
                [Size::Reduces, Size::Applies].map(|at| arguments.get(at) != 0);
            log.send(Launched { variant, cubes: *cubes, reduces, applies }).unwrap();
        };
        let (name, kernels) = (self.name(), Default::default());
        let gpu = Gpu::new(DryRun { name, on_load: |_: &_| Ok(()), on_launch, kernels });
        let (plan, mut saved) = (self.plan()?, Saved::new());
        let has_total = self.inputs.contains(&Branch);

        let outputs = [Some(Y), has_total.then_some(Total)].into_iter().flatten();
        let named: Vec<_> = self.inputs.iter().copied().chain([X]).chain(outputs).collect();
        self.run(&gpu, &plan, &named, |operands| {
            operands.update = match self.spec.kind {
                Kind::Batch if self.is_step => {
                    Update::Running(Momentum::New(0.1), Estimator::Unbiased)
                }
                Kind::Data { .. } if self.is_step => Update::Summary(0.9),
                _ => Update::Nothing,
            };
            gpu.run_forward(operands, self.is_step.then_some(&mut saved), None)
        })?;
        let mut passes = vec![launches.try_iter().collect()];
        if self.is_step {
            let wanted = Operand::GRADIENTS.into_iter().filter(|(input, _)| named.contains(input));
            // Without a gate, the branch's gradient is the input's.
            let wanted = wanted.filter(|&(input, _)| input != Branch || named.contains(&Gate));
            let ragged = [Mask, Offsets].into_iter().filter(|at| named.contains(at));
            let named = wanted.flat_map(<[_; 2]>::from).chain(ragged).chain([Dy]);
            let named: Vec<_> = named.chain(has_total.then_some(Dtotal)).collect();
            self.run(&gpu, &plan, &named, |operands| gpu.run_backward(operands, &saved, None))?;
            passes.push(launches.try_iter().collect());
        }
        Ok(passes)
    }

    /// Runs a pass on these operands.
    fn run(
        &self,
        gpu: &Gpu,
        plan: &Plan,
        named: &[Operand],
        pass: impl FnOnce(&mut Operands) -> Result<()>,
    ) -> Result<()> {
        let (shape, last) = (self.stored_shape(), self.shape.len() - 1);
        let is_rows = matches!(self.spec.kind, Kind::Layer { .. });
        let channel_axis = if is_rows || self.channels_last { last } else { 1 };
        let (mut per_sample, mut per_position) = (vec![1; shape.len()], shape.clone());
        (per_sample[0], per_sample[channel_axis]) = (shape[0], shape[channel_axis]);
        per_position[channel_axis] = 1;
        let tensor = |&operand: &Operand| match operand {
            Y | Dy if self.widens => gpu.zeros(shape.iter().product(), DType::F32),
            _ if operand.is_like_x() => gpu.zeros(shape.iter().product(), self.dtype),
            Scale | Shift | Gate | Dscale | Dshift | Dgate => {
                gpu.zeros(per_sample.iter().product(), self.dtype)
            }
            BatchSize | BatchSum | BatchSquareSum => gpu.zeros(shape[channel_axis], DType::F64),
            _ => gpu.zeros(shape[channel_axis], DType::F32),
        };
        let mut tensors = named.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let positions = if named.contains(&Mask) { per_position.iter().product() } else { 0 };
        let (mask, offsets) =
            (gpu.upload_mask(&vec![true; positions])?, gpu.upload_integers(&[0; 17])?);
        let mut operands = Operands::new(plan);
        for (&operand, tensor) in named.iter().zip(&mut tensors) {
            match operand {
                Mask => operands.read_broadcast(Mask, mask.region(), &per_position)?,
                Offsets => operands.read(Offsets, offsets.region()),
                Scale | Shift | Gate => operands.read_broadcast(operand, &*tensor, &per_sample)?,
                _ => operands.write(operand, tensor),
            };
        }
        pass(&mut operands)
    }
}
