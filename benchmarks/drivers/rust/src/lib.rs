//! The benchmark suite loads this library, so that Rust takes turns with its peers on the same data.

mod copy;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::slice;
use std::time::Instant;

use normkit::{
    Activation, Backward, DType, Engine, Folding, Forward, Input, Layout, Norm, Output, Preset,
    Rayon, Result, Saved, Summary,
};

/// `Call` of benchmarks/engines/native.py. A buffer that the case lacks is null.
#[repr(C)]
pub struct Call {
    norm: *const c_char,
    activation: *const c_char,
    dtype: *const c_char,
    parameter_dtype: *const c_char,
    rank: usize,
    shape: [usize; 5],
    channels: usize,
    channels_last: usize,
    training: usize,
    groups: usize,
    slot_dim: usize,
    samples: usize,
    threads: usize,
    eps: f64,
    leak: f64,
    x: *mut u8,
    dy: *mut u8,
    residual: *mut u8,
    weight: *mut u8,
    bias: *mut u8,
    mean: *mut u8,
    variance: *mut u8,
    summary: *mut f64,
    mask: *const bool,
    offsets: *const usize,
    y: *mut u8,
    dx: *mut u8,
    dresidual: *mut u8,
    dweight: *mut u8,
    dbias: *mut u8,
    over_channels: usize,
    branch: *mut u8,
    dtotal: *mut u8,
    /// The scale, the shift and the gate, as `[samples, 1, channels]`.
    modulations: [*mut u8; 3],
    total: *mut u8,
    dbranch: *mut u8,
    dmodulations: [*mut u8; 3],
}

/// What a runtime would keep between calls.
#[derive(Default)]
struct Kept {
    engine: Engine,
    saved: Saved,
    increment: Summary,
}

thread_local!(static KEPT: RefCell<Kept> = RefCell::default());

/// Makes `calls` calls and returns the seconds that they took, or gives `fail` the reason why not.
///
/// # Safety
///
/// Every pointer in `call` must be null or lead to what its sizes and types describe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn time_calls(
    call: &Call,
    calls: usize,
    fail: extern "C" fn(*const c_char),
) -> f64 {
    // SAFETY: the caller's promise is passed on.
    KEPT.with_borrow_mut(|kept| unsafe { time(call, calls, kept) }).unwrap_or_else(|error| {
        fail(CString::new(error.to_string()).unwrap_or_default().as_ptr());
        f64::NAN
    })
}

/// Equally long buffers of one type. Whoever makes one promises that its pointers are such buffers.
#[derive(Clone, Copy)]
struct Buffers(usize, DType);

impl Buffers {
    fn input<'a>(self, start: *mut u8) -> Input<'a> {
        // SAFETY: see the type.
        unsafe { Input::from_raw_parts(start, self.0, self.1) }
    }

    fn output<'a>(self, start: *mut u8) -> Output<'a> {
        // SAFETY: see the type.
        unsafe { Output::from_raw_parts(start, self.0, self.1) }
    }
}

/// Applies `set` if the case has the buffer.
fn with<T>(value: T, buffer: *mut u8, set: impl FnOnce(T, *mut u8) -> T) -> T {
    if buffer.is_null() { value } else { set(value, buffer) }
}

