//! The passes, for any host.

use normkit::{Activation, DType, Operand, Operands, Saved, Update};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use crate::array::{Host, Object, Pass};
use crate::binder::{Binder, Mixed};
use crate::collective::Exchange;
use crate::error::{Result, bad_type, bad_value};
use crate::spec::Spec;

/// The order of the operands that are given by position.
pub const INPUTS: [Operand; Operand::GRADIENTS.len() + 2] = {
    let (mut all, mut index) = ([Operand::Mask; _], 0);
    while index < Operand::GRADIENTS.len() {
        all[index] = Operand::GRADIENTS[index].0;
        index += 1;
    }
    all[index + 1] = Operand::Offsets;
    all
};

/// The arguments of a pass.
#[derive(Default)]
pub struct Given<'py> {
    pub arrays: SmallVec<[(Operand, Object<'py>); 8]>,
    pub exchange: Option<Exchange>,
    /// Whether to make a record, if the caller says.
    pub save: Option<bool>,
    /// An input that nothing reads again: x, or the branch.
    pub spent: Option<Operand>,
    /// Whether the output has the type that autocast would give it.
    pub follows_autocast: bool,
}

impl<'py> Given<'py> {
    #[inline(always)]
    pub fn new<'a>(
        inputs: impl ExactSizeIterator<Item = Borrowed<'a, 'py, PyAny>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Self> {
        let mut given = Self::default();
        if inputs.len() > INPUTS.len() {
            return Err(bad_type("inputs", format!("at most {}", INPUTS.len()), inputs.len()));
        }
        let present = INPUTS.into_iter().zip(inputs).filter(|(_, at)| !at.is_none());
        present.for_each(|(operand, object)| given.arrays.push((operand, object.to_owned())));
        for (name, value) in named
            .filter(|named| !named.is_empty())
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_none())
        {
            match name.cast::<PyString>().map_err(PyErr::from)?.to_str()? {
                "out" => given.arrays.push((Operand::Y, value)),
                "exchange" => given.exchange = Some(Exchange::read(&value)?),
                "save" => given.save = Some(value.is_truthy()?),
                "autocast" => given.follows_autocast = value.is_truthy()?,
                "overwrite" => given.spent = value.is_truthy()?.then_some(Operand::X),
                name => {
                    match Operand::named(name).filter(|&operand| given.get(operand).is_none()) {
                        Some(operand) => given.arrays.push((operand, value)),
                        None => {
                            return Err(bad_type(
                                name,
                                "an operand that is given once",
                                "another keyword",
                            ));
                        }
                    }
                }
            }
        }
        Ok(given)
    }

    pub fn get(&self, operand: Operand) -> Option<&Object<'py>> {
        self.arrays.iter().find(|(at, _)| *at == operand).map(|(_, object)| object)
    }

    pub fn x(&self) -> Result<&Object<'py>> {
        self.get(Operand::X).ok_or_else(|| bad_type("x", "an array", "None"))
    }
}

/// What a forward pass leaves for later passes.
#[pyclass(frozen, module = "normkit._native")]
pub struct Record {
    /// What the pass computed.
    #[pyo3(get)]
    spec: Py<Spec>,
    /// Whether it added a residual.
    #[pyo3(get)]
    had_residual: bool,
    mixed: Mixed,
    pub saved: Saved,
    /// The bias as it was, if a gradient depends on it, since PyTorch lets it change. After a pass on
    /// a GPU, `saved` has it.
    bias: Option<Vec<f64>>,
    /// The other ranks, if the batch is shared with any.
    pub exchange: Option<Exchange>,
}

#[pymethods]
impl Record {
    /// Whether the backward pass reads the residual.
    #[getter]
    fn needs_residual(&self) -> bool {
        self.spec.get().core.activation.backward_needs_residual()
    }

    /// The copy of the bias that later passes read, whichever they are given.
    fn kept_bias(&self) -> Option<Vec<f64>> {
        self.bias.clone()
    }

