/// It also stands in for librdkafka's `malloc`, whose threads free what others allocated.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    rotwatch::run()
}
