//! A short list, newest last, whose older items are stored apart and seldom.
//!
//! The head record is written with nearly every event, so it holds only the items that are new.
//! In memory too the items are postcard's bytes, which take a third of the room and are stored by copying.

use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::domain::units::hash;

/// Doubling would leave most full lists with a third of their room unused.
const SPARE_BYTES: usize = 64;

#[derive(Debug, Clone)]
pub struct Recent<T> {
    bytes: Vec<u8>,
    len: u32,
    /// Where the last item starts.
    newest_at: u32,
    /// How many of the first items are the archive's last ones, and where they end.
    archived: u32,
    archived_bytes: u32,
    items: PhantomData<T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { bytes: Vec::new(), len: 0, newest_at: 0, archived: 0, archived_bytes: 0, items: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Recent<T> {
    pub fn iter(&self) -> impl Iterator<Item = T> {
        let mut rest = &self.bytes[..];
        (0..self.len).map_while(move |_| take(&mut rest))
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn newest(&self) -> Option<T> {
        take(&mut &self.bytes[self.newest_at as usize..])
    }

    /// False if no item starts with `start`. It reads no item, so it is far quicker than `iter`.
    pub fn may_hold(&self, start: ShortHash) -> bool {
        let mut room = [0; 10];
        let sought = &*postcard::to_slice(&start, &mut room).expect("a varint has at most ten bytes");
        let mut ends = memchr::memchr_iter(sought[sought.len() - 1], &self.bytes);
        ends.any(|end| self.bytes[..=end].ends_with(sought))
    }

    pub fn push(&mut self, item: &T) {
        if self.bytes.capacity() - self.bytes.len() < SPARE_BYTES / 2 {
            self.bytes.reserve_exact(SPARE_BYTES);
        }
        (self.len, self.newest_at) = (self.len + 1, self.bytes.len() as u32);
        append(&mut self.bytes, item);
    }

    /// Keeps its room, so that filling it again takes no allocation.
    pub fn clear(&mut self) {
        self.bytes.clear();
        *self = Self { bytes: std::mem::take(&mut self.bytes), ..Self::default() };
    }

    /// Appends, and keeps only the latest `most` items.
    pub fn remember(&mut self, item: &T, most: usize) {
        while self.len as usize >= most && self.forget_oldest_if(|_| true).is_some() {}
        self.push(item);
    }

    pub fn forget_oldest_if(&mut self, goes: impl FnOnce(&T) -> bool) -> Option<T> {
        let mut rest = &self.bytes[..];
        let item = take(&mut rest).filter(goes)?;
        let size = self.bytes.len() - rest.len();
        self.bytes.drain(..size);
        self.len -= 1;
        self.newest_at = self.newest_at.saturating_sub(size as u32);
        self.archived = self.archived.saturating_sub(1);
        self.archived_bytes = self.archived_bytes.saturating_sub(size as u32);
        Some(item)
    }

    /// The newest item is never in the archive, so this leaves the archive good.
    pub fn replace_newest(&mut self, item: &T) {
        self.bytes.truncate(self.newest_at as usize);
        self.len = self.len.saturating_sub(1);
        self.push(item);
    }

    /// Any other change, which may not touch the items before `position`.
    pub fn edit_from(&mut self, position: usize, change: impl FnOnce(&mut Vec<T>)) {
        let mut items = Vec::from_iter(self.iter());
        change(&mut items);
        let mut edited = Self::from_iter(items);
        if position >= self.archived as usize && edited.len > self.archived {
            (edited.archived, edited.archived_bytes) = (self.archived, self.archived_bytes);
        }
        *self = edited;
    }

    pub fn unarchived(&self) -> usize {
        (self.len - self.archived) as usize
    }

    /// Leaves out the newest item, which is the likeliest to change.
    pub fn archive(&mut self) {
        (self.archived, self.archived_bytes) = (self.len.saturating_sub(1), self.newest_at);
    }

    pub fn write_archive(&self, archive: &mut Vec<u8>) {
        append(archive, &self.archived);
        archive.extend_from_slice(&self.bytes[..self.archived_bytes as usize]);
    }

    /// Completes a list that was read from a head. None if `archive` doesn't start with the one it refers to.
    pub fn rejoin(&mut self, archive: &mut &[u8]) -> Option<()> {
        let forgotten = take::<u32>(archive)?.checked_sub(self.archived)?;
        Self::split_off(archive, forgotten)?;
        let (older, _) = Self::split_off(archive, self.archived)?;
        self.archived_bytes = older.len() as u32;
        self.newest_at += self.archived_bytes;
        self.len += self.archived;
        self.bytes = [older, &self.bytes].concat();
        Some(())
    }

    /// The first `count` items' bytes, and where the last of them starts. None if they are damaged.
    fn split_off<'a>(bytes: &mut &'a [u8], count: u32) -> Option<(&'a [u8], u32)> {
        let (all, mut last_at) = (*bytes, 0);
        for _ in 0..count {
            last_at = all.len() - bytes.len();
            take::<T>(bytes)?;
        }
        Some((&all[..all.len() - bytes.len()], last_at as u32))
    }

    fn from_head(mut head: &[u8]) -> Option<Self> {
        let (archived, len) = take(&mut head).filter(|&(archived, len)| archived == 0 || len > 0)?;
        let (bytes, newest_at) = Self::split_off(&mut head, len)?;
        Some(Self { bytes: bytes.to_vec(), len, newest_at, archived, ..Self::default() })
    }
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (item, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(item)
}

fn append(bytes: &mut Vec<u8>, item: &impl Serialize) {
    struct Bytewise<'a>(&'a mut Vec<u8>);
    // Varints are too short to be worth a call to `memcpy`.
    impl postcard::ser_flavors::Flavor for Bytewise<'_> {
        type Output = ();

        fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
            self.0.push(byte);
            Ok(())
        }

        fn finalize(self) -> postcard::Result<()> {
            Ok(())
        }
    }
    postcard::serialize_with_flavor(item, Bytewise(bytes)).expect("a list's items serialize");
}

