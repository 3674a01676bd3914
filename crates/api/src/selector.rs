//! Label selectors and field selectors.

use std::{fmt, str::FromStr};

use crate::{MapOf, Text, View, meta::LabelSelector, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: Text,
    pub operator: Operator,
    pub values: Vec<Text>,
}

/// Matches the labels that meet every requirement, so the default one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unable to parse requirement {term:?}: {problem}")]
pub struct SelectorError {
    term: String,
    problem: &'static str,
}

impl Requirement {
    /// From a `LabelSelectorRequirement` or a `NodeSelectorRequirement`. An unknown operator matches nothing.
    pub fn from_expression<Tag>(expression: &View<Tag>) -> Self {
        let expression = expression.raw();
        let key = expression["key"].text();
        let operator = match expression["operator"].str() {
            "In" => Operator::In,
            "NotIn" => Operator::NotIn,
            "Exists" => Operator::Exists,
            "DoesNotExist" => Operator::DoesNotExist,
            "Gt" => Operator::Gt,
            "Lt" => Operator::Lt,
            _ => return Self { key, operator: Operator::In, values: Vec::new() },
        };
        Self { key, operator, values: expression["values"].items().iter().map(|value| value.text()).collect() }
    }

    /// Whether this value of its key, or the key's absence, meets it.
    pub fn accepts(&self, value: Option<&str>) -> bool {
        let is_listed = || value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
        }
    }

    fn parse(term: &str) -> Result<Self, &'static str> {
        let (key, rest) = term.split_at(term.find(|letter| "=!<>() \t".contains(letter)).unwrap_or(term.len()));
        let rest = rest.trim_start();
        let set = |word| rest.strip_prefix(word)?.trim_start().strip_prefix('(')?.strip_suffix(')');
        let split = |values: &str| values.split(',').map(|value| value.trim().into()).collect();
        let (key, operator, values) = if let Some(key) = term.strip_prefix('!') {
            (key.trim_start(), Operator::DoesNotExist, Vec::new())
        } else if rest.is_empty() {
            (key, Operator::Exists, Vec::new())
        } else if let Some(values) = set("in") {
            (key, Operator::In, split(values))
        } else if let Some(values) = set("notin") {
            (key, Operator::NotIn, split(values))
        } else {
            let signs = [
                ("==", Operator::In),
                ("=", Operator::In),
                ("!=", Operator::NotIn),
                (">", Operator::Gt),
                ("<", Operator::Lt),
            ];
            let found = signs.into_iter().find_map(|(sign, operator)| Some((operator, rest.strip_prefix(sign)?)));
            let (operator, value) = found.ok_or("expected =, !=, <, >, in (…) or notin (…) after the key")?;
            (key, operator, vec![value.trim().into()])
        };
        let is_order = matches!(operator, Operator::Gt | Operator::Lt);
        if is_order && values.iter().any(|value: &Text| value.parse::<i64>().is_err()) {
            return Err("for 'Gt', 'Lt' operators, the value must be an integer");
        }
        let problem = names::qualified_name(key).or_else(|| values.iter().find_map(|value| names::label_value(value)));
        problem.map_or(Ok(Self { key: key.into(), operator, values }), Err)
    }
}

impl Selector {
    /// Requires each of these labels, as a Service's selector or a `nodeSelector` does.
    pub fn from_labels(labels: &MapOf<Text>) -> Self {
        let require = |(key, value): (&str, &str)| Requirement {
            key: key.into(),
            operator: Operator::In,
            values: vec![value.into()],
        };
        Self(labels.iter().map(require).collect())
    }

