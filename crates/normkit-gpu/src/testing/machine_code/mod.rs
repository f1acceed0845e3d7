//! Conditions for speed that need no GPU, read from the launch sizes and the machine code of the
//! benchmarks' cases. They measure nothing.

mod cases;
mod listing;

use std::sync::Mutex;
use std::{env, thread};

use normkit::{Kind, Result};

use self::cases::{Case, Launched};
use self::listing::{Listing, count, count_wide};
use super::dry_run::PROCESSORS;
use crate::cuda::cache::Compiler;
use crate::kernel::{Focus, Form, Job, Role, Variant, Walk};

/// From this size on a tensor must fill the device.
const LARGE_BYTES: usize = 8_000_000;

/// What an H100's threads can issue while it moves a byte, with a margin of 1.5: four warps a cycle
/// on each multiprocessor, at 1.755 GHz, beside 3.35 TB/s.
const INSTRUCTIONS_A_BYTE: f64 = (PROCESSORS * 4 * 32) as f64 * 1.755e9 / 3.35e12 / 1.5;

/// The least that a multiprocessor has, on sm_75.
const SHARED_BYTES: u32 = 64 << 10;

fn is_sweep(v: &Variant) -> bool {
    matches!(v.job, Job::Forward | Job::Backward)
}

/// The tensors that a sweep reads and writes: in its loop that applies, or in the one that sums.
fn tensors(v: &Variant, applies: bool) -> [Vec<Role>; 2] {
    use Role::*;
    let reads = |&role: &Role| match role {
        X => v.job == Job::Forward || v.is_live() || v.has(Partials),
        Dy => true,
        Residual => applies || v.job == Job::Backward,
        Branch => v.job == Job::Forward || v.tallies[3],
        Dtotal => applies,
        _ => false,
    };
    let writes = |role: &Role| applies && [Output, Total, Dresidual, Dbranch].contains(role);
    [v.roles().filter(reads).collect(), v.roles().filter(writes).collect()]
}

/// The bytes of these tensors in one thread's batch.
fn batch_bytes(v: &Variant, roles: &[Role]) -> usize {
    v.depth as usize * roles.iter().map(|&role| v.bytes(role)).sum::<usize>()
}

/// Whether every run that the case's sweeps read along starts at a multiple of 16 bytes.
fn is_aligned(case: &Case) -> bool {
    let run = match case.spec.kind {
        Kind::Layer { .. } => case.shape[case.shape.len() - 1],
        _ if case.channels_last || case.shape.len() == 2 => case.shape[1],
        _ => case.shape[2..].iter().product(),
    };
    (run * case.dtype.size()).is_multiple_of(16)
}

