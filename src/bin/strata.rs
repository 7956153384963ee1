//! The `strata` program.

fn main() -> std::process::ExitCode {
    strata_system::survive_large_files();
    strata_cli::main()
}
