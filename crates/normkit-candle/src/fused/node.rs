//! The backward pass, as a custom operation.

use std::borrow::Cow;
use std::sync::Mutex;

use candle_core::{
    Context, CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    bail,
};
use normkit::{Activation, Backward, Saved};

use super::on_device;
use super::plan::Plan;
use super::storage::{Buffer, Readable, Written};

/// One for each of the input, the residual, the weight, the bias and the slopes.
type Sources<T> = [Option<T>; 5];

/// A custom operation has three arguments.
const ARGUMENTS: usize = 3;

struct Node {
    /// The output, until candle asks for it.
    y: Mutex<Option<Written>>,
    plan: Plan<'static>,
    saved: Saved,
    wanted: [bool; 5],
}

/// Makes `y` a function of the sources, of which there is at least one.
pub fn attach(
    y: Written,
    plan: Plan<'static>,
    saved: Saved,
    sources: Sources<&Tensor>,
) -> Result<Tensor> {
    let wanted = sources.map(|source| source.is_some());
    let [first, second, third] = arguments(sources.map(|source| source.cloned()))?;
    let first = first.context("a norm with no source has no gradient")?;
    // A spare argument repeats the first and gets no gradient.
    let [second, third] = [&second, &third].map(|argument| argument.as_ref().unwrap_or(&first));
    first.apply_op3(second, third, Node { y: Mutex::new(Some(y)), plan, saved, wanted })
}

/// The sources, or their gradients, as arguments. If there are too many, the parameters are joined.
fn arguments(sources: Sources<Tensor>) -> Result<[Option<Tensor>; ARGUMENTS]> {
    let mut joined = None;
    if sources.iter().flatten().count() > ARGUMENTS {
        let flat = |vector: &Tensor| match vector.dtype() {
            DType::F64 => vector.flatten_all(),
            _ => vector.flatten_all()?.to_dtype(DType::F32),
        };
        let vectors: Result<Vec<_>> = sources[2..].iter().flatten().map(flat).collect();
        joined = Some(Tensor::cat(&vectors?, 0)?);
    }
    let apart = if joined.is_some() { 2 } else { sources.len() };
    let mut all = sources.into_iter().take(apart).flatten().chain(joined);
    Ok(std::array::from_fn(|_| all.next()))
}

const ELSEWHERE: &str = "a norm's output is on another device than its input";

impl Node {
    fn output(&self) -> Result<Written> {
        self.y.lock().ok().and_then(|mut y| y.take()).context("a norm's node runs only once")
    }

    fn gradients(&self, dy: &Tensor) -> Result<Sources<Tensor>> {
        let Self { plan, saved, wanted, .. } = self;
        let recipe = &*plan.recipe;
        let dy = Readable::new(Cow::Borrowed(dy), plan.order.row_axis())?;
        let residual_gets_dy = wanted[1]
            && recipe.fusion.activation == Activation::Identity
            && plan.mask.is_none()
            && recipe.kind.slot_dim().is_none();

        let ([weight, bias, slopes], x) = (recipe.parameters(), Some(&*plan.x.tensor));
        let models = [x, x.filter(|_| !residual_gets_dy), weight, bias, slopes];
        let mut buffers = Sources::default();
        for ((buffer, model), &wanted) in buffers.iter_mut().zip(models).zip(wanted) {
            *buffer = model.filter(|_| wanted).map(Buffer::like).transpose()?;
        }
        plan.with_norm(|norm| {
            let (x, dy) = (plan.x.lock(), dy.lock());
            let residual = plan.residual.as_ref().map(Readable::lock);
            let mut pass = Backward::new(x.input(), dy.input(), saved);
            if let Some(residual) = &residual {
                pass = pass.residual(residual.input());
            }
            let requests = [
                Backward::dx,
                Backward::dresidual,
                Backward::dweight,
                Backward::dbias,
                Backward::dslopes,
            ];
            for (buffer, request) in buffers.iter_mut().zip(requests) {
                if let Some(buffer) = buffer {
                    pass = request(pass, buffer.output());
                }
            }
            on_device!(backward(plan, norm, pass))
        })?;

        // SAFETY: each was an output of the pass, which succeeded.
        let written = buffers.map(|buffer| buffer.map(|buffer| unsafe { buffer.written() }.into()));
        let [dx, dresidual, dweight, dbias, dslopes] = written;
        let dresidual = if residual_gets_dy { Some(dy.tensor.into_owned()) } else { dresidual };
        let restore = |gradient: Option<_>| gradient.map(|of| plan.order.restore(of)).transpose();
        Ok([restore(dx)?, restore(dresidual)?, dweight, dbias, dslopes])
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
        arguments(self.gradients(dy)?).map(Into::into)
    }
}
