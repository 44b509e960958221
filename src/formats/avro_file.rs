//! Avro container files. They hold events, and a record's number stands in for its line.

use std::io::{self, BufRead, Cursor, Read};

use super::item::{Item, Items};
use crate::formats::codec::avro::container::{Container, MAGIC};
use crate::formats::embedding;

/// Reads `input` if it is such a file, and otherwise hands all of it to `other`.
pub fn read_or<'a, I: Iterator<Item = io::Result<Item>> + 'a>(
    mut input: impl BufRead + 'a,
    other: impl FnOnce(Box<dyn BufRead + 'a>) -> I,
) -> io::Result<Items<'a>> {
    let mut start = Vec::new();
    input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
    if start != MAGIC {
        return Ok(Box::new(other(Box::new(Cursor::new(start).chain(input)))));
    }
    let mut records = Container::open(input)?.with(embedding::model()).peekable();
    let note = || Ok(Item::Note { line: 1, text: "there are no records in it".into() });
    let note = records.peek().is_none().then(note);
    let items = records.map(|record| {
        record.map(|(line, event)| match event {
            Ok(event) => Item::Event { line, event: event.into() },
            Err(why) => Item::Bad { line, why },
        })
    });
    Ok(Box::new(note.into_iter().chain(items)))
}