    /// The way to the other ranks, if the pass had one.
    #[getter]
    fn exchange(&self) -> Option<&Py<PyAny>> {
        self.exchange.as_ref().map(|exchange| &exchange.object)
    }

    /// The means and variances that the pass normalised by.
    fn statistics(&self) -> (Vec<f64>, Vec<f64>) {
        self.saved.moments().iter().map(|moments| (moments.mean(), moments.variance())).unzip()
    }

    /// After a pass on a GPU, the tensor of bytes that starts with them instead, and their number.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn resident_statistics(&self, py: Python) -> Option<(Py<PyAny>, usize)> {
        #[cfg(feature = "cuda")]
        if let Some((block, count)) = normkit_gpu::saved_statistics(&self.saved) {
            return Some((block.owner.downcast_ref::<Py<PyAny>>()?.clone_ref(py), count));
        }
        None
    }

    /// Where that tensor's copy of the bias starts and ends.
    fn resident_bias(&self) -> Option<(usize, usize)> {
        #[cfg(feature = "cuda")]
        if let Some(bytes) = normkit_gpu::saved_bias(&self.saved) {
            return Some((bytes.start, bytes.end));
        }
        None
    }
}

impl Record {
    fn restore_bias<'a>(&'a self, operands: &mut Operands<'a>) {
        if let Some(bias) = &self.bias {
            operands.read(Operand::Bias, bias);
        }
    }
}

/// The output, the record if one was asked for, and the total after an add.
pub type Outputs<'py> = (Object<'py>, Option<Record>, Option<Object<'py>>);

pub fn forward<'py, H: Host<'py>>(
    host: &H,
    spec: &Bound<'py, Spec>,
    given: &Given<'py>,
) -> Result<Outputs<'py>> {
    let x = host.read("x", given.x()?)?;
    let plan = spec.get().plan(&x)?;
    let mut binder = Binder::new(host, &plan, &x);
    let update = spec.get().update(|operand| given.get(operand).is_some())?;
    let is_wide = given.follows_autocast && host.widens(spec, &x)?;
    (binder.operands.update, binder.mixed.y) = (update, is_wide.then_some(DType::F32));
    binder.bind(Operand::X, &x)?;
    let mut branch = None;
    for written in [false, true] {
        for &(operand, ref object) in &given.arrays {
            let is_idle = operand == Operand::Counter && update == Update::Nothing;
            if operand != Operand::X && !is_idle && binder.operands.writes(operand) == written {
                let array = binder.read(operand, object)?;
                if x.device.is_some() {
                    binder.admit(operand, &array);
                }
                binder.bind(operand, &array)?;
                if given.spent == Some(operand) {
                    branch = Some(array);
                }
            }
        }
    }

    let mut saved = given.save.unwrap_or(false).then(Saved::new);
    let spent = if given.spent == Some(Operand::X) { Some(&x) } else { branch.as_ref() };
    let mut spent = spent.filter(|spent| saved.is_none() && !is_wide && spent.stored == x.stored);
    let mut output = |operand| -> Result<Object<'py>> {
        if let Some(object) = given.get(operand) {
            return Ok(object.clone());
        }
        let reused = spent.take().map_or(Ok(None), |spent| binder.overwrite(operand, spent))?;
        reused.map_or_else(|| binder.fresh(operand, &x), Ok)
    };
    let total = given.get(Operand::Branch).map(|_| output(Operand::Total)).transpose()?;
    let y = output(Operand::Y)?;
    let is_affine =
        spec.get().core.activation == Activation::Identity && given.get(Operand::Scale).is_none();
    let keeps_bias = H::HAS_AUTOGRAD && saved.is_some() && x.device.is_none() && !is_affine;
    let bias = binder.operands.get(Operand::Bias).filter(|_| keeps_bias);
    let bias = bias.map(|bias| bias.widened()).transpose()?;
    binder.run(Pass::Forward(saved.as_mut()), given.exchange.as_ref())?;
    let record = saved.map(|saved| {
        let exchange = given.exchange.as_ref().map(|exchange| exchange.clone_ref(spec.py()));
        let had_residual = given.get(Operand::Residual).is_some();
        Record {
            spec: spec.clone().unbind(),
            had_residual,
            mixed: binder.mixed,
            saved,
            bias,
            exchange,
        }
    });
    Ok((y, record, total))
}

