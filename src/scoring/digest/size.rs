//! What content costs in tokens, before a provider has counted it: text, base64, images and PDFs.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem;
use serde_json::Value;

use crate::domain::units::Tokens;

/// About right for English and code. Each agent's own counts correct it.
pub const BYTES_PER_TOKEN: usize = 4;
/// Base64 has no words for a tokenizer to find. One user of Claude measured 0.93, and other models take less.
const BASE64_TOKENS_PER_BYTE: f64 = 0.8;
/// Under the width of a wrapped line of base64, and over that of nearly any name.
const LEAST_BASE64_RUN: usize = 60;
/// Providers scale an image down, so its encoding says nothing of its cost. This is about a screenshot's.
pub const IMAGE: Tokens = Tokens(1500);
/// A page is sent as its text and as an image. One user of Claude measured 94,000 for 60 pages.
const PDF_PAGE: Tokens = Tokens(1600);
/// For a PDF whose pages can't be counted, such as an encrypted one. It is a guess.
const PDF_PAGE_BYTES: usize = 50_000;
/// How much of a PDF's packed objects is unpacked in the search for pages.
const MOST_UNPACKED: usize = 16 << 20;

/// The size of text that the model reads as text.
pub fn estimate(text: &str) -> Tokens {
    let encoded = base64_bytes(text.as_bytes());
    let prose = Tokens((text.len() - encoded).div_ceil(BYTES_PER_TOKEN) as u64);
    prose + Tokens(encoded as u64).times(BASE64_TOKENS_PER_BYTE)
}

/// The size of what an event gives as text, which may be the JSON of parts that hold images and PDFs.
pub fn estimate_parts(text: &str) -> Tokens {
    let may_have_any = text.starts_with(['[', '{']) && (text.contains("image") || text.contains(PDF_START));
    if may_have_any && let Ok(mut parts) = serde_json::from_str(text) {
        let attached = take_attachments(&mut parts);
        if attached > Tokens::ZERO {
            return attached + estimate(&parts.to_string());
        }
    }
    estimate(text)
}

fn take_attachments(value: &mut Value) -> Tokens {
    if let Some(size) = attachment(value) {
        value.take();
        return size;
    }
    match value {
        Value::Array(items) => items.iter_mut().map(take_attachments).sum(),
        Value::Object(fields) => fields.values_mut().map(take_attachments).sum(),
        _ => Tokens::ZERO,
    }
}

/// `%PDF-` in base64.
const PDF_START: &str = "JVBERi";

/// The size of a message's part, if it is an image or a PDF as any provider spells one.
///
/// It must hold its data or have a provider's very shape, since a listing of files names images too.
pub fn attachment(part: &Value) -> Option<Tokens> {
    const HOLDERS: &[&str] = &["source", "inlineData", "inline_data", "file", "resource", "image_url"];
    const DATA: &[&str] = &["data", "file_data", "base64", "blob", "image", "image_url", "url"];
    const TYPES: &[&str] = &["type", "mimeType", "mime_type", "media_type", "mediaType", "mime"];

    let holder = HOLDERS.iter().filter_map(|key| part.get(key)).find(|holder| holder.is_object());
    let texts = |keys: &'static [&str]| {
        [part]
            .into_iter()
            .chain(holder)
            .flat_map(move |object| keys.iter().filter_map(|key| object.get(key)?.as_str()))
    };
    let kind = texts(TYPES).next()?;
    let data = texts(DATA).next().unwrap_or_default();
    let data = data.strip_prefix("data:").and_then(|url| url.split_once(',')).map_or(data, |(_, data)| data);
    if data.starts_with(PDF_START) {
        return Some(PDF_PAGE.times(pdf_pages(data) as f64));
    }
    let has_data = data.as_bytes().get(..LEAST_BASE64_RUN).is_some_and(|start| start.iter().all(is_base64));
    let is_linked = matches!(kind, "image_url" | "input_image") || (kind == "image" && holder.is_some());
    (is_linked || (has_data && texts(TYPES).any(|kind| kind.starts_with("image")))).then_some(IMAGE)
}

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_')
}

/// How many bytes are in long runs of base64. It looks only at one place in each stretch that could hold a run.
fn base64_bytes(text: &[u8]) -> usize {
    let (mut found, mut at) = (0, LEAST_BASE64_RUN - 1);
    while at < text.len() {
        let start = at - text[..at].iter().rev().take_while(|byte| is_base64(byte)).count();
        let end = at + text[at..].iter().take_while(|byte| is_base64(byte)).count();
        let run = &text[start..end];
        // Paths, names and hex digits lack one of the three, or nearly.
        let has = |class: fn(&u8) -> bool, one_in| {
            run.iter().filter(|byte| class(byte)).count() * one_in >= run.len()
        };
        if run.len() >= LEAST_BASE64_RUN
            && has(u8::is_ascii_uppercase, 5)
            && has(u8::is_ascii_lowercase, 5)
            && has(u8::is_ascii_digit, 30)
        {
            found += run.len();
        }
        at = end + LEAST_BASE64_RUN;
    }
    found
}

