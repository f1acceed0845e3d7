//! Named inputs that broke other implementations, one for each kind of fault.

use normkit::{Activation, DType, Layout};

use crate::Operation::{Batch, Data, Group, Instance, Layer, Rms, Sparse};
use crate::Quantity::{
    Dbias, Dbranch, Dgate, Dscale, Dshift, Dweight, Dx, Increment, RunningMean, RunningVar, Total,
    Y,
};
use crate::{
    Backend, Case, Distribution, Failure, Gradients, Mask, MaskPattern, Modulation, Operation,
    Outputs, Placement, Placements, Quantity, Sharing, Statistics, check, unit_in_last_place,
};

/// A case with a name, and perhaps with figures that were worked out apart from the reference.
#[derive(Clone, Debug)]
pub struct Conformance {
    /// The kind of fault that it shows.
    pub name: String,
    /// The call.
    pub case: Case,
    /// The first values of some of its results, to four decimal places.
    pub figures: Vec<(Quantity, Vec<f64>)>,
}

impl Conformance {
    /// Runs the case, and holds it to the reference and to its figures.
    pub fn check(&self, backend: &mut impl Backend) -> Result<(), Failure> {
        self.compare_figures(&check(backend, &self.case)?)
    }

    fn compare_figures(&self, outputs: &Outputs) -> Result<(), Failure> {
        for (quantity, figures) in &self.figures {
            let tensor = outputs.get(*quantity).expect("the case asks for it");
            let found: Vec<_> = tensor.values().take(figures.len()).collect();
            let agrees = |(&found, &figure): (&f64, &f64)| {
                let bound = unit_in_last_place(tensor.dtype(), figure).max(5e-5);
                (found - figure).abs() <= bound || (found.is_nan() && figure.is_nan())
            };
            if !found.iter().zip(figures).all(agrees) {
                return Err(Failure::Wrong(format!("{quantity:?} is {found:?}, not {figures:?}")));
            }
        }
        Ok(())
    }

    fn gives(&mut self, quantity: Quantity, figures: &[f64]) -> &mut Self {
        self.figures.push((quantity, figures.to_vec()));
        self
    }
}

/// Every conformance case. The largest has 21 million elements.
pub fn conformance_cases() -> Vec<Conformance> {
    let mut list = List(Vec::new());
    list.rounding();
    list.half_types();
    list.edges();
    list.state();
    for (layout, name) in [(Layout::ChannelsFirst, "first"), (Layout::ChannelsLast, "last")] {
        list.in_layout(layout, &format!("channels {name}"));
    }
    list.0
}

/// Those for the channel axis, the floor, the weight offset, the modulations and the add.
pub fn modulated_conformance_cases() -> Vec<Conformance> {
    let mut list = List(Vec::new());
    list.modulations();
    list.0
}

fn cycle(sharing: Sharing, values: &[f64]) -> Option<Modulation> {
    let values = Distribution::Cycle(values.to_vec());
    Some(Modulation { values, ..Modulation::new(sharing, DType::F32) })
}

/// A case with a weight of 1, a bias of 0 and fresh running statistics.
fn plain(operation: Operation, shape: &[usize]) -> Case {
    Case {
        weight: Some(Distribution::all(1.0)),
        bias: Some(Distribution::all(0.0)),
        running_mean: Distribution::all(0.0),
        running_var: Distribution::all(1.0),
        ..Case::new(operation, shape)
    }
}

/// The same, on these values over and over.
fn on(operation: Operation, shape: &[usize], x: &[f64]) -> Case {
    Case { x: Distribution::Cycle(x.to_vec()), ..plain(operation, shape) }
}

fn with_parameters(weight: f64, bias: f64, case: Case) -> Case {
    Case { weight: Some(Distribution::all(weight)), bias: Some(Distribution::all(bias)), ..case }
}

fn evaluation(mean: f64, variance: f64, case: Case) -> Case {
    let (running_mean, running_var) = (Distribution::all(mean), Distribution::all(variance));
    Case { statistics: Statistics::Given, running_mean, running_var, ..case }
}

