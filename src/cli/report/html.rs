//! HTML that is built only from our own tags and escaped text, so users' text can't become markup.

use std::fmt;

use crate::cli::timeline::printable;

#[derive(Default)]
pub struct Html(String);

impl Html {
    /// `tag` is an element's name, then any classes, each after a dot.
    pub fn new(tag: &'static str, content: impl Into<Self>) -> Self {
        Self::with(tag, &[], content)
    }

    pub fn with(tag: &'static str, attributes: &[(&'static str, String)], content: impl Into<Self>) -> Self {
        let (name, classes) = tag.split_once('.').unwrap_or((tag, ""));
        let class = (!classes.is_empty()).then(|| ("class", classes.replace('.', " ")));
        let attribute =
            |(name, value): &(&str, String)| format!(" {name}=\"{}\"", Self::from(value.as_str()));
        let attributes = String::from_iter(class.iter().chain(attributes).map(attribute));
        Self(format!("<{name}{attributes}>{}</{name}>", content.into()))
    }
}

impl From<&str> for Html {
    fn from(text: &str) -> Self {
        Self(
            printable(text)
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;")
                .replace('"', "&quot;"),
        )
    }
}

impl From<String> for Html {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl<const N: usize> From<[Self; N]> for Html {
    fn from(parts: [Self; N]) -> Self {
        parts.into_iter().collect()
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

impl fmt::Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