unsafe fn time(call: &Call, calls: usize, kept: &mut Kept) -> Result<f64> {
    let [name, activation, dtype, parameter_dtype] =
        [call.norm, call.activation, call.dtype, call.parameter_dtype]
            // SAFETY: the four are C strings.
            .map(|text| unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default());
    let shape = &call.shape[..call.rank];
    let tensors = Buffers(shape.iter().product(), dtype.parse()?);
    let vectors = Buffers(call.channels, parameter_dtype.parse()?);
    let layout = if call.channels_last == 1 { Layout::ChannelsLast } else { Layout::ChannelsFirst };
    let training = call.training == 1;

    let (mut scale, mut offset) = (vec![0.0f32; call.channels], vec![0.0f32; call.channels]);
    let mut norm = match name {
        "folded" => {
            Folding::new(vectors.input(call.mean), vectors.input(call.variance), call.eps)
                .weight(vectors.input(call.weight))
                .bias(vectors.input(call.bias))
                .write(&mut scale, &mut offset)?;
            Norm::folded(shape, layout, &scale, &offset)?
        }
        "data" if call.slot_dim > 0 => Norm::data(shape, layout)?.slots(call.slot_dim)?,
        "data" => Norm::data(shape, layout)?,
        _ => {
            let norm = match name {
                "sparse" => Norm::sparse(shape[0], shape[1]),
                "group" => Norm::group(shape, layout, call.groups),
                "instance" => Norm::instance(shape, layout),
                _ if call.over_channels == 1 => {
                    Norm::channel(shape, layout).map(|norm| norm.remove_mean(name == "layer"))
                }
                "layer" => Norm::layer(shape, 1),
                "rms" => Norm::rms(shape, 1),
                _ => Norm::batch(shape, layout),
            }?;
            let norm =
                with(norm.eps(call.eps), call.weight, |norm, at| norm.weight(vectors.input(at)));
            with(norm, call.bias, |norm, bias| norm.bias(vectors.input(bias)))
        }
    };
    norm = norm.activation(match activation.parse()? {
        Activation::LeakyRelu(_) => Activation::LeakyRelu(call.leak),
        other => other,
    });
    let rows = Buffers(shape[0] * call.channels, tensors.1);
    for (set, values) in [Norm::scale, Norm::shift, Norm::gate].into_iter().zip(call.modulations) {
        if !values.is_null() {
            norm = set(norm, rows.input(values), &[shape[0], 1, call.channels])?;
        }
    }
    if !call.mask.is_null() {
        let mut mask_shape = shape.to_vec();
        mask_shape[if call.channels_last == 1 { call.rank - 1 } else { 1 }] = 1;
        // SAFETY: a mask has a value for each position.
        let mask = unsafe { slice::from_raw_parts(call.mask, tensors.0 / call.channels) };
        norm = norm.mask(mask, &mask_shape)?;
    }
    if !call.offsets.is_null() {
        // SAFETY: offsets have one value more than there are samples.
        norm = norm.offsets(unsafe { slice::from_raw_parts(call.offsets, call.samples + 1) })?;
    }
    // SAFETY: every case has a summary of three rows, which nothing else touches.
    let [batch_size, batch_sum, batch_square_sum] = [0, 1, 2].map(|row| unsafe {
        slice::from_raw_parts_mut(call.summary.add(row * call.channels), call.channels)
    });
    let mut summary = Summary { batch_size, batch_sum, batch_square_sum };

    let Kept { engine, saved, increment } = kept;
    *engine = std::mem::take(engine).with_executor(Rayon { max_threads: Some(call.threads) });
    let (is_batch, is_data) = (matches!(name, "batch" | "sparse"), name == "data");
    let Preset { momentum, running_variance: estimator, .. } = Preset::PYTORCH;
    let start = Instant::now();
    for _ in 0..calls {
        let mut forward = Forward::new(tensors.input(call.x), tensors.output(call.y));
        forward = with(forward, call.residual, |pass, start| pass.residual(tensors.input(start)));
        forward = with(forward, call.branch, |pass, branch| {
            pass.add(tensors.input(branch), tensors.output(call.total))
        });
        if is_data {
            forward = forward.summary(&summary);
        }
        if !training {
            if is_batch {
                forward = forward.given(vectors.input(call.mean), vectors.input(call.variance));
            }
            norm.forward(engine, forward)?;
            continue;
        }
        if is_batch {
            let (mean, variance) = (vectors.output(call.mean), vectors.output(call.variance));
            forward = forward.track(mean, variance, momentum, estimator);
        } else if is_data {
            forward = forward.increment(increment);
        }
        norm.forward(engine, forward.save(saved))?;
        if is_data {
            summary.absorb(increment, Summary::DECAY)?;
        }

        let x = if call.total.is_null() { call.x } else { call.total };
        let mut backward = Backward::new(tensors.input(x), tensors.input(call.dy), saved);
        backward = backward.dx(tensors.output(call.dx));
        backward = with(backward, call.residual, |pass, residual| {
            pass.residual(tensors.input(residual)).dresidual(tensors.output(call.dresidual))
        });
        backward = with(backward, call.dweight, |pass, start| pass.dweight(vectors.output(start)));
        backward = with(backward, call.dbias, |pass, start| pass.dbias(vectors.output(start)));
        backward = with(backward, call.branch, |pass, branch| {
            pass.branch(tensors.input(branch)).dtotal(tensors.input(call.dtotal))
        });
        backward = with(backward, call.dbranch, |pass, start| pass.dbranch(tensors.output(start)));
        let setters = [Backward::dscale, Backward::dshift, Backward::dgate];
        for (set, gradient) in setters.into_iter().zip(call.dmodulations) {
            backward = with(backward, gradient, |pass, start| set(pass, rows.output(start)));
        }
        norm.backward(engine, backward)?;
    }
    Ok(start.elapsed().as_secs_f64())
}
