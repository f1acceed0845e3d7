//! The native half of the Python package: it turns a `Call` on tensors or arrays into one pass of
//! the engine. Everything but the reading and making of arrays is shared by PyTorch and NumPy.

mod arrangement;
mod array;
mod backward;
mod buffer;
mod call;
mod collective;
mod error;
mod fold;
mod forward;
mod numpy;
mod plan;
mod state;
mod threads;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::numpy::{
        absorb, fold, fold_into_weights, numpy_backward, numpy_forward, set_num_threads,
    };
    #[pymodule_export]
    use crate::plan::Record;
    #[pymodule_export]
    use crate::torch::{torch_backward, torch_forward};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_CUDA: bool = cfg!(feature = "cuda");
}
