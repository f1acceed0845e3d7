//! The backward pass.

use normkit::{Activation, Backward};

use crate::arrangement::Arrangement;
use crate::array::{Host, Object};
use crate::buffer::{Buffer, Target};
use crate::call::{Call, Field};
use crate::collective::Exchange;
use crate::error::Result;
use crate::plan::{Parameters, Record};

/// One value each for x, the weight, the bias, the residual and the slopes.
pub type Each<T> = (T, T, T, T, T);

/// Returns the gradients that are `wanted`. `arrays` holds the first five fields of the forward
/// call, and the gradient of x goes to `out` unless that is `None`.
pub fn backward<'py, H: Host<'py>>(
    host: &H,
    Record { plan, saved }: &Record,
    arrays: &Call<'_, 'py>,
    dy: &Object<'py>,
    wanted: Each<bool>,
    out: &Object<'py>,
    exchange: Option<&Exchange>,
) -> Result<Each<Option<Object<'py>>>> {
    let form = &plan.form;
    let tensor = |array| Buffer::tensor(host, array, form);
    let (given_dy, dy) = (dy, tensor(host.read("dy", dy)?)?);
    let x = tensor(host.read("x", &arrays.get(Field::X))?)?;
    let residual = host.read_optional("residual", &arrays.get(Field::Residual))?;
    let residual = residual.map(tensor).transpose()?;
    let parameters = Parameters::read(host, plan, arrays)?;
    let norm = plan.norm(&parameters)?;

    let is_read = |buffer: &Buffer<'py>| {
        let mut tensors = [&x, &dy].into_iter().chain(&residual);
        parameters.overlap(buffer) || tensors.any(|tensor| tensor.overlaps(buffer))
    };
    let like = |parameter: &Option<Buffer<'py>>, wanted: bool| {
        let array = parameter.as_ref().filter(|_| wanted).map(|buffer| &buffer.array);
        array.map(|like| Target::fresh(host, like, &Arrangement::rows(&like.shape, 0))).transpose()
    };
    let passes_dy_on =
        H::SHARES_GRADIENTS && plan.activation == Activation::Identity && !plan.is_ragged();
    let mut targets = [
        wanted.0.then(|| Target::like(host, out, &x.array, form, is_read)).transpose()?,
        like(&parameters.weight, wanted.1)?,
        like(&parameters.bias, wanted.2)?,
        (wanted.3 && !passes_dy_on).then(|| Target::fresh(host, &x.array, form)).transpose()?,
        like(&parameters.slopes, wanted.4)?,
    ];

    let mut pass = Backward::new(x.input()?, dy.input()?, saved);
    if let Some(residual) = &residual {
        pass = pass.residual(residual.input()?);
    }
    let requests =
        [Backward::dx, Backward::dweight, Backward::dbias, Backward::dresidual, Backward::dslopes];
    for (target, request) in targets.iter_mut().zip(requests) {
        if let Some(target) = target {
            pass = request(pass, target.output()?);
        }
    }
    host.backward(&x.array, &norm, pass, plan.extras(), exchange)?;

    let [dx, dweight, dbias, dresidual, dslopes] =
        targets.map(|target| target.map(|target| target.finish(host)).transpose());
    let dresidual = dresidual?.or_else(|| wanted.3.then(|| given_dy.clone()));
    Ok((dx?, dweight?, dbias?, dresidual, dslopes?))
}
