//! How a GPU runs a case.

use bytemuck::cast_slice;
use normkit::{
    Backward, DType, Error, Forward, Input, Norm, Output, Result, Saved, Summary, bf16, f16,
};
use normkit_gpu::testing::{self, Limits};
use normkit_gpu::{DeviceSummary, Extras, Gpu, Integers, Value};

use crate::{Backend, Case, Failure, Inputs, Outputs, Quantity, Statistics, Tensor, judge, run};

/// Whether a GPU has the types of a case.
pub fn supports(gpu: &Gpu, case: &Case) -> bool {
    let modulations = case.modulations.iter().flatten().map(|modulation| modulation.dtype);
    modulations.chain([case.dtype, case.parameter_dtype]).all(|dtype| gpu.supports(dtype))
}

/// A tensor's whole buffer on the device, guards included.
struct Resident {
    buffer: normkit_gpu::Tensor,
    span: std::ops::Range<usize>,
    stride: Option<usize>,
}

impl Resident {
    fn of(gpu: &Gpu, tensor: &Tensor) -> Result<Self> {
        let bytes = tensor.bytes();
        let buffer = match tensor.dtype() {
            DType::F32 => gpu.upload::<f32>(cast_slice(bytes)),
            DType::F64 => gpu.upload::<f64>(cast_slice(bytes)),
            DType::F16 => gpu.upload::<f16>(cast_slice(bytes)),
            DType::BF16 => gpu.upload::<bf16>(cast_slice(bytes)),
        }?;
        Ok(Self { buffer, span: tensor.span(), stride: tensor.stride })
    }

    fn optional(gpu: &Gpu, tensor: Option<&Tensor>) -> Result<Option<Self>> {
        tensor.map(|tensor| Self::of(gpu, tensor)).transpose()
    }

    fn input(&self) -> Input<'_> {
        let input = self.buffer.slice(self.span.clone()).expect("within its buffer");
        self.stride.into_iter().fold(input, Input::row_stride)
    }

    fn output(&mut self) -> Output<'_> {
        let output = self.buffer.slice_mut(self.span.clone()).expect("within its buffer");
        self.stride.into_iter().fold(output, Output::row_stride)
    }

    fn fetch(&self, gpu: &Gpu, to: &mut Tensor) -> Result<()> {
        fn fetch<T: Value>(gpu: &Gpu, from: &Resident, to: &mut Tensor) -> Result<()> {
            to.bytes_mut().copy_from_slice(cast_slice(&gpu.download::<T>(&from.buffer)?));
            Ok(())
        }
        match to.dtype() {
            DType::F32 => fetch::<f32>(gpu, self, to),
            DType::F64 => fetch::<f64>(gpu, self, to),
            DType::F16 => fetch::<f16>(gpu, self, to),
            DType::BF16 => fetch::<bf16>(gpu, self, to),
        }
    }
}

/// A case with all its buffers on a GPU.
pub struct GpuCall<'a> {
    gpu: &'a Gpu<'a>,
    case: &'a Case,
    x: Resident,
    dy: Option<Resident>,
    residual: Option<Resident>,
    branch: Option<Resident>,
    dtotal: Option<Resident>,
    parameters: [Option<Resident>; 3],
    modulations: [Option<Resident>; 3],
    given: [Option<Resident>; 2],
    summary: Option<[normkit_gpu::Tensor; 3]>,
    mask: Option<(Integers, Vec<usize>)>,
    offsets: Option<Integers>,
    /// By [`Quantity`], but for the increment.
    outputs: [Option<Resident>; 13],
    increment: Option<normkit_gpu::Tensor>,
    saved: Saved,
}

