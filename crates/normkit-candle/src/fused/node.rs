//! The backward pass, as a custom operation.

use std::sync::Mutex;

use candle_core::{
    Context, CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    bail,
};
use normkit::{Activation, Operand, Saved};

use super::pass::{self, Direction, in_own_order};
use super::storage::{Buffer, Written};
use crate::call::Named;
use crate::derivatives;
use crate::error::IntoCandle;

/// A custom operation has three arguments.
const ARGUMENTS: usize = 3;

struct Node {
    /// The output, until candle asks for it.
    y: Mutex<Option<Written>>,
    saved: Saved,
    /// What the backward pass reads, x first.
    inputs: Named<Tensor>,
    /// The inputs whose gradients are wanted, the largest first, each with its gradient's name.
    wanted: Named<Operand>,
}

fn find<T>(all: &[(Operand, T)], operand: Operand) -> Option<&T> {
    all.iter().find(|(at, _)| *at == operand).map(|(_, value)| value)
}

/// Makes `y` a function of the inputs that track gradients, of which there is at least one.
pub fn attach(
    y: Written,
    saved: Saved,
    inputs: &[(Operand, &Tensor)],
    offsets: Option<Tensor>,
) -> Result<Tensor> {
    let tracks =
        |&(input, _): &(Operand, Operand)| find(inputs, input).is_some_and(|at| at.track_op());
    let mut wanted: Named<_> = Operand::GRADIENTS.into_iter().filter(tracks).collect();
    wanted.sort_by_key(|&(input, _)| (!input.is_like_x(), !input.follows_x()));
    let sources = wanted.iter().filter_map(|&(input, _)| find(inputs, input));
    let [first, second, third] = arguments(sources.map(|&source| source.clone()).collect())?;
    let first = first.context("a norm with no source has no gradient")?;
    // A spare argument repeats the first and gets no gradient.
    let [second, third] = [&second, &third].map(|argument| argument.as_ref().unwrap_or(&first));

    let activation = saved.plan().candle()?.spec().activation;
    let needs_residual = activation.backward_needs_residual();
    let read = inputs.iter().filter(|(operand, _)| needs_residual || *operand != Operand::Residual);
    // The input of the activation or the scale is made again, and an optimiser may step before that.
    let is_remade = activation != Activation::Identity || find(inputs, Operand::Scale).is_some();
    let kept = |&(operand, tensor): &(Operand, &Tensor)| {
        // A view does not show that it is a variable's, so all that is small is copied.
        let is_small =
            tensor.elem_count() < inputs[0].1.elem_count() || tensor.stride().contains(&0);
        let may_step =
            !operand.follows_x() || (!operand.is_like_x() && (tensor.is_variable() || is_small));
        let copies = is_remade && may_step && operand != Operand::Mask;
        Ok((operand, if copies { tensor.detach().force_contiguous()? } else { tensor.clone() }))
    };
    let offsets = offsets.map(|offsets| Ok((Operand::Offsets, offsets)));
    let inputs = read.map(kept).chain(offsets).collect::<Result<_>>()?;
    first.apply_op3(second, third, Node { y: Mutex::new(Some(y)), saved, inputs, wanted })
}

/// The sources, or their gradients, as arguments. If there are too many, the last are joined.
fn arguments(mut sources: Vec<Tensor>) -> Result<[Option<Tensor>; ARGUMENTS]> {
    if sources.len() > ARGUMENTS {
        let rest = sources.split_off(ARGUMENTS - 1);
        let is_double = rest.iter().any(|source| source.dtype() == DType::F64);
        let flat = |source: &Tensor| {
            source.flatten_all()?.to_dtype(if is_double { DType::F64 } else { DType::F32 })
        };
        sources.push(Tensor::cat(&rest.iter().map(flat).collect::<Result<Vec<_>>>()?, 0)?);
    }
    let mut all = sources.into_iter();
    Ok(std::array::from_fn(|_| all.next()))
}

const ELSEWHERE: &str = "a norm's output is on another device than its input";

impl Node {
    fn output(&self) -> Result<Written> {
        self.y.lock().ok().and_then(|mut y| y.take()).context("a norm's node runs only once")
    }

    fn gradients(&self, dy: &Tensor) -> Result<Vec<Tensor>> {
        let Self { saved, inputs, wanted, .. } = self;
        let (plan, x) = (saved.plan().candle()?, &inputs[0].1);
        let dy = in_own_order(plan, dy.detach())?;
        let model = |input| find(inputs, input).unwrap_or(x);
        let is_dy = |gradient| gradient == Operand::Dresidual && saved.dresidual_is_dy();
        let mut outputs = Named::new();
        for &(input, gradient) in wanted.iter().filter(|&&(_, gradient)| !is_dy(gradient)) {
            outputs.push((gradient, Buffer::like(plan, gradient, model(input))?));
        }
        let read =
            inputs.iter().map(|(operand, tensor)| (*operand, tensor)).chain([(Operand::Dy, &dy)]);
        pass::run(plan, x.device(), read, &mut outputs, Direction::Backward(saved))?.candle()?;

        // SAFETY: each was an output of the pass, which succeeded.
        let mut written = outputs.into_iter().map(|(_, buffer)| unsafe { buffer.written() }.into());
        let gradient = |&(input, gradient): &(Operand, Operand)| {
            if is_dy(gradient) {
                return Ok(dy.clone());
            }
            let found: Tensor = written.next().expect("one for each of the others");
            let found = if gradient.follows_x() { in_own_order(plan, found)? } else { found };
            (model(input).rank()..found.rank()).try_fold(found, |found, _| found.squeeze(0))
        };
        wanted.iter().map(gradient).collect()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "normkit"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Written(Storage::Cpu(storage), shape) = self.output()? else { bail!("{ELSEWHERE}") };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Written(Storage::Cuda(storage), shape) = self.output()? else { bail!("{ELSEWHERE}") };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if derivatives::are_kept(true) && dy.elem_count() > 0 {
            bail!("{}: set it before a norm's forward pass, not after", derivatives::SWITCH);
        }
        arguments(self.gradients(dy)?).map(Into::into)
    }
}
