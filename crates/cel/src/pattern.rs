//! Regular expressions in Go's dialect, compiled once for all the schemas and rules that repeat them.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;
use regex::{Regex, RegexBuilder};

/// A pattern is weighed as the first of these sizes that it compiles within.
const SIZE_CLASSES: [usize; 2] = [64 << 10, 2 << 20];
const MAX_CACHED_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Cache {
    compiled: HashMap<String, Arc<Regex>>,
    bytes: usize,
}

pub fn compile(pattern: &str) -> Result<Arc<Regex>, String> {
    compile_weighed(pattern).0
}

/// Also gives the bytes that compiling took, which are none for a known pattern.
pub(crate) fn compile_weighed(pattern: &str) -> (Result<Arc<Regex>, String>, usize) {
    static CACHE: LazyLock<RwLock<Cache>> = LazyLock::new(RwLock::default);
    if let Some(known) = CACHE.read().compiled.get(pattern) {
        return (Ok(known.clone()), 0);
    }
    let (translated, [small, large]) = (translate(pattern), SIZE_CLASSES);
    let build = |bytes| (RegexBuilder::new(&translated).octal(true).size_limit(bytes).build(), bytes);
    let (built, bytes) = match build(small) {
        (Err(regex::Error::CompiledTooBig(_)), _) => build(large),
        outcome => outcome,
    };
    let built = built
        .map(Arc::new)
        .map_err(|error| format!("error parsing regexp: {}", error.to_string().lines().last().unwrap_or_default()));
    if let Ok(compiled) = &built {
        let mut cache = CACHE.write();
        if cache.bytes >= MAX_CACHED_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += bytes + pattern.len();
        cache.compiled.insert(pattern.into(), compiled.clone());
    }
    (built, bytes)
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