/// Returns a tuple like `wanted`, with those gradients. The caller may give an array for that of x.
pub fn backward<'py, H: Host<'py>>(
    host: &H,
    record: &Record,
    given: &Given<'py>,
    wanted: &Bound<'py, PyTuple>,
    exchange: Option<&Exchange>,
) -> Result<Bound<'py, PyTuple>> {
    use Operand::{Dbranch, Dresidual, Dx, Dy, Gate, X};
    let (plan, x) = (record.saved.plan()?, host.read("x", given.x()?)?);
    let mut binder = Binder::new(host, plan, &x);
    binder.mixed = record.mixed;
    let mut gradients: SmallVec<[_; Operand::GRADIENTS.len()]> = SmallVec::new();
    for (flag, &(input, gradient)) in wanted.iter_borrowed().zip(&Operand::GRADIENTS) {
        gradients.push((input, flag.is_truthy()?.then_some(gradient)));
    }
    let mut models = SmallVec::<[_; 3]>::new();
    binder.bind(X, &x)?;
    for &(operand, ref object) in given.arrays.iter().filter(|(operand, _)| *operand != X) {
        let array = binder.read(operand, object)?;
        binder.bind(operand, &array)?;
        if !operand.is_like_x() {
            models.push((operand, array));
        }
    }

    record.restore_bias(&mut binder.operands);

    let mut results = SmallVec::<[Option<Object<'py>>; Operand::GRADIENTS.len()]>::new();
    for (input, gradient) in gradients {
        let is_like = |other| gradient.and_then(|at| record.mixed.of(at)) == record.mixed.of(other);
        let known = match gradient {
            Some(Dx) => given.get(Dx),
            _ if !H::HAS_AUTOGRAD => None,
            Some(Dresidual) if record.saved.dresidual_is_dy() && is_like(Dy) => given.get(Dy),
            Some(Dbranch) if given.get(Gate).is_none() && is_like(Dx) => results[0].as_ref(),
            _ => None,
        };
        let result = match (gradient, known) {
            (None, _) => None,
            (_, Some(known)) => Some(known.clone()),
            (Some(gradient), _) if gradient.is_like_x() => Some(binder.fresh(gradient, &x)?),
            (Some(gradient), _) => {
                let model = models.iter().find(|(operand, _)| *operand == input);
                let missing = || bad_value(input.name(), "the forward pass's", "None");
                Some(binder.fresh(gradient, &model.ok_or_else(missing)?.1)?)
            }
        };
        results.push(result);
    }
    binder.run(Pass::Backward(&record.saved), exchange)?;
    results.resize(wanted.len(), None);
    Ok(PyTuple::new(wanted.py(), results)?)
}

/// The output of a recorded pass, made again.
pub fn repeat<'py, H: Host<'py>>(
    host: &H,
    record: &Record,
    given: &Given<'py>,
) -> Result<Object<'py>> {
    let x = host.read("x", given.x()?)?;
    let mut binder = Binder::new(host, record.saved.plan()?, &x);
    binder.mixed = record.mixed;
    binder.bind(Operand::X, &x)?;
    for &(operand, ref object) in &given.arrays {
        if !matches!(operand, Operand::X | Operand::Branch) {
            binder.bind(operand, &binder.read(operand, object)?)?;
        }
    }
    record.restore_bias(&mut binder.operands);
    let y = binder.fresh(Operand::Y, &x)?;
    binder.run(Pass::Repeat(&record.saved), None).map(|()| y)
}