fn training(case: Case) -> Case {
    Case { statistics: Statistics::TRAINING, ..case }
}

fn in_f16(case: Case) -> Case {
    Case { dtype: DType::F16, ..case }
}

struct List(Vec<Conformance>);

impl List {
    fn add(&mut self, name: impl Into<String>, case: Case) -> &mut Conformance {
        self.0.push(Conformance { name: name.into(), case, figures: Vec::new() });
        self.0.last_mut().expect("just pushed")
    }

    fn rounding(&mut self) {
        self.add("cancellation", on(Layer, &[4], &[40000.0, 40001.0, 40002.0, 40003.0]))
            .gives(Y, &[-1.34164, -0.44721, 0.44721, 1.34164]);
        let x = Distribution::Trend { start: 1e4, step: 1e-3 };
        self.add("rounded mean", Case { x, ..plain(Layer, &[1, 16]) }).gives(Y, &[-1.3313]);
        let one = Case { dy: Distribution::all(1.0), ..on(Layer, &[1], &[1e6]) };
        self.add("one value", with_parameters(2.0, 3.0, one))
            .gives(Y, &[3.0])
            .gives(Dx, &[0.0])
            .gives(Dweight, &[0.0])
            .gives(Dbias, &[1.0]);
        self.add("place of eps", on(Layer, &[2, 2], &[-0.001, 0.001, 0.0, 0.0]))
            .gives(Y, &[-0.30151, 0.30151, 0.0, 0.0]);
        let negative = with_parameters(-0.5, 0.25, on(Batch, &[1, 1], &[3.0]));
        self.add("negative weight", evaluation(1.0, 4.0, negative)).gives(Y, &[-0.25]);
        let dy = Distribution::Cycle(vec![0.0, 1.0]);
        let zero = with_parameters(0.0, 0.25, Case { dy, ..on(Batch, &[2, 1], &[0.0, 2.0]) });
        self.add("zero weight", training(zero)).gives(Y, &[0.25; 2]).gives(Dweight, &[1.0]);
    }

    fn half_types(&mut self) {
        let alternating = |x| in_f16(Case { groups: 4, ..on(Group, &[1, 64, 64, 64], x) });
        self.add("half counts", alternating(&[0.0, 1.0])).gives(Y, &[-1.0, 1.0]);
        self.add("half squares", alternating(&[900.0, -900.0])).gives(Y, &[1.0, -1.0]);
        let thousand = in_f16(on(Batch, &[1, 1], &[1000.0]));
        self.add("narrowed statistics", evaluation(0.0, 1e6, thousand)).gives(Y, &[1.0]);
        let y = Placement { start: 0, gap: Some(7) };
        let gapped = Placements { y, dx: y, ..Placements::default() };
        for (name, placements) in [("dense", Placements::default()), ("with gaps", gapped)] {
            let case = in_f16(Case { placements, ..plain(Rms, &[7, 769]) });
            self.add(format!("vector tails, {name}"), case);
        }
    }

