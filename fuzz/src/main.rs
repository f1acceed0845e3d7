//! Calls the safe API with arbitrary shapes, strides, settings and values. Any call may return an
//! error, and none may panic or touch memory that it was not given.

#![no_main]

mod draw;

use libfuzzer_sys::arbitrary::{Error::IncorrectFormat, Result, Unstructured};
use normkit::{
    Backward, DType, Engine, Estimator, Folding, Forward, Layout, Moments, Momentum, Norm, Saved,
    SimdLevel, Summary, WeightLayout,
};

use draw::{Buffer, Draw, MOST_VALUES};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let draw = &mut Draw(Unstructured::new(bytes));
    let levels: Vec<_> = SimdLevel::available().collect();
    let level = *draw.0.choose(&levels).expect("the portable level");
    let engine = &mut Engine::new().with_level(level).expect("an available level");
    // Later calls meet the scratch and the record that earlier ones left.
    let saved = &mut Saved::new();
    for _ in 0..2 {
        let _ = passes(draw, engine, saved);
    }
    let _ = folding(draw);
});

fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

fn accepted<T>(outcome: normkit::Result<T>) -> Result<T> {
    outcome.map_err(|_| IncorrectFormat)
}

fn passes(draw: &mut Draw, engine: &mut Engine, saved: &mut Saved) -> Result<()> {
    let (shape, dtype, kind) = (draw.shape()?, draw.dtype()?, draw.0.int_in_range(0..=5)?);
    let layout = *draw.0.choose(&[Layout::ChannelsFirst, Layout::ChannelsLast])?;
    let (size, rank) = (draw.size()?, shape.len());
    let axis = if layout == Layout::ChannelsFirst { 1 } else { rank.saturating_sub(1) };
    let channels = shape.get(axis).copied().unwrap_or(0);
    let [scale, offset] = [draw.vector(channels)?, draw.vector(channels)?];
    let mut norm = accepted(match kind {
        0 => Norm::batch(&shape, layout),
        1 => Norm::group(&shape, layout, size),
        2 => Norm::instance(&shape, layout),
        3 => Norm::layer(&shape, size),
        4 => Norm::folded(&shape, layout, scale.input(), offset.input()),
        _ if draw.coin()? => Norm::data(&shape, layout).and_then(|norm| norm.slots(size)),
        _ => Norm::data(&shape, layout),
    })?;
    let (rows, row) = shape.split_at(if kind == 3 { rank - size } else { axis });
    let (matrix, count) = ([product(rows), product(row)], norm.parameter_count());

    let parameter = |draw: &mut Draw| draw.maybe(|draw| draw.vector(count));
    let [weight, bias, slopes] = [parameter(draw)?, parameter(draw)?, parameter(draw)?];
    norm = weight.iter().map(Buffer::input).fold(norm, Norm::weight);
    norm = bias.iter().map(Buffer::input).fold(norm, Norm::bias);
    norm = slopes.iter().map(Buffer::input).fold(norm, Norm::prelu);
    norm = norm.activation(draw.activation()?).eps(draw.number(1e-5)?).noise(draw.number(0.0)?, 7);
    norm = norm.remove_mean(!draw.coin()?).unbiased(draw.coin()?).strided_groups(draw.coin()?);
    let (live, mut offsets): (Vec<bool>, Vec<usize>);
    if draw.coin()? {
        let kept = |(at, &size)| if at == axis || draw.coin()? { Ok(1) } else { draw.about(size) };
        let sizes: Vec<_> = shape.iter().enumerate().map(kept).collect::<Result<_>>()?;
        let (len, period, run) = (draw.about(product(&sizes))?, draw.size()?, draw.size()?);
        live = (0..len.min(MOST_VALUES)).map(|at| at % period.max(1) < run).collect();
        norm = accepted(norm.mask(&live, &sizes))?;
    }
    if draw.coin()? {
        offsets = draw.shape()?.iter().map(|&cut| cut.min(matrix[0])).collect();
        offsets.sort_unstable();
        offsets = [&[draw.about(0)?][..], &offsets, &[draw.about(matrix[0])?]].concat();
        norm = accepted(norm.offsets(&offsets))?;
    }
    // Between these counts, an empty tensor's statistics could really be allocated.
    if (MOST_VALUES / 8..1 << 50).contains(&norm.statistic_count().max(count)) {
        return Ok(());
    }
    let _ = norm.costs(dtype, true);
    let _ = forward(draw, &norm, engine, saved, matrix, dtype);
    backward(draw, &norm, engine, saved, matrix, dtype)
}

