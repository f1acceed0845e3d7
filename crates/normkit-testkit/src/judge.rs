//! Holds a back end's outputs to the error bounds.

use normkit::DType;

use crate::reference::{Expected, evaluate};
use crate::{Backend, Case, Inputs, Outputs, Quantity};

/// Why a case failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// The back end refused a sound call, or there was no memory for it.
    #[error(transparent)]
    Refused(#[from] normkit::Error),
    /// A result is wrong.
    #[error("{0}")]
    Wrong(String),
}

/// The relative bound on arithmetic for data of this type.
pub fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e-12 } else { 1e-5 }
}

/// The bits after a type's binary point, and its largest exponent.
fn format(dtype: DType) -> (i32, i32) {
    match dtype {
        DType::F64 => (52, 1023),
        DType::F32 => (23, 127),
        DType::F16 => (10, 15),
        DType::BF16 => (7, 127),
    }
}

/// The distance between the values of a type around `value`.
pub fn unit_in_last_place(dtype: DType, value: f64) -> f64 {
    let (bits, top) = format(dtype);
    libm::scalbn(1.0, libm::ilogb(value).clamp(1 - top, top) - bits)
}

/// A type's largest finite value.
pub(crate) fn largest(dtype: DType) -> f64 {
    let (bits, top) = format(dtype);
    libm::scalbn(2.0 - libm::scalbn(1.0, -bits), top)
}

/// Runs a case on these inputs.
pub fn run(backend: &mut impl Backend, case: &Case, inputs: &Inputs) -> Result<Outputs, Failure> {
    let mut outputs = Outputs::blank(case, inputs)?;
    backend.run(case, inputs, &mut outputs)?;
    Ok(outputs)
}

/// Makes a case's inputs, runs it and [judges](judge) the outputs, which it returns.
pub fn check(backend: &mut impl Backend, case: &Case) -> Result<Outputs, Failure> {
    let inputs = Inputs::of(case)?;
    let outputs = run(backend, case, &inputs)?;
    judge(case, &inputs, &outputs)?;
    Ok(outputs)
}

/// Compares every output value with the reference, and checks that nothing else was written.
pub fn judge(case: &Case, inputs: &Inputs, outputs: &Outputs) -> Result<(), Failure> {
    let mut misses = [(0usize, None); Quantity::ALL.len()];
    evaluate(case, inputs, outputs, |quantity: Quantity, [row, column]: [usize; 2], expected| {
        let Some(tensor) = outputs.get(quantity) else { return };
        let found = tensor.get(row, column);
        if !accepts(expected, found, case.dtype, tensor.dtype()) {
            let (count, first) = &mut misses[quantity as usize];
            *count += 1;
            first.get_or_insert(([row, column], found, expected));
        }
    });

    let mut faults = Vec::new();
    for (quantity, (count, first)) in Quantity::ALL.into_iter().zip(misses) {
        let Some(tensor) = outputs.get(quantity) else { continue };
        let [rows, width] = tensor.size();
        if let Some((place, found, Expected { value, bound, .. })) = first {
            faults.push(format!(
                "{quantity:?}{place:?} is {found:e}, not {value:e} within {bound:.1e} \
                 ({count} of {rows} x {width} are wrong)"
            ));
        }
        if !tensor.guards_are_intact() {
            faults.push(format!("{quantity:?} was written outside its rows"));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(Failure::Wrong(faults.join("; "))) }
}

#[inline]
fn accepts(expected: Expected, found: f64, data: DType, stored: DType) -> bool {
    let close = (found - expected.value).abs() <= expected.bound && found.is_finite();
    close || accepts_as_stored(expected, found, data, stored)
}

fn accepts_as_stored(expected: Expected, found: f64, data: DType, stored: DType) -> bool {
    let Expected { value, bound, instead } = expected;
    let is = |other: f64| found == other || (found.is_nan() && other.is_nan());
    if is(value) || instead.is_some_and(is) {
        return true;
    }
    if found.is_infinite() {
        return value * found.signum() + bound > largest(stored);
    }
    // A type narrower than the arithmetic adds its rounding; any other only its underflow.
    let narrow = stored.size() < data.size().max(4);
    (found - value).abs()
        <= bound + unit_in_last_place(stored, if narrow { value.abs() + bound } else { 0.0 })
}
