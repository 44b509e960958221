//! Finding files, and reading them as people save them: packed, in UTF-16, or with a byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use walkdir::{DirEntry, WalkDir};

use super::codec::{json, zstd};

/// The endings of the files that are taken from a folder, and of those among them that can be followed.
pub const DATA: &[&str] = &["json", "jsonl", "ndjson", "avro", "pb", "binpb", "gz", "zst"];
pub const PLAIN: &[&str] = DATA.split_at(3).0;
/// What Claude Code keeps beside its transcripts.
const SIDE_FILES: &[&str] = &["sessions-index.json", "tool-results"];
const GZIP: &[u8] = b"\x1f\x8b";
/// Kinds of packing that aren't read.
const ARCHIVES: &[(&str, &[u8])] = &[("zip", b"PK\x03\x04"), ("xz", b"\xfd7zX"), ("bzip2", b"BZh")];

/// `path` itself, or if it is a folder the files under it that have one of `endings`, by name.
pub fn list(path: &Path, endings: &[&str]) -> Vec<Result<PathBuf, (PathBuf, io::Error)>> {
    list_where(path, &|name| name.rsplit_once('.').is_some_and(|(_, ending)| endings.contains(&ending)))
}

/// As `list`. `has_wanted_name` gets each file's name in lower case.
pub fn list_where(
    path: &Path,
    has_wanted_name: &dyn Fn(&str) -> bool,
) -> Vec<Result<PathBuf, (PathBuf, io::Error)>> {
    if !path.is_dir() {
        return vec![Ok(path.to_owned())];
    }
    let name = |entry: &DirEntry| entry.file_name().to_string_lossy().to_lowercase();
    // macOS leaves a `._` twin of each file in archives and on shared disks.
    let is_side_file =
        |name: &str| name.starts_with("._") || name.ends_with(".meta.json") || SIDE_FILES.contains(&name);
    let is_wanted = |entry: &DirEntry| !entry.file_type().is_dir() && has_wanted_name(&name(entry));
    let entries = WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter();
    let found = entries.filter_entry(|entry| !is_side_file(&name(entry))).filter_map(|entry| match entry {
        Ok(entry) => is_wanted(&entry).then(|| Ok(entry.into_path())),
        Err(error) => Some(Err((error.path().unwrap_or(path).to_owned(), error.into()))),
    });
    found.collect()
}

/// A file's name without the endings that say how it is stored.
pub fn stem(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = DATA
        .iter()
        .rev()
        .fold(&*name, |name, ending| name.strip_suffix(&format!(".{ending}")).unwrap_or(name));
    if stem.is_empty() || stem == "-" { "stdin" } else { stem }.to_owned()
}

/// Where a command keeps what it remembers from run to run. The folder may not exist yet.
pub fn state_folder(name: &str) -> io::Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.ok_or(io::Error::other("set HOME or XDG_STATE_HOME"))?.join("rotwatch").join(name))
}

/// Whether a file that starts so is text that needs no decoding.
pub fn is_plain(start: &[u8]) -> bool {
    // A zero so early is some binary format, and the other two are the marks of UTF-16.
    let is_coded = matches!(start, [0, ..] | [_, 0, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    let mut magics =
        [GZIP, zstd::MAGIC, b"Obj\x01"].into_iter().chain(ARCHIVES.iter().map(|(_, magic)| *magic));
    !is_coded && !magics.any(|magic| start.starts_with(magic))
}

/// The input unpacked, and any text in it as UTF-8 with no byte-order mark.
pub fn decoded<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    const BUFFER_BYTES: usize = 1 << 16;
    let mut start = Vec::new();
    input.by_ref().take(4).read_to_end(&mut start)?;
    if let Some((name, _)) = ARCHIVES.iter().find(|(_, magic)| start.starts_with(magic)) {
        return Err(io::Error::other(format!("it is packed with {name}: unpack it, or use gzip or zstd")));
    }
    let input = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start.clone()).chain(input));
    let unpacked: Box<dyn Read> = match &start[..] {
        zstd::MAGIC => Box::new(zstd::Decoder::new(input)),
        start if start.starts_with(GZIP) => Box::new(MultiGzDecoder::new(input)),
        _ => Box::new(input),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, json::utf8_reader(unpacked))))
}

pub fn read_text(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(decoded(File::open(path)?)?)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
