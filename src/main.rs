fn main() -> std::process::ExitCode {
    rotwatch::run()
}
