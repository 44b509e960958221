//! What reading a file gives, whatever its format.

use std::io;

use super::codec::BadRecord;
use crate::domain::event::Event;

/// What is said of some other JSON file in a folder.
pub const FOREIGN: &str = "this is neither events nor a transcript, and was skipped";

/// Whether any JSON at all would get this error, so that the file may never have been meant for us.
pub fn may_be_foreign(why: &BadRecord) -> bool {
    why.field.as_deref() == Some("type")
}

#[derive(Debug, PartialEq)]
pub enum Item {
    Event {
        line: usize,
        event: Box<Event>,
    },
    Bad {
        line: usize,
        why: BadRecord,
    },
    /// Something was read in a way that the user should know of.
    Note {
        line: usize,
        text: String,
    },
}

pub type Items<'a> = Box<dyn Iterator<Item = io::Result<Item>> + 'a>;
