//! Whether a store has room to write.

use indicatif::HumanBytes;

use crate::observe::finding::Finding;

/// Less than one full batch of reports and its log may need.
const FULL_BYTES: u64 = 64 << 20;
const LOW_BYTES: u64 = 1 << 30;

pub fn room(store: &str, free_bytes: u64) -> Finding {
    let (free, fix) = (HumanBytes(free_bytes), "free some space, or lower history.retention_days");
    match free_bytes {
        ..FULL_BYTES => Finding::problem(format!("the disk of {store} is full: {free} free"), fix),
        FULL_BYTES..LOW_BYTES => Finding::warning(format!("the disk of {store} has only {free} free"), fix),
        _ => Finding::ok(format!("the disk of {store} has {free} free")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::finding::Verdict;

    #[test]
    fn a_full_disk_is_a_problem_and_a_nearly_full_one_a_warning() {
        let verdicts = [0, 200 << 20, 5 << 30].map(|free| room("a.db", free).status);
        assert_eq!(verdicts, [Verdict::Problem, Verdict::Warning, Verdict::Ok]);
    }
}
