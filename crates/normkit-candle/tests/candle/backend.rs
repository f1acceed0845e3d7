//! Runs the test kit's cases through the public layers.

use std::collections::HashMap;

use candle_core::{DType, Result, Tensor, Var};
use normkit::{Activation, Engine, Estimator, Momentum};
use normkit_candle::*;
use normkit_testkit::{self as kit, Backend, Case, Inputs, Operation, Outputs, Statistics};

use crate::harness::{CPU, DEVICE, values};

/// Changes the settings of a case that the layers do not offer.
pub fn offered(mut case: Case) -> Case {
    use Operation::{Batch, Folded, Group, Layer, Rms};
    if case.operation == Folded {
        (case.operation, case.statistics) = (Batch, Statistics::Given);
    }
    // A GPU draws other noise than the CPU engine, which `Candle` asks for the draws.
    if DEVICE.is_cuda() {
        case.noise = 0.0;
    }
    (case.unbiased, case.strided_groups) = (false, false);
    case.remove_mean |= !matches!(case.operation, Batch | Layer);
    if case.dtype == normkit::DType::F64 {
        case.parameter_dtype = case.dtype;
    }
    case.statistics = match case.statistics {
        Statistics::Tracked(Momentum::Cumulative { .. }, _) => Statistics::TRAINING,
        Statistics::Tracked(momentum, _) => Statistics::Tracked(momentum, Estimator::Unbiased),
        other => other,
    };
    let plain = Case::new(case.operation, &case.shape);
    if case.operation.is_row_wise() || case.operation == Group || case.bias.is_some() {
        case.weight = case.weight.or(plain.weight);
    }
    case.bias = match case.operation {
        Layer => case.bias,
        Rms => None,
        _ => case.weight.as_ref().and(case.bias.or(plain.bias)),
    };
    case.gradients.dweight &= case.weight.is_some();
    case.gradients.dbias &= case.bias.is_some();
    case
}

pub struct Candle {
    /// Whether a channels-last case is given as a permuted view to a channels-first layer, and the
    /// other way round.
    pub permuted: bool,
}

impl Backend for Candle {
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> normkit::Result<()> {
        if outputs.noise.is_some() {
            let (seed, mut drawn) = (fastrand::Rng::with_seed(case.seed).u64(..), outputs.clone());
            Engine::new().run(&Case { seed, ..case.clone() }, inputs, &mut drawn)?;
            outputs.noise = drawn.noise;
        }
        let permuted = self.permuted && !case.operation.is_row_wise() && case.shape.len() > 2;
        let run = Run { case, inputs, permuted }.run(outputs);
        run.map_err(|error| normkit::Error::Unsupported(error.to_string()))
    }
}

/// A tensor of the kit as a view into its whole buffer, guards included.
struct Placed {
    buffer: Tensor,
    start: usize,
    stride: usize,
    size: [usize; 2],
}

impl Placed {
    fn of(tensor: &kit::Tensor, variable: bool) -> Result<Self> {
        let (dtype, bytes) = (tensor.dtype(), tensor.bytes());
        let (len, dtype) = (bytes.len() / dtype.size(), dtype.name().parse::<DType>().unwrap());
        let buffer = Tensor::from_raw_buffer(bytes, dtype, &[len], &DEVICE)?;
        let buffer = if variable { Var::from_tensor(&buffer)?.into_inner() } else { buffer };
        let start = tensor.index(0, 0);
        Ok(Self { buffer, start, stride: tensor.index(1, 0) - start, size: tensor.size() })
    }

    /// The rows, in this buffer or in its gradient.
    fn rows(&self, buffer: &Tensor) -> Result<Tensor> {
        let [rows, width] = self.size;
        let span = buffer.narrow(0, self.start, rows * self.stride)?;
        span.reshape((rows, self.stride))?.narrow(1, 0, width)
    }
}

fn write(target: &mut kit::Tensor, source: &Tensor) {
    let width = target.size()[1];
    let values = values(source).into_iter().enumerate();
    values.for_each(|(index, value)| target.set(index / width, index % width, value));
}

struct Run<'a> {
    case: &'a Case,
    inputs: &'a Inputs,
    permuted: bool,
}

