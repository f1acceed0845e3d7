//! The native half of the Python package: it binds tensors or arrays as the operands of a `Spec`.
//! Everything but the reading and making of arrays is shared by PyTorch and NumPy.

mod array;
mod binder;
mod cache;
mod collective;
mod error;
mod lookup;
mod numpy;
mod outline;
mod passes;
mod routing;
mod spec;
mod threads;
mod torch;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::PyTuple;

    #[pymodule_export]
    use crate::cache::IdCache;
    #[pymodule_export]
    use crate::numpy::{
        absorb, fold, fold_into_weights, numpy_backward, numpy_forward, set_num_threads,
    };
    #[pymodule_export]
    use crate::passes::Record;
    #[pymodule_export]
    use crate::routing::{
        arithmetic::{add, add_in_place, add_to_norm, broadcasts, is_beside, multiply},
        layers::is_idle_dropout,
        norm::{Norm, as_layer, before},
        route::{Route, call, call_plainly},
        trust::{Places, agreed, doubt, is_unobserved},
        views::{Viewed, method, stateless},
        waiting::{Output, Product, Sum, Waiting, force, share},
    };
    #[pymodule_export]
    use crate::spec::Spec;
    #[pymodule_export]
    use crate::torch::{
        direct::run_directly,
        layout::{misleads, prepare},
        module::{child, is_plain, own_attributes},
        observers::{is_intercepted, is_watched, may_repeat},
        reader::Reader,
        serves_cuda,
        settings::spec_of,
        torch_backward, torch_forward, torch_repeat,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_CUDA: bool = cfg!(feature = "cuda");

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::threads::watch_forks();
        let names = crate::passes::INPUTS.map(normkit::Operand::name);
        module.add("INPUTS", PyTuple::new(module.py(), names)?)
    }
}
