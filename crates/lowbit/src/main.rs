//! The `lowbit` command.

fn main() -> std::process::ExitCode {
    lowbit::cli::main(std::env::args_os()).into()
}
