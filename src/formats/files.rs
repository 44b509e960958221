//! Finding files, and reading them as people save them: gzipped, in UTF-16, or with a byte-order mark.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

/// The endings of the files that are taken from a folder, and of those among them that can be followed.
pub const DATA: &[&str] = &["json", "jsonl", "ndjson", "avro", "pb", "binpb", "gz"];
pub const PLAIN: &[&str] = DATA.split_at(3).0;
/// What Claude Code keeps beside its transcripts.
const SIDE_FILES: &[&str] = &["sessions-index.json", "tool-results"];
const ARCHIVES: &[(&str, &[u8])] =
    &[("zip", b"PK\x03\x04"), ("xz", b"\xfd7zX"), ("zstd", b"\x28\xb5\x2f\xfd"), ("bzip2", b"BZh")];

/// `path` itself, or if it is a folder the files under it that have one of `endings`, by name.
pub fn list(path: &Path, endings: &[&str]) -> Vec<Result<PathBuf, (PathBuf, io::Error)>> {
    if !path.is_dir() {
        return vec![Ok(path.to_owned())];
    }
    let mut entries = match fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Ok(entries) => entries,
        Err(error) => return vec![Err((path.to_owned(), error))],
    };
    entries.sort_by_cached_key(fs::DirEntry::file_name);
    let mut found = Vec::new();
    for entry in entries {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_lowercase());
        // macOS leaves a `._` twin of each file in archives and on shared disks.
        if name.starts_with("._") || name.ends_with(".meta.json") || SIDE_FILES.contains(&&*name) {
            continue;
        }
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(list(&path, endings));
        } else if name.rsplit_once('.').is_some_and(|(_, ending)| endings.contains(&ending)) {
            found.push(Ok(path));
        }
    }
    found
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
    // A zero so early is UTF-16 or some binary format.
    let is_coded =
        matches!(start, [0x1f, 0x8b, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]);
    !is_coded && !start.starts_with(b"Obj\x01") && !ARCHIVES.iter().any(|(_, magic)| start.starts_with(magic))
}

/// The input as UTF-8. A leading mark is left for the reader to skip.
pub fn decoded<'a>(input: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let (start, input) = peek(input)?;
    match start[..] {
        [0x1f, 0x8b, ..] => {
            let (start, input) = peek(MultiGzDecoder::new(input))?;
            as_utf8(&start, input)
        }
        _ => as_utf8(&start, input),
    }
}

fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl BufRead)> {
    let mut start = Vec::new();
    input.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), BufReader::with_capacity(1 << 16, Cursor::new(start).chain(input))))
}

fn as_utf8<'a>(start: &[u8], mut input: impl BufRead + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    if let Some((name, _)) = ARCHIVES.iter().find(|(_, magic)| start.starts_with(magic)) {
        return Err(io::Error::other(format!("it is packed with {name}: unpack it, or use gzip")));
    }
    let unit = match start {
        [0xff, 0xfe, ..] | [b'{' | b'[', 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, b'{' | b'[', ..] => u16::from_be_bytes,
        _ => return Ok(Box::new(input)),
    };
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    let units = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit));
    Ok(Box::new(Cursor::new(String::from_utf16_lossy(&units))))
}

pub fn read_text(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(decoded(File::open(path)?)?)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
