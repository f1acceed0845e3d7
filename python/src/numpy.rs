//! NumPy arrays, on rayon's threads.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use normkit::backend::Stored;
use normkit::{
    DType, Engine, Executor, Folding, Input, Operand, Operands, Output, Rayon, Summary,
    WeightLayout,
};
use numpy::npyffi::{
    _PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object,
};
use numpy::{
    PyArrayDescr, PyArrayDescrMethods, PyReadonlyArray1, PyReadwriteArray1, PyUntypedArray,
    PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyEllipsis, PyTuple};

use crate::array::{Array, Host, Object, Pass, Shape, Strides};
use crate::collective::Exchange;
use crate::error::{Result, bad_type, bad_value, count, extract};
use crate::lookup::intern;
use crate::passes::{Given, Outputs, Record, backward, forward};
use crate::spec::Spec;
use crate::threads::{ForkSafe, run_on};

static MAX_THREADS: AtomicUsize = AtomicUsize::new(usize::MAX);
static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENGINE: RefCell<Engine> =
        Engine::new().with_executor(ForkSafe { pool: Limited, owner: &POOL_OWNER }).into();
}

/// Rayon's threads, as many as `set_num_threads` allows.
struct Limited;

impl Executor for Limited {
    fn threads(&self) -> usize {
        Rayon { max_threads: Some(MAX_THREADS.load(Ordering::Relaxed)) }.threads()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        Rayon::default().run(jobs, job);
    }
}

struct NumPy;

fn stored(dtype: &Bound<PyArrayDescr>) -> PyResult<Option<Stored>> {
    Ok(Some(match (dtype.kind(), dtype.char(), dtype.itemsize()) {
        (b'f', b'e', 2) => Stored::Float(DType::F16),
        (b'f', _, 4) => Stored::Float(DType::F32),
        (b'f', _, 8) => Stored::Float(DType::F64),
        (b'b', _, 1) => Stored::Bool,
        (b'i', _, 4) => Stored::Int32,
        (b'i', _, 8) => Stored::Int64,
        (_, _, 2) if dtype.typeobj().name()? == "bfloat16" => Stored::Float(DType::BF16),
        _ => return Ok(None),
    }))
}

impl<'py> Host<'py> for NumPy {
    const HAS_AUTOGRAD: bool = false;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        let Ok(array) = object.cast::<PyUntypedArray>() else {
            return Err(bad_type(name, "a NumPy array", object.get_type().name()?));
        };
        let dtype = array.dtype();
        let size = dtype.itemsize().max(1) as isize;
        // SAFETY: the pointer is to the living array.
        let raw = unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
        let swapped = dtype.is_native_byteorder() == Some(false);
        let whole_steps = array.strides().iter().all(|stride| stride % size == 0);
        Ok(Array {
            object: object.clone(),
            data: raw.data.cast(),
            device: None,
            stored: stored(&dtype)?,
            shape: Shape::from_slice(array.shape()),
            strides: array.strides().iter().map(|stride| stride / size).collect(),
            plain: !swapped && whole_steps,
            writable: raw.flags & NPY_ARRAY_WRITEABLE != 0,
        })
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        let py = like.object.py();
        let mut dtype = like.object.cast::<PyUntypedArray>().map_err(PyErr::from)?.dtype();
        if dtype.is_native_byteorder() == Some(false) {
            dtype =
                PyArrayDescr::new(py, dtype.call_method1(intern!(py, "newbyteorder"), ("=",))?)?;
        }
        let mut shape: Strides = like.shape.iter().map(|&size| size as isize).collect();
        let mut bytes: Strides =
            strides.iter().map(|step| step * dtype.itemsize() as isize).collect();
        // SAFETY: the strides are dense, so they stay within what NumPy allocates for the shape.
        let object = unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                dtype.into_dtype_ptr(),
                shape.len() as _,
                shape.as_mut_ptr(),
                bytes.as_mut_ptr(),
                std::ptr::null_mut(),
                0,
                std::ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)?
        };
        self.read("out", &object)
    }

    fn assign(&self, destination: &Object<'py>, source: &Object<'py>) -> Result<()> {
        Ok(destination.set_item(PyEllipsis::get(source.py()), source)?)
    }

    fn run(
        &self,
        py: Python<'py>,
        operands: &mut Operands,
        pass: Pass,
        exchange: Option<&Exchange>,
    ) -> Result<()> {
        run_on(&ENGINE, py, operands, pass, exchange)
    }
}

#[pyfunction]
#[pyo3(signature = (spec, inputs, operands, /))]
pub fn numpy_forward<'py>(
    spec: &Bound<'py, Spec>,
    inputs: &Bound<'py, PyTuple>,
    operands: &Bound<'py, PyDict>,
) -> Result<Outputs<'py>> {
    forward(&NumPy, spec, &Given::new(inputs.iter_borrowed(), Some(operands))?)
}

