//! Tells the kernels when they are compiled without optimisation. Forced inlining and specialised
//! loops then gain nothing, and would cost minutes of compiling and very large stack frames.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(unoptimized)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level == "0") {
        println!("cargo::rustc-cfg=unoptimized");
    }
}
