//! RFC 6902, with upstream's liberties: negative indexes, and `replace` of a key that is missing.

use skeg_api::Value;

use super::PatchError;
use crate::{MAX_NESTING, exceeds_nesting};

pub const MAX_OPERATIONS: usize = 10_000;
/// Each `copy` can double an object, so what they add is limited as a request's body is.
const MAX_COPIED_BYTES: usize = 3 << 20;
/// Adding to a list or a map shifts what is in it. This many shifted items count as one byte copied.
const SHIFTS_PER_BYTE: usize = 32;

pub fn json(target: &mut Value, patch: &Value) -> Result<(), PatchError> {
    let operations =
        patch.as_list().filter(|operations| operations.iter().all(|operation| operation.as_map().is_some()));
    let operations = operations.ok_or_else(|| PatchError::Malformed("a JSON patch is a list of operations".into()))?;
    if operations.len() > MAX_OPERATIONS {
        let count = operations.len();
        return Err(PatchError::TooLarge(format!("a JSON patch may have {MAX_OPERATIONS} operations, not {count}")));
    }
    let mut copied = 0;
    for operation in operations {
        apply(target, operation, &mut copied).map_err(|problem| {
            PatchError::Failed(format!(
                "{} operation at {} does not apply: {problem}",
                operation["op"].str(),
                operation["path"]
            ))
        })?;
    }
    Ok(())
}

const MISSING: &str = "the path is missing";

fn apply(target: &mut Value, operation: &Value, copied: &mut usize) -> Result<(), &'static str> {
    let (path, value) = (pointer(&operation["path"])?, operation["value"].clone());
    let mut charge = |bytes| {
        *copied += bytes;
        if *copied > MAX_COPIED_BYTES { Err("the patch copies more than 3 MiB") } else { Ok(()) }
    };
    let shifts = |target: &Value, path: &[String]| {
        let parent = path.split_last().filter(|(last, _)| *last != "-").and_then(|(_, parent)| find(target, parent));
        parent.map_or(0, |parent| parent.items().len() + parent.entries().len()) / SHIFTS_PER_BYTE
    };
    charge(shifts(target, &path))?;
    check_nesting(&value)?;
    match operation["op"].str() {
        "add" => add(target, &path, value),
        "remove" => remove(target, &path).map(drop),
        "replace" => {
            let is_in_list = path
                .split_last()
                .is_some_and(|(_, parent)| find(target, parent).is_some_and(|parent| parent.as_list().is_some()));
            if is_in_list {
                remove(target, &path)?;
            }
            add(target, &path, value)
        }
        "move" => {
            let from = pointer(&operation["from"])?;
            charge(shifts(target, &from))?;
            let moved = remove(target, &from)?;
            // Only a move downward can deepen the object, and checking that walks the value as a copy does.
            if path.len() > from.len() {
                check_nesting(&moved)?;
                charge(moved.to_json().len())?;
            }
            add(target, &path, moved)
        }
        "copy" => {
            let source = find(target, &pointer(&operation["from"])?).ok_or(MISSING)?.clone();
            check_nesting(&source)?;
            charge(source.to_json().len())?;
            add(target, &path, source)
        }
        "test" if find(target, &path).map_or(value.is_null(), |found| *found == value) => Ok(()),
        "test" => Err("the test failed"),
        _ => Err("there is no such operation"),
    }
}

fn pointer(path: &Value) -> Result<Vec<String>, &'static str> {
    let path = path.as_str().filter(|path| path.is_empty() || path.starts_with('/')).ok_or("a path starts with /")?;
    let steps: Vec<_> = path.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect();
    if steps.len() > MAX_NESTING { Err("the path is too deep") } else { Ok(steps) }
}

/// A negative index counts back from `length`.
fn index(step: &str, length: usize) -> Option<usize> {
    let index: isize = step.parse().ok()?;
    usize::try_from(index).ok().or(length.checked_add_signed(index)).filter(|index| *index < length)
}

fn find<'a>(target: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(target, |value, step| match value {
        Value::List(items) => items.get(index(step, items.len())?),
        _ => value.as_map()?.get(step),
    })
}

fn find_mut<'a>(target: &'a mut Value, path: &[String]) -> Result<&'a mut Value, &'static str> {
    let found = path.iter().try_fold(target, |value, step| match value {
        Value::List(items) => index(step, items.len()).map(|at| &mut items.make_mut()[at]),
        _ => value.get_mut(step),
    });
    found.ok_or(MISSING)
}

/// Checked at each step, since moves could otherwise stack a tree too deep to walk.
fn check_nesting(value: &Value) -> Result<(), &'static str> {
    if exceeds_nesting(value) { Err("the value nests too deeply") } else { Ok(()) }
}

fn add(target: &mut Value, path: &[String], value: Value) -> Result<(), &'static str> {
    let Some((last, parent)) = path.split_last() else {
        *target = value;
        return Ok(());
    };
    match find_mut(target, parent)? {
        Value::Map(map) => map.insert(last.as_str(), value),
        Value::List(items) if last == "-" => items.push(value),
        Value::List(items) => items.insert(index(last, items.len() + 1).ok_or("the index is out of range")?, value),
        _ => return Err(MISSING),
    }
    Ok(())
}

fn remove(target: &mut Value, path: &[String]) -> Result<Value, &'static str> {
    let (last, parent) = path.split_last().ok_or(MISSING)?;
    match find_mut(target, parent)? {
        Value::List(items) => index(last, items.len()).map(|at| items.remove(at)).ok_or(MISSING),
        other => other.remove(last).ok_or(MISSING),
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn each_operation() {
        let mut target = value!({"a/b": [1, 2], "c": {"d": 1}});
        let patch = value!([
            {"op": "test", "path": "/c/d", "value": 1},
            {"op": "add", "path": "/a~1b/-", "value": 3},
            {"op": "replace", "path": "/a~1b/0", "value": 0},
            {"op": "copy", "from": "/c", "path": "/e"},
            {"op": "move", "from": "/c/d", "path": "/a~1b/1"},
            {"op": "remove", "path": "/a~1b/-1"},
        ]);
        json(&mut target, &patch).unwrap();
        assert_eq!(target, value!({"a/b": [0, 1, 2], "c": {}, "e": {"d": 1}}));
        assert!(matches!(json(&mut target, &value!([{"op": "remove", "path": "/z"}])), Err(PatchError::Failed(_))));
    }

    #[test]
    fn moves_are_charged_for_what_they_walk() {
        let large = || value!({"a": (0..100_000).map(|_| value!(0)).collect::<Value>(), "b": {}});
        let repeated = |moves: [[&str; 2]; 2]| {
            let moves = moves.map(|[from, to]| value!({"op": "move", "from": from, "path": to}));
            json(&mut large(), &moves.into_iter().cycle().take(MAX_OPERATIONS).collect())
        };
        repeated([["/a", "/c"], ["/c", "/a"]]).unwrap();
        for moves in [[["/a", "/b/a"], ["/b/a", "/a"]], [["/a/0", "/a/1"]; 2]] {
            assert!(repeated(moves).unwrap_err().to_string().contains("3 MiB"));
        }
    }

    #[test]
    fn copies_cannot_blow_an_object_up() {
        let doubling = (0..60).map(|round| value!({"op": "copy", "from": "", "path": format!("/{round}")})).collect();
        assert!(json(&mut value!({"a": 1}), &doubling).unwrap_err().to_string().contains("3 MiB"));
    }
}
