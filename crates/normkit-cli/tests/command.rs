//! The command as its users run it.

use std::process::{Command, Output};

use normkit::SimdLevel;
use serde_json::{Value, json};

fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_normkit"));
    command.args(arguments.split_whitespace());
    command
}

fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--json"))).unwrap()
}

fn bench(arguments: &str) -> Value {
    report(&mut command(&format!("bench --seconds 0 {arguments}")))
}

#[test]
fn every_operation_is_checked_and_timed_in_both_passes() {
    for (arguments, rows) in [
        ("--shape 2,8,5,5 --residual --activation prelu", 2),
        ("--shape 2,8,50 --mask 60% --dtype f16", 2),
        ("--op sparse --shape 100,7 --mask 0.5", 1),
        ("--op folded --shape 1,3,9,9 --layout NHWC --activation tanh", 1),
        ("--op DataNorm --shape 40,22 --slot-dim 11 --dtype float64", 1),
        ("--op group_norm --shape 2,8,5,5 --groups 4 --dtype bf16", 2),
        ("--op group --shape 25,8 --groups 2 --offsets 0,10,10,25", 1),
        ("--op instance --shape 100,8 --samples 16", 1),
        ("--op layer --shape 3,4,5 --normalized-axes 2", 1),
        ("--op rms --shape 769", 1),
    ] {
        for pass in ["step", "inference"] {
            let report = bench(&format!("{arguments} --pass {pass}"));
            let results = report["results"].as_array().unwrap();
            assert_eq!((report["pass"].as_str(), results.len()), (Some(pass), rows), "{arguments}");
            assert!(results.iter().all(|row| row["share_of_copy"].as_f64().unwrap() > 0.0));
        }
    }
}

#[test]
fn shapes_are_read_as_people_write_them() {
    for shape in
        ["2,3,10", "2x3x10", "[2, 3, 10]", "(2, 3, 10,)", "2 3 1_0", "torch.Size([2, 3, 10])"]
    {
        let quoted = report(command("bench --seconds 0 --layout last --shape").arg(shape));
        assert_eq!(quoted["results"][0]["shape"], json!([2, 3, 10]), "{shape}");
        assert_eq!(bench(&format!("--shape {shape}"))["results"][1]["shape"], json!([2, 3, 10]));
    }
}

#[test]
fn costs_and_floors_follow_the_case() {
    let (elements, channels) = (2 * 8 * 25, 8);
    let step = 17 * elements + 11 * channels;
    for (arguments, flops, tensors, floor) in [
        ("", step, 5, 5),
        ("--residual", step, 7, 7),
        ("--cache-mb 0", step, 5, 8),
        ("--cache-mb 0 --residual", step, 7, 10),
        ("--cache-mb 0 --pass inference", 2 * elements, 2, 2),
        ("--pass inference --residual", 2 * elements, 3, 3),
    ] {
        let row = &bench(&format!("--shape 2,8,5,5 {arguments}"))["results"][1];
        let found = json!([row["flops"], row["bytes"], row["floor_tensors"]]);
        assert_eq!(found, json!([flops, tensors * elements * 4, floor]), "{arguments}");
    }
    // One channel fits in the cache, but with channels last it is spread over the whole tensor.
    let results = &bench("--shape 4,64,32,32 --cache-mb 1")["results"];
    assert_eq!([&results[0]["floor_tensors"], &results[1]["floor_tensors"]], [5, 8]);
    let packed = "--op instance --shape 20000,16 --cache-mb 1 --offsets 0,0,0,20000";
    assert_eq!(bench(packed)["results"][0]["floor_tensors"], 8);
}

#[test]
fn threads_and_levels_are_obeyed() {
    for level in SimdLevel::available() {
        let report = bench(&format!("--shape 64,64 --threads 3 --level {level}"));
        assert_eq!(json!([report["threads"], report["level"]]), json!([3, level.name()]));
    }
}

#[test]
fn with_no_subcommand_it_prints_a_benchmark_table() {
    let table = stdout(&mut command("--op folded --layout first --seconds 0"));
    assert!(table.contains("GB/s") && table.contains("[1,1024,7,7]"), "{table}");
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, expected) in [
        ("--shape 2,three", "--shape: expected whole numbers, found \"three\""),
        ("--shape 2,-3", "found \"-3\""),
        ("--shape 2,0", "--shape: expected sizes above 0"),
        ("--shape []", "shape: expected at least 2 axes, found []"),
        ("--shape 4294967296,4294967296", "shape: expected at most"),
        ("--shape 100000,100000,100000", "cannot allocate"),
        ("--shape 1000000000,1000000000 --dtype f64", "cannot allocate"),
        ("--op sparse --shape 2,3,4", "shape: expected [sites, planes]"),
        ("--op group --shape 2,6,5 --groups 4", "groups: expected a divisor of the 6 channels"),
        ("--op data --shape 2,6 --slots 4", "slot_dim: expected a divisor of the 6 columns"),
        ("--op instance --shape 9,2 --offsets 0,7,5,9", "offsets: expected entries that never"),
        ("--op layer --mask 0.5", "--mask: expected --op batch or"),
        ("--groups 2", "--groups: expected --op group, found --op batch"),
        ("--op weight", "expected one of batch, sparse"),
        ("--mask 60", "expected 0 to 1"),
        ("--dtype i8", "f32, f64, f16 or bf16"),
        ("--threads 0", "--threads"),
        ("--seconds nan", "--seconds"),
    ] {
        let Output { status, stderr, .. } =
            command(&format!("bench {arguments}")).output().unwrap();
        let message = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)) && message.contains(expected), "{message}");
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    for arguments in ["bench --shape 4,4", "bench --shape 4,4 --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let Output { status, stderr, .. } = command(arguments).stdout(writer).output().unwrap();
        assert_eq!((status.code(), stderr), (Some(141), Vec::new()));
    }
}

#[test]
fn check_passes_at_every_level() {
    let report = report(&mut command("check --random 50 --seed 123"));
    let levels = report["levels"].as_array().unwrap();
    assert_eq!(levels.len(), SimdLevel::available().count());
    assert!(
        levels
            .iter()
            .all(|level| level["passed"].as_u64() > Some(80) && level["failures"] == json!([]))
    );
}
