//! YAML as Kubernetes reads it: version 1.1's booleans and octals, and only the first document.

use serde_saphyr::{Budget, DuplicateKeyPolicy, Options};
use skeg_api::{Text, Value};

use crate::MAX_NESTING;

/// What aliases may expand a document to. A body of the largest size has fewer nodes without them.
const MAX_NODES: usize = 1_000_000;
const MAX_SCALAR_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("invalid YAML: {0}")]
pub struct YamlError(String);

/// The first document that is not empty, or null. Of duplicate keys the last wins.
pub fn parse(yaml: &[u8]) -> Result<Value, YamlError> {
    Ok(parse_with_duplicates(yaml)?.0)
}

/// Also gives a message for each key that appeared twice, or in YAML proper for the first.
pub fn parse_with_duplicates(yaml: &[u8]) -> Result<(Value, Vec<Text>), YamlError> {
    // kubectl sends JSON under YAML's media type, and JSON reads many times faster.
    if let Ok(parsed) = json_with_duplicates(yaml) {
        return Ok(parsed);
    }
    let first = |policy| Ok(read(yaml, policy)?.into_iter().next().unwrap_or_default());
    match first(DuplicateKeyPolicy::Error) {
        Ok(value) => Ok((value, Vec::new())),
        Err(serde_saphyr::Error::DuplicateMappingKey { key, location, .. }) => {
            let message = format!("line {}: key {:?} already set in map", location.line(), key.unwrap_or_default());
            Ok((first(DuplicateKeyPolicy::LastWins)?, vec![message.into()]))
        }
        Err(error) => Err(error.into()),
    }
}

/// The same for JSON.
pub fn json_with_duplicates(json: &[u8]) -> serde_json::Result<(Value, Vec<Text>)> {
    let (value, paths) = Value::from_json_with_duplicates(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))?;
    Ok((value, paths.iter().map(|path| format!("duplicate field {path:?}").into()).collect()))
}

/// Every document that is not empty.
pub fn parse_all(yaml: &[u8]) -> Result<Vec<Value>, YamlError> {
    Ok(read(yaml, DuplicateKeyPolicy::LastWins)?)
}

fn read(yaml: &[u8], duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Value>, serde_saphyr::Error> {
    let mut budget = Budget::default();
    (budget.max_depth, budget.max_nodes, budget.max_total_scalar_bytes) = (MAX_NESTING, MAX_NODES, MAX_SCALAR_BYTES);
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    (options.budget, options.duplicate_keys) = (Some(budget), duplicate_keys);
    (options.legacy_octal_numbers, options.no_schema, options.with_snippet) = (true, true, false);
    serde_saphyr::from_slice_multiple_with_options(yaml, options)
}

impl From<serde_saphyr::Error> for YamlError {
    fn from(error: serde_saphyr::Error) -> Self {
        Self(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn files_as_people_save_them() {
        let clean = "mode: 0644\ntty: Off\ntext: |\n  one\n  two\n";
        let wanted = value!({"mode": 420, "tty": false, "text": "one\ntwo\n"});
        for saved in [
            clean.into(),
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!("---\n# a\n---\n{clean}---\n"),
        ] {
            assert_eq!(parse(saved.as_bytes()).unwrap(), wanted, "{saved:?}");
        }
    }

    #[test]
    fn the_last_duplicate_wins_and_is_named() {
        assert_eq!(
            parse_with_duplicates(b"a: 1\na: 2\n").unwrap(),
            (value!({"a": 2}), vec![r#"line 2: key "a" already set in map"#.into()])
        );
    }

    #[test]
    fn an_alias_bomb_is_refused() {
        let levels = (1..12).map(|level| format!("l{level}: &l{level} [{}]\n", format!("*l{},", level - 1).repeat(9)));
        assert!(parse(format!("l0: &l0 [x]\n{}", levels.collect::<String>()).as_bytes()).is_err());
    }
}
