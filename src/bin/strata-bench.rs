//! The `strata-bench` program.

fn main() -> std::process::ExitCode {
    strata_system::survive_large_files();
    strata_harness::main(option_env!("STRATA_COMMIT"))
}