impl<'a> GpuCall<'a> {
    /// Uploads the inputs, and the outputs as they are before the call.
    pub fn new(gpu: &'a Gpu, case: &'a Case, inputs: &Inputs, outputs: &Outputs) -> Result<Self> {
        let upload = |tensor: &Option<Tensor>| Resident::optional(gpu, tensor.as_ref());
        let given = inputs.running.as_ref().filter(|_| case.statistics == Statistics::Given);
        let given = |index: usize| Resident::optional(gpu, given.map(|both| &both[index]));
        let summary = |Summary { batch_size, batch_sum, batch_square_sum }: &Summary| {
            Ok([gpu.upload(batch_size)?, gpu.upload(batch_sum)?, gpu.upload(batch_square_sum)?])
        };
        let offsets = case.offsets.as_ref().map(|offsets| {
            gpu.upload_integers(&offsets.iter().map(|&offset| offset as i64).collect::<Vec<_>>())
        });
        let mask = inputs.mask.as_ref().map(|values| gpu.upload_mask(values)).transpose()?;
        let [scale, shift, gate] = &inputs.modulations;
        let mut residents = [const { None }; 13];
        for (resident, quantity) in residents.iter_mut().zip(Quantity::ALL) {
            *resident = Resident::optional(gpu, outputs.get(quantity))?;
        }
        let increment =
            outputs.increment.as_ref().map(|rows| gpu.upload(&Vec::from_iter(rows.values())));
        Ok(Self {
            gpu,
            case,
            x: Resident::of(gpu, &inputs.x)?,
            dy: upload(&inputs.dy)?,
            residual: upload(&inputs.residual)?,
            parameters: [upload(&inputs.weight)?, upload(&inputs.bias)?, upload(&inputs.slopes)?],
            branch: upload(&inputs.branch)?,
            dtotal: upload(&inputs.dtotal)?,
            modulations: [upload(scale)?, upload(shift)?, upload(gate)?],
            given: [given(0)?, given(1)?],
            summary: inputs.summary.as_ref().map(summary).transpose()?,
            mask: mask.zip(case.mask.as_ref().map(|mask| case.in_memory_order(&mask.shape))),
            offsets: offsets.transpose()?,
            outputs: residents,
            increment: increment.transpose()?,
            saved: Saved::new(),
        })
    }

    /// Queues the forward pass, and the backward pass if the case has one.
    pub fn run(&mut self) -> Result<()> {
        let (case, x, residual) =
            (self.case, self.x.input(), self.residual.as_ref().map(Resident::input));
        let [parameters, modulations] = [&self.parameters, &self.modulations]
            .map(|all| all.each_ref().map(|at| at.as_ref().map(Resident::input)));
        let norm = case.modulate(case.norm(parameters)?, modulations)?;
        let branch = self.branch.as_ref().map(Resident::input);
        let ragged = || Extras {
            mask: self.mask.as_ref().map(|(values, shape)| (values.region(), &shape[..])),
            offsets: self.offsets.as_ref().map(Integers::region),
            ..Extras::default()
        };
        let [y, dx, dresidual, dweight, dbias, dslopes, mean, variance, total, others @ ..] =
            &mut self.outputs;
        let [y, dx, dresidual, dweight, dbias, dslopes, mean, variance] =
            [y, dx, dresidual, dweight, dbias, dslopes, mean, variance]
                .map(|at| at.as_mut().map(Resident::output));
        let [dscale, dshift, dgate, dbranch] =
            others.each_mut().map(|at| at.as_mut().map(Resident::output));

        let y = y.expect("every case has an output");
        let mut call = if case.in_place { Forward::in_place(y) } else { Forward::new(x, y) };
        call = residual.into_iter().fold(call, Forward::residual);
        if let Some((branch, total)) = branch.zip(total.as_mut()) {
            call = call.add(branch, total.output());
        }
        if let (Statistics::Tracked(momentum, estimator), Some((mean, variance))) =
            (case.statistics, mean.zip(variance))
        {
            call = call.track(mean, variance, momentum, estimator);
        }
        if let [Some(mean), Some(variance)] = &self.given {
            call = call.given(mean.input(), variance.input());
        }
        if case.has_backward() {
            call = call.save(&mut self.saved);
        }
        let summary =
            self.summary.as_ref().map(|at| DeviceSummary::Fixed(at.each_ref().map(Input::from)));
        let increment = self.increment.as_mut().map(Output::from);
        self.gpu.forward(&norm, call, Extras { summary, increment, ..ragged() })?;

        let Some(dy) = &self.dy else { return Ok(()) };
        let mut call =
            Backward::new(total.as_ref().map_or(x, Resident::input), dy.input(), &self.saved);
        call = branch.into_iter().fold(call, Backward::branch);
        call = self.dtotal.iter().map(Resident::input).fold(call, Backward::dtotal);
        call = dscale.into_iter().fold(call, Backward::dscale);
        call = dshift.into_iter().fold(call, Backward::dshift);
        call = dgate.into_iter().fold(call, Backward::dgate);
        call = dbranch.into_iter().fold(call, Backward::dbranch);
        call = residual.into_iter().fold(call, Backward::residual);
        call = dx.into_iter().fold(call, Backward::dx);
        call = dresidual.into_iter().fold(call, Backward::dresidual);
        call = dweight.into_iter().fold(call, Backward::dweight);
        call = dbias.into_iter().fold(call, Backward::dbias);
        call = dslopes.into_iter().fold(call, Backward::dslopes);
        self.gpu.backward(&norm, call, ragged())
    }

