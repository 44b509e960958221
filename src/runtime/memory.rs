//! How much memory this process may use, and how much of that its sessions may.

use std::fs;
use std::path::Path;

use crate::config::Limits;
use crate::scoring::engine::Load;

/// Where there is no `/proc` to ask.
const ASSUMED_BYTES: usize = 4 << 30;

/// Sessions get half by default. The rest is for batches, requests, restores and the allocator's slack.
pub fn session_limit(limits: &Limits) -> Load {
    let half = || available(Path::new("/")).unwrap_or(ASSUMED_BYTES) / 2;
    let bytes = limits.memory_mb.map_or_else(half, |megabytes| megabytes.get().saturating_mul(1 << 20));
    tracing::info!(memory_mb = bytes >> 20, "sessions may take this much memory");
    Load { sessions: limits.agents.map_or(usize::MAX, Into::into), bytes }
}

/// The least of the machine's memory and the limits of this process's control groups.
/// A file that is missing, or says `max`, sets no limit.
fn available(root: &Path) -> Option<usize> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let machine = read("proc/meminfo".as_ref()).lines().find_map(|line| {
        line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
    });
    let groups = read("proc/self/cgroup".as_ref());
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some(("sys/fs/cgroup", group, "memory.max")),
        ("memory", group) => Some(("sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    // A parent's limit binds too, and a container may see its own group as the root.
    let paths = files.flat_map(|(mount, group, file)| {
        Path::new(group).ancestors().map(move |group| Path::new(mount).join(group).join(file))
    });
    paths.filter_map(|path| read(&path).trim().parse().ok()).chain(machine).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn among(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        available(root.path())
    }

    #[test]
    fn the_tightest_limit_of_either_kind_of_control_group_counts() {
        let machine = ("proc/meminfo", "MemTotal:  8 kB\nMemFree:  1 kB\n");
        let (own, parent) = ("sys/fs/cgroup/pod/app/memory.max", "sys/fs/cgroup/pod/memory.max");
        let nested = ("proc/self/cgroup", "0::/pod/app\n");
        assert_eq!(among(&[machine, nested, (own, "max\n")]), Some(8192));
        assert_eq!(among(&[machine, nested, (own, "max\n"), (parent, "4096\n")]), Some(4096));
        assert_eq!(
            among(&[machine, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "512\n")]),
            Some(512)
        );
        let old = ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
        assert_eq!(
            among(&[machine, old, ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1024\n")]),
            Some(1024)
        );
        assert_eq!(among(&[]), None);
    }
}