    fn edges(&mut self) {
        let relu = Case { activation: Activation::Relu, ..on(Batch, &[2, 3, 4, 5], &[f64::NAN]) };
        let inference = Case { gradients: Gradients::NONE, ..evaluation(0.0, 1.0, relu) };
        self.add("NaN through max", inference).gives(Y, &[f64::NAN; 120]);
        self.add("many rows", plain(Layer, &[65537, 8]));
        let dy = Distribution::StepAt(1024 * 32);
        self.add("last partial block", Case { dy, ..plain(Layer, &[1025, 32]) })
            .gives(Dbias, &[1.0; 32]);

        let (late, dense) = (Placement { start: 1, gap: None }, Placements::default());
        for (name, placements) in [
            ("input", Placements { x: late, ..dense }),
            ("weight", Placements { vectors: 1, ..dense }),
            ("dy", Placements { dy: late, ..dense }),
            ("outputs", Placements { y: late, dx: late, ..dense }),
        ] {
            self.add(
                format!("misaligned {name}"),
                Case { placements, ..Case::new(Layer, &[9, 128]) },
            );
        }
        for padding in [0.0, f64::NAN] {
            let mask =
                Some(Mask { shape: vec![1, 1, 6], pattern: MaskPattern::Prefix(0.5), padding });
            self.add(
                format!("padding of {padding}"),
                Case { mask, ..on(Group, &[1, 1, 6], &[1.0, 2.0, 3.0]) },
            )
            .gives(Y, &[-1.22474, 0.0, 1.22474, 0.0, 0.0, 0.0]);
        }
        for (activation, dtype) in [Activation::HardSwish, Activation::HARD_SIGMOID]
            .into_iter()
            .flat_map(|activation| [(activation, DType::F32), (activation, DType::F64)])
        {
            let bias = Some(Distribution::Cycle(vec![-3.0, 3.0]));
            let at_kinks = Case { activation, dtype, bias, ..on(Layer, &[2], &[5.0, 5.0]) };
            self.add(format!("kinks of {activation:?} in {dtype}"), at_kinks);
        }
        let packed = on(Instance, &[3, 1], &[7.0, 1.0, 3.0]);
        self.add(
            "empty and one-row samples",
            Case { offsets: Some(vec![0, 0, 1, 1, 3, 3]), ..packed },
        )
        .gives(Y, &[0.0, -1.0, 1.0]);
    }

    fn state(&mut self) {
        let poisoned = on(Batch, &[4, 2], &[f64::INFINITY, 0.0, 1.0, 2.0, 1.0, 0.0, 1.0, 2.0]);
        self.add("poisoned state", training(in_f16(poisoned)))
            .gives(Y, &[f64::NAN, -1.0])
            .gives(RunningMean, &[0.0, 0.1])
            .gives(RunningVar, &[1.0, 1.03333]);
        self.add("one step", training(on(Batch, &[2, 1], &[0.0, 2.0])))
            .gives(RunningMean, &[0.1])
            .gives(RunningVar, &[1.1]);
        let row = Case {
            activation: Activation::LeakyRelu(0.5),
            bias: Some(Distribution::Cycle(vec![-2.0, 0.0, 1.0, 3.0])),
            ..on(Sparse, &[1, 4], &[10.0, 20.0, 30.0, 40.0])
        };
        self.add("one row", training(row))
            .gives(Y, &[-1.0, 0.0, 1.0, 3.0])
            .gives(RunningMean, &[1.0, 2.0, 3.0, 4.0])
            .gives(RunningVar, &[1.0; 4]);
        self.add("no rows", training(plain(Sparse, &[0, 3])))
            .gives(Dweight, &[0.0; 3])
            .gives(RunningVar, &[1.0; 3]);

        // Paddle 2.6.2 gives these figures.
        let slots = Case {
            slot_dim: Some(2),
            dead_slots: 0.0,
            running_mean: Distribution::all(1.0),
            running_var: Distribution::all(4.0),
            ..on(Data, &[3, 4], &[0.0, 5.0, 3.0, 5.0, 2.0, 1.0, 4.0, 7.0, 1.0, 1.0, 0.0, 9.0])
        };
        let increment = [[1.0; 4], [1.5, 1.0, 3.5, 6.0], [0.5002, 0.0002, 6.5002, 26.0002]];
        self.add("dead slots", slots)
            .gives(Y, &[0.0, 0.0, 1.0, 2.0, 0.5, 0.0, 1.5, 3.0, 0.0, 0.0, 0.0, 0.0])
            .gives(Increment, increment.as_flattened());
    }

