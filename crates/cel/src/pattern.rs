//! Regular expressions in Go's dialect, compiled once for all the schemas and rules that repeat them.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;
use regex::{Regex, RegexBuilder};

const MAX_CACHED: usize = 512;
const MAX_COMPILED_BYTES: usize = 2 << 20;

pub fn compile(pattern: &str) -> Result<Arc<Regex>, String> {
    static CACHE: LazyLock<RwLock<HashMap<String, Arc<Regex>>>> = LazyLock::new(RwLock::default);
    if let Some(known) = CACHE.read().get(pattern) {
        return Ok(known.clone());
    }
    let built = RegexBuilder::new(&translate(pattern)).octal(true).size_limit(MAX_COMPILED_BYTES).build();
    let compiled =
        Arc::new(built.map_err(|error| {
            format!("error parsing regexp: {}", error.to_string().lines().last().unwrap_or_default())
        })?);
    let mut cache = CACHE.write();
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    cache.insert(pattern.into(), compiled.clone());
    Ok(compiled)
}

/// Go's `\d`, `\w`, `\s` and `\b` are ASCII, and it takes literally some signs that the `regex` crate gives a meaning.
fn translate(pattern: &str) -> String {
    let (mut output, mut rest, mut class_start) = (String::new(), pattern, None);
    while let Some(letter) = rest.chars().next() {
        rest = &rest[letter.len_utf8()..];
        let is_repetition = || {
            rest.split_once('}').is_some_and(|(bounds, _)| {
                bounds.starts_with(|first: char| first.is_ascii_digit())
                    && bounds.bytes().all(|byte| byte.is_ascii_digit() || byte == b',')
            })
        };
        match letter {
            '\\' => rest = escape(rest, &mut output),
            '[' if class_start.is_none() => {
                output.push('[');
                if let Some(after) = rest.strip_prefix('^') {
                    (output, rest) = (output + "^", after);
                }
                class_start = Some(output.len());
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                let (name, after) = rest.split_once(":]").unwrap_or_default();
                (output, rest) = (format!("{output}[{name}:]"), after);
            }
            ']' if class_start.is_some_and(|start| start < output.len()) => {
                (class_start, output) = (None, output + "]")
            }
            '-' if class_start.is_some()
                && (output.ends_with(":]]")
                    || output.ends_with('-') && !output.ends_with("\\-")
                    || rest.starts_with('-') && class_start == Some(output.len())) =>
            {
                output += "\\-"
            }
            '[' | ']' | '&' | '~' => output.extend(['\\', letter]),
            '{' if !is_repetition() => output += "\\{",
            _ => output.push(letter),
        }
    }
    output
}

/// Translates what follows a backslash, and gives the rest.
fn escape<'a>(text: &'a str, output: &mut String) -> &'a str {
    let Some(letter) = text.chars().next() else {
        output.push('\\');
        return text;
    };
    let rest = &text[letter.len_utf8()..];
    let class = [('d', "digit"), ('w', "word"), ('s', "space")]
        .into_iter()
        .find(|(short, _)| *short == letter.to_ascii_lowercase());
    let (translated, rest) = match (letter, class) {
        (_, Some((_, name))) => (format!("[[:{}{name}:]]", if letter.is_uppercase() { "^" } else { "" }), rest),
        ('b' | 'B', _) => (format!("(?-u:\\{letter})"), rest),
        ('<' | '>', _) => (letter.into(), rest),
        ('Q', _) => rest
            .split_once("\\E")
            .or(Some((rest, "")))
            .map(|(literal, after)| (regex::escape(literal), after))
            .unwrap_or_default(),
        ('p' | 'P' | 'x', _) if rest.starts_with('{') => rest
            .split_once('}')
            .map(|(name, after)| (format!("\\{letter}{name}}}"), after))
            .unwrap_or((format!("\\{letter}"), rest)),
        _ => (format!("\\{letter}"), rest),
    };
    output.push_str(&translated);
    rest
}