#[pyfunction]
#[pyo3(signature = (record, inputs, wanted, /, *, dy, dtotal, dx))]
pub fn numpy_backward<'py>(
    record: &Record,
    inputs: &Bound<'py, PyTuple>,
    wanted: &Bound<'py, PyTuple>,
    dy: Object<'py>,
    dtotal: Option<Object<'py>>,
    dx: Option<Object<'py>>,
) -> Result<Bound<'py, PyTuple>> {
    let mut given = Given::new(inputs.iter_borrowed(), None)?;
    let named = [(Operand::Dy, Some(dy)), (Operand::Dtotal, dtotal), (Operand::Dx, dx)];
    given.arrays.extend(named.into_iter().filter_map(|(operand, array)| Some((operand, array?))));
    backward(&NumPy, record, &given, wanted, None)
}

/// Both are three rows, in the summary's order.
#[pyfunction]
pub fn absorb(
    mut summary: [PyReadwriteArray1<f64>; 3],
    increment: [PyReadonlyArray1<f64>; 3],
    decay: &Object,
) -> Result<()> {
    let [batch_size, batch_sum, batch_square_sum] = increment.map(|row| row.as_array().to_vec());
    let increment = Summary { batch_size, batch_sum, batch_square_sum };
    let [batch_size, batch_sum, batch_square_sum] =
        summary.each_mut().map(|row| row.as_slice_mut());
    let (batch_size, batch_sum, batch_square_sum) = (
        batch_size.map_err(PyErr::from)?,
        batch_sum.map_err(PyErr::from)?,
        batch_square_sum.map_err(PyErr::from)?,
    );
    Ok(Summary { batch_size, batch_sum, batch_square_sum }
        .absorb(&increment, extract("decay", "a number", decay)?)?)
}

/// The values of an array that the package has just made, or copied.
fn values<'a>(name: &'static str, object: &'a Object) -> Result<Input<'a>> {
    let array = NumPy.read(name, object)?;
    let Some(Stored::Float(dtype)) = array.stored else {
        return Err(array.wrong_type(name, Operand::X.types()));
    };
    let is_dense = object.cast::<PyUntypedArray>().is_ok_and(|array| array.is_c_contiguous());
    if !(is_dense
        && array.plain
        && array.writable
        && array.data.addr().is_multiple_of(dtype.size()))
    {
        return Err(bad_value(name, "a fresh array", "another"));
    }
    // SAFETY: it is dense, plain and aligned, and `object` keeps it alive.
    Ok(unsafe { Input::from_raw_parts(array.data, array.len(), dtype) })
}

fn output<'a>(name: &'static str, object: &'a Object) -> Result<Output<'a>> {
    // SAFETY: it is writable, and the package has just made it, so nothing else refers to it.
    values(name, object).map(|values| unsafe { Output::from_input(values) })
}

#[pyfunction]
pub fn fold(layer: [Object; 4], eps: &Object, pair: [Object; 2]) -> Result<()> {
    let ([mean, variance, weight, bias], [scale, offset]) = (&layer, &pair);
    let eps = extract("eps", "a number", eps)?;
    let mut folding =
        Folding::new(values("running_mean", mean)?, values("running_var", variance)?, eps);
    if !weight.is_none() {
        folding = folding.weight(values("weight", weight)?);
    }
    if !bias.is_none() {
        folding = folding.bias(values("bias", bias)?);
    }
    Ok(folding.write(output("scale", scale)?, output("offset", offset)?)?)
}

#[pyfunction]
pub fn fold_into_weights(
    pair: [Object; 2],
    layer: [Object; 2],
    layout: &str,
    groups: &Object,
) -> Result<()> {
    let ([scale, offset], [weight, bias], groups) = (&pair, &layer, count("groups", groups)?);
    let layout = match layout {
        "output_first" => WeightLayout::OutputFirst,
        "output_last" => WeightLayout::OutputLast,
        "transposed" => WeightLayout::Transposed { groups },
        other => return Err(bad_value("layout", "output_first, output_last or transposed", other)),
    };
    let (scale, offset, shape) =
        (values("scale", scale)?, values("offset", offset)?, NumPy.read("weight", weight)?.shape);
    Ok(normkit::fold_into_weights(
        scale,
        offset,
        output("weight", weight)?,
        &shape,
        layout,
        output("bias", bias)?,
    )?)
}

/// Limits the threads that `normkit.numpy` uses. The default is one for each core.
#[pyfunction]
pub fn set_num_threads(threads: &Object) -> Result<()> {
    match count("threads", threads)? {
        0 => return Err(bad_value("threads", "at least 1", 0)),
        threads => MAX_THREADS.store(threads, Ordering::Relaxed),
    }
    Ok(())
}