    /// Waits for the passes, and fills `outputs`.
    pub fn fetch(&self, outputs: &mut Outputs) -> Result<()> {
        for (resident, quantity) in self.outputs.iter().zip(Quantity::ALL) {
            if let Some((resident, tensor)) = resident.as_ref().zip(outputs.get_mut(quantity)) {
                resident.fetch(self.gpu, tensor)?;
            }
        }
        if let Some((increment, table)) = self.increment.as_ref().zip(outputs.increment.as_mut()) {
            let columns = table.size()[1];
            for (index, value) in self.gpu.download::<f64>(increment)?.into_iter().enumerate() {
                table.set(index / columns, index % columns, value);
            }
        }
        Ok(())
    }
}

/// Finds a GPU's noise draws: where `xh` is 0 the output is the shift, and where it is 1, the shift
/// plus the gain.
fn probe_noise(gpu: &Gpu, case: &Case, draws: &mut Tensor) -> Result<()> {
    let channels = draws.size()[1];
    let dtype = if case.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let mut host =
        Tensor::from_values(dtype, &[vec![0.0; channels], vec![1.0; channels]].concat())?;
    let (mut xh, constants) = (Resident::of(gpu, &host)?, Resident::of(gpu, &host)?);
    let (first, middle) = (constants.span.start, constants.span.start + channels);
    let [zeros, ones] =
        [first, middle].map(|start| constants.buffer.slice(start..start + channels));
    let probe = Norm::sparse(2, channels)?.eps(0.0).noise(case.noise, case.seed);
    gpu.forward(&probe, Forward::in_place(xh.output()).given(zeros?, ones?), Extras::default())?;
    xh.fetch(gpu, &mut host)?;
    for at in 0..channels {
        draws.set(0, at, host.get(0, at));
        draws.set(1, at, host.get(0, channels + at) - host.get(0, at));
    }
    Ok(())
}

impl Backend for Gpu<'_> {
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> Result<()> {
        outputs.noise.iter_mut().try_for_each(|draws| probe_noise(self, case, draws))?;
        let mut call = GpuCall::new(self, case, inputs, outputs)?;
        call.run()?;
        call.fetch(outputs)
    }
}

/// A GPU that runs each case twice, to see the same bits, and then as other devices would cut it
/// up: in the fewest units, in the most, and in several bindings. All must meet the bounds.
pub struct EverySchedule<'a, 'b>(pub &'a mut Gpu<'b>);

impl EverySchedule<'_, '_> {
    /// Larger cases reach the split schedules as they are, and take long to judge.
    const MOST_ELEMENTS: usize = 1_000_000;

    fn compare(
        &mut self,
        case: &Case,
        inputs: &Inputs,
        first: &Outputs,
    ) -> std::result::Result<(), Failure> {
        if run(self.0, case, inputs)? != *first {
            return Err(Failure::Wrong("a second run gave other bits".into()));
        }
        let (own, bytes) = (testing::limits(self.0), case.elements() * case.dtype.size());
        let row_bytes = case.slot_dim.map_or(0, |_| case.shape[1] * case.dtype.size());
        let others = [
            Limits { processors: 1, ..own },
            Limits { processors: 1 << 12, launch_bytes: 0, ..own },
            Limits { binding_bytes: (bytes / 3).max(row_bytes), ..own },
        ];
        for limits in others.into_iter().filter(|_| case.elements() <= Self::MOST_ELEMENTS) {
            testing::set_limits(self.0, limits);
            let outputs = run(self.0, case, inputs);
            testing::set_limits(self.0, own);
            let judged = outputs.and_then(|outputs| judge(case, inputs, &outputs));
            judged.map_err(|failure| Failure::Wrong(format!("with {limits:?}, {failure}")))?;
        }
        Ok(())
    }
}

impl Backend for EverySchedule<'_, '_> {
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> Result<()> {
        self.0.run(case, inputs, outputs)?;
        self.compare(case, inputs, outputs).map_err(|failure| Error::Device(failure.to_string()))
    }
}
