//! Keeps a proxied site's redirects and links inside the proxy's path.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use http_body_util::BodyExt;

use crate::web::{self, Response};

const URL_ATTRIBUTES: [&str; 12] = [
    "action",
    "background",
    "cite",
    "codebase",
    "data",
    "formaction",
    "href",
    "longdesc",
    "manifest",
    "poster",
    "src",
    "usemap",
];
/// A longer tag is passed on as it is.
const LONGEST_TAG: usize = 64 << 10;

fn needs_prefix(url: &[u8], prefix: &str) -> bool {
    url.starts_with(b"/") && !url.starts_with(b"//") && !url.starts_with(prefix.as_bytes())
}

/// `prefix` is the proxy's path, without a final slash.
pub fn rewrite(mut response: Response, prefix: &str) -> Response {
    // It goes into pages, so it may hold nothing that means something there.
    if !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-.:_%".contains(&byte)) {
        return response;
    }
    let headers = response.headers_mut();
    let location = headers.get(LOCATION).map(|url| url.as_bytes()).filter(|url| needs_prefix(url, prefix));
    if let Some(moved) = location.and_then(|url| [prefix.as_bytes(), url].concat().try_into().ok()) {
        headers.insert(LOCATION, moved);
    }
    if !headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
        || headers.contains_key(CONTENT_ENCODING)
    {
        return response;
    }
    headers.remove(CONTENT_LENGTH);
    let mut page = Page { prefix: prefix.into(), tag: Vec::new() };
    response.map(|body| {
        let chunks = body.into_data_stream().map_ok(Some).chain(futures_util::stream::iter([Ok(None)]));
        web::streamed(chunks.map_ok(move |chunk| page.feed(chunk)).map_err(anyhow::Error::from))
    })
}

struct Page {
    prefix: String,
    /// The tag that has been opened and not yet closed.
    tag: Vec<u8>,
}

impl Page {
    /// `None` is the end of the page.
    fn feed(&mut self, chunk: Option<Bytes>) -> Bytes {
        let Some(chunk) = chunk else { return std::mem::take(&mut self.tag).into() };
        let mut output = Vec::with_capacity(chunk.len());
        for &byte in &chunk {
            let is_no_tag = self.tag.len() == 1 && !byte.is_ascii_alphabetic() || self.tag.len() > LONGEST_TAG;
            if byte == b'<' || is_no_tag {
                output.append(&mut self.tag);
            }
            if byte == b'<' || !self.tag.is_empty() { &mut self.tag } else { &mut output }.push(byte);
            if byte == b'>' {
                self.flush_tag(&mut output);
            }
        }
        output.into()
    }

    fn flush_tag(&mut self, output: &mut Vec<u8>) {
        let mut copied = 0;
        for equals in (0..self.tag.len()).filter(|at| self.tag[*at] == b'=') {
            let before = &self.tag[equals.saturating_sub(16)..equals];
            let name = before.rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
            let url_at = equals + 1 + usize::from(matches!(self.tag.get(equals + 1), Some(b'"' | b'\'')));
            if URL_ATTRIBUTES.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
                && needs_prefix(&self.tag[url_at..], &self.prefix)
            {
                output.extend(self.tag[copied..url_at].iter().chain(self.prefix.as_bytes()));
                copied = url_at;
            }
        }
        output.extend(&self.tag[copied..]);
        self.tag.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rooted_links_move_wherever_the_chunks_are_cut() {
        let page =
            r#"1 < 2 href="/text" <A HREF='/a'><img alt="/b" src=/c><a href="//x/d"><a href="e"><a href="/p/f"><a hr"#;
        let expected = page.replace("'/a", "'/p/a").replace("=/c", "=/p/c");
        for size in 1..page.len() {
            let mut rewriter = Page { prefix: "/p".into(), tag: Vec::new() };
            let chunks = page.as_bytes().chunks(size).map(|chunk| Some(Bytes::copy_from_slice(chunk))).chain([None]);
            assert_eq!(String::from_utf8(chunks.flat_map(|chunk| rewriter.feed(chunk)).collect()).unwrap(), expected);
        }
    }
}