    fn modulations(&mut self) {
        let exact = |operation, shape: &[usize], x| Case { eps: 0.0, ..on(operation, shape, x) };
        let images = exact(Layer, &[1, 2, 3], &[1.0, 5.0, 4.0, 3.0, 1.0, 8.0]);
        self.add("channel axis", Case { over_channels: true, ..images })
            .gives(Y, &[-1.0, 1.0, -1.0, 1.0, -1.0, 1.0]);
        // In bf16, 1 + 2^-10 is 1.
        let gemma = with_parameters(0.5f64.powi(10), 0.0, exact(Rms, &[2], &[2.0, -2.0]));
        self.add(
            "weight offset",
            Case { weight_offset: 1.0, parameter_dtype: DType::BF16, ..gemma },
        )
        .gives(Y, &[1.00098, -1.00098]);
        // Rounded to f32 first, this offset would leave a weight of 0.
        let faint = with_parameters(0.3, 0.0, exact(Rms, &[2], &[2.0, -1.0]));
        self.add("cancelling offset", Case { weight_offset: -0.3, ..faint });
        let dy = Distribution::Cycle(vec![1.0, 0.0]);
        let rows = on(Rms, &[2, 2], &[0.1, 0.1, 2.0, 2.0]);
        self.add("floor", Case { eps: 0.5, eps_is_floor: true, dy, ..rows })
            .gives(Y, &[0.2, 0.2, 1.0, 1.0])
            .gives(Dx, &[2.0, 0.0, 0.25, -0.25]);

        let tokens = with_parameters(2.0, 1.0, exact(Layer, &[2, 2, 2], &[0.0, 2.0]));
        let modulations =
            [cycle(Sharing::Sample, &[0.0, 0.0, 1.0, -1.0]), cycle(Sharing::Sample, &[0.5]), None];
        self.add("scale by sample", Case { modulations, dy: Distribution::all(1.0), ..tokens })
            .gives(Y, &[-0.5, 3.5, -0.5, 3.5, -1.5, 0.5, -1.5, 0.5])
            .gives(Dscale, &[-2.0, 6.0, -2.0, 6.0])
            .gives(Dshift, &[2.0; 4])
            .gives(Dbias, &[6.0, 2.0]);
        let gated = Case {
            branch: Some(Distribution::Cycle(vec![1.0, 2.0])),
            modulations: [None, None, cycle(Sharing::All, &[2.0, -3.0])],
            dtotal: Some(Distribution::all(0.5)),
            ..exact(Layer, &[3, 2], &[1.0])
        };
        self.add("gated add", gated)
            .gives(Total, &[3.0, -5.0])
            .gives(Y, &[1.0, -1.0])
            .gives(Dbranch, &[1.0, -1.5])
            .gives(Dgate, &[1.5, 3.0]);
        // The sums are 256 and 256.5, which bf16 cannot tell apart.
        let branch = Some(Distribution::Cycle(vec![0.0, 0.5]));
        self.add("rounded total", Case { dtype: DType::BF16, branch, ..on(Layer, &[2], &[256.0]) })
            .gives(Y, &[0.0, 0.0]);
    }

    fn in_layout(&mut self, layout: Layout, name: &str) {
        let of = |operation, shape: &[usize], x| Case { layout, x, ..plain(operation, shape) };
        let constant = of(Batch, &[1, 5, 10, 10], Distribution::Constant(1e10));
        self.add(format!("constant data, {name}"), training(constant)).gives(Y, &[0.0; 500]);
        let images = of(Data, &[5, 3, 4, 6], Distribution::STANDARD);
        self.add(format!("DataNorm on images, {name}"), Case { increment: true, ..images });
        let long = of(Group, &[1, 8, 128, 128, 160], Distribution::Uniform { low: 0.0, high: 1.0 });
        self.add(format!("long sums, {name}"), long);
        self.add(
            format!("odd volume, {name}"),
            of(Group, &[1, 5, 41, 41, 41], Distribution::STANDARD),
        );
        let offset =
            of(Group, &[2, 32, 24, 24], Distribution::Bell { mean: 100.0, deviation: 0.01 });
        self.add(format!("large mean, {name}"), Case { groups: 8, ..offset });
        let outlier = of(Batch, &[4, 3, 50, 50], Distribution::OutlierFirst(1e6));
        self.add(format!("outlier first, {name}"), training(outlier));
        for deviation in [1e14, 1e19, 1e37] {
            let huge = of(Batch, &[4, 3, 50, 50], Distribution::Bell { mean: 0.0, deviation });
            self.add(format!("values near {deviation:e}, {name}"), training(huge));
        }
    }
}