/// Counts page objects, in the file and in its packed object streams. Nothing else of a PDF is needed.
fn pdf_pages(base64: &str) -> usize {
    let mut letters = Vec::from_iter(base64.bytes().filter(is_base64));
    letters.truncate(letters.len() / 4 * 4);
    let pdf = STANDARD_NO_PAD.decode(&letters).unwrap_or_default();
    let (mut pages, mut budget, mut rest) = (page_objects(&pdf), MOST_UNPACKED, &pdf[..]);
    while let Some(stream) = after(rest, "/ObjStm").and_then(|object| after(object, "stream")) {
        let packed = &stream[..memmem::find(stream, b"endstream").unwrap_or(stream.len())];
        let objects =
            miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(packed.trim_ascii_start(), budget);
        let objects = objects.unwrap_or_else(|partial| partial.output);
        pages += page_objects(&objects);
        budget = budget.saturating_sub(objects.len());
        rest = &stream[packed.len()..];
    }
    if pages > 0 { pages } else { (letters.len() / 4 * 3).div_ceil(PDF_PAGE_BYTES) }
}

fn after<'a>(bytes: &'a [u8], word: &str) -> Option<&'a [u8]> {
    Some(&bytes[memmem::find(bytes, word.as_bytes())? + word.len()..])
}

fn page_objects(bytes: &[u8]) -> usize {
    let types = memmem::find_iter(bytes, b"/Type").map(|at| bytes[at + "/Type".len()..].trim_ascii_start());
    let rests = types.filter_map(|name| name.strip_prefix(b"/Page"));
    rests.filter(|rest| !rest.first().is_some_and(u8::is_ascii_alphabetic)).count()
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use serde_json::json;

    use super::*;
    use crate::domain::units::hash;

    fn noise(letters: usize) -> String {
        let bytes = (0..).flat_map(|number: u32| hash(&number.to_string()).to_le_bytes());
        STANDARD.encode(Vec::from_iter(bytes.take(letters / 4 * 3)))
    }

    #[test]
    fn base64_as_text_costs_far_more_than_prose_whether_or_not_it_is_wrapped() {
        let line = noise(76_000);
        assert_eq!(estimate(&format!("data:image/png;base64,{line}")), Tokens(60_806));
        let wrapped = Vec::from_iter(line.as_bytes().chunks(76)).join(&b'\n');
        assert!((59_000..62_000).contains(&estimate(str::from_utf8(&wrapped).unwrap()).0));
    }

    #[test]
    fn long_paths_names_and_rules_are_not_base64() {
        for text in
            ["/home/Dev/src/main/java/com/Example2/service/".repeat(9), "-".repeat(400), "é".repeat(200)]
        {
            assert_eq!(estimate(&text), Tokens(text.len().div_ceil(4) as u64), "{text}");
        }
    }

    #[test]
    fn an_image_costs_the_same_in_any_provider_s_spelling() {
        let (data, mime) = (noise(400_000), "image/png");
        let url = format!("data:{mime};base64,{data}");
        for part in [
            json!({"type": "image", "mimeType": mime, "data": data}),
            json!({"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}}),
            json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
            json!({"type": "input_image", "image_url": url}),
            json!({"inlineData": {"mimeType": mime, "data": data}}),
            json!({"type": "file", "mime": mime, "url": url}),
        ] {
            let size = estimate_parts(&json!({"content": [part]}).to_string());
            assert_eq!(size, IMAGE + estimate(r#"{"content":[null]}"#));
        }
    }

    #[test]
    fn a_listing_that_names_images_is_text() {
        let listing =
            json!([{"type": "image", "url": "https://example.com/a.png"}, {"mimeType": "image/png"}]);
        assert_eq!(estimate_parts(&listing.to_string()), estimate(&listing.to_string()));
    }

    #[test]
    fn a_pdf_costs_by_the_page_even_if_its_objects_are_packed() {
        let objects = format!("<< /Type /Pages /Count 7 >>{}", "<</Type/Page/Parent 2 0 R>>".repeat(7));
        let packed = miniz_oxide::deflate::compress_to_vec_zlib(objects.as_bytes(), 6);
        let stream = [b"<< /Type /ObjStm >>\nstream\r\n", &packed[..], b"\nendstream"].concat();
        for (body, pages) in [(objects.as_bytes(), 7), (&stream, 7), (&[0; 120_000], 3)] {
            let data = STANDARD.encode([b"%PDF-1.5\n", body, b"\n%%EOF\n"].concat());
            let part = json!({"type": "document", "source": {"type": "base64", "data": data}});
            assert_eq!(attachment(&part), Some(Tokens(PDF_PAGE.0 * pages)));
        }
    }
}
