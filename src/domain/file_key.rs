//! What stands in for a file's path.

use serde::{Deserialize, Serialize, Serializer};

use crate::domain::units::hash;

const PREFIX: &str = "file:";
const FOLDERS: u32 = 3;
const FOLDER_BITS: u32 = 12;
const FOLDER_MASK: u64 = (1 << FOLDER_BITS) - 1;
const NAME_SHIFT: u32 = FOLDERS * FOLDER_BITS;

/// Hashes of a file's name and of its three nearest folders, with zero for a folder that the path leaves
/// out. Agents name one file by full and by relative paths, which a single hash would tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileKey(u64);

impl FileKey {
    /// Takes a path, or a key as `spell` writes it.
    pub fn of(path: &str) -> Self {
        if let Some(key) = path.strip_prefix(PREFIX).and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
            return Self(key);
        }
        let parts = path.rsplit(['/', '\\']).filter(|part| !matches!(*part, "" | "."));
        let mut parts = parts.take_while(|part| !matches!(*part, ".." | "~"));
        let name = hash(parts.next().unwrap_or_default()) << NAME_SHIFT;
        let folders =
            (0..FOLDERS).zip(parts).map(|(n, part)| (hash(part) % FOLDER_MASK + 1) << (n * FOLDER_BITS));
        Self(name | folders.sum::<u64>())
    }

    pub fn name(self) -> u32 {
        (self.0 >> NAME_SHIFT) as u32
    }

    /// Whether two paths agree as far as both go.
    pub fn matches(self, other: Self) -> bool {
        let agree = |n| {
            let [own, other] = [self, other].map(|key| key.0 >> (n * FOLDER_BITS) & FOLDER_MASK);
            own == other || own == 0 || other == 0
        };
        self.name() == other.name() && (0..FOLDERS).all(agree)
    }

    /// Writes keys as events carry them.
    pub fn spell<S: Serializer>(keys: &[Self], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(keys.iter().map(|key| format!("{PREFIX}{:016x}", key.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_path_matches_the_full_one_and_a_namesake_elsewhere_does_not() {
        let matches = |path| FileKey::of("/work/shop/src/cart/mod.rs").matches(FileKey::of(path));
        assert!(["./src/cart/mod.rs", "../cart/mod.rs", r"C:\shop\src\cart\mod.rs"].into_iter().all(matches));
        assert!(!["src/till/mod.rs", "tests/cart/mod.rs", "src/cart/lib.rs"].into_iter().any(matches));
    }
}
