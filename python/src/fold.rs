//! Folding a trained BatchNorm, into arrays that the package has just made.

use normkit::{Folding, WeightLayout};

use crate::array::{Host, Object};
use crate::buffer::{Buffer, Target};
use crate::error::{Result, bad_value};

fn read<'py>(
    host: &impl Host<'py>,
    name: &'static str,
    array: &Object<'py>,
) -> Result<Buffer<'py>> {
    Buffer::floats(host, name, array)?.ok_or_else(|| bad_value(name, "an array", "None"))
}

fn own<'py>(host: &impl Host<'py>, name: &'static str, array: &Object<'py>) -> Result<Target<'py>> {
    Target::vector(host, host.read(name, array)?, |_| false)
}

pub fn scale_and_offset<'py>(
    host: &impl Host<'py>,
    [mean, variance, weight, bias]: &[Object<'py>; 4],
    eps: f64,
    [scale, offset]: &[Object<'py>; 2],
) -> Result<()> {
    let (mean, variance) =
        (read(host, "running_mean", mean)?, read(host, "running_var", variance)?);
    let (weight, bias) =
        (Buffer::floats(host, "weight", weight)?, Buffer::floats(host, "bias", bias)?);
    let mut folding = Folding::new(mean.input()?, variance.input()?, eps);
    if let Some(weight) = &weight {
        folding = folding.weight(weight.input()?);
    }
    if let Some(bias) = &bias {
        folding = folding.bias(bias.input()?);
    }
    let (mut scale, mut offset) = (own(host, "scale", scale)?, own(host, "offset", offset)?);
    folding.write(scale.output()?, offset.output()?)?;
    scale.finish(host).and(offset.finish(host)).map(drop)
}

pub fn into_weights<'py>(
    host: &impl Host<'py>,
    [scale, offset]: &[Object<'py>; 2],
    [weight, bias]: &[Object<'py>; 2],
    layout: &str,
    groups: usize,
) -> Result<()> {
    let layout = match layout {
        "output_first" => WeightLayout::OutputFirst,
        "output_last" => WeightLayout::OutputLast,
        "transposed" => WeightLayout::Transposed { groups },
        other => return Err(bad_value("layout", "output_first, output_last or transposed", other)),
    };
    let (scale, offset) = (read(host, "scale", scale)?, read(host, "offset", offset)?);
    let (mut weight, mut bias) = (own(host, "weight", weight)?, own(host, "bias", bias)?);
    let (scale, offset, shape) =
        (scale.input()?, offset.input()?, weight.buffer.array.shape.clone());
    normkit::fold_into_weights(scale, offset, weight.output()?, &shape, layout, bias.output()?)?;
    weight.finish(host).and(bias.finish(host)).map(drop)
}