#[test]
fn launches_are_few_and_fill_the_device() -> Result<()> {
    let mut faults = Vec::new();
    for case in cases::all() {
        let mut require = |holds: bool, what: String| {
            faults.extend((!holds).then(|| format!("{}: {what}", case.name())));
        };
        for pass in case.passes()? {
            require(pass.len() <= 3, format!("{} launches in a pass", pass.len()));
            let Variant { walk, job, focus, .. } = pass[0].variant;
            let fits_a_cube = walk == Walk::Rows && job == Job::Forward;
            require(!fits_a_cube || pass.len() == 1, "rows take several launches".into());
            let sweeps = pass.iter().filter(|at| is_sweep(&at.variant)).count();
            require(focus == Focus::Both || sweeps == 1, "x is read twice".into());
            for Launched { variant: v, cubes, applies, .. } in
                pass.iter().filter(|at| is_sweep(&at.variant))
            {
                let bytes = v.bytes(Role::X);
                require(bytes == 16 || !is_aligned(&case), format!("vectors of {bytes} bytes"));
                let in_flight = (v.resident * Variant::THREADS) as usize
                    * batch_bytes(v, &tensors(v, *applies)[0]);
                let fills = *cubes >= 2 * PROCESSORS && v.resident >= 2 && in_flight >= 32 << 10;
                let found =
                    format!("{} has {cubes} cubes and {in_flight} bytes in flight", v.name());
                require(fills || case.bytes() <= LARGE_BYTES, found);
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// A kernel, with the first case that has it, and whether each of its launches sums and applies.
struct Kernel {
    variant: Variant,
    case: String,
    uses: Vec<[bool; 2]>,
}

fn kernels(chosen: &str) -> Result<Vec<Kernel>> {
    let mut kernels: Vec<Kernel> = Vec::new();
    for case in cases::all().iter().filter(|case| case.name().contains(chosen)) {
        for Launched { variant, reduces, applies, .. } in case.passes()?.concat() {
            let known = kernels.iter().position(|kernel| kernel.variant == variant);
            let index = known.unwrap_or_else(|| {
                kernels.push(Kernel { variant, case: case.name(), uses: Vec::new() });
                kernels.len() - 1
            });
            let uses = &mut kernels[index].uses;
            if case.bytes() > LARGE_BYTES && !uses.contains(&[reduces, applies]) {
                uses.push([reduces, applies]);
            }
        }
    }
    Ok(kernels)
}

/// How many loads of less than 16 bytes go with one vector: none of them of a tensor.
fn narrow_loads(v: &Variant) -> usize {
    let by_value = |role| usize::from(v.focus != Focus::Both && v.has_as(role, Form::Values));
    let flags = [Role::Mask, Role::Signs].into_iter().filter(|&role| v.has(role)).count();
    let shows = 2 * usize::from(v.has(Role::Shows));
    by_value(Role::Weight) + by_value(Role::Bias) + flags + shows
}

/// Measuring half values that count lane by lane misses the budget, and is held to what it takes.
fn most_instructions(v: &Variant, reduces: bool) -> f64 {
    match v.job == Job::Forward && reduces && v.stored(Role::X).size() == 2 {
        true if v.has(Role::Shows) => 9.4,
        true if v.by_lane => 8.0,
        _ => INSTRUCTIONS_A_BYTE,
    }
}

fn faults_of(kernel: &Kernel, capability: u32) -> Result<Vec<String>> {
    let Kernel { variant: v, case, uses } = kernel;
    let binary = Compiler::new(capability, u32::MAX)?.binary(v)?;
    let (listing, mut faults) = (Listing::of(&binary.image), Vec::new());
    let name = format!("{} for sm_{capability}, in {case}", v.name());
    let mut require =
        |holds: bool, what: &str| faults.extend((!holds).then(|| format!("{name}: {what}")));
    require(count(&listing.instructions, &["LDL", "STL"]) == 0, "it uses local memory");
    require(2 * binary.shared_bytes <= SHARED_BYTES, "two cubes do not fit in shared memory");
    if !is_sweep(v) {
        return Ok(faults);
    }
    // The instructions in the loop that sums, and in the one that applies.
    let (mut lengths, depth) = ([0; 2], v.depth as usize);
    for body in listing.element_loops() {
        let applies = count(body, &["STG"]) > 0;
        lengths[usize::from(applies)] += body.len();
        let divides = body.iter().any(|name| name.contains("I2F") && name.contains(".RP"));
        require(!divides, "a loop divides integers");
        let in_f64 = count(body, &["DADD", "DMUL", "DFMA", "DSETP"]) > 0;
        require(!in_f64 && !body.iter().any(|name| name.contains(".F64")), "a loop has f64");
        if v.bytes(Role::X) == 16 {
            let narrow = |start| count(body, &[start]) - count_wide(body, start);
            require(narrow("LDG") <= depth * narrow_loads(v), "a loop has narrow loads");
            require(
                narrow("STG") <= depth * usize::from(v.has(Role::Signs)),
                "a loop has narrow stores",
            );
        }
    }
    for &[reduces, applies] in uses.iter().filter(|_| capability == 90) {
        // A band has one loop for both.
        let reduces = reduces && !v.is_banded();
        require(
            [reduces, applies].iter().zip(lengths).all(|(&runs, len)| !runs || len > 0),
            "a loop was not found",
        );
        let instructions = lengths[0] * usize::from(reduces) + lengths[1] * usize::from(applies);
        let rate = instructions as f64 / batch_bytes(v, &tensors(v, applies).concat()) as f64;
        println!("{rate:4.1} instructions a byte: {name}, sums {reduces}, applies {applies}");
        require(rate <= most_instructions(v, reduces), &format!("{rate:.1} instructions a byte"));
    }
    Ok(faults)
}

/// Instructions are counted on sm_90, in the half types, where they are scarcest. To keep the test
/// short, each other kernel, and one in eight of those, is compiled for one of the other targets.
/// `NORMKIT_TEST_CASES` instead takes all targets, for the cases whose names contain it.
#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn machine_code_is_bound_by_memory() -> Result<()> {
    let chosen = env::var("NORMKIT_TEST_CASES").ok();
    let (kernels, mut work) = (kernels(chosen.as_deref().unwrap_or(""))?, Vec::new());
    for (index, kernel) in kernels.iter().enumerate() {
        let Kernel { variant: v, uses, .. } = kernel;
        let is_counted = is_sweep(v) && !uses.is_empty() && v.stored(Role::X).size() == 2;
        let other = (!is_counted || index % 8 == 0).then_some([75, 80, 120][index % 3]);
        let targets = match chosen {
            Some(_) => vec![75, 80, 90, 120],
            None => other.into_iter().chain(is_counted.then_some(90)).collect(),
        };
        work.extend(targets.into_iter().map(|capability| (kernel, capability)));
    }
    println!("{} kernels, {} compilations", kernels.len(), work.len());
    let (work, faults) = (Mutex::new(work), Mutex::new(Vec::new()));
    let next = || work.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((kernel, capability)) = next() {
                    let found = faults_of(kernel, capability).unwrap();
                    faults.lock().unwrap().extend(found);
                }
            });
        }
    });
    let faults = faults.into_inner().unwrap();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
