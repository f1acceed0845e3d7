//! The C interface: a [`NormkitSpec`] and named DLPack tensors become the core's one description of
//! a call. It checks only what C can get wrong and Rust cannot.

mod spec;
mod status;
mod tensor;
mod threads;

use std::ffi::c_char;

use normkit::{Engine, Error, Operand, Operands, Plan, Saved};

pub use spec::{NormkitKind, NormkitSpec, NormkitUpdate, normkit_spec};
pub use status::{NormkitStatus, normkit_error};
pub use tensor::DLTensor;
pub use threads::NormkitThreads;

use status::{guard, required};
use tensor::Tensors;

/// Scratch memory and threads. It runs one call at a time.
pub struct NormkitEngine(Engine);

/// What a forward pass leaves for its backward pass. It refers to no tensor.
pub struct NormkitSaved(Saved);

/// A tensor and its part in a call.
#[repr(C)]
pub struct NormkitOperand {
    /// Such as "x", "weight" or "y".
    pub name: *const c_char,
    /// If it is null, the operand is absent.
    pub tensor: *const DLTensor,
}

/// Makes an engine. Without `threads`, it runs on the calling thread.
///
/// # Safety
///
/// The pool must outlive the engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn normkit_engine_new(
    threads: Option<&NormkitThreads>,
) -> Box<NormkitEngine> {
    let threads = threads.copied().unwrap_or_default();
    Box::new(NormkitEngine(Engine::new().with_executor(threads)))
}

/// Frees an engine, unless it is null.
#[unsafe(no_mangle)]
pub extern "C" fn normkit_engine_free(engine: Option<Box<NormkitEngine>>) {
    drop(engine);
}

/// Makes an empty record, which any number of forward passes can fill in turn.
#[unsafe(no_mangle)]
pub extern "C" fn normkit_saved_new() -> Box<NormkitSaved> {
    Box::new(NormkitSaved(Saved::new()))
}

/// Frees a record, unless it is null.
#[unsafe(no_mangle)]
pub extern "C" fn normkit_saved_free(saved: Option<Box<NormkitSaved>>) {
    drop(saved);
}

/// Runs a forward pass, and fills `saved` unless that is null.
///
/// # Safety
///
/// `operands` has `count` entries. Their tensors describe valid memory that nothing else uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn normkit_forward(
    engine: Option<&mut NormkitEngine>,
    spec: Option<&NormkitSpec>,
    operands: *const NormkitOperand,
    count: usize,
    saved: Option<&mut NormkitSaved>,
) -> NormkitStatus {
    guard(|| {
        // SAFETY: the caller's promise.
        let ((spec, update), tensors) =
            unsafe { (required("spec", spec)?.read()?, Tensors::read(operands, count)?) };
        let x = tensors.get(Operand::X).ok_or_else(|| Error::invalid("x", "a tensor", "none"))?;
        let plan = Plan::new(spec, &x.shape, &x.strides)?;
        let mut operands = Operands::new(&plan);
        operands.update = update;
        tensors.bind(&mut operands)?;
        operands.forward(&mut required("engine", engine)?.0, saved.map(|saved| &mut saved.0))
    })
}

/// Runs the backward pass of the forward pass that filled `saved`, for the gradients named.
///
/// # Safety
///
/// As for `normkit_forward`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn normkit_backward(
    engine: Option<&mut NormkitEngine>,
    saved: Option<&NormkitSaved>,
    operands: *const NormkitOperand,
    count: usize,
) -> NormkitStatus {
    guard(|| {
        // SAFETY: the caller's promise.
        let (tensors, saved) =
            (unsafe { Tensors::read(operands, count) }?, &required("saved", saved)?.0);
        let mut operands = Operands::new(saved.plan()?);
        tensors.bind(&mut operands)?;
        operands.backward(&mut required("engine", engine)?.0, saved)
    })
}
