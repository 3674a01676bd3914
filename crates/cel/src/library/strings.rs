use skeg_api::names;

use super::{Outcome, conversions, or_fail};
use crate::{Error, Result, Val, Val::*, eval::Machine, fail, formats, pattern};

pub const SIGNATURES: &str = "
    .contains .startsWith .endsWith .matches matches: string string -> bool
    .charAt: string int -> string
    .indexOf .lastIndexOf: string string -> int | string string int -> int
    .lowerAscii .upperAscii .trim strings.quote: string -> string
    .replace: string string string -> string | string string string int -> string
    .split .findAll: string string -> list<string> | string string int -> list<string>
    .substring: string int -> string | string int int -> string
    .join: list<string> -> string | list<string> string -> string
    .find: string string -> string
    .format: string list<dyn> -> string
    format.named: string -> optional<format>
    format.dns1123Label format.dns1123Subdomain format.dns1035Label format.qualifiedName format.labelValue: -> format
    format.dns1123LabelPrefix format.dns1123SubdomainPrefix format.dns1035LabelPrefix: -> format
    format.uri format.uuid format.byte format.date format.datetime: -> format
    .validate: format string -> optional<list<string>>";

pub fn call(machine: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    let limit = |rest: &[Val]| if let [Int(count @ 0..)] = rest { *count as usize } else { usize::MAX };
    let result = match (name, arguments) {
        (".contains", [Str(text), Str(part)]) => text.contains(part.as_str()).into(),
        (".startsWith", [Str(text), Str(part)]) => text.starts_with(part.as_str()).into(),
        (".endsWith", [Str(text), Str(part)]) => text.ends_with(part.as_str()).into(),
        (".lowerAscii", [Str(text)]) => text.to_ascii_lowercase().into(),
        (".upperAscii", [Str(text)]) => text.to_ascii_uppercase().into(),
        (".trim", [Str(text)]) => text.trim().into(),
        ("strings.quote", [Str(text)]) => format!("{text:?}").into(),
        (".charAt", [Str(text), Int(at)]) => text[offset(text, *at)?..].chars().take(1).collect::<String>().into(),
        (".substring", [Str(text), Int(start)]) => text[offset(text, *start)?..].into(),
        (".substring", [Str(text), Int(start), Int(end)]) => {
            or_fail(text.get(offset(text, *start)?..offset(text, *end)?), "invalid substring range")?.into()
        }
        (".indexOf" | ".lastIndexOf", [Str(text), Str(part), rest @ ..]) => {
            let from = if let [Int(from)] = rest { Some(offset(text, *from)?) } else { None };
            let found = match name {
                ".indexOf" => text[from.unwrap_or(0)..].find(part.as_str()).map(|at| at + from.unwrap_or(0)),
                _ => {
                    text.rmatch_indices(part.as_str()).map(|(at, _)| at).find(|at| from.is_none_or(|from| *at <= from))
                }
            };
            found.map_or(-1, |at| text[..at].chars().count() as i64).into()
        }
        (".replace", [Str(text), Str(old), Str(new), rest @ ..]) => {
            machine.charge(text.matches(old.as_str()).count() * new.len() / 10)?;
            text.replacen(old.as_str(), new, limit(rest)).into()
        }
        (".split", [Str(text), Str(separator), ..]) if separator.is_empty() => text.chars().map(String::from).collect(),
        (".split", [Str(text), Str(separator), rest @ ..]) => text.splitn(limit(rest), separator.as_str()).collect(),
        (".join", [list, rest @ ..]) => {
            let (items, separator) =
                (list.items().unwrap_or_default(), rest.first().and_then(Val::as_str).unwrap_or_default());
            machine.charge(items.len() * separator.len() / 10)?;
            or_fail(items.iter().map(Val::as_str).collect::<Option<Vec<_>>>(), "join needs a list of strings")?
                .join(separator)
                .into()
        }
        (".matches" | "matches" | ".find" | ".findAll", [Str(text), Str(wanted), rest @ ..]) => {
            machine.charge((1 + text.len() / 10) * (1 + wanted.len() / 4))?;
            let (wanted, compiled_bytes) = pattern::compile_weighed(wanted);
            machine.charge(compiled_bytes / 64)?;
            let wanted = wanted.map_err(Error::Eval)?;
            match name {
                ".find" => wanted.find(text).map_or("", |found| found.as_str()).into(),
                ".findAll" => wanted.find_iter(text).take(limit(rest)).map(|found| found.as_str()).collect(),
                _ => wanted.is_match(text).into(),
            }
        }
        (".format", [Str(template), values]) => format(template, &values.items().unwrap_or_default())?.into(),
        ("format.named", [Str(format)]) => {
            Val::optional(super::signatures(&format!("format.{format}")).map(|_| Format(format.clone())))
        }
        (".validate", [Format(format), Str(text)]) => {
            Val::optional(problem(format, text).map(|problem| [problem].into_iter().collect()))
        }
        (_, []) => Format(name.trim_start_matches("format.").into()),
        _ => return Ok(None),
    };
    machine.weigh(&result).map(|()| Some(result))
}