fn forward(
    draw: &mut Draw,
    norm: &Norm,
    engine: &mut Engine,
    saved: &mut Saved,
    matrix: [usize; 2],
    dtype: DType,
) -> Result<()> {
    let count = norm.parameter_count();
    let (x, mut y) = (draw.tensor(matrix, dtype)?, draw.tensor(matrix, dtype)?);
    let residual = draw.maybe(|draw| draw.tensor(matrix, dtype))?;
    let (mut mean, mut variance) = (draw.vector(count)?, draw.vector(count)?);
    let (summary, mut increment, mut moments);
    let mut call = match draw.coin()? {
        true => Forward::in_place(y.output()),
        false => Forward::new(x.input(), y.output()),
    };
    call = residual.iter().map(Buffer::input).fold(call, Forward::residual);
    call = match draw.0.int_in_range(0..=4)? {
        0 => call,
        1 => call.given(mean.input(), variance.input()),
        2 => {
            let momentum = Momentum::New(draw.number(0.1)?);
            call.track(mean.output(), variance.output(), momentum, Estimator::Unbiased)
        }
        3 => {
            let [batch_size, batch_sum, batch_square_sum] =
                [draw.values(count)?, draw.values(count)?, draw.values(count)?];
            summary = Summary { batch_size, batch_sum, batch_square_sum };
            increment = Summary::default();
            call.summary(&summary).increment(&mut increment)
        }
        _ => {
            let len = draw.about(norm.statistic_count())?.min(MOST_VALUES / 8);
            moments =
                vec![Moments::new(draw.number(3.0)?, draw.number(1.0)?, draw.number(2.0)?); len];
            if draw.coin()? {
                accepted(norm.statistics(engine, x.input(), &mut moments))?;
            }
            call.measured(&moments)
        }
    };
    accepted(norm.forward(engine, if draw.coin()? { call } else { call.save(saved) }))
}

fn backward(
    draw: &mut Draw,
    norm: &Norm,
    engine: &mut Engine,
    saved: &Saved,
    matrix: [usize; 2],
    dtype: DType,
) -> Result<()> {
    let (x, dy) = (draw.tensor(matrix, dtype)?, draw.tensor(matrix, dtype)?);
    let mut tensor = || draw.maybe(|draw| draw.tensor(matrix, dtype));
    let (residual, dx, dresidual) = (tensor()?, tensor()?, tensor()?);
    let mut vector = || draw.maybe(|draw| draw.vector(norm.parameter_count()));
    let mut gradients = [dx, dresidual, vector()?, vector()?, vector()?];
    let mut call = Backward::new(x.input(), dy.input(), saved);
    call = residual.iter().map(Buffer::input).fold(call, Backward::residual);
    let requests =
        [Backward::dx, Backward::dresidual, Backward::dweight, Backward::dbias, Backward::dslopes];
    for (gradient, request) in gradients.iter_mut().zip(requests) {
        call = gradient.iter_mut().map(Buffer::output).fold(call, request);
    }
    accepted(norm.backward(engine, call))
}

fn folding(draw: &mut Draw) -> Result<()> {
    let (shape, groups, channels) = (draw.shape()?, draw.size()?, draw.size()?);
    let mut vector = || draw.vector(channels);
    let [mean, mut bias, mut scale, mut offset] = [vector()?, vector()?, vector()?, vector()?];
    let folding = Folding::new(mean.input(), mean.input(), draw.number(1e-5)?).bias(bias.input());
    let _ = folding.write(scale.output(), offset.output());
    let _ = normkit::update(bias.output(), mean.input(), draw.number(-0.1)?);
    let layouts =
        [WeightLayout::OutputFirst, WeightLayout::OutputLast, WeightLayout::Transposed { groups }];
    let (layout, mut weight) = (*draw.0.choose(&layouts)?, draw.vector(product(&shape))?);
    let (scale, offset) = (scale.input(), offset.input());
    accepted(normkit::fold_into_weights(
        scale,
        offset,
        weight.output(),
        &shape,
        layout,
        bias.output(),
    ))
}
