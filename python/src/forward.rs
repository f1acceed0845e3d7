//! The forward pass.

use normkit::{Forward, Saved};

use crate::array::{Host, Object};
use crate::buffer::{Buffer, Target};
use crate::call::{Call, Field};
use crate::error::Result;
use crate::plan::{Parameters, Plan, Record};
use crate::state::State;

/// Returns the output and, with `save`, what a backward pass needs.
pub fn forward<'py, H: Host<'py>>(
    host: &H,
    call: &Call<'_, 'py>,
    save: bool,
) -> Result<(Object<'py>, Option<Record>)> {
    let x = host.read("x", &call.get(Field::X))?;
    let (plan, elements) = (Plan::read(host, call, &x)?, x.len());
    let form = &plan.form;
    let parameters = Parameters::read(host, &plan, call)?;
    let norm = plan.norm(&parameters)?;
    let residual = host.read_optional("residual", &call.get(Field::Residual))?;
    let residual = residual.map(|array| Buffer::tensor(host, array, form)).transpose()?;
    let x = Buffer::tensor(host, x, form)?;

    let is_operand = |buffer: &Buffer<'py>| {
        parameters.overlap(buffer) || residual.iter().any(|residual| residual.overlaps(buffer))
    };
    let is_input = |buffer: &Buffer<'py>| x.overlaps(buffer) || is_operand(buffer);
    let mut state = State::read(host, call, plan.kind, &is_input)?;
    let mut y = Target::like(host, &call.get(Field::Out), &x.array, form, |out| {
        (x.overlaps(out) && !x.is_same_memory(out)) || is_operand(out) || state.overlaps(out)
    })?;

    let mut saved = save.then(Saved::new);
    let mut pass = if x.is_same_memory(&y.buffer) {
        Forward::in_place(y.output()?)
    } else {
        Forward::new(x.input()?, y.output()?)
    };
    if let Some(residual) = &residual {
        pass = pass.residual(residual.input()?);
    }
    if let Some(saved) = &mut saved {
        pass = pass.save(saved);
    }
    let (mut extras, exchange) = (plan.extras(), plan.exchange.as_ref());
    let pass = state.join(pass, &mut extras)?;
    let shared = host.forward(&x.array, &norm, pass, extras, exchange)?;
    let empty = shared.map_or_else(|| elements == 0 || plan.masks_all(), |values| values == 0);

    state.finish(host, empty)?;
    drop(norm);
    Ok((y.finish(host)?, saved.map(|saved| Record { plan, saved })))
}