/// The byte at which a character starts. One past the last is allowed.
fn offset(text: &str, character: i64) -> Result<usize> {
    let mut starts = text.char_indices().map(|(at, _)| at).chain([text.len()]);
    or_fail(usize::try_from(character).ok().and_then(|character| starts.nth(character)), "index out of range")
}

fn problem(format: &str, text: &str) -> Option<String> {
    let stem = format.strip_suffix("Prefix");
    let text = text.strip_suffix('-').filter(|_| stem.is_some()).map_or(text.into(), |start| format!("{start}a"));
    let check = match stem.unwrap_or(format) {
        "dns1123Label" => names::dns_label,
        "dns1123Subdomain" => names::dns_subdomain,
        "dns1035Label" => names::dns_1035_label,
        "qualifiedName" => names::qualified_name,
        "labelValue" => names::label_value,
        other => return (formats::has_format(other, &text) != Some(true)).then(|| format!("invalid {other}")),
    };
    check(&text).map(String::from)
}

fn format(template: &str, values: &[Val]) -> Result<String> {
    let (mut output, mut values, mut rest) = (String::new(), values.iter(), template);
    while let Some((before, after)) = rest.split_once('%') {
        let verb_at = or_fail(
            after.find(|letter: char| letter.is_ascii_alphabetic() || letter == '%'),
            "unexpected end of string",
        )?;
        let digits =
            after[..verb_at].strip_prefix('.').and_then(|digits| digits.parse::<u8>().ok()).map_or(6, usize::from);
        let verb = &after[verb_at..=verb_at];
        let shown = match (verb, (verb != "%").then(|| values.next())) {
            (_, None) => "%".into(),
            ("s", Some(Some(value))) | ("d", Some(Some(value @ (Int(_) | Uint(_))))) => display(value),
            ("f", Some(Some(Double(number)))) => format!("{number:.digits$}"),
            ("f", Some(Some(Int(number)))) => format!("{:.digits$}", *number as f64),
            ("e", Some(Some(Double(number)))) => format!("{number:.digits$e}"),
            ("x", Some(Some(Int(number)))) => format!("{number:x}"),
            ("X", Some(Some(Int(number)))) => format!("{number:X}"),
            ("o", Some(Some(Int(number)))) => format!("{number:o}"),
            ("b", Some(Some(Int(number)))) => format!("{number:b}"),
            _ => return fail(format_args!("no argument fits the clause %{verb}")),
        };
        (output, rest) = (output + before + &shown, &after[verb_at + 1..]);
    }
    Ok(output + rest)
}

fn display(value: &Val) -> String {
    let nested = |value: &Val| value.as_str().map_or_else(|| display(value), |text| format!("{text:?}"));
    match (value, value.items(), value.entries()) {
        (Null, ..) => "null".into(),
        (_, Some(items), _) => format!("[{}]", items.iter().map(nested).collect::<Vec<_>>().join(", ")),
        (_, _, Some(entries)) => format!(
            "{{{}}}",
            entries
                .iter()
                .map(|(key, value)| format!("{}:{}", nested(key), nested(value)))
                .collect::<Vec<_>>()
                .join(", ")
        ),
        _ => conversions::text(value).unwrap_or(value.type_name().into()),
    }
}
