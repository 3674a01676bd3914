//! The syntax of names. Each check gives what is wrong, in the words that kubectl users know.

pub type Problem = Option<&'static str>;

fn is_word(text: &str, is_edge: impl Fn(u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(|first| is_edge(*first))
        && bytes.last().is_some_and(|last| is_edge(*last))
        && bytes.iter().all(|byte| is_edge(*byte) || inner.contains(byte))
}

fn is_dns_word(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

fn is_label_word(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_alphanumeric(), b"-_.")
}

fn first_of<const N: usize>(checks: [(bool, &'static str); N]) -> Problem {
    checks.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem)
}

pub fn dns_label(text: &str) -> Problem {
    first_of([
        (text.len() <= 63, "must be no more than 63 characters"),
        (
            is_dns_word(text),
            "a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-', and must start \
             and end with an alphanumeric character (e.g. 'my-name')",
        ),
    ])
}

pub fn dns_1035_label(text: &str) -> Problem {
    first_of([
        (text.len() <= 63, "must be no more than 63 characters"),
        (
            is_dns_word(text) && text.starts_with(|first: char| first.is_ascii_lowercase()),
            "a DNS-1035 label must consist of lower case alphanumeric characters or '-', start with an alphabetic \
             character, and end with an alphanumeric character (e.g. 'my-name')",
        ),
    ])
}

pub fn dns_subdomain(text: &str) -> Problem {
    first_of([
        (text.len() <= 253, "must be no more than 253 characters"),
        (
            text.split('.').all(is_dns_word),
            "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' or '.', and must \
             start and end with an alphanumeric character (e.g. 'example.com')",
        ),
    ])
}

/// The key of a label or an annotation: a name, after an optional `domain/`.
pub fn qualified_name(text: &str) -> Problem {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    first_of([
        (prefix.and_then(dns_subdomain).is_none(), "prefix part must be a lowercase RFC 1123 subdomain"),
        (name.len() <= 63, "name part must be no more than 63 characters"),
        (
            is_label_word(name),
            "name part must consist of alphanumeric characters, '-', '_' or '.', and must start and end with an \
             alphanumeric character (e.g. 'MyName' or 'example.com/my.name')",
        ),
    ])
}

pub fn label_value(text: &str) -> Problem {
    first_of([
        (text.len() <= 63, "must be no more than 63 characters"),
        (
            text.is_empty() || is_label_word(text),
            "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' or '.', and must \
             start and end with an alphanumeric character (e.g. 'my_value')",
        ),
    ])
}

/// Any name that can be one segment of a URL's path.
pub fn path_segment(text: &str) -> Problem {
    first_of([
        (text != "." && text != "..", "may not be '.' or '..'"),
        (!text.contains(['/', '%']), "may not contain '/' or '%'"),
    ])
}

pub fn port_name(text: &str) -> Problem {
    first_of([
        (text.len() <= 15, "must be no more than 15 characters"),
        (is_dns_word(text), "must contain only alpha-numeric characters (a-z, 0-9), and hyphens (-) between them"),
        (text.contains(|letter: char| letter.is_ascii_lowercase()), "must contain at least one letter (a-z)"),
        (!text.contains("--"), "must not contain consecutive hyphens"),
    ])
}

/// A key of a ConfigMap or a Secret, which may become a file's name.
pub fn config_key(text: &str) -> Problem {
    first_of([
        (text.len() <= 253, "must be no more than 253 characters"),
        (
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)),
            "a valid config key must consist of alphanumeric characters, '-', '_' or '.' (e.g. 'key.name')",
        ),
        (text != "." && !text.starts_with(".."), "must not be '.' or start with '..'"),
    ])
}

/// Five characters with no vowel and no digit that looks like one, so that no generated name spells a word.
pub fn suffix(mut entropy: u64) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let mut next = || {
        let letter = ALPHABET[(entropy % ALPHABET.len() as u64) as usize];
        entropy /= ALPHABET.len() as u64;
        char::from(letter)
    };
    (0..5).map(|_| next()).collect()
}