impl Run<'_> {
    fn channels_last(&self) -> bool {
        self.case.layout == Layout::ChannelsLast && self.case.shape.len() > 2
    }

    /// Moves the channels to the end, or back from there, if the case is permuted.
    fn turn(&self, tensor: Tensor, to_end: bool) -> Result<Tensor> {
        if !self.permuted {
            return Ok(tensor);
        }
        let mut axes: Vec<_> = (0..tensor.rank()).collect();
        if to_end {
            axes[1..].rotate_left(1)
        } else {
            axes[1..].rotate_right(1)
        }
        tensor.permute(axes)
    }

    /// Rows as a layer takes them. Per-sample norms want a third axis.
    fn shaped(&self, rows: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let case = self.case;
        if case.operation.is_row_wise() {
            return Ok(rows.clone());
        }
        let mut shape = case.in_memory_order(shape);
        let per_sample = matches!(case.operation, Operation::Group | Operation::Instance);
        if per_sample && shape.len() == 2 && case.offsets.is_none() {
            shape.push(1);
        }
        let tensor = if rows.dims() == shape { rows.clone() } else { rows.reshape(shape)? };
        self.turn(tensor, !self.channels_last())
    }

    fn run(&self, outputs: &mut Outputs) -> Result<()> {
        let (case, inputs, wanted) = (self.case, self.inputs, self.case.gradients);
        let place = |tensor: Option<&kit::Tensor>, variable| {
            tensor.map(|tensor| Placed::of(tensor, variable)).transpose()
        };
        let sources = [
            place(Some(&inputs.x), wanted.dx)?,
            place(inputs.residual.as_ref(), wanted.dresidual)?,
            place(inputs.weight.as_ref(), wanted.dweight)?,
            place(inputs.bias.as_ref(), wanted.dbias)?,
            place(inputs.slopes.as_ref(), wanted.dslopes)?,
        ];
        let view = |placed: &Placed| placed.rows(&placed.buffer);
        let tensor = |placed: &Placed| self.shaped(&view(placed)?, &case.shape);
        let [x, residual] = [0, 1].map(|at| sources[at].as_ref().map(tensor).transpose());
        let (x, residual) = (x?.unwrap(), residual?);
        let mut tensors = HashMap::new();
        for (name, placed) in ["weight", "bias", "slopes"].into_iter().zip(&sources[2..]) {
            if let Some(placed) = placed {
                tensors.insert(name.to_string(), view(placed)?.flatten_all()?);
            }
        }
        for (name, running) in RUNNING.into_iter().zip(inputs.running.iter().flatten()) {
            let values = view(&Placed::of(running, false)?)?.flatten_all()?;
            tensors.insert(name.into(), Var::from_tensor(&values)?.into_inner());
        }
        let mask = case.mask.as_ref().zip(inputs.mask.as_ref()).map(|(mask, live)| {
            self.shaped(
                &Tensor::from_iter(live.iter().map(|&at| u8::from(at)), &DEVICE)?,
                &mask.shape,
            )
        });
        let mask = mask.transpose()?;
        let mut extras = residual.iter().fold(Extras::new(), Extras::residual);
        extras = mask.iter().fold(extras, Extras::mask);
        extras = case.offsets.as_deref().into_iter().fold(extras, Extras::offsets);

        let y = self.forward(&x, extras, tensors.clone(), outputs)?;
        write(&mut outputs.y, &self.turn(y.clone(), self.channels_last())?);
        for (name, running) in RUNNING.into_iter().zip(outputs.running.iter_mut().flatten()) {
            write(running, &tensors[name]);
        }

        let Some(dy) = place(inputs.dy.as_ref(), false)? else { return Ok(()) };
        let gradients =
            y.to_device(CPU)?.apply_op1(Seed(tensor(&dy)?.to_device(CPU)?))?.backward()?;
        let Outputs { dx, dresidual, dweight, dbias, dslopes, .. } = outputs;
        for (output, placed) in [dx, dresidual, dweight, dbias, dslopes].into_iter().zip(&sources) {
            if let Some((output, placed)) = output.as_mut().zip(placed.as_ref()) {
                write(output, &placed.rows(gradients.get(&placed.buffer).expect("a gradient"))?);
            }
        }
        Ok(())
    }

    fn forward(
        &self,
        x: &Tensor,
        extras: Extras,
        mut tensors: HashMap<String, Tensor>,
        outputs: &mut Outputs,
    ) -> Result<Tensor> {
        let Case { eps, remove_mean, noise, slot_dim, per_step, .. } = *self.case;
        let (case, affine) = (self.case, self.case.bias.is_some());
        let features = if case.operation.is_row_wise() { x.dim(1)? } else { case.shape[1] };
        let dtype = case.parameter_dtype.name().parse().unwrap();
        let (train, momentum) = match case.statistics {
            Statistics::Tracked(Momentum::New(new), _) => (true, new),
            Statistics::Tracked(Momentum::Old(old), _) => (true, 1.0 - old),
            statistics => (statistics == Statistics::Own, 0.1),
        };
        let activation: Fusion = match case.activation {
            Activation::Prelu => PReLU::new(tensors["slopes"].clone(), case.shared_slope).into(),
            other => other.into(),
        };
        let last = self.channels_last() != self.permuted;
        let layout = if last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        for name in RUNNING {
            tensors.entry(name.into()).or_insert(Tensor::ones(features, dtype, &DEVICE)?);
        }
        if let Some(Summary { batch_size, batch_sum, batch_square_sum }) = &self.inputs.summary {
            for (name, part) in
                [("size", batch_size), ("sum", batch_sum), ("square_sum", batch_square_sum)]
            {
                tensors.insert(format!("batch_{name}"), Tensor::new(&part[..], CPU)?);
            }
        }
        let vb = VarBuilder::from_tensors(tensors, dtype, &DEVICE);

        match case.operation {
            Operation::Batch | Operation::Folded => {
                let config = BatchNormConfig { eps, remove_mean, affine, momentum };
                let layer = batch_norm(features, config, vb)?.with_layout(layout);
                layer.with_activation(activation).forward_with(x, extras, train)
            }
            Operation::Sparse => {
                let (momentum, seed) = (1.0 - momentum, Some(case.seed));
                let config = SparseBatchNormConfig { momentum, affine, noise, seed, ..eps.into() };
                let layer = sparse_batch_norm(features, config, vb)?;
                layer.with_activation(activation).forward_with(x, extras, train)
            }
            Operation::Instance => {
                let track_running_stats = case.statistics != Statistics::Own;
                let config = InstanceNormConfig { eps, affine, track_running_stats, momentum };
                let layer = instance_norm(features, config, vb)?.with_layout(layout);
                layer.with_activation(activation).forward_with(x, extras, train)
            }
            Operation::Group => {
                let layer = group_norm(case.groups, features, eps, vb)?.with_layout(layout);
                layer.with_activation(activation).forward_with(x, extras)
            }
            Operation::Layer => {
                let layer = layer_norm(features, LayerNormConfig { eps, remove_mean, affine }, vb)?;
                layer.with_activation(activation).forward_with(x, extras)
            }
            Operation::Rms => {
                rms_norm(features, eps, vb)?.with_activation(activation).forward_with(x, extras)
            }
            Operation::Data => {
                let config = DataNormConfig { slot_dim, affine, per_step, ..eps.into() };
                let layer = data_norm(features, config, vb)?.with_layout(layout);
                let layer = layer.with_activation(activation);
                let Some(table) = &mut outputs.increment else {
                    return layer.forward_with(x, extras, false);
                };
                let (y, sums) = layer.forward_deferred(x, extras)?;
                let sums = [sums.batch_size, sums.batch_sum, sums.batch_square_sum].concat();
                write(table, &Tensor::new(sums, CPU)?);
                Ok(y)
            }
        }
    }
}

const RUNNING: [&str; 2] = ["running_mean", "running_var"];

/// Starts a backward pass from a given gradient, which a product would make NaN on padding.
struct Seed(Tensor);

impl candle_core::CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    fn cpu_fwd(
        &self,
        _: &candle_core::CpuStorage,
        _: &candle_core::Layout,
    ) -> Result<(candle_core::CpuStorage, candle_core::Shape)> {
        Ok((candle_core::CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}
