use skeg_api::Text;

use crate::Val;

#[derive(Clone)]
pub enum Token {
    Name(Text),
    Literal(Val),
    Sign(&'static str),
}

/// Longest first.
const SIGNS: [&str; 26] = [
    "&&", "||", "==", "!=", "<=", ">=", ".?", "[?", "<", ">", "+", "-", "*", "/", "%", "!", "?", ":", ".", ",", "(",
    ")", "[", "]", "{", "}",
];

/// Each token, with its offset.
pub fn tokens(source: &str) -> Result<Vec<(usize, Token)>, String> {
    let (mut rest, mut tokens) = (source.trim_start(), Vec::new());
    while !rest.is_empty() {
        if rest.starts_with("//") {
            rest = rest.split_once('\n').map_or("", |(_, after)| after).trim_start();
            continue;
        }
        let offset = source.len() - rest.len();
        let (token, after) = token(rest).ok_or_else(|| {
            format!("Syntax error at character {}: {:?}", offset + 1, rest.chars().take(20).collect::<String>())
        })?;
        tokens.push((offset, token));
        rest = after.trim_start();
    }
    Ok(tokens)
}

fn token(text: &str) -> Option<(Token, &str)> {
    let starts_with_digit = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
    if starts_with_digit(text.strip_prefix('.').unwrap_or(text)) {
        return number(text);
    }
    let (word, rest) =
        text.split_at(text.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(text.len()));
    if rest.starts_with(['"', '\'']) && matches!(word.to_lowercase().as_str(), "" | "r" | "b" | "rb" | "br") {
        return string(rest, word.contains(['r', 'R']), word.contains(['b', 'B']));
    }
    Some(match word {
        "" => SIGNS.into_iter().find_map(|sign| Some((Token::Sign(sign), text.strip_prefix(sign)?)))?,
        "true" | "false" => (Token::Literal(Val::Bool(word == "true")), rest),
        "null" => (Token::Literal(Val::Null), rest),
        "in" => (Token::Sign("in"), rest),
        name => (Token::Name(name.into()), rest),
    })
}

fn number(text: &str) -> Option<(Token, &str)> {
    let run = |from: usize, radix| {
        from + text.get(from..).map_or(0, |rest| rest.chars().take_while(|digit| digit.is_digit(radix)).count())
    };
    let (radix, start) = if text.starts_with("0x") { (16, 2) } else { (10, 0) };
    let whole = run(start, radix);
    let mut end = if radix == 10 && text[whole..].starts_with('.') && run(whole + 1, 10) > whole + 1 {
        run(whole + 1, 10)
    } else {
        whole
    };
    if radix == 10 && text[end..].starts_with(['e', 'E']) {
        end = run(end + 1 + usize::from(text[end + 1..].starts_with(['+', '-'])), 10);
    }
    let (value, rest) = match text[end..].strip_prefix(['u', 'U']) {
        _ if end > whole => (Val::Double(text[..end].parse().ok()?), &text[end..]),
        Some(rest) => (Val::Uint(u64::from_str_radix(&text[start..end], radix).ok()?), rest),
        None => (Val::Int(i64::from_str_radix(&text[start..end], radix).ok()?), &text[end..]),
    };
    Some((Token::Literal(value), rest))
}

fn string(text: &str, is_raw: bool, is_bytes: bool) -> Option<(Token, &str)> {
    let quote = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| text.starts_with(quote))?;
    let (mut rest, mut bytes) = (&text[quote.len()..], Vec::new());
    while !rest.starts_with(quote) {
        let mut letter = rest.chars().next().filter(|letter| *letter != '\n' || quote.len() == 3)?;
        rest = &rest[letter.len_utf8()..];
        if letter == '\\' && !is_raw {
            let (code, is_byte, after) = escape(rest)?;
            rest = after;
            if is_byte && is_bytes {
                bytes.push(u8::try_from(code).ok()?);
                continue;
            }
            letter = char::from_u32(code)?;
        }
        bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes());
    }
    let value = if is_bytes { Val::Bytes(bytes.into()) } else { Val::Str(String::from_utf8(bytes).ok()?.into()) };
    Some((Token::Literal(value), &rest[quote.len()..]))
}

/// What follows a backslash: its code, whether that is one byte's, and the rest.
fn escape(text: &str) -> Option<(u32, bool, &str)> {
    let digits = |start: usize, count: usize, radix| {
        Some((u32::from_str_radix(text.get(start..start + count)?, radix).ok()?, count < 4, &text[start + count..]))
    };
    let plain = |code: char| Some((code.into(), false, &text[1..]));
    match text.chars().next()? {
        'x' | 'X' => digits(1, 2, 16),
        'u' => digits(1, 4, 16),
        'U' => digits(1, 8, 16),
        '0'..='3' => digits(0, 3, 8),
        same @ ('\\' | '?' | '"' | '\'' | '`') => plain(same),
        letter => plain("\x07\x08\x0c\n\r\t\x0b".chars().nth("abfnrtv".find(letter)?)?),
    }
}