    pub fn matches(&self, labels: &MapOf<Text>) -> bool {
        self.0.iter().all(|requirement| requirement.accepts(labels.get(&requirement.key)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The labels that every match has, for looking in an index.
    pub fn fixed_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|requirement| match (requirement.operator, requirement.values.as_slice()) {
            (Operator::In, [value]) => Some((requirement.key.as_str(), value.as_str())),
            _ => None,
        })
    }
}

impl From<&LabelSelector> for Selector {
    fn from(selector: &LabelSelector) -> Self {
        let mut requirements = Self::from_labels(selector.match_labels()).0;
        requirements.extend(selector.match_expressions().iter().map(Requirement::from_expression));
        requirements.sort_by(|a, b| a.key.cmp(&b.key));
        Self(requirements)
    }
}

impl LabelSelector {
    /// As [`Selector::matches`], with no allocation for plain labels. An empty selector matches everything.
    pub fn matches(&self, labels: &MapOf<Text>) -> bool {
        let mut expressions = self.match_expressions().iter().map(Requirement::from_expression);
        self.match_labels().iter().all(|(key, value)| labels.get(key) == Some(value))
            && expressions.all(|requirement| requirement.accepts(labels.get(&requirement.key)))
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut is_in_set = false;
        let terms = text.split(|letter| {
            is_in_set = letter == '(' || is_in_set && letter != ')';
            letter == ',' && !is_in_set
        });
        let parse = |term: &str| {
            Requirement::parse(term.trim()).map_err(|problem| SelectorError { term: term.into(), problem })
        };
        terms.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        for (index, Requirement { key, operator, values }) in self.0.iter().enumerate() {
            let (separator, list) = (if index > 0 { "," } else { "" }, values.join(","));
            match (operator, values.len()) {
                (Operator::In, 1) => write!(output, "{separator}{key}={list}"),
                (Operator::In, _) => write!(output, "{separator}{key} in ({list})"),
                (Operator::NotIn, _) => write!(output, "{separator}{key} notin ({list})"),
                (Operator::Exists, _) => write!(output, "{separator}{key}"),
                (Operator::DoesNotExist, _) => write!(output, "{separator}!{key}"),
                (Operator::Gt, _) => write!(output, "{separator}{key}>{list}"),
                (Operator::Lt, _) => write!(output, "{separator}{key}<{list}"),
            }?;
        }
        Ok(())
    }
}

/// Requirements on fields, each `In` or `NotIn` one value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldSelector(pub Vec<Requirement>);

impl FieldSelector {
    /// The value that every match has in this field.
    pub fn fixed(&self, field: &str) -> Option<&Text> {
        self.0.iter().find(|term| term.key == field && term.operator == Operator::In)?.values.first()
    }
}

impl FromStr for FieldSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut is_escaped = false;
        let terms = text.split(|letter| {
            let ends_term = letter == ',' && !is_escaped;
            is_escaped = letter == '\\' && !is_escaped;
            ends_term
        });
        let parse = |term: &str| {
            let problem = "expected FIELD=VALUE or FIELD!=VALUE";
            let (key, value) = term.split_once('=').ok_or_else(|| SelectorError { term: term.into(), problem })?;
            let (key, operator, value) = match key.strip_suffix('!') {
                Some(key) => (key, Operator::NotIn, value),
                None => (key, Operator::In, value.strip_prefix('=').unwrap_or(value)),
            };
            let pieces: Vec<_> =
                value.split("\\\\").map(|piece| piece.replace("\\,", ",").replace("\\=", "=")).collect();
            Ok(Requirement { key: key.trim().into(), operator, values: vec![pieces.join("\\").into()] })
        };
        terms.filter(|term| !term.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_selectors_match_and_print() {
        let labels = MapOf::from_iter([("env", "dev"), ("n", "10"), ("empty", "")]);
        let cases = "env=dev;env in (dev,prod),n>2;env notin (prod);empty=;!absent;n;absent notin (x);";
        for text in cases.split(';') {
            let selector: Selector = text.parse().unwrap();
            assert!(selector.matches(&labels), "{text}");
            assert_eq!(selector.to_string(), text);
        }
        for text in ["env = prod", "env!=dev", "n<2", "!env", "absent"] {
            assert!(!text.parse::<Selector>().unwrap().matches(&labels), "{text}");
        }
        for text in ["env in (dev", "env=a/b", "n>x", "a,,b", "=a", "a b"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn field_selectors_unescape() {
        let selector: FieldSelector = r"a==x\,y\\,b!=,c=".parse().unwrap();
        assert_eq!(selector.fixed("a").unwrap(), r"x,y\");
        assert_eq!(selector.fixed("b"), None);
        assert_eq!(selector.fixed("c").unwrap(), "");
    }
}
