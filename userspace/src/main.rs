//! The `sysprof-rs` command.

fn main() -> std::process::ExitCode {
    sysprof_rs::run_command_line()
}
