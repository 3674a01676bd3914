//! The JSONPath of a CRD's printer columns: `.a.b`, `['a']`, `[0]`, `[*]`, `..a` and `[?(@.type=="Ready")]`.

use std::str::FromStr;

use skeg_api::{Text, Value};

#[derive(Debug, PartialEq)]
pub struct JsonPath(Vec<Step>);

#[derive(Debug, PartialEq)]
enum Step {
    Field(Text),
    /// From the end if negative.
    Index(isize),
    Every,
    Descendants,
    Filter(JsonPath, Option<(&'static str, Value)>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("invalid JSONPath at {0:?}")]
pub struct JsonPathError(String);

impl FromStr for JsonPath {
    type Err = JsonPathError;

    fn from_str(text: &str) -> Result<Self, JsonPathError> {
        let (mut rest, mut steps) = (text.trim().trim_start_matches(['$', '@']), Vec::new());
        while !rest.is_empty() {
            let (step, after) = step(rest).ok_or_else(|| JsonPathError(rest.into()))?;
            steps.extend(step);
            rest = after;
        }
        Ok(Self(steps))
    }
}

fn step(text: &str) -> Option<(Option<Step>, &str)> {
    if text.starts_with("..") {
        return Some((Some(Step::Descendants), &text[1..]));
    }
    if let Some(name) = text.strip_prefix('.') {
        let end = name.match_indices(['.', '[']).map(|(at, _)| at).find(|at| !name[..*at].ends_with('\\'));
        let (name, rest) = name.split_at(end.unwrap_or(name.len()));
        let step = if name == "*" { Step::Every } else { Step::Field(name.replace('\\', "").into()) };
        return Some(((!name.is_empty()).then_some(step), rest));
    }
    if let Some(filter) = text.strip_prefix("[?(") {
        // A filter ends at the first `)]`, so none can hold another.
        let (test, rest) = filter.split_once(")]")?;
        let comparison =
            ["==", "!=", "<=", ">=", "<", ">"].into_iter().find_map(|sign| Some((sign, test.split_once(sign)?)));
        let step = match comparison {
            Some((sign, (path, literal))) => {
                Step::Filter(path.parse().ok()?, Some((sign, literal_value(literal.trim())?)))
            }
            None => Step::Filter(test.parse().ok()?, None),
        };
        return Some((Some(step), rest));
    }
    let (inside, rest) = text.strip_prefix('[')?.split_once(']')?;
    let step = match literal_value(inside) {
        Some(Value::Str(name)) => Step::Field(name.replace('\\', "").into()),
        _ if matches!(inside, "*" | ":") => Step::Every,
        _ => Step::Index(inside.split(':').next()?.parse().ok()?),
    };
    Some((Some(step), rest))
}

fn literal_value(text: &str) -> Option<Value> {
    let quoted = text.strip_prefix('\'').and_then(|text| text.strip_suffix('\''));
    quoted.map(Value::from).or_else(|| Value::from_json(text.as_bytes()).ok())
}

impl JsonPath {
    /// The first match, which is all that a column shows.
    pub fn first<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        first(&self.0, root)
    }
}

fn first<'a>(steps: &[Step], mut value: &'a Value) -> Option<&'a Value> {
    for (at, step) in steps.iter().enumerate() {
        let (rest, mut children) = (&steps[at + 1..], value.items().iter().chain(value.entries().values()));
        value = match step {
            Step::Field(name) => value.get(name)?,
            Step::Index(index) => {
                value.items().get(usize::try_from(*index).ok().or(value.items().len().checked_add_signed(*index))?)?
            }
            Step::Every => return children.find_map(|child| first(rest, child)),
            // Only one descent, since each further one would multiply the work.
            Step::Descendants if rest.contains(&Step::Descendants) => return None,
            Step::Descendants => {
                return first(rest, value).or_else(|| children.find_map(|child| first(&steps[at..], child)));
            }
            Step::Filter(path, test) => {
                let passes = |item: &&Value| {
                    path.first(item)
                        .is_some_and(|found| test.as_ref().is_none_or(|(sign, literal)| holds(found, sign, literal)))
                };
                return value.items().iter().filter(passes).find_map(|item| first(rest, item));
            }
        };
    }
    Some(value)
}

fn holds(found: &Value, sign: &str, literal: &Value) -> bool {
    let numbers = found.as_float().zip(literal.as_float()).map(|(found, literal)| found.total_cmp(&literal));
    let order = numbers.or(found.as_str().zip(literal.as_str()).map(|(found, literal)| found.cmp(literal)));
    match sign {
        "==" => found == literal,
        "!=" => found != literal,
        "<" => order.is_some_and(|order| order.is_lt()),
        "<=" => order.is_some_and(|order| order.is_le()),
        ">" => order.is_some_and(|order| order.is_gt()),
        _ => order.is_some_and(|order| order.is_ge()),
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn columns_find_their_cells() {
        let object = value!({"labels": {"a.b/c": 1}, "list": [{"type": "A", "n": 2}, {"type": "Ready", "n": 3}]});
        let cases = [
            (r".labels.a\.b/c", 1),
            (".labels['a.b/c']", 1),
            (".list[*].n", 2),
            (".list[-1].n", 3),
            ("..n", 2),
            (r#".list[?(@.type == "Ready")].n"#, 3),
            (".list[?(@.n>2)].n", 3),
        ];
        for (path, wanted) in cases {
            assert_eq!(path.parse::<JsonPath>().unwrap().first(&object), Some(&wanted.into()), "{path}");
        }
        assert!("list[".parse::<JsonPath>().is_err());
    }
}