impl<T: Serialize + DeserializeOwned> FromIterator<T> for Recent<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|item| list.push(&item));
        list
    }
}

impl<T> Serialize for Recent<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let items = &self.bytes[self.archived_bytes as usize..];
        let mut head = Vec::with_capacity(2 * size_of::<u64>() + items.len());
        append(&mut head, &(self.archived, self.len - self.archived));
        head.extend_from_slice(items);
        serializer.serialize_bytes(&head)
    }
}

impl<'de, T: Serialize + DeserializeOwned> Deserialize<'de> for Recent<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Stored<T>(PhantomData<T>);
        impl<'de, T: Serialize + DeserializeOwned> Visitor<'de> for Stored<T> {
            type Value = Recent<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("a list")
            }

            fn visit_bytes<E: de::Error>(self, head: &[u8]) -> Result<Recent<T>, E> {
                Recent::from_head(head).ok_or_else(|| E::custom("a list's items can't be read"))
            }
        }
        deserializer.deserialize_bytes(Stored(PhantomData))
    }
}

/// Stands for an id in seven bytes. A new id is taken for one of 20,000 others once in 28 billion times.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "u64", into = "u64")]
pub struct ShortHash(u64);

impl ShortHash {
    pub fn of(id: &str) -> Self {
        hash(id).into()
    }
}

impl From<u64> for ShortHash {
    fn from(hash: u64) -> Self {
        Self(hash % (1 << 49))
    }
}

impl From<ShortHash> for u64 {
    fn from(hash: ShortHash) -> Self {
        hash.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn restored(list: &Recent<u64>, mut archive: &[u8]) -> Option<Recent<u64>> {
        let mut read: Recent<u64> = rmp_serde::from_slice(&rmp_serde::to_vec(list).unwrap()).unwrap();
        read.rejoin(&mut archive).map(|()| read)
    }

    proptest! {
        #[test]
        fn a_list_holds_what_a_vector_would_across_restores(steps in vec((0..8, 0..49_u32, any::<u64>()), 0..120)) {
            let (mut list, mut plain, mut archive) = (Recent::default(), Vec::new(), vec![0]);
            for (step, shift, bits) in steps {
                let item = bits >> 15 >> shift;
                match step {
                    0 if !plain.is_empty() => {
                        list.replace_newest(&item);
                        *plain.last_mut().unwrap() = item;
                    }
                    1 => assert_eq!(list.forget_oldest_if(|_| true), (!plain.is_empty()).then(|| plain.remove(0))),
                    2 => {
                        let at = shift as usize % (plain.len() + 1);
                        list.edit_from(at, |items| items.insert(at, item));
                        plain.insert(at, item);
                    }
                    3 => {
                        list.archive();
                        archive.clear();
                        list.write_archive(&mut archive);
                    }
                    4 => list = restored(&list, &archive).unwrap(),
                    _ => {
                        list.remember(&item, 9);
                        plain.push(item);
                        plain.drain(..plain.len().saturating_sub(9));
                    }
                }
                assert_eq!(Vec::from_iter(list.iter()), plain);
                assert_eq!(list.newest(), plain.last().copied());
                assert!(plain.iter().all(|item| list.may_hold((*item).into())));
            }
        }
    }

    #[test]
    fn an_archive_that_is_cut_short_or_too_small_is_refused() {
        let (mut list, mut archive) = (Recent::from_iter([1 << 40, 2, 1 << 20, 4]), Vec::new());
        list.archive();
        list.write_archive(&mut archive);
        assert!(restored(&list, &archive).is_some());
        assert!((0..archive.len()).all(|length| restored(&list, &archive[..length]).is_none()));
        assert!(restored(&list, &[2, 7, 7]).is_none());
    }
}
